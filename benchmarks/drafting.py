"""Drafts on the default model: for answers that copy or edit their prompt, for chats, and for prose."""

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
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count, cycle, islice, tee
from statistics import median
from typing import NamedTuple

from transformers import AutoTokenizer

from benchmarks.default_model import BFLOAT16, COLOCATED, NEW_TOKENS, PLAIN
from benchmarks.questions import QUESTIONS
from benchmarks.servers import Peers, by_url, in_turn, report, serve, show, side_by_side
from kvbaton.engine.scheduler.context_matcher import ContextMatcher, MatchOdds
from kvbaton.kernels.cpu.words import HAS_BFLOAT16_PAIRS
from kvbaton.tools.clients.bench import measure, passage
from kvbaton.tools.clients.client import Client, Json
from kvbaton.tools.convert import default_model
from kvbaton.tools.sample_text import sample_text

_ROUNDS = 9
_ROUNDS_BY_STREAMS = {1: 9, 2: 7, 3: 7, 8: 5, 24: 3}
_LOAD_TOKENS = 96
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
    text = AutoTokenizer.from_pretrained(default_model.folder())(sample_text() * 2, verbose=False).input_ids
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


def _chat(question: str) -> Json:
    return {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": NEW_TOKENS}


def drafts(peers: Peers) -> None:
    with serve(COLOCATED, "--speculative-num-steps=1") as server, ThreadPoolExecutor(len(QUESTIONS)) as threads:
        stats = list(threads.map(lambda q: server.client.call("/v1/chat/completions", _chat(q))["stats"], QUESTIONS))
    accepted, drafted = (sum(entry[key] for entry in stats) for key in ("accepted_tokens", "drafted_tokens"))
    show("Chat: first draft accepted", f"{accepted} / {drafted} = {accepted / drafted:.1%}")


def _ask(client: Client, question: str) -> object:
    return list(client.events("/v1/chat/completions", _chat(question) | {"max_tokens": _LOAD_TOKENS}))


def _continue(client: Client, prompt: str) -> object:
    return measure(client, prompt, _LOAD_TOKENS)


def _sample(client: Client, prompt: str) -> object:
    """A greedy answer of this small model soon repeats itself. A sampled one does not, so its matches mislead."""
    return measure(client, prompt, _LOAD_TOKENS, {"temperature": 1, "top_p": 1, "seed": 0})


def _at_once(
    send: Callable[[Client, str], object],
    prompts: dict[Client, Iterator[str]],
    streams: int,
    client: Client,
) -> None:
    with ThreadPoolExecutor(streams) as threads:
        list(threads.map(partial(send, client), islice(prompts[client], streams)))


def _prose() -> Iterator[str]:
    return (passage(500, random.Random(seed)) for seed in count())


def loads(peers: Peers) -> None:
    _time_loads(("Greedy prose", _continue, _prose()), ("Chats", _ask, cycle(QUESTIONS)))


def sampled_loads(peers: Peers) -> None:
    _time_loads(("Sampled prose", _sample, _prose()))


def _time_loads(*kinds: tuple[str, Callable[[Client, str], object], Iterator[str]]) -> None:
    """Times traffic that is not asked to copy, from a cold start. All the servers get the same prompts."""
    deployments = {"auto": (), "MTP alone": ("--speculative-algorithm=mtp",), "no drafts": (PLAIN,)}
    with ExitStack() as stack:
        servers = {name: stack.enter_context(serve(COLOCATED, *flags)) for name, flags in deployments.items()}
        clients = [server.client for server in servers.values()]
        for title, send, texts in kinds:
            prompts = dict(zip(clients, tee(texts, len(clients)), strict=True))
            for streams, rounds in _ROUNDS_BY_STREAMS.items():
                seconds = side_by_side(partial(_at_once, send, prompts, streams), servers, rounds)
                report(f"{title}, {streams} at once", "s", seconds, ("no drafts", "auto"), ("MTP alone", "auto"))
