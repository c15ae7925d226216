"""Stands in for `libcuda.so.1`, as far as finding the GPUs needs it. Each call returns 0 for success."""

import os
from typing import Any

NAME = "simulated H100"
CAPABILITY = (9, 0)
_NUM_GPUS = 8
_ATTRIBUTES = {75: CAPABILITY[0], 76: CAPABILITY[1]}  # by their numbers in cuda.h


def _num_visible() -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return len(visible.split(",")) if visible else _NUM_GPUS


def _give(reference: Any, value: int) -> int:
    reference._obj.value = value
    return 0


class Driver:
    def __init__(self, capacity: int) -> None:
        self.cuInit = lambda flags: 0
        self.cuDeviceGetCount = lambda count: _give(count, _num_visible())
        self.cuDeviceGet = _give
        self.cuDeviceTotalMem_v2 = lambda size, device: _give(size, capacity)
        self.cuDeviceGetAttribute = lambda value, attribute, device: _give(value, _ATTRIBUTES[attribute])
        self.cuDeviceGetName = self._get_name

    @staticmethod
    def _get_name(buffer: Any, size: int, device: Any) -> int:
        buffer.value = NAME.encode()
        return 0
