"""Tiny checkpoints in the block formats of safetensors files. compressed-tensors packs and unpacks their weights."""

import json
import shutil
from functools import partial
from pathlib import Path

import torch
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import load_file, save_file

from tests.support import tiny

SIZES = {
    "vocab_size": 264,  # AWQ's and GPTQ's words hold eight outputs
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "intermediate_size": 192,  # so that two shards meet inside a group of 64
    "moe_intermediate_size": 64,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
NVFP4_WEIGHTS = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}


def _scheme(**weights):
    return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))


def _integer_weights(bits=4, group=32, symmetric=True):
    strategy = "group" if group else "channel"
    return {"type": "int", "num_bits": bits, "strategy": strategy, "group_size": group, "symmetric": symmetric}


def _unpacked(stored, weights):
    """Widens the scales first, since the library would round each weight to their type."""
    in_float32 = stored | {"weight_scale": stored["weight_scale"].float()}
    return PackedQuantizationCompressor.decompress(in_float32, _scheme(**weights))["weight"]


def pack_quantized(weight, scale_dtype=torch.bfloat16, **settings):
    """Like each function below, it returns a module's tensors by their suffixes, and the values that they stand for."""
    weights = _integer_weights(**settings)
    middle = 2 ** (weights["num_bits"] - 1)
    groups = weight.unflatten(1, (-1, weights["group_size"] or weight.shape[1]))
    module = {"weight": weight, "weight_scale": (groups.abs().amax(-1) / middle).to(scale_dtype)}
    if not weights["symmetric"]:
        module["weight_zero_point"] = torch.randint(-middle, middle, groups.shape[:2], dtype=torch.int8)
    stored = PackedQuantizationCompressor.compress(module, _scheme(**weights))
    return stored, _unpacked(stored, weights)


def _random_scales(weight, bits, group):
    outputs, inputs = weight.shape
    return ((0.5 + torch.rand(inputs // group, outputs)) * 2 * weight.std() / 2**bits).half()


def _random_words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def awq(weight, group=64):
    outputs, inputs = weight.shape
    stored = {
        "qweight": _random_words(inputs, outputs // 8),
        "qzeros": _random_words(inputs // group, outputs // 8),
        "scales": _random_scales(weight, 4, group),
    }
    converted = AutoAWQConverter(group_size=group).process({f"m.{key}": value for key, value in stored.items()})
    module = {key.removeprefix("m."): value for key, value in converted.items()}
    return stored, _unpacked(module, _integer_weights(group=group, symmetric=False))


def gptq(weight, bits=4, group=64, bias=1):
    """GPTQ's words are compressed-tensors' own, transposed. Its first version stores each zero point less 1."""
    outputs, inputs = weight.shape
    middle = 2 ** (bits - 1)
    levels = torch.randint(-middle, middle, (inputs, outputs), dtype=torch.int8)
    stored_zeros = torch.randint(-middle, middle, (inputs // group, outputs), dtype=torch.int8)
    stored = {
        "qweight": pack_to_int32(levels, bits, packed_dim=0),
        "qzeros": pack_to_int32(stored_zeros, bits),
        "scales": _random_scales(weight, bits, group),
        "g_idx": torch.arange(inputs, dtype=torch.int32) // group,
    }
    args = QuantizationArgs(**_integer_weights(bits, group, symmetric=False))
    return stored, dequantize(levels.T, stored["scales"].T.float(), stored_zeros.T.float() + bias, args=args)


def _fp4_values(pairs, scales, global_scale=None):
    """Does what the library's `decompress` does, but in float32."""
    levels = unpack_fp4_from_uint8(pairs, len(pairs), 2 * pairs.shape[1], dtype=torch.float32)
    return dequantize(levels, scales, args=QuantizationArgs(**NVFP4_WEIGHTS), global_scale=global_scale)


def nvfp4(weight):
    global_scale = (448 * 6 / weight.abs().max()).view(1)
    scales = weight.unflatten(1, (-1, 16)).abs().amax(-1) / 6 * global_scale
    module = {"weight": weight, "weight_scale": scales.to(torch.float8_e4m3fn).float()}
    stored = NVFP4PackedCompressor.compress(module | {"weight_global_scale": global_scale}, _scheme(**NVFP4_WEIGHTS))
    return stored, _fp4_values(stored["weight_packed"], stored["weight_scale"].float(), global_scale)


def modelopt_nvfp4(weight):
    theirs, _ = nvfp4(weight)
    scale_2 = 1 / theirs["weight_global_scale"][0]
    stored = {"weight": theirs["weight_packed"], "weight_scale": theirs["weight_scale"], "weight_scale_2": scale_2}
    values = _fp4_values(stored["weight"], stored["weight_scale"].float() * scale_2)
    return stored | {"input_scale": torch.tensor(0.5)}, values


def compressed_config(stored_as="pack-quantized", weights=None, **settings):
    group = {"targets": ["Linear"], "weights": weights or _integer_weights(**settings)}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": {"group_0": group}}


GPTQ_CONFIG = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": False}
AWQ_CONFIG = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
# By name: the function that stores a module, and the `quantization_config`.
FORMATS = {
    "int4": (pack_quantized, compressed_config()),
    "asymmetric int4": (
        partial(pack_quantized, scale_dtype=torch.float16, group=64, symmetric=False),
        compressed_config(group=64, symmetric=False),
    ),
    "int8 by rows": (
        partial(pack_quantized, scale_dtype=torch.float32, bits=8, group=None),
        compressed_config(bits=8, group=None),
    ),
    "awq": (awq, AWQ_CONFIG),
    "gptq": (gptq, GPTQ_CONFIG),
    "gptq v2": (partial(gptq, bias=0), GPTQ_CONFIG | {"checkpoint_format": "gptq_v2"}),
    "gptq int8": (partial(gptq, bits=8), GPTQ_CONFIG | {"bits": 8}),
    "nvfp4": (nvfp4, compressed_config("nvfp4-pack-quantized", NVFP4_WEIGHTS)),
    "modelopt nvfp4": (modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}


def quantize(tensors, store, is_quantized, seed=0):
    """Returns the tensors as they are stored, and in float32 with the same values."""
    torch.manual_seed(seed)
    narrow, wide = {}, {}
    for name, weight in tensors.items():
        narrow[name] = wide[name] = weight.clone()
        if weight.ndim == 2 and is_quantized(name):
            del narrow[name]
            stored, exact = store(weight.clone())
            wide[name] = exact.contiguous()
            narrow |= {name.removesuffix("weight") + suffix: value.contiguous() for suffix, value in stored.items()}
    return narrow, wide


def is_projection(name):
    """It leaves out `q_a_proj`, which is then joined with a quantized module."""
    return ("_proj" in name and "eh_proj" not in name and "q_a_proj" not in name) or "lm_head" in name


def write_twins(root, name, variant="v3", is_quantized=is_projection, seed=0, **changes):
    """Writes a checkpoint in one of FORMATS, and a float32 one with the same values."""
    store, settings = FORMATS[name]
    narrow, wide = root / "narrow", root / "wide"
    tiny.write_checkpoint(wide, variant, seed, **SIZES | changes)
    shutil.copytree(wide, narrow, dirs_exist_ok=True)
    twins = quantize(load_file(wide / "model.safetensors"), store, is_quantized, seed)
    for folder, tensors in zip((narrow, wide), twins, strict=True):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tiny.edit_config(narrow, quantization_config=settings), str(wide)


def edit_tensors(folder, edit):
    file = f"{folder}/model.safetensors"
    save_file(edit({name: tensor.clone() for name, tensor in load_file(file).items()}), file)


def wrap_as_kimi_k25(folder, prefix="language_model.model."):
    """Makes a checkpoint the text model of a multimodal one. NVIDIA's copies may have a shorter prefix."""

    def rename(name):
        return prefix + name.removeprefix("model.") if name.startswith("model.") else f"language_model.{name}"

    vision = {"vision_tower.patch_embed.proj.weight": torch.ones(3, 3), "mm_projector.proj.0.bias": torch.ones(3)}
    edit_tensors(folder, lambda tensors: {rename(name): tensor for name, tensor in tensors.items()} | vision)
    config = Path(folder, "config.json")
    text_config = json.loads(config.read_text()) | {"num_beams": 1, "top_k": 50}
    config.write_text(json.dumps({"model_type": "kimi_k25", "text_config": text_config, "vision_config": {}}))
