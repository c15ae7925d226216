"""Deployments whose fingerprints, page bytes and logprobs a release pins, and how to read those from outside."""

import hashlib
import json
import zlib

import numpy as np
import torch
from safetensors.torch import save_file

from kvbaton.engine.models.registry import parse_config
from kvbaton.rounding import cdiv
from tests.support import tiny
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
# A variant of `tiny`, changes to its config, and the workers' flags.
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
}


def portable_tensor(name, shape):
    """Made from integers, because torch's normal distribution differs between processors."""
    noise = np.random.RandomState(zlib.crc32(name.encode())).randint(-127, 128, shape) / 128
    if len(shape) == 1:
        noise = noise / 8 + name.endswith("weight")
    elif "eh_proj" in name:  # near the identity, so that some drafts are right
        noise = np.eye(*shape) + noise / 128
    elif "o_proj" in name or "down_proj" in name:
        noise = noise / 128
    elif "embed_tokens" not in name:
        noise = noise / 4
    return torch.from_numpy(noise).float()


def write_checkpoint(folder, variant, changes):
    raw = tiny.BASE | tiny.VARIANTS[variant] | changes
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(raw))
    tiny.write_tokenizer(folder)
    tensors = {}
    for name, shape in parse_config(raw).tensor_shapes.items():
        tensor = portable_tensor(name, shape)
        if "quantization_config" in raw and len(shape) == 2 and ("self_attn" in name or "_proj" in name):
            scales = portable_tensor(f"{name} scales", [cdiv(size, 128) for size in shape])
            tensors[name] = (tensor * 256).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = (1 + scales) / 256
        else:
            tensors[name] = tensor.to(getattr(torch, raw["dtype"]))
    save_file(tensors, folder / "model.safetensors")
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


def request_of(case):
    variant, changes, _ = CASES[case]
    length = (tiny.BASE | tiny.VARIANTS[variant] | changes)["index_topk"] + 53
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

    until(lambda: len(stored()) >= (len(request["prompt"]) + 15) // PAGE_SIZE)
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
