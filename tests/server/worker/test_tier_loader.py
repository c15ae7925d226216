"""How long a load waits for its tier."""

from collections import deque
from types import SimpleNamespace

import pytest

from kvbaton.server.worker.commands import EndLoad
from kvbaton.server.worker.tier_loader import TierLoad, TierLoader


@pytest.mark.parametrize(("page_bytes", "still_waits_at", "gives_up_at"), [(1000, 0.9, 1.1), (24_000_000, 3.3, 3.5)])
def test_a_load_waits_longer_for_a_larger_page(page_bytes, still_waits_at, gives_up_at):
    state = SimpleNamespace(scheduler=None, page_bytes=page_bytes, commands=[])
    loader = TierLoader(state, saver=None, on_done=None)
    loader.loads[1] = TierLoad(1, "store", priority=0, pages=deque([(0, b"")]), last_progress=0.0, seq=None, then=None)
    for state.now, commands in ((still_waits_at, []), (gives_up_at, [EndLoad(1)])):
        loader.tick()
        assert state.commands == commands
