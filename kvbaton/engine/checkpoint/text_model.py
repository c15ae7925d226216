"""Finds the text model in a multimodal checkpoint, such as Kimi K2.5's. Imports no torch."""

import re
from typing import Any

# The wrapper has these keys if the text model's config does not.
_OUTER_KEYS = ("quantization_config", "dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings")
# transformers 4 wrote its defaults for all these keys into a nested config. None bears on the model's arithmetic.
_BOILERPLATE = """add_cross_attention bad_words_ids begin_suppress_tokens cross_attention_hidden_size
    decoder_start_token_id diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size
    exponential_decay_length_penalty finetuning_task forced_bos_token_id forced_eos_token_id is_decoder length_penalty
    max_length min_length no_repeat_ngram_size num_beam_groups num_beams num_return_sequences output_scores prefix
    pruned_heads remove_invalid_values repetition_penalty return_dict_in_generate sep_token_id suppress_tokens
    task_specific_params temperature tf_legacy_loss tie_encoder_decoder tokenizer_class top_k top_p torchscript
    typical_p use_bfloat16""".split()  # noqa: SIM905
_TEXT_PREFIX = re.compile(r"(model\.)?language_model\.(model\.)?")


def text_config(raw: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of the text model, under the wrapper's `model_type`. Most checkpoints have no wrapper."""
    inner = raw.get("text_config")
    if not isinstance(inner, dict) or "num_hidden_layers" in raw:
        return raw
    config = {key: value for key, value in inner.items() if key not in _BOILERPLATE}
    for key in _OUTER_KEYS:
        if config.get(key) is None and key in raw:
            config[key] = raw[key]
    return config | {"model_type": raw.get("model_type")}


def text_name(name: str) -> str:
    """Returns the name that a tensor or a module would have if the text model were saved alone."""
    prefix = _TEXT_PREFIX.match(name)
    if prefix is None:
        return name
    rest = name[prefix.end() :]
    return rest if rest.startswith("lm_head") else f"model.{rest}"
