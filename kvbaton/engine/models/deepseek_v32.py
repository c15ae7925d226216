"""DeepSeek-V3.2: MLA, with an indexer that makes its attention sparse. Imports no torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from kvbaton.engine.cache.layout import PageField, token_fields
from kvbaton.engine.checkpoint import hub_config
from kvbaton.engine.checkpoint.tensor_spec import Split, TensorSpec
from kvbaton.engine.models.layers.mla import Indexer
from kvbaton.engine.models.mla_builder import MlaBuilder
from kvbaton.engine.models.mla_config import MlaConfig, Tensors, projection
from kvbaton.kernels.ops import NormParams
from kvbaton.refusals import InputError

_KEY_NORM_EPS = 1e-6  # in every implementation, whatever the config says


class _Builder(MlaBuilder):
    config: DeepseekV32Config

    def indexer(self, prefix: str, layer: int) -> Indexer | None:
        config, weights = self.config, self.weights
        if not config.has_indexer[layer]:
            return None
        norm_weight, norm_bias = (weights.float32(f"{prefix}.k_norm.{name}") for name in ("weight", "bias"))
        return Indexer(
            ops=weights.ops,
            group=weights.group,
            num_heads=config.index_n_heads,
            head_dim=config.index_head_dim,
            topk=config.index_topk,
            query=weights.linear(f"{prefix}.wq_b"),
            head_weights=weights.linear(f"{prefix}.weights_proj"),
            key_norm=NormParams(norm_weight, _KEY_NORM_EPS, norm_bias),
            rotations=self.rotations,
            interleaved=config.indexer_rope_interleave,
            key_cache=self.fields.with_scales(f"{layer}.index"),
        )


@dataclass(frozen=True)
class DeepseekV32Config(MlaConfig):
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    indexer_rope_interleave: bool
    has_indexer: tuple[bool, ...]  # a layer that has none attends to the positions that the last indexer chose

    DEFAULTS: ClassVar[dict[str, Any]] = MlaConfig.DEFAULTS | {
        "max_position_embeddings": 163840,
        "indexer_rope_interleave": False,
        "index_topk_freq": 1,
        "index_skip_topk_offset": 2,
    }
    NULL_MEANS: ClassVar[dict[str, Any]] = {}
    OTHER_KEYS: ClassVar[tuple[str, ...]] = (*MlaConfig.OTHER_KEYS, "indexer_types", "index_topk_pattern")
    BUILDER: ClassVar[type[MlaBuilder]] = _Builder

    @classmethod
    def read_layers(cls, raw: dict[str, Any], has_mtp: bool) -> dict[str, Any]:
        num_layers = raw["num_hidden_layers"]
        key = "indexer_types" if raw.get("indexer_types") else "index_topk_pattern"
        if kinds := hub_config.read_layer_kinds(raw, key, ("full", "shared", "F", "S"), num_layers):
            has_indexer = [kind in ("full", "F") for kind in kinds]
        else:
            key, every, offset = "index_skip_topk_offset", max(raw["index_topk_freq"], 1), raw["index_skip_topk_offset"]
            has_indexer = [max(layer - offset + 1, 0) % every == 0 for layer in range(num_layers)]
        if not has_indexer[0]:
            raise InputError(f"{key} leaves the first layer without an indexer")
        if has_mtp:
            has_indexer.append(True)
        return super().read_layers(raw, has_mtp) | {"has_indexer": tuple(has_indexer)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.qk_rope_head_dim > self.index_head_dim:
            raise InputError("qk_rope_head_dim must be at most index_head_dim")
        if not self.q_lora_rank:
            raise InputError("q_lora_rank is 0, and the indexer's queries come from it")

    def without_mtp(self) -> Self:
        return replace(super().without_mtp(), has_indexer=self.has_indexer[: self.num_hidden_layers])

    @property
    def dense_context(self) -> int:
        return self.index_topk

    def layer_fields(self, layer: int, cache_dtype: str, page_size: int) -> Iterator[PageField]:
        yield from super().layer_fields(layer, cache_dtype, page_size)
        if self.has_indexer[layer]:
            yield from token_fields(f"{layer}.index", cache_dtype, page_size, self.index_head_dim)

    def fingerprint_values(self) -> dict[str, Any]:
        values = super().fingerprint_values() | {
            "has_indexer": self.has_indexer,
            "index_n_heads": self.index_n_heads,
            "index_head_dim": self.index_head_dim,
            "index_topk": self.index_topk,
        }
        if self.indexer_rope_interleave != self.DEFAULTS["indexer_rope_interleave"]:  # which the first release assumed
            values["indexer_rope_interleave"] = self.indexer_rope_interleave
        return values

    def attention_tensors(self, layer: int) -> Tensors:
        tensors = super().attention_tensors(layer)
        if self.has_indexer[layer]:
            tensors["indexer.wq_b.weight"] = projection(self.index_n_heads * self.index_head_dim, self.q_lora_rank)
            tensors["indexer.wk.weight"] = projection(self.index_head_dim, self.hidden_size)
            tensors["indexer.k_norm.weight"] = tensors["indexer.k_norm.bias"] = TensorSpec((self.index_head_dim,))
            tensors["indexer.weights_proj.weight"] = TensorSpec(
                (self.index_n_heads, self.hidden_size), Split.REPLICATED
            )
        return tensors
