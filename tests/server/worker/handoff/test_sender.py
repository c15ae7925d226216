"""How the prefill side cuts a long prompt into writes."""

import pytest

from kvbaton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from kvbaton.server.protocol.messages import Grant
from kvbaton.server.worker.commands import WritePages
from kvbaton.server.worker.core import WorkerCore
from kvbaton.server.worker.events import WriteDone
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
