"""What Triton's Python backend runs. Users' model repositories import these classes by name."""

import abc
import importlib
import itertools
import json
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from planforge.backends.protocol import DeviceFault
from planforge.errors import PlanforgeError
from planforge.io.frames import Array, Arrays
from planforge.processing.predictor import stack_predictions
from planforge.runtime.engine import load
from planforge.runtime.joined_requests import Joiner, Outcome, each_outcome, refuse_nan

RELEASE_FOLDER = "release"
TEXT, TEXT_PAIR = "text", "text_pair"


class _Model(abc.ABC):
    """Triton starts a process for each instance, and calls these methods."""

    def initialize(self, arguments: Mapping[str, str]) -> None:
        self._triton = importlib.import_module("triton_python_backend_utils")
        _check_numpy(self._triton)
        config = json.loads(arguments["model_config"])
        self._is_batched = config["max_batch_size"] > 0
        as_numpy = self._triton.triton_string_to_numpy
        self._types = {output["name"]: as_numpy(output["data_type"]) for output in config["output"]}
        release = Path(arguments["model_repository"], arguments["model_version"], RELEASE_FOLDER)
        device = int(arguments["model_instance_device_id"])
        self._engine = load(release, device=device, streams=1)  # it gets one batch at a time
        self._fault: DeviceFault | None = None
        self._prepare()

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        feeds = [{t.name(): t.as_numpy() for t in request.inputs()} for request in requests]
        if self._fault is None:
            try:
                return [self._response(outcome) for outcome in self._outcomes(feeds)]
            except DeviceFault as fault:
                self._fault = fault
        message = f"the GPU failed, and the model must be loaded again: {self._fault}"
        return [self._failure(message, "UNAVAILABLE") for _ in requests]

    def is_ready(self) -> bool:
        """Triton asks this from 2026 on."""
        return self._fault is None

    def finalize(self) -> None:
        self._engine.close()

    def _response(self, outcome: Outcome) -> Any:
        if isinstance(outcome, PlanforgeError):
            return self._failure(str(outcome), "INVALID_ARG")
        if isinstance(outcome, Exception):
            self._triton.Logger.log_error("".join(traceback.format_exception(outcome)))
            return self._failure(repr(outcome), "INTERNAL")
        if missing := self._types.keys() - outcome.keys():
            return self._failure(f"this request gave no {', '.join(sorted(missing))}.", "INTERNAL")
        tensors = [
            self._triton.Tensor(name, np.asarray(outcome[name], dtype, order="C"))
            for name, dtype in self._types.items()
        ]
        return self._triton.InferenceResponse(output_tensors=tensors)

    def _failure(self, message: str, code: str) -> Any:
        error = self._triton.TritonError
        return self._triton.InferenceResponse(error=error(message, getattr(error, code)))

    @abc.abstractmethod
    def _prepare(self) -> None: ...

    @abc.abstractmethod
    def _outcomes(self, feeds: Sequence[Arrays]) -> list[Outcome]: ...


class TensorModel(_Model):
    """Takes and returns what `engine.run` does."""

    def _prepare(self) -> None:
        self._joiner = Joiner(self._engine._manifest, self._engine.run)
        # Triton gives an input with one value for each row a second dimension.
        self._flat = [spec.name for spec in self._engine._manifest.inputs if len(spec.dims) == 1]

    def _outcomes(self, feeds: Sequence[Arrays]) -> list[Outcome]:
        if self._is_batched:
            flat = [feed | {name: feed[name].ravel() for name in self._flat} for feed in feeds]
            return self._joiner.outcomes(flat)
        return [each_outcome(lambda one: [self._engine.run(one[0])], [feed])[0] for feed in feeds]


class RawModel(_Model):
    """Takes texts or the bytes of files, and returns what `engine.predict` does."""

    def _prepare(self) -> None:
        self._predictor = self._engine._predictor  # a missing library fails the load

    def _outcomes(self, feeds: Sequence[Arrays]) -> list[Outcome]:
        return each_outcome(self._together, feeds)

    def _together(self, feeds: Sequence[Arrays]) -> list[Arrays]:
        items = [_items(feed) for feed in feeds]
        found = list(self._predictor.each(itertools.chain(*items), self._engine.run))
        if len(feeds) > 1 and self._engine._manifest.packing:
            refuse_nan(array for one in found for array in one.outputs.values())
        rows = iter(found)
        return [stack_predictions(itertools.islice(rows, len(own))) for own in items]


def _items(feed: Arrays) -> list[Any]:
    """Files stay bytes. As a string, an item would name a file on the server."""
    if not all(array.size for array in feed.values()):
        raise PlanforgeError("the request has no items. Send at least one.")
    if feed.keys() == {TEXT_PAIR}:  # Triton only counts the inputs
        raise PlanforgeError(f"input {TEXT!r} is missing. Send it with {TEXT_PAIR!r}.")
    if TEXT not in feed:
        return [bytes(item) for array in feed.values() for item in array.flat]
    texts = _decoded(TEXT, feed[TEXT])
    if TEXT_PAIR not in feed:
        return texts
    seconds = _decoded(TEXT_PAIR, feed[TEXT_PAIR])
    if len(seconds) != len(texts):
        raise PlanforgeError(
            f"{TEXT!r} has {len(texts)} items, and {TEXT_PAIR!r} {len(seconds)}. Send as many."
        )
    return list(zip(texts, seconds, strict=True))


def _decoded(name: str, items: Array) -> list[str]:
    try:
        return [item.decode("utf-8-sig") for item in items.flat]
    except UnicodeDecodeError as error:
        raise PlanforgeError(f"input {name!r} is not UTF-8: {error}. Encode it so.") from None


def _check_numpy(triton: Any) -> None:
    """A backend that was built for NumPy 1 misreads arrays under NumPy 2, and does not say so."""
    sent = triton.Tensor("sent", np.arange(4, dtype=np.int32))
    if triton.Tensor.from_dlpack("read", sent.to_dlpack()).as_numpy().tolist() != [0, 1, 2, 3]:
        raise PlanforgeError(
            f"this Triton's Python backend misreads the arrays of NumPy {np.__version__}. "
            "Install 'numpy<2' for it, or use a later Triton."
        )
