"""Finds the cores, memory and GPUs that this process may use. Imports no torch."""

import ctypes
import os
from typing import NamedTuple

from kvbaton.engine import cgroups
from kvbaton.refusals import InputError

# The driver's numbers for the two attributes that make up a GPU's compute capability.
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76


class Gpu(NamedTuple):
    model: str
    capability: int  # 90 is sm_90
    memory: int  # in bytes


def num_cores() -> int:
    """Counts the cores that this process's affinity and every CPU quota allow."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([count, *cgroups.cpu_quotas()])))


def free_host_memory() -> int:
    """Returns the bytes that the host has free, or that the tightest memory limit leaves."""
    import psutil

    return int(min([psutil.virtual_memory().available, *cgroups.memory_left()]))


def find_gpus() -> dict[str, Gpu]:
    """Returns the GPUs by their names in CUDA_VISIBLE_DEVICES. It asks the driver, so that no CUDA context is made."""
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
        name = visible.split(",")[index].strip() if visible else str(index)
        gpus[name] = _describe_gpu(driver, index)
    return gpus


def _describe_gpu(driver: ctypes.CDLL, index: int) -> Gpu:
    def check(error: int) -> None:
        if error:
            raise InputError(f"the driver does not describe GPU {index} (CUDA error {error})")

    device = ctypes.c_int()
    check(driver.cuDeviceGet(ctypes.byref(device), index))
    memory = ctypes.c_size_t()
    check(driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device))
    model = ctypes.create_string_buffer(256)
    check(driver.cuDeviceGetName(model, len(model), device))
    major = ctypes.c_int()
    check(driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device))
    minor = ctypes.c_int()
    check(driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device))
    return Gpu(model=model.value.decode(), capability=10 * major.value + minor.value, memory=memory.value)
