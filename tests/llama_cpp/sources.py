"""Small random checkpoints of each family for llama.cpp to convert, with the published models' attention widths."""

import json
import shutil
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, DeepseekV3Config

from kvbaton.engine.checkpoint.gguf.split_rules import SPLIT_RULES
from kvbaton.kernels.quantization import dequantize_fp4
from kvbaton.text.tiktoken_vocabulary import WORD_PATTERN
from kvbaton.tools.sample_text import sample_text
from tests.support import tiny, tiny_v4
from tests.support.chat_models import deepseek
from tests.text.test_tiktoken_vocabulary import mixed


class Family(NamedTuple):
    model_class: str
    pre: str
    template: str  # in llama.cpp's models/templates


FAMILIES = {
    # llama.cpp takes a model without a query rank, such as V2-Lite, only if it has 26 or 27 layers.
    "v2": Family("DeepseekV2ForCausalLM", "deepseek-llm", "deepseek-ai-DeepSeek-V3.1"),
    "v3": Family("DeepseekV3ForCausalLM", "deepseek-v3", "deepseek-ai-DeepSeek-V3.1"),
    "kimi": Family("DeepseekV3ForCausalLM", "kimi-k2", "Kimi-K2-Instruct"),
    "glm flash": Family("Glm4MoeLiteForCausalLM", "glm4", "GLM-4.7-Flash"),
    "deepseek": Family("DeepseekV32ForCausalLM", "deepseek-v3", "deepseek-ai-DeepSeek-V3.2"),
    "glm": Family("GlmMoeDsaForCausalLM", "glm4", "GLM-4.7-Flash"),
    "v4": Family("DeepseekV4ForCausalLM", "joyai-llm", "deepseek-ai-DeepSeek-V4"),
}
_COMMON = {"hidden_size": 256, "moe_intermediate_size": 256, "n_routed_experts": 8, "qk_rope_head_dim": 64}
_MLA = _COMMON | {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128, "intermediate_size": 256}
_INDEXER = {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 64}
_V4 = _COMMON | _INDEXER | {"head_dim": 512, "q_lora_rank": 256, "o_lora_rank": 128, "index_topk": 16}
# Each split rule's BOS, EOS and other control tokens.
_DEEPSEEK_TOKENS = deepseek("<[begin_of_sentence]> <[end_of_sentence]> <[User]> <[Assistant]>").split()
_CONTROL_TOKENS = {
    "glm4": ["[gMASK]", "<|endoftext|>", "<|user|>", "<|assistant|>", "<|observation|>"],
    "kimi-k2": ["[BOS]", "[EOS]", "<|im_end|>", "<|im_user|>", "<|im_middle|>"],
}


class KimiConfig(DeepseekV3Config):
    """The converter reads a config with transformers, and Kimi's own class is remote code."""

    model_type = "kimi_k2"


AutoConfig.register(KimiConfig.model_type, KimiConfig)


def control_tokens(pre):
    return _CONTROL_TOKENS.get(pre, _DEEPSEEK_TOKENS)


def stand_in_tokenizer(pre):
    """Trains a vocabulary on uncut lines, so that many tokens cross the places where words are cut.

    It splits a text by our own rule. So only llama.cpp's ids can show that rule to be wrong.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=4000, initial_alphabet=as_bytes.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([*sample_text()[:40_000].splitlines(), *(mixed(n, 3) for n in range(4000))], trainer)
    tokenizer.add_special_tokens(control_tokens(pre))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    rule = SPLIT_RULES[pre]
    tokenizer.model.ignore_merges = rule.takes_whole_words
    if rule.is_tiktoken:
        words = pre_tokenizers.Split(Regex(WORD_PATTERN), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
        return tokenizer
    splitting = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": rule.pre_tokenizers}}
    return Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | splitting))


def write_source(folder, variant, tokenizer, template, **changes):
    """Saves a checkpoint as its publisher would, and returns its weights in float32."""
    family = FAMILIES[variant]
    bos, eos, *_ = control_tokens(family.pre)
    common = {
        "architectures": [family.model_class],
        "vocab_size": tokenizer.get_vocab_size() + 5,
        "eos_token_id": tokenizer.token_to_id(eos),
        "bos_token_id": tokenizer.token_to_id(bos),
        "rms_norm_eps": 1e-6,  # transformers has this in the latent's norm, whatever the config says
    }
    if variant == "v4":
        others = {"n_shared_experts": 1, "norm_topk_prob": True, "routed_scaling_factor": 1.5, "hc_mult": 4}
        others |= {"hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "scoring_func": "sqrtsoftplus", "num_key_value_heads": 1}
        tiny_v4.write_checkpoint(folder, **_V4, **common, **others, **changes)
    else:
        tiny.write_checkpoint(folder, variant, **_mla_settings(variant), **common, **changes)
    weights = load_file(folder / "model.safetensors")
    stored = {}
    for name, weight in weights.items():
        stored |= _as_published(name, weight, has_fp4_experts=variant == "v4")
    save_file(stored, folder / "model.safetensors", {"format": "pt"})

    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": bos, "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    shutil.copyfile(template, folder / "chat_template.jinja")
    return weights


def _mla_settings(variant):
    settings = _MLA | {"q_lora_rank": 256, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5}
    settings |= {"norm_topk_prob": False} if variant == "v2" else {"norm_topk_prob": True, "scoring_func": "sigmoid"}
    if variant in ("v3", "deepseek"):
        settings |= {"n_group": 2}
    if variant in ("deepseek", "glm"):
        settings |= _INDEXER
    return settings


def _as_published(name, weight, has_fp4_experts):
    """Returns a weight's stored tensors. An FP4 expert is random, and `weight` is overwritten with its values."""
    if not (has_fp4_experts and ".experts." in name):
        return {name: weight.bfloat16() if weight.ndim == 2 and weight.is_floating_point() else weight}
    outputs, inputs = weight.shape
    generator = torch.Generator().manual_seed(int(weight.view(torch.int32)[0, 0]))
    pairs = torch.randint(256, (outputs, inputs // 2), generator=generator, dtype=torch.uint8)
    exponent = 127 + round((weight.std() / 3).log2().item())
    exponents = torch.full((outputs, inputs // 32), exponent, dtype=torch.uint8)
    weight.copy_(dequantize_fp4(pairs, exponents))
    return {name: pairs.view(torch.int8), name.replace(".weight", ".scale"): exponents.view(torch.float8_e8m0fnu)}
