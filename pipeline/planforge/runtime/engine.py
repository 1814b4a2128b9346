"""Running a release."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from planforge.backends.packed_session import open_session
from planforge.backends.protocol import MAX_CUDA_GRAPHS, EngineSpec, Session
from planforge.backends.registry import declared, open_backend
from planforge.errors import PlanforgeError, choices
from planforge.io import records
from planforge.io.frames import Arrays
from planforge.processing.description import PROCESSING_FILE, TOKENIZER_FILE
from planforge.processing.predictor import Predictor
from planforge.runtime.manifest import Manifest
from planforge.runtime.session_pool import SessionPool
from planforge.runtime.verify import check_compatible, verified_content, verify
from planforge.shapes.signature import Signature


class Engine:
    """A loaded release. Make one with `load`. Any number of threads may call it."""

    def __init__(
        self,
        manifest: Manifest,
        session: Session,
        processing: Mapping[str, bytes] | None = None,
        streams: int = 1,
    ) -> None:
        self._manifest, self._processing = manifest, processing or {}
        self._session, self._pool = session, SessionPool(session, streams)
        self._made_predictor: Predictor | None = None

    @property
    def manifest(self) -> dict[str, Any]:
        """The content of `manifest.json`."""
        return dict(json.loads(json.dumps(records.plain(self._manifest))))

    def run(self, inputs: Mapping[str, Any], *, on_device: bool = False) -> dict[str, Any]:
        """Outputs by name, as NumPy arrays. Inputs may be on the GPU, and must fit a profile.

        With `on_device`, the outputs stay on the GPU, and offer DLPack and the CUDA array
        interface. Either way, no later call changes them.
        """
        if not isinstance(inputs, Mapping):
            example = ", ".join(f"{spec.name!r}: array" for spec in self._manifest.inputs)
            raise PlanforgeError(
                f"`run` takes the inputs by name, but was given a value of type "
                f"{type(inputs).__name__}. Call run({{{example}}})."
            )
        feed = {name: _from_lists(name, values) for name, values in inputs.items()}
        return self._pool.with_one(
            lambda session: session.run_on_device(feed) if on_device else session.run(feed)
        )

    def host_arrays(self, shapes: Mapping[str, Sequence[int]]) -> Arrays:
        """An array of zeros for each input that `shapes` names, to fill and pass to `run`.

        For a GPU they are pinned, which makes the upload several times faster. Making them is
        slow, so keep them for many calls.
        """
        self._pool.check()
        if not isinstance(shapes, Mapping):
            example = ", ".join(f"{spec.name!r}: shape" for spec in self._manifest.inputs)
            raise PlanforgeError(
                f"`host_arrays` takes the shapes by name. Call host_arrays({{{example}}})."
            )
        built = {spec.name: spec for spec in self._session.spec.as_built().signature.inputs}
        specs, arrays = {spec.name: built[spec.name] for spec in self._manifest.inputs}, {}
        for name, shape in shapes.items():
            if name not in specs:
                raise PlanforgeError(f"there is no input {name!r}. Fix: {choices(name, specs)}")
            ranges = [profile.shapes[name] for profile in self._manifest.profiles]
            is_shape = isinstance(shape, Sequence) and all(isinstance(n, Integral) for n in shape)
            if not (is_shape and any(allowed.holds(shape) for allowed in ranges)):
                raise PlanforgeError(
                    f"input {name!r} cannot have the shape {shape!r}. Pass whole numbers within "
                    f"{' or '.join(map(str, ranges))}."
                )
            arrays[name] = self._session.host_array(tuple(map(int, shape)), specs[name].dtype)
        return arrays

    def predict(self, items: Iterable[Any]) -> Arrays:
        """Arrays by name, with a row for each text, pair of texts, image or recording.

        The items are prepared as the samples were, and run in batches that fit a profile.
        """
        return self._predictor.arrays(items, self.run)

    @property
    def _predictor(self) -> Predictor:
        """Before Python 3.12, `cached_property` has a lock that a forked child may find taken."""
        if self._made_predictor is None:
            manifest = self._manifest
            signature = Signature(manifest.inputs, manifest.outputs)
            batch = manifest.serving.batch if manifest.serving else None
            self._made_predictor = Predictor(self._processing, signature, manifest.profiles, batch)
        return self._made_predictor

    def refitter(self, *, validate: bool = True, threads: int | None = None) -> Any:
        """Puts new weights into this loaded TensorRT engine. No gate checks the result."""
        return self._pool.with_one(lambda _: self._session.refitter(validate, threads, self._refit))

    def _refit(self, action: Callable[[], None]) -> None:
        def refit() -> None:
            self._pool.check()
            try:
                action()
            except PlanforgeError as error:  # it may hold some of the new weights
                self._pool.close()
                raise PlanforgeError(f"{error}\nThe engine is closed. Load it again.") from None

        self._pool.with_all(refit)

    def close(self) -> None:
        """Waits for earlier calls, then frees the engine. Leaving a `with` block does the same."""
        self._pool.with_all(self._pool.close)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _from_lists(name: str, values: Any) -> Any:
    try:
        return np.asarray(values) if isinstance(values, (list, tuple)) else values
    except ValueError:
        raise PlanforgeError(f"the rows of input {name!r} differ in length. Pad them.") from None


def load(
    folder: str | os.PathLike[str],
    *,
    key: str | os.PathLike[str] | None = None,
    device: int = 0,
    streams: int | None = None,
    stream: int | None = None,
    max_cuda_graphs: int = MAX_CUDA_GRAPHS,
) -> Engine:
    """Checks a release's hashes and compatibility, then loads it with its runtime knobs.

    With `key`, a public key's file, the release must be signed by it.
    `streams` calls can run at once, and further ones wait their turn. The default is the number
    that the release was tuned for, or 1. Or `stream` is the handle of the one CUDA stream to
    compute on. If the release uses CUDA graphs, the first `max_cuda_graphs` input shapes on each
    stream get one, and further shapes run without.
    """
    for name, path in (("folder", folder), ("key", "" if key is None else key)):
        if not isinstance(path, (str, os.PathLike)):
            raise PlanforgeError(f"`{name}` is of type {type(path).__name__}. Pass a path.")
    numbers = {"device": device, "stream": stream or 0, "max_cuda_graphs": max_cuda_graphs}
    for name, number in numbers.items():
        if not isinstance(number, Integral) or number < 0:
            raise PlanforgeError(f"`{name}` is {number!r}. Pass a whole number, 0 or more.")
    if streams is not None and (not isinstance(streams, Integral) or streams < 1):
        raise PlanforgeError(f"`streams` is {streams!r}. Pass a whole number, 1 or more.")
    if stream and (streams or 1) > 1:
        raise PlanforgeError(
            f"`streams` is {streams}, but `stream` puts all calls on one. Leave one of them out."
        )
    release = Path(folder)
    manifest = verify(release, None if key is None else Path(key))
    if (device or stream) and not declared(manifest.backend.name).dialect.on_gpu:
        warnings.warn(
            f"this release runs on the CPU ({manifest.backend.name}), so `device` and `stream` "
            "do nothing. To use a GPU, build it with a GPU's backend.",
            stacklevel=2,
        )
    backend = open_backend(manifest.backend.name)
    check_compatible(manifest, backend.platform(device))
    stream = stream or None  # the default stream cannot be captured
    spec = replace(
        engine_spec(manifest, release, device), max_cuda_graphs=max_cuda_graphs, stream=stream
    )
    processing = verified_content(release, manifest, (PROCESSING_FILE, TOKENIZER_FILE))
    tuned = manifest.serving.streams if manifest.serving and not stream else 1
    return Engine(manifest, open_session(backend, spec), processing, streams or tuned)


def engine_spec(manifest: Manifest, release: Path, device: int) -> EngineSpec:
    signature = Signature(manifest.inputs, manifest.outputs)
    plugins = tuple(str(release / plugin) for plugin in manifest.backend.plugins)
    spec = EngineSpec(str(release), signature, manifest.profiles, manifest.knobs, device, plugins)
    return replace(spec, packing=manifest.packing)
