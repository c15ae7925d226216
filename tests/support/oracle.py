"""The same checkpoint in transformers."""

import torch
from transformers import AutoModelForCausalLM


def oracle(path):
    options = {"dtype": torch.float32, "experts_implementation": "eager"}  # its grouped experts need round widths
    model, info = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True, **options)
    assert not info["missing_keys"]
    return model.requires_grad_(False)
