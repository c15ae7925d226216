"""What the MLA families share: dense and then MoE layers, and perhaps one MTP layer. Imports no torch."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from kvbaton.engine.cache.layout import PageField, token_fields
from kvbaton.engine.checkpoint import hub_config
from kvbaton.engine.checkpoint.formats import FP8
from kvbaton.engine.checkpoint.tensor_spec import Split, TensorSpec
from kvbaton.engine.models.family import ModelConfig
from kvbaton.engine.models.mla_builder import EMBEDDING, MlaBuilder, MlaModel
from kvbaton.engine.models.routed_experts import RoutedExperts
from kvbaton.kernels.ops import Routing
from kvbaton.refusals import InputError

if TYPE_CHECKING:
    from kvbaton.engine.cache.pool import ModelFields
    from kvbaton.engine.checkpoint.loader import WeightLoader
    from kvbaton.engine.models.rope import RotaryTables

Tensors = dict[str, TensorSpec]

_LATENT_NORM_EPS = 1e-6  # DeepSeek's own code and transformers have this, whatever `rms_norm_eps` is
_ATTENTION_KINDS = ("full_attention", "indexed_attention", "deepseek_sparse_attention")


@dataclass(frozen=True)
class MlaConfig(ModelConfig):
    """As it stands this is DeepSeek-V3, and other families subclass it.

    Fields have the hub's names. The MTP layer counts as layer `num_hidden_layers`.
    """

    hidden_size: int
    num_attention_heads: int
    q_lora_rank: int  # 0 if there is one query projection, with no norm
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    intermediate_size: int
    moe_intermediate_size: int
    n_shared_experts: int
    num_experts_per_tok: int
    n_group: int
    topk_group: int
    norm_topk_prob: bool
    routed_scaling_factor: float
    rms_norm_eps: float
    latent_norm_eps: float  # of the low-rank query's norm and the latent's. No published config has this key
    rope_interleave: bool
    attention_bias: bool
    tie_word_embeddings: bool
    draft_vocab_size: int  # `kvbaton fit` adds this key: the MTP layer drafts only ids below it
    rope: hub_config.RopeSettings
    has_experts: tuple[bool, ...]  # for each layer, the MTP layer included

    # What transformers assumes for the keys that a config leaves out.
    DEFAULTS: ClassVar[dict[str, Any]] = {
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "rms_norm_eps": 1e-6,
        "rope_interleave": True,
        "attention_bias": False,
        "tie_word_embeddings": False,
        "max_position_embeddings": 4096,
        "first_k_dense_replace": 3,
    }
    # Any other key that is null takes its default.
    NULL_MEANS: ClassVar[dict[str, Any]] = {"q_lora_rank": 0, "norm_topk_prob": False, "rope_interleave": False}
    ONLY_SUPPORTED: ClassVar[dict[str, Any]] = {
        "hidden_act": "silu",
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
        "mlp_bias": False,
    }
    # Keys that are read into a field of another name.
    OTHER_KEYS: ClassVar[tuple[str, ...]] = (
        "num_experts",
        "num_local_experts",
        "layer_types",
        "mlp_layer_types",
        "num_nextn_predict_layers",
        "num_mtp_layers",
        "mtp_layer_types",
        "mtp_mlp_layer_types",
    )
    LATENT_NORMS_TAKE_RMS_NORM_EPS: ClassVar[bool] = False
    ROUTER_HAS_BIAS: ClassVar[bool] = True
    BUILDER: ClassVar[type[MlaBuilder]] = MlaBuilder

    @classmethod
    def config_keys(cls) -> set[str]:
        return {*(field.name for field in fields(cls)), *cls.DEFAULTS, *cls.ONLY_SUPPORTED, *cls.OTHER_KEYS}

    @classmethod
    def from_hub(cls, raw: dict[str, Any], tensor_names: Collection[str] | None) -> Self:
        raw = cls.with_defaults(raw)
        hub_config.require_values(raw, cls.ONLY_SUPPORTED)
        scalars = hub_config.read_scalars(cls, raw, may_be_zero=("q_lora_rank", "qk_nope_head_dim", "n_shared_experts"))
        has_mtp, mtp_notices = _find_mtp_layer(raw, tensor_names)
        return cls(
            model_type=raw["model_type"],
            dtype=hub_config.read_dtype(raw),
            rope=hub_config.read_rope(raw),
            notices=tuple(mtp_notices),
            **cls.read_layers(raw, has_mtp),
            **scalars,
        )

    @classmethod
    def with_defaults(cls, raw: dict[str, Any]) -> dict[str, Any]:
        given = {key: cls.NULL_MEANS.get(key) if value is None else value for key, value in raw.items()}
        given = {key: value for key, value in given.items() if value is not None}
        implied = {"draft_vocab_size": given.get("vocab_size"), "latent_norm_eps": _LATENT_NORM_EPS}
        if num_experts := given.get("num_experts") or given.get("num_local_experts"):
            implied["n_routed_experts"] = num_experts
        if cls.LATENT_NORMS_TAKE_RMS_NORM_EPS:
            implied["latent_norm_eps"] = (cls.DEFAULTS | given)["rms_norm_eps"]
        return cls.DEFAULTS | implied | given

    @classmethod
    def read_layers(cls, raw: dict[str, Any], has_mtp: bool) -> dict[str, Any]:
        """The fields that have a value for each layer."""
        num_layers = raw["num_hidden_layers"]
        hub_config.read_layer_kinds(raw, "layer_types", _ATTENTION_KINDS, num_layers)
        by_depth = ["dense" if layer < raw["first_k_dense_replace"] else "sparse" for layer in range(num_layers + 1)]
        kinds = hub_config.read_layer_kinds(raw, "mlp_layer_types", ("dense", "sparse"), num_layers) or by_depth[:-1]
        if has_mtp:
            hub_config.read_layer_kinds(raw, "mtp_layer_types", _ATTENTION_KINDS, 1)
            kinds += hub_config.read_layer_kinds(raw, "mtp_mlp_layer_types", ("dense", "sparse"), 1) or by_depth[-1:]
        return {"has_experts": tuple(kind == "sparse" for kind in kinds)}

    def __post_init__(self) -> None:
        if self.qk_rope_head_dim % 2:
            raise InputError("qk_rope_head_dim must be even")
        if self.draft_vocab_size > self.vocab_size:
            raise InputError("draft_vocab_size is larger than vocab_size")
        group_size, uneven = divmod(self.n_routed_experts, self.n_group)
        too_few = self.topk_group > self.n_group or self.num_experts_per_tok > self.topk_group * group_size
        if any(self.has_experts) and (uneven or too_few):
            raise InputError(
                "n_group must divide n_routed_experts, and topk_group groups must hold num_experts_per_tok"
            )

    @property
    def has_mtp(self) -> bool:
        return len(self.has_experts) > self.num_hidden_layers

    def without_mtp(self) -> Self:
        return replace(self, has_experts=self.has_experts[: self.num_hidden_layers])

    @property
    def dense_context(self) -> int:
        return 0

    @property
    def routing(self) -> Routing:
        return Routing(
            experts_per_token=self.num_experts_per_tok,
            groups=self.n_group,
            groups_per_token=self.topk_group,
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
        )

    @property
    def routed_experts(self) -> RoutedExperts:
        layers = tuple(layer for layer in range(self.num_hidden_layers) if self.has_experts[layer])
        return RoutedExperts(self.num_hidden_layers, layers, self.num_experts_per_tok)

    @property
    def softmax_scale(self) -> float:
        scale: float = (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5
        if self.rope["rope_type"] != "default" and self.rope.get("mscale_all_dim"):
            scale *= hub_config.yarn_mscale(self.rope["factor"], self.rope["mscale_all_dim"]) ** 2
        return scale

    def sharded_sizes(self) -> list[int]:
        sizes = [self.num_attention_heads]
        if not all(self.has_experts):
            sizes.append(self.intermediate_size)
        if any(self.has_experts):
            sizes += [self.n_routed_experts, self.moe_intermediate_size * self.n_shared_experts]
        return sizes

    def page_fields(self, cache_dtype: str, page_size: int) -> Iterator[PageField]:
        for layer in range(len(self.has_experts)):
            yield from (field._replace(layer=layer) for field in self.layer_fields(layer, cache_dtype, page_size))
        if self.has_mtp:
            yield PageField("carry", "float32", slots=1, width=self.hidden_size)

    def layer_fields(self, layer: int, cache_dtype: str, page_size: int) -> Iterator[PageField]:
        rope_dtype = "bfloat16" if cache_dtype == "fp8_e4m3" else cache_dtype
        yield from token_fields(f"{layer}.latent", cache_dtype, page_size, self.kv_lora_rank)
        yield from token_fields(f"{layer}.rope", rope_dtype, page_size, self.qk_rope_head_dim)

    def fingerprint_values(self) -> dict[str, Any]:
        """Spelled out, so that renaming or adding a field cannot orphan stored pages."""
        values = {
            "model_type": self.model_type,
            "dtype": self.dtype,
            "vocab_size": self.vocab_size,
            "draft_vocab_size": self.draft_vocab_size,
            "tie_word_embeddings": self.tie_word_embeddings,
            "hidden_size": self.hidden_size,
            "num_hidden_layers": self.num_hidden_layers,
            "rms_norm_eps": self.rms_norm_eps,
            "max_position_embeddings": self.max_position_embeddings,
            "rope": self.rope,
            "num_attention_heads": self.num_attention_heads,
            "attention_bias": self.attention_bias,
            "q_lora_rank": self.q_lora_rank,
            "kv_lora_rank": self.kv_lora_rank,
            "qk_nope_head_dim": self.qk_nope_head_dim,
            "qk_rope_head_dim": self.qk_rope_head_dim,
            "v_head_dim": self.v_head_dim,
            "intermediate_size": self.intermediate_size,
            "has_experts": self.has_experts,
            "moe_intermediate_size": self.moe_intermediate_size,
            "n_routed_experts": self.n_routed_experts,
            "n_shared_experts": self.n_shared_experts,
            "num_experts_per_tok": self.num_experts_per_tok,
            "n_group": self.n_group,
            "topk_group": self.topk_group,
            "norm_topk_prob": self.norm_topk_prob,
            "routed_scaling_factor": self.routed_scaling_factor,
        }
        # The first release assumed these two. So only a model that it ran wrongly has them, and loses its pages.
        if self.latent_norm_eps != _LATENT_NORM_EPS:
            values["latent_norm_eps"] = self.latent_norm_eps
        if self.rope_interleave is not True:
            values["rope_interleave"] = self.rope_interleave
        return values

    def list_tensors(self) -> Iterator[tuple[str, TensorSpec]]:
        vector = TensorSpec((self.hidden_size,))
        vocabulary = TensorSpec((self.vocab_size, self.hidden_size), Split.ROWS)
        draft_rows = self.draft_vocab_size if self.draft_vocab_size < self.vocab_size else 0
        head = vocabulary._replace(draft_rows=draft_rows)
        embedding = head if self.tie_word_embeddings else vocabulary
        # A tied head is packed apart from the embedding, and a draft head is some of its rows again, in int8.
        draft_head = self.draft_vocab_size / self.vocab_size / 2 if self.draft_vocab_size < self.vocab_size else 0
        yield EMBEDDING, embedding._replace(copies=1 + self.tie_word_embeddings + draft_head, is_embedding=True)
        yield "model.norm.weight", vector
        if not self.tie_word_embeddings:
            yield "lm_head.weight", head
        for layer in range(len(self.has_experts)):
            tensors = {"input_layernorm.weight": vector, "post_attention_layernorm.weight": vector}
            tensors |= {f"self_attn.{name}": spec for name, spec in self.attention_tensors(layer).items()}
            tensors |= (
                self._moe_tensors() if self.has_experts[layer] else self._mlp_tensors("mlp", self.intermediate_size)
            )
            if layer == self.num_hidden_layers:
                tensors |= {f"{norm}.weight": vector for norm in ("enorm", "hnorm", "shared_head.norm")}
                tensors["eh_proj.weight"] = TensorSpec((self.hidden_size, 2 * self.hidden_size), Split.REPLICATED)
            yield from ((f"model.layers.{layer}.{name}", spec._replace(layer=layer)) for name, spec in tensors.items())

    def attention_tensors(self, layer: int) -> Tensors:
        hidden, heads = self.hidden_size, self.num_attention_heads
        q_width = heads * (self.qk_nope_head_dim + self.qk_rope_head_dim)
        kv_width = heads * (self.qk_nope_head_dim + self.v_head_dim)
        tensors = {"q_proj.weight": projection(q_width, hidden, Split.OUTPUTS)}
        if self.q_lora_rank:
            tensors = {
                "q_a_proj.weight": projection(self.q_lora_rank, hidden),
                "q_a_layernorm.weight": TensorSpec((self.q_lora_rank,)),
                "q_b_proj.weight": projection(q_width, self.q_lora_rank, Split.OUTPUTS),
            }
        tensors |= {
            "kv_a_proj_with_mqa.weight": projection(self.kv_lora_rank + self.qk_rope_head_dim, hidden),
            "kv_a_layernorm.weight": TensorSpec((self.kv_lora_rank,)),
            "kv_b_proj.weight": projection(kv_width, self.kv_lora_rank, Split.ROWS)._replace(widened=True),
            "o_proj.weight": projection(hidden, heads * self.v_head_dim, Split.INPUTS),
        }
        for module in ("q_a_proj", "kv_a_proj_with_mqa", "o_proj"):
            if self.attention_bias and f"{module}.weight" in tensors:
                tensors[f"{module}.bias"] = TensorSpec(tensors[f"{module}.weight"].shape[:1])
        return tensors

    def _mlp_tensors(self, prefix: str, inner: int) -> Tensors:
        return {
            f"{prefix}.gate_proj.weight": projection(inner, self.hidden_size, Split.OUTPUTS),
            f"{prefix}.up_proj.weight": projection(inner, self.hidden_size, Split.OUTPUTS),
            f"{prefix}.down_proj.weight": projection(self.hidden_size, inner, Split.INPUTS),
        }

    def _moe_tensors(self) -> Tensors:
        tensors = {"mlp.gate.weight": TensorSpec((self.n_routed_experts, self.hidden_size))}
        if self.ROUTER_HAS_BIAS:
            tensors["mlp.gate.e_score_correction_bias"] = TensorSpec((self.n_routed_experts,))
        for expert in range(self.n_routed_experts):
            own = self._mlp_tensors(f"mlp.experts.{expert}", self.moe_intermediate_size)
            tensors |= {name: spec._replace(expert=expert, split=Split.REPLICATED) for name, spec in own.items()}
        if self.n_shared_experts:
            tensors |= self._mlp_tensors("mlp.shared_experts", self.moe_intermediate_size * self.n_shared_experts)
        return tensors

    def build(self, weights: WeightLoader, fields: ModelFields, rotary: RotaryTables) -> MlaModel:
        rotations = rotary.table(self.rope, self.qk_rope_head_dim, self.max_position_embeddings)
        return MlaModel(self.BUILDER(self, weights, fields, rotations))


def projection(outputs: int, inputs: int, split: Split = Split.REPLICATED) -> TensorSpec:
    return TensorSpec((outputs, inputs), split, quantized_as=FP8)


def _find_mtp_layer(raw: dict[str, Any], tensor_names: Collection[str] | None) -> tuple[bool, list[str]]:
    """Whether there is one to draft with, and what to say if that is not what the config promises."""
    key = "num_nextn_predict_layers" if "num_nextn_predict_layers" in raw else "num_mtp_layers"
    count = raw.get(key, 0)
    if not isinstance(count, int) or count < 0:
        raise InputError(f"{key} is {count!r}, which is not valid")
    if count == 0:
        return False, []
    # When transformers saves a model, it drops that layer's tensors and keeps the key.
    prefix = f"model.layers.{raw['num_hidden_layers']}."
    if tensor_names is not None and not any(name.startswith(prefix) for name in tensor_names):
        return False, [f"{key} is {count}, but no file has {prefix}*, so there is no MTP layer to draft with"]
    return True, [f"{key} is {count}, and only the first MTP layer is used"] if count > 1 else []
