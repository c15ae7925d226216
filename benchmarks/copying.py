"""Drafts from the context: answers that copy their prompt or edit it, and the cost of finding a match."""

import argparse
import calendar
import difflib
import heapq
import inspect
import random
import re
import shutil
import statistics
import tarfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from statistics import median
from typing import NamedTuple

from transformers import AutoTokenizer

from benchmarks.default_model import BFLOAT16, PLAIN
from benchmarks.servers import Peers, by_url, in_turn, report, serve, show
from kvbaton.engine.scheduler.context_matcher import ContextMatcher, MatchOdds
from kvbaton.kernels.cpu.words import HAS_BFLOAT16_PAIRS
from kvbaton.tools.clients.bench import measure
from kvbaton.tools.clients.client import Client
from kvbaton.tools.convert import default_model
from kvbaton.tools.sample_text import sample_text

_ROUNDS = 9
_SOURCE_CHARS = range(700, 1100)
_EDITED_LINES = range(4, 9)
_MODULES = argparse, calendar, difflib, heapq, shutil, statistics, tarfile


class Task(NamedTuple):
    question: str
    opening: str  # of the answer, which the prompt ends with. A model this small needs it to stay on the task
    rest: str  # of the answer that was asked for


def copy_tasks() -> Iterator[Task]:
    """Yields paragraphs of Python's language reference, to be repeated."""
    for text in sample_text().split("\n\n"):
        if len(text) in _SOURCE_CHARS and "|" not in text:  # tables would match themselves
            opening = " ".join(text.split()[:4])
            yield Task(f"Repeat the following text exactly, word for word.\n\n{text}", opening, text[len(opening) :])


def edit_tasks() -> Iterator[Task]:
    """Yields functions of the standard library, without their docstrings, in which to rename a variable."""
    for module in _MODULES:
        for _, function in inspect.getmembers(module, inspect.isfunction):
            code = re.sub(r' *""".*?"""\n', "", inspect.getsource(function), flags=re.DOTALL)
            for name in function.__code__.co_varnames:
                lines = re.sub(rf"\b{name}\b", "thing", code).splitlines(keepends=True)
                edited = [index for index, line in enumerate(lines) if "thing" in line]
                split = edited[1] + 1 if len(edited) in _EDITED_LINES else len(lines)
                if len(code) in _SOURCE_CHARS and split < len(lines) / 2:
                    question = f"```python\n{code}```\n\nRename `{name}` to `thing` in this code."
                    opening = "".join(["```python\n", *lines[:split]]).rstrip()
                    yield Task(question, opening, "\n" + "".join(lines[split:]))
                    break


class _Answer(NamedTuple):
    rate: float  # tokens a second, after the first
    likeness: float  # to the answer that was asked for


def _answer_next(tasks: dict[Client, Iterator[tuple[str, int, str]]], client: Client) -> _Answer:
    prompt, num_tokens, rest = next(tasks[client])
    timing = measure(client, prompt, num_tokens)
    return _Answer(1 / timing.tpot, difflib.SequenceMatcher(None, rest, timing.text, autojunk=False).ratio())


def copying(peers: Peers) -> None:
    tokenizer = AutoTokenizer.from_pretrained(default_model.folder())

    def request(task: Task) -> tuple[str, int, str]:
        messages = [{"role": "user", "content": task.question}]
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return f"{prompt}{task.opening}", len(tokenizer(task.rest).input_ids), task.rest

    deployments = {"default": (), "no drafts": (PLAIN,)} | ({"bfloat16": (BFLOAT16,)} if HAS_BFLOAT16_PAIRS else {})
    with ExitStack() as stack:
        ours = {name: stack.enter_context(serve(*flags)).client for name, flags in deployments.items()}
        clients = ours | by_url(peers.ngram)
        for title, make_tasks in ("Copying", copy_tasks), ("Editing", edit_tasks):
            requests = [request(task) for task in islice(make_tasks(), _ROUNDS)]
            tasks = {client: iter(requests) for client in clients.values() if client}
            answers = in_turn(partial(_answer_next, tasks), clients, len(requests))
            rates = {name: [answer.rate for answer in own] for name, own in answers.items()}
            pairs = [(name, peer) for name in ours if name != "no drafts" for peer in by_url(peers.ngram)]
            report(title, "tokens/s", rates, ("default", "no drafts"), *pairs)
            for name, own in answers.items():
                show(f"{title}: {name}, likeness to what was asked", f"{median(each.likeness for each in own):.0%}")


def matching(peers: Peers) -> None:
    """Times the matcher over an answer that takes 20 tokens at a time from anywhere in the sample text."""
    text = AutoTokenizer.from_pretrained(default_model.folder())(sample_text() * 2).input_ids
    starts = random.Random(0).sample(range(len(text) - 20), 25)
    answer = [token for start in starts for token in text[start : start + 20]]

    def microseconds(length: int) -> tuple[float, float]:
        tokens = text[:length]
        matcher = ContextMatcher()
        odds = MatchOdds()
        began = time.thread_time()
        matcher.catch_up(tokens, odds)
        indexed = time.thread_time()
        for token in answer:
            tokens.append(token)
            matcher.catch_up(tokens, odds)
        return 1e6 * (time.thread_time() - indexed) / len(answer), 1e6 * (indexed - began)

    lengths: dict[str, int | None] = {"100,000": 100_000, "1,000": 1000}
    figures = in_turn(microseconds, lengths, 15)
    for column, title in enumerate(("Finding a match, after tokens", "Indexing a prompt, of tokens")):
        report(
            title, "us", {name: [row[column] for row in rows] for name, rows in figures.items()}, ("100,000", "1,000")
        )
