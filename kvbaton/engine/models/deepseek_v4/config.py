"""DeepSeek-V4's family: its fingerprint, its page fields, and the columns that address those."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from kvbaton.engine.cache.layout import PageField, precise_dtype, token_fields
from kvbaton.engine.models.causal_lm import CausalLM
from kvbaton.engine.models.deepseek_v4.builder import DeepseekV4Builder
from kvbaton.engine.models.deepseek_v4.dspark_builder import load_dspark
from kvbaton.engine.models.deepseek_v4.settings import DeepseekV4Settings, LayerSpec
from kvbaton.engine.models.deepseek_v4.tensors import compressed_history, list_tensors
from kvbaton.engine.models.family import RowWidths
from kvbaton.engine.runner import columns
from kvbaton.refusals import InputError

if TYPE_CHECKING:
    from kvbaton.engine.cache.pool import ModelFields
    from kvbaton.engine.checkpoint.loader import WeightLoader
    from kvbaton.engine.checkpoint.tensor_spec import TensorSpec
    from kvbaton.engine.models.rope import RotaryTables

# These are never flags, so that workers with different draft depths lay out the same pages.
_RING_SLACK = 8  # the slots of the window's ring beyond the window itself
_NUM_SNAPSHOTS = 8


@dataclass(frozen=True)
class DeepseekV4Config(DeepseekV4Settings):
    DEFAULT_PAGE_SIZE: ClassVar[int] = 2048  # the rings take the same room in a page of any size
    MAX_DRAFT_DEPTH: ClassVar[int] = min(_RING_SLACK, _NUM_SNAPSHOTS) - 2

    def build(self, weights: WeightLoader, fields: ModelFields, rotary: RotaryTables) -> CausalLM:
        builder = DeepseekV4Builder(self, weights, fields, rotary)
        return CausalLM(self, weights, builder, partial(load_dspark, builder) if self.dspark else None)

    @property
    def row_widths(self) -> RowWidths:
        return RowWidths(
            hidden=self.hidden_size,
            residual=self.hc_mult * self.hidden_size,
            attention=2 * self.num_attention_heads * self.head_dim + self.o_groups * self.o_lora_rank,
            expert=2 * self.moe_intermediate_size,
            rotation=2 * self.qk_rope_head_dim,
        )

    def list_tensors(self) -> Iterator[tuple[str, TensorSpec]]:
        return list_tensors(self, partial(compressed_history, self))

    def fingerprint_values(self) -> dict[str, Any]:
        """Spells each key out, so that renaming or adding a field cannot orphan stored pages.

        RoPE's settings are left out, since a config can spell them in two ways. The fingerprint
        has the frequencies instead.
        """
        values: dict[str, Any] = {
            "model_type": self.model_type,
            "dtype": self.dtype,
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "num_hidden_layers": self.num_hidden_layers,
            "max_position_embeddings": self.max_position_embeddings,
            "rms_norm_eps": float(self.rms_norm_eps),
            "layers": [[layer.ratio, layer.has_indexer, layer.hash_routed] for layer in self.layers],
            "rings": [_RING_SLACK, _NUM_SNAPSHOTS],
            "attention": [
                self.num_attention_heads,
                self.head_dim,
                self.qk_rope_head_dim,
                self.sliding_window,
            ],
            "low_ranks": [self.q_lora_rank, self.o_groups, self.o_lora_rank],
            "indexer": [self.index_n_heads, self.index_head_dim, self.index_topk],
            "experts": [
                self.n_routed_experts,
                self.num_experts_per_tok,
                self.moe_intermediate_size,
            ],
            "routed_scaling_factor": float(self.routed_scaling_factor),
            "swiglu_limit": float(self.swiglu_limit),
            "hyper_connections": [self.hc_mult, self.hc_sinkhorn_iters, float(self.hc_eps)],
        }
        if self.dspark:  # its other settings change only the drafts, and no page
            values["dspark_target_layer_ids"] = list(self.dspark.target_layer_ids)
        return values

    def page_fields(self, cache_dtype: str, page_size: int) -> Iterator[PageField]:
        multiple = self._page_multiple
        if page_size % multiple:
            raise InputError(
                f"--page-size {page_size} is not a multiple of {multiple}, as this model's must be",
            )
        for number, layer in enumerate(self.layers):
            for field in self._key_fields(f"{layer.prefix}.window", cache_dtype, self._window_slots(page_size)):
                yield field._replace(layer=number, is_ring=True)
            for field in self._history_fields(layer, cache_dtype, page_size):
                yield field._replace(layer=number)
        if self.has_mtp:
            yield PageField("carry", "float32", slots=1, width=self.hc_mult * self.hidden_size, is_ring=True)

    @property
    def _page_multiple(self) -> int:
        """An entry's tokens must lie in one page."""
        return math.lcm(*self._ratios)

    def _history_fields(self, layer: LayerSpec, cache_dtype: str, page_size: int) -> Iterator[PageField]:
        if not layer.ratio:
            return
        yield from self._entry_fields(layer, cache_dtype, page_size)
        yield self._snapshots_field(f"{layer.prefix}.snapshots", layer.overlap * self.head_dim, page_size)
        if layer.has_indexer:
            yield from self._index_fields(layer, cache_dtype, page_size)
            yield self._snapshots_field(
                f"{layer.prefix}.index_snapshots", layer.overlap * self.index_head_dim, page_size
            )

    def _key_fields(self, name: str, cache_dtype: str, slots: int) -> Iterator[PageField]:
        if cache_dtype == "int8":
            # A key is also a value, whose weight takes in one scale. So all of it counts as the latent.
            yield PageField(f"{name}.rope", cache_dtype, slots, width=0)
            yield from token_fields(f"{name}.latent", cache_dtype, slots, self.head_dim)
            return
        yield from token_fields(f"{name}.latent", cache_dtype, slots, self.head_dim - self.qk_rope_head_dim)
        yield PageField(f"{name}.rope", precise_dtype(cache_dtype), slots, self.qk_rope_head_dim)

    def _entry_fields(self, layer: LayerSpec, cache_dtype: str, page_size: int) -> Iterator[PageField]:
        for field in self._key_fields(f"{layer.prefix}.entries", cache_dtype, page_size // layer.ratio):
            yield field._replace(ratio=layer.ratio)

    def _index_fields(self, layer: LayerSpec, cache_dtype: str, page_size: int) -> Iterator[PageField]:
        for field in token_fields(f"{layer.prefix}.index", cache_dtype, page_size // layer.ratio, self.index_head_dim):
            yield field._replace(ratio=layer.ratio)

    def _snapshots_field(self, name: str, num_channels: int, page_size: int) -> PageField:
        """Each channel of an unfinished entry has a top score, a total and a weighted sum."""
        return PageField(name, "float32", self._snapshot_slots(page_size), 3 * num_channels, is_ring=True)

    def batch_columns(self, page_size: int) -> Iterator[columns.Column]:
        yield columns.RowNumbers()
        yield columns.SpanStarts()
        yield columns.RingSlots(self._window_slots(page_size))
        yield columns.RingSlots(self._snapshot_slots(page_size))
        yield columns.PreviousRingSlots(self._snapshot_slots(page_size))
        for ratio in self._ratios:
            yield columns.EntrySlots(ratio)
            yield columns.EntryStarts(ratio)
            yield columns.LastEntries(ratio)

    @property
    def _ratios(self) -> list[int]:
        return sorted({layer.ratio for layer in self.layers if layer.ratio})

    def _window_slots(self, page_size: int) -> int:
        return min(page_size, self.sliding_window + _RING_SLACK)

    def _snapshot_slots(self, page_size: int) -> int:
        return min(page_size, _NUM_SNAPSHOTS)
