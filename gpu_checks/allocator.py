"""A model of torch's CUDA caching allocator, at its default settings and on one stream. It holds no memory.

torch takes *segments* from the driver, and cuts *blocks* out of them. It can give a segment back only when all of it
is free, so a small tensor that was cut from a large segment keeps the rest from NCCL and from any larger tensor.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from kvbaton.rounding import round_up

# These are torch's, from `c10/core/AllocatorConfig.h`.
MIN_BLOCK = 512
SMALL_SIZE = 1 << 20  # blocks up to this size have segments of their own
SMALL_SEGMENT = 2 << 20
MIN_LARGE_SIZE = 10 << 20
MEDIUM_SEGMENT = 20 << 20  # for the sizes in between
LARGE_ROUNDING = 2 << 20


class _Pool(NamedTuple):
    is_small: bool
    for_graphs: bool


@dataclass(eq=False, slots=True)
class Block:
    pool: _Pool
    address: int
    size: int
    is_free: bool = True
    before: "Block | None" = None  # its neighbours in the segment
    after: "Block | None" = None

    @property
    def can_be_given_back(self) -> bool:
        """A graph would write to its memory again, so that is kept."""
        return self.is_free and not (self.before or self.after or self.pool.for_graphs)


def _best_fit_order(block: Block) -> tuple[int, int]:
    return block.size, block.address


def _segment_size(size: int) -> int:
    if size <= SMALL_SIZE:
        return SMALL_SEGMENT
    return MEDIUM_SEGMENT if size < MIN_LARGE_SIZE else round_up(size, LARGE_ROUNDING)


class CachingAllocator:
    """Where torch would run out of memory, this goes on, so that `peak` tells by how much it passes `capacity`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.allocated = 0  # in blocks
        self.reserved = 0  # in segments
        self.peak = 0  # the most that was ever reserved and could not be given back
        self._cached = 0  # in segments that can be given back
        self._free_blocks: defaultdict[_Pool, list[Block]] = defaultdict(list)
        self._next_address = 0
        self._is_capturing = False

    @property
    def held(self) -> int:
        return self.reserved - self._cached

    def allocate(self, num_bytes: int) -> Block:
        size = round_up(num_bytes, MIN_BLOCK)
        pool = _Pool(is_small=size <= SMALL_SIZE, for_graphs=self._is_capturing)
        free_blocks = self._free_blocks[pool]
        place = bisect_left(free_blocks, (size, 0), key=_best_fit_order)
        block = free_blocks[place] if place < len(free_blocks) else self._new_segment(pool, _segment_size(size))
        self._take(block)
        remainder = block.size - size
        if remainder >= MIN_BLOCK if pool.is_small else remainder > SMALL_SIZE:
            rest = Block(pool, block.address + size, remainder, before=block, after=block.after)
            if rest.after:
                rest.after.before = rest
            block.after = rest
            block.size = size
            self._put(rest)
        self.allocated += block.size
        self.peak = max(self.peak, self.held)
        return block

    def free(self, block: Block) -> None:
        self.allocated -= block.size
        if (before := block.before) and before.is_free:
            self._take(before)
            block = self._join(before, block)
        if (after := block.after) and after.is_free:
            self._take(after)
            block = self._join(block, after)
        self._put(block)

    def empty_cache(self) -> None:
        for free_blocks in self._free_blocks.values():
            free_blocks[:] = [block for block in free_blocks if not block.can_be_given_back]
        self.reserved -= self._cached
        self._cached = 0

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Does what `torch.cuda.graph` does to memory, for graphs that all share one pool."""
        self.empty_cache()
        self._is_capturing = True
        try:
            yield
        finally:
            self._is_capturing = False

    def _new_segment(self, pool: _Pool, size: int) -> Block:
        if self.reserved + size > self.capacity:
            self.empty_cache()
        block = Block(pool, self._next_address, size)
        self._next_address += size
        self.reserved += size
        self._put(block)
        return block

    def _put(self, block: Block) -> None:
        block.is_free = True
        insort(self._free_blocks[block.pool], block, key=_best_fit_order)
        if block.can_be_given_back:
            self._cached += block.size

    def _take(self, block: Block) -> None:
        if block.can_be_given_back:
            self._cached -= block.size
        free_blocks = self._free_blocks[block.pool]
        del free_blocks[bisect_left(free_blocks, _best_fit_order(block), key=_best_fit_order)]
        block.is_free = False

    @staticmethod
    def _join(first: Block, second: Block) -> Block:
        first.size += second.size
        first.after = second.after
        if first.after:
            first.after.before = first
        return first
