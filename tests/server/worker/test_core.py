"""A worker's commands, for given events."""

from kvbaton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import StepResult
from kvbaton.server.protocol.messages import Grant, GrantClosed, Peer, Submit, SubmittedChoice
from kvbaton.server.worker import commands, events
from kvbaton.server.worker.core import WorkerCore
from kvbaton.server.worker.state import WorkerState


def test_with_a_warm_cache_no_step_waits_for_the_host_tier():
    scheduler = Scheduler(SchedulerConfig(200, page_size=2, chunk_size=8, max_running=8))
    for page in scheduler.allocator.allocate(200).pages:
        scheduler.allocator.publish(page, b"old %d" % page)
        scheduler.allocator.release(page)
    core = WorkerCore(WorkerState(scheduler, page_bytes=1, context_length=400, descriptor=b"", tiers=("host",)))
    submits = [Submit([n], SequenceParams(60), [SubmittedChoice(str(n))]) for n in range(4)]
    pending = [events.MessageReceived("router", submit) for submit in submits]
    num_saved = num_waits = 0
    while pending:
        event = pending.pop(0)
        issued = core.handle(event, now=0.0)
        for command in sorted(issued, key=lambda command: isinstance(command, commands.RunStep)):  # copies end first
            if isinstance(command, commands.SavePages):
                num_saved += len(command.pages)
                pending.append(events.PagesSaved(command.save_id))
            elif isinstance(command, commands.RunStep):
                is_under_way = scheduler.running[0].num_computed > 2  # their admissions did wait
                num_waits += is_under_way and not isinstance(event, events.StepDone)
                pending.append(events.StepDone([StepResult(tokens=[7]) for _ in command.plan.sequences], 0.0))
    assert (core.idle, num_waits) == (True, 0)
    assert num_saved >= 4 * 30


def test_a_worker_that_awaits_pages_refuses_a_grant_from_the_worker_that_it_awaits():
    """Each was a prefill worker when the other's request was placed. With one slot each, neither could go on."""
    scheduler = Scheduler(SchedulerConfig(20, page_size=2, chunk_size=8, max_running=1))
    core = WorkerCore(WorkerState(scheduler, page_bytes=1, context_length=40, descriptor=b""))
    submit = Submit([1, 2, 3], SequenceParams(), [SubmittedChoice("id", prefills=[Peer("other", "there:1")])])
    core.handle(events.MessageReceived("router", submit), now=0.0)
    issued = core.handle(events.MessageReceived("other", Grant(1, [4, 5, 6], "", 0, [0], b"")), now=0.0)
    assert issued == [commands.Send(Peer("other"), GrantClosed(1, clean=True))]
