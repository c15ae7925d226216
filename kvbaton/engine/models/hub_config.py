"""A checkpoint's `config.json`, checked, and the tensors that it implies. Imports no torch."""

from dataclasses import dataclass, fields
from typing import Any

FAMILIES = ("deepseek_v32", "glm_moe_dsa")
_ONLY = {
    "hidden_act": "silu",
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "mlp_bias": False,
}
_MAY_BE_ZERO = ("qk_nope_head_dim", "n_shared_experts")

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class ModelConfig:
    """Names are the hub's. The two per-layer tuples include the MTP layer, which comes last."""

    model_type: str
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    q_lora_rank: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    intermediate_size: int
    moe_intermediate_size: int
    n_routed_experts: int
    n_shared_experts: int
    num_experts_per_tok: int
    n_group: int
    topk_group: int
    norm_topk_prob: bool
    routed_scaling_factor: float
    rms_norm_eps: float
    attention_bias: bool
    tie_word_embeddings: bool
    max_position_embeddings: int
    draft_vocab_size: int  # the MTP layer drafts only ids below this; ours, not the hub's
    rope: dict[str, Any]
    dtype: str
    has_indexer: tuple[bool, ...]
    has_experts: tuple[bool, ...]

    @property
    def mtp(self) -> bool:
        return len(self.has_indexer) > self.num_hidden_layers


def _defaults(raw: dict[str, Any]) -> dict[str, Any]:
    """What transformers assumes for the settings that a config may leave out."""
    glm = raw["model_type"] == "glm_moe_dsa"
    return {
        "moe_intermediate_size": 2048,
        "n_routed_experts": raw.get("num_experts") or 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 1 if glm else 8,
        "topk_group": 1 if glm else 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "rms_norm_eps": 1e-5 if glm else 1e-6,
        "attention_bias": False,
        "tie_word_embeddings": False,
        "max_position_embeddings": 202752 if glm else 163840,
        "first_k_dense_replace": 3,
        "draft_vocab_size": raw.get("vocab_size"),
    }


def rope_settings(raw: dict[str, Any]) -> dict[str, Any]:
    """One dict, from either the old keys (`rope_theta`, `rope_scaling`) or the new (`rope_parameters`)."""
    given = dict(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    defaults = {
        "rope_type": given.pop("type", "default"),
        "rope_theta": raw.get("rope_theta", 10000.0),
        "original_max_position_embeddings": raw.get("original_max_position_embeddings")
        or raw.get("max_position_embeddings"),
    }
    return defaults | given


def _indexers(raw: dict[str, Any]) -> list[bool]:
    layers = range(raw["num_hidden_layers"])
    if raw["model_type"] != "glm_moe_dsa":
        return [True for _ in layers]
    if kinds := raw.get("indexer_types") or raw.get("index_topk_pattern"):
        return [kind in ("full", "F") for kind in kinds]
    every, offset = max(raw.get("index_topk_freq", 1), 1), raw.get("index_skip_topk_offset", 2)
    return [max(layer - offset + 1, 0) % every == 0 for layer in layers]


def parse_config(given: dict[str, Any], mtp_tensors: bool = True) -> ModelConfig:
    """Without `mtp_tensors` a declared MTP layer is dropped, as transformers drops it when it saves a model."""
    if given.get("model_type") not in FAMILIES:
        hint = "; `kvbaton convert` rewrites Llama models" if given.get("model_type") == "llama" else ""
        raise ValueError(f"model_type is {given.get('model_type')!r}, not one of {', '.join(FAMILIES)}{hint}")
    raw = _defaults(given) | {key: value for key, value in given.items() if value is not None}
    for key, supported in _ONLY.items():
        if raw.get(key, supported) != supported:
            raise ValueError(f"{key} is {raw[key]!r}, and only {supported!r} is supported")
    values: dict[str, Any] = {}
    for field in fields(ModelConfig):
        if field.type in (int, float, bool):
            value: Any = raw.get(field.name)
            values[field.name] = value
            number = type(value) in (int, field.type) and (value > 0 or (value == 0 and field.name in _MAY_BE_ZERO))
            if not (type(value) is bool if field.type is bool else number):
                raise ValueError(f"{field.name} is {'missing' if value is None else f'{value!r}, which is not valid'}")
    layers = raw["num_hidden_layers"]
    mtp_key = "num_nextn_predict_layers" if "num_nextn_predict_layers" in raw else "num_mtp_layers"
    if raw.get(mtp_key, 0) not in (0, 1):
        raise ValueError(f"{mtp_key} is {raw[mtp_key]!r}, and only one MTP layer is supported")
    by_depth = ["dense" if layer < raw["first_k_dense_replace"] else "sparse" for layer in range(layers + 1)]
    kinds, indexers = raw.get("mlp_layer_types", by_depth[:-1])[:layers], _indexers(raw)[:layers]
    if len(kinds) < layers or len(indexers) < layers or not indexers[0]:
        raise ValueError("mlp_layer_types and indexer_types must cover every layer, and the first indexer be `full`")
    if mtp_tensors and raw.get(mtp_key):
        kinds, indexers = [*kinds, raw.get("mtp_mlp_layer_types", by_depth)[-1]], [*indexers, True]
    config = ModelConfig(
        model_type=raw["model_type"],
        rope=rope_settings(raw),
        dtype="bfloat16" if raw.get("dtype", raw.get("torch_dtype")) == "bfloat16" else "float32",
        has_indexer=tuple(indexers),
        has_experts=tuple(kind == "sparse" for kind in kinds),
        **values,
    )
    _check(config)
    return config


def _check(c: ModelConfig) -> None:
    needs = {"default": (), "yarn": ("factor",), "longrope": ("short_factor", "long_factor")}
    if c.rope["rope_type"] not in needs:
        raise ValueError(f"rope_type is {c.rope['rope_type']!r}, not one of {', '.join(needs)}")
    if missing := [key for key in needs[c.rope["rope_type"]] if key not in c.rope]:
        raise ValueError(f"{c.rope['rope_type']} RoPE needs {missing[0]}")
    if c.qk_rope_head_dim % 2 or c.qk_rope_head_dim > c.index_head_dim:
        raise ValueError("qk_rope_head_dim must be even, and at most index_head_dim")
    if c.draft_vocab_size > c.vocab_size:
        raise ValueError("draft_vocab_size is larger than vocab_size")
    size, uneven = divmod(c.n_routed_experts, c.n_group)
    if any(c.has_experts) and (uneven or c.topk_group > c.n_group or c.num_experts_per_tok > c.topk_group * size):
        raise ValueError("n_group must divide n_routed_experts, and topk_group groups must hold num_experts_per_tok")


def _mlp_shapes(prefix: str, width: int, inner: int) -> Shapes:
    return {
        f"{prefix}.gate_proj.weight": (inner, width),
        f"{prefix}.up_proj.weight": (inner, width),
        f"{prefix}.down_proj.weight": (width, inner),
    }


def _layer_shapes(c: ModelConfig, layer: int) -> Shapes:
    width, heads, compressed = c.hidden_size, c.num_attention_heads, c.kv_lora_rank + c.qk_rope_head_dim
    shapes: Shapes = {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
        "self_attn.q_a_proj.weight": (c.q_lora_rank, width),
        "self_attn.q_a_layernorm.weight": (c.q_lora_rank,),
        "self_attn.q_b_proj.weight": (heads * (c.qk_nope_head_dim + c.qk_rope_head_dim), c.q_lora_rank),
        "self_attn.kv_a_proj_with_mqa.weight": (compressed, width),
        "self_attn.kv_a_layernorm.weight": (c.kv_lora_rank,),
        "self_attn.kv_b_proj.weight": (heads * (c.qk_nope_head_dim + c.v_head_dim), c.kv_lora_rank),
        "self_attn.o_proj.weight": (width, heads * c.v_head_dim),
    }
    if c.attention_bias:
        for name in ("q_a_proj", "kv_a_proj_with_mqa", "o_proj"):
            shapes[f"self_attn.{name}.bias"] = shapes[f"self_attn.{name}.weight"][:1]
    if c.has_indexer[layer]:
        shapes["self_attn.indexer.wq_b.weight"] = (c.index_n_heads * c.index_head_dim, c.q_lora_rank)
        shapes["self_attn.indexer.wk.weight"] = (c.index_head_dim, width)
        shapes["self_attn.indexer.k_norm.weight"] = shapes["self_attn.indexer.k_norm.bias"] = (c.index_head_dim,)
        shapes["self_attn.indexer.weights_proj.weight"] = (c.index_n_heads, width)
    if c.has_experts[layer]:
        shapes["mlp.gate.weight"] = (c.n_routed_experts, width)
        shapes["mlp.gate.e_score_correction_bias"] = (c.n_routed_experts,)
        for expert in range(c.n_routed_experts):
            shapes |= _mlp_shapes(f"mlp.experts.{expert}", width, c.moe_intermediate_size)
        if c.n_shared_experts:
            shapes |= _mlp_shapes("mlp.shared_experts", width, c.moe_intermediate_size * c.n_shared_experts)
    else:
        shapes |= _mlp_shapes("mlp", width, c.intermediate_size)
    if layer == c.num_hidden_layers:
        shapes |= {f"{name}.weight": (width,) for name in ("enorm", "hnorm", "shared_head.norm")}
        shapes["eh_proj.weight"] = (width, 2 * width)
    return shapes


def tensor_shapes(c: ModelConfig) -> Shapes:
    """Every tensor that the model reads, by its name in the checkpoint."""
    shapes: Shapes = {"model.embed_tokens.weight": (c.vocab_size, c.hidden_size), "model.norm.weight": (c.hidden_size,)}
    if not c.tie_word_embeddings:
        shapes["lm_head.weight"] = (c.vocab_size, c.hidden_size)
    for layer in range(len(c.has_indexer)):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in _layer_shapes(c, layer).items()}
    return shapes
