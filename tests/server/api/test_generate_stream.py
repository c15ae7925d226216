"""Each event of a `/generate` stream repeats all of its choice, but the router encodes every token only once."""

import json
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from kvbaton.engine.scheduler.sequence import Counts, LogprobEntry
from kvbaton.server.api.generation.choice import Choice, Delta
from kvbaton.server.api.http.body import validate_body
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.sglang import formatter
from kvbaton.server.api.sglang.schema import GenerateRequest
from kvbaton.server.api.sglang.translate import prepare_generate
from kvbaton.server.protocol.messages import Output
from tests.support.chat_models import encode, model

PROMPT = "Once upon a time"
ANSWER = 'She said "Grüße\\"\n' * 10
FIELDS = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1, "return_text_in_logprobs": True}


def answered():
    """Returns a formatter, and the deltas of its one choice."""
    body = validate_body(GenerateRequest, {"text": PROMPT, "stream": True} | FIELDS)
    request = prepare_generate(body, model(), 1000)
    choice, logprob, tokens = Choice(request, 0), LogprobEntry(-1.5, [(7, -0.5)]), encode(model(), ANSWER)
    deltas = [
        *choice.take(Output("id", 0, prompt_logprobs=[logprob] * (len(PROMPT) - 1))),
        *choice.take(Output("id", 1, tokens, [logprob] * len(tokens), Counts(), "length")),
    ]
    generation = SimpleNamespace(
        request=request,
        finished=False,
        weights=SimpleNamespace(name="default", system_fingerprint="f"),
        choice=lambda index: choice,
        prompt_id=lambda index: "id",
        stats=dict,
    )
    return formatter.GenerateFormatter(generation, body), deltas


def test_each_token_is_encoded_once_and_each_event_is_the_whole_reply_so_far(monkeypatch):
    writer, deltas = answered()
    label = Mock(wraps=model().token_label)
    monkeypatch.setattr(model(), "token_label", label)
    events = [b"".join(writer.events(0, delta)) for delta in deltas]
    assert label.call_count <= 2 * len(encode(model(), PROMPT + ANSWER))  # a token and its alternative
    total = Delta()
    for delta, event in zip(deltas, events, strict=True):
        total.extend(delta)
        if delta.tokens:
            assert json.loads(event.removeprefix(b"data: ")) == json.loads(b"".join(writer.whole([total])))
    assert json.loads(events[-1].removeprefix(b"data: "))["text"] == ANSWER


def test_what_a_stream_keeps_is_limited(monkeypatch):
    monkeypatch.setattr(formatter, "MAX_REPEATED_BYTES", 2000)
    writer, deltas = answered()
    with pytest.raises(ApiError, match="at most 2000 bytes"):
        for delta in deltas:
            b"".join(writer.events(0, delta))
