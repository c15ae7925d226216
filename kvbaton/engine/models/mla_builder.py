"""The forward pass of every MLA family, and how it is made from a checkpoint's tensors. Imports no torch."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from kvbaton.engine.models.family import Activations
from kvbaton.engine.models.layers.decoder import DecoderLayer, MtpDecoderLayer
from kvbaton.engine.models.layers.mla import Indexer, MlaAttention, MlaHeads
from kvbaton.engine.models.layers.mlp import DenseMlp, ExpertStack, Mlp, Moe, MoeRouter
from kvbaton.engine.models.layers.norm import RMSNorm
from kvbaton.engine.models.layers.vocabulary import Embedding, OutputHead
from kvbaton.kernels.ops import NormParams

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.cache.pool import ModelFields
    from kvbaton.engine.checkpoint.loader import WeightLoader
    from kvbaton.engine.distributed.group import Shard
    from kvbaton.engine.models.mla_config import MlaConfig
    from kvbaton.engine.runner.batch import Batch

EMBEDDING = "model.embed_tokens.weight"


@dataclass
class MlaBuilder:
    """Makes the shared layers out of a family's tensors and page fields."""

    config: MlaConfig
    weights: WeightLoader
    fields: ModelFields
    rotations: Tensor

    def norm(self, module: str, eps: float | None = None) -> RMSNorm:
        return RMSNorm(
            self.weights.ops, self.weights.float32(f"{module}.weight"), eps or float(self.config.rms_norm_eps)
        )

    def decoder_layer(self, layer: int) -> DecoderLayer:
        prefix = f"model.layers.{layer}"
        make_mlp = partial(self._moe, layer) if self.config.has_experts[layer] else self._dense_mlp
        return DecoderLayer(
            attention_norm=self.norm(f"{prefix}.input_layernorm"),
            attention=self._attention(f"{prefix}.self_attn", layer),
            mlp_norm=self.norm(f"{prefix}.post_attention_layernorm"),
            mlp=make_mlp(f"{prefix}.mlp"),
        )

    def mtp_layer(self) -> MtpDecoderLayer:
        prefix = f"model.layers.{self.config.num_hidden_layers}"
        return MtpDecoderLayer(
            ops=self.weights.ops,
            embedding_norm=self.norm(f"{prefix}.enorm"),
            hidden_norm=self.norm(f"{prefix}.hnorm"),
            projection=self.weights.linear(f"{prefix}.eh_proj"),
            layer=self.decoder_layer(self.config.num_hidden_layers),
            final_norm=self.norm(f"{prefix}.shared_head.norm"),
            carry=self.fields["carry"],
        )

    def indexer(self, prefix: str, layer: int) -> Indexer | None:
        """A family with sparse attention overrides this."""
        return None

    def _attention(self, prefix: str, layer: int) -> MlaAttention:
        config, weights = self.config, self.weights
        indexer = self.indexer(f"{prefix}.indexer", layer)
        down_modules = [f"{prefix}.kv_a_proj_with_mqa"]
        if config.q_lora_rank:
            down_modules.insert(0, f"{prefix}.q_a_proj")
        if indexer:
            down_modules.append(f"{prefix}.indexer.wk")
        eps = float(config.latent_norm_eps)
        return MlaAttention(
            ops=weights.ops,
            q_lora_rank=config.q_lora_rank,
            kv_lora_rank=config.kv_lora_rank,
            nope_dim=config.qk_nope_head_dim,
            rope_dim=config.qk_rope_head_dim,
            down=weights.linear(*down_modules),
            q_norm=self.norm(f"{prefix}.q_a_layernorm", eps) if config.q_lora_rank else None,
            latent_norm=NormParams(weights.float32(f"{prefix}.kv_a_layernorm.weight"), eps),
            heads=weights.group.shard(lambda shard: self._heads(prefix, shard)),
            indexer=indexer,
            rotations=self.rotations,
            interleaved=config.rope_interleave,
            softmax_scale=config.softmax_scale,
            latent_cache=self.fields.with_scales(f"{layer}.latent"),
            rope_cache=self.fields[f"{layer}.rope"],
            first_position=1 if layer == config.num_hidden_layers else 0,  # the MTP layer has no row for token 0
        )

    def _heads(self, prefix: str, shard: Shard) -> MlaHeads:
        config, weights = self.config, self.weights
        nope_dim = config.qk_nope_head_dim
        head_width = nope_dim + config.v_head_dim
        # Heads cut across FP8 blocks, and the key half is transposed, so this one matrix is widened.
        kv_up = weights.read(f"{prefix}.kv_b_proj.weight", (shard.part_of(config.num_attention_heads * head_width),))
        kv_up = kv_up.unflatten(0, (-1, head_width))  # [heads, nope + value, latent]
        return MlaHeads(
            num_heads=len(kv_up),
            q_up=weights.linear(f"{prefix}.q_b_proj" if config.q_lora_rank else f"{prefix}.q_proj", outputs=shard),
            k_up=weights.pack(kv_up[:, :nope_dim].mT) if nope_dim else None,
            v_up=weights.pack(kv_up[:, nope_dim:]),
            out=weights.linear(f"{prefix}.o_proj", inputs=shard),
        )

    def _mlp(self, prefix: str, shard: Shard) -> Mlp:
        return Mlp(
            ops=self.weights.ops,
            gate_up=self.weights.linear(f"{prefix}.gate_proj", f"{prefix}.up_proj", outputs=shard),
            down=self.weights.linear(f"{prefix}.down_proj", inputs=shard),
        )

    def _dense_mlp(self, prefix: str) -> DenseMlp:
        return DenseMlp(self.weights.group.shard(partial(self._mlp, prefix)))

    def _moe(self, layer: int, prefix: str) -> Moe:
        config, weights = self.config, self.weights
        router = MoeRouter(
            ops=weights.ops,
            routing=config.routing,
            gate=weights.ops.pack(weights.float32(f"{prefix}.gate.weight")),  # rounding it would change the experts
            bias=weights.float32(f"{prefix}.gate.e_score_correction_bias") if config.ROUTER_HAS_BIAS else None,
            kept_experts=config.routed_experts.columns_of(layer, self.fields),
        )
        return Moe(
            weights,
            router,
            num_experts=config.n_routed_experts,
            width=config.hidden_size,
            load_stack=lambda experts: ExpertStack(
                ops=weights.ops,
                gate_up=weights.experts(f"{prefix}.experts", experts, "gate_proj", "up_proj"),
                down=weights.experts(f"{prefix}.experts", experts, "down_proj"),
            ),
            load_shared=lambda shard: self._mlp(f"{prefix}.shared_experts", shard) if config.n_shared_experts else None,
        )


class MlaModel:
    def __init__(self, builder: MlaBuilder) -> None:
        config, weights, stage = builder.config, builder.weights, builder.weights.stage
        self.ops = weights.ops
        if stage.is_last:  # the head takes the most room to pack, so it is loaded before anything else is held
            head = EMBEDDING if config.tie_word_embeddings else "lm_head.weight"
            self.norm = builder.norm("model.norm")
            self.output_head = OutputHead(weights, head, config.vocab_size, config.draft_vocab_size)
        if config.embeds_on(stage):
            self.embedding = Embedding(weights, EMBEDDING, config.vocab_size)
        self.layers = {layer: builder.decoder_layer(layer) for layer in stage.layers}
        self.mtp = builder.mtp_layer() if config.has_mtp and stage.is_last else None

    def embed(self, batch: Batch) -> Tensor:
        return self.embedding(batch.tokens)

    def forward_layers(self, activations: Activations, batch: Batch) -> Activations:
        for layer in self.layers.values():
            activations = layer(activations, batch)
        return activations

    def forward(self, batch: Batch, received: Activations | None = None) -> Tensor:
        inputs = received or Activations(self.embed(batch))
        hidden = self.norm(self.forward_layers(inputs, batch).hidden)
        if self.mtp:
            self.mtp.store(self.embed(batch) if received else inputs.hidden, hidden, batch)
        return hidden

    def run_idle_pass(self) -> None:
        for layer in self.layers.values():
            layer.mlp.run_idle_pass()

    def logits(self, hidden: Tensor, draft: bool = False) -> Tensor:
        return self.output_head(hidden, draft)
