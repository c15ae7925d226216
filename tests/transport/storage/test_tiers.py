"""The tiers' threads, at the size of a real model's pages."""

import queue
import threading

import numpy as np

from kvbaton.transport.storage.stores import FolderStore
from kvbaton.transport.storage.tiers import StoreTier

PAGE_BYTES, PAGES_PER_STEP = 3_155_456, 64


class HeldStore(FolderStore):
    released = None

    def put(self, key, value):
        self.released.wait()
        super().put(key, value)


def test_a_whole_chunk_waits_for_a_busy_store_and_no_byte_moves_on_the_callers_thread(tmp_path):
    pool = np.arange(PAGES_PER_STEP, dtype=np.uint8)[:, None].repeat(PAGE_BYTES, 1)
    store, pages = HeldStore(tmp_path, 10**9), [(page, bytes([page]) * 20) for page in range(PAGES_PER_STEP)]
    store.released = threading.Event()
    tier, reports, threads = StoreTier(pool, store, PAGES_PER_STEP), queue.SimpleQueue(), set()
    tier.save(pages).result(60)
    pool[:] = 255  # the pages may be reused as soon as they are copied
    store.released.set()
    tier.flush(60)
    tier.load(pages, report=lambda found: (threads.add(threading.current_thread()), reports.put(found)))
    assert all(reports.get(timeout=60) for _ in pages)
    assert (pool == np.arange(PAGES_PER_STEP)[:, None]).all()
    assert threads and threading.current_thread() not in threads
    assert tier.counts == {"writes": PAGES_PER_STEP}
