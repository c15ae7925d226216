"""This tree against an earlier release, side by side, on the default model."""

import random
from collections.abc import Iterator
from functools import partial

from benchmarks.default_model import COLOCATED, NEW_TOKENS
from benchmarks.servers import KVBATON, Peers, in_turn, report, serve, show, side_by_side
from kvbaton.tools.clients.bench import measure, passage
from kvbaton.tools.clients.client import Client

# The characters of a prompt, the tokens to generate, and the rounds.
_JOBS = {"one stream": (50, 2 * NEW_TOKENS, 15), "prefill": (7000, 1, 9)}


def _job(prompts: dict[Client, Iterator[str]], max_tokens: int, client: Client) -> None:
    measure(client, next(prompts[client]), max_tokens)


def _seconds_to_first_token(command: list[str]) -> float:
    with serve(command=command) as server:
        return server.start_seconds + measure(server.client, "Hello", 1).ttft


def start(peers: Peers) -> None:
    commands = {"this tree": KVBATON, "release": [peers.release] if peers.release else None}
    in_turn(_seconds_to_first_token, commands, 1)  # which fills the caches
    report("Warm start to a token", "s", in_turn(_seconds_to_first_token, commands, 7), ("this tree", "release"))


def against_release(peers: Peers) -> None:
    if not peers.release:
        return show("Against a release", "not measured: it needs --release")
    for deployment, flags in ("Disaggregated", ()), ("Colocated", (COLOCATED,)):
        with serve(*flags) as ours, serve(*flags, command=[peers.release]) as theirs:
            for name, (chars, max_tokens, rounds) in _JOBS.items():
                prompts = [passage(chars, random.Random(seed)) for seed in range(rounds)]  # the same for both
                job = partial(_job, {server.client: iter(prompts) for server in (ours, theirs)}, max_tokens)
                seconds = side_by_side(job, {"this tree": ours, "release": theirs}, rounds)
                report(f"{deployment}, {name}", "s", seconds, ("this tree", "release"))
