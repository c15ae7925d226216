"""Conversations that grow to 8,192 tokens on the plain-MLA slice, with answers as long as the questions.

Random weights write tokens that no tokenizer would make of their text, and such an answer would miss every cache. So
all servers get the same `logit_bias` for a few whole words. An answer's text then gives its ids exactly, and the next
prompt is sent as ids, to `/v1/completions`.

`python -m benchmarks.conversations --help` runs either half alone, or at another size.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from benchmarks.limits import PRODUCTS
from benchmarks.servers import Peers, in_turn, report, serve, show, show_machine
from benchmarks.slices import SLICES
from kvbaton.kernels.cpu.words import HAS_BFLOAT16_PAIRS
from kvbaton.tools.clients.bench import Timing, measure
from kvbaton.tools.clients.client import Client

_NUM_WORDS = 256
_AT_ONCE = 4
_IDLE_TOKENS = 48  # that are decoded to find the idle time for a token
# A turn is good within these multiples of the peer's idle times for the same turn.
_FIRST_TOKEN_SLACK = 3
_TOKEN_SLACK = 2

_DEPLOYMENTS = {
    "default": (),
    "no page fetch": ("--disable-page-fetch",),
    "colocated": ("--prefill-workers=0",),
}


class Size(NamedTuple):
    turns: int = 8
    tokens: int = 512  # in each question, and in each answer


class Setup(NamedTuple):
    size: Size
    flags: list[str]  # of every deployment of ours
    words: dict[str, int]  # the id of each word, with a space before it


class Conversation:
    """Has the same questions for the same seed, and keeps each answer as the server generated it.

    It names its slot in a llama.cpp server. ik_llama.cpp frees a slot only after the reply, so a quick next turn would
    otherwise get another slot, and compute its whole history again.
    """

    def __init__(self, client: Client, setup: Setup, seed: int, slot: int = 0) -> None:
        self.client = client
        self.history: list[int] = []
        self.turns: list[Timing] = []
        self._setup = setup
        self._rng = random.Random(seed)
        self._slot = slot

    def random_words(self, count: int) -> list[int]:
        return self._rng.choices(list(self._setup.words.values()), k=count)

    def complete(self, prompt: list[int], new_tokens: int) -> Timing:
        bias = {str(id): 100 for id in self._setup.words.values()}
        return measure(self.client, prompt, new_tokens, {"logit_bias": bias, "id_slot": self._slot})

    def take_turn(self) -> Timing:
        num_tokens = self._setup.size.tokens
        prompt = self.history + self.random_words(num_tokens)
        timing = self.complete(prompt, num_tokens)
        answer = [self._setup.words.get(word, -1) for word in timing.text.split()]
        if -1 in answer or len(answer) != num_tokens or timing.prompt_tokens != len(prompt):
            raise SystemExit(f"{self.client.url} changed the prompt, or wrote other tokens: {timing.text[:200]!r}")
        timing.history_tokens = len(self.history)
        self.history = prompt + answer
        self.turns.append(timing)
        return timing


def _new_seed() -> int:
    return random.getrandbits(64)  # a peer may remember the prompts of an earlier run


def _whole_words(folder: Path) -> dict[str, int]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    words = {}
    for id in range(tokenizer.get_vocab_size()):
        text = tokenizer.decode([id])
        if text.startswith(" ") and text.isascii() and text[1:].isalpha():
            words[text[1:]] = id
        if len(words) == _NUM_WORDS:
            break
    return words


@contextmanager
def _setup(size: Size, more_flags: list[str]) -> Iterator[Setup]:
    with tempfile.TemporaryDirectory() as folder:
        SLICES["mla-slice"].write(Path(folder))
        # Random weights draft nothing useful, and the peer has no drafts.
        flags = [f"--model-path={folder}", "--speculative-algorithm=none", "--max-total-tokens=65536", *more_flags]
        yield Setup(size, flags, _whole_words(Path(folder)))


def _warm_up(client: Client, setup: Setup) -> None:
    """Also empties each of a peer's slots. In ik_llama.cpp, tokens that are left in one slow down the others."""
    conversations = [Conversation(client, setup, _new_seed(), slot) for slot in range(_AT_ONCE)]
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        list(threads.map(lambda conversation: conversation.complete(conversation.random_words(32), 8), conversations))


def _show_cached(title: str, turns: list[Timing]) -> None:
    later = [turn for turn in turns if turn.history_tokens]
    history = sum(turn.history_tokens for turn in later)
    if any(turn.cached_tokens is None for turn in later):
        show(f"{title}: later turns' cached tokens", f"not reported, of {history:,} in their histories")
        return
    cached = sum(turn.cached_tokens or 0 for turn in later)
    most_missed = max(turn.history_tokens - (turn.cached_tokens or 0) for turn in later)
    value = f"{cached:,} of {history:,} in their histories; a turn missed at most {most_missed:,}"
    show(f"{title}: later turns' cached tokens", value)


def later_turns(setup: Setup) -> None:
    """Holds one conversation with each deployment, turn about. Each turn but the first is a round."""
    seed = _new_seed()
    with ExitStack() as stack:
        conversations = {}
        for name, flags in _DEPLOYMENTS.items():
            client = stack.enter_context(serve(*setup.flags, *flags)).client
            _warm_up(client, setup)
            conversations[name] = Conversation(client, setup, seed)
        turns = in_turn(Conversation.take_turn, dict(conversations), setup.size.turns)
    if len({tuple(conversation.history) for conversation in conversations.values()}) > 1:
        raise SystemExit("the deployments gave different answers")
    first_tokens = {name: [1000 * turn.ttft for turn in turns[name][1:]] for name in turns}
    report("A later turn's first token", "ms", first_tokens, ("no page fetch", "default"), ("default", "colocated"))
    for name in turns:
        show(
            f"One conversation, {name}: each later first token, ms", " ".join(f"{ms:.0f}" for ms in first_tokens[name])
        )
        _show_cached(f"One conversation, {name}", turns[name])


def _idle_turns(client: Client, setup: Setup) -> list[Timing]:
    """Times the start of each turn alone, on a cached history. To save time, the answers are given and not decoded."""
    _warm_up(client, setup)
    conversation = Conversation(client, setup, _new_seed())
    num_tokens = setup.size.tokens
    history: list[int] = []
    turns = []
    for _ in range(setup.size.turns):
        if history:
            conversation.complete(history, 1)
        prompt = history + conversation.random_words(num_tokens)
        turns.append(conversation.complete(prompt, min(_IDLE_TOKENS, num_tokens)))
        turns[-1].history_tokens = len(history)
        history = prompt + conversation.random_words(num_tokens)
    return turns


def _run_at_once(client: Client, setup: Setup, seed: int, stagger_s: float) -> list[Conversation]:
    """Each conversation asks again as soon as it has its answer. They start apart, so that they are not in step."""
    _warm_up(client, setup)
    conversations = [Conversation(client, setup, seed + index, index) for index in range(_AT_ONCE)]

    def converse(index: int) -> None:
        time.sleep(index * stagger_s)
        for _ in range(setup.size.turns):
            conversations[index].take_turn()

    with ThreadPoolExecutor(_AT_ONCE) as threads:
        list(threads.map(converse, range(_AT_ONCE)))
    return conversations


def _show_load(title: str, conversations: list[Conversation], idle: list[Timing]) -> float:
    """Shows one server's figures, and returns its good turns a minute."""
    turns = [turn for conversation in conversations for turn in conversation.turns]
    by_turn = (len(conversations), len(idle))
    first_tokens = np.reshape([turn.ttft for turn in turns], by_turn)
    token_times = np.reshape([turn.tpot for turn in turns], by_turn)
    first_token_multiples = first_tokens / [turn.ttft for turn in idle]
    token_multiples = token_times / [turn.tpot for turn in idle]
    in_time = first_token_multiples <= _FIRST_TOKEN_SLACK
    in_pace = token_multiples <= _TOKEN_SLACK
    num_good = int((in_time & in_pace).sum())
    seconds = max(turn.arrivals[-1] for turn in turns) - min(turn.sent for turn in turns)
    goodput = 60 * num_good / seconds
    pauses = [1000 * gap for turn in turns for gap in turn.gaps]
    show(f"{title}: first token, median and longest", f"{np.median(first_tokens):.2f} s, {first_tokens.max():.2f} s")
    show(f"{title}: time for a token, median", f"{1000 * np.median(token_times):.1f} ms")
    show(f"{title}: pauses, p99 and longest", f"{np.percentile(pauses, 99):.0f} ms, {max(pauses):.0f} ms")
    for name, multiples in ("first token", first_token_multiples), ("time for a token", token_multiples):
        medians = " ".join(f"{multiple:.2f}" for multiple in np.median(multiples, axis=0))
        show(f"{title}: {name} / idle, by turn", medians)
    _show_cached(title, turns)
    show(f"{title}: turns within each target", f"{in_time.sum()} for the first token, {in_pace.sum()} for the others")
    show(f"{title}: goodput", f"{goodput:.2f} turns a minute; {num_good} of {len(turns)} in {seconds:.0f} s")
    return goodput


def _alone_s(turns: list[Timing], setup: Setup) -> float:
    """Returns how long these turns would take with their whole answers."""
    return sum(turn.ttft + setup.size.tokens * turn.tpot for turn in turns)


def _standard(clients: dict[str, Client], setup: Setup) -> list[Timing]:
    """Returns the idle turns of the server that is fastest on a conversation alone."""
    runs = {name: _idle_turns(client, setup) for name, client in clients.items()}
    fastest = min(runs, key=lambda name: _alone_s(runs[name], setup))
    idle = runs[fastest]
    show(f"Idle, {fastest}: each turn's first token, s", " ".join(f"{turn.ttft:.2f}" for turn in idle))
    show(f"Idle, {fastest}: its time for a token, ms", " ".join(f"{1000 * turn.tpot:.1f}" for turn in idle))
    _show_cached(f"Idle, {fastest}", idle)
    return idle


def at_once(setup: Setup, peers: list[Client]) -> None:
    """Judges every server by one standard: the idle times of the fastest peer, or our own if there is no peer.

    A peer multiplies in bfloat16 where the processor can, so there we run with those products too.
    """
    with ExitStack() as stack:
        ours = {}
        for products in PRODUCTS if HAS_BFLOAT16_PAIRS else PRODUCTS[:1]:
            server = stack.enter_context(serve(*setup.flags, f"--cpu-products={products}"))
            ours[f"kvbaton, {products}"] = server.client
        theirs = {f"peer {client.url}": client for client in peers}
        idle = _standard(theirs or ours, setup)
        seed = _new_seed()
        stagger_s = _alone_s(idle[:1], setup) / _AT_ONCE
        goodput = {}
        for name, client in (ours | theirs).items():
            goodput[name] = _show_load(f"Four at once, {name}", _run_at_once(client, setup, seed, stagger_s), idle)
    if not theirs:
        return
    best = max(theirs, key=goodput.__getitem__)
    for name in ours:
        ratio = f"{goodput[name] / goodput[best]:.3g}x" if goodput[best] else "none, since no peer had a good turn"
        show(f"Four at once, goodput: {name} / {best}", ratio)


def conversations(peers: Peers) -> None:
    with _setup(Size(), more_flags=[]) as setup:
        later_turns(setup)
        at_once(setup, peers.conversations)


def main() -> None:
    description = "Runs the part `conversations`. Any other flags go to `kvbaton serve`."
    parser = argparse.ArgumentParser("python -m benchmarks.conversations", description=description, allow_abbrev=False)
    parser.add_argument("--only", choices=("later-turns", "at-once"))
    parser.add_argument("--turns", type=int, default=Size().turns)
    parser.add_argument("--tokens", type=int, default=Size().tokens, help="in each question, and in each answer")
    parser.add_argument("--peer-conversations", type=Client, nargs="+", default=[], metavar="URL")
    args, flags = parser.parse_known_args()
    show_machine()
    with _setup(Size(args.turns, args.tokens), flags) as setup:
        if args.only != "at-once":
            later_turns(setup)
        if args.only != "later-turns":
            at_once(setup, args.peer_conversations)


if __name__ == "__main__":
    main()
