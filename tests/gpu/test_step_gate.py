"""The pauses in which an update's graphs are captured fall after the same step on every rank."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from kvbaton.server.worker.ranks.step_gate import StepGate
from tests.engine.test_distributed import threads_as_groups

NUM_RANKS = 3


def test_ranks_that_are_sent_their_steps_at_different_times_pause_after_the_same_one():
    gates = [StepGate(axis) for axis in threads_as_groups(NUM_RANKS)]
    collective = threading.Barrier(NUM_RANKS, timeout=60)  # a step ends only when every rank has begun it
    orders = [[] for _ in gates]

    def repeat(rank, name, count):
        rng = random.Random(f"{rank} {name}")
        for _ in range(count):
            time.sleep(rng.random() / 500)
            with getattr(gates[rank], name)():
                orders[rank].append(name)
                collective.wait()
                orders[rank].append(f"end of {name}")

    with ThreadPoolExecutor(2 * NUM_RANKS) as threads:
        runs = [threads.submit(repeat, rank, name, 50) for rank in range(NUM_RANKS) for name in ("step", "pause")]
        for run in runs:
            run.result()
    assert orders[0] == orders[1] == orders[2]
    assert [f"end of {name}" for name in orders[0][::2]] == orders[0][1::2]
