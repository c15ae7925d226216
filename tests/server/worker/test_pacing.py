"""The tokens of short steps travel together, in order, and nothing that someone waits for is held."""

import pytest

from kvbaton.engine.scheduler.step import PrefillChunk, ScheduledSequence, StepPlan
from kvbaton.server.protocol.messages import Gone, Output, Outputs, Peer, Returned
from kvbaton.server.worker.commands import RunStep, Send
from kvbaton.server.worker.pacing import MAX_GAP_S, OutputPacer

ROUTER = Peer("router")
DECODE = RunStep(StepPlan([ScheduledSequence(0, 0)]))
PREFILL = RunStep(StepPlan([ScheduledSequence(0, 0), ScheduledSequence(1, 1, PrefillChunk(0, 9))]))


def token(number, id="a", **fields):
    return Send(ROUTER, Outputs([Output(id, number, [number], **fields)]))


def tokens_in(commands):
    messages = [command.message for command in commands if isinstance(command, Send)]
    return [output.tokens[0] for each in messages if isinstance(each, Outputs) for output in each.outputs]


@pytest.mark.parametrize(
    ("step_share", "expected"),
    [(0.3, [[0], [], [], [1, 2, 3], [], [], [4, 5, 6]]), (0.6, [[number] for number in range(7)])],
)
def test_tokens_wait_only_while_the_next_step_fits_in_the_gap(step_share, expected):
    pacer = OutputPacer()
    paced = [pacer.pace([token(number), DECODE], 1 + number * step_share * MAX_GAP_S) for number in range(7)]
    assert list(map(tokens_in, paced)) == expected
    assert all(commands[-1] is DECODE for commands in paced)


@pytest.mark.parametrize(
    ("commands", "later_s"),
    [
        ([token(2, finish_reason="length"), DECODE], 0),
        ([token(2, returned=Returned()), DECODE], 0),
        ([token(2, id="new"), DECODE], 0),
        ([token(2), PREFILL], 0),
        ([token(2)], 0),
        ([Send(ROUTER, Gone()), DECODE], 0),
        ([], MAX_GAP_S),
    ],
    ids=["last token", "given back", "first token", "long step", "no step", "other message", "tick"],
)
def test_what_cannot_wait_goes_at_once_and_after_the_held_tokens(commands, later_s):
    pacer = OutputPacer()
    pacer.pace([token(0), DECODE], 1)
    assert pacer.pace([token(1), DECODE], 1.001) == [DECODE]
    assert pacer.pace(commands, 1.002 + later_s) == [token(1), *commands]
