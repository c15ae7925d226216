"""Works out where each field lies in a page.

Only the models and this layout know what a page contains. This module imports no torch.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from kvbaton.engine.distributed.parallel_sizes import Stage
from kvbaton.kernels.ops import FP8_BLOCK, INTEGER_STRIP
from kvbaton.rounding import cdiv, round_up

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float8_e4m3fn": 1, "int16": 2, "int8": 1}
ALIGNMENT = 64  # a cache line
# Triton loads a key in whole vectors only if a slot has a multiple of this many values.
_SLOT_MULTIPLE = 16


class PageField(NamedTuple):
    """A field is a `[slots, width]` array in every page."""

    name: str
    dtype: str  # as torch spells it
    slots: int  # the page size for a value per token, or 1 for a value per page
    width: int
    # This layer writes the field. A page has its fields in layer order, and those without a layer
    # come last.
    layer: int | None = None
    padding: int = 0  # unused values at the end of each slot

    @property
    def num_bytes(self) -> int:
        return ITEM_BYTES[self.dtype] * self.slots * (self.width + self.padding)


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


class PageLayout:
    """Lays out every model's fields, one after another.

    A field's full name starts with its owner's: `target.0.latent`.
    """

    def __init__(
        self,
        fields_by_owner: Mapping[str, Iterable[PageField]],
        page_size: int,
        pad_slots: bool = False,
    ) -> None:
        self.page_size = page_size
        self.offsets: dict[PageField, int] = {}
        self.page_bytes = 0
        for owner, fields in fields_by_owner.items():
            for field in fields:
                if pad_slots and field.dtype != "float32":
                    field = field._replace(padding=-field.width % _SLOT_MULTIPLE)
                field = field._replace(name=f"{owner}.{field.name}")
                self.offsets[field] = self.page_bytes
                self.page_bytes += round_up(field.num_bytes, ALIGNMENT)

    def bytes_of(self, stage: Stage) -> range:
        """Returns the part of each page that a pipeline stage keeps.

        The stages' parts follow one another, and leave no gap.
        """
        start = min(offset for field, offset in self.offsets.items() if stage.has(field.layer))
        others = (offset for field, offset in self.offsets.items() if not stage.has(field.layer))
        later = (offset for offset in others if offset > start)
        return range(start, min(later, default=self.page_bytes))
