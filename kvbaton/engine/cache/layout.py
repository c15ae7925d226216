"""What a page holds, and where. This is the only list of per-token state. Imports no torch."""

from collections.abc import Iterator
from typing import NamedTuple

from kvbaton.engine.models.hub_config import ModelConfig

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float8_e4m3fn": 1}
FP8_BLOCK = 128  # values for each scale, in pages and in checkpoints
_ALIGNMENT = 64


class Field(NamedTuple):
    name: str
    dtype: str
    slots: int  # the page size, or 1 for a value per page
    width: int

    @property
    def size(self) -> int:
        return ITEM_BYTES[self.dtype] * self.slots * self.width


def _token_fields(name: str, dtype: str, page_size: int, width: int) -> Iterator[Field]:
    yield Field(name, "float8_e4m3fn" if dtype == "fp8_e4m3" else dtype, page_size, width)
    if dtype == "fp8_e4m3":
        yield Field(f"{name}_scale", "float32", page_size, -(-width // FP8_BLOCK))


def model_fields(config: ModelConfig, owner: str, dtype: str, page_size: int) -> Iterator[Field]:
    for layer, has_indexer in enumerate(config.has_indexer):
        yield from _token_fields(f"{owner}.{layer}.latent", dtype, page_size, config.kv_lora_rank)
        yield Field(
            f"{owner}.{layer}.rope", "bfloat16" if dtype == "fp8_e4m3" else dtype, page_size, config.qk_rope_head_dim
        )
        if has_indexer:
            yield from _token_fields(f"{owner}.{layer}.index", dtype, page_size, config.index_head_dim)
    if config.mtp:  # the final hidden state of the page's last committed token
        yield Field(f"{owner}.carry", "float32", 1, config.hidden_size)


class Layout:
    def __init__(self, models: dict[str, ModelConfig], dtype: str, page_size: int) -> None:
        self.page_size = page_size
        self.offsets: dict[Field, int] = {}
        self.page_bytes = 0
        for owner, config in models.items():
            for field in model_fields(config, owner, dtype, page_size):
                self.offsets[field] = self.page_bytes
                self.page_bytes += field.size + -field.size % _ALIGNMENT
