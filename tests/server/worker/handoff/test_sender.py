"""How a sender cuts pages into writes."""

from functools import reduce
from itertools import pairwise
from operator import xor

import pytest

from kvbaton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from kvbaton.server.protocol.messages import Grant, PagesWritten
from kvbaton.server.worker.commands import Send, WritePages
from kvbaton.server.worker.core import WorkerCore
from kvbaton.server.worker.events import MessageReceived, Tick, WriteDone
from kvbaton.server.worker.state import WorkerState

PAGES = 300  # of a mebibyte


@pytest.mark.parametrize(
    ("pages_per_second", "sizes"), [(10, [16] * 18 + [12]), (1010, [16] + [50] * 5 + [34]), (1e5, [16, 128, 128, 28])]
)
def test_writes_grow_with_the_links_speed(pages_per_second, sizes):
    scheduler = Scheduler(SchedulerConfig(PAGES, page_size=1, chunk_size=8, max_running=1))
    state = WorkerState(scheduler, page_bytes=1 << 20, context_length=PAGES, descriptor=b"")
    sender, writes = WorkerCore(state).sender, []
    sender.on_grant("decode", Grant(1, [0] * (PAGES + 1), "", 0, list(range(PAGES)), b""))
    ((seq, _),) = scheduler.admit()
    seq.num_computed = seq.num_cacheable
    while sender.transfers:
        sender.write_ready_pages()
        writes.append(write := state.commands.pop())
        assert isinstance(write, WritePages)
        state.now += len(write.sources) / pages_per_second
        sender.on_write_done(WriteDone(write.peer_id, write.grant_id, [0] * len(write.sources)))
    assert [len(write.sources) for write in writes] == sizes
    assert [page for write in writes for page in write.targets] == list(range(PAGES))


def holder_of(keys, num_pages, page_bytes):
    scheduler = Scheduler(SchedulerConfig(num_pages, page_size=4096, chunk_size=8, max_running=1))
    core = WorkerCore(WorkerState(scheduler, page_bytes, context_length=4096, descriptor=b""))
    for page, key in zip(scheduler.allocator.allocate(len(keys)).pages, keys, strict=True):
        scheduler.allocator.publish(page, key)
        scheduler.allocator.release(page)
    return core


def fetch(grant_id, keys):
    return MessageReceived("peer", Grant(grant_id, [], "", 0, list(range(len(keys))), b"", keys=keys))


def test_a_page_of_735_mb_goes_in_parts_that_a_slow_link_finishes_before_they_count_as_stalled():
    page_bytes, keys, bytes_per_second = 735_000_000, [bytes(20)], 10e6
    core, now, parts = holder_of(keys, 4, page_bytes), 0.0, []
    last = core.handle(fetch(1, keys), now)
    while writes := [command for command in last if isinstance(command, WritePages)]:
        parts.append(part := writes[0].part)
        now += len(part.offsets) / bytes_per_second
        core.sender.transfers["peer", 1].last_polled = now
        core.handle(Tick(), now)
        last = core.handle(WriteDone("peer", 1, [part.stop], (part.start,)), now)
    (written,) = [each.message for each in last if isinstance(each, Send) and isinstance(each.message, PagesWritten)]
    assert parts == list(pairwise([*written.boundaries, page_bytes])) and parts[0].start == 0
    assert written.checksums == [reduce(xor, (part.stop for part in parts))]
    assert core.idle and not core.scheduler.allocator.num_held


def test_a_frozen_fetcher_pins_at_most_a_quarter_of_the_pool_and_so_causes_no_restart():
    keys = [bytes([n]) * 20 for n in range(8)]
    core = holder_of(keys, num_pages=8, page_bytes=1)
    for number in range(4):
        core.handle(fetch(1 + number, keys[2 * number :]), now=0.0)
    core.handle(Tick(), now=5.0)
    core.handle(Tick(), now=100.0)
    assert (core.metrics()["kv_pages_quarantined"], core.needs_restart) == (2, False)
