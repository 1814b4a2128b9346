"""An engine's inputs and outputs, in Triton's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from planforge.backends.registry import declared
from planforge.errors import PlanforgeError
from planforge.graph import files, interface
from planforge.runtime.manifest import Manifest
from planforge.shapes.profile import Profile, fixed_dims
from planforge.shapes.signature import Signature, TensorSpec


def engine_signature(release: Path, manifest: Manifest) -> Signature:
    """What the engine really has, which Triton checks, rather than what the model declared."""
    if not declared(manifest.backend.name).dialect.compiles:
        return interface.signature(files.load(release))
    return profiled_signature(manifest, manifest.engine_dtypes)


def profiled_signature(manifest: Manifest, dtypes: Mapping[str, str]) -> Signature:
    """The model's own, with the sizes that the profiles fix, and any other `dtypes`."""
    written = Signature(manifest.inputs, manifest.outputs)
    fixed = fixed_dims(manifest.profiles, written)

    def real(spec: TensorSpec) -> TensorSpec:
        dims = tuple(fixed.get(d, d) if isinstance(d, str) else d for d in spec.dims)
        dtype = dtypes.get(spec.name, spec.dtype)
        return replace(spec, dtype=dtype, shape=None if spec.shape is None else dims)

    return Signature(tuple(map(real, written.inputs)), tuple(map(real, written.outputs)))


def batch_limits(signature: Signature, profiles: Sequence[Profile]) -> tuple[int, int]:
    """The largest batch that suits every shape, and the largest for any. 0 if it cannot batch."""
    tensors = (*signature.inputs, *signature.outputs)
    batch = next(iter(signature.inputs[0].dims), 0)
    # Triton joins and splits along the first axis, so every tensor must have it there, only.
    if not isinstance(batch, str) or any(
        s.is_shape_tensor or s.dims[:1] != (batch,) or batch in s.dims[1:] for s in tensors
    ):
        return 0, 0
    largest = [max(sizes) for sizes in _batches_by_shape(profiles)]
    return min(largest), max(largest)


def takes_any_sum(profiles: Sequence[Profile], limit: int) -> bool:
    """Whether requests that each fit a profile still do when Triton joins them, up to `limit`."""
    return all(
        sizes.issuperset(range(min(sizes), limit + 1)) for sizes in _batches_by_shape(profiles)
    )


def _batches_by_shape(profiles: Sequence[Profile]) -> list[set[int]]:
    """The batch sizes of the profiles that agree in their other dimensions."""
    found: dict[object, set[int]] = {}
    for profile in profiles:
        ranges = profile.shapes.values()
        rest = tuple((name, r.min[1:], r.max[1:]) for name, r in sorted(profile.shapes.items()))
        least, most = max(r.min[0] for r in ranges), min(r.max[0] for r in ranges)
        found.setdefault(rest, set()).update(range(least, most), [most])
    return list(found.values())


def describe(spec: TensorSpec, batched: bool, is_plan: bool) -> dict[str, Any]:
    if spec.shape is None or (is_plan and not spec.shape):
        kind = "has an unknown rank" if spec.shape is None else "is a scalar"
        raise PlanforgeError(
            f"{spec.name!r} {kind}, which Triton cannot serve from this engine. "
            "Export the model with a shape of at least one dimension for it."
        )
    dims = [-1 if isinstance(dim, str) else dim for dim in spec.shape[batched:]]
    dtype = f"TYPE_{spec.dtype.replace('float', 'fp').upper()}"
    entry: dict[str, Any] = {"name": spec.name, "data_type": dtype, "dims": dims or [1]}
    if batched and not dims:  # Triton wants at least one dimension besides the batch
        entry["reshape"] = {"shape": []}
    if spec.is_shape_tensor and is_plan:
        entry["is_shape_tensor"] = True
    return entry
