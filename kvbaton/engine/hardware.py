"""The cores, memory and GPUs that this process may use. Imports no torch."""

import ctypes
import os
from typing import NamedTuple

from kvbaton.engine import cgroups
from kvbaton.refusals import InputError

_CAPABILITY_ATTRIBUTES = (75, 76)  # the driver's numbers for its major and minor parts


class Gpu(NamedTuple):
    model: str
    capability: int  # 90 is sm_90
    memory: int


def num_cores() -> int:
    """Counts the cores that this process's affinity and every CPU quota allow."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([count, *cgroups.cpu_quotas()])))


def free_host_memory() -> int:
    """Returns the bytes that the host has free, or that the tightest memory limit leaves."""
    import psutil

    return int(min([psutil.virtual_memory().available, *cgroups.memory_left()]))


def find_gpus() -> dict[str, Gpu]:
    """By their names in CUDA_VISIBLE_DEVICES. Asks the driver, so that no CUDA context is made."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise InputError("--device cuda needs an NVIDIA GPU, and this host has no driver (libcuda.so.1)") from None
    count = ctypes.c_int()
    error = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if error or not count.value:
        raise InputError(f"--device cuda needs an NVIDIA GPU, and the driver shows none (CUDA error {error})")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = {}
    for index in range(count.value):
        device, major, minor, size = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
        model = ctypes.create_string_buffer(256)
        error = driver.cuDeviceGet(ctypes.byref(device), index)
        error = error or driver.cuDeviceTotalMem_v2(ctypes.byref(size), device)
        error = error or driver.cuDeviceGetName(model, len(model), device)
        for part, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True):
            error = error or driver.cuDeviceGetAttribute(ctypes.byref(part), attribute, device)
        if error:
            raise InputError(f"the driver does not describe GPU {index} (CUDA error {error})")
        name = visible.split(",")[index].strip() if visible else str(index)
        gpus[name] = Gpu(model.value.decode(), 10 * major.value + minor.value, size.value)
    return gpus
