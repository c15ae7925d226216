"""Lists small models of the families other than DeepSeek-V3.2, whose whole steps `gpu-check` runs."""

from typing import NamedTuple

from gpu_checks.geometries import DEFAULT, GLM53_FLASH, INT4_EXPERTS, KIMI_K3, SLICE, TINY, V4_SLICE, V4_TINY, Config


class Family(NamedTuple):
    for_gpu: Config
    for_interpreter: Config | None = None


def _like_kimi(config: Config) -> Config:
    """Takes the indexer and the MTP layer away, and makes the experts int4."""
    dense = {key: value for key, value in config.items() if "index" not in key}
    return dense | INT4_EXPERTS | {"model_type": "kimi_k2", "num_nextn_predict_layers": 0}


_KIMI_K3_SLICE = KIMI_K3 | {
    **{key: SLICE[key] for key in ("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size")},
    "num_hidden_layers": 4,
    "linear_attn_config": KIMI_K3["linear_attn_config"] | {"num_heads": 16},
    "num_attention_heads": 16,
    "routed_expert_hidden_size": 512,
    "num_experts": 32,
    "attn_res_block_size": 2,
}
_GLM53_TEXT = GLM53_FLASH["text_config"]
_GLM53_SLICE = GLM53_FLASH | {
    "text_config": {
        **_GLM53_TEXT,
        **{key: SLICE[key] for key in ("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size")},
        "num_hidden_layers": 4,
        "linear_attn_config": _GLM53_TEXT["linear_attn_config"] | {"num_heads": 16},
        "num_attention_heads": 16,
        "n_routed_experts": 16,
        "max_position_embeddings": 32768,
    }
}
FAMILIES = {
    "the default model's widths": Family(DEFAULT),
    "V4": Family(V4_SLICE, V4_TINY),
    "int4 experts and no indexer": Family(_like_kimi(SLICE), _like_kimi(TINY)),
    "recurrent layers": Family(_KIMI_K3_SLICE),
    "pooled index keys": Family(_GLM53_SLICE),
}
