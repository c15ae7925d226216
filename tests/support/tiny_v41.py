"""Tiny DeepSeek-V4.1 checkpoints with every kind of layer, in which a short sequence meets every edge."""

import json

import torch
from safetensors.torch import save_file

from kvbaton.engine.models.registry import parse_config
from tests.support import tiny, tiny_dspark, tiny_v4

_NOT_V41 = ("num_hash_layers", "compress_ratios")
# Layer 0 has only a window. Layers 1 and 3 make entries, 4 has only an indexer, and 2 and 5 reuse a selection.
HUB = {key: value for key, value in tiny_v4.HUB.items() if key not in _NOT_V41} | {
    "model_type": "deepseek_v41",
    "num_hidden_layers": 6,
    "num_nextn_predict_layers": 0,
    "rms_norm_eps": 1e-20,
    "sliding_window": 11,
    "compress_ratios": [0, 2, 2, 1, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 4],
    "index_topk": 4,
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 5,
    "candidate_block_size": 4,
    "engram_layer_ids": [1, 4],
    "engram_max_ngram_size": 4,
    "engram_n_heads": 2,
    "engram_head_dim": 32,
    "engram_vocab_size": 100,
    "engram_num_embeddings": [660, 864],
    "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": 231,
}
# Its blocks are too few to be sure of holding the best entries of the layer that picks them.
FEW_BLOCKS = {"candidate_topk_blocks": 2}
ONE_SOURCE = {
    "num_hidden_layers": 2,
    "compress_ratios": [2, 2],
    "kv_source_layer_ids": [0],
    "index_source_layer_ids": [0, 1],
    "candidate_source_layer_id": 0,
    "candidate_topk_blocks": 2,
    "candidate_block_size": 1,
    "index_topk": 1,
    "sliding_window": 3,
    "engram_layer_ids": [0],
    "engram_num_embeddings": [660],
}
# A tensor's values follow from its name. So this is the first layers of HUB, and can draft for it.
FIRST_LAYERS = {
    "num_hidden_layers": 3,
    "kv_source_layer_ids": [1],
    "index_source_layer_ids": [1],
    "candidate_source_layer_id": -1,
    "engram_layer_ids": [],
}
VARIANTS = {"v41": {}, "v41 without engram": FIRST_LAYERS, "v41 dspark": tiny_dspark.V41}
# As published: FP8 in blocks of 32 x 32, tables with a scale for each 32 values, and MXFP4 experts.
QUANTIZED = {
    "hidden_size": 96,
    "moe_intermediate_size": 64,
    "q_lora_rank": 40,
    "o_lora_rank": 48,
    "engram_head_dim": 64,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [32, 32],
        "scale_fmt": "ue8m0",
        "expert_dtype": "fp4",
    },
}


def random_tensor(name, spec):
    tensor = tiny_v4.random_tensor(name, spec)
    if name.endswith(("q_weight", "k_weight")):
        return tensor * spec.shape[1] ** 0.5
    return tensor / 3 if name.endswith("engram.wkv.weight") else tensor


def write_checkpoint(folder, edit=dict, seed="", **changes):
    """`edit` may change the tensors."""
    folder.mkdir(parents=True, exist_ok=True)
    raw = HUB | changes
    (folder / "config.json").write_text(json.dumps(raw))
    tensors = {name: random_tensor(seed + name, spec) for name, spec in parse_config(raw).tensors.items()}
    save_file(edit(tiny_dspark.teach(tensors)), folder / "model.safetensors", {"format": "pt"})
    tiny.write_tokenizer(folder)
    return str(folder)


def quantized(tensors, raw=HUB | QUANTIZED):
    """Returns the tensors in the published formats, and the values that those stand for."""
    stored, exact = dict(tensors), dict(tensors)
    for name, spec in parse_config(raw).tensors.items():
        quantize = {"FP8": _fp8, "FP8 1 x 32": lambda weight: _fp8(weight, 1), "MXFP4": _mxfp4}.get(
            spec.quantized_as.name
        )
        if quantize:
            stored[name], exponents, exact[name] = quantize(tensors[name])
            stored[name.removesuffix("weight") + "scale"] = (exponents + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
    return stored, exact


def _exponents(weight, block_rows, least):
    """Returns an exponent for each block, which differs from its neighbours', and a power of two for each weight."""
    outputs, inputs = weight.shape
    shape = (-(-outputs // block_rows), -(-inputs // 32))
    exponents = least + torch.randint(3, shape, generator=torch.Generator().manual_seed(weight.numel()))
    return exponents, 2.0 ** exponents.repeat_interleave(block_rows, 0).repeat_interleave(32, 1)[:outputs, :inputs]


def _fp8(weight, block_rows=32):
    exponents, scales = _exponents(weight, block_rows, int((weight.abs().max() / 448).log2().ceil()))
    values = (weight / scales).to(torch.float8_e4m3fn)
    return values, exponents, values.float() * scales


def _mxfp4(weight):
    exponents, scales = _exponents(weight, 1, int(weight.std().log2().floor()) - 2)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    codes = ((weight / scales)[..., None] - levels).abs().argmin(2)
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).view(torch.int8), exponents, levels[codes] * scales
