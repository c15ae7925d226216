"""GLM-5.3-Flash: KDA layers and sparse MLA with a pooled indexer, on a residual of several streams.

Its MTP layer has sparse MLA, and a plain residual. Imports no torch.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from kvbaton.engine.cache.layout import PageField, token_fields
from kvbaton.engine.checkpoint.formats import FLOAT
from kvbaton.engine.checkpoint.tensor_spec import Split, TensorSpec
from kvbaton.engine.models.deepseek_v32 import indexer_tensors, load_key_norm
from kvbaton.engine.models.hybrid import HybridBuilder, HybridConfig
from kvbaton.engine.models.layer_kinds import read_optional_layer_kinds
from kvbaton.engine.models.layers import kda, pooled_indexer
from kvbaton.engine.models.layers.hyper_connections import HyperResidual, MeanFinalNorm, StreamMean
from kvbaton.engine.models.layers.norm import FusedRMSNorm
from kvbaton.engine.models.layers.selection import KeySelector
from kvbaton.engine.models.mla_builder import MlaBuilder
from kvbaton.engine.models.stream_gates import GatesLoader, block_gate_tensors
from kvbaton.engine.runner.columns import RowNumbers
from kvbaton.kernels.operands import TokenGroups
from kvbaton.refusals import InputError
from kvbaton.rounding import round_up

if TYPE_CHECKING:
    from kvbaton.engine.models.family import RowWidths, TensorSpecs
    from kvbaton.engine.models.layers.decoder import Block, DecoderLayer, FinalNorm, Residual
    from kvbaton.engine.runner.columns import Column

_POOL_BIAS = "index_kpool_compress_ape"
_POOL_SCORES = "index_kpool_compress_gate"
_LOWER_BOUND = -5.0


class Glm5NextBuilder(HybridBuilder):
    config: Glm5NextConfig

    @cached_property
    def _gates(self) -> GatesLoader:
        return GatesLoader(self.config, self.weights)

    def final_norm(self) -> FinalNorm:
        return MeanFinalNorm(StreamMean(self.weights.ops, self.config.hc_mult), self.norm("model.norm"))

    def decoder_layer(self, number: int) -> DecoderLayer:
        layer = super().decoder_layer(number)
        if number == self.config.num_hidden_layers:
            return layer
        prefix = f"model.layers.{number}"

        def on_streams(gates: str, norm: str, block: Block) -> Residual:
            fused = FusedRMSNorm(self.norm(f"{prefix}.{norm}"), block.input_matrix)
            return HyperResidual(self._gates.load(f"{prefix}.{gates}"), fused)

        return replace(
            layer,
            attention_residual=on_streams("hc_attn", "input_layernorm", layer.attention),
            mlp_residual=on_streams("hc_ffn", "post_attention_layernorm", layer.mlp),
        )

    def indexer_modules(self, prefix: str) -> list[str]:
        return [f"{prefix}.wk", f"{prefix}.{_POOL_SCORES}"]

    def indexer(self, prefix: str, layer: int) -> pooled_indexer.PooledIndexer:
        config = self.config
        weights = self.weights
        selector = KeySelector(
            ops=weights.ops,
            tp_group=weights.group,
            num_heads=config.index_n_heads,
            topk=config.selected_groups,
            q_up=weights.linear(f"{prefix}.wq_b"),
            key_cache=self.fields.with_scales(f"{layer}.index"),
        )
        return pooled_indexer.PooledIndexer(
            ops=weights.ops,
            selector=selector,
            groups=config.groups(layer, self.fields.page_size),
            head_weights=weights.linear(f"{prefix}.weights_proj"),
            key_norm=load_key_norm(weights, prefix),
            position_bias=weights.float32(f"{prefix}.{_POOL_BIAS}"),
            snapshots=self.fields[f"{layer}.index_snapshots"],
        )


@dataclass(frozen=True)
class Glm5NextConfig(HybridConfig):
    index_n_heads: int
    index_head_dim: int
    index_topk: int  # in tokens
    index_kpool: int  # the tokens in a group
    swiglu_limit: float
    hc_mult: int
    hc_sinkhorn_iters: int
    hc_eps: float

    DEFAULTS: ClassVar[dict[str, Any]] = HybridConfig.DEFAULTS | {
        "n_routed_experts": 288,
        "n_group": 1,
        "topk_group": 1,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 1 << 20,
        "qk_rope_head_dim": 0,
        "index_kpool": 16,
        "swiglu_limit": 10.0,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
    }
    NULL_MEANS: ClassVar[dict[str, Any]] = {}
    ONLY_SUPPORTED: ClassVar[dict[str, Any]] = HybridConfig.ONLY_SUPPORTED | {
        "qk_rope_head_dim": 0,
        "mhc": True,
        "hc_mult": 4,
        "index_kpool_compress": True,
        "index_kpool_always_select_tail": True,
        "index_topk_freq": 1,
    }
    OTHER_KEYS: ClassVar[tuple[str, ...]] = (
        *HybridConfig.OTHER_KEYS,
        *("indexer_types", "index_topk_pattern", "indexer_rope_interleave", "linear_lower_bound"),
    )
    LATENT_NORMS_TAKE_RMS_NORM_EPS: ClassVar[bool] = True
    FIRST_LAYER_NUMBER: ClassVar[int] = 0
    BUILDER: ClassVar[type[MlaBuilder]] = Glm5NextBuilder

    @classmethod
    def read_layers(cls, raw: dict[str, Any], has_mtp: bool) -> dict[str, Any]:
        """No published model has a layer that reuses another's selection, so that is refused."""
        read_optional_layer_kinds(raw, "indexer_types", ["full"], raw["num_hidden_layers"])
        read_optional_layer_kinds(raw, "index_topk_pattern", ["full", "F"], raw["num_hidden_layers"])
        settings = raw.get("linear_attn_config", {})
        if isinstance(settings, dict) and settings.get("gate_lower_bound") is None:
            settings = settings | {"gate_lower_bound": raw.get("linear_lower_bound", _LOWER_BOUND)}
        return super().read_layers(raw | {"linear_attn_config": settings}, has_mtp)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.q_lora_rank:
            raise InputError("q_lora_rank is 0, and the indexer's queries come from it")
        if self.index_kpool < 2 or self.index_topk % self.index_kpool:
            raise InputError(f"index_kpool is {self.index_kpool}, and must be above 1 and divide index_topk")

    @property
    def dense_context(self) -> int:
        return self.index_topk

    @property
    def tokens_per_index_key(self) -> int:
        return self.index_kpool

    @property
    def selected_groups(self) -> int:
        return self.index_topk // self.index_kpool

    @property
    def mlp_limit(self) -> float:
        return float(self.swiglu_limit)

    @property
    def row_widths(self) -> RowWidths:
        return super().row_widths._replace(residual=self.hc_mult * self.hidden_size)

    def groups(self, layer: int, page_size: int) -> TokenGroups:
        """The MTP layer has no row for token 0, so its groups begin one position later."""
        return TokenGroups(self.index_kpool, first=int(layer == self.num_hidden_layers), page_size=page_size)

    def fingerprint_values(self) -> dict[str, Any]:
        return super().fingerprint_values() | {
            "index_n_heads": self.index_n_heads,
            "index_head_dim": self.index_head_dim,
            "index_topk": self.index_topk,
            "index_kpool": self.index_kpool,
            "swiglu_limit": self.swiglu_limit,
            "hc_mult": self.hc_mult,
            "hc_sinkhorn_iters": self.hc_sinkhorn_iters,
            "hc_eps": self.hc_eps,
        }

    def batch_columns(self, page_size: int) -> Iterator[Column]:
        yield from super().batch_columns(page_size)
        yield RowNumbers()
        for layer in range(len(self.has_experts)):
            yield from pooled_indexer.batch_columns(self.groups(layer, page_size), self.selected_groups)

    def page_fields(self, cache_dtype: str, page_size: int) -> Iterator[PageField]:
        size = self.index_kpool
        smallest = round_up(kda.RING_SLOTS, size)
        if page_size < smallest or page_size % size:
            raise InputError(
                f"--page-size {page_size} does not suit this model; multiples of {size} from {smallest} do"
            )
        return super().page_fields(cache_dtype, page_size)

    def layer_fields(self, layer: int, cache_dtype: str, page_size: int) -> Iterator[PageField]:
        yield from super().layer_fields(layer, cache_dtype, page_size)
        if self.layer_is_recurrent(layer):
            return
        groups = self.groups(layer, page_size)
        width = self.index_head_dim
        for field in token_fields(f"{layer}.index", cache_dtype, page_size // groups.size, width):
            yield field._replace(ratio=groups.size, lead=groups.lead)
        yield PageField(f"{layer}.index_snapshots", "float32", pooled_indexer.SNAPSHOT_SLOTS, 3 * width, is_ring=True)

    def layer_tensors(self, layer: int) -> TensorSpecs:
        tensors = super().layer_tensors(layer)
        return tensors if layer == self.num_hidden_layers else tensors | block_gate_tensors(self)

    def attention_tensors(self, layer: int) -> TensorSpecs:
        tensors = super().attention_tensors(layer)
        if self.layer_is_recurrent(layer):
            return _never_quantized(tensors)
        width = self.index_head_dim
        indexer = indexer_tensors(self.index_n_heads, width, self.q_lora_rank, self.hidden_size) | {
            f"indexer.{_POOL_SCORES}": TensorSpec((width, self.hidden_size), Split.REPLICATED),
            f"indexer.{_POOL_BIAS}": TensorSpec((self.index_kpool, width)),
        }
        return tensors | _never_quantized(indexer)


def _never_quantized(tensors: TensorSpecs) -> TensorSpecs:
    """The published FP8 and NVFP4 checkpoints keep these in bfloat16."""
    return {name: spec._replace(quantized_as=FLOAT) for name, spec in tensors.items()}
