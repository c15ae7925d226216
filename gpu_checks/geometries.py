"""The real models' configs, a slice that fits any GPU, and one small enough for Triton's interpreter."""

import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]

FP8_WEIGHTS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_SHARED: Config = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 163840,
    "dtype": "bfloat16",
}
_DEEPSEEK = _SHARED | {"model_type": "deepseek_v32", "qk_nope_head_dim": 128, "v_head_dim": 128}

V32: Config = {
    **_DEEPSEEK,
    **FP8_WEIGHTS,
    "vocab_size": 129280,
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "index_n_heads": 64,
    "intermediate_size": 18432,
    "n_group": 8,
    "topk_group": 4,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
GLM5: Config = {
    **_SHARED,
    **FP8_WEIGHTS,
    "model_type": "glm_moe_dsa",
    "vocab_size": 154880,
    "hidden_size": 6144,
    "num_hidden_layers": 78,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "intermediate_size": 12288,
    "max_position_embeddings": 202752,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
REAL = {"V3.2": V32, "GLM-5": GLM5}

# These have no indexer.
V31: Config = {key: value for key, value in V32.items() if "index" not in key} | {"model_type": "deepseek_v3"}
KIMI_K2: Config = V31 | {
    "model_type": "kimi_k2",
    "vocab_size": 163840,
    "num_attention_heads": 64,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
    "max_position_embeddings": 131072,
    "rope_scaling": V32["rope_scaling"] | {"factor": 32},
}
GLM47_FLASH: Config = {
    **{key: value for key, value in GLM5.items() if "index" not in key and key not in FP8_WEIGHTS},
    "model_type": "glm4_moe_lite",
    "hidden_size": 2048,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "q_lora_rank": 768,
    "first_k_dense_replace": 1,
    "intermediate_size": 10240,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 202752,
}
INT4_EXPERTS = {
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"experts": {"weights": {"type": "int", "num_bits": 4, "group_size": 32}}},
        "ignore": ["lm_head", r"re:(?!.*\.experts\.)"],
    }
}
KIMI_K25: Config = {
    **KIMI_K2,
    **INT4_EXPERTS,
    "max_position_embeddings": 262144,
    "rope_scaling": V32["rope_scaling"] | {"factor": 64},
}
DENSE = {"V3.1": V31, "Kimi-K2.5": KIMI_K25, "GLM-4.7-Flash": GLM47_FLASH}

GLM5_NVFP4: Config = GLM5 | {  # NVIDIA's, which quantizes the MLPs of all layers but the MTP layer
    "quantization_config": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "*.self_attn.*", "model.layers.78*"]}
}

V4_FLASH: Config = {
    **FP8_WEIGHTS,
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "expert_dtype": "fp4",
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_nextn_predict_layers": 1,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "index_topk": 512,
    "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
    "routed_scaling_factor": 1.5,
    "max_position_embeddings": 1048576,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
}
V4_PRO: Config = V4_FLASH | {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "o_groups": 16,
    "index_topk": 1024,
    "n_routed_experts": 384,
    "moe_intermediate_size": 3072,
    "routed_scaling_factor": 2.5,
}
V4 = {"V4-Flash": V4_FLASH, "V4-Pro": V4_PRO}


def with_dspark(config: Config, markov_rank: int) -> Config:
    """Puts three DSpark layers, which tap the last three layers, in the place of the MTP layer."""
    num_layers = config["num_hidden_layers"]
    return config | {
        "compress_ratios": [*config["compress_ratios"][:num_layers], 0, 0, 0],
        "dspark_block_size": 5,
        "dspark_markov_rank": markov_rank,
        "dspark_noise_token_id": 128799,
        "dspark_target_layer_ids": list(range(num_layers))[-3:],
    }


V4_FLASH_0731 = with_dspark(V4_FLASH, markov_rank=256)
V4_PRO_0813 = with_dspark(V4_PRO, markov_rank=512)
V41_FLASH: Config = V4_FLASH | {
    "model_type": "deepseek_v41",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]},
    "hidden_size": 5120,
    "num_hidden_layers": 40,
    "compress_ratios": [0, 0, *[2] * 18, *[1] * 20, 0, 0, 0],
    "q_lora_rank": 1280,
    "index_n_heads": 32,
    "n_routed_experts": 384,
    "moe_intermediate_size": 2304,
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "candidate_source_layer_id": 20,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    "engram_layer_ids": [1, 14],
    "engram_num_embeddings": [384006168, 384016682],
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 16000000,
    "engram_n_heads": 8,
    "engram_head_dim": 256,
    "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": 99092,
    "num_nextn_predict_layers": 3,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 128799,
    "dspark_target_layer_ids": [37, 38, 39],
    "dspark_markov_rank": 256,
    "dspark_n_routed_experts": 128,
    "dspark_num_experts_per_tok": 3,
}

KIMI_LINEAR: Config = {
    "model_type": "kimi_linear",
    "dtype": "bfloat16",
    "vocab_size": 163840,
    "hidden_size": 2304,
    "num_hidden_layers": 27,
    "linear_attn_config": {"num_heads": 32, "head_dim": 128, "full_attn_layers": [*range(4, 27, 4), 27]},
    "num_attention_heads": 32,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "intermediate_size": 9216,
    "num_experts": 256,
}
KIMI_K3: Config = KIMI_LINEAR | {
    "model_type": "kimi_k3",
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "config_groups": {"experts": {"weights": {"type": "float", "num_bits": 4, "group_size": 32}}},
    },
    "hidden_size": 7168,
    "num_hidden_layers": 93,
    "linear_attn_config": {
        "num_heads": 96,
        "head_dim": 128,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
        "full_attn_layers": [*range(4, 93, 4), 93],
    },
    "num_attention_heads": 96,
    "q_lora_rank": 1536,
    "intermediate_size": 33792,
    "moe_intermediate_size": 3072,
    "routed_expert_hidden_size": 3584,
    "num_experts": 896,
    "num_experts_per_token": 16,
    "num_shared_experts": 2,
    "routed_scaling_factor": 1.0,
    "attn_res_block_size": 12,
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
}

GLM53_FLASH: Config = FP8_WEIGHTS | {
    "model_type": "glm5_next",
    "text_config": {
        **{key: value for key, value in GLM5.items() if key not in ("rope_parameters", *FP8_WEIGHTS)},
        "model_type": "glm5_next_text",
        "hidden_size": 4096,
        "num_hidden_layers": 45,
        "linear_attn_config": {
            "num_heads": 64,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
            "gate_lower_bound": -5.0,
            "full_attn_layers": list(range(3, 45, 4)),
        },
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 256,
        "qk_rope_head_dim": 0,
        "index_kpool": 4,
        "n_routed_experts": 288,
        "max_position_embeddings": 1048576,
    },
}

SLICE: Config = _DEEPSEEK | {
    "vocab_size": 49152,
    "hidden_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 512,
    "index_n_heads": 32,
    "first_k_dense_replace": 1,
    "intermediate_size": 4096,
    "moe_intermediate_size": 512,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 32768,
}
DEFAULT: Config = SLICE | {  # the default model's widths, most of which are odd
    "hidden_size": 576,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 9,
    "attention_bias": True,
    "q_lora_rank": 577,
    "kv_lora_rank": 193,
    "qk_nope_head_dim": 0,
    "qk_rope_head_dim": 192,
    "v_head_dim": 64,
    "index_n_heads": 10,
    "index_head_dim": 193,
    "index_topk": 256,
    "first_k_dense_replace": 3,
    "intermediate_size": 1536,
    "draft_vocab_size": 16384,
}
TINY: Config = SLICE | {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "index_head_dim", "index_n_heads"), 16),
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 8),
    "index_topk": 8,
    "first_k_dense_replace": 0,
    "intermediate_size": 16,
    "moe_intermediate_size": 16,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
}
V4_SLICE: Config = V4_FLASH | {
    "vocab_size": 49152,
    "hidden_size": 1024,
    "num_hidden_layers": 2,
    "compress_ratios": [128, 4, 0],
    "num_hash_layers": 1,
    "num_attention_heads": 16,
    "o_groups": 2,
    "n_routed_experts": 16,
    "moe_intermediate_size": 512,
    "max_position_embeddings": 32768,
}
V4_TINY: Config = V4_SLICE | {
    **dict.fromkeys(("vocab_size", "hidden_size", "head_dim", "moe_intermediate_size"), 32),
    **dict.fromkeys(("q_lora_rank", "o_lora_rank", "index_head_dim", "index_n_heads"), 16),
    **dict.fromkeys(("num_attention_heads", "n_routed_experts", "num_experts_per_tok", "hc_sinkhorn_iters"), 2),
    "num_hidden_layers": 1,
    "compress_ratios": [4, 0],
    "qk_rope_head_dim": 8,
    "sliding_window": 3,
    "index_topk": 1,
}


def write_config(config: Config, folder: Path) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
