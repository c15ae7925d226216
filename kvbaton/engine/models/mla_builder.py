"""Loads an MLA family's tensors and page fields into the shared layers. Imports no torch."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from kvbaton.engine.models.layers.decoder import Block, DecoderLayer, FeedForward
from kvbaton.engine.models.layers.mla import Indexer, MlaAttention, MlaHeads
from kvbaton.engine.models.layers.mtp import ConcatProjection, MtpDecoderLayer
from kvbaton.engine.models.layers.norm import FusedRMSNorm, RMSNorm
from kvbaton.engine.models.layers.residual import PlainFinalNorm, PlainResidual
from kvbaton.engine.models.layers.vocabulary import Embedding, OutputHead
from kvbaton.engine.models.mlp_builder import MLP_MODULES, MlpBuilder
from kvbaton.kernels.operands import Cache, Matrix, NormParams, Scaled

if TYPE_CHECKING:
    from kvbaton.engine.cache.pool import ModelFields
    from kvbaton.engine.checkpoint.loader import WeightLoader
    from kvbaton.engine.distributed.group import Shard
    from kvbaton.engine.models.layers.decoder import FinalNorm, Residual, TokenMixer
    from kvbaton.engine.models.mla_settings import MlaSettings
    from kvbaton.engine.models.rope import RotaryTables

EMBEDDING = "model.embed_tokens.weight"
OUTPUT_HEAD = "lm_head.weight"


class MlaBuilder:
    """The `ModelBuilder` of DeepSeek-V3. A related family overrides the parts that differ."""

    def __init__(
        self,
        config: MlaSettings,
        weights: WeightLoader,
        fields: ModelFields,
        rotary: RotaryTables,
    ) -> None:
        self.config = config
        self.weights = weights
        self.fields = fields
        self.rope_table = None
        if config.ROTATES:
            self.rope_table = rotary.table(config.rope, config.qk_rope_head_dim, config.max_position_embeddings)
        self.mlps = MlpBuilder(
            weights=weights,
            fields=fields,
            modules=MLP_MODULES,
            expert_modules=config.EXPERT_MODULES,
            hidden_size=config.hidden_size,
            num_experts=config.n_routed_experts,
            has_shared_expert=config.n_shared_experts > 0,
            routing=config.routing,
            routed_experts=config.routed_experts,
            swiglu_limit=config.mlp_limit,
        )

    def embedding(self) -> Embedding:
        return Embedding(self.weights, EMBEDDING, self.config.vocab_size)

    def final_norm(self) -> FinalNorm:
        return PlainFinalNorm(self.norm("model.norm"))

    def output_head(self) -> OutputHead:
        config = self.config
        name = EMBEDDING if config.tie_word_embeddings else OUTPUT_HEAD
        return OutputHead(self.weights, name, config.vocab_size, config.draft_vocab_size)

    def decoder_layer(self, number: int) -> DecoderLayer:
        prefix = f"model.layers.{number}"
        attention = self.attention(f"{prefix}.self_attn", number)
        mlp = self.mlp(f"{prefix}.{self.config.mlp_module(number)}", number)
        return DecoderLayer(
            attention_residual=self.residual(f"{prefix}.input_layernorm", attention),
            attention=attention,
            mlp_residual=self.residual(f"{prefix}.post_attention_layernorm", mlp),
            mlp=mlp,
        )

    def mtp_layer(self) -> MtpDecoderLayer:
        number = self.config.num_hidden_layers
        prefix = f"model.layers.{number}"
        projection = ConcatProjection(
            ops=self.weights.ops,
            embedding_norm=self.norm(f"{prefix}.enorm"),
            hidden_norm=self.norm(f"{prefix}.hnorm"),
            projection=self.weights.linear(f"{prefix}.eh_proj"),
        )
        return MtpDecoderLayer(
            projection=projection,
            layer=self.decoder_layer(number),
            final_norm=PlainFinalNorm(self.norm(f"{prefix}.shared_head.norm")),
            carry=self.fields["carry"],
        )

    def norm(self, module: str, eps: float | None = None) -> RMSNorm:
        weight = self.weights.float32(f"{module}.weight")
        return RMSNorm(self.weights.ops, weight, eps or float(self.config.rms_norm_eps))

    def residual(self, norm_module: str, block: Block) -> Residual:
        return PlainResidual(FusedRMSNorm(self.norm(norm_module), block.input_matrix))

    def mlp(self, prefix: str, layer: int) -> FeedForward:
        if not self.config.has_experts[layer]:
            return self.mlps.dense(prefix)
        router_bias = None
        if self.config.ROUTER_HAS_BIAS:
            router_bias = self.weights.float32(f"{prefix}.gate.e_score_correction_bias")
        return self.mlps.moe(prefix, layer, router_bias)

    def indexer(self, prefix: str, layer: int) -> Indexer | None:
        """Returns None, unless a family with sparse attention overrides it."""
        return None

    def indexer_modules(self, prefix: str) -> list[str]:
        """Names the projections of the layer's input that give an indexer's `cache_writes` its inputs."""
        return [f"{prefix}.wk"]

    def attention(self, prefix: str, layer: int) -> TokenMixer:
        config = self.config
        weights = self.weights
        eps = float(config.latent_norm_eps)
        heads = weights.group.shard(partial(self.mla_heads, prefix, layer))
        indexer = self.indexer(f"{prefix}.indexer", layer)

        q_norm = None
        down_modules = []
        if config.q_lora_rank:
            q_norm = FusedRMSNorm(self.norm(f"{prefix}.q_a_layernorm", eps), heads.first.q_up)
            down_modules.append(f"{prefix}.q_a_proj")
        down_modules.append(f"{prefix}.kv_a_proj_with_mqa")
        if indexer:
            down_modules += self.indexer_modules(f"{prefix}.indexer")

        is_mtp_layer = layer == config.num_hidden_layers
        return MlaAttention(
            ops=weights.ops,
            q_lora_rank=config.q_lora_rank,
            kv_lora_rank=config.kv_lora_rank,
            nope_dim=config.qk_nope_head_dim,
            rope_dim=config.qk_rope_head_dim,
            down=weights.linear(*down_modules),
            q_norm=q_norm,
            latent_norm=NormParams(weights.float32(f"{prefix}.kv_a_layernorm.weight"), eps),
            heads=heads,
            is_sparse=config.dense_context > 0,
            indexer=indexer,
            rope_table=self.rope_table,
            interleaved=config.rope_interleave,
            softmax_scale=config.softmax_scale,
            latent_cache=self.fields.with_scales(f"{layer}.latent"),
            rope_cache=self._rope_cache(layer),
            first_position=1 if is_mtp_layer else 0,  # the MTP layer has no row for token 0
        )

    def _rope_cache(self, layer: int) -> Cache:
        ropes = self.fields.with_scales(f"{layer}.rope")
        if isinstance(ropes, Scaled) or ropes.is_floating_point():
            return ropes
        return Scaled(ropes, self.fields[f"{layer}.latent_scale"])  # integers of width 0, whose scales are never used

    def mla_heads(self, prefix: str, layer: int, shard: Shard) -> MlaHeads:
        config = self.config
        weights = self.weights
        num_heads = config.num_attention_heads // shard.num_shards
        k_up: Matrix | None
        if layer in config.split_kv_up_layers:
            k_up = weights.grouped(f"{prefix}.k_b_proj", num_heads, outputs=shard)
            v_up = weights.grouped(f"{prefix}.v_b_proj", num_heads, outputs=shard)
        else:
            k_up, v_up = weights.keys_and_values(f"{prefix}.kv_b_proj", num_heads, config.qk_nope_head_dim, shard)
        q_module = "q_b_proj" if config.q_lora_rank else "q_proj"
        return MlaHeads(
            num_heads=num_heads,
            q_up=weights.linear(f"{prefix}.{q_module}", outputs=shard),
            k_up=k_up,
            v_up=v_up,
            out=weights.linear(f"{prefix}.o_proj", inputs=shard),
        )
