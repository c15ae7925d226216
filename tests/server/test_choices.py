"""A request's cost does not multiply with `n`: its prompt is sent, hashed, kept and scored once."""

from collections import Counter, deque
from dataclasses import replace

import msgspec
import pytest

from kvbaton import LLM
from kvbaton import SamplingParams as LlmParams
from kvbaton.engine.cache import keys
from kvbaton.engine.runner.sequences import RunnerSequences
from kvbaton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import StepResult
from kvbaton.server.protocol import messages
from kvbaton.server.protocol.generations import Ledger, WeightGeneration
from kvbaton.server.router.dispatcher import Dispatcher
from kvbaton.server.router.sequence import RoutedSequence
from kvbaton.server.worker import commands, events
from kvbaton.server.worker.core import WorkerCore
from kvbaton.server.worker.state import WorkerState
from tests.support import tiny
from tests.support.deploy import WORKER, body

PAGE, POOL, MAX_RUNNING = 16, 1 << 17, 64
PROMPT = [n % 100 for n in range(100_000)]


class Pair:
    """A router and two workers with no model, whose messages are encoded as on the wire."""

    def __init__(self):
        self.queue, self.wire_bytes, self.decode_plans, self.running_step = deque(), Counter(), [], None
        self.dispatcher = Dispatcher("router", lambda to, message: self.post("router", to, message), lambda: 0.0)
        self.cores, infos, weights = {}, [], WeightGeneration()
        for role in "prefill", "decode":
            scheduler = Scheduler(SchedulerConfig(POOL // PAGE, PAGE, 4096, MAX_RUNNING))
            self.cores[role] = WorkerCore(WorkerState(scheduler, 1, POOL, b"", role=role))
            info = messages.WorkerInfo(role, role, "here:1", 0, weights, POOL, POOL, MAX_RUNNING, "", page_size=PAGE)
            infos.append(info)
        self.dispatcher.receive("bootstrap", messages.Members(infos, Ledger("", 0, weights)))
        self.settle()

    def post(self, sender, to, message):
        content = msgspec.msgpack.encode(message)
        self.wire_bytes[type(message)] += len(content)
        self.queue.append(
            (to.id, events.MessageReceived(sender, msgspec.msgpack.decode(content, type=messages.Message)))
        )

    def submit(self, prompt, params, n, group):
        choices, seq = [], None
        for seed in range(n):
            seq = RoutedSequence(prompt, replace(params, seed=seed), "", lambda output: None, group, sibling=seq)
            choices.append(seq)
        self.dispatcher.submit(*choices)
        self.settle()
        return choices

    def settle(self):
        """Does everything but end the decode worker's step."""
        while self.queue:
            id, event = self.queue.popleft()
            if id == "router":
                self.dispatcher.receive(*event)
            else:
                for command in self.cores[id].handle(event, 0.0):
                    self.execute(id, command)

    def execute(self, id, command):
        match command:
            case commands.Send(to, message):
                self.post(id, to, message)
            case commands.WritePages():
                self.queue.append((id, events.WriteDone(command.peer_id, command.grant_id, [0] * len(command.sources))))
            case commands.TakeChecksums():
                self.queue.append((id, events.ChecksumsDone(command.grant_id, [0] * len(command.pages))))
            case commands.RunStep(plan) if id == "prefill":
                self.queue.append((id, events.StepDone([StepResult() for _ in plan.sequences], 0.0)))
            case commands.RunStep(plan):
                self.running_step = plan.sequences
                self.decode_plans.append(plan)

    def steps_until(self, is_done):
        for count in range(1000):
            if is_done():
                return count
            sequences, self.running_step = self.running_step, None
            self.queue.append(
                ("decode", events.StepDone([StepResult(tokens=[7] * seq.samples) for seq in sequences], 0.0))
            )
            self.settle()
        raise AssertionError("it never ends")


@pytest.mark.parametrize("groups", ["aaaa", "abcd"], ids=["one request", "four requests"])
def test_a_long_prompt_is_sent_and_hashed_once_for_its_choices_and_a_short_request_passes_them(monkeypatch, groups):
    pair = Pair()
    (warming,) = pair.submit(PROMPT, SequenceParams(1), n=1, group="warming")
    pair.steps_until(lambda: warming.answer)
    once, pair.wire_bytes = pair.wire_bytes, Counter()
    hashes, digest = [], keys.digest
    monkeypatch.setattr(keys, "digest", lambda content: hashes.append(None) or digest(content))

    choices = [seq for group in groups for seq in pair.submit(PROMPT, SequenceParams(24), n=128, group=group)]
    assert len(pair.cores["decode"].scheduler.running) <= 8  # each takes thousands of pages, so a few join each step
    pair.steps_until(lambda: len(pair.running_step) == MAX_RUNNING)
    streams = pair.cores["decode"].streams.values()
    assert len({id(stream.seq.tokens) for stream in streams}) <= 4 + MAX_RUNNING  # a choice that runs has its own
    (short,) = pair.submit([1, 2, 3], SequenceParams(1), n=1, group="short")
    assert pair.steps_until(lambda: short.answer) <= 3  # the running step, one in which a slot is freed, and its own
    pair.steps_until(lambda: not pair.dispatcher.sequences)

    assert all(seq.answer == [7] * 24 for seq in choices)
    assert all(pair.wire_bytes[kind] < 5 * once[kind] for kind in (messages.Submit, messages.Grant))
    assert len(hashes) < 5 * 3 * len(PROMPT) // PAGE  # for each copy, on the router and on both workers


def test_choices_share_their_parameters_on_the_wire_in_the_worker_and_on_its_other_ranks():
    params = SequenceParams(4, allowed_token_ids=tuple(range(16_384)), logit_bias=tuple((n, 1.0) for n in range(4096)))
    size = len(msgspec.msgpack.encode(params))
    pair = Pair()
    choices = [seq for prompt in range(8) for seq in pair.submit([prompt] * 20, params, n=128, group="a")]
    assert pair.wire_bytes[messages.Submit] < 9 * size
    received = [stream.seq.params for stream in pair.cores["decode"].streams.values()]
    assert [each.seed for each in received] == [seq.params.seed for seq in choices]
    assert (
        len({id(each.allowed_token_ids) for each in received}) == len({id(each.logit_bias) for each in received}) == 8
    )

    pair.steps_until(lambda: len(pair.running_step) == MAX_RUNNING)
    pair.steps_until(lambda: not pair.decode_plans[-1].new_sequences)
    sizes = [len(msgspec.msgpack.encode(plan)) for plan in pair.decode_plans]
    assert sum(sizes) < 2 * size and sizes[-1] < size // 10
    follower = RunnerSequences()
    for plan in pair.decode_plans:
        parts = follower.begin_step(plan)
    assert [part.seq.params for part in parts] == [seq.params for seq in pair.cores["decode"].scheduler.in_flight]
    assert len({id(part.seq.params.allowed_token_ids) for part in parts}) == 1


def prompt_scores(choice):
    return choice.get("prompt_logprobs") or choice["logprobs"]["token_logprobs"][:-3]


@pytest.mark.parametrize("fields", [{"prompt_logprobs": 1}, {"echo": True, "logprobs": 1}])
def test_a_prompt_is_scored_once_for_all_its_choices(pair, fields):
    request = body(tiny.prompt(401, str(fields)), max_tokens=3, temperature=1.0) | fields
    before = pair.metric("prefill_tokens_total")
    choices = pair.complete(request | {"n": 8})["choices"]
    assert pair.metric("prefill_tokens_total") - before == 400
    (alone,) = pair.complete(request)["choices"]
    assert choices[0] == alone and len(prompt_scores(alone)) == 401
    assert all(prompt_scores(choice) == prompt_scores(alone) for choice in choices)


def test_llm_scores_a_prompt_once_too(checkpoints, monkeypatch):
    llm = LLM(checkpoints["deepseek"], **WORKER)
    prompt, computed, update = tiny.prompt(401), [], Scheduler.update

    def counting_update(self, results, seconds):
        outcome = update(self, results, seconds)
        computed.append(outcome.num_prefill_tokens)
        return outcome

    monkeypatch.setattr(Scheduler, "update", counting_update)
    settings = {"max_tokens": 3, "seed": 1, "prompt_logprobs": 1, "ignore_eos": True}
    (many,) = llm.generate([prompt], LlmParams(n=8, **settings), use_tqdm=False)
    assert sum(computed) == 400
    (one,) = llm.generate([prompt], LlmParams(**settings), use_tqdm=False)
    assert (many.prompt_logprobs, many.outputs[0].token_ids) == (one.prompt_logprobs, one.outputs[0].token_ids)
    assert [len(output.token_ids) for output in many.outputs] == [3] * 8
