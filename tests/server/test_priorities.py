"""An urgent request's way through a full deployment: in steps on two workers' cores, and in bits on real ones."""

import itertools
import json
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvbaton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import StepResult
from kvbaton.server.protocol.messages import Outputs, Peer, Submit, SubmittedChoice
from kvbaton.server.worker import commands, events
from kvbaton.server.worker.core import WorkerCore
from kvbaton.server.worker.state import WorkerState
from tests.support.deploy import body, join, until

CHUNK, PAGE = 32, 4
LONG = 10 * CHUNK


class TwoWorkers:
    """Only steps take time. In each round, both workers end the step that they are running."""

    def __init__(self, num_pages, max_running):
        self.cores = {}
        for role in "prefill", "decode":
            scheduler = Scheduler(SchedulerConfig(num_pages, PAGE, CHUNK, max_running))
            state = WorkerState(scheduler, page_bytes=1, context_length=num_pages * PAGE, descriptor=b"", role=role)
            self.cores[role] = WorkerCore(state)
        self.plans, self.answers, self.ids = {}, defaultdict(list), itertools.count(1)

    def submit(self, length, max_tokens, priority=0):
        id = next(self.ids)
        choice = SubmittedChoice(str(id), prefills=[Peer("prefill", "there:1")])
        submit = Submit([id] * length, SequenceParams(max_tokens, priority=priority), [choice])
        self.handle("decode", events.MessageReceived("router", submit))
        return self.answers[str(id)]

    def handle(self, role, event):
        pending = deque([(role, event)])
        while pending:
            role, event = pending.popleft()
            for command in self.cores[role].handle(event, now=0.0):
                match command:
                    case commands.Send(_, Outputs(outputs)):
                        for output in outputs:
                            self.answers[output.id] += output.tokens
                    case commands.Send(to, message) if to.id in self.cores:
                        pending.append((to.id, events.MessageReceived(role, message)))
                    case commands.RunStep(plan):
                        self.plans[role] = plan
                    case commands.WritePages():
                        checksums = [0] * len(command.sources)
                        pending.append((role, events.WriteDone(command.peer_id, command.grant_id, checksums)))
                    case commands.TakeChecksums():
                        pending.append((role, events.ChecksumsDone(command.grant_id, [0] * len(command.pages))))

    def rounds_until(self, condition):
        for count in range(2000):
            if condition():
                return count
            plans, self.plans = self.plans, {}
            for role, plan in plans.items():
                results = [StepResult(tokens=[7] * seq.samples) for seq in plan.sequences]
                self.handle(role, events.StepDone(results, 0.01))
        raise AssertionError("stuck")

    def rounds_to_first_token(self, priority):
        answer = self.submit(CHUNK // 2, max_tokens=1, priority=priority)
        return self.rounds_until(lambda: answer)


@pytest.mark.parametrize("full", [{"max_running": 3, "num_pages": 1000}, {"max_running": 16, "num_pages": 3 * 81}])
@pytest.mark.parametrize("rounds_before", [0, 3, 12, 35])
def test_in_full_workers_an_urgent_request_waits_for_one_step_on_each_and_nothing_is_lost(full, rounds_before):
    """The others are at first being handed off, and in the end are all streams."""
    idle_rounds = TwoWorkers(**full).rounds_to_first_token(priority=0)
    workers = TwoWorkers(**full)
    answers = [workers.submit(LONG - 2, max_tokens=2 if full["max_running"] > 3 else 60) for _ in range(8)]
    countdown = iter(range(rounds_before, -1, -1))
    workers.rounds_until(lambda: next(countdown) == 0)
    assert workers.rounds_to_first_token(priority=-1) <= idle_rounds + 2
    workers.rounds_until(lambda: all(core.idle for core in workers.cores.values()))
    assert len({len(answer) for answer in answers}) == 1 and answers[0]
    metrics = {role: core.metrics() for role, core in workers.cores.items()}
    assert metrics["decode"]["num_retractions_total"] >= 1
    assert not metrics["decode"].get("prefill_tokens_total") and not metrics["decode"].get("kv_transfer_failures_total")
    assert metrics["decode"]["kv_pages_held"] == metrics["prefill"]["kv_pages_held"] == 0


def test_without_a_priority_it_would_wait_for_a_whole_prompt():
    workers = TwoWorkers(num_pages=1000, max_running=3)
    for _ in range(8):
        workers.submit(LONG, max_tokens=2)
    assert workers.rounds_to_first_token(priority=0) > LONG // CHUNK


def test_it_displaces_a_waiter_and_a_stream_even_after_a_migration_and_changes_no_bit(deploy, reference):
    cluster = deploy(max_running_requests=1, router={"max_queued_requests": 2, "open_admin_routes": True})
    running, urgent = body(30, max_tokens=60), body(20, priority=5)
    cluster.decode.set(step_delay=0.2)
    with cluster.stream(running) as events, ThreadPoolExecutor() as threads:
        first_event = next(events)
        cluster.decode.set(hold_steps=True)
        older = threads.submit(cluster.http.post, "/v1/completions", json=body(10))
        until(lambda: cluster.workers("decode")[0]["running"] == 2)
        with cluster.stream(body(11)) as newer:
            assert cluster.http.post("/v1/completions", json=body(12)).status_code == 429
            # A pause takes every sequence back from its worker, and submits it again as a migration does.
            cluster.complete({"mode": "retract"}, "/pause_generation")
            headers = {"X-Vllm-Priority": "-1"}
            urgent_reply = threads.submit(cluster.http.post, "/v1/completions", json=urgent, headers=headers)
            assert [event["error"]["code"] for event in newer] == ["queue_full"]
        second_reply = threads.submit(cluster.complete, body(13, priority=-1))
        assert (older.result().status_code, older.result().headers["retry-after"]) == (429, "1")
        cluster.complete({}, "/continue_generation")
        cluster.decode.set()
        replies = [join([first_event, *events]), urgent_reply.result().json()]
        second_reply.result()
    seeds = [json.loads(line)[0] for line in (cluster.decode.folder / "trace.jsonl").read_text().splitlines()]
    assert seeds[0] == seeds[-1] == running["seed"]  # the urgent ones ran in between
    reference.check(cluster, [running, urgent], replies)
    assert cluster.metric("num_displaced_total") == 2


def test_it_interrupts_hand_offs_on_real_workers_with_no_failure_and_no_changed_bit(deploy, reference):
    cluster = deploy(max_running_requests=2, chunked_prefill_size=16)
    requests = [body(150 - 7 * index, priority=-(index // 2)) for index in range(8)]
    cluster.prefill.set(hold_steps=True)
    with ThreadPoolExecutor(len(requests)) as threads:
        replies = [threads.submit(cluster.complete, request) for request in requests[:2]]
        until(lambda: cluster.metric("kv_pages_held", "decode") == 19 + 18)
        replies += [threads.submit(cluster.complete, request) for request in requests[2:4]]
        until(lambda: cluster.metric("num_retractions_total", "decode") == 2)
        cluster.prefill.set()  # so that the rest may meet pages on their way
        replies += [threads.submit(cluster.complete, request) for request in requests[4:]]
        reference.check(cluster, requests, [reply.result() for reply in replies])
    assert cluster.metric("kv_transfer_failures_total") == cluster.metric("prefill_tokens_total", "decode") == 0
