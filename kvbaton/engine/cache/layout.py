"""Works out where each field lies in a page.

Only the models and this layout know what a page contains. This module imports no torch.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kvbaton.engine.distributed.parallel_sizes import Stage
from kvbaton.kernels.operands import FP8_BLOCK, INTEGER_STRIP
from kvbaton.rounding import cdiv, round_up

ITEM_BYTES = {"float32": 4, "int32": 4, "bfloat16": 2, "float8_e4m3fn": 1, "int16": 2, "int8": 1}
ALIGNMENT = 64  # a cache line
# Triton loads a key in whole vectors only if a slot has a multiple of this many values.
_SLOT_MULTIPLE = 16
# A ring has this many slots more than a sequence needs to go on. So a pass's last rows, be they rejected drafts or
# the end of a prompt, can be taken back.
SPARE_RING_SLOTS = 7
_LARGEST_SMALL_PAGE = 64  # tokens


class PageField(NamedTuple):
    """A field is a `[slots, width]` array in every page.

    Its slots follow the page's tokens, one for each `ratio` of them, unless it is a ring.
    """

    name: str
    dtype: str  # as torch spells it
    slots: int
    width: int
    # This layer writes the field. A page has its fields in layer order, and those without a layer
    # come last.
    layer: int | None = None
    padding: int = 0  # unused values at the end of each slot
    ratio: int = 1  # the last of a slot's tokens writes it
    lead: int = 0  # or else the token that is this many before the last
    # The token at each offset writes the slot `offset % slots`. A value for the whole page is a ring of one.
    is_ring: bool = False
    # Each tensor-parallel shard has an equal share of the width, which only that shard's rank holds.
    sharded: bool = False

    @property
    def num_bytes(self) -> int:
        return self.slots * self.slot_bytes

    @property
    def slot_bytes(self) -> int:
        return ITEM_BYTES[self.dtype] * (self.width + self.padding)

    def dead_slots(self, num_tokens: int, page_size: int) -> list[range]:
        """Returns the slots that a page does not need in order to go on after its first `num_tokens`.

        What those hold depends on the path. A ring needs all but its spare slots, and the tokens that
        the full page will still have.
        """
        if not self.is_ring:
            return [range((num_tokens + self.lead) // self.ratio, self.slots)]
        num_needed = max(1, self.slots - SPARE_RING_SLOTS)
        oldest = max(0, min(num_tokens - num_needed, page_size - self.slots))
        start = num_tokens % self.slots
        stop = start + self.slots - (num_tokens - oldest)
        return [range(start, min(stop, self.slots)), range(stop - self.slots)]


def token_fields(
    name: str, cache_dtype: str, page_size: int, width: int, unrounded: bool = False
) -> Iterator[PageField]:
    """Yields a field with a vector for each token, in `--kv-cache-dtype`.

    FP8 and integers take a second field, for their scales. With `unrounded`, integers leave the last
    channel as a float, which goes into that field too.
    """
    if cache_dtype == "fp8_e4m3":
        yield PageField(name, "float8_e4m3fn", page_size, width)
        yield PageField(f"{name}_scale", "float32", page_size, cdiv(width, FP8_BLOCK))
    elif cache_dtype in ("int8", "int16"):
        num_codes = width - unrounded
        padding = -num_codes % (INTEGER_STRIP // ITEM_BYTES[cache_dtype])
        yield PageField(name, cache_dtype, page_size, num_codes, padding=padding)
        yield PageField(f"{name}_scale", "float32", page_size, 2 + unrounded)
    else:
        yield PageField(name, cache_dtype, page_size, width)


def precise_dtype(cache_dtype: str) -> str:
    """Returns the type of the keys for which 8 bits are too few, such as MLA's RoPE keys with their outliers."""
    return {"fp8_e4m3": "bfloat16", "int8": "int16"}.get(cache_dtype, cache_dtype)


@dataclass(frozen=True)
class HeldBytes:
    """Lists the ranges of every page that one rank holds. Its pool has them end to end."""

    ranges: tuple[range, ...]

    def __len__(self) -> int:
        return sum(map(len, self.ranges))

    def __contains__(self, offset: int) -> bool:
        return any(offset in each for each in self.ranges)

    def locate(self, part: range) -> slice:
        """Returns where a part of one of the ranges lies in a page of the rank's pool."""
        start = sum(len(range(each.start, min(each.stop, part.start))) for each in self.ranges)
        return slice(start, start + len(part))


class PageLayout:
    """Lays out every model's fields, one after another. No offset depends on the parallel sizes.

    A field's full name starts with its owner's: `target.0.latent`. The fields that every
    tensor-parallel rank holds come first. Each shard's fields follow, and their names end in its number.
    """

    def __init__(
        self,
        fields_by_owner: Mapping[str, Iterable[PageField]],
        page_size: int,
        pad_slots: bool = False,
        num_shards: int = 1,
        tp_size: int = 1,
    ) -> None:
        self.page_size = page_size
        self.offsets: dict[PageField, int] = {}
        self.page_bytes = 0
        self._pad_slots = pad_slots
        self._shards_per_rank = num_shards // tp_size
        fields = [
            field._replace(name=f"{owner}.{field.name}") for owner, own in fields_by_owner.items() for field in own
        ]
        self._common = self._append(field for field in fields if not field.sharded)
        self._shards = [
            self._append(_shard_of(field, number, num_shards) for field in fields if field.sharded)
            for number in range(num_shards)
        ]

    @property
    def is_large(self) -> bool:
        """Says whether the partial pages at the ends of prompts and answers are worth keeping.

        A family that has rings is meant for large pages, since those take the same room in a page of any size.
        """
        return self.page_size > _LARGEST_SMALL_PAGE or any(field.is_ring and field.slots > 1 for field in self.offsets)

    def bytes_of(self, stage: Stage, tp_rank: int = 0) -> HeldBytes:
        """Returns the part of each page that a rank keeps. Together, the ranks' parts leave no gap."""
        own_shards = self._shards[tp_rank * self._shards_per_rank :][: self._shards_per_rank]
        ranges = (self._bytes_on(stage, section) for section in (self._common, *own_shards))
        return HeldBytes(tuple(filter(None, ranges)))

    def dead_bytes(self, num_tokens: int) -> Iterator[range]:
        """Yields what to clear in a partial page, for it to be a pure function of its first `num_tokens`."""
        for field, offset in self.offsets.items():
            for slots in field.dead_slots(num_tokens, self.page_size):
                if slots and field.slot_bytes:
                    yield range(offset + slots.start * field.slot_bytes, offset + slots.stop * field.slot_bytes)

    def _append(self, fields: Iterable[PageField]) -> list[PageField]:
        section = []
        for field in fields:
            if not field.is_ring and field.slots * field.ratio != self.page_size:
                raise ValueError(f"{field.name} has {field.slots} slots, so it needs `ratio` or `is_ring`")
            if self._pad_slots and ITEM_BYTES[field.dtype] < 4:
                field = field._replace(padding=-field.width % _SLOT_MULTIPLE)
            section.append(field)
            self.offsets[field] = self.page_bytes
            self.page_bytes += round_up(field.num_bytes, ALIGNMENT)
        return section

    def _bytes_on(self, stage: Stage, section: list[PageField]) -> range:
        own = [field for field in section if stage.has(field.layer)]
        if not own:
            return range(0)
        return range(self.offsets[own[0]], self.offsets[own[-1]] + round_up(own[-1].num_bytes, ALIGNMENT))


def _shard_of(field: PageField, number: int, num_shards: int) -> PageField:
    assert field.width % num_shards == 0, f"the family's `sharded_sizes` let {num_shards} shards split {field.name}"
    return field._replace(name=f"{field.name}.{number}", width=field.width // num_shards)
