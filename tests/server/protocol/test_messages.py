"""Whatever bytes arrive, reading them gives a message or a ValueError, which the channel drops."""

from contextlib import suppress
from typing import get_args

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.errors import ErrorKind, SequenceError
from kvbaton.engine.scheduler.sequence import Counts, LogprobEntry, SequenceParams
from kvbaton.engine.scheduler.step import PrefillChunk, plan_alone
from kvbaton.server.protocol import messages
from kvbaton.server.protocol.admin_state import AbortCommand, AbortStatus, Pause, RouterStatus
from kvbaton.server.protocol.generations import Ledger, WeightGeneration
from kvbaton.server.protocol.rank_messages import RankReply, RankRequest, RunStep
from tests.support.edits import EDITS, edited

WEIGHTS = WeightGeneration("v1", {"a": "b"}, b"key", "origin", WeightSource("path"), "update")
INFO = messages.WorkerInfo("id", "decode", "here:1", 1, WEIGHTS, 2, 3, 4, "mtp 3", ("there:2",))
CHOICE = messages.SubmittedChoice("id", 7, [3], [INFO.peer])
PAUSE = Pause(1, "router", True)
ABORTS = AbortStatus(1, (AbortCommand(1, "job", "why", ("other",)),), {"other": {2: 3}})
EXAMPLES = [
    messages.Members([INFO], Ledger("id", 0, WEIGHTS).followed_by(WEIGHTS)),
    messages.Poll(["id"], [b"key"], messages.Update("update", 1, WeightSource("path", "draft")), "flush"),
    messages.Members([], pause=PAUSE, routers={"router": RouterStatus(PAUSE, ABORTS)}),
    messages.Submit([1, 2], SequenceParams(logit_bias=((1, 2.0),)), [CHOICE], "salt"),
    messages.Outputs(
        [
            messages.Output("id", 0, [1], [LogprobEntry(-1.0, [(1, -1.0)])], returned=messages.Returned("id")),
            messages.Output(
                "id", 1, error=SequenceError(ErrorKind.GRAMMAR, "why"), prompt_logprobs=[LogprobEntry(-1.0, [])]
            ),
        ]
    ),
    messages.Report(False, ["id"], {"kv_pages": 1.0}, capacity=8),
    messages.Grant(1, [1, 2], "salt", 0, [3], b"descriptor"),
    messages.PagesWritten(1, 0, [2**64 - 1], Counts(1), [64]),
    messages.GroupStatus(1, 2, messages.WeightsStatus(1, [b"key"]), [b"key"]),
    RankRequest(0, RunStep(plan_alone([1, 2], [3], SequenceParams(), chunk=PrefillChunk(0, 1))), wants_reply=False),
    RankReply(0, 0, [2**64 - 1, -(2**63)]),
]


def decode(content):
    return msgspec.msgpack.decode(content, type=messages.Message)


def test_messages_arrive_as_they_were_sent():
    assert [decode(msgspec.msgpack.encode(message)) for message in EXAMPLES] == EXAMPLES


@settings(max_examples=500, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(EXAMPLES), EDITS)
def test_a_damaged_message_is_read_or_refused(message, edits):
    content = edited(msgspec.msgpack.encode(message), edits)
    with suppress(ValueError):
        assert isinstance(decode(content), get_args(messages.Message))
