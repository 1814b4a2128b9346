"""New weights for a built engine."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from planforge.backends.cuda import cuda_api, device_arrays
from planforge.backends.cuda.cuda_api import DeviceArray
from planforge.backends.protocol import ONNX_FILE, PLAN_FILE, BuildRequest, RefitRequest, Refused
from planforge.backends.tensorrt import compat, parsing
from planforge.backends.tensorrt.library import NUMPY_TYPES, Library
from planforge.errors import choices
from planforge.io import folders, frames, records
from planforge.io.frames import Array

NOT_REFITTABLE = "this engine is not refittable. Build it with backend.options.refittable=on."


class Refitter:
    """Stages weights for an engine. None takes effect before `apply`."""

    def __init__(
        self,
        library: Library,
        engine: Any,
        validate: bool = True,
        threads: int | None = None,
        guard: Callable[[Callable[[], None]], None] = lambda refit: refit(),
        readers: Sequence[cuda_api.Stream] = (),
    ) -> None:
        if not engine.refittable:
            raise Refused(NOT_REFITTABLE)
        library.errors.clear()
        self._library, self._trt, self._guard = library, library.trt, guard
        self._readers = readers  # the streams that run the engine
        with library.refusing("could not start its refitter"):
            self._refitter = library.trt.Refitter(engine, library.logger)
        self._staged: dict[object, object] = {}  # TensorRT reads them only during the refit
        self._converted: list[Array] = []
        if not validate:
            self._needs("weights_validation", "skip the validation of weights")
            self._refitter.weights_validation = False
        if threads is not None:
            self._refitter.max_threads = threads

    def weights(self) -> list[str]:
        """The names of the weights that can be set."""
        return list(self._refitter.get_all_weights())

    def missing(self) -> list[str]:
        """The weights that must be set too, because the engine combines them with staged ones."""
        return list(self._refitter.get_missing_weights())

    def roles(self) -> list[tuple[str, str]]:
        """The layer and role of each weight, for `set_by_role`."""
        layers, roles = self._refitter.get_all()
        return [(layer, role.name.lower()) for layer, role in zip(layers, roles, strict=True)]

    def prototype(self, name: str) -> tuple[int, str]:
        """A weight's number of elements, and its type."""
        self._needs("get_weights_prototype", "describe weights")
        self._check_name(name)
        found = self._refitter.get_weights_prototype(name)
        return found.size, NUMPY_TYPES.get(found.dtype.name, found.dtype.name.lower())

    def set(self, weights: dict[str, Any]) -> None:
        """Stages host or device arrays by name. All are checked before any is staged."""
        given = {name: device_arrays.view(array, None) for name, array in weights.items()}
        for name, array in given.items():
            self._check(name, array)
        for name, array in given.items():
            place = [self._trt.TensorLocation.DEVICE] if isinstance(array, DeviceArray) else []
            if not self._refitter.set_named_weights(name, self._weights(array), *place):
                raise self._library.refusal(f"refused the weight {name!r}")
            self._staged[name] = array

    def set_by_role(self, layer: str, role: str, array: Array) -> None:
        """Stages a host array as a layer's `kernel`, `bias`, `scale`, `shift` or `constant`."""
        if (layer, role) not in self.roles():
            raise Refused(
                f"layer {layer!r} has no refittable {role}. `roles()` lists those there are."
            )
        array, kind = np.ascontiguousarray(array), getattr(self._trt.WeightsRole, role.upper())
        if not self._refitter.set_weights(layer, kind, self._weights(array)):
            raise self._library.refusal(f"refused the {role} of {layer!r}")
        self._staged[layer, role] = array

    def get(self, name: str) -> Array:
        """A staged weight, flat and on the host."""
        if (array := self._staged.get(name)) is None:
            raise Refused(f"no weight {name!r} is staged. Set it first.")
        if isinstance(array, DeviceArray):
            stream = cuda_api.Stream()
            array = stream.download(array)
            stream.wait()
        return np.array(array).reshape(-1)

    def unset(self, name: str) -> None:
        """Takes a staged weight back."""
        self._needs("unset_named_weights", "unset weights")
        if name not in self._staged or not self._refitter.unset_named_weights(name):
            raise self._library.refusal(f"has no staged weight {name!r}")
        del self._staged[name]

    def apply(self, stream: int | None = None) -> None:
        """Refits. On a `stream` it returns at once: keep this object until the stream is done."""
        if missing := self.missing():
            raise Refused(
                f"the engine combines the staged weights with {missing[:8]}. Set those too."
            )
        if stream is not None:
            self._needs("refit_cuda_engine_async", "refit on a stream")

        def refit() -> None:
            refitter = self._refitter
            if not (
                refitter.refit_cuda_engine()
                if stream is None
                else refitter.refit_cuda_engine_async(stream)
            ):
                raise self._library.refusal("could not refit the engine")
            for reader in self._readers if stream is not None else ():
                reader.follow(cuda_api.Stream(stream))

        self._guard(refit)

    def _fill(self, graph: Path) -> None:
        """The parser repeats what it did to the weights at build time, such as transposing."""
        parser = self._trt.OnnxParserRefitter(self._refitter, self._library.logger)
        if not parser.refit_from_file(str(graph / ONNX_FILE)):
            failure = f"could not take the weights from {ONNX_FILE}"
            raise self._library.refusal(failure, *parsing.complaints(parser))
        self.apply()

    def _weights(self, array: Array | DeviceArray) -> Any:
        """The bindings read only NumPy's own types from an array. The others go by address."""
        if isinstance(array, np.ndarray) and array.dtype.isbuiltin == 1:
            return self._trt.Weights(np.ascontiguousarray(array))
        kind = self._type_of(array)
        if isinstance(array, DeviceArray):
            return self._trt.Weights(kind, array.pointer, array.size)
        self._converted.append(memory := _packed(array))
        return self._trt.Weights(kind, memory.ctypes.data, array.size)

    def _type_of(self, array: Array | DeviceArray) -> Any:
        name = next((k for k, v in NUMPY_TYPES.items() if v == array.dtype.name), "")
        return getattr(self._trt.DataType, name, None)

    def _needs(self, attribute: str, what: str) -> None:
        if not hasattr(type(self._refitter), attribute):
            raise Refused(f"TensorRT {self._trt.__version__} cannot {what}. That came with 10.")

    def _check_name(self, name: str) -> None:
        if name not in (known := self.weights()):
            raise Refused(
                f"the engine has no refittable weight {name!r}. Fix: {choices(name, known)}"
            )

    def _check(self, name: str, array: Array | DeviceArray) -> None:
        self._check_name(name)
        if isinstance(array, DeviceArray):
            self._needs("get_weights_location", "refit from device memory")
        if self._type_of(array) is None:
            raise Refused(f"weight {name!r} is {array.dtype}, which TensorRT lacks. Convert it.")
        if hasattr(type(self._refitter), "get_weights_prototype"):
            wanted = self.prototype(name)
            if (array.size, array.dtype.name) != wanted:
                raise Refused(
                    f"weight {name!r} takes {wanted[0]} values of {wanted[1]}, "
                    f"not {array.size} of {array.dtype}."
                )


def _packed(array: Array) -> Array:
    """ml_dtypes gives a 4-bit value a byte. TensorRT puts two in one, the first in the low bits."""
    data = array.reshape(-1).view(np.uint8)
    if array.dtype.name not in (NUMPY_TYPES["INT4"], NUMPY_TYPES["FP4"]):
        return data
    data = np.pad(data & 15, (0, data.size % 2))
    return data[::2] | data[1::2] << 4


def fill_stripped(library: Library, engine: Any, folder: Path) -> None:
    """TensorRT would run an unfilled plan, and give zeros."""
    if not (folder / ONNX_FILE).is_file():
        raise Refused(f"this plan is stripped of its weights, and {ONNX_FILE} is not beside it.")
    Refitter(library, engine)._fill(folder)


def refit_plan(library: Library, request: BuildRequest) -> None:
    """Writes the earlier plan, with the weights of the request's graph, into its folder."""
    assert request.refit
    spec, earlier, folder = request.engine, Path(request.refit.engine), Path(request.engine.folder)
    if spec.knobs.get("strip_weights") == "on":  # it is filled as it loads
        shutil.copyfile(earlier / PLAN_FILE, folder / PLAN_FILE)
        folders.link_files(Path(request.graph), folder)
        return
    _runtime, engine = library.deserialize(earlier / PLAN_FILE, spec)
    refitter = Refitter(library, engine)
    if compat.parser_refits(library.trt):
        refitter._fill(Path(request.graph))
    else:
        _refit_by_name(refitter, request.refit)
    records.write_atomically(folder / PLAN_FILE, engine.serialize())


def _refit_by_name(refitter: Refitter, request: RefitRequest) -> None:
    """For TensorRT 8.6, whose parser cannot refit."""
    with Path(request.weights).open("rb") as stream:
        [weights] = frames.read(stream)[1]
    # That parser narrowed them as it read them.
    weights |= {
        n: a.clip(-(2**31), 2**31 - 1).astype(np.int32)
        for n, a in weights.items()
        if a.dtype == np.int64
    }
    # And it reads zero points as floats. Given INT8 ones, the refit fails on an assertion.
    weights |= {n: a.astype(np.float32) for n, a in weights.items() if a.dtype == np.int8}
    named, roles = weights.keys() & refitter.weights(), set(refitter.roles())
    # It leaves the bias of a quantized convolution without a name.
    unnamed = {
        layer: bias
        for layer, bias in request.biases.items()
        if bias not in named and (layer, "bias") in roles
    }
    if folded := sorted(set(request.changed) - named - set(unnamed.values())):
        raise Refused(f"{folded[:8]} changed, but the engine has folded them into other weights.")
    for layer, bias in unnamed.items():
        refitter.set_by_role(layer, "bias", weights[bias])
    refitter.set({name: weights[name] for name in request.changed if name in named})
    unset = named - set(request.changed)
    while wanted := [name for name in refitter.missing() if name in unset]:
        refitter.set({name: weights[name] for name in wanted})
        unset -= set(wanted)
    refitter.apply()
