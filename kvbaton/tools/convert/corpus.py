"""Training data for the MTP layer: conversations that the model writes with itself, and its hidden states on them."""

import itertools
import random
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from tqdm import tqdm
from transformers import AutoTokenizer

from kvbaton.engine.offline import Engine
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.rounding import cdiv
from kvbaton.tools.convert.saving import save_tensors

_MAX_ROUND = 128  # a round is the conversations that are generated together, and saved in one file
_MIN_CONVERSATIONS = 8  # a small corpus has shorter answers, so that some of them can be held out
_QUESTION_TOKENS = 40
_ANSWER_TOKENS = 200
_MIN_ANSWER_TOKENS = 2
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


class TrainingConversation(NamedTuple):
    tokens: Tensor
    hidden: Tensor  # bfloat16 [tokens - 1, width]
    answer_start: int


def chat_tokens(tokenizer: Any, text: str, open_ended: bool = False) -> list[int]:
    """Returns the tokens of a user's turn, which is complete or left for the model to go on with.

    A model without a chat template gets plain text.
    """
    if not tokenizer.chat_template:
        return list(tokenizer(text).input_ids)
    ending = {"continue_final_message": True} if open_ended else {"add_generation_prompt": True}
    return list(tokenizer.apply_chat_template([{"role": "user", "content": text}], return_dict=False, **ending))


def _generate_round(
    engine: Engine, tokenizer: Any, seed: str, size: int, answer_tokens: int, on_tokens: Callable[[int], None]
) -> Iterator[TrainingConversation]:
    """Generates `size` conversations, whose answers have at most `answer_tokens` each."""
    rng = random.Random(seed)

    def params(tokens: int, temperature: float) -> SequenceParams:
        return SequenceParams(
            max_tokens=tokens,
            min_tokens=_MIN_ANSWER_TOKENS,
            temperature=temperature,
            min_p=0.02,
            seed=rng.getrandbits(63),
            stop_token_ids=engine.eos_token_ids,
        )

    openings = rng.choices(_OPENINGS, k=size)
    open_turns = [chat_tokens(tokenizer, opening, open_ended=True) for opening in openings]
    asked = engine.generate((turn, params(_QUESTION_TOKENS, temperature=1.0)) for turn in open_turns)
    prompts = []
    for opening, rest in zip(openings, asked, strict=True):
        question = opening + tokenizer.decode(rest.tokens, skip_special_tokens=True)
        if rest.finish_reason == "length":
            question = _whole_sentences(question)
        prompts.append(chat_tokens(tokenizer, question))
    requests = [(prompt, params(answer_tokens, rng.choice([0, 0.5, 0.8]))) for prompt in prompts]
    for answer in engine.stream(requests, hidden=True, on_tokens=on_tokens):
        prompt = prompts[answer.index]
        yield TrainingConversation(
            tokens=torch.tensor(prompt + answer.tokens),
            hidden=torch.cat(answer.hidden).bfloat16(),
            answer_start=len(prompt),
        )


def _whole_sentences(text: str) -> str:
    """Drops an unfinished last sentence, unless it is the only one."""
    end = max(text.rfind(mark) for mark in ".?!")
    return text[: end + 1] or text


def _save_round(conversations: Iterator[TrainingConversation], path: Path) -> None:
    parts = {
        f"{number}.{name}": torch.as_tensor(value)
        for number, conversation in enumerate(conversations)
        for name, value in conversation._asdict().items()
    }
    partial = path.with_suffix(".partial")
    save_tensors(parts, partial)
    partial.rename(path)


def _load_round(path: Path) -> list[TrainingConversation]:
    parts = load_file(path)
    return [
        TrainingConversation(parts[f"{number}.tokens"], parts[f"{number}.hidden"], int(parts[f"{number}.answer_start"]))
        for number in range(len(parts) // len(TrainingConversation._fields))
    ]


def collect(model: Path, tokens: int, threads: int | None, keep: Path | None) -> list[TrainingConversation]:
    """Returns conversations whose answers have `tokens` in all, or up to one answer more.

    Rounds that are already in the folder `keep` are used whole, and are not made again.
    """
    options = EngineOptions(str(model), threads=threads, page_size=8, speculative_algorithm="none", weight_cache_size=0)
    engine = Engine(options)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = max(tokens, _MIN_CONVERSATIONS * _MIN_ANSWER_TOKENS)
    answer_tokens = min(_ANSWER_TOKENS, tokens // _MIN_CONVERSATIONS)
    conversations: list[TrainingConversation] = []
    with tempfile.TemporaryDirectory() as scratch, tqdm(desc="Generating", total=tokens, unit="token") as progress:

        def advance(count: int) -> None:
            progress.update(min(count, tokens - progress.n))

        folder = keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        paths = (folder / f"round-{number}.safetensors" for number in itertools.count())
        done = 0
        while done < tokens:
            path = next(paths)
            if not path.exists():
                size = min(_MAX_ROUND, cdiv(tokens - done, answer_tokens))
                _save_round(_generate_round(engine, tokenizer, path.name, size, answer_tokens, advance), path)
            conversations += _load_round(path)
            done = sum(len(each.tokens) - each.answer_start for each in conversations)
            advance(done - progress.n)
    return conversations
