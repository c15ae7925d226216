"""Reads and checks DeepSeek-V4's `config.json`, in the hub's spelling or in transformers'."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

from kvbaton.engine.checkpoint import hub_config
from kvbaton.engine.models.deepseek_v4 import dspark_settings
from kvbaton.engine.models.deepseek_v4.dspark_settings import DsparkSettings, read_dspark
from kvbaton.engine.models.family import ModelConfig
from kvbaton.engine.models.layer_kinds import read_layer_kinds
from kvbaton.engine.models.routed_experts import RoutedExperts
from kvbaton.kernels.operands import Routing
from kvbaton.refusals import InputError

_WINDOW = "sliding_attention"
_CSA = "compressed_sparse_attention"
_HCA = "heavily_compressed_attention"
_LAYER_TYPES = {0: _WINDOW, 4: _CSA, 128: _HCA}  # by the hub's `compress_ratios`
_ONLY_SUPPORTED = {
    "hidden_act": "silu",
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "n_shared_experts": 1,
    "num_key_value_heads": 1,
    "hc_mult": 4,
    "attention_bias": False,
    "mlp_bias": False,
    "tie_word_embeddings": False,
}
# transformers assumes these values, which are V4-Flash's, for the keys that a config leaves out.
_DEFAULTS = {
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "max_position_embeddings": 1048576,
    "num_attention_heads": 64,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "num_hash_layers": 3,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "compress_rope_theta": 160000.0,
    "num_nextn_predict_layers": 1,
}
_OTHER_KEYS = (
    # These are read into fields of other names.
    "compress_ratios",
    "compress_rates",
    "compress_rate_csa",
    "compress_rate_hca",
    "layer_types",
    "mlp_layer_types",
    "partial_rotary_factor",
    *dspark_settings.CONFIG_KEYS,
    # These cannot change an answer. Each expert's own type says how it is stored.
    "expert_dtype",
    "router_jitter_noise",
)


class LayerSpec(NamedTuple):
    prefix: str  # the names of the layer's tensors and page fields start with this
    ratio: int  # the tokens in a compressed entry, or 0 if the layer has only its window
    has_indexer: bool  # true of compressed sparse attention, whose entries also overlap
    hash_routed: bool  # a table of token ids picks the layer's experts

    @property
    def overlap(self) -> int:
        """Returns how many runs of `ratio` tokens an entry pools."""
        return 2 if self.has_indexer else 1


@dataclass(frozen=True)
class DeepseekV4Settings(ModelConfig):
    """Fields have the hub's names. `DeepseekV4Config` adds the tensors and page fields."""

    hidden_size: int
    num_attention_heads: int
    head_dim: int
    qk_rope_head_dim: int
    q_lora_rank: int
    o_groups: int
    o_lora_rank: int
    sliding_window: int
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    moe_intermediate_size: int
    num_experts_per_tok: int
    routed_scaling_factor: float
    swiglu_limit: float
    hc_mult: int
    hc_sinkhorn_iters: int
    hc_eps: float
    rms_norm_eps: float
    window_rope: hub_config.RopeSettings  # for the layers that have only a window
    compress_rope: hub_config.RopeSettings  # for the other layers
    layers: tuple[LayerSpec, ...]  # any draft layers come last
    dspark: DsparkSettings | None

    MARKOV_MODULES: ClassVar[tuple[str, str]] = ("markov_w1", "markov_w2")  # DSpark's embedding, and its head
    TAPS_INPUTS: ClassVar[bool] = False  # whether DSpark reads the inputs of its target layers, or their outputs
    HAS_HEAD_GATES: ClassVar[bool] = True  # whether a final norm has gates of its own to collapse the streams

    @classmethod
    def config_keys(cls) -> set[str]:
        field_names = {field.name for field in fields(cls)}
        return field_names.union(_DEFAULTS, _ONLY_SUPPORTED, _OTHER_KEYS)

    @classmethod
    def from_hub(cls, raw: dict[str, Any], tensor_names: Collection[str] | None) -> Self:
        raw = _DEFAULTS | {key: value for key, value in raw.items() if value is not None}
        hub_config.require_values(raw, _ONLY_SUPPORTED)
        rope_dim_is_implied = "partial_rotary_factor" in raw or "qk_rope_head_dim" not in raw
        if rope_dim_is_implied and type(raw["head_dim"]) is int:
            rotated_share = raw.get("partial_rotary_factor", 1 / 8)
            raw["qk_rope_head_dim"] = int(raw["head_dim"] * rotated_share)
        scalars = hub_config.read_scalars(cls, raw, may_be_zero=())
        layers = _read_layers(raw)
        draft_layers, dspark, notices = read_draft_layers(raw, tensor_names)
        window_rope, compress_rope = _read_ropes(raw)
        return cls(
            model_type=raw["model_type"],
            dtype=hub_config.read_dtype(raw),
            window_rope=window_rope,
            compress_rope=compress_rope,
            layers=(*layers, *draft_layers),
            dspark=dspark,
            notices=notices,
            **scalars,
        )

    def __post_init__(self) -> None:
        rope_dim = self.qk_rope_head_dim
        if rope_dim % 2 or rope_dim >= self.head_dim or rope_dim > self.index_head_dim:
            raise InputError(
                "qk_rope_head_dim must be even, less than head_dim, and at most index_head_dim",
            )
        if self.num_attention_heads % self.o_groups:
            raise InputError("o_groups must divide num_attention_heads")
        if self.num_experts_per_tok > self.n_routed_experts:
            raise InputError("num_experts_per_tok is larger than n_routed_experts")

    @property
    def has_mtp(self) -> bool:
        return bool(self.draft_layers) and not self.dspark

    def without_mtp(self) -> Self:
        return replace(self, layers=self.layers[: self.num_hidden_layers], dspark=None)

    @property
    def draft_layers(self) -> tuple[LayerSpec, ...]:
        return self.layers[self.num_hidden_layers :]

    @property
    def drafter(self) -> str | None:
        return "dspark" if self.dspark else super().drafter

    @property
    def num_draft_layers(self) -> int:
        return len(self.draft_layers)

    @property
    def draft_block_size(self) -> int | None:
        return self.dspark.block_size if self.dspark else None

    @property
    def fewest_experts(self) -> int:
        return min(self.experts_of(layer)[0] for layer in self.layers)

    def experts_of(self, layer: LayerSpec) -> tuple[int, int]:
        """Returns the number of a layer's routed experts, and how many of them each token takes."""
        counts = self.dspark if self.dspark and layer in self.draft_layers else self
        return counts.n_routed_experts, counts.num_experts_per_tok

    @property
    def dense_context(self) -> int:
        """Returns the length up to which the indexers select every entry."""
        indexed_ratios = [layer.ratio for layer in self.layers if layer.has_indexer]
        return self.index_topk * max(indexed_ratios, default=1)

    @property
    def routing(self) -> Routing:
        return Routing(
            experts_per_token=self.num_experts_per_tok,
            groups=1,
            groups_per_token=1,
            normalize=True,
            scale=self.routed_scaling_factor,
            scoring="sqrtsoftplus",
        )

    @property
    def routed_experts(self) -> RoutedExperts:
        every_layer = tuple(range(self.num_hidden_layers))
        return RoutedExperts(self.num_hidden_layers, every_layer, self.num_experts_per_tok)

    def sharded_sizes(self) -> list[int]:
        expert_counts = {self.experts_of(layer)[0] for layer in self.layers}
        return [self.o_groups, *sorted(expert_counts), self.moe_intermediate_size]


def _read_layers(raw: dict[str, Any]) -> list[LayerSpec]:
    num_layers = raw["num_hidden_layers"]
    if "layer_types" in raw:
        kinds = read_layer_kinds(raw, "layer_types", _LAYER_TYPES.values(), num_layers)
    elif "compress_ratios" in raw:
        hub_ratios = read_layer_kinds(raw, "compress_ratios", _LAYER_TYPES, num_layers)
        kinds = [_LAYER_TYPES[ratio] for ratio in hub_ratios]
    else:
        raise InputError("compress_ratios is missing")
    if "mlp_layer_types" in raw:
        mlp_kinds = read_layer_kinds(raw, "mlp_layer_types", ("hash_moe", "moe"), num_layers)
        hash_routed = [kind == "hash_moe" for kind in mlp_kinds]
    else:
        hash_routed = [number < raw["num_hash_layers"] for number in range(num_layers)]
    ratios = _read_ratios(raw)
    return [
        LayerSpec(
            prefix=f"layers.{number}",
            ratio=ratios.get(kind, 0),
            has_indexer=kind == _CSA,
            hash_routed=hash_routed[number],
        )
        for number, kind in enumerate(kinds)
    ]


def _read_ratios(raw: dict[str, Any]) -> dict[str, int]:
    """Returns the tokens in an entry, for each kind of layer that compresses."""
    given = {_CSA: 4, _HCA: 128} | raw.get("compress_rates", {})
    ratios = {
        _CSA: raw.get("compress_rate_csa", given[_CSA]),
        _HCA: raw.get("compress_rate_hca", given[_HCA]),
    }
    if not all(type(ratio) is int and ratio > 0 for ratio in ratios.values()):
        raise InputError(f"compress_rates is {ratios!r}, which is not valid")
    return ratios


def read_draft_layers(
    raw: dict[str, Any],
    tensor_names: Collection[str] | None,
) -> tuple[list[LayerSpec], DsparkSettings | None, tuple[str, ...]]:
    """Returns the checkpoint's draft layers, their settings if they are DSpark's, and any notices."""
    drafter = _find_drafter(raw, tensor_names) if raw["num_nextn_predict_layers"] else None
    if drafter == "dspark" and not raw.keys() & set(dspark_settings.CONFIG_KEYS):
        return [], None, ("the config has no dspark_ keys, so the checkpoint's DSpark layers are left out",)
    dspark = read_dspark(raw) if drafter == "dspark" else None
    num_layers = dspark.num_layers if dspark else int(drafter == "mtp")
    layers = [LayerSpec(f"mtp.{number}", ratio=0, has_indexer=False, hash_routed=False) for number in range(num_layers)]
    return layers, dspark, ()


def _find_drafter(raw: dict[str, Any], tensor_names: Collection[str] | None) -> Literal["mtp", "dspark"] | None:
    """DSpark's checkpoints also claim an MTP layer, and use its prefix. So the tensors decide, if they are known."""
    if tensor_names is None:
        has_more_layers = len(raw.get("compress_ratios", ())) > raw["num_hidden_layers"] + 1
        return "dspark" if has_more_layers or "dspark_block_size" in raw else "mtp"
    # Any one of these modules will do, so that a missing one is later refused by its name.
    mtp_modules = ("enorm", "hnorm", "e_proj", "h_proj")
    if any(f"mtp.0.{module}.weight" in tensor_names for module in mtp_modules):
        return "mtp"
    return "dspark" if any(name.startswith("mtp.") for name in tensor_names) else None


def _read_ropes(raw: dict[str, Any]) -> tuple[hub_config.RopeSettings, hub_config.RopeSettings]:
    """Returns the settings for the window-only layers, and those for the compressing layers.

    Any scaling is for the compressing layers alone, and leaves the vectors' lengths as they are.
    """
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if "main" in given and "compress" in given:
        return _read_rope(raw, given["main"]), _read_rope(raw, given["compress"])
    compress = {"attention_factor": 1.0} | given | {"rope_theta": raw["compress_rope_theta"]}
    return _read_rope(raw, {}), _read_rope(raw, compress)


def _read_rope(raw: dict[str, Any], given: hub_config.RopeSettings) -> hub_config.RopeSettings:
    settings = dict(given)
    # transformers repeats a head's rotated share in each table's settings, and they must agree.
    share = settings.pop("partial_rotary_factor", None)
    if share is not None and int(raw["head_dim"] * share) != raw["qk_rope_head_dim"]:
        raise InputError(
            f"RoPE's partial_rotary_factor is {share!r}, which disagrees with qk_rope_head_dim",
        )
    return hub_config.read_rope(raw | {"rope_scaling": None, "rope_parameters": settings})
