"""Facts about this machine that cost milliseconds: no CUDA context, no runtime."""

import contextlib
import ctypes
import os
import platform
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_BUSY_PERCENT = 20  # a desktop takes less
_SETTLING_SECONDS = 2.0  # the driver's figure lags our own work by up to a second


def cpu_name() -> str:
    name = platform.processor() or platform.machine()
    if match := re.search(r"^model name\s*: (.*)$", _read("/proc/cpuinfo"), re.MULTILINE):
        name = match[1]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{name}, {cores} threads"


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


@contextlib.contextmanager
def _open_nvml() -> Iterator[ctypes.CDLL | None]:
    """Through ctypes, because the worker's interpreter may have nothing but the runtime."""
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        nvml = None
    if nvml is None or nvml.nvmlInit_v2():
        yield None
        return
    try:
        yield nvml
    finally:
        nvml.nvmlShutdown()


def _nvml() -> tuple[str, list[str]]:
    """The driver's version and the GPUs' names."""
    with _open_nvml() as nvml:
        if nvml is None:
            return "", []
        text, count, names = ctypes.create_string_buffer(96), ctypes.c_uint(), []
        nvml.nvmlSystemGetDriverVersion(text, len(text))
        version = text.value.decode()
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        for index in range(count.value):
            handle = ctypes.c_void_p()
            if not nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)):
                nvml.nvmlDeviceGetName(handle, text, len(text))
                names.append(text.value.decode())
        return version, names


def visible_device(device: int) -> str:
    """The machine's own index or UUID for this process's CUDA device."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return visible[device].strip() if device < len(visible) and visible[device] else str(device)


def is_busy(device: int) -> bool:
    """Whether something keeps this CUDA device at work while this process waits.

    Counting processes would not do: a container sees none, and an idle one does no harm.
    """
    wanted, handle = visible_device(device), ctypes.c_void_p()
    with _open_nvml() as nvml:
        if nvml is None:
            return False
        if wanted.isdigit():
            failed = nvml.nvmlDeviceGetHandleByIndex_v2(int(wanted), ctypes.byref(handle))
        else:
            failed = nvml.nvmlDeviceGetHandleByUUID(wanted.encode(), ctypes.byref(handle))
        percent, end = (ctypes.c_uint * 2)(), time.monotonic() + _SETTLING_SECONDS
        while not (failed or nvml.nvmlDeviceGetUtilizationRates(handle, percent)):
            if percent[0] < _BUSY_PERCENT or time.monotonic() > end:
                return bool(percent[0] >= _BUSY_PERCENT)
            time.sleep(0.05)
    return False


def driver_version() -> str:
    # Jetson boards may have no NVML; their driver comes with the L4T release.
    return _nvml()[0] or _read("/etc/nv_tegra_release").partition("\n")[0] or "unknown"


@dataclass(frozen=True)
class Inventory:
    cpu: str
    driver: str
    gpus: list[str]


def inventory() -> Inventory:
    return Inventory(cpu_name(), *_nvml())


def loaded_libraries() -> list[str]:
    """The NVIDIA and ONNX Runtime libraries in this process. Linux only."""
    pattern = r" (/.*/(?:libnv|libcu|libtensorrt|libonnxruntime|onnxruntime_pybind)[^/\n]*)$"
    return sorted(set(re.findall(pattern, _read("/proc/self/maps"), re.MULTILINE)))


def toolkit_versions() -> dict[str, str]:
    """The versions of the CUDA runtime and of cuDNN, if this process has loaded them."""
    versions = {}
    for path in loaded_libraries():
        name, number = Path(path).name, ctypes.c_int()
        if name.startswith("libcudart.so"):
            ctypes.CDLL(path).cudaRuntimeGetVersion(ctypes.byref(number))
            versions["cuda"] = f"{number.value // 1000}.{number.value % 1000 // 10}"
        elif name.startswith("libcudnn.so"):
            parts = []
            for part in range(3):
                ctypes.CDLL(path).cudnnGetProperty(part, ctypes.byref(number))
                parts.append(str(number.value))
            versions["cudnn"] = ".".join(parts)
    return versions
