"""The slices of DeepSeek-V4 and V4.1 have the published formats: FP8, MXFP4 experts, and E8M0 scales for both."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from benchmarks.limits import BFLOAT16_WEIGHT_BYTES, CACHE_ITEM_BYTES, Work
from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.checkpoint.formats import FP8, MXFP4, SCALE_SUFFIX
from kvbaton.engine.checkpoint.reader import dummy_stored_tensor
from kvbaton.engine.checkpoint.tensor_spec import Split
from kvbaton.engine.models.registry import parse_config


def work(config: Any, context: int, widens_fp8: bool = False) -> Work:
    """Only decoding needs the output head, and that is bound by memory."""
    products, index_products, num_bytes = 0.0, 0, BFLOAT16_WEIGHT_BYTES * config.vocab_size * config.hidden_size
    cached = 0
    selects = context > config.dense_context
    fp8_bytes = BFLOAT16_WEIGHT_BYTES if widens_fp8 else 1
    for name, tensor in config.tensors.items():
        if tensor.split is Split.MAPPED:
            continue
        only_selects = name.endswith("indexer.wq_b.weight")
        if name.startswith("layers.") and name.endswith((".weight", "_fn")) and (selects or not only_selects):
            share = config.num_experts_per_tok / config.n_routed_experts if tensor.is_expert else 1
            each = (
                fp8_bytes if tensor.quantized_as is FP8 else tensor.quantized_as.bytes_per_weight(BFLOAT16_WEIGHT_BYTES)
            )
            products += math.prod(tensor.shape) * share
            num_bytes += math.prod(tensor.shape) * share * each
    for layer in config.layers:
        entries = context // layer.ratio if layer.ratio else 0
        if layer.has_indexer and selects:
            index_products += entries * config.index_n_heads * config.index_head_dim
            cached += entries * config.index_head_dim
        if layer.has_indexer or config.model_type == "deepseek_v41":  # whose other layers reuse a selection
            entries = min(entries, config.index_topk)
        keys = min(context, config.sliding_window) + entries
        products += 2 * keys * config.num_attention_heads * config.head_dim
        cached += keys * config.head_dim
    return Work(2 * products, 2 * index_products, num_bytes, CACHE_ITEM_BYTES * cached)


def int8_work(config: Any, context: int) -> Work:
    """Integer products leave the weights about as large as they were."""
    plain = work(config, context)
    return plain.with_int8_cache(plain.weight_bytes)


def write_weights(config: Any, folder: Path) -> None:
    checkpoint = open_checkpoint(str(folder), parse_config, dummy=True)
    tensors = {name: dummy_stored_tensor(checkpoint, name) for name in config.tensors}
    for name, weight_format in checkpoint.formats.items():
        if len(checkpoint.tensor_names(name)) == 1:
            continue
        scales = dummy_stored_tensor(checkpoint, name + SCALE_SUFFIX)
        if weight_format is MXFP4:
            tensors[name], scales = tensors[name].view(torch.int8), scales.view(torch.float8_e8m0fnu)
        tensors[name.removesuffix("weight") + "scale"] = scales.to(torch.float8_e8m0fnu)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
