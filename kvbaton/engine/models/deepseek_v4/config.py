"""DeepSeek-V4's config, in the hub's spelling or in transformers', and the tensors and page fields that follow."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from kvbaton.engine.cache.layout import PageField, token_fields
from kvbaton.engine.checkpoint import hub_config
from kvbaton.engine.checkpoint.formats import FP8, MXFP4
from kvbaton.engine.checkpoint.tensor_spec import Split, TensorSpec
from kvbaton.engine.models.deepseek_v4.builder import DeepseekV4Model
from kvbaton.engine.models.family import ModelConfig
from kvbaton.engine.models.routed_experts import RoutedExperts
from kvbaton.engine.runner import columns
from kvbaton.refusals import InputError

if TYPE_CHECKING:
    from kvbaton.engine.cache.pool import ModelFields
    from kvbaton.engine.checkpoint.loader import WeightLoader
    from kvbaton.engine.models.rope import RotaryTables

Tensors = dict[str, TensorSpec]

# These are constants and never flags, so that workers with different draft depths lay out the same pages.
_RING_SLACK = 8  # slots of the window's ring beyond the window
_NUM_SNAPSHOTS = 8

_WINDOW, _CSA, _HCA = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_LAYER_TYPES = {0: _WINDOW, 4: _CSA, 128: _HCA}  # by the hub's `compress_ratios`
_DSPARK_BLOCKS = 3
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
# What transformers assumes for the keys that a config leaves out, which are Flash's.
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
    # These cannot change an answer. Each expert's own type says how it is stored.
    "expert_dtype",
    "router_jitter_noise",
    "dspark_block_size",
    "dspark_markov_rank",
    "dspark_noise_token_id",
    "dspark_target_layer_ids",
)


class LayerSpec(NamedTuple):
    prefix: str  # of its tensors and page fields
    ratio: int  # tokens in an entry, or 0 if it has only its window
    has_indexer: bool  # CSA, whose entries also overlap
    hash_routed: bool

    @property
    def overlap(self) -> int:
        return 2 if self.has_indexer else 1


@dataclass(frozen=True)
class DeepseekV4Config(ModelConfig):
    """Fields have the hub's names."""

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
    window_rope: hub_config.RopeSettings  # of the layers that have only a window
    compress_rope: hub_config.RopeSettings  # of the others
    layers: tuple[LayerSpec, ...]  # then the MTP layer, if there is one

    DEFAULT_PAGE_SIZE: ClassVar[int] = 2048  # the rings take the same room in a page of any size
    MAX_DRAFT_DEPTH: ClassVar[int] = min(_RING_SLACK, _NUM_SNAPSHOTS) - 2

    @classmethod
    def config_keys(cls) -> set[str]:
        return {*(field.name for field in fields(cls)), *_DEFAULTS, *_ONLY_SUPPORTED, *_OTHER_KEYS}

    @classmethod
    def from_hub(cls, raw: dict[str, Any], tensor_names: Collection[str] | None) -> Self:
        raw = _DEFAULTS | {key: value for key, value in raw.items() if value is not None}
        hub_config.require_values(raw, _ONLY_SUPPORTED)
        if ("partial_rotary_factor" in raw or "qk_rope_head_dim" not in raw) and type(raw["head_dim"]) is int:
            raw["qk_rope_head_dim"] = int(raw["head_dim"] * raw.get("partial_rotary_factor", 1 / 8))
        scalars = hub_config.read_scalars(cls, raw, may_be_zero=())
        layers = _read_layers(raw)
        drafter = _read_drafter(raw, tensor_names)
        if drafter == "mtp":
            layers.append(LayerSpec("mtp.0", ratio=0, has_indexer=False, hash_routed=False))
        window_rope, compress_rope = _read_ropes(raw)
        dspark_notice = "this checkpoint's drafter is DSpark, which is not supported, so it is served without MTP"
        return cls(
            model_type=raw["model_type"],
            dtype=hub_config.read_dtype(raw),
            window_rope=window_rope,
            compress_rope=compress_rope,
            layers=tuple(layers),
            notices=(dspark_notice,) if drafter == "dspark" else (),
            **scalars,
        )

    def __post_init__(self) -> None:
        rope_dim = self.qk_rope_head_dim
        if rope_dim % 2 or rope_dim >= self.head_dim or rope_dim > self.index_head_dim:
            raise InputError("qk_rope_head_dim must be even, less than head_dim, and at most index_head_dim")
        if self.num_attention_heads % self.o_groups:
            raise InputError("o_groups must divide num_attention_heads")
        if self.num_experts_per_tok > self.n_routed_experts:
            raise InputError("num_experts_per_tok is larger than n_routed_experts")

    @property
    def has_mtp(self) -> bool:
        return len(self.layers) > self.num_hidden_layers

    def without_mtp(self) -> Self:
        return replace(self, layers=self.layers[: self.num_hidden_layers])

    @property
    def dense_context(self) -> int:
        """Up to here, the indexers keep every entry."""
        return self.index_topk * max((layer.ratio for layer in self.layers if layer.has_indexer), default=1)

    @property
    def routed_experts(self) -> RoutedExperts:
        return RoutedExperts(self.num_hidden_layers, tuple(range(self.num_hidden_layers)), self.num_experts_per_tok)

    def sharded_sizes(self) -> list[int]:
        return [self.o_groups, self.n_routed_experts, self.moe_intermediate_size]

    def fingerprint_values(self) -> dict[str, Any]:
        """Spelled out, so that renaming or adding a field cannot orphan stored pages."""
        return {
            "model_type": self.model_type,
            "dtype": self.dtype,
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "num_hidden_layers": self.num_hidden_layers,
            "max_position_embeddings": self.max_position_embeddings,
            "rms_norm_eps": float(self.rms_norm_eps),
            "layers": [[layer.ratio, layer.has_indexer, layer.hash_routed] for layer in self.layers],
            "rings": [_RING_SLACK, _NUM_SNAPSHOTS],
            "attention": [self.num_attention_heads, self.head_dim, self.qk_rope_head_dim, self.sliding_window],
            "low_ranks": [self.q_lora_rank, self.o_groups, self.o_lora_rank],
            "indexer": [self.index_n_heads, self.index_head_dim, self.index_topk],
            "experts": [self.n_routed_experts, self.num_experts_per_tok, self.moe_intermediate_size],
            "routed_scaling_factor": float(self.routed_scaling_factor),
            "swiglu_limit": float(self.swiglu_limit),
            "hyper_connections": [self.hc_mult, self.hc_sinkhorn_iters, float(self.hc_eps)],
        }  # RoPE is in the fingerprint by its frequencies, which both spellings of a config agree on

    def page_fields(self, cache_dtype: str, page_size: int) -> Iterator[PageField]:
        whole_groups = math.lcm(*self._ratios)
        if page_size % whole_groups:
            raise InputError(f"--page-size {page_size} is not a multiple of {whole_groups}, as this model's must be")
        window_slots, snapshot_slots = self._ring_sizes(page_size)

        def keys(name: str, slots: int) -> Iterator[PageField]:
            rope_dtype = "bfloat16" if cache_dtype == "fp8_e4m3" else cache_dtype
            yield from token_fields(f"{name}.latent", cache_dtype, slots, self.head_dim - self.qk_rope_head_dim)
            yield PageField(f"{name}.rope", rope_dtype, slots, self.qk_rope_head_dim)

        def snapshots(name: str, layer: LayerSpec, width: int) -> PageField:
            return PageField(f"{layer.prefix}.{name}", "float32", snapshot_slots, layer.overlap * 3 * width)

        def layer_fields(layer: LayerSpec) -> Iterator[PageField]:
            yield from keys(f"{layer.prefix}.window", window_slots)
            if layer.ratio:
                yield from keys(f"{layer.prefix}.entries", page_size // layer.ratio)
                yield snapshots("snapshots", layer, self.head_dim)
            if layer.has_indexer:
                num_entries = page_size // layer.ratio
                yield from token_fields(f"{layer.prefix}.index", cache_dtype, num_entries, self.index_head_dim)
                yield snapshots("index_snapshots", layer, self.index_head_dim)

        for number, layer in enumerate(self.layers):
            yield from (field._replace(layer=number) for field in layer_fields(layer))
        if self.has_mtp:
            yield PageField("carry", "float32", slots=1, width=self.hc_mult * self.hidden_size)

    def batch_columns(self, page_size: int) -> Iterator[columns.Column]:
        window_slots, snapshot_slots = self._ring_sizes(page_size)
        yield from (columns.RowNumbers(), columns.SpanStarts(), columns.RingSlots(window_slots))
        yield from (columns.RingSlots(snapshot_slots), columns.PreviousRingSlots(snapshot_slots))
        for ratio in self._ratios:
            yield from (columns.EntrySlots(ratio), columns.GroupStarts(ratio), columns.LastEntries(ratio))

    @property
    def _ratios(self) -> list[int]:
        return sorted({layer.ratio for layer in self.layers} - {0})

    def _ring_sizes(self, page_size: int) -> tuple[int, int]:
        return min(page_size, self.sliding_window + _RING_SLACK), min(page_size, _NUM_SNAPSHOTS)

    def list_tensors(self) -> Iterator[tuple[str, TensorSpec]]:
        hidden, vector = self.hidden_size, TensorSpec((self.hidden_size,))
        vocabulary = TensorSpec((self.vocab_size, hidden), Split.ROWS)
        head = {"norm.weight": vector} | self._connection_tensors("hc_head", self.hc_mult, num_scales=1)
        yield "embed.weight", vocabulary._replace(is_embedding=True)
        yield from ({"head.weight": vocabulary} | head).items()
        for number, layer in enumerate(self.layers):
            tensors = self._attention_tensors(layer) | self._moe_tensors(layer)
            for block in ("attn", "ffn"):
                tensors[f"{block}_norm.weight"] = vector
                tensors |= self._connection_tensors(f"hc_{block}", (2 + self.hc_mult) * self.hc_mult, num_scales=3)
            if number == self.num_hidden_layers:
                tensors |= head | {"enorm.weight": vector, "hnorm.weight": vector}
                tensors["e_proj.weight"] = tensors["h_proj.weight"] = TensorSpec(
                    (hidden, hidden), Split.REPLICATED, FP8
                )
            yield from ((f"{layer.prefix}.{name}", spec._replace(layer=number)) for name, spec in tensors.items())

    def _connection_tensors(self, prefix: str, num_gates: int, num_scales: int) -> Tensors:
        return {
            f"{prefix}_fn": TensorSpec((num_gates, self.hc_mult * self.hidden_size)),
            f"{prefix}_base": TensorSpec((num_gates,)),
            f"{prefix}_scale": TensorSpec((num_scales,)),
        }

    def _attention_tensors(self, layer: LayerSpec) -> Tensors:
        hidden, q_rank, o_rank = self.hidden_size, self.q_lora_rank, self.o_groups * self.o_lora_rank
        all_heads = self.num_attention_heads * self.head_dim
        tensors = {
            "wq_a.weight": TensorSpec((q_rank, hidden), Split.REPLICATED, FP8),
            "q_norm.weight": TensorSpec((q_rank,)),
            "wq_b.weight": TensorSpec((all_heads, q_rank), Split.OUTPUTS, FP8),
            "wkv.weight": TensorSpec((self.head_dim, hidden), Split.REPLICATED, FP8),
            "kv_norm.weight": TensorSpec((self.head_dim,)),
            "attn_sink": TensorSpec((self.num_attention_heads,)),
            "wo_a.weight": TensorSpec((o_rank, all_heads // self.o_groups), Split.OUTPUTS, FP8),
            "wo_b.weight": TensorSpec((hidden, o_rank), Split.INPUTS, FP8),
        }
        if layer.ratio:
            tensors |= self._compressor_tensors("compressor", layer, self.head_dim)
        if layer.has_indexer:
            tensors |= self._compressor_tensors("indexer.compressor", layer, self.index_head_dim)
            index_heads = self.index_n_heads * self.index_head_dim
            tensors["indexer.wq_b.weight"] = TensorSpec((index_heads, q_rank), Split.REPLICATED, FP8)
            tensors["indexer.weights_proj.weight"] = TensorSpec((self.index_n_heads, hidden), Split.REPLICATED)
        return {f"attn.{name}": spec for name, spec in tensors.items()}

    def _compressor_tensors(self, prefix: str, layer: LayerSpec, width: int) -> Tensors:
        projection = TensorSpec((layer.overlap * width, self.hidden_size), Split.REPLICATED)
        return {
            f"{prefix}.wkv.weight": projection,
            f"{prefix}.wgate.weight": projection,
            f"{prefix}.ape": TensorSpec((layer.ratio, layer.overlap * width)),
            f"{prefix}.norm.weight": TensorSpec((width,)),
        }

    def _moe_tensors(self, layer: LayerSpec) -> Tensors:
        hidden, inner, num_experts = self.hidden_size, self.moe_intermediate_size, self.n_routed_experts
        tensors = {"ffn.gate.weight": TensorSpec((num_experts, hidden))}
        if layer.hash_routed:
            tensors["ffn.gate.tid2eid"] = TensorSpec((self.vocab_size, self.num_experts_per_tok), ids_below=num_experts)
        else:
            tensors["ffn.gate.bias"] = TensorSpec((num_experts,))
        for name, shape in ("w1", (inner, hidden)), ("w3", (inner, hidden)), ("w2", (hidden, inner)):
            shared = TensorSpec(shape, Split.INPUTS if name == "w2" else Split.OUTPUTS, FP8)
            routed = TensorSpec(shape, Split.REPLICATED, MXFP4)
            tensors[f"ffn.shared_experts.{name}.weight"] = shared
            tensors |= {
                f"ffn.experts.{expert}.{name}.weight": routed._replace(expert=expert) for expert in range(num_experts)
            }
        return tensors

    def build(self, weights: WeightLoader, fields: ModelFields, rotary: RotaryTables) -> DeepseekV4Model:
        return DeepseekV4Model(self, weights, fields, rotary)


def _for_each_layer(raw: dict[str, Any], key: str, allowed: Collection[Any]) -> list[Any]:
    """The hub's `compress_ratios` goes on past the last layer, for the drafter."""
    values, num_layers = raw[key], raw["num_hidden_layers"]
    if not isinstance(values, list) or len(values) < num_layers:
        raise InputError(f"{key} must cover every layer")
    for value in values[:num_layers]:
        if value not in list(allowed):
            raise InputError(f"{key} has {value!r}, which is not one of {', '.join(map(str, allowed))}")
    return values[:num_layers]


def _read_layers(raw: dict[str, Any]) -> list[LayerSpec]:
    if "layer_types" in raw:
        kinds = _for_each_layer(raw, "layer_types", _LAYER_TYPES.values())
    elif "compress_ratios" in raw:
        kinds = [_LAYER_TYPES[ratio] for ratio in _for_each_layer(raw, "compress_ratios", _LAYER_TYPES)]
    else:
        raise InputError("compress_ratios is missing")
    if "mlp_layer_types" in raw:
        hashed = [kind == "hash_moe" for kind in _for_each_layer(raw, "mlp_layer_types", ("hash_moe", "moe"))]
    else:
        hashed = [number < raw["num_hash_layers"] for number in range(len(kinds))]
    rates = {_CSA: 4, _HCA: 128} | raw.get("compress_rates", {})
    rates = {_CSA: raw.get("compress_rate_csa", rates[_CSA]), _HCA: raw.get("compress_rate_hca", rates[_HCA])}
    if not all(type(rate) is int and rate > 0 for rate in rates.values()):
        raise InputError(f"compress_rates is {rates!r}, which is not valid")
    return [
        LayerSpec(f"layers.{number}", rates.get(kind, 0), has_indexer=kind == _CSA, hash_routed=hashed[number])
        for number, kind in enumerate(kinds)
    ]


def _read_drafter(raw: dict[str, Any], tensor_names: Collection[str] | None) -> str | None:
    """DSpark's checkpoints also claim an MTP layer, and use its prefix. So the tensors decide, if there are any."""
    if tensor_names is None:
        if len(raw.get("compress_ratios", ())) == raw["num_hidden_layers"] + _DSPARK_BLOCKS:
            return "dspark"
        return "mtp" if raw["num_nextn_predict_layers"] else None
    own_modules = ("enorm", "hnorm", "e_proj", "h_proj")  # any one will do, so that a missing one is refused by name
    if any(f"mtp.0.{module}.weight" in tensor_names for module in own_modules):
        return "mtp" if raw["num_nextn_predict_layers"] else None
    return "dspark" if any(name.startswith("mtp.") for name in tensor_names) else None


def _read_ropes(raw: dict[str, Any]) -> tuple[hub_config.RopeSettings, hub_config.RopeSettings]:
    """Any scaling is for the compressing layers alone, and leaves the vectors' lengths as they are."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if "main" in given and "compress" in given:
        window, compress = given["main"], given["compress"]
    else:
        window, compress = {}, {"attention_factor": 1.0} | given | {"rope_theta": raw["compress_rope_theta"]}
    return _read_rope(raw, window), _read_rope(raw, compress)


def _read_rope(raw: dict[str, Any], given: hub_config.RopeSettings) -> hub_config.RopeSettings:
    """transformers repeats the rotated share of a head in each table's settings, where it must agree with the model."""
    settings = dict(given)
    share = settings.pop("partial_rotary_factor", None)
    if share is not None and int(raw["head_dim"] * share) != raw["qk_rope_head_dim"]:
        raise InputError(f"RoPE's partial_rotary_factor is {share!r}, which disagrees with qk_rope_head_dim")
    return hub_config.read_rope(raw | {"rope_scaling": None, "rope_parameters": settings})
