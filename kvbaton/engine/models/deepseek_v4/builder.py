"""Loads DeepSeek-V4's tensors and page fields into the shared layers."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from kvbaton.engine.models.family import Activations
from kvbaton.engine.models.layers.hyper_connections import (
    HyperConnection,
    HyperDecoderLayer,
    HyperMtpLayer,
    join_streams,
)
from kvbaton.engine.models.layers.mlp import ExpertStack, Mlp, Moe, MoeRouter
from kvbaton.engine.models.layers.norm import RMSNorm
from kvbaton.engine.models.layers.vocabulary import Embedding, OutputHead
from kvbaton.engine.models.layers.windowed_attention import (
    CompressedHistory,
    Compressor,
    EntryIndexer,
    GroupedHeads,
    KeyCache,
    TrailingRope,
    WindowedAttention,
)
from kvbaton.kernels.ops import Routing

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.cache.pool import ModelFields
    from kvbaton.engine.checkpoint.loader import WeightLoader
    from kvbaton.engine.distributed.group import Shard
    from kvbaton.engine.models.deepseek_v4.config import DeepseekV4Config, LayerSpec
    from kvbaton.engine.models.rope import RotaryTables
    from kvbaton.engine.runner.batch import Batch


class _Builder:
    def __init__(
        self, config: DeepseekV4Config, weights: WeightLoader, fields: ModelFields, rotary: RotaryTables
    ) -> None:
        self.config = config
        self.weights = weights
        self.fields = fields
        self.ops = ops = weights.ops
        self.window_rope, self.compress_rope = (
            TrailingRope(ops, rotary.table(rope, config.qk_rope_head_dim, config.max_position_embeddings))
            for rope in (config.window_rope, config.compress_rope)
        )
        self.unweighted_norm = cache(lambda width: RMSNorm(ops, ops.empty(width).fill_(1), float(config.rms_norm_eps)))

    def norm(self, module: str) -> RMSNorm:
        return RMSNorm(self.ops, self.weights.float32(f"{module}.weight"), float(self.config.rms_norm_eps))

    def connection(self, prefix: str, norm: str) -> HyperConnection:
        config, count = self.config, self.config.hc_mult
        gates, base, scales = (self.weights.float32(f"{prefix}_{name}") for name in ("fn", "base", "scale"))
        for number, scale in enumerate(scales):  # for the reading gates, the writing gates, and all the rest
            gates[number * count : (number + 1) * count if number < 2 else None] *= scale
        return HyperConnection(
            ops=self.ops,
            num_streams=count,
            streams_norm=self.unweighted_norm(count * config.hidden_size),
            gates=self.ops.pack(gates, base),
            norm=self.norm(norm),
            iterations=config.hc_sinkhorn_iters,
            eps=config.hc_eps,
        )

    def decoder_layer(self, layer: LayerSpec, first_position: int = 0) -> HyperDecoderLayer:
        prefix = layer.prefix
        return HyperDecoderLayer(
            attention_connection=self.connection(f"{prefix}.hc_attn", f"{prefix}.attn_norm"),
            attention=self._attention(layer, first_position),
            moe_connection=self.connection(f"{prefix}.hc_ffn", f"{prefix}.ffn_norm"),
            moe=self._moe(layer),
        )

    def mtp_layer(self, layer: LayerSpec) -> HyperMtpLayer:
        prefix = layer.prefix
        return HyperMtpLayer(
            ops=self.ops,
            embedding_norm=self.norm(f"{prefix}.enorm"),
            embedding_projection=self.weights.linear(f"{prefix}.e_proj"),
            hidden_norm=self.norm(f"{prefix}.hnorm"),
            hidden_projection=self.weights.linear(f"{prefix}.h_proj"),
            layer=self.decoder_layer(layer, first_position=1),  # it has no row for token 0
            head=self.connection(f"{prefix}.hc_head", f"{prefix}.norm"),
            carry=self.fields["carry"],
        )

    def _keys(self, name: str) -> KeyCache:
        return self.fields.with_scales(f"{name}.latent"), self.fields[f"{name}.rope"]

    def _attention(self, layer: LayerSpec, first_position: int) -> WindowedAttention:
        config, prefix = self.config, f"{layer.prefix}.attn"
        return WindowedAttention(
            ops=self.ops,
            q_lora_rank=config.q_lora_rank,
            head_dim=config.head_dim,
            down=self.weights.linear(f"{prefix}.wq_a", f"{prefix}.wkv"),
            q_norm=self.norm(f"{prefix}.q_norm"),
            key_norm=self.norm(f"{prefix}.kv_norm"),
            head_norm=self.unweighted_norm(config.head_dim),
            rope=self.compress_rope if layer.ratio else self.window_rope,
            heads=self.weights.group.shard(lambda shard: self._heads(prefix, shard)),
            history=self._history(layer) if layer.ratio else None,
            ring=self._keys(f"{layer.prefix}.window"),
            window_size=config.sliding_window,
            page_size=self.fields.page_size,
            first_position=first_position,
        )

    def _heads(self, prefix: str, shard: Shard) -> GroupedHeads:
        weights, num_groups = self.weights, self.config.o_groups // shard.num_shards
        return GroupedHeads(
            num_groups=num_groups,
            q_up=weights.linear(f"{prefix}.wq_b", outputs=shard),
            sinks=weights.float32(f"{prefix}.attn_sink")[shard.part_of(self.config.num_attention_heads)].clone(),
            out_down=weights.grouped(f"{prefix}.wo_a", num_groups, outputs=shard),
            out_up=weights.linear(f"{prefix}.wo_b", inputs=shard),
        )

    def _history(self, layer: LayerSpec) -> CompressedHistory:
        prefix = f"{layer.prefix}.attn"
        modules, indexer = ["compressor.wkv", "compressor.wgate"], None
        if layer.has_indexer:
            modules += ["indexer.compressor.wkv", "indexer.compressor.wgate", "indexer.weights_proj"]
            indexer = EntryIndexer(
                ops=self.ops,
                group=self.weights.group,
                num_heads=self.config.index_n_heads,
                topk=self.config.index_topk,
                query=self.weights.linear(f"{prefix}.indexer.wq_b"),
                compressor=self._compressor(f"{prefix}.indexer.compressor", layer, "index_snapshots"),
                key_cache=self.fields.with_scales(f"{layer.prefix}.index"),
            )
        return CompressedHistory(
            ops=self.ops,
            projection=self.weights.linear(*(f"{prefix}.{module}" for module in modules)),
            compressor=self._compressor(f"{prefix}.compressor", layer, "snapshots"),
            indexer=indexer,
            cache=self._keys(f"{layer.prefix}.entries"),
        )

    def _compressor(self, prefix: str, layer: LayerSpec, snapshots: str) -> Compressor:
        return Compressor(
            ops=self.ops,
            ratio=layer.ratio,
            overlap=layer.overlap,
            position_bias=self.weights.float32(f"{prefix}.ape"),
            norm=self.norm(f"{prefix}.norm"),
            rope=self.compress_rope,
            snapshots=self.fields[f"{layer.prefix}.{snapshots}"],
        )

    def _router(self, layer: LayerSpec) -> MoeRouter:
        config, weights, prefix = self.config, self.weights, f"{layer.prefix}.ffn.gate"
        return MoeRouter(
            ops=self.ops,
            routing=Routing(
                experts_per_token=config.num_experts_per_tok,
                groups=1,
                groups_per_token=1,
                normalize=True,
                scale=config.routed_scaling_factor,
                scoring="sqrtsoftplus",
            ),
            gate=self.ops.pack(weights.float32(f"{prefix}.weight")),  # rounding it would change the experts
            bias=None if layer.hash_routed else weights.float32(f"{prefix}.bias"),
            experts_by_token=weights.ids(f"{prefix}.tid2eid").sort().values if layer.hash_routed else None,
            kept_experts=config.routed_experts.columns_of(config.layers.index(layer), self.fields),
        )

    def _moe(self, layer: LayerSpec) -> Moe:
        config, weights = self.config, self.weights
        routed, shared = f"{layer.prefix}.ffn.experts", f"{layer.prefix}.ffn.shared_experts"
        return Moe(
            weights,
            self._router(layer),
            num_experts=config.n_routed_experts,
            width=config.hidden_size,
            load_stack=lambda experts: ExpertStack(
                ops=self.ops,
                gate_up=weights.experts(routed, experts, "w1", "w3"),
                down=weights.experts(routed, experts, "w2"),
                swiglu_limit=config.swiglu_limit,
            ),
            load_shared=lambda shard: Mlp(
                ops=self.ops,
                gate_up=weights.linear(f"{shared}.w1", f"{shared}.w3", outputs=shard),
                down=weights.linear(f"{shared}.w2", inputs=shard),
                swiglu_limit=config.swiglu_limit,
            ),
        )


class DeepseekV4Model:
    """Its hidden state is all the streams, because the MTP layer goes on from those. `logits` collapses them."""

    def __init__(
        self, config: DeepseekV4Config, weights: WeightLoader, fields: ModelFields, rotary: RotaryTables
    ) -> None:
        builder, stage = _Builder(config, weights, fields, rotary), weights.stage
        self.ops = weights.ops
        self._num_streams = config.hc_mult
        if stage.is_last:  # first, as in `MlaModel`
            self.head = builder.connection("hc_head", "norm")
            self.output_head = OutputHead(weights, "head.weight", config.vocab_size, draft_size=config.vocab_size)
        if config.embeds_on(stage):
            self.embedding = Embedding(weights, "embed.weight", config.vocab_size)
        self.layers = {number: builder.decoder_layer(config.layers[number]) for number in stage.layers}
        self.mtp = builder.mtp_layer(config.layers[-1]) if config.has_mtp and stage.is_last else None

    def embed(self, batch: Batch) -> Tensor:
        return self.embedding(batch.tokens)

    def forward_layers(self, activations: Activations, batch: Batch) -> Activations:
        streams = activations.hidden
        for number, layer in self.layers.items():
            if number == 0:  # every stream starts as the embedding
                streams = join_streams(self.ops, [streams] * self._num_streams, batch)
            streams = layer(streams, batch)
        return Activations(streams)

    def forward(self, batch: Batch, received: Activations | None = None) -> Tensor:
        inputs = received or Activations(self.embed(batch))
        streams = self.forward_layers(inputs, batch).hidden
        if self.mtp:
            self.mtp.store(self.embed(batch) if received else inputs.hidden, streams, batch)
        return streams

    def run_idle_pass(self) -> None:
        for layer in self.layers.values():
            layer.moe.run_idle_pass()

    def logits(self, hidden: Tensor, draft: bool = False) -> Tensor:
        head = self.mtp.head if draft and self.mtp else self.head
        return self.output_head(head.read(hidden), draft)
