"""DeepSeek-V3.2: MLA, with an indexer that makes its attention sparse. Imports no torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from kvbaton.engine.cache.layout import PageField, token_fields
from kvbaton.engine.checkpoint.tensor_spec import Split, TensorSpec
from kvbaton.engine.models.family import TensorSpecs
from kvbaton.engine.models.layer_kinds import read_optional_layer_kinds
from kvbaton.engine.models.layers.mla import TokenIndexer
from kvbaton.engine.models.layers.selection import KeySelector
from kvbaton.engine.models.mla_builder import MlaBuilder
from kvbaton.engine.models.mla_config import MlaConfig, projection
from kvbaton.kernels.operands import NormParams
from kvbaton.refusals import InputError

if TYPE_CHECKING:
    from kvbaton.engine.checkpoint.loader import WeightLoader

_KEY_NORM_EPS = 1e-6  # every implementation uses this, whatever the config says
_HAS_INDEXER = {"full": True, "shared": False, "F": True, "S": False}  # by a layer's kind


def indexer_tensors(heads: int, head_dim: int, q_lora_rank: int, hidden_size: int) -> TensorSpecs:
    return {
        "indexer.wq_b.weight": projection(heads * head_dim, q_lora_rank),
        "indexer.wk.weight": projection(head_dim, hidden_size),
        "indexer.k_norm.weight": TensorSpec((head_dim,)),
        "indexer.k_norm.bias": TensorSpec((head_dim,)),
        "indexer.weights_proj.weight": TensorSpec((heads, hidden_size), Split.REPLICATED),
    }


def load_key_norm(weights: WeightLoader, prefix: str) -> NormParams:
    weight, bias = (weights.float32(f"{prefix}.k_norm.{part}") for part in ("weight", "bias"))
    return NormParams(weight, _KEY_NORM_EPS, bias)


class DeepseekV32Builder(MlaBuilder):
    config: DeepseekV32Config

    def indexer(self, prefix: str, layer: int) -> TokenIndexer | None:
        config = self.config
        weights = self.weights
        if not config.has_indexer[layer]:
            return None
        assert self.rope_table is not None
        selector = KeySelector(
            ops=weights.ops,
            tp_group=weights.group,
            num_heads=config.index_n_heads,
            topk=config.index_topk,
            q_up=weights.linear(f"{prefix}.wq_b"),
            key_cache=self.fields.with_scales(f"{layer}.index"),
        )
        return TokenIndexer(
            ops=weights.ops,
            selector=selector,
            head_dim=config.index_head_dim,
            head_weights=weights.linear(f"{prefix}.weights_proj"),
            key_norm=load_key_norm(weights, prefix),
            rope_table=self.rope_table,
            interleaved=config.indexer_rope_interleave,
        )


@dataclass(frozen=True)
class DeepseekV32Config(MlaConfig):
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    indexer_rope_interleave: bool
    has_indexer: tuple[bool, ...]  # a layer without one reuses the last indexer's selection

    DEFAULTS: ClassVar[dict[str, Any]] = MlaConfig.DEFAULTS | {
        "max_position_embeddings": 163840,
        "indexer_rope_interleave": False,
        "index_topk_freq": 1,
        "index_skip_topk_offset": 2,
    }
    NULL_MEANS: ClassVar[dict[str, Any]] = {}
    OTHER_KEYS: ClassVar[tuple[str, ...]] = (
        *MlaConfig.OTHER_KEYS,
        "indexer_types",
        "index_topk_pattern",
    )
    BUILDER: ClassVar[type[MlaBuilder]] = DeepseekV32Builder

    @classmethod
    def read_layers(cls, raw: dict[str, Any], has_mtp: bool) -> dict[str, Any]:
        num_layers = raw["num_hidden_layers"]
        key = "indexer_types" if raw.get("indexer_types") else "index_topk_pattern"
        kinds = read_optional_layer_kinds(raw, key, _HAS_INDEXER, num_layers)
        if kinds:
            has_indexer = [_HAS_INDEXER[kind] for kind in kinds]
        else:
            key = "index_skip_topk_offset"
            offset = raw[key]
            period = max(raw["index_topk_freq"], 1)
            has_indexer = [max(layer - offset + 1, 0) % period == 0 for layer in range(num_layers)]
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
        has_indexer = self.has_indexer[: self.num_hidden_layers]
        return replace(super().without_mtp(), has_indexer=has_indexer)

    @property
    def dense_context(self) -> int:
        return self.index_topk

    def layer_fields(self, layer: int, cache_dtype: str, page_size: int) -> Iterator[PageField]:
        yield from super().layer_fields(layer, cache_dtype, page_size)
        if self.has_indexer[layer]:
            # Only converted models have biases. Their index keys end in a constant, which a large offset multiplies.
            yield from token_fields(
                f"{layer}.index", cache_dtype, page_size, self.index_head_dim, unrounded=self.attention_bias
            )

    def fingerprint_values(self) -> dict[str, Any]:
        values = super().fingerprint_values() | {
            "has_indexer": self.has_indexer,
            "index_n_heads": self.index_n_heads,
            "index_head_dim": self.index_head_dim,
            "index_topk": self.index_topk,
        }
        # The first release assumed the default. Leaving that out keeps its stored pages valid.
        if self.indexer_rope_interleave != self.DEFAULTS["indexer_rope_interleave"]:
            values["indexer_rope_interleave"] = self.indexer_rope_interleave
        return values

    def attention_tensors(self, layer: int) -> TensorSpecs:
        tensors = super().attention_tensors(layer)
        if not self.has_indexer[layer]:
            return tensors
        return tensors | indexer_tensors(self.index_n_heads, self.index_head_dim, self.q_lora_rank, self.hidden_size)
