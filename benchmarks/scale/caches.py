"""What a token costs the router while requests come and go, and workers report ten million cached tokens."""

import itertools
import json
import random
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from statistics import median

from benchmarks.scale.caching_workers import CachingWorker
from benchmarks.scale.router import Fleet, allow_many_files, http_request, running_fleet
from benchmarks.scale.simulated_workers import PAGE_SIZE
from benchmarks.servers import show
from kvbaton.rounding import cdiv

_WORKERS, _STREAMS, _CACHED_TOKENS = 64, 1000, 10_000_000
_PROMPT_TOKENS, _ANSWER_TOKENS = 2200, (100, 500)
_WARM_UP_S, _SECONDS, _ROUNDS = 6, 2, 5


def _requests() -> Iterator[bytes]:
    """Each has a salt of its own, so all its pages are new to the workers."""
    rng = random.Random(0)
    prompt = json.dumps(rng.choices(range(256), k=_PROMPT_TOKENS))
    for salt in itertools.count():
        max_tokens = rng.randint(*_ANSWER_TOKENS)
        yield http_request(f'{{"prompt":{prompt},"max_tokens":{max_tokens},"cache_salt":"{salt}","stream":true}}')


def caching_fleet(num_workers: int, num_streams: int, num_cached_tokens: int) -> AbstractContextManager[Fleet]:
    num_pages = cdiv(num_cached_tokens, PAGE_SIZE * num_workers)
    make_worker = partial(CachingWorker, num_pages=num_pages, fleet={})
    return running_fleet(num_workers, num_streams, make_worker, _requests())


def num_indexed_tokens(fleet: Fleet) -> int:
    (num_pages,) = re.findall(r"^kvbaton:kv_pages_indexed\S* (\S+)", fleet.metrics(), re.MULTILINE)
    return PAGE_SIZE * round(float(num_pages))


def cost_with_full_caches() -> None:
    allow_many_files()
    title = f"Router, {_STREAMS} streams that end and are replaced"
    with caching_fleet(_WORKERS, _STREAMS, _CACHED_TOKENS) as fleet:
        fleet.carry(None, _WARM_UP_S)
        before = fleet.router_mb
        costs = [fleet.carry(None, _SECONDS).microseconds for _ in range(_ROUNDS)]
        show(f"{title}: CPU time a token", f"{median(costs):.1f} us")
        show(f"{title}: tokens in its index", f"{num_indexed_tokens(fleet):,}")
        show(f"{title}: resident before the rounds, and after", f"{before:.0f} MB, {fleet.router_mb:.0f} MB")
        show(f"Router, {_WORKERS} workers: CPU time a scrape", f"{fleet.milliseconds_for_a_scrape():.1f} ms")
