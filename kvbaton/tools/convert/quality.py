"""What a conversion costs in perplexity, and what it saves in cache."""

from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from kvbaton.engine.offline import Engine
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.tools.convert.llama import Llama


@torch.no_grad()
def compare(llama: Llama, converted: Path, passages: Tensor) -> str:
    """The source runs in transformers, and the conversion in this engine, with any indexer."""
    source, c = AutoModelForCausalLM.from_pretrained(llama.folder, dtype=torch.float32), llama.config
    before = torch.stack([source(tokens[None], labels=tokens[None]).loss for tokens in passages]).mean().exp().item()
    engine = Engine(EngineOptions(str(converted), speculative_algorithm="none"))
    answers = engine.generate((tokens, SequenceParams(0, prompt_logprobs=0)) for tokens in passages.tolist())
    after = torch.tensor([-logprob.value for answer in answers for logprob in answer.logprobs]).mean().exp().item()
    fields = engine.runner.pool.fields
    cached = {name: field[0, 0].nbytes * c.num_hidden_layers for name, field in fields.items() if ".0." in name}
    dense = 2 * c.num_key_value_heads * c.head_dim * c.num_hidden_layers * fields["target.0.rope"].element_size()
    return (
        f"Perplexity on {passages.numel()} other tokens: {before:.2f} before, "
        f"{after:.2f} after ({after / before - 1:+.1%})\n"
        f"Cache bytes per token, without the MTP layer: {dense:,} before, {sum(cached.values()):,} after, "
        f"of which {cached.get('target.0.index', 0):,} are index keys"
    )
