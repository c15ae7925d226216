"""What a token costs the router while requests come and go, and workers report ten million cached tokens."""

import itertools
import json
import random
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

from benchmarks.scale.caching_workers import CachingWorker
from benchmarks.scale.router import Fleet, allow_many_files, http_request, running_fleet
from benchmarks.scale.simulated_workers import PAGE_SIZE
from benchmarks.servers import in_turn, report, show
from kvbaton.rounding import cdiv

_WORKERS, _STREAMS, _CACHED_TOKENS = 64, 1000, 10_000_000
_PROMPT_TOKENS, _ANSWER_TOKENS = 2200, (100, 500)
_WARM_UP_S, _SECONDS, _ROUNDS = 6, 2, 12


def _requests() -> Iterator[bytes]:
    """Each has a salt of its own, so all its pages are new to the workers."""
    rng = random.Random(0)
    prompt = json.dumps(rng.choices(range(256), k=_PROMPT_TOKENS))
    for salt in itertools.count():
        max_tokens = rng.randint(*_ANSWER_TOKENS)
        yield http_request(f'{{"prompt":{prompt},"max_tokens":{max_tokens},"cache_salt":"{salt}","stream":true}}')


def caching_fleet(
    num_workers: int,
    num_streams: int,
    num_cached_tokens: int,
    checkout: Path | None = None,
) -> AbstractContextManager[Fleet]:
    num_pages = cdiv(num_cached_tokens, PAGE_SIZE * num_workers)
    make_worker = partial(CachingWorker, num_pages=num_pages, fleet={})
    return running_fleet(num_workers, num_streams, make_worker, _requests(), checkout)


def num_indexed_tokens(fleet: Fleet) -> int:
    (num_pages,) = re.findall(r"^kvbaton:kv_pages_indexed\S* (\S+)", fleet.metrics(), re.MULTILINE)
    return PAGE_SIZE * round(float(num_pages))


def cost_with_full_caches(baseline: Path | None) -> None:
    """The router of the checkout `baseline` takes turns with ours, under the same requests."""
    allow_many_files()
    checkouts = {"ours": None} | ({"baseline": baseline} if baseline else {})
    with ExitStack() as stack:
        fleets: dict[str, Fleet | None] = {}
        for name, checkout in checkouts.items():
            fleets[name] = stack.enter_context(caching_fleet(_WORKERS, _STREAMS, _CACHED_TOKENS, checkout))
        in_turn(lambda fleet: fleet.carry(None, _WARM_UP_S), fleets, rounds=1)
        before = fleets["ours"].router_mb
        costs = in_turn(lambda fleet: fleet.carry(None, _SECONDS).microseconds, fleets, _ROUNDS)
        title = f"Router, {_STREAMS} streams that end and are replaced"
        report(f"{title}: CPU time a token", "us", costs, ("ours", "baseline"))
        show(f"{title}: tokens in its index", f"{num_indexed_tokens(fleets['ours']):,}")
        show(f"{title}: ours, resident before the rounds", f"{before:.0f} MB")
        for name, fleet in fleets.items():
            show(f"{title}: {name}, resident after them", f"{fleet.router_mb:.0f} MB")
