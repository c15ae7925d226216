"""Loads the parts of DeepSeek-V4.1 that differ from V4's."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from kvbaton.engine.models.deepseek_v4.builder import DeepseekV4Builder
from kvbaton.engine.models.deepseek_v41.tensors import engram_weight_names
from kvbaton.engine.models.layers.compressed_keys import Compressor
from kvbaton.engine.models.layers.engram import EngramResidual, NgramLookup
from kvbaton.engine.models.layers.hyper_connections import LaggingHyperResidual
from kvbaton.engine.models.layers.norm import FusedRMSNorm
from kvbaton.engine.models.layers.residual import PlainFinalNorm
from kvbaton.engine.models.layers.shared_entries import EntryWriter, SharedHistory, SharedIndexer

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.cache.pool import ModelFields
    from kvbaton.engine.checkpoint.loader import WeightLoader
    from kvbaton.engine.models.deepseek_v4.settings import LayerSpec
    from kvbaton.engine.models.deepseek_v41.engram_settings import EngramSettings
    from kvbaton.engine.models.deepseek_v41.settings import DeepseekV41Settings
    from kvbaton.engine.models.layers.decoder import Block, DecoderLayer, Residual
    from kvbaton.engine.models.rope import RotaryTables
    from kvbaton.kernels.operands import Cache


class DeepseekV41Builder(DeepseekV4Builder):
    config: DeepseekV41Settings

    def __init__(
        self, config: DeepseekV41Settings, weights: WeightLoader, fields: ModelFields, rotary: RotaryTables
    ) -> None:
        super().__init__(config, weights, fields, rotary)
        self.head_norm = None
        self.lookups: list[NgramLookup] = []  # of the layers that have been loaded

    def final_norm(self, prefix: str = "") -> PlainFinalNorm:
        return PlainFinalNorm(self.norm(f"{prefix}norm"))

    def decoder_layer(self, number: int) -> DecoderLayer:
        layer = super().decoder_layer(number)
        engram = self.config.engram
        if not engram or number not in engram.hashes:
            return layer
        return replace(layer, attention_residual=self._engram(engram, number, layer.attention_residual))

    def _engram(self, engram: EngramSettings, number: int, residual: Residual) -> EngramResidual:
        weights = self.weights
        prefix = self.config.layers[number].prefix

        def join_weights() -> Tensor:
            first, *others = (weights.read(f"{prefix}.{name}").float() for name in engram_weight_names(engram))
            return math.prod(others, start=first.clone())

        lookup = NgramLookup(
            table=weights.map_table(f"{prefix}.engram.embed.weight"),
            row_width=engram.head_dim,
            classes=engram.classes(self.config.vocab_size),
            ngram_hash=engram.hashes[number],
            device=self.ops.device,
        )
        self.lookups.append(lookup)
        return EngramResidual(
            ops=self.ops,
            lookup=lookup,
            projection=weights.linear(f"{prefix}.engram.wkv"),
            match_weight=weights.keep(f"{prefix}.engram", join_weights),
            eps=float(self.config.rms_norm_eps),
            residual=residual,
        )

    def _residual(self, layer: LayerSpec, block_name: str, block: Block) -> LaggingHyperResidual:
        last_layers = (self.config.layers[self.config.num_hidden_layers - 1], self.config.layers[-1])
        return LaggingHyperResidual(
            gates=self._gates(f"{layer.prefix}.hc_{block_name}"),
            norm=FusedRMSNorm(self.norm(f"{layer.prefix}.{block_name}_norm"), block.input_matrix),
            is_last=block_name == "ffn" and layer in last_layers,
        )

    def _history(self, layer: LayerSpec) -> SharedHistory:
        config = self.config
        number = config.layers.index(layer)
        source = config.layers[config.source_of(number)]
        entry_cache = self._key_cache(f"{source.prefix}.entries")
        index_cache = self.fields.with_scales(f"{source.prefix}.index")
        modules = ["compressor.wkv", "compressor.wgate"][: layer.ratio] if layer is source else []
        modules = [f"{layer.prefix}.attn.{module}" for module in (*modules, "indexer.weights_proj")]
        return SharedHistory(
            ops=self.ops,
            ratio=layer.ratio,
            cache=entry_cache,
            projection=self.weights.linear(*modules) if layer.has_indexer else None,
            writer=self._entry_writer(layer, index_cache) if layer is source else None,
            indexer=self._shared_indexer(number, index_cache) if layer.has_indexer else None,
            is_last_reader=number + 1 in config.stage_starts,
        )

    def _entry_writer(self, layer: LayerSpec, index_cache: Cache) -> EntryWriter:
        prefix = f"{layer.prefix}.attn"
        norm = self.norm(f"{prefix}.compressor.norm")
        compressor = None
        if layer.ratio > 1:
            compressor = Compressor(
                ops=self.ops,
                ratio=layer.ratio,
                overlap=1,
                position_bias=self.ops.empty(layer.ratio, self.config.head_dim).zero_(),
                norm=norm,
                rope=self.compress_rope,
                snapshots=self.fields[f"{layer.prefix}.snapshots"],
            )
        return EntryWriter(
            ops=self.ops,
            ratio=layer.ratio,
            compressor=compressor,
            norm=norm,
            rope=self.compress_rope,
            index_projection=self.weights.linear(f"{prefix}.indexer.wk"),
            index_norm=self.norm(f"{prefix}.indexer.k_norm"),
            cache=self._key_cache(f"{layer.prefix}.entries"),
            index_cache=index_cache,
        )

    def _shared_indexer(self, number: int, index_cache: Cache) -> SharedIndexer:
        config = self.config
        layer = config.layers[number]
        picking_layer, num_blocks, block_size = config.candidates or (None, 0, 0)
        return SharedIndexer(
            ops=self.ops,
            tp_group=self.weights.group,
            ratio=layer.ratio,
            num_heads=config.index_n_heads,
            topk=config.index_topk,
            q_up=self.weights.linear(f"{layer.prefix}.attn.indexer.wq_b"),
            rope=self.compress_rope,
            key_cache=index_cache,
            block_size=block_size,
            num_blocks_to_pick=num_blocks if number == picking_layer else 0,
        )
