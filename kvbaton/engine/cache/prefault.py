"""Has the kernel map a CPU pool's next unused pages before a step first writes them.

A pool takes memory only as it fills. But mapping 200 MB can take many times as long as a step.
"""

import ctypes
import logging
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

log = logging.getLogger(__name__)

MIN_PAGE_BYTES = 32 << 20  # a step can afford to map a smaller page itself
_PAGES_AHEAD = 4  # two new requests, and their prompts' ends
_MADV_POPULATE_WRITE = 23  # since Linux 5.14. It changes no byte, so it needs no hold on the page
_PIECE_BYTES = 2 << 20  # other threads cannot map memory during a call


class Prefaulter:
    """Relies on the allocator, which gives out unused pages in rising order."""

    def __init__(self, memory: np.ndarray) -> None:
        self._memory = memory
        self._num_asked = 0  # the pages below this are mapped, or soon will be
        self._thread = ThreadPoolExecutor(1, "prefault")
        self._madvise = ctypes.CDLL(None, use_errno=True).madvise  # unlike `mmap`'s, this releases the GIL
        self._madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    def on_used(self, page: int) -> None:
        stop = min(page + 1 + _PAGES_AHEAD, len(self._memory))
        if stop > self._num_asked:
            self._thread.submit(self._map, self._memory[max(self._num_asked, page + 1) : stop])
            self._num_asked = stop

    def _map(self, pages: np.ndarray) -> None:
        start = pages.ctypes.data - pages.ctypes.data % mmap.PAGESIZE
        stop = pages.ctypes.data + pages.nbytes
        for address in range(start, stop if pages.size else start, _PIECE_BYTES):
            if self._madvise(address, min(_PIECE_BYTES, stop - address), _MADV_POPULATE_WRITE):
                reason = os.strerror(ctypes.get_errno())
                log.warning("steps will pause as the pool first fills, since it cannot be mapped ahead: %s", reason)
                self._num_asked = len(self._memory)
                return
