"""Reads the GGUF file that llama.cpp's converter writes with `--dspark`, which has only the drafter."""

from typing import Any

import numpy as np

from kvbaton.engine.checkpoint.gguf.metadata import Metadata
from kvbaton.engine.checkpoint.gguf.tensor_names import V4_NAMES
from kvbaton.engine.checkpoint.gguf.tensors import Renamer, Stored
from kvbaton.refusals import InputError

ARCHITECTURE = "dflash"  # llama.cpp files every block drafter under this name
# The drafter's layers must agree with the model's on these keys.
_SHARED_KEYS = (
    "embedding_length",
    "attention.head_count",
    "attention.key_length",
    "attention.sliding_window",
    "expert_feed_forward_length",
    "hyper_connection.count",
)
_MARKOV_EMBEDDING = "markov_w1.weight"
_MAX_LAYERS = 16
_MAX_EXPERTS = 4096


def is_block_drafter(metadata: Metadata) -> bool:
    return metadata.get("general.architecture", str) == ARCHITECTURE


def read_dspark_file(
    metadata: Metadata, tensors: dict[str, Stored], model: Metadata
) -> tuple[dict[str, Stored], dict[str, Any]]:
    """Returns the tensors under the hub's names, and the keys that the model's config gains.

    `model` has the served model's keys. The result's `compress_ratios` are only the drafter's.
    """
    keys = metadata.under(ARCHITECTURE)
    is_v41 = keys.get("hyper_connection.single_pass", bool, False)
    has_same_sizes = all(keys.get(key, int, 0) == model.get(key, int, -1) for key in _SHARED_KEYS)
    if not has_same_sizes or model.prefix != ("deepseek41." if is_v41 else "deepseek4."):
        raise InputError("it is for another model")
    if _MARKOV_EMBEDDING not in tensors:
        raise InputError(f"it lacks the tensor {_MARKOV_EMBEDDING}, so it is no DSpark drafter")
    num_layers = keys.get("block_count", int)
    num_experts = keys.get("expert_count", int)
    if not (0 < num_layers <= _MAX_LAYERS and 0 < num_experts <= _MAX_EXPERTS):
        raise InputError(f"it claims {num_layers} layers of {num_experts} experts")

    names = V4_NAMES._replace(top=_top_names(num_layers, is_v41), layer_prefix="mtp.{}.")
    renamer = Renamer(names=names, num_layers=num_layers, num_blocks=num_layers, num_experts=num_experts)
    # llama.cpp lists the layers whose inputs it taps, where V4's config lists those whose outputs are tapped.
    target_layers = keys.get("target_layers", np.ndarray).tolist()
    return renamer.rename(tensors), {
        "compress_ratios": [0] * num_layers,
        "dspark_block_size": keys.get("block_size", int),
        "dspark_noise_token_id": metadata.get("tokenizer.ggml.mask_token_id", int),
        "dspark_markov_rank": tensors[_MARKOV_EMBEDDING].shape[-1],
        "dspark_target_layer_ids": target_layers if is_v41 else [layer - 1 for layer in target_layers],
        "dspark_n_routed_experts": num_experts,
        "dspark_num_experts_per_tok": keys.get("expert_used_count", int),
    }


def _top_names(num_layers: int, is_v41: bool) -> dict[str, str]:
    """The hub keeps these tensors in the first layer or in the last."""
    last = f"mtp.{num_layers - 1}."
    markov_embedding, markov_head = ("embed", "head") if is_v41 else ("markov_w1", "markov_w2")
    return {theirs: last + ours for theirs, ours in V4_NAMES.top.items()} | {
        "fc.weight": "mtp.0.main_proj.weight",
        "enc.output_norm.weight": "mtp.0.main_norm.weight",
        _MARKOV_EMBEDDING: f"{last}markov_head.{markov_embedding}.weight",
        "markov_w2.weight": f"{last}markov_head.{markov_head}.weight",
        "conf_proj.weight": f"{last}confidence_head.proj.weight",
    }
