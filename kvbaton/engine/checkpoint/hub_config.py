"""Reads the keys of a `config.json` that every family spells alike. Imports no torch."""

import math
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from kvbaton.refusals import InputError

RopeSettings = dict[str, Any]  # as transformers' `rope_parameters`


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each supported type of RoPE, with the keys that it requires.
_ROPE_TYPES = {"default": (), "yarn": ("factor",), "longrope": ("short_factor", "long_factor")}
_SCALAR_TYPES = {"int": (int,), "float": (int, float), "bool": (bool,)}
# These keys of the RoPE settings are applied.
_ROPE_KEYS = _words(
    """type rope_type rope_theta original_max_position_embeddings factor attention_factor beta_fast beta_slow mscale
    mscale_all_dim truncate short_factor long_factor finetuned"""
)
# These keys of the RoPE settings may only have the value that does nothing.
_NEUTRAL_ROPE = {"partial_rotary_factor": 1, "extrapolation_factor": 1, "attn_factor": 1, "apply_yarn_scaling": True}
# The first two lines' keys are read here or by `open_checkpoint`. The other keys have no bearing on an answer.
_COMMON_KEYS = _words(
    """torch_dtype rope_theta rope_scaling rope_parameters original_max_position_embeddings quantization_config
    eos_token_id transformers_weights
    _name_or_path architectures attention_dropout auto_map aux_loss_alpha bos_token_id chunk_size_feed_forward ep_size
    head_dim id2label index_share_for_mtp_iteration initializer_range is_encoder_decoder kvbaton label2id
    moe_router_dtype num_key_value_heads output_attentions output_hidden_states output_router_logits pad_token_id
    pretraining_tp problem_type qk_head_dim return_dict router_aux_loss_coef seq_aux transformers_version
    use_cache"""
)
# Related models change the arithmetic with these keys. Each is given with the value that does nothing, where None
# stands for any false value.
_VARIATIONS = dict.fromkeys(
    _words(
        """attention_multiplier attn_logit_softcapping clip_qkv compression_config final_logit_softcapping index_topk
    llama_4_scaling mla_scale_kv_lora mla_scale_q_lora mla_use_nope num_hash_layers scale_depth sliding_window
    swiglu_limit use_qk_norm zero_expert_num"""
    )
) | {
    "embedding_multiplier": 1,
    "index_group_size": 1,
    "index_kpool": 1,
    "is_causal": True,
    "logit_scale": 1,
    "logits_scaling": 1,
    "partial_rotary_factor": 1,
    "residual_multiplier": 1,
    "scale_emb": 1,
    "use_mla": True,
}


def require_values(raw: dict[str, Any], supported: dict[str, Any]) -> None:
    """Refuses a config that gives one of these keys another value."""
    for key, value in supported.items():
        if raw.get(key, value) != value:
            raise InputError(f"{key} is {raw[key]!r}, and only {value!r} is supported")


def check_other_keys(raw: dict[str, Any], family_keys: Collection[str]) -> list[str]:
    """Refuses any key that a family does not read, and that would change the model's arithmetic.

    Returns a notice that names any unknown keys. Those cannot be refused, since tools leave their own keys in configs.
    """
    known = {*family_keys, *_COMMON_KEYS}
    others = {key: value for key, value in raw.items() if key not in known and value is not None}
    for key in sorted(others.keys() & _VARIATIONS):
        if (others[key] or None) != _VARIATIONS[key]:
            raise InputError(f"{key} is {others[key]!r}, which is not supported for {raw['model_type']}")
    unknown = sorted(others.keys() - _VARIATIONS)
    return [f"these keys of config.json are unknown, and have no effect: {unknown}"] if unknown else []


def read_scalars(config_class: type, raw: dict[str, Any], may_be_zero: Collection[str]) -> dict[str, Any]:
    """Returns the values for a dataclass's int, float and bool fields, from the keys of the same names."""
    values = {}
    for field in fields(config_class):
        kind = getattr(field.type, "__name__", str(field.type))  # postponed annotations are strings
        if kind not in _SCALAR_TYPES:
            continue
        value = raw.get(field.name)
        if value is None:
            raise InputError(f"{field.name} is missing")
        valid = type(value) in _SCALAR_TYPES[kind]
        if valid and kind != "bool":
            valid = value >= 0 if field.name in may_be_zero else value > 0
        if not valid:
            raise InputError(f"{field.name} is {value!r}, which is not valid")
        values[field.name] = value
    return values


def read_dtype(raw: dict[str, Any]) -> str:
    return "bfloat16" if raw.get("dtype", raw.get("torch_dtype")) == "bfloat16" else "float32"


def _merge_rope_keys(raw: dict[str, Any]) -> RopeSettings:
    given = dict(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    original_length = raw.get("original_max_position_embeddings") or raw.get("max_position_embeddings")
    defaults = {
        "rope_type": given.pop("type", "default"),
        "rope_theta": raw.get("rope_theta", 10000.0),
        "original_max_position_embeddings": original_length,
    }
    return defaults | given


def read_rope(raw: dict[str, Any]) -> RopeSettings:
    """Reads the old keys (`rope_theta`, `rope_scaling`) or the new one (`rope_parameters`).

    It refuses any setting that the rotation table would leave out.
    """
    rope = _merge_rope_keys(raw)
    if rope["rope_type"] not in _ROPE_TYPES:
        raise InputError(f"rope_type is {rope['rope_type']!r}, not one of {', '.join(_ROPE_TYPES)}")
    for key in _ROPE_TYPES[rope["rope_type"]]:
        if key not in rope:
            raise InputError(f"{rope['rope_type']} RoPE needs {key}")
    require_values(rope, _NEUTRAL_ROPE)
    for key in sorted(rope.keys() - _ROPE_KEYS - _NEUTRAL_ROPE.keys()):
        if rope[key]:
            raise InputError(f"RoPE's {key} is {rope[key]!r}, which is not supported")
    if rope.get("mscale") not in (None, 1) and not rope.get("mscale_all_dim") and not rope.get("attention_factor"):
        raise InputError("RoPE has mscale without mscale_all_dim, which transformers and vLLM read differently")
    return rope


def check_rope_spellings(raw: dict[str, Any]) -> None:
    """Refuses a config that would lose a setting because its `rope_scaling` replaces its `rope_parameters`."""
    if not raw.get("rope_scaling"):
        return
    rope = _merge_rope_keys(raw)
    for key, value in (raw.get("rope_parameters") or {}).items():
        merged_key = "rope_type" if key == "type" else key
        if value != "default" and rope.get(merged_key) != value:
            raise InputError(f"rope_scaling replaces rope_parameters, whose {key} of {value!r} would be lost")


def yarn_mscale(factor: float, weight: float = 1.0) -> float:
    """Returns how much YaRN sharpens attention for a context that is stretched by `factor`."""
    return 0.1 * weight * math.log(factor) + 1.0 if factor > 1 else 1.0
