"""The same checkpoint in transformers."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, DeepseekV3Config


def oracle(path):
    options = {"dtype": torch.float32, "experts_implementation": "eager"}  # its grouped experts need round widths
    raw = json.loads(Path(path, "config.json").read_text())
    if raw["model_type"] == "kimi_k2":  # which has no class there
        options["config"] = DeepseekV3Config.from_dict(raw | {"model_type": "deepseek_v3"})
    model, info = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True, **options)
    assert not info["missing_keys"]
    return model.requires_grad_(False)


def token_logprobs(model, tokens):
    """Of each token but the first."""
    tokens = torch.tensor(tokens)
    return model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])[:, 0].tolist()
