"""Reads and checks the `config.json` of an MLA family. Imports no torch."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

from kvbaton.engine.checkpoint import hub_config
from kvbaton.engine.models.family import ModelConfig
from kvbaton.engine.models.layer_kinds import read_optional_layer_kinds
from kvbaton.engine.models.mlp_builder import MLP_MODULES, MlpModules
from kvbaton.engine.models.routed_experts import RoutedExperts
from kvbaton.kernels.operands import Limit, Routing
from kvbaton.refusals import InputError

# DeepSeek's own code and transformers use this epsilon, whatever `rms_norm_eps` is.
_LATENT_NORM_EPS = 1e-6
_MLP_KINDS = ("dense", "sparse")
_MAY_BE_ZERO = ("q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "n_shared_experts")


@dataclass(frozen=True)
class MlaSettings(ModelConfig):
    """The settings of a model with MLA, dense and MoE layers, and perhaps one MTP layer.

    Fields have the hub's names. The MTP layer counts as layer `num_hidden_layers`. A family
    subclasses `MlaConfig`, which adds the tensors and page fields that follow from these settings.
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
    # The low-rank query's norm and the latent's norm use this. No published config has the key.
    latent_norm_eps: float
    rope_interleave: bool
    attention_bias: bool
    tie_word_embeddings: bool
    draft_vocab_size: int  # `kvbaton fit` adds this key: the MTP layer drafts only ids below it
    rope: hub_config.RopeSettings
    has_experts: tuple[bool, ...]  # for each layer, the MTP layer included
    # In these layers `kv_b_proj` is stored as two tensors, `k_b_proj` and `v_b_proj`, as GGUF files have it.
    split_kv_up_layers: tuple[int, ...] = field(default=(), kw_only=True)

    # transformers assumes these values for the keys that a config leaves out.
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
    # A null stands for these values. Any other key that is null takes its default.
    NULL_MEANS: ClassVar[dict[str, Any]] = {
        "q_lora_rank": 0,
        "norm_topk_prob": False,
        "rope_interleave": False,
    }
    ONLY_SUPPORTED: ClassVar[dict[str, Any]] = {
        "hidden_act": "silu",
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
        "mlp_bias": False,
    }
    # These keys are read into a field of another name.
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
    ROTATES: ClassVar[bool] = True  # if not, the RoPE channels are plain keys that all heads share, and may be none
    ATTENTION_KINDS: ClassVar[tuple[str, ...]] = ("full_attention", "indexed_attention", "deepseek_sparse_attention")
    EXPERT_MODULES: ClassVar[MlpModules] = MLP_MODULES

    @classmethod
    def config_keys(cls) -> set[str]:
        field_names = {each.name for each in fields(cls)}
        return field_names.union(cls.DEFAULTS, cls.ONLY_SUPPORTED, cls.OTHER_KEYS)

    @classmethod
    def from_hub(cls, raw: dict[str, Any], tensor_names: Collection[str] | None) -> Self:
        raw = cls.with_defaults(raw)
        hub_config.require_values(raw, cls.ONLY_SUPPORTED)
        scalars = hub_config.read_scalars(cls, raw, may_be_zero=_MAY_BE_ZERO)
        has_mtp, mtp_notices = _find_mtp_layer(raw, tensor_names)
        config = cls(
            model_type=raw["model_type"],
            dtype=hub_config.read_dtype(raw),
            rope=hub_config.read_rope(raw),
            notices=tuple(mtp_notices),
            **cls.read_layers(raw, has_mtp),
            **scalars,
        )
        return config.stored_as(tensor_names or ())

    def stored_as(self, tensor_names: Collection[str]) -> Self:
        layers = range(len(self.has_experts))
        split = [layer for layer in layers if f"model.layers.{layer}.self_attn.k_b_proj.weight" in tensor_names]
        return replace(self, split_kv_up_layers=tuple(split))

    @classmethod
    def with_defaults(cls, raw: dict[str, Any]) -> dict[str, Any]:
        given = {}
        for key, value in raw.items():
            meaning = cls.NULL_MEANS.get(key) if value is None else value
            if meaning is not None:
                given[key] = meaning

        implied = {"draft_vocab_size": given.get("vocab_size"), "latent_norm_eps": _LATENT_NORM_EPS}
        num_experts = given.get("num_experts") or given.get("num_local_experts")
        if num_experts:
            implied["n_routed_experts"] = num_experts
        if cls.LATENT_NORMS_TAKE_RMS_NORM_EPS:
            implied["latent_norm_eps"] = (cls.DEFAULTS | given)["rms_norm_eps"]
        return cls.DEFAULTS | implied | given

    @classmethod
    def read_layers(cls, raw: dict[str, Any], has_mtp: bool) -> dict[str, Any]:
        """Returns the fields that have a value for each layer."""
        num_layers = raw["num_hidden_layers"]

        def has_experts(attention_key: str, mlp_key: str, layers: range) -> list[bool]:
            # The kinds of attention are only checked here.
            read_optional_layer_kinds(raw, attention_key, cls.ATTENTION_KINDS, len(layers))
            mlp_kinds = read_optional_layer_kinds(raw, mlp_key, _MLP_KINDS, len(layers))
            if mlp_kinds:
                return [kind == "sparse" for kind in mlp_kinds]
            return [layer >= raw["first_k_dense_replace"] for layer in layers]

        flags = has_experts("layer_types", "mlp_layer_types", range(num_layers))
        if has_mtp:
            mtp_layers = range(num_layers, num_layers + 1)
            flags += has_experts("mtp_layer_types", "mtp_mlp_layer_types", mtp_layers)
        return {"has_experts": tuple(flags)}

    def __post_init__(self) -> None:
        if self.ROTATES and not self.qk_rope_head_dim:
            raise InputError("qk_rope_head_dim is 0, which is not valid")
        if self.ROTATES and self.qk_rope_head_dim % 2:
            raise InputError("qk_rope_head_dim must be even")
        if self.draft_vocab_size > self.vocab_size:
            raise InputError("draft_vocab_size is larger than vocab_size")
        if any(self.has_experts) and not self._expert_groups_are_valid():
            raise InputError(
                "n_group must divide n_routed_experts, and topk_group groups must hold num_experts_per_tok",
            )

    def _expert_groups_are_valid(self) -> bool:
        experts_per_group, left_over = divmod(self.n_routed_experts, self.n_group)
        return (
            left_over == 0
            and self.topk_group <= self.n_group
            and self.num_experts_per_tok <= self.topk_group * experts_per_group
        )

    @property
    def has_mtp(self) -> bool:
        return len(self.has_experts) > self.num_hidden_layers

    def without_mtp(self) -> Self:
        return replace(self, has_experts=self.has_experts[: self.num_hidden_layers])

    @property
    def dense_context(self) -> int:
        return 0

    def mlp_module(self, layer: int) -> str:
        """Names a layer's feed-forward block."""
        return "mlp"

    @property
    def mlp_limit(self) -> Limit:
        """Returns the bound on the activation of every MLP and expert."""
        return math.inf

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
            mscale = hub_config.yarn_mscale(self.rope["factor"], self.rope["mscale_all_dim"])
            scale *= mscale**2
        return scale

    def sharded_sizes(self) -> list[int]:
        sizes = [self.num_attention_heads]
        if not all(self.has_experts):
            sizes.append(self.intermediate_size)
        if any(self.has_experts):
            sizes += [self.n_routed_experts, self.moe_intermediate_size * self.n_shared_experts]
        return sizes

    def fingerprint_values(self) -> dict[str, Any]:
        """Spells each key out, so that renaming or adding a field cannot orphan stored pages."""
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
        # The first release assumed the usual value of these two settings. So they are added only
        # for a model which that release ran wrongly, and only such a model loses its stored pages.
        if self.latent_norm_eps != _LATENT_NORM_EPS:
            values["latent_norm_eps"] = self.latent_norm_eps
        if self.rope_interleave is not True:
            values["rope_interleave"] = self.rope_interleave
        return values


def _find_mtp_layer(
    raw: dict[str, Any],
    tensor_names: Collection[str] | None,
) -> tuple[bool, list[str]]:
    """Returns whether there is an MTP layer, and notices if the config promises something else."""
    key = "num_nextn_predict_layers" if "num_nextn_predict_layers" in raw else "num_mtp_layers"
    count = raw.get(key, 0)
    if not isinstance(count, int) or count < 0:
        raise InputError(f"{key} is {count!r}, which is not valid")
    if count == 0:
        return False, []
    # When transformers saves a model, it drops the MTP layer's tensors and keeps the key.
    prefix = f"model.layers.{raw['num_hidden_layers']}."
    if tensor_names is not None and not any(name.startswith(prefix) for name in tensor_names):
        notice = f"{key} is {count}, but no file has {prefix}*, so there is no MTP layer to draft with"
        return False, [notice]
    if count > 1:
        return True, [f"{key} is {count}, and only the first MTP layer is used"]
    return True, []
