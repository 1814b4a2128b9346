"""Running a release."""

import functools
import json
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from planforge.backends.packed_session import open_session
from planforge.backends.protocol import MAX_CUDA_GRAPHS, EngineSpec, Session
from planforge.backends.registry import open_backend
from planforge.errors import PlanforgeError
from planforge.io import records
from planforge.io.frames import Arrays
from planforge.processing.description import PROCESSING_FILE, TOKENIZER_FILE
from planforge.processing.predictor import Predictor
from planforge.runtime.manifest import Manifest
from planforge.runtime.verify import check_compatible, verified_content, verify
from planforge.shapes.signature import Signature


class Engine:
    """A loaded release. Make one with `load`. Calls from several threads take turns."""

    def __init__(
        self, manifest: Manifest, session: Session, processing: Mapping[str, bytes] | None = None
    ) -> None:
        self._manifest, self._processing = manifest, processing or {}
        self._session: Session | None = session
        self._lock = threading.Lock()
        self._forked_in_use = False
        _engines.add(self)

    @property
    def manifest(self) -> dict[str, Any]:
        """The content of `manifest.json`."""
        return dict(json.loads(json.dumps(records.plain(self._manifest))))

    def run(self, inputs: Mapping[str, Any]) -> Arrays:
        """Outputs by name, on the host. Inputs may be on the GPU, and must fit a profile."""
        if not isinstance(inputs, Mapping):
            example = ", ".join(f"{spec.name!r}: array" for spec in self._manifest.inputs)
            raise PlanforgeError(
                f"`run` takes the inputs by name, but was given a value of type "
                f"{type(inputs).__name__}. Call run({{{example}}})."
            )
        feed = {name: _from_lists(name, values) for name, values in inputs.items()}
        with self._lock:
            return self._open().run(feed)

    def predict(self, items: Iterable[Any]) -> Arrays:
        """Arrays by name, with a row for each text, pair of texts, image or recording.

        The items are prepared as the samples were, and run in batches that fit a profile.
        """
        return self._predictor.arrays(items, self.run)

    @functools.cached_property
    def _predictor(self) -> Predictor:
        signature = Signature(self._manifest.inputs, self._manifest.outputs)
        return Predictor(self._processing, signature, self._manifest.profiles)

    def refitter(self, *, validate: bool = True, threads: int | None = None) -> Any:
        """Puts new weights into this loaded TensorRT engine. No gate checks the result."""
        with self._lock:
            return self._open().refitter(validate, threads, self._refit)

    def _refit(self, action: Callable[[], None]) -> None:
        with self._lock:
            session = self._open()
            try:
                action()
            except PlanforgeError as error:  # it may hold some of the new weights
                self._session = None
                session.close()
                raise PlanforgeError(f"{error}\nThe engine is closed. Load it again.") from None

    def _open(self) -> Session:
        if self._forked_in_use:
            raise PlanforgeError(
                "this process was forked while another thread was using the engine. Load the "
                "release again here, or start processes with multiprocessing's `spawn`."
            )
        if self._session is None:
            raise PlanforgeError("this engine is closed. Load the release again.")
        return self._session

    def close(self) -> None:
        """Frees the engine's memory. Leaving a `with` block does the same."""
        with self._lock:
            if self._session is not None and not self._forked_in_use:
                self._session.close()
                self._session = None

    def _after_fork(self) -> None:
        """The thread that held the lock is gone, and left the session in the middle of a call."""
        if self._lock.locked():
            self._lock, self._forked_in_use = threading.Lock(), True

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _from_lists(name: str, values: Any) -> Any:
    try:
        return np.asarray(values) if isinstance(values, (list, tuple)) else values
    except ValueError:
        raise PlanforgeError(f"the rows of input {name!r} differ in length. Pad them.") from None


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _after_fork() -> None:
    for engine in _engines:
        engine._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def load(
    folder: str | os.PathLike[str],
    *,
    key: str | os.PathLike[str] | None = None,
    device: int = 0,
    stream: int | None = None,
    max_cuda_graphs: int = MAX_CUDA_GRAPHS,
) -> Engine:
    """Checks a release's hashes and compatibility, then loads it with its runtime knobs.

    With `key`, a public key's file, the release must be signed by it.
    `stream` is the handle of a CUDA stream to compute on. If the release uses CUDA graphs, the
    first `max_cuda_graphs` input shapes get one each, and further shapes run without.
    """
    for name, path in (("folder", folder), ("key", "" if key is None else key)):
        if not isinstance(path, (str, os.PathLike)):
            raise PlanforgeError(f"`{name}` is of type {type(path).__name__}. Pass a path.")
    numbers = {"device": device, "stream": stream or 0, "max_cuda_graphs": max_cuda_graphs}
    for name, number in numbers.items():
        if not isinstance(number, Integral) or number < 0:
            raise PlanforgeError(f"`{name}` is {number!r}. Pass a whole number, 0 or more.")
    release = Path(folder)
    manifest = verify(release, None if key is None else Path(key))
    backend = open_backend(manifest.backend.name)
    check_compatible(manifest, backend.platform(device))
    stream = stream or None  # the default stream cannot be captured
    spec = replace(
        engine_spec(manifest, release, device), max_cuda_graphs=max_cuda_graphs, stream=stream
    )
    processing = verified_content(release, manifest, (PROCESSING_FILE, TOKENIZER_FILE))
    return Engine(manifest, open_session(backend, spec), processing)


def engine_spec(manifest: Manifest, release: Path, device: int) -> EngineSpec:
    signature = Signature(manifest.inputs, manifest.outputs)
    plugins = tuple(str(release / plugin) for plugin in manifest.backend.plugins)
    spec = EngineSpec(str(release), signature, manifest.profiles, manifest.knobs, device, plugins)
    return replace(spec, packing=manifest.packing)
