"""Allocates the pool, one `[pages, page_bytes]` byte tensor, and the models' typed views of it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.cache.layout import ALIGNMENT, HeldBytes, PageLayout
from kvbaton.engine.cache.prefault import MIN_PAGE_BYTES, Prefaulter
from kvbaton.engine.runner.device import upload, use_device
from kvbaton.kernels.operands import Cache, Scaled
from kvbaton.kernels.ops import DeviceOps, Ops
from kvbaton.refusals import InputError

_MAX_SUMMED_BYTES = 1 << 29  # of each page in one launch, whose grid CUDA limits


class DeviceMemory:
    """Lets any thread index a pool as an array, though the host reaches the pool only by copies.

    Copies have a stream of their own, so they do not queue behind a step, and are over when their
    call returns.
    """

    def __init__(self, data: Tensor, ops: DeviceOps) -> None:
        self._data = data
        self._ops = ops
        self.shape = tuple(data.shape)
        self.nbytes = data.nbytes
        self.address = data.data_ptr()
        self.gpu = data.device.index if data.is_cuda else None  # None: Triton's interpreter
        self._stream = torch.cuda.Stream(data.device) if data.is_cuda else None

    @contextmanager
    def _copying(self) -> Iterator[None]:
        if self._stream is None:
            yield
        else:
            use_device(self._data.device)
            with torch.cuda.stream(self._stream):
                yield  # torch ends a blocking copy by waiting for the current stream

    def reshape(self, size: int, /) -> "DeviceMemory":
        return DeviceMemory(self._data.view(size), self._ops)

    def copy_out(self, index: int | slice, out: np.ndarray) -> None:
        with self._copying():
            torch.from_numpy(out).copy_(self._data[index])

    def __getitem__(self, index: int | slice) -> np.ndarray:
        use_device(self._data.device)
        shape = self._data[index].shape
        out = torch.empty(shape, dtype=torch.uint8, pin_memory=self._data.is_cuda).numpy()
        self.copy_out(index, out)
        return out

    def __setitem__(self, index: int | slice, content: np.ndarray) -> None:
        if not content.flags.writeable:  # torch warns when it is given a read-only array
            content = content.copy()
        with self._copying():
            self._data[index].copy_(torch.from_numpy(content))

    def clear(self, page: int, parts: list[slice]) -> None:
        with self._copying():
            for part in parts:
                self._data[page, part].zero_()
        if self._stream:
            self._stream.synchronize()

    def checksums(self, pages: list[int], part: slice = slice(None)) -> list[int]:
        totals = [0] * len(pages)
        with self._copying():
            indices = upload(pages, self._data.device)
            for piece in self._data[:, part].split(_MAX_SUMMED_BYTES, dim=1):
                sums = self._ops.checksums(piece, indices).tolist()
                totals = [(total << 64) + piece_sum for total, piece_sum in zip(totals, sums, strict=True)]
        return totals

    def pinned(self, shape: tuple[int, int]) -> np.ndarray:
        """Returns host memory that the device copies to and from directly.

        That memory must live until the process exits.
        """
        memory = np.empty(shape, np.uint8)
        # The pinned allocator of torch would round the size up to a power of two.
        if self._data.is_cuda and memory.size:
            error = int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, 0))
            if error:
                raise InputError(
                    f"cannot pin {memory.nbytes / 1e9:.3g} GB for --hicache-size (CUDA error {error})",
                )
        return memory


def _aligned_zeros(num_pages: int, page_bytes: int) -> np.ndarray:
    """Takes memory only as the pool fills, since numpy asks for huge pages and touches none."""
    size = num_pages * page_bytes
    raw = np.zeros(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].reshape(num_pages, page_bytes)


class PagePool:
    """The pool is one block of memory, which is seen in two ways.

    `memory` is plain bytes, for transports and tiers. `fields` has a `[pages, slots, width]` view
    for each field of the layout, for the models. A rank's pool has only the bytes `held` of
    each page.
    """

    def __init__(self, layout: PageLayout, num_pages: int, ops: Ops, held: HeldBytes | None = None) -> None:
        held = held or HeldBytes((range(layout.page_bytes),))
        self.held = held
        self.memory: np.ndarray | DeviceMemory
        self.prefaulter: Prefaulter | None = None
        if isinstance(ops, DeviceOps):
            self.data = torch.zeros(num_pages, len(held), dtype=torch.uint8, device=ops.device)
            self.memory = DeviceMemory(self.data, ops)
        else:
            self.memory = _aligned_zeros(num_pages, len(held))
            self.data = torch.from_numpy(self.memory)
            if len(held) >= MIN_PAGE_BYTES:
                self.prefaulter = Prefaulter(self.memory)
        self.page_size = layout.page_size
        self._layout = layout
        self.fields: dict[str, Tensor] = {}
        for field, offset in layout.offsets.items():
            if offset in held:
                raw = self.data[:, held.locate(range(offset, offset + field.num_bytes))]
                typed = raw.view(getattr(torch, field.dtype))
                padded = typed.unflatten(1, (field.slots, -1))  # [pages, slots, width + padding]
                self.fields[field.name] = padded[..., : field.width]

    def fields_of(self, owner: str) -> "ModelFields":
        return ModelFields(self.fields, owner, self.page_size)

    def copy(self, source: int, target: int) -> None:
        self.data[target] = self.data[source]

    def trim(self, page: int, num_tokens: int) -> None:
        """Clears all that a partial page does not need in order to go on after its first `num_tokens`.

        Any thread may call this, beside a running step.
        """
        dead = [self.held.locate(part) for part in self._layout.dead_bytes(num_tokens) if part.start in self.held]
        if isinstance(self.memory, DeviceMemory):
            return self.memory.clear(page, dead)
        for part in dead:
            self.memory[page, part] = 0


class ModelFields:
    """Gives one model its views of the pool, by the names that its `page_fields` gave them."""

    def __init__(self, fields: dict[str, Tensor], owner: str, page_size: int) -> None:
        self.page_size = page_size
        self._fields = fields
        self._owner = owner

    def __contains__(self, name: str) -> bool:
        return f"{self._owner}.{name}" in self._fields

    def __getitem__(self, name: str) -> Tensor:
        return self._fields[f"{self._owner}.{name}"]

    def of_shard(self, name: str, number: int) -> Tensor:
        """Returns one tensor-parallel shard's share of a `sharded` field."""
        return self[f"{name}.{number}"]

    def with_scales(self, name: str) -> Cache:
        """Returns what `token_fields` made: one field, or FP8 or integer values and their scales."""
        scales = self._fields.get(f"{self._owner}.{name}_scale")
        return self[name] if scales is None else Scaled(self[name], scales)
