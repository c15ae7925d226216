"""What a router exports of a worker's reports, with a real worker's core and no processes."""

from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from kvbaton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import StepResult
from kvbaton.server.protocol import step_times
from kvbaton.server.protocol.messages import Abort, Members, MetricsReport, Poll, Submit, SubmittedChoice
from kvbaton.server.router.metrics import Metrics
from kvbaton.server.worker.commands import Send
from kvbaton.server.worker.core import WorkerCore
from kvbaton.server.worker.events import MessageReceived, StepDone, Tick
from kvbaton.server.worker.state import WorkerState
from tests.server.router.test_dispatcher import dispatcher_with


def scrape(core, dispatcher):
    """Returns the value of each series of the worker's counters and histogram, by name, role and bucket."""
    for sent in core.handle(MessageReceived("router", Poll([])), now=0.0):
        dispatcher.receive("decode0", sent.message)
    families = text_string_to_metric_families(Metrics(dispatcher).render().decode())
    samples = [sample for family in families if family.type != "gauge" for sample in family.samples]
    return {
        (sample.name.removeprefix("kvbaton:"), sample.labels["role"], sample.labels.get("le")): sample.value
        for sample in samples
        if sample.labels["worker"] == "decode0"
    }


def new_core():
    scheduler = Scheduler(SchedulerConfig(num_pages=8, page_size=8, chunk_size=8, max_running=2))
    return WorkerCore(WorkerState(scheduler, page_bytes=1, context_length=64, descriptor=b""))


def test_a_worker_that_falls_idle_sends_its_figures_unasked_and_only_once():
    core, dispatcher = new_core(), dispatcher_with([64])
    scrape(core, dispatcher)

    def pages_held_after(event):
        sent = [command.message for command in core.handle(event, now=0.0) if isinstance(command, Send)]
        return [message.metrics["kv_pages_held"] for message in sent if isinstance(message, MetricsReport)]

    submit = Submit([1], SequenceParams(4), [SubmittedChoice("id")])
    assert pages_held_after(MessageReceived("router", submit)) == [1]
    assert pages_held_after(MessageReceived("router", Abort(["id"]))) == [1]  # its step still runs
    assert pages_held_after(StepDone([StepResult(tokens=[2])], 0.01)) == [0]
    assert pages_held_after(Tick()) == []


def test_work_stays_under_the_role_in_which_it_was_done():
    core = new_core()
    dispatcher = dispatcher_with([64])
    info, before = dispatcher.workers["decode0"].info, {}
    for num_switches, (role, num_tokens) in enumerate(
        [("decode", 100), ("prefill", 20), ("decode", 3), ("prefill", 0)]
    ):
        core.handle(MessageReceived("bootstrap", Members([replace(info, role=role, num_switches=num_switches)])), 0.0)
        core.state.counters["prefill_tokens_total"] += num_tokens
        step_times.observe(core.state.counters, 0.1)
        core.scheduler._queues.num_retractions += 1
        after = scrape(core, dispatcher)
        assert [series for series, value in before.items() if after.get(series, -1) < value] == []
        before = after

    def by_role(name):
        return after[name, "decode", None], after[name, "prefill", None]

    assert by_role("prefill_tokens_total") == (103, 20)
    assert by_role("num_retractions_total") == by_role("step_time_seconds_count") == (2, 2)
    assert sum(by_role("role_switches_total")) == 3
    assert scrape(core, dispatcher_with([64])) == after  # a router that has just started says the same
