"""Deployments whose fingerprints, page bytes and logprobs a release pins, and how to read those from outside."""

import hashlib
import json
import re
import zlib

import numpy as np
import torch
from llvmlite import binding
from safetensors.torch import save_file

from kvbaton.engine.models.registry import parse_config
from kvbaton.rounding import cdiv
from tests.support import tiny, tiny_dspark, tiny_v4
from tests.support.deploy import until

PAGE_SIZE = 8
BFLOAT16 = {"dtype": "bfloat16"}
FOUR_WAYS = {"intermediate_size": 72, "moe_intermediate_size": 20}
# Several FP8 blocks in every matrix, with a partial one at each edge.
FP8 = {"hidden_size": 150, "q_lora_rank": 140, "kv_lora_rank": 135, "v_head_dim": 40, "moe_intermediate_size": 130}
FP8 |= {"quantization_config": {"quant_method": "fp8"}}
REAL_ATTENTION = BFLOAT16 | {
    "num_hidden_layers": 1,
    "num_attention_heads": 16,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "max_position_embeddings": 163840,
    "rope_scaling": tiny.YARN | {"factor": 40, "original_max_position_embeddings": 4096},
}
V4_NARROW = tiny_v4.SHORT | {"hidden_size": 160, "moe_intermediate_size": 64, "q_lora_rank": 140, "o_lora_rank": 70}
V4_NARROW |= {
    "torch_dtype": "bfloat16",
    "expert_dtype": "fp4",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
CONFIGS = {name: tiny.BASE | changes for name, changes in tiny.VARIANTS.items()} | {"v4": tiny_v4.HUB}
# Each case has one of those configs, changes to it, and the workers' flags.
CASES = {
    "deepseek": ("deepseek", {}, {}),
    "glm": ("glm", BFLOAT16, {}),
    "biases, tied head, longrope": ("plain", {}, {}),
    "deepseek, fp8 weights": ("deepseek", FP8, {}),
    "glm, fp8 weights and cache": ("glm", FP8 | BFLOAT16, {"kv_cache_dtype": "fp8_e4m3"}),
    "deepseek, int8": ("deepseek", {"draft_vocab_size": 200}, {"quantization": "int8"}),
    "deepseek, standalone drafter": ("deepseek", {}, {"speculative_algorithm": "standalone"}),
    "deepseek, 4 slices": ("deepseek", FOUR_WAYS, {"tp_slices": 4}),
    "glm, 4 slices": ("glm", FOUR_WAYS, {"tp_slices": 4}),
    "real attention, dummy weights": ("deepseek", REAL_ATTENTION, {"load_format": "dummy"}),
    "v2 lite": ("v2 lite", {}, {}),
    "v3": ("v3", BFLOAT16, {}),
    "v4": ("v4", {}, {"page_size": 256}),
    "v4, fp8 and mxfp4 weights, fp8 cache": ("v4", V4_NARROW, {"page_size": 16, "kv_cache_dtype": "fp8_e4m3"}),
    "v4 with dspark": ("v4", V4_NARROW | tiny_dspark.V4, {"page_size": 16}),
    "deepseek, emulated bfloat16 products": ("deepseek", BFLOAT16, {"cpu_products": "bfloat16"}),
}


def environment(case):
    """Hides the processor's bfloat16 products, so that `--cpu-products` has one fingerprint on every machine."""
    if "cpu_products" not in CASES[case][2]:
        return {}
    features = binding.get_host_cpu_features().flatten()
    return {"NUMBA_CPU_FEATURES": features.replace("+avx512bf16", "-avx512bf16")}


def portable_tensor(name, shape):
    """Made from integers, because torch's normal distribution differs between processors."""
    noise = np.random.RandomState(zlib.crc32(name.encode())).randint(-127, 128, shape) / 128
    if len(shape) == 1:
        noise = noise / 8 + name.endswith("weight")
    elif "eh_proj" in name or ".e_proj" in name:  # near the identity, so that some drafts are right
        noise = np.eye(*shape) + noise / 128
    elif re.search(r"o_proj|down_proj|\.(wo_b|w2|h_proj)\.", name):
        noise = noise / 128
    elif "embed" not in name:
        noise = noise / 4
    return torch.from_numpy(noise).float()


def mla_tensors(raw):
    tensors = {}
    for name, shape in parse_config(raw).tensor_shapes.items():
        tensor = portable_tensor(name, shape)
        if "quantization_config" in raw and len(shape) == 2 and ("self_attn" in name or "_proj" in name):
            scales = portable_tensor(f"{name} scales", [cdiv(size, 128) for size in shape])
            tensors[name] = (tensor * 256).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = (1 + scales) / 256
        else:
            tensors[name] = tensor.to(getattr(torch, raw["dtype"]))
    return tensors


def v4_tensors(raw):
    """A quantized checkpoint has its experts in MXFP4 and most other matrices in FP8, with powers of two as scales."""

    def random_bytes(low, high, shape):
        return torch.from_numpy(random.randint(low, high, shape).astype(np.uint8))

    tensors, is_quantized = {}, "quantization_config" in raw
    for name, spec in parse_config(raw).tensors.items():
        random = np.random.RandomState(zlib.crc32(name.encode()))
        scale_name = name.replace(".weight", ".scale")
        if spec.ids_below:
            rows = [random.permutation(spec.ids_below)[: spec.shape[1]] for _ in range(spec.shape[0])]
            tensors[name] = torch.from_numpy(np.stack(rows))
        elif is_quantized and ".experts." in name:
            outputs, inputs = spec.shape
            tensors[name] = random_bytes(0, 256, (outputs, inputs // 2)).view(torch.int8)
            tensors[scale_name] = random_bytes(119, 123, (outputs, inputs // 32)).view(torch.float8_e8m0fnu)
        elif is_quantized and re.search(r"(attn\.w[a-z_]+|indexer\.wq_b|shared_experts\.w\d)\.weight", name):
            blocks = [cdiv(size, 128) for size in spec.shape]
            tensors[name] = (portable_tensor(name, spec.shape) * 256).to(torch.float8_e4m3fn)
            tensors[scale_name] = random_bytes(118, 120, blocks).view(torch.float8_e8m0fnu)
        else:
            tensors[name] = portable_tensor(name, spec.shape).to(getattr(torch, raw["torch_dtype"]))
    return tensors


def write_checkpoint(folder, variant, changes):
    raw = CONFIGS[variant] | changes
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(raw))
    tiny.write_tokenizer(folder)
    save_file(v4_tensors(raw) if variant == "v4" else mla_tensors(raw), folder / "model.safetensors")
    return folder


def worker_options(case, folder):
    """Writes the case's checkpoints into `folder`, where its store will be too."""
    variant, changes, flags = CASES[case]
    options = {"model_path": write_checkpoint(folder / "model", variant, changes), "hicache_storage": folder / "store"}
    if flags.get("speculative_algorithm") == "standalone":
        options["speculative_draft_model_path"] = write_checkpoint(folder / "draft", "small", {})
    return options | {"page_size": PAGE_SIZE, "max_total_tokens": 4096, "speculative_num_steps": 2} | flags


def sha256(pieces):
    return hashlib.sha256(b"".join(pieces)).hexdigest()


def page_size_of(case):
    return CASES[case][2].get("page_size", PAGE_SIZE)


def request_of(case):
    """Its prompt is well past the indexer's top-k, and past its first page."""
    variant, changes, _ = CASES[case]
    length = max((CONFIGS[variant] | changes)["index_topk"] or 0, page_size_of(case) * 3 // 2) + 53
    request = {"prompt": [n * n % 251 for n in range(length)], "max_tokens": 16, "ignore_eos": True}
    return request | {"temperature": 1, "seed": 7, "logprobs": 3, "cache_salt": "salt", "return_token_ids": True}


def observe(server, case, folder):
    """Through HTTP and the page store alone, so that this reads any release."""
    request = request_of(case)
    reply = server.complete(request)
    scored = server.complete(request | {"echo": True, "max_tokens": 0})
    (choice,) = reply["choices"]

    def stored():
        return sorted(path for path in folder.glob("store/v1/*/*") if not path.suffix)

    until(lambda: len(stored()) >= (len(request["prompt"]) + 15) // page_size_of(case))
    fingerprint = server.http.get("/workers").json()["fingerprint"]
    del fingerprint["protocol"]  # of the messages between processes, which are internal; no page's name has it
    return {
        "fingerprint": fingerprint,
        "page names": sha256(path.name.encode() for path in stored()),
        "page bytes": sha256(path.read_bytes() for path in stored()),
        "tokens": choice["token_ids"],
        "logprobs": choice["logprobs"]["token_logprobs"],
        "top logprobs": sha256([json.dumps(choice["logprobs"]["top_logprobs"]).encode()]),
        "prompt logprobs": sha256([json.dumps(scored["choices"][0]["logprobs"]["token_logprobs"]).encode()]),
        "drafted and accepted": [reply["stats"]["drafted_tokens"], reply["stats"]["accepted_tokens"]],
    }
