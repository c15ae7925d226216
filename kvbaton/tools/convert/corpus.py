"""Training data for the MTP layer: conversations that the model writes with itself, and its hidden states on them."""

import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm
from transformers import AutoTokenizer

from kvbaton.engine.offline import Engine
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.sequence import SamplingParams

_ROUND = 128  # conversations per file
_QUESTION_TOKENS, _ANSWER_TOKENS = 40, 200
# The model finishes each opening into a question of its own.
_OPENINGS = (
    "What is", "What are", "What would", "What should I", "How do I", "How does", "How can", "How many", "Why do",
    "Why is", "Who was", "When did", "Where can", "Which", "Can you", "Could you suggest", "Is it", "Should I",
    "Explain", "Explain how", "Describe", "Describe the history of", "Tell me about", "Tell me a",
    "Write a short story about", "Write a poem about", "Write an email to", "Write a", "Write a Python function",
    "Write a program", "Give me", "Give three tips for", "List", "Compare", "Summarize", "Suggest", "Create a",
    "Help me", "Plan a", "Solve", "I am", "I need", "I want to", "My", "Please", "Imagine", "In", "If",
    "Rewrite this sentence:", "Hi,",
)  # fmt: skip


class Conversation(NamedTuple):
    tokens: Tensor
    hidden: Tensor  # bfloat16 [tokens - 1, width]
    answer_start: int


def chat_tokens(tokenizer: Any, text: str, open_ended: bool = False) -> list[int]:
    """A user's turn: complete, or left for the model to go on with. A model without a template gets plain text."""
    if not tokenizer.chat_template:
        return list(tokenizer(text).input_ids)
    ending = {"continue_final_message": True} if open_ended else {"add_generation_prompt": True}
    return list(tokenizer.apply_chat_template([{"role": "user", "content": text}], return_dict=False, **ending))


def _round(engine: Engine, tokenizer: Any, eos: tuple[int, ...], seed: str) -> Iterator[Conversation]:
    rng = random.Random(seed)

    def params(tokens: int, temperature: float) -> SamplingParams:
        return SamplingParams(tokens, 2, temperature, min_p=0.02, seed=rng.getrandbits(63), stop_token_ids=eos)

    openings = rng.choices(_OPENINGS, k=_ROUND)
    asked = engine.generate((chat_tokens(tokenizer, text, True), params(_QUESTION_TOKENS, 1.0)) for text in openings)
    prompts = []
    for opening, rest in zip(openings, asked, strict=True):
        question = opening + tokenizer.decode(rest.tokens, skip_special_tokens=True)
        end = max(question.rfind(mark) for mark in ".?!") if rest.finish_reason == "length" else -1
        prompts.append(chat_tokens(tokenizer, question[: end + 1] or question))
    requests = [(prompt, params(_ANSWER_TOKENS, rng.choice([0, 0.5, 0.8]))) for prompt in prompts]
    for answer in engine.stream(requests, hidden=True):
        prompt = prompts[answer.index]
        yield Conversation(torch.tensor(prompt + answer.tokens), torch.cat(answer.hidden).bfloat16(), len(prompt))


def collect(model: Path, tokens: int, threads: int | None, keep: Path | None) -> list[Conversation]:
    """Conversations with at least `tokens` of answers. Rounds already in the folder `keep` are not made again."""
    options = EngineOptions(str(model), threads=threads, page_size=8, speculative_algorithm="none")
    engine, tokenizer = Engine(options), AutoTokenizer.from_pretrained(model)
    conversations: list[Conversation] = []
    with tempfile.TemporaryDirectory() as scratch, tqdm(desc="Generating", total=tokens, unit="token") as progress:
        folder, done = keep or Path(scratch), 0
        folder.mkdir(parents=True, exist_ok=True)
        while done < tokens:
            path = folder / f"round-{len(conversations) // _ROUND}.safetensors"
            if not path.exists():
                made = _round(engine, tokenizer, engine.eos_token_ids, path.name)
                parts = {f"{i}.{k}": torch.as_tensor(v) for i, c in enumerate(made) for k, v in c._asdict().items()}
                save_file(parts, path.with_suffix(".partial"))
                path.with_suffix(".partial").rename(path)
            parts = load_file(path)
            for i in range(_ROUND):
                start = int(parts[f"{i}.answer_start"])
                conversations.append(Conversation(parts[f"{i}.tokens"], parts[f"{i}.hidden"], start))
                done += len(conversations[-1].tokens) - start
            progress.update(min(done, tokens) - progress.n)
    return conversations
