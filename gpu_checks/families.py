"""Lists small models of the families other than DeepSeek-V3.2, whose whole steps `gpu-check` runs."""

from typing import NamedTuple

from gpu_checks.geometries import (
    DEFAULT,
    GLM53_FLASH,
    INT4_EXPERTS,
    KIMI_K3,
    SLICE,
    TINY,
    V4_FLASH,
    V4_SLICE,
    V4_TINY,
    V41_FLASH,
    Config,
    with_dspark,
)


class Family(NamedTuple):
    for_gpu: Config
    for_interpreter: Config | None = None


def _like_kimi(config: Config) -> Config:
    """Takes the indexer and the MTP layer away, and makes the experts int4."""
    dense = {key: value for key, value in config.items() if "index" not in key}
    return dense | INT4_EXPERTS | {"model_type": "kimi_k2", "num_nextn_predict_layers": 0}


_SLICE_WIDTHS = {key: SLICE[key] for key in ("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size")}
_KIMI_K3_SLICE = KIMI_K3 | {
    **_SLICE_WIDTHS,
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
        **_SLICE_WIDTHS,
        "num_hidden_layers": 4,
        "linear_attn_config": _GLM53_TEXT["linear_attn_config"] | {"num_heads": 16},
        "num_attention_heads": 16,
        "n_routed_experts": 16,
        "max_position_embeddings": 32768,
    }
}
_V41_SLICE = V41_FLASH | {
    **{key: value for key, value in V4_SLICE.items() if value != V4_FLASH.get(key) and key != "num_hash_layers"},
    "num_hidden_layers": 4,
    "compress_ratios": [0, 2, 1, 1, 0, 0, 0],
    "kv_source_layer_ids": [1, 2],
    "index_source_layer_ids": [1, 2, 3],
    "candidate_source_layer_id": 2,
    "candidate_topk_blocks": 96,  # so that a short prompt has candidates only in a batch with a long one
    "engram_layer_ids": [1],
    "engram_vocab_size": 1000,
    "engram_compressed_vocab_size": 1000,
    "engram_num_embeddings": [25874],  # the sum of the next 24 primes
    "dspark_noise_token_id": 0,
    "dspark_target_layer_ids": [1, 2, 3],
    "dspark_n_routed_experts": 8,
}
FAMILIES = {
    "the default model's widths": Family(DEFAULT),
    "V4": Family(V4_SLICE, V4_TINY),
    "int4 experts and no indexer": Family(_like_kimi(SLICE), _like_kimi(TINY)),
    "recurrent layers": Family(_KIMI_K3_SLICE),
    "pooled index keys": Family(_GLM53_SLICE),
    "V4 with DSpark": Family(with_dspark(V4_SLICE, markov_rank=256) | {"dspark_noise_token_id": 0}),
    "V4.1": Family(_V41_SLICE),
}
