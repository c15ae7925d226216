"""Tiny DeepSeek-V4 checkpoints in the hub's spelling. Every tensor is random: transformers' zeros would hide bugs."""

import json
import zlib

import torch
from safetensors.torch import save_file

from kvbaton.engine.models.registry import parse_config
from tests.support import tiny, tiny_dspark

# With the real window and ratios.
HUB = {
    "model_type": "deepseek_v4",
    "vocab_size": tiny.VOCABULARY,
    "eos_token_id": tiny.EOS,
    "hidden_size": 52,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "head_dim": 32,
    "qk_rope_head_dim": 6,
    "q_lora_rank": 27,
    "o_groups": 2,
    "o_lora_rank": 11,
    "index_n_heads": 24,  # with few heads, ReLU ties make transformers disagree with itself
    "index_head_dim": 14,
    "index_topk": 8,
    "sliding_window": 128,
    "compress_ratios": [0, 4, 128, 4, 0],
    "num_hash_layers": 2,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 18,
    "swiglu_limit": 1.0,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 8192,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 512},
    "torch_dtype": "float32",
}
# A window of 11 and groups of 4 and 16 tokens, so that a short sequence meets every edge.
SHORT = {
    "sliding_window": 11,
    "index_topk": 3,
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
}
ONE_LAYER = {"num_hidden_layers": 1, "compress_ratios": [4, 0], "sliding_window": 3, "index_topk": 1}
VARIANTS = {"v4": {}, "v4 short": SHORT, "v4 small": ONE_LAYER, "v4 dspark": SHORT | tiny_dspark.V4}


def random_tensor(name, spec):
    """The blocks add little to the streams, so that the MTP layer often guesses right."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    if spec.ids_below:
        return torch.rand(spec.shape[0], spec.ids_below, generator=generator).argsort()[:, : spec.shape[1]].clone()
    noise = torch.randn(spec.shape, generator=generator)
    if name.endswith(("norm.weight", "_scale", ".bias")):
        return noise / 10 + (not name.endswith("bias"))
    if name.endswith(("embed.weight", "ape", "sink", "_base")):
        return noise
    noise /= spec.shape[1] ** 0.5
    if "e_proj" in name:
        return torch.eye(*spec.shape) + noise / 20
    return noise * (
        0.12 if name.split(".")[-2:][0] in ("wo_b", "w2", "h_proj") else 3 if name == "head.weight" else 1.5
    )


def write_checkpoint(folder, edit=dict, **changes):
    """`edit` may change the tensors."""
    folder.mkdir(parents=True, exist_ok=True)
    raw = HUB | changes
    (folder / "config.json").write_text(json.dumps(raw))
    tensors = {name: random_tensor(name, spec) for name, spec in parse_config(raw).tensors.items()}
    save_file(edit(tiny_dspark.teach(tensors)), folder / "model.safetensors", {"format": "pt"})
    tiny.write_tokenizer(folder)
    return str(folder)
