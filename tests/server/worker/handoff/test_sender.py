"""How the prefill side cuts a long prompt into writes."""

import pytest

from kvbaton.engine.scheduler import Scheduler
from kvbaton.server.protocol.messages import Grant
from kvbaton.server.worker.events import Write, Wrote
from kvbaton.server.worker.handoff.sender import Sender
from kvbaton.server.worker.state import Site

PAGES = 300  # of a mebibyte


@pytest.mark.parametrize(
    ("pages_per_second", "sizes"), [(10, [16] * 18 + [12]), (1010, [16] + [50] * 5 + [34]), (1e5, [16, 128, 128, 28])]
)
def test_writes_grow_with_the_links_speed(pages_per_second, sizes):
    site = Site(Scheduler(PAGES, 8, 1), 1, 1 << 20, PAGES, b"", b"", checksums=None)
    sender, writes = Sender(site, site.remove), []
    sender.granted("decode", Grant(1, [0] * (PAGES + 1), "", 0, list(range(PAGES)), b""))
    (seq,) = site.scheduler.admit()
    seq.computed = seq.known
    while sender.deliveries:
        sender.pump()
        writes.append(site.commands.pop())
        assert isinstance(writes[-1], Write)
        site.now += len(writes[-1].sources) / pages_per_second
        sender.wrote(Wrote(writes[-1].grant, [0] * len(writes[-1].sources)))
    assert [len(write.sources) for write in writes] == sizes
    assert [page for write in writes for page in write.targets] == list(range(PAGES))
