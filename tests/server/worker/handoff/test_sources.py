"""Which holder a worker asks, and for how much."""

import pytest

from kvbaton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from kvbaton.engine.scheduler.sequence import Counts, SequenceParams
from kvbaton.engine.scheduler.step import StepResult
from kvbaton.server.protocol.messages import Grant, GrantClosed, Holder, PagesWritten, Peer, Submit, SubmittedChoice
from kvbaton.server.worker import commands, events
from kvbaton.server.worker.core import WorkerCore
from kvbaton.server.worker.state import WorkerState

PAGE = 2
STEP_S = 0.1
NEAR, FAR = Peer("near", "there:1"), Peer("far", "there:2")


class Colocated:
    """A worker's core, whose steps all take `STEP_S`, and whose holders are played by the test."""

    def __init__(self, page_bytes=1, num_pages=400):
        scheduler = Scheduler(SchedulerConfig(num_pages, PAGE, chunk_size=64, max_running=4))
        self.core = WorkerCore(WorkerState(scheduler, page_bytes, context_length=800, descriptor=b""))
        self.now, self.num_requests = 0.0, 0

    def run(self, holders, fetch_s=0.0, empty=()):
        """Runs a cold prompt of 21 tokens, and returns each holder that was asked, with the number of pages."""
        self.num_requests += 1
        choice = SubmittedChoice(str(self.num_requests), holders=holders)
        submit = Submit([self.num_requests] * 21, SequenceParams(1), [choice])
        pending, asked = [events.Tick(), events.MessageReceived("router", submit)], []
        while pending:
            for command in self.core.handle(pending.pop(0), self.now):
                match command:
                    case commands.Send(peer, Grant() as grant):
                        asked.append((peer, len(grant.pages)))
                        self.now += fetch_s
                        reply = PagesWritten(grant.grant_id, grant.first_page_index, [0] * len(grant.pages), Counts())
                        closed = GrantClosed(grant.grant_id, clean=True)
                        pending.append(events.MessageReceived(peer.id, closed if peer in empty else reply))
                    case commands.TakeChecksums():
                        pending.append(events.ChecksumsDone(command.grant_id, [0] * len(command.pages)))
                    case commands.RunStep(plan):
                        results = [StepResult(tokens=[7] * seq.samples) for seq in plan.sequences]
                        pending.append(events.StepDone(results, STEP_S))
        assert self.core.idle and not self.core.scheduler.allocator.num_held
        return asked


def test_the_holder_with_most_is_asked_first_and_the_next_if_that_one_has_evicted_them():
    worker, holders = Colocated(), [Holder(NEAR, 8), Holder(FAR, 16)]
    assert worker.run(holders) == [(FAR, 8)]
    assert worker.run(holders, empty=[FAR]) == [(FAR, 8), (NEAR, 4)]
    counters = worker.core.metrics()
    assert (counters["kv_fetch_misses_total"], counters["kv_fetched_tokens_total"]) == (1, 16 + 8)
    assert counters["prefill_tokens_total"] == 4 + 12


def test_a_long_history_is_fetched_in_parts():
    assert Colocated(num_pages=32).run([Holder(FAR, 20)]) == [(FAR, 4), (FAR, 4), (FAR, 2)]


def test_a_frozen_holder_keeps_at_most_a_quarter_of_the_pool_and_so_causes_no_restart():
    core = Colocated(num_pages=64).core
    for n in range(4):
        submit = Submit([n] * 21, SequenceParams(1), [SubmittedChoice(str(n), holders=[Holder(FAR, 20)])])
        core.handle(events.MessageReceived("router", submit), now=0.0)
    core.handle(events.Tick(), now=3.0)
    metrics = core.metrics()
    assert (metrics["kv_pages_quarantined"], metrics["num_requests_running"]) == (8 + 4 + 2 + 1, 4)
    core.handle(events.Tick(), now=100.0)
    assert not core.needs_restart


@pytest.mark.parametrize(
    ("page_bytes", "fetch_s", "num_skipped"),
    [(1 << 20, 0.5, 2), (1 << 20, 0.3, 0), (1 << 10, 0.5, 0)],
    ids=["slower than computing", "faster", "too small to time"],
)
def test_a_holder_is_passed_over_while_computing_is_faster(page_bytes, fetch_s, num_skipped):
    """A step computes the 4 tokens that the holder lacks, so its 16 are worth 0.4 s."""
    worker, holders = Colocated(page_bytes), [Holder(FAR, 16)]
    assert [worker.run(holders, fetch_s) for _ in range(5)].count([]) == num_skipped
    assert worker.core.state.counters["kv_fetches_skipped_total"] == num_skipped
    assert worker.run([Holder(NEAR, 16)]) == [(NEAR, 8)]
    worker.now += 61
    assert worker.run(holders) == [(FAR, 8)]
