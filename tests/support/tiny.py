"""Tiny random checkpoints whose MTP layer guesses right about half the time."""

import json
import random
import zlib
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.offline import Engine
from kvbaton.engine.options import EngineOptions

VOCABULARY = 263
EOS = 257
BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 52,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 27,
    "kv_lora_rank": 19,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "v_head_dim": 11,
    "index_n_heads": 24,  # with few heads, ReLU ties make transformers disagree with itself
    "index_head_dim": 14,
    "index_topk": 12,
    "first_k_dense_replace": 1,
    "intermediate_size": 70,
    "moe_intermediate_size": 18,
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
    "max_position_embeddings": 2048,
    "eos_token_id": EOS,
    "num_nextn_predict_layers": 1,
    "num_mtp_layers": 1,
    "mtp_layer_types": ["indexed_attention"],
    "mtp_mlp_layer_types": ["sparse"],
    "dtype": "float32",
}
YARN = {"type": "yarn", "factor": 32, "original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "factor": 4.0,
    "short_factor": [1.0, 2.5, 7.0],
    "long_factor": [1.0, 2.5, 7.0],
    "original_max_position_embeddings": 512,
}
VARIANTS = {
    "deepseek": {"model_type": "deepseek_v32", "rope_theta": 10000, "rope_scaling": YARN},
    "glm": {
        "model_type": "glm_moe_dsa",
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "indexer_types": ["full", "shared", "full"],
        "n_group": 1,
        "topk_group": 1,
    },
    "plain": {  # no MTP layer, no no-position part, biases and a tied head
        "model_type": "deepseek_v32",
        "rope_parameters": LONGROPE,
        "num_hidden_layers": 2,
        "num_nextn_predict_layers": 0,
        "num_mtp_layers": None,
        "qk_nope_head_dim": 0,
        "attention_bias": True,
        "tie_word_embeddings": True,
        "norm_topk_prob": False,
    },
}
_NO_INDEXER = dict.fromkeys(("index_n_heads", "index_head_dim", "index_topk")) | {"mtp_layer_types": ["full_attention"]}
NO_MTP = {"num_nextn_predict_layers": 0, "num_mtp_layers": 0}
_ONE_GROUP = {"n_group": 1, "topk_group": 1}
_V2 = {"model_type": "deepseek_v2", "n_shared_experts": 2, "kv_lora_rank": 20}  # transformers fails on an odd latent
PLAIN_MLA = {
    "v2": _NO_INDEXER | NO_MTP | _V2 | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0},
    "v2 lite": _NO_INDEXER
    | NO_MTP
    | _V2
    | {"q_lora_rank": None, "rope_theta": 10000, "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "v3": _NO_INDEXER | {"model_type": "deepseek_v3", "rope_theta": 10000, "rope_scaling": YARN},
    "v3, no query rank": _NO_INDEXER
    | {"model_type": "deepseek_v3", "q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    "kimi": _NO_INDEXER
    | NO_MTP
    | _ONE_GROUP
    | {"model_type": "kimi_k2", "rope_theta": 5e4, "rope_scaling": YARN | {"beta_fast": 1.0, "beta_slow": 1.0}},
    "glm flash": _NO_INDEXER | _ONE_GROUP | {"model_type": "glm4_moe_lite", "rope_theta": 1e6},
}
VARIANTS |= PLAIN_MLA
VARIANTS["small"] = VARIANTS["glm"] | {"num_hidden_layers": 1, "indexer_types": ["full"]}  # drafts for the others
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% if enable_thinking %}<think>{% endif %}{% endif %}"
)


def random_tensor(name, shape, seed):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()) + seed))
    if len(shape) == 1:
        return noise / 10 + name.endswith("weight")
    if "embed_tokens" in name:
        return noise
    noise /= shape[1] ** 0.5
    if "eh_proj" in name:
        return torch.eye(*shape) + noise / 20
    return noise * (0.08 if "o_proj" in name or "down_proj" in name else 3 if "lm_head" in name else 1.5)


def packed_values(matrix):
    """Returns the weights of a packed matrix, which are its first tensor in every backend."""
    return next(part for part in matrix if isinstance(part, torch.Tensor))


def write_tokenizer(folder):
    """One token per byte, so that most random output is broken UTF-8."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_checkpoint(folder, variant, seed=0, shards=1, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    raw = BASE | VARIANTS[variant] | changes
    (folder / "config.json").write_text(json.dumps(raw))
    tensors = {name: random_tensor(name, shape, seed) for name, shape in parse_config(raw).tensor_shapes.items()}
    files = {name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors" for index, name in enumerate(tensors)}
    if shards == 1:
        files = dict.fromkeys(tensors, "model.safetensors")
    else:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file, {"format": "pt"})
    write_tokenizer(folder)
    return str(folder)


def save_as_a_trainer(folder, seed, variant="deepseek"):
    """As transformers saves: the config still promises an MTP layer, and no file has it."""
    write_checkpoint(folder, variant, seed, **NO_MTP)
    return edit_config(folder, num_nextn_predict_layers=1, num_mtp_layers=1)


def edit_config(folder, file="config.json", **changes):
    path = Path(folder, file)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    return str(folder)


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(256), k=length)


def poison(pool):
    for field in pool.fields.values():
        field.fill_(torch.nan if field.is_floating_point() else 99)


def engine(path, **options):
    defaults = {"page_size": 8, "max_total_tokens": 4096, "threads": 1, "speculative_num_steps": "3"}
    made = Engine(EngineOptions(model_path=path, **defaults | options))
    poison(made.runner.pool)
    return made


def deferring_engine(path, rows_multiple=1, **options):
    """Its backend says what a GPU's does, so it has placeholders and overlapping steps. It may pad batches too."""
    from kvbaton.kernels.cpu.backend import CpuOps

    class DeferringOps(CpuOps):
        defers_results = True

        def padded_batch_size(self, rows):
            return rows + -rows % rows_multiple

    with patch("kvbaton.kernels.cpu.backend.CpuOps", DeferringOps):
        return engine(path, **options)
