"""Loads DeepSeek-V4's tensors and page fields into the shared layers."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from kvbaton.engine.models.deepseek_v4.dspark_builder import with_tap
from kvbaton.engine.models.layers.compressed_keys import (
    CompressedHistory,
    Compressor,
    EntryIndexer,
    KeyCache,
    TrailingRope,
)
from kvbaton.engine.models.layers.decoder import Block, DecoderLayer, FinalNorm
from kvbaton.engine.models.layers.hyper_connections import (
    HyperFinalNorm,
    HyperResidual,
    StreamGates,
)
from kvbaton.engine.models.layers.mtp import MtpDecoderLayer, PerStreamProjection
from kvbaton.engine.models.layers.norm import FusedRMSNorm, RMSNorm
from kvbaton.engine.models.layers.selection import KeySelector
from kvbaton.engine.models.layers.vocabulary import Embedding, OutputHead
from kvbaton.engine.models.layers.windowed_attention import GroupedHeads, History, WindowedAttention
from kvbaton.engine.models.mlp_builder import MlpBuilder, MlpModules
from kvbaton.engine.models.stream_gates import GatesLoader

if TYPE_CHECKING:
    from kvbaton.engine.cache.pool import ModelFields
    from kvbaton.engine.checkpoint.hub_config import RopeSettings
    from kvbaton.engine.checkpoint.loader import WeightLoader
    from kvbaton.engine.distributed.group import Shard
    from kvbaton.engine.models.deepseek_v4.settings import DeepseekV4Settings, LayerSpec
    from kvbaton.engine.models.layers.moe import Moe
    from kvbaton.engine.models.rope import RotaryTables


class DeepseekV4Builder:
    """The `ModelBuilder` of DeepSeek-V4."""

    def __init__(
        self,
        config: DeepseekV4Settings,
        weights: WeightLoader,
        fields: ModelFields,
        rotary: RotaryTables,
    ) -> None:
        self.config = config
        self.weights = weights
        self.fields = fields
        self.ops = weights.ops
        # The fingerprint has the tables' frequencies in the order in which they are made.
        self.window_rope = self._rope(rotary, config.window_rope)
        self.compress_rope = self._rope(rotary, config.compress_rope)
        self._gates_loader = GatesLoader(config, weights)
        self.head_norm: RMSNorm | None = self._unweighted_norm(config.head_dim)
        self.mlps = MlpBuilder(
            weights=weights,
            fields=fields,
            modules=MlpModules(gate="w1", up="w3", down="w2"),
            hidden_size=config.hidden_size,
            num_experts=config.n_routed_experts,
            has_shared_expert=True,
            routing=config.routing,
            routed_experts=config.routed_experts,
            swiglu_limit=config.swiglu_limit,
        )

    def embedding(self) -> Embedding:
        return Embedding(self.weights, "embed.weight", self.config.vocab_size)

    def final_norm(self, prefix: str = "") -> FinalNorm:
        return HyperFinalNorm(self._gates(f"{prefix}hc_head"), self.norm(f"{prefix}norm"))

    def output_head(self) -> OutputHead:
        vocab_size = self.config.vocab_size
        return OutputHead(self.weights, "head.weight", vocab_size, draft_vocab_size=vocab_size)

    def decoder_layer(self, number: int) -> DecoderLayer:
        layer = self.config.layers[number]
        is_mtp_layer = self.config.has_mtp and number == self.config.num_hidden_layers
        first_position = 1 if is_mtp_layer else 0  # the MTP layer has no row for token 0
        attention = self._attention(layer, first_position)
        moe = self._moe(layer, number)
        decoder_layer = DecoderLayer(
            attention_residual=self._residual(layer, "attn", attention),
            attention=attention,
            mlp_residual=self._residual(layer, "ffn", moe),
            mlp=moe,
        )
        return with_tap(decoder_layer, number, self.config, self.ops)

    def mtp_layer(self) -> MtpDecoderLayer:
        number = self.config.num_hidden_layers
        prefix = self.config.layers[number].prefix
        projection = PerStreamProjection(
            ops=self.ops,
            embedding_norm=self.norm(f"{prefix}.enorm"),
            embedding_projection=self.weights.linear(f"{prefix}.e_proj"),
            hidden_norm=self.norm(f"{prefix}.hnorm"),
            hidden_projection=self.weights.linear(f"{prefix}.h_proj"),
        )
        return MtpDecoderLayer(
            projection=projection,
            layer=self.decoder_layer(number),
            final_norm=self.final_norm(f"{prefix}."),
            carry=self.fields["carry"],
        )

    def _rope(self, rotary: RotaryTables, rope: RopeSettings) -> TrailingRope:
        config = self.config
        table = rotary.table(rope, config.qk_rope_head_dim, config.max_position_embeddings)
        return TrailingRope(self.ops, table)

    def norm(self, module: str) -> RMSNorm:
        weight = self.weights.float32(f"{module}.weight")
        return RMSNorm(self.ops, weight, float(self.config.rms_norm_eps))

    def _unweighted_norm(self, width: int) -> RMSNorm:
        return RMSNorm(self.ops, self.ops.empty(width).fill_(1), float(self.config.rms_norm_eps))

    def _residual(self, layer: LayerSpec, block_name: str, block: Block) -> HyperResidual:
        gates = self._gates(f"{layer.prefix}.hc_{block_name}")
        norm = self.norm(f"{layer.prefix}.{block_name}_norm")
        return HyperResidual(gates, FusedRMSNorm(norm, block.input_matrix))

    def _gates(self, prefix: str) -> StreamGates:
        return self._gates_loader.load(prefix)

    def _moe(self, layer: LayerSpec, number: int) -> Moe:
        prefix = f"{layer.prefix}.ffn"
        num_experts, experts_per_token = self.config.experts_of(layer)
        routing = self.config.routing._replace(experts_per_token=experts_per_token)
        mlps = replace(self.mlps, num_experts=num_experts, routing=routing)
        if layer.hash_routed:
            table = self.weights.ids(f"{prefix}.gate.tid2eid").sort().values
            return mlps.moe(prefix, number, router_bias=None, experts_by_token=table)
        return mlps.moe(prefix, number, self.weights.float32(f"{prefix}.gate.bias"))

    def _key_cache(self, name: str) -> KeyCache:
        return self.fields.with_scales(f"{name}.latent"), self.fields[f"{name}.rope"]

    def _attention(self, layer: LayerSpec, first_position: int) -> WindowedAttention:
        config = self.config
        prefix = f"{layer.prefix}.attn"
        heads = self.weights.group.shard(partial(self._heads, prefix))
        return WindowedAttention(
            ops=self.ops,
            q_lora_rank=config.q_lora_rank,
            head_dim=config.head_dim,
            down=self.weights.linear(f"{prefix}.wq_a", f"{prefix}.wkv"),
            q_norm=FusedRMSNorm(self.norm(f"{prefix}.q_norm"), heads.first.q_up),
            key_norm=self.norm(f"{prefix}.kv_norm"),
            head_norm=self.head_norm,
            rope=self.compress_rope if layer.ratio else self.window_rope,
            heads=heads,
            history=self._history(layer) if layer.ratio else None,
            ring=self._key_cache(f"{layer.prefix}.window"),
            window_size=config.sliding_window,
            page_size=self.fields.page_size,
            first_position=first_position,
        )

    def _heads(self, prefix: str, shard: Shard) -> GroupedHeads:
        weights = self.weights
        num_head_groups = self.config.o_groups // shard.num_shards
        own_heads = shard.part_of(self.config.num_attention_heads)
        return GroupedHeads(
            num_head_groups=num_head_groups,
            q_up=weights.linear(f"{prefix}.wq_b", outputs=shard),
            sinks=weights.float32(f"{prefix}.attn_sink")[own_heads].clone(),
            out_down=weights.grouped(f"{prefix}.wo_a", num_head_groups, outputs=shard),
            out_up=weights.linear(f"{prefix}.wo_b", inputs=shard),
        )

    def _history(self, layer: LayerSpec) -> History:
        prefix = f"{layer.prefix}.attn"
        modules = ["compressor.wkv", "compressor.wgate"]
        if layer.has_indexer:
            modules += [
                "indexer.compressor.wkv",
                "indexer.compressor.wgate",
                "indexer.weights_proj",
            ]
        return CompressedHistory(
            ops=self.ops,
            projection=self.weights.linear(*(f"{prefix}.{module}" for module in modules)),
            compressor=self._compressor(f"{prefix}.compressor", layer, "snapshots"),
            indexer=self._indexer(f"{prefix}.indexer", layer) if layer.has_indexer else None,
            cache=self._key_cache(f"{layer.prefix}.entries"),
        )

    def _indexer(self, prefix: str, layer: LayerSpec) -> EntryIndexer:
        selector = KeySelector(
            ops=self.ops,
            tp_group=self.weights.group,
            num_heads=self.config.index_n_heads,
            topk=self.config.index_topk,
            q_up=self.weights.linear(f"{prefix}.wq_b"),
            key_cache=self.fields.with_scales(f"{layer.prefix}.index"),
        )
        compressor = self._compressor(f"{prefix}.compressor", layer, "index_snapshots")
        return EntryIndexer(ops=self.ops, selector=selector, compressor=compressor)

    def _compressor(self, prefix: str, layer: LayerSpec, snapshots_field: str) -> Compressor:
        return Compressor(
            ops=self.ops,
            ratio=layer.ratio,
            overlap=layer.overlap,
            position_bias=self.weights.float32(f"{prefix}.ape"),
            norm=self.norm(f"{prefix}.norm"),
            rope=self.compress_rope,
            snapshots=self.fields[f"{layer.prefix}.{snapshots_field}"],
        )
