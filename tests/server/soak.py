"""Mixed requests through 2 prefill and 2 decode processes over UCX, with small pools, kills, freezes and disconnects.

Run by `make soak`. SOAK_REQUESTS and SOAK_SEED choose the run.
"""

import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import psutil
import pytest

from tests.support import tiny
from tests.support.deploy import body, join

REQUESTS, SEED = int(os.environ.get("SOAK_REQUESTS", 5000)), int(os.environ.get("SOAK_SEED", 0))
NUMBERS = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": {"type": "integer"}}}}
STYLES = [
    {"temperature": 0},
    {"top_p": 0.8, "top_k": 30},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.4},
    {"stop": ["a", "Z"], "stop_token_ids": [1, 2, 3]},
    {"response_format": NUMBERS},
    {"echo": True},
]


def mixed(rng):
    stem = tiny.prompt(64, rng.randrange(6))[: rng.randrange(64)]
    return body(stem + tiny.prompt(rng.randint(1, 30), rng.random()), rng.choice([1, 5, 12, 50]), **rng.choice(STYLES))


def strike(cluster, rng, stop, seen):
    """The second worker of each role is only ever frozen, so that its memory can be followed."""
    while not stop.wait(rng.uniform(3, 8)):
        victim = rng.choice([cluster.prefill, cluster.decode, cluster.bootstrap, *cluster.prefills, *cluster.decodes])
        if victim in (cluster.prefill, cluster.decode, cluster.bootstrap) and rng.random() < 0.7:
            seen["kills"] += 1
            victim.kill()
            victim.start()
        else:
            seen["freezes"] += 1
            victim.signal(signal.SIGSTOP)
            time.sleep(rng.choice([0.5, 2, 6]))
            victim.signal(signal.SIGCONT)
        cluster.wait_for(*cluster.prefills, *cluster.decodes)


@pytest.mark.timeout(7200)
def test_soak(deploy, reference, tmp_path):
    rng, seen, stop, memory = random.Random(SEED), Counter(), threading.Event(), []
    options = {"max_total_tokens": 200, "chunked_prefill_size": 24, "hicache_size": 0.0003}
    cluster = deploy(prefill=[{}, {}], decode=[{}, {}], hicache_storage=tmp_path, hicache_storage_size=0.003, **options)
    for worker in (reference.decode, *cluster.decodes):
        worker.set(untraced=True)
    requests = [mixed(rng) for _ in range(REQUESTS // 10)]
    expected = [reference.complete(request) for request in requests]
    watched = {"router": cluster.router, "prefill": cluster.prefills[1], "decode": cluster.decodes[1]}

    def send(number):
        mine = random.Random(f"{SEED} {number}")
        index, leaves = mine.randrange(len(requests)), mine.random() < 0.1
        with cluster.stream(requests[index] | {"cache_salt": str(mine.randrange(4))}) as stream:
            events = list(islice(stream, mine.randrange(4) if leaves else None))
        if number in (REQUESTS // 2, REQUESTS - 1):
            memory.append({name: psutil.Process(role.pid).memory_info().rss / 1e6 for name, role in watched.items()})
        if leaves:
            return Counter(disconnects=1)
        if "error" in events[-1]:
            assert "workers keep dying" in events[-1]["error"]["message"]
            return Counter(under_two_kills=1)
        reply, wanted = join(events), expected[index]
        assert reply["choices"] == wanted["choices"], f"request {number}"
        for key in "drafted_tokens", "accepted_tokens":
            assert reply["stats"][key] == wanted["stats"][key], f"{requests[index]} {reply['stats']} {wanted['stats']}"
        return Counter(
            {key: reply["stats"][key] for key in ("retractions", "migrations", "recomputed_tokens")}, exact=1
        )

    with ThreadPoolExecutor(1) as fate, ThreadPoolExecutor(16) as clients:
        striking = fate.submit(strike, cluster, rng, stop, seen)
        try:
            outcomes = sum(clients.map(send, range(REQUESTS)), Counter())
        finally:
            stop.set()
        striking.result()
    cluster.wait_clean()
    print(f"\nSOAK seed {SEED}: {dict(outcomes + seen)}; resident MB at half way and at the end: {memory}")
    assert all(memory[1][name] < memory[0][name] + 8 for name in watched)
    assert min(outcomes["retractions"], outcomes["migrations"], seen["kills"], seen["freezes"]) > 0
