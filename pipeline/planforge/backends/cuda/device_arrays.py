"""Other libraries' GPU arrays, seen in place through DLPack or the CUDA array interface."""

import ctypes
import importlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from planforge.backends.cuda import cuda_api
from planforge.backends.cuda.cuda_api import DeviceArray
from planforge.errors import PlanforgeError
from planforge.io.frames import Array

PLAIN_CUDA = 2  # one of DLPack's device types
_ON_CUDA = (PLAIN_CUDA, 13)  # or managed memory
_KINDS = {0: "int", 1: "uint", 2: "float"}
_BOOL = 6
_OF_ML_DTYPES = {4: "bfloat16", 10: "float8_e4m3fn"}  # weights may have these
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


def view(array: Any, stream: int | None) -> Array | DeviceArray:
    """A device array is ready for work on `stream` afterwards. Anything else becomes NumPy's."""
    if isinstance(array, (np.ndarray, np.generic)):
        return np.asarray(array, order="C")
    if hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _ON_CUDA:
        found = from_capsule(array.__dlpack__(stream=stream or 1))
        if stream is None:
            cuda_api.Stream(1).wait()
        return found
    if (described := getattr(array, "__cuda_array_interface__", None)) is None:
        return np.asarray(array, order="C")
    shape, dtype = tuple(described["shape"]), np.dtype(described["typestr"])
    _check_dense(shape, [step // dtype.itemsize for step in described.get("strides") or ()])
    if described.get("stream") not in (None, stream):
        cuda_api.Stream(described["stream"]).wait()
    return DeviceArray(described["data"][0], shape, dtype, array)


def from_capsule(capsule: object) -> DeviceArray:
    """The capsule is kept, not consumed, so its own destructor releases the tensor."""
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    dtype = _type_of(tensor)
    shape = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
    _check_dense(shape, tensor.strides[: tensor.rank] if tensor.strides else ())
    return DeviceArray((tensor.data or 0) + tensor.offset, shape, dtype, capsule)


def moved_to_gpu(capsule: object, device: int) -> object:
    """Marks a host's capsule as being of memory on that GPU."""
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    tensor.device_type, tensor.device = PLAIN_CUDA, device
    return capsule


def _type_of(tensor: _Tensor) -> np.dtype[Any]:
    if tensor.code not in (*_KINDS, _BOOL, *_OF_ML_DTYPES) or tensor.lanes != 1:
        raise PlanforgeError("a device array has a type that NumPy lacks. Convert it first.")
    if name := _OF_ML_DTYPES.get(tensor.code):
        try:
            importlib.import_module("ml_dtypes")  # it teaches NumPy the name
            return np.dtype(name)
        except ImportError:
            raise PlanforgeError(f"a device array is {name}. Install ml_dtypes for it.") from None
    return np.dtype("bool" if tensor.code == _BOOL else f"{_KINDS[tensor.code]}{tensor.bits}")


def _check_dense(shape: tuple[int, ...], strides: Sequence[int]) -> None:
    for axis, stride in enumerate(strides if math.prod(shape) else ()):
        if shape[axis] > 1 and stride != math.prod(shape[axis + 1 :]):
            raise PlanforgeError("a device array is not contiguous. Make a contiguous copy of it.")
