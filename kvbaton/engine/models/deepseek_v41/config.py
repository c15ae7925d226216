"""DeepSeek-V4.1's family: its fingerprint, and the page fields of its source layers."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from kvbaton.engine.models.causal_lm import CausalLM
from kvbaton.engine.models.deepseek_v4 import DeepseekV4Config
from kvbaton.engine.models.deepseek_v4.dspark_builder import load_dspark
from kvbaton.engine.models.deepseek_v41.builder import DeepseekV41Builder
from kvbaton.engine.models.deepseek_v41.settings import DeepseekV41Settings
from kvbaton.engine.models.deepseek_v41.tensors import list_tensors

if TYPE_CHECKING:
    from kvbaton.engine.cache.layout import PageField
    from kvbaton.engine.cache.pool import ModelFields
    from kvbaton.engine.checkpoint.loader import WeightLoader
    from kvbaton.engine.checkpoint.tensor_spec import TensorSpec
    from kvbaton.engine.models.deepseek_v4.settings import LayerSpec
    from kvbaton.engine.models.family import RowWidths
    from kvbaton.engine.models.rope import RotaryTables


@dataclass(frozen=True)
class DeepseekV41Config(DeepseekV41Settings, DeepseekV4Config):
    def build(self, weights: WeightLoader, fields: ModelFields, rotary: RotaryTables) -> CausalLM:
        builder = DeepseekV41Builder(self, weights, fields, rotary)
        model = CausalLM(self, weights, builder, partial(load_dspark, builder) if self.dspark else None)
        model.lookups = builder.lookups
        return model

    @property
    def row_widths(self) -> RowWidths:
        if not self.engram:
            return super().row_widths
        num_rows = sum(len(each.primes) for each in self.engram.hashes.values())
        return super().row_widths._replace(looked_up=num_rows * self.engram.head_dim)

    def list_tensors(self) -> Iterator[tuple[str, TensorSpec]]:
        return list_tensors(self)

    def fingerprint_values(self) -> dict[str, Any]:
        values = super().fingerprint_values() | {
            "kv_source_layer_ids": list(self.kv_source_layer_ids),
            "candidates": list(self.candidates or ()),
        }
        if engram := self.engram:
            hashes = [[number, each.multipliers, each.primes] for number, each in engram.hashes.items()]
            values["engram"] = [hashes, engram.head_dim, engram.pad_token_id]
            values["token_classes"] = zlib.crc32(engram.token_classes)
        return values

    @property
    def _page_multiple(self) -> int:
        """A candidate block must lie in one page too."""
        if not self.candidates:
            return super()._page_multiple
        block_tokens = self.candidates.block_size * self.layers[self.candidates.layer].ratio
        return math.lcm(super()._page_multiple, block_tokens)

    def _history_fields(self, layer: LayerSpec, cache_dtype: str, page_size: int) -> Iterator[PageField]:
        if not self.makes_entries(layer):
            return
        yield from self._entry_fields(layer, cache_dtype, page_size)
        yield from self._index_fields(layer, cache_dtype, page_size)
        if layer.ratio > 1:
            yield self._snapshots_field(f"{layer.prefix}.snapshots", self.head_dim, page_size)
