"""Writes the `config.json` that a GGUF file's metadata stands for."""

from collections.abc import Collection, Mapping
from typing import Any

from kvbaton.engine.checkpoint.gguf import hybrid, tensor_names
from kvbaton.engine.checkpoint.gguf.deepseek_v41 import read_v41, table_rows
from kvbaton.engine.checkpoint.gguf.metadata import Metadata
from kvbaton.engine.checkpoint.gguf.tensors import Renamer, Stored
from kvbaton.refusals import InputError

Json = dict[str, Any]

# The `model_type` of each architecture. "deepseek2" also stands for V2, Kimi K2 and GLM-4.7-Flash.
_MODEL_TYPES = {
    "deepseek2": "deepseek_v3",
    "deepseek32": "deepseek_v32",
    "deepseek4": "deepseek_v4",
    "deepseek41": "deepseek_v41",
    "glm-dsa": "glm_moe_dsa",
    "glm5-next": "glm5_next",
    "kimi-k3": "kimi_k3",
    "kimi-linear": "kimi_linear",
}
# Any other architecture has `MLA_NAMES`.
_TENSOR_NAMES = {
    "deepseek4": tensor_names.V4_NAMES,
    "deepseek41": tensor_names.V41_NAMES,
    "glm5-next": hybrid.GLM5_NEXT_NAMES,
    "kimi-k3": hybrid.KIMI_K3_NAMES,
    "kimi-linear": hybrid.KIMI_LINEAR_NAMES,
}
# By `model_type`: a function that reads the keys which the family has beyond MLA's.
_READ_OWN_KEYS = {"kimi_k3": hybrid.read_kimi_k3, "kimi_linear": hybrid.read_kimi_linear}
_MODEL_TYPES_BY_TOKENIZER = {"glm4": "glm4_moe_lite", "glm5": "glm4_moe_lite", "kimi-k2": "kimi_k2"}
_SCORING_FUNCTIONS = {1: "softmax", 2: "sigmoid", 4: "sqrtsoftplus"}
_MAX_BLOCKS = 512
_MAX_EXPERTS = 1 << 17  # in all the layers together. Kimi K2 has 23,040
# Related models change the arithmetic with these keys.
_UNSUPPORTED_KEYS = ("attention.temperature_scale", "attention.rope_pattern")
# Old files lack `n_group` and `topk_group`. These are DeepSeek's, by the family, the layers and the experts.
_KNOWN_GROUPS = {("deepseek_v2", 60, 160): (8, 3), ("deepseek_v3", 61, 256): (8, 4)}
_KIMI_K2_EXPERTS = 384
_GLM_5_2_CONTEXT = 1 << 20

# Each of these tables has the file's key for a whole number of the config.
_COMMON_SIZES = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "qk_rope_head_dim": "rope.dimension_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
}
_INDEXER_SIZES = {
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
}
_V4_SIZES = {
    "head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "num_hash_layers": "hash_layer_count",
}
_YARN_NUMBERS = {
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "attention_factor": "yarn_attn_factor",
    "extrapolation_factor": "yarn_ext_factor",
}

# A `config.json` that differs from the file in one of these keys is some other model's.
_IDENTITY_KEYS = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "n_routed_experts")
# These keys describe the checkpoint that the file was made from.
_SOURCE_KEYS = ("quantization_config", "expert_dtype", "dtype", "torch_dtype", "num_nextn_predict_layers")


def model_keys(metadata: Metadata) -> Metadata:
    """Returns the keys under the architecture's name, and refuses an architecture that cannot be served."""
    architecture = metadata.get("general.architecture", str)
    if architecture not in _MODEL_TYPES:
        raise InputError(f"its architecture is {architecture[:80]!r}, not one of {', '.join(_MODEL_TYPES)}")
    return metadata.under(architecture)


def _count_layers(keys: Metadata, num_blocks: int, tensors: Collection[str]) -> int:
    """Returns how many blocks come before the MTP layers."""
    num_layers = num_blocks - keys.get("nextn_predict_layers", int, 0)
    if not 0 < num_layers <= num_blocks <= _MAX_BLOCKS:
        raise InputError(f"it claims {num_layers} layers in {num_blocks} blocks, and 1 to {_MAX_BLOCKS} are supported")
    next_block = [name for name in tensors if name.startswith(f"blk.{num_layers}.")]
    if next_block and not any(tensor_names.MTP_MARK in name for name in next_block):
        return num_blocks  # some files of V4 promise an MTP layer, but neither have it nor count it as a block
    return num_layers


def make_renamer(metadata: Metadata, tensors: Collection[str]) -> Renamer:
    keys = model_keys(metadata)
    num_blocks = keys.get("block_count", int)
    num_layers = _count_layers(keys, num_blocks, tensors)
    num_experts = keys.get("expert_count", int, 0) or 1  # a config has at least one, even if no layer uses it
    if not 0 < num_blocks * num_experts <= _MAX_EXPERTS:
        raise InputError(f"it claims {num_blocks * num_experts:,} experts in all, and the limit is {_MAX_EXPERTS:,}")
    names = _TENSOR_NAMES.get(metadata.get("general.architecture", str), tensor_names.MLA_NAMES)
    return Renamer(
        names=names, num_layers=num_layers, num_blocks=num_blocks, num_experts=num_experts, table_rows=table_rows(keys)
    )


def write_config(metadata: Metadata, tensors: Mapping[str, Stored], has_mtp: bool) -> tuple[Json, Json]:
    """Returns the config, and those of its settings that the file lacks and that were assumed for a known model.

    `tensors` have llama.cpp's names.
    """
    keys = model_keys(metadata)
    for key in _UNSUPPORTED_KEYS:
        if key in keys:
            raise InputError(f"it has {keys.prefix}{key}, which is not supported")
    embedding = tensors.get(tensor_names.EMBEDDING)
    if embedding is None:
        raise InputError(f"it lacks the tensor {tensor_names.EMBEDDING}")
    renamer = make_renamer(metadata, tensors)
    config: Json = _read_sizes(keys, _COMMON_SIZES) | {
        "model_type": _find_model_type(metadata, tensors),
        "torch_dtype": "float32" if embedding.type.name == "F32" else "bfloat16",
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": tensor_names.OUTPUT_HEAD not in tensors,
        "num_hidden_layers": renamer.num_layers,
        "num_nextn_predict_layers": int(has_mtp),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "q_lora_rank": keys.get("attention.q_lora_rank", int, 0),
        "rope_theta": keys.get("rope.freq_base", float, 10000.0),
        "rope_scaling": _read_rope_scaling(keys),
        "n_routed_experts": renamer.num_experts,
        "num_experts_per_tok": keys.get("expert_used_count", int, 0) or 1,
        "routed_scaling_factor": keys.get("expert_weights_scale", float, 0.0) or 1.0,
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
    }
    if scoring := keys.get("expert_gating_func", int, 0):  # without it, the family's own is right
        config["scoring_func"] = _SCORING_FUNCTIONS.get(scoring, f"number {scoring}")
    if config["model_type"] == "deepseek_v4":
        return config | _read_v4(keys, renamer.num_layers), {}
    if config["model_type"] == "deepseek_v41":
        return config | _read_v4(keys, renamer.num_layers) | read_v41(keys), {}
    config |= _read_mla(keys, rope_dim=config["qk_rope_head_dim"])
    if config["model_type"] in ("deepseek_v32", "glm_moe_dsa"):
        config |= _read_sizes(keys, _INDEXER_SIZES)
    if config["model_type"] == "glm5_next":
        config |= _read_glm5_next(keys, renamer.num_layers)
    elif "attention.indexer.kpool" in keys:
        raise InputError(f"it has {keys.prefix}attention.indexer.kpool, which is not supported")
    if read_own_keys := _READ_OWN_KEYS.get(config["model_type"]):
        config |= read_own_keys(keys, renamer.num_layers)
    if "attention.indexer.types" in keys:
        has_indexer = keys.for_each_layer("attention.indexer.types", renamer.num_layers)
        config["indexer_types"] = ["full" if each else "shared" for each in has_indexer]
    assumed = _assume_for_known_models(keys, config)
    config |= assumed
    if config["model_type"] == "deepseek_v2":
        config["topk_method"] = "group_limited_greedy" if config["n_group"] > 1 else "greedy"
    return config, assumed


def _read_sizes(keys: Metadata, table: dict[str, str]) -> Json:
    return {ours: keys.get(theirs, int) for ours, theirs in table.items()}


def _find_model_type(metadata: Metadata, tensors: Mapping[str, Stored]) -> str:
    architecture = metadata.get("general.architecture", str)
    if architecture != "deepseek2":
        return _MODEL_TYPES[architecture]
    has_router_bias = any(name.endswith(tensor_names.ROUTER_BIAS) for name in tensors)
    has_router = any(name.endswith(tensor_names.ROUTER) for name in tensors)
    if has_router and not has_router_bias:
        return "deepseek_v2"
    return _MODEL_TYPES_BY_TOKENIZER.get(metadata.get("tokenizer.ggml.pre", str, ""), _MODEL_TYPES[architecture])


def _read_rope_scaling(keys: Metadata) -> Json | None:
    scaling = keys.under("rope.scaling")
    kind = scaling.get("type", str, "none")
    if kind == "none":
        return None
    if kind != "yarn":
        raise InputError(f"{scaling.prefix}type is {kind[:80]!r}, and only 'yarn' is supported")
    yarn: Json = {
        "type": "yarn",
        "factor": scaling.get("factor", float),
        "original_max_position_embeddings": scaling.get("original_context_length", int),
    }
    yarn |= {ours: scaling.get(theirs, float) for ours, theirs in _YARN_NUMBERS.items() if theirs in scaling}
    for key, value in yarn.items():
        if key != "type" and value <= 0:
            raise InputError(f"YaRN's {key} is {value}, which is not valid")
    if "yarn_truncate" in scaling:
        yarn["truncate"] = scaling.get("yarn_truncate", bool)
    if tenth := scaling.get("yarn_log_multiplier", float, 0.0):
        # The converter keeps a tenth of `mscale_all_dim`, and drops `mscale`, which equals it in every model.
        yarn["mscale"] = yarn["mscale_all_dim"] = round(10 * tenth, 6)
    return yarn


def _read_mla(keys: Metadata, rope_dim: int) -> Json:
    # Once a file has the `_mla` keys, the plain ones give the latent's widths, and not a head's.
    suffix = "_mla" if "attention.key_length_mla" in keys else ""
    return {
        "kv_lora_rank": keys.get("attention.kv_lora_rank", int),
        "qk_nope_head_dim": keys.get(f"attention.key_length{suffix}", int) - rope_dim,
        "v_head_dim": keys.get(f"attention.value_length{suffix}", int),
        "intermediate_size": keys.get("feed_forward_length", int),
        "first_k_dense_replace": keys.get("leading_dense_block_count", int, 0),
        "n_group": keys.get("expert_group_count", int, 0) or 1,
        "topk_group": keys.get("expert_group_used_count", int, 0) or 1,
    }


def _read_streams_and_limit(keys: Metadata, num_layers: int) -> Json:
    limits = set(keys.for_each_layer("swiglu_clamp_exp", num_layers))
    if "swiglu_clamp_shexp" in keys:
        limits.update(keys.for_each_layer("swiglu_clamp_shexp", num_layers))
    if len(limits) > 1:
        raise InputError(f"{keys.prefix}swiglu_clamp_exp and swiglu_clamp_shexp must have one value for all layers")
    return {
        "hc_mult": keys.get("hyper_connection.count", int),
        "hc_sinkhorn_iters": keys.get("hyper_connection.sinkhorn_iterations", int),
        "hc_eps": keys.get("hyper_connection.epsilon", float),
        "swiglu_limit": limits.pop(),
    }


def _read_glm5_next(keys: Metadata, num_layers: int) -> Json:
    pool = {
        "index_kpool": keys.get("attention.indexer.kpool", int),
        "index_kpool_always_select_tail": keys.get("attention.indexer.kpool_select_tail", bool, True),
    }
    shared = _read_sizes(keys, _INDEXER_SIZES) | _read_streams_and_limit(keys, num_layers)
    return shared | hybrid.read_kda(keys, num_layers) | pool


def _read_v4(keys: Metadata, num_layers: int) -> Json:
    shared = _read_sizes(keys, _V4_SIZES | _INDEXER_SIZES) | _read_streams_and_limit(keys, num_layers)
    return shared | {
        "compress_ratios": keys.for_each_layer("attention.compress_ratios", num_layers),
        "compress_rope_theta": keys.get("attention.compress_rope_freq_base", float),
    }


def _assume_for_known_models(keys: Metadata, config: Json) -> Json:
    """Returns the settings of a published model that older converters left out, and whose defaults would be wrong."""
    assumed: Json = {}
    model_type = config["model_type"]
    num_layers = config["num_hidden_layers"]
    groups = _KNOWN_GROUPS.get((model_type, num_layers, config["n_routed_experts"]))
    if groups and "expert_group_count" not in keys:
        assumed["n_group"], assumed["topk_group"] = groups

    yarn = config["rope_scaling"]
    is_kimi_k2 = model_type == "kimi_k2" and config["n_routed_experts"] == _KIMI_K2_EXPERTS
    if is_kimi_k2 and yarn and "beta_fast" not in yarn:  # K2.5 has other betas, but is newer than their keys
        assumed["rope_scaling"] = yarn | {"beta_fast": 1.0, "beta_slow": 1.0}

    # Such a file has an indexer's tensors in every layer, though the model uses only these.
    is_glm_5_2 = model_type == "glm_moe_dsa" and config["max_position_embeddings"] >= _GLM_5_2_CONTEXT
    if is_glm_5_2 and "indexer_types" not in config:
        assumed |= {"index_skip_topk_offset": 3, "index_topk_freq": 4}
    return assumed


def read_overrides(beside: Json, config: Json) -> Json:
    """Returns the settings of a `config.json` that replace the file's. Raises InputError if it is another model's."""
    text_config = beside.get("text_config")
    given = text_config if isinstance(text_config, dict) else beside
    if given.get("model_type") == f"{config['model_type']}_text":
        given = given | {"model_type": config["model_type"]}
    if beside.get("model_type") == config["model_type"]:  # Kimi K3's text model calls itself a `kimi_linear`
        given = given | {"model_type": config["model_type"]}
    for key in _IDENTITY_KEYS:
        if given.get(key, config[key]) != config[key]:
            raise InputError(f"its {key} is {given[key]!r}, and the GGUF file's is {config[key]!r}")
    overrides = {key: value for key, value in given.items() if key not in _SOURCE_KEYS}
    if overrides.get("rope_parameters"):  # the file's `rope_scaling` would win over it
        overrides.setdefault("rope_scaling", None)
    return overrides
