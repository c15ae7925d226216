"""Measures what a conversion costs in perplexity, and what it saves in cache."""

from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from kvbaton.engine.offline import Engine
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.tools.convert.llama import Llama


def compare(llama: Llama, converted: Path, passages: Tensor) -> str:
    """Returns a report. The source runs in transformers, and the conversion in this engine, with its indexer."""
    before = _source_perplexity(llama, passages)
    engine = Engine(EngineOptions(str(converted), speculative_algorithm="none", weight_cache_size=0))
    after = _converted_perplexity(engine, passages)

    config = llama.config
    fields = engine.runner.pool.fields
    first_layer = {name: field for name, field in fields.items() if ".0." in name}
    bytes_after = {name: field[0, 0].nbytes * config.num_hidden_layers for name, field in first_layer.items()}
    keys_and_values = 2 * config.num_key_value_heads * config.head_dim * config.num_hidden_layers
    bytes_before = keys_and_values * fields["target.0.rope"].element_size()
    return (
        f"Perplexity on {passages.numel()} other tokens: {before:.2f} before, "
        f"{after:.2f} after ({after / before - 1:+.1%})\n"
        f"Cache bytes per token, without the MTP layer: {bytes_before:,} before, {sum(bytes_after.values()):,} after, "
        f"of which {bytes_after.get('target.0.index', 0):,} are index keys"
    )


@torch.no_grad()
def _source_perplexity(llama: Llama, passages: Tensor) -> float:
    model = AutoModelForCausalLM.from_pretrained(llama.folder, dtype=torch.float32)
    losses = [model(tokens[None], labels=tokens[None]).loss for tokens in passages]
    return torch.stack(losses).mean().exp().item()


def _converted_perplexity(engine: Engine, passages: Tensor) -> float:
    scoring = SequenceParams(max_tokens=0, prompt_logprobs=0)
    answers = engine.generate((tokens, scoring) for tokens in passages.tolist())
    losses = [-logprob.value for answer in answers for logprob in answer.logprobs]
    return torch.tensor(losses).mean().exp().item()
