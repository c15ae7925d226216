"""Keeps the books of the simulated card's memory, and of the host's pinned memory."""

import ctypes
import threading
import weakref

import torch
from torch import Tensor

_POISON = 0xFF  # NaN in every floating type, and -1 in every signed one


def poison(host: Tensor) -> None:
    storage = host.untyped_storage()
    ctypes.memset(storage.data_ptr(), _POISON, storage.nbytes())


class Allocation:
    """Lives as long as a tensor on the device, or any view of it."""

    def __init__(self, host: Tensor) -> None:
        self.description = f"{host.dtype} {tuple(host.shape)}"


class CardMemory:
    """As torch does, it keeps freed bytes in a cache, which the driver counts as used. Nothing here fragments."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.allocated = 0
        self.reserved = 0
        self._lock = threading.RLock()  # a collection of garbage may free a tensor at any time

    def allocate(self, host: Tensor) -> Allocation:
        """Counts `host` as memory of the card, and fills it with poison."""
        num_bytes = host.untyped_storage().nbytes()
        with self._lock:
            if self.allocated + num_bytes > self.capacity:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {num_bytes} bytes")
            self.allocated += num_bytes
            self.reserved = max(self.reserved, self.allocated)
        poison(host)
        allocation = Allocation(host)
        weakref.finalize(allocation, self._free, num_bytes).atexit = False
        return allocation

    def empty_cache(self) -> None:
        self.reserved = self.allocated

    def _free(self, num_bytes: int) -> None:
        with self._lock:
            self.allocated -= num_bytes


class PinnedMemory:
    def __init__(self) -> None:
        self._ranges: dict[int, int] = {}  # the size at each address

    def __contains__(self, host: Tensor) -> bool:
        address = host.data_ptr()
        return any(start <= address < start + size for start, size in self._ranges.copy().items())

    def pin(self, host: Tensor) -> Tensor:
        storage = host.untyped_storage()
        self.register(storage.data_ptr(), storage.nbytes())
        weakref.finalize(storage, self._ranges.pop, storage.data_ptr(), None).atexit = False
        return host

    def register(self, address: int, num_bytes: int, flags: int = 0) -> int:
        """Has the arguments and the result of `cudaHostRegister`."""
        self._ranges[address] = num_bytes
        return 0
