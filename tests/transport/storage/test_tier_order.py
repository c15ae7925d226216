"""Which load a tier serves next, and which keys a save costs it."""

import queue
import threading

import numpy as np

from kvbaton.transport.storage.tiers import HostTier


class SteppedTier(HostTier):
    """Reads a page only when the test allows one."""

    def __init__(self):
        super().__init__(np.zeros((1, 1), np.uint8), max_bytes=1)
        self.asked, self.allowed = queue.SimpleQueue(), threading.Semaphore(0)

    def _fetch(self, key):
        self.asked.put(key)
        self.allowed.acquire(timeout=60)
        return lambda page: True


def test_with_every_reader_busy_an_urgent_load_waits_for_one_page():
    tier, reports = SteppedTier(), queue.SimpleQueue()
    for index in range(6):
        tier.load([(0, b"%d" % index)] * 3, reports.put)
    assert {tier.asked.get(timeout=60) for _ in range(4)} == {b"0", b"1", b"2", b"3"}
    tier.load([(0, b"urgent")], reports.put, priority=-1)
    tier.allowed.release()
    assert tier.asked.get(timeout=60) == b"urgent"
    tier.allowed.release(100)
    assert all(reports.get(timeout=60) for _ in range(6 * 3 + 1))


def test_a_save_names_the_keys_that_the_host_tier_no_longer_has():
    pool = np.zeros((1, 8), np.uint8)
    tier = HostTier(pool, max_bytes=16)
    assert tier.save([(0, b"a"), (0, b"b")]).result(60) == []
    assert tier.save([(0, b"c"), (0, b"a")]).result(60) == [b"b"]
    assert HostTier(pool, max_bytes=4).save([(0, b"a")]).result(60) == [b"a"]
