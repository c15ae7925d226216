"""Tiny GGUF files of each family, written with the `gguf` package as llama.cpp's converter lays them out."""

import itertools
import json
import re
import shutil
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers

from kvbaton.engine.checkpoint.checkpoint import open_container
from kvbaton.engine.checkpoint.gguf.ggml_types import QUANTIZED_TYPES
from kvbaton.engine.checkpoint.gguf.tensor_names import V4_NAMES
from kvbaton.engine.models.registry import parse_config
from tests.support import tiny, tiny_dspark, tiny_v4

QUANTIZED = [Type[each.name] for each in QUANTIZED_TYPES]
# Where a block has its float16 scale, and any second float16 that offsets it.
_SCALE_AT = {Type.Q2_K: 80, Type.Q3_K: 108, Type.Q6_K: 208}
_MEAN_CODES = {Type.Q2_K: 1.5, Type.Q4_K: 7.5, Type.Q5_K: 15.5}
_ONLY_DECODED = (Type.Q2_K, Type.Q3_K, Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.IQ4_NL, Type.IQ4_XS, Type.NVFP4)

# Rows of 256 take the K types, and rows of 32 or 64 the others.
_MLA_SIZES = {
    "hidden_size": 256,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 16,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
}
_V4_SIZES = {"hidden_size": 256, "q_lora_rank": 32, "o_lora_rank": 32, "moe_intermediate_size": 64}
_WITH_QUERY_RANK = _MLA_SIZES | {"q_lora_rank": 32}


class Family(NamedTuple):
    architecture: str
    pre: str
    sizes: dict


FAMILIES = {
    "v2": Family("deepseek2", "deepseek-llm", _WITH_QUERY_RANK),
    "v2 lite": Family("deepseek2", "deepseek-llm", _MLA_SIZES),
    "v3": Family("deepseek2", "deepseek-v3", _WITH_QUERY_RANK),
    "kimi": Family("deepseek2", "kimi-k2", _WITH_QUERY_RANK),
    "glm flash": Family("deepseek2", "glm4", _WITH_QUERY_RANK),
    "deepseek": Family("deepseek32", "deepseek-v3", _WITH_QUERY_RANK),
    "glm": Family("glm-dsa", "glm5", _WITH_QUERY_RANK),
    "v4": Family("deepseek4", "joyai-llm", _V4_SIZES),
}


class Stored(NamedTuple):
    content: np.ndarray  # bytes, if the type is quantized
    type: Type


@dataclass
class Model:
    """A test may change the metadata and the tensors before it writes them."""

    metadata: dict
    tensors: dict
    mtp_tensors: dict = field(default_factory=dict)  # V4 has these in a file of their own
    dequantized: str = ""  # a safetensors checkpoint with the same weights
    dspark_metadata: dict = field(default_factory=dict)  # if there is any, `mtp_tensors` are DSpark's

    @property
    def prefix(self):
        return f"{self.metadata['general.architecture']}."

    def write(self, path, parts=1):
        """Returns the file, or the first of the parts."""
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.dspark_metadata:
            Model(self.dspark_metadata, self.mtp_tensors).write(path.with_name(f"dspark-{path.name}"))
        elif self.mtp_tensors:
            blocks = {f"{self.prefix}block_count": self.metadata[f"{self.prefix}block_count"] + 1}
            metadata = self.metadata | blocks | {f"{self.prefix}nextn_predict_layers": 1}
            Model(metadata, self.mtp_tensors).write(path.with_name(f"mtp-{path.name}"))
        writer = start_writer(path, self.metadata, split_max_tensors=-(-len(self.tensors) // parts) * (parts > 1))
        for name, stored in self.tensors.items():
            writer.add_tensor(name, stored.content, raw_dtype=stored.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return str(writer.format_shard_names(path)[0])


def start_writer(path, metadata, **options):
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if isinstance(value, np.ndarray):  # the package would store a list's numbers in 32 bits
            writer.add_key_value(key, value.tolist(), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        elif key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    return writer


def random_blocks(kind, shape, rng):
    """The package cannot quantize to every type. These blocks' weights have a mean near 0, and a deviation near 1."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(np.prod(shape) // block_size, block_bytes), dtype=np.uint8)
    if kind is Type.NVFP4:
        blocks[:, :4] = rng.integers(0x24, 0x30, size=(len(blocks), 4))
    else:
        _set_scales(blocks, kind, 1)
        _set_scales(blocks, kind, 1 / gguf.dequantize(blocks[:64], kind).std())
    return blocks.reshape(*shape[:-1], -1)


def _set_scales(blocks, kind, scale):
    halves = np.array([scale, scale * _MEAN_CODES[kind]] if kind in _MEAN_CODES else [scale], np.float16)
    start = _SCALE_AT.get(kind, 0)
    blocks[:, start : start + halves.nbytes] = halves.view(np.uint8)


def _quantize(values, kind, rng):
    """Returns the blocks, and for NVFP4 a scale for each matrix."""
    if kind not in _ONLY_DECODED:
        return gguf.quantize(values, kind), None
    blocks = random_blocks(kind, values.shape, rng)
    if kind is Type.NVFP4:
        return blocks, values.std((-2, -1)).reshape(-1)
    as_blocks = blocks.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    _set_scales(as_blocks, kind, values.std() * as_blocks[0, _SCALE_AT.get(kind, 0) :][:2].view(np.float16).item())
    return blocks, None


def vocabulary_metadata(pre):
    """Describes the tokenizer that `tiny.write_tokenizer` saves, but for one merge."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|start|>", "<|end|>", "<think>", "</think>"]
    types = [1] * 256 + [3, 3, 4, 4]
    if pre != "kimi-k2":  # whose added tokens must come after all the others
        tokens, types = [*tokens, "ab"], [*types, 1]
    padding = range(len(tokens), tiny.VOCABULARY)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens + [f"[PAD{id}]" for id in padding],
        "tokenizer.ggml.token_type": types + [5 for _ in padding],
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.eos_token_id": tiny.EOS,
        "tokenizer.chat_template": tiny.TEMPLATE,
    }


def model_metadata(architecture, raw, legacy=False):
    """Returns the keys that the converter writes for a `config.json`. A `legacy` file has `attn_kv_b` in one piece."""
    config = parse_config(raw)
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.q_lora_rank": config.q_lora_rank or None,
        "attention.indexer.head_count": getattr(config, "index_n_heads", None),
        "attention.indexer.key_length": getattr(config, "index_head_dim", None),
        "attention.indexer.top_k": getattr(config, "index_topk", None),
        "rope.dimension_count": config.qk_rope_head_dim,
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_count": getattr(config, "n_shared_experts", 1),
        "expert_weights_scale": float(config.routed_scaling_factor),
        "expert_weights_norm": config.routing.normalize or None,
    }
    keys |= _v4_keys(config, raw) if architecture.startswith("deepseek4") else _mla_keys(config, raw, legacy)
    if yarn := raw.get("rope_scaling"):
        keys |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": float(yarn["factor"]),
            "rope.scaling.original_context_length": yarn["original_max_position_embeddings"],
            "rope.scaling.yarn_beta_fast": yarn.get("beta_fast"),
            "rope.scaling.yarn_beta_slow": yarn.get("beta_slow"),
            "rope.scaling.yarn_log_multiplier": 0.1 * yarn.get("mscale_all_dim", 0) or None,
        }
    given = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    return {"general.architecture": architecture} | given


def _mla_keys(config, raw, legacy):
    suffix = "" if legacy else "_mla"
    return {
        "block_count": config.num_hidden_layers + config.has_mtp,
        "nextn_predict_layers": int(config.has_mtp) or None,
        "feed_forward_length": config.intermediate_size,
        "leading_dense_block_count": config.has_experts.index(True),
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.indexer.types": [kind == "full" for kind in raw.get("indexer_types", ())] or None,
        "rope.freq_base": float(config.rope["rope_theta"]),
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
    } | {
        f"attention.key_length{suffix}": config.qk_nope_head_dim + config.qk_rope_head_dim,
        f"attention.value_length{suffix}": config.v_head_dim,
    }


def _v4_keys(config, raw):
    return {
        "attention.key_length": config.head_dim,
        "attention.sliding_window": config.sliding_window,
        "attention.output_group_count": config.o_groups,
        "attention.output_lora_rank": config.o_lora_rank,
        "attention.compress_ratios": raw["compress_ratios"],
        "attention.compress_rope_freq_base": float(raw["compress_rope_theta"]),
        "rope.freq_base": float(raw["rope_theta"]),
        "hyper_connection.count": config.hc_mult,
        "hyper_connection.sinkhorn_iterations": config.hc_sinkhorn_iters,
        "hyper_connection.epsilon": config.hc_eps,
        "hash_layer_count": raw["num_hash_layers"],
        "swiglu_clamp_exp": [config.swiglu_limit] * config.num_hidden_layers,
        "expert_gating_func": 4,
    }


@cache
def _name_maps():
    return [gguf.get_tensor_name_map(each, 64) for each in (gguf.MODEL_ARCH.GLM_DSA, gguf.MODEL_ARCH.DEEPSEEK2)]


def mla_name(name):
    """Returns llama.cpp's name for a tensor, from the package's tables."""
    spelled = name.replace("e_score_correction_bias", "e_score_correction.bias")
    if "gate_up_proj" in name:  # the package has this name only for other families
        return mla_name(name.replace("gate_up_proj", "up_proj")).replace("ffn_up_exps", "ffn_gate_up_exps")
    return next(filter(None, (table.get_name(spelled, (".weight", ".bias")) for table in _name_maps())))


def v4_name(name, num_layers):
    """The package has no names for V4 yet, so only `tests/llama_cpp` compares these with llama.cpp's."""
    top = {ours: theirs for theirs, ours in V4_NAMES.top.items()}
    in_layer = {ours.replace("{}.", ""): theirs for theirs, ours in (V4_NAMES.layer | V4_NAMES.experts).items()}
    in_layer["eh_proj.weight"] = "nextn.eh_proj.weight"
    kind, number, rest = re.fullmatch(r"(?:(layers|mtp)\.(\d+)\.)?(.*)", name).groups()
    if kind is None or rest.startswith("hc_head"):
        return top[rest]
    return f"blk.{num_layers if kind == 'mtp' else number}.{in_layer[rest]}"


def as_converted(weights, config, legacy=False, fused=False):
    """Joins and cuts the hub's tensors as the converter does. Each result is a view, or has a way back."""
    converted, ways_back = {}, []
    for name, tensor in weights.items():
        if ".experts.0." in name:
            names = [name.replace(".experts.0.", f".experts.{n}.") for n in range(config.n_routed_experts)]
            if fused and "up_proj" in name:
                continue
            if fused and "gate_proj" in name:
                names = [each.replace("gate_proj", half) for each in names for half in ("gate_proj", "up_proj")]
                name = name.replace("gate_proj", "gate_up_proj")
            stack = torch.stack([weights[each] for each in names])
            converted[name.replace(".experts.0.", ".experts.")] = stack.view(
                config.n_routed_experts, -1, stack.shape[2]
            )
            ways_back += zip(names, stack, strict=True)
        elif "kv_b_proj" in name and not legacy:
            by_head = tensor.unflatten(0, (config.num_attention_heads, -1))
            converted[name.replace("kv_b", "k_b")] = by_head[:, : config.qk_nope_head_dim].mT
            converted[name.replace("kv_b", "v_b")] = by_head[:, config.qk_nope_head_dim :]
        elif name == "mtp.0.e_proj.weight":
            names = [name, "mtp.0.h_proj.weight"]
            converted["mtp.0.eh_proj.weight"] = joined = torch.cat([weights[each] for each in names], dim=1)
            ways_back += zip(names, joined.chunk(2, dim=1), strict=True)
        elif ".experts." not in name and name != "mtp.0.h_proj.weight":
            converted[name] = tensor
    return converted, ways_back


def convert(folder, variant, types=QUANTIZED, seed=0, legacy=False, fused=False, **changes):
    """Makes a random model whose matrices take the `types` in turn, and saves its dequantized weights in `folder`."""
    family = FAMILIES[variant]
    if variant == "v4":
        tiny_v4.write_checkpoint(folder, **family.sizes | changes)
    else:
        tiny.write_checkpoint(folder, variant, seed, **family.sizes | changes)
    raw = json.loads((folder / "config.json").read_text())
    config = parse_config(raw)
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    metadata = model_metadata(family.architecture, raw, legacy) | vocabulary_metadata(family.pre)
    model = Model(metadata, {}, dequantized=str(folder))
    if config.drafter == "dspark":
        model.dspark_metadata = tiny_dspark.gguf_metadata(metadata, config)
    rng = np.random.default_rng(seed)
    turns = {size: itertools.cycle(_types_for(size, types)) for size in (1, 32, 64, 256)}

    converted, ways_back = as_converted(weights, config, legacy, fused)
    for name, tensor in converted.items():
        if model.dspark_metadata and name.startswith("mtp."):
            their_name = tiny_dspark.gguf_name(name, lambda plain: v4_name(plain, config.num_hidden_layers))
        else:
            their_name = v4_name(name, config.num_hidden_layers) if variant == "v4" else mla_name(name)
        is_quantized = tensor.ndim > 1 and not re.search("gate_inp|tid2eid|_ape|hc_", their_name)
        kind = next(turns[max(size for size in turns if tensor.shape[-1] % size == 0)]) if is_quantized else Type.F32
        if "eh_proj" in name and kind is not Type.F32:  # it must stay near the identity, for drafts to be accepted
            kind = Type.Q8_0
        stored = _store(their_name, tensor, kind, rng)
        (model.mtp_tensors if name.startswith("mtp.") else model.tensors).update(stored)
    weights |= {name: part.clone() for name, part in ways_back}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return model


def _types_for(row_multiple, types):
    """Rows of 256 are kept for the types that need them, so that a few tensors have every type."""
    sizes = {kind: gguf.GGML_QUANT_SIZES[kind][0] for kind in types}
    fitting = [kind for kind in types if row_multiple % sizes[kind] == 0]
    return sorted(fitting, key=lambda kind: -sizes[kind]) or [Type.F32]


def _store(name, tensor, kind, rng):
    """Returns what the file has for a tensor, and overwrites the tensor with the values that this stands for."""
    if not tensor.is_floating_point():
        return {name: Stored(tensor.int().numpy(), Type.I32)}
    content, scales = _quantize(tensor.contiguous().numpy().copy(), kind, rng)
    stored = {name: Stored(content, kind)}
    values = gguf.dequantize(content, kind).reshape(tensor.shape)
    if scales is not None:
        scales = 2 ** np.round(np.log2(scales))  # a power of two, so that the order of the products changes no bit
        stored[name.replace(".weight", ".scale")] = Stored(scales, Type.F32)
        values = values * scales.reshape(*tensor.shape[:-2], 1, 1)
    tensor.copy_(torch.from_numpy(values))
    return stored


def write(folder, variant, **options):
    """Returns a GGUF file in `folder`, which has nothing else but any MTP file."""
    path = convert(folder / "dequantized", variant, **options).write(folder / "tiny.gguf")
    shutil.rmtree(folder / "dequantized")
    return path


def metadata_of(variant, **changes):
    family = FAMILIES[variant]
    raw = tiny.BASE | tiny.VARIANTS[variant] | family.sizes | changes
    return model_metadata(family.architecture, raw) | vocabulary_metadata(family.pre)


def open_skeleton(path, metadata, has_router_bias=True):
    """Opens a file that has only those tensors from which a family and a vocabulary's size are told."""
    shapes = {
        "token_embd.weight": (len(metadata["tokenizer.ggml.tokens"]), 1),
        "output.weight": (1, 1),
        "blk.1.ffn_gate_inp.weight": (1, 1),
    }
    if has_router_bias:
        shapes["blk.1.exp_probs_b.bias"] = (1,)
    prefix = metadata["general.architecture"]
    if metadata.get(f"{prefix}.nextn_predict_layers"):
        shapes[f"blk.{metadata[f'{prefix}.block_count'] - 1}.nextn.eh_proj.weight"] = (1, 1)
    tensors = {name: Stored(np.zeros(shape, np.float32), Type.F32) for name, shape in shapes.items()}
    return open_container(Model(metadata, tensors).write(path))
