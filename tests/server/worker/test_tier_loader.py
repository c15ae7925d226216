"""When a load from a tier is given up on."""

from kvbaton.engine.scheduler import Scheduler, SchedulerConfig
from kvbaton.server.worker.commands import EndLoad
from kvbaton.server.worker.events import PageLoaded
from kvbaton.server.worker.state import WorkerState
from kvbaton.server.worker.tier_loader import TierLoader


def test_a_load_that_is_queued_behind_a_moving_one_is_not_late_but_a_stuck_one_is():
    scheduler = Scheduler(SchedulerConfig(64, page_size=1, chunk_size=8, max_running=8))
    state = WorkerState(scheduler, page_bytes=1, context_length=64, descriptor=b"", tiers=("store",))
    loader = TierLoader(state, on_done=scheduler.start)
    for name in range(3):
        scheduler.add(state.new_sequence(str(name), [name] * 11, 11, None, b"", ""))
    for seq, _ in scheduler.admit():
        loader.begin(seq)
    stuck, moving, queued = loader.loads
    for state.now in (0.5, 1.0, 1.5, 2.0, 2.5):
        loader.on_page_loaded(PageLoaded(moving, found=True))
        loader.tick()
    assert [command for command in state.commands if isinstance(command, EndLoad)] == [EndLoad(stuck)]
    loader.on_load_ended(stuck)
    assert list(loader.loads) == [moving, queued]
    assert state.counters["store_misses_total"] == 1
