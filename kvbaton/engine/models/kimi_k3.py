"""Kimi K3: Kimi Linear with a blended residual, narrower experts, a gate on MLA and soft limits. Imports no torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from kvbaton.engine.checkpoint.formats import MXFP4
from kvbaton.engine.checkpoint.tensor_spec import Split, TensorSpec
from kvbaton.engine.models.family import RowWidths, TensorSpecs
from kvbaton.engine.models.hybrid import HybridBuilder
from kvbaton.engine.models.kimi_linear import K3_FEATURES, KimiLinearConfig
from kvbaton.engine.models.layers.blended_residual import Blend, BlendedFinalNorm, BlendedResidual
from kvbaton.engine.models.layers.decoder import DecoderLayer
from kvbaton.engine.models.layers.latent_moe import LatentMoe, LatentMoeShard
from kvbaton.engine.models.layers.norm import FusedRMSNorm
from kvbaton.engine.models.mla_config import projection
from kvbaton.engine.runner.columns import Column, RowNumbers
from kvbaton.kernels.operands import SoftLimits
from kvbaton.rounding import cdiv

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.distributed.group import Shard
    from kvbaton.engine.models.layers.decoder import Block, FeedForward, FinalNorm
    from kvbaton.engine.models.layers.mla import MlaHeads
    from kvbaton.engine.models.mla_builder import MlaBuilder

_FINAL_BLEND = "model.output_attn"


class KimiK3Builder(HybridBuilder):
    config: KimiK3Config

    def decoder_layer(self, number: int) -> DecoderLayer:
        prefix = f"model.layers.{number}"
        attention = self.attention(f"{prefix}.self_attn", number)
        mlp = self.mlp(f"{prefix}.{self.config.mlp_module(number)}", number)

        def residual(blend_module: str, norm_module: str, block: Block, starts_a_sum: bool) -> BlendedResidual:
            blend = self._blend(f"{prefix}.{blend_module}")
            norm = FusedRMSNorm(self.norm(f"{prefix}.{norm_module}"), block.input_matrix)
            return BlendedResidual(ops=self.weights.ops, blend=blend, norm=norm, starts_a_sum=starts_a_sum)

        starts_a_sum = number % self.config.attn_res_block_size == 0
        return DecoderLayer(
            attention_residual=residual("self_attention", "input_layernorm", attention, starts_a_sum),
            attention=attention,
            mlp_residual=residual("mlp", "post_attention_layernorm", mlp, starts_a_sum=False),
            mlp=mlp,
        )

    def final_norm(self) -> FinalNorm:
        return BlendedFinalNorm(self._blend(_FINAL_BLEND), self.norm("model.norm"))

    def _blend(self, module: str) -> Blend:
        weights = self.weights

        def query() -> Tensor:
            if self.config.has_folded_weights:
                return weights.read(f"{module}_res_score.weight").float().clone()
            norm, row = (weights.read(f"{module}_res_{part}.weight").float() for part in ("norm", "proj"))
            return norm * row.flatten()

        return Blend(weights.ops, weights.keep(f"{module} query", query), float(self.config.rms_norm_eps))

    def mla_heads(self, prefix: str, layer: int, shard: Shard) -> MlaHeads:
        gate = self.weights.linear(f"{prefix}.g_proj", outputs=shard)
        return replace(super().mla_heads(prefix, layer, shard), gate=gate)

    def mlp(self, prefix: str, layer: int) -> FeedForward:
        config = self.config
        weights = self.weights
        if not config.has_experts[layer]:
            return super().mlp(prefix, layer)
        latent = config.routed_expert_hidden_size
        router_bias = weights.float32(f"{prefix}.gate.e_score_correction_bias")
        norm = self.norm(f"{prefix}.routed_expert_norm")
        return LatentMoe(
            ops=weights.ops,
            down=weights.linear(f"{prefix}.routed_expert_down_proj"),
            routed=replace(self.mlps, hidden_size=latent, has_shared_expert=False).moe(prefix, layer, router_bias),
            zeros=norm.weight.new_zeros(1, latent),
            norm=norm,
            shards=weights.group.shard(partial(self._latent_shard, prefix)),
        )

    def _latent_shard(self, prefix: str, shard: Shard) -> LatentMoeShard:
        config = self.config
        return LatentMoeShard(
            channels=shard.part_of(config.routed_expert_hidden_size),
            up=self.weights.linear(f"{prefix}.routed_expert_up_proj", inputs=shard),
            shared=self.mlps.mlp_shard(f"{prefix}.shared_experts", shard) if config.n_shared_experts else None,
        )


@dataclass(frozen=True)
class KimiK3Config(KimiLinearConfig):
    attn_res_block_size: int  # the residual starts a new sum once in so many layers
    routed_expert_hidden_size: int
    activation_situ_beta: float
    activation_situ_linear_beta: float

    DEFAULT_PAGE_SIZE: ClassVar[int] = 8192
    ONLY_SUPPORTED: ClassVar[dict[str, Any]] = {
        **{key: value for key, value in KimiLinearConfig.ONLY_SUPPORTED.items() if key not in K3_FEATURES},
        "hidden_act": "situ",
        "latent_moe_use_norm": True,
        "mla_use_output_gate": True,
    }
    BUILDER: ClassVar[type[MlaBuilder]] = KimiK3Builder

    @property
    def mlp_limit(self) -> SoftLimits:
        return SoftLimits(gate=float(self.activation_situ_beta), up=float(self.activation_situ_linear_beta))

    def sharded_sizes(self) -> list[int]:
        return [*super().sharded_sizes(), self.routed_expert_hidden_size]

    @property
    def row_widths(self) -> RowWidths:
        """No matmul applies the soft limits, so an expert also has its activation, and a copy of that in 16 bits."""
        return super().row_widths._replace(
            hidden=self.routed_expert_hidden_size,
            residual=self.residual_width(self.num_hidden_layers),
            expert=7 * self.moe_intermediate_size // 2,
        )

    def residual_width(self, num_layers: int) -> int:
        return (1 + cdiv(num_layers, self.attn_res_block_size)) * self.hidden_size

    def batch_columns(self, page_size: int) -> Iterator[Column]:
        yield from super().batch_columns(page_size)
        yield RowNumbers()

    def fingerprint_values(self) -> dict[str, Any]:
        return super().fingerprint_values() | {
            "attn_res_block_size": self.attn_res_block_size,
            "routed_expert_hidden_size": self.routed_expert_hidden_size,
            "soft_limits": list(self.mlp_limit),
        }

    def list_tensors(self) -> Iterator[tuple[str, TensorSpec]]:
        yield from super().list_tensors()
        yield from self._blend_tensors(_FINAL_BLEND).items()

    def layer_tensors(self, layer: int) -> TensorSpecs:
        return super().layer_tensors(layer) | self._blend_tensors("self_attention") | self._blend_tensors("mlp")

    def _blend_tensors(self, module: str) -> TensorSpecs:
        vector = TensorSpec((self.hidden_size,))
        if self.has_folded_weights:
            return {f"{module}_res_score.weight": vector}
        return {f"{module}_res_norm.weight": vector, f"{module}_res_proj.weight": TensorSpec((1, self.hidden_size))}

    def attention_tensors(self, layer: int) -> TensorSpecs:
        tensors = super().attention_tensors(layer)
        if self.layer_is_recurrent(layer):
            return tensors
        gate = projection(self.num_attention_heads * self.v_head_dim, self.hidden_size, Split.OUTPUTS)
        return tensors | {"g_proj.weight": gate}

    def moe_tensors(self) -> TensorSpecs:
        latent = self.routed_expert_hidden_size
        return super().moe_tensors() | {
            "routed_expert_down_proj.weight": TensorSpec((latent, self.hidden_size), Split.REPLICATED),
            "routed_expert_norm.weight": TensorSpec((latent,)),
            "routed_expert_up_proj.weight": TensorSpec((self.hidden_size, latent), Split.INPUTS),
        }

    def expert_tensors(self) -> TensorSpecs:
        tensors = self.mlp_tensors(self.EXPERT_MODULES, self.routed_expert_hidden_size, self.moe_intermediate_size)
        return {name: spec._replace(quantized_as=MXFP4) for name, spec in tensors.items()}
