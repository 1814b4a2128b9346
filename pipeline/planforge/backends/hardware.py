"""Facts about this machine that cost milliseconds: no CUDA context, no runtime."""

import ctypes
import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path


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


def _nvml() -> tuple[str, list[str]]:
    """The driver's version and the GPUs' names.

    Through ctypes, because the worker's interpreter may have nothing but the runtime.
    """
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        return "", []
    if nvml.nvmlInit_v2():
        return "", []
    try:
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
    finally:
        nvml.nvmlShutdown()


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
