"""Seeded random inputs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from planforge.data.sample import Row, Sample, has_batch_axis
from planforge.data.settings import DataSettings
from planforge.errors import ConfigError
from planforge.io.frames import Array, Arrays
from planforge.shapes.signature import Shape, Signature, TensorSpec


def random_feed(signature: Signature, sizes: Mapping[str, int], rng: np.random.Generator) -> Arrays:
    return {
        spec.name: _values(spec, [sizes[d] if isinstance(d, str) else d for d in spec.dims], rng)
        for spec in signature.inputs
    }


def feed_at(
    inputs: Iterable[TensorSpec],
    shapes: Mapping[str, Shape],
    values: Mapping[str, Shape],
    seed: int,
) -> Arrays:
    """Random inputs of these shapes, apart from the shape tensors, which hold `values`."""
    fixed = tuple(replace(spec, shape=shapes[spec.name]) for spec in inputs)
    feed = random_feed(Signature(fixed, ()), {}, np.random.default_rng(seed))
    return feed | {n: np.array(v, feed[n].dtype).reshape(feed[n].shape) for n, v in values.items()}


def _values(spec: TensorSpec, shape: list[int], rng: np.random.Generator) -> Array:
    if spec.is_shape_tensor or "mask" in spec.name.lower():
        return np.ones(shape, spec.dtype)
    if np.dtype(spec.dtype).kind == "f":
        return np.asarray(rng.standard_normal(shape), spec.dtype)
    # 0 and 1 are valid indices into any table.
    return np.asarray(rng.integers(0, 256 if spec.dtype == "uint8" else 2, shape), spec.dtype)


def read(settings: DataSettings, signature: Signature) -> Iterator[Sample]:
    batch = {s.dims[0] for s in signature.inputs if has_batch_axis(s)}
    sizes = {dim: 1 for dim in batch if isinstance(dim, str)} | settings.random.sizes
    batched = tuple(s.name for s in signature.inputs if s.dims and sizes.get(str(s.dims[0])) == 1)
    for spec in signature.inputs:
        if spec.is_shape_tensor:
            problem = f"input {spec.name!r} decides a shape, so it cannot be random."
            raise ConfigError("data.format", "random", problem, "give real samples.")
        for dim in spec.dims:
            if isinstance(dim, str) and dim not in sizes:
                problem = f"dimension {dim!r} of input {spec} has no size."
                raise ConfigError(
                    "data.random.sizes", settings.random.sizes, problem, f"add {dim}."
                )
    rng = np.random.default_rng(settings.seed)
    for index in range(settings.random.samples):
        yield Sample(random_feed(signature, sizes, rng), (Row(f"random sample {index}"),), batched)
