"""Running a release."""

import json
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from planforge.backends.protocol import MAX_CUDA_GRAPHS, EngineSpec, Session
from planforge.backends.registry import open_backend
from planforge.errors import PlanforgeError
from planforge.io import records
from planforge.io.frames import Arrays
from planforge.runtime.manifest import Manifest
from planforge.runtime.verify import check_compatible, verify
from planforge.shapes.signature import Signature


class Engine:
    """A loaded release. Make one with `load`. Calls from several threads take turns."""

    def __init__(self, manifest: Manifest, session: Session) -> None:
        self._manifest = manifest
        self._session: Session | None = session
        self._lock = threading.Lock()

    @property
    def manifest(self) -> dict[str, Any]:
        """The content of `manifest.json`."""
        return dict(json.loads(json.dumps(records.plain(self._manifest))))

    def run(self, inputs: Mapping[str, Any]) -> Arrays:
        """Outputs by name, on the host. Inputs may be on the GPU, and must fit a profile."""
        with self._lock:
            return self._open().run(inputs)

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
        if self._session is None:
            raise PlanforgeError("this engine is closed. Load the release again.")
        return self._session

    def close(self) -> None:
        with self._lock:
            if self._session is not None:
                self._session.close()
                self._session = None

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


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
    release = Path(folder)
    manifest = verify(release, None if key is None else Path(key))
    backend = open_backend(manifest.backend.name)
    check_compatible(manifest, backend.platform(device))
    stream = stream or None  # the default stream cannot be captured
    spec = replace(
        engine_spec(manifest, release, device), max_cuda_graphs=max_cuda_graphs, stream=stream
    )
    return Engine(manifest, backend.load(spec))


def engine_spec(manifest: Manifest, release: Path, device: int) -> EngineSpec:
    signature = Signature(manifest.inputs, manifest.outputs)
    plugins = tuple(str(release / plugin) for plugin in manifest.backend.plugins)
    return EngineSpec(str(release), signature, manifest.profiles, manifest.knobs, device, plugins)
