"""Keeps packed weights in huge pages.

Decoding reads all the weights for each token, and huge pages make that a few percent faster.
"""

import math
import weakref
from collections.abc import Callable

import numpy as np

_CHUNK_BYTES = 32 << 20
_CACHE_LINE = 64


class Arena:
    """Cuts arrays from chunks that are large enough for numpy to ask for huge pages.

    A chunk takes memory only as it is filled, and is freed with the last of its arrays.
    """

    def __init__(self) -> None:
        self._chunk: Callable[[], np.ndarray | None] = lambda: None
        self._used = 0

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        chunk = self._chunk()
        if chunk is None or self._used + _CACHE_LINE + size > len(chunk):
            chunk = np.zeros(max(_CHUNK_BYTES, _CACHE_LINE + size), np.uint8)
            self._chunk = weakref.ref(chunk)
            self._used = 0
        padding = -(chunk.ctypes.data + self._used) % _CACHE_LINE
        start = self._used + padding
        self._used = start + size
        return chunk[start : self._used].view(dtype).reshape(shape)
