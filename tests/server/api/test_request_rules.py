"""The flags for priorities and logprobs, as every route and `LLM` apply them."""

import copy
import json

import pytest
import torch

from kvbaton import LLM, SamplingParams
from kvbaton.cli.flags import OptionReader
from kvbaton.refusals import InputError
from kvbaton.server.api.generation.priority import priority_in
from kvbaton.server.api.http.body import validate_body
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.http.lazy_json import encode_lazily
from kvbaton.text.request_rules import RequestRules
from tests.server.api.routers import another_router
from tests.server.api.test_prepare import CONTEXT, ROUTES
from tests.support import tiny
from tests.support.chat_models import model_for
from tests.support.deploy import WORKER, body, join


def params(route, flags="", **fields):
    tokenizer = copy.copy(model_for("hermes"))
    tokenizer.request_rules = RequestRules.from_options(OptionReader("serve").read(flags.split()))
    kind, prepare, least = ROUTES[route]
    request = prepare(validate_body(kind, least | fields), tokenizer, CONTEXT)
    assert not request.ignored_fields
    return request.choices[0].params


def refusal(route, flags="", **fields):
    with pytest.raises(ApiError) as error:
        params(route, flags, **fields)
    assert error.value.status == 400
    return error.value


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_takes_a_priority(route):
    assert [params(route, priority=value).priority for value in (None, -7, 2**63 - 1)] == [0, -7, 2**63 - 1]
    assert {refusal(route, priority=value).param for value in ("high", 1.5, 2**63, [1])} == {"priority"}


@pytest.mark.parametrize(
    ("flags", "of_five", "of_none"),
    [
        ("--scheduling-policy priority", 5, 0),
        ("--scheduling-policy fcfs --default-priority-value 3", 0, 0),
        ("--schedule-high-priority-values-first", -5, 0),
        ("--enable-priority-scheduling --default-priority-value -3", -5, 3),
        ("--enable-priority-scheduling --schedule-low-priority-values-first", 5, 0),
        ("--schedule-low-priority-values-first --enable-priority-scheduling --default-priority-value 9", 5, 9),
    ],
)
def test_vllms_and_sglangs_flags_set_the_order(flags, of_five, of_none):
    assert (params("chat", flags, priority=5).priority, params("chat", flags).priority) == (of_five, of_none)


@pytest.mark.parametrize("other", ["--schedule-low-priority-values-first", "--scheduling-policy=fcfs"])
def test_flags_that_contradict_each_other_are_refused(other):
    with pytest.raises(InputError, match=other.partition("=")[0]):
        OptionReader("serve").read(["--schedule-high-priority-values-first", other])


def test_tenants_displace_each_other_only_if_the_operator_asks_for_priorities(pair):
    for flag in "--scheduling-policy=priority", "--enable-priority-scheduling", "--schedule-high-priority-values-first":
        assert RequestRules.from_options(OptionReader("serve").read([flag])).honours_priority(has_tenants=True)
    request = body(5, max_tokens=1, priority=-1)
    assert pair.complete(request)["stats"]["ignored_fields"] == []
    with another_router(pair, api_key='["one", "two"]') as api:
        api.http.headers["Authorization"] = "Bearer one"
        assert api.complete(request)["stats"]["ignored_fields"] == ["priority"]


def test_a_gateways_header_is_checked_like_the_field():
    assert (priority_in({}), priority_in({"x-vllm-priority": "-3"})) == (None, -3)
    with pytest.raises(ApiError, match="x-vllm-priority"):
        priority_in({"x-vllm-priority": "9" * 30})


@pytest.mark.parametrize(
    ("route", "field", "switch", "param"),
    [
        ("completions", "logprobs", {}, "logprobs"),
        ("completions", "prompt_logprobs", {}, "prompt_logprobs"),
        ("chat", "top_logprobs", {"logprobs": True, "max_tokens": 5}, "logprobs"),
        ("chat", "prompt_logprobs", {}, "prompt_logprobs"),
        ("generate", "top_logprobs_num", {"return_logprob": True}, "logprobs"),
    ],
)
def test_max_logprobs_limits_every_field_that_asks_for_alternatives(route, field, switch, param):
    vocab_size = model_for("hermes").vocab_size
    for flags, most in (
        ("", 20),
        ("--max-logprobs 3", 3),
        ("--max-logprobs 100", 100),
        ("--max-logprobs -1", vocab_size),
    ):
        assert getattr(params(route, flags, **switch, **{field: most}), param) == most
        error = refusal(route, flags, **switch, **{field: most + 1})
        assert error.param == field and "--max-logprobs" in error.message
    assert getattr(params(route, "--max-logprobs -1", **switch, **{field: -1}), param) == vocab_size
    assert refusal(route, **switch, **{field: -1}).param == field


def test_a_replys_limit_counts_the_alternatives():
    assert params("completions", "--max-logprobs -1", logprobs=20, n=128, max_tokens=900)
    assert "16777216" in refusal("completions", "--max-logprobs -1", logprobs=-1, n=128, max_tokens=900).message


def test_large_entries_are_encoded_one_at_a_time():
    rows = [None] * 5 + [list(range(20_000))] * 8
    pieces = list(encode_lazily({"rows": iter(rows)}))
    assert json.loads(b"".join(pieces)) == {"rows": rows}
    assert max(map(len, pieces)) < 2 * len(json.dumps(rows[-1]))


def test_a_whole_vocabulary_of_logprobs_begins_with_the_usual_ones_and_sums_to_one(pair, checkpoints):
    request = body(20, max_tokens=3, logprobs=20, prompt_logprobs=20, return_tokens_as_token_ids=True)
    usual = pair.complete(request)["choices"][0]
    request |= {"logprobs": -1, "prompt_logprobs": -1}
    with another_router(pair, max_logprobs=-1, scheduling_policy="fcfs") as api:
        reply = api.complete(request | {"priority": 4})
        with api.stream(request) as events:
            streamed = join(list(events))["choices"][0]
    whole = reply["choices"][0]
    assert reply["stats"]["ignored_fields"] == ["priority"]
    assert streamed["logprobs"] == whole["logprobs"]
    for few, every in zip(usual["logprobs"]["top_logprobs"], whole["logprobs"]["top_logprobs"], strict=True):
        assert len(every) > 255 and list(every.items())[:20] == list(few.items())[:20]
        assert torch.tensor(list(every.values())).exp().sum() == pytest.approx(1, abs=1e-4)
    for few, every in zip(usual["prompt_logprobs"][1:], whole["prompt_logprobs"][1:], strict=True):
        assert len(every) > 255 and few.items() <= every.items()

    llm = LLM(checkpoints["deepseek"], max_logprobs=-1, **WORKER)
    settings = {name: request[name] for name in ("max_tokens", "temperature", "seed", "logprobs", "prompt_logprobs")}
    (offline,) = llm.generate(tiny.prompt(20), SamplingParams(ignore_eos=True, **settings), use_tqdm=False)
    rows = [{f"token_id:{id}": entry.logprob for id, entry in row.items()} for row in offline.outputs[0].logprobs]
    assert rows == whole["logprobs"]["top_logprobs"]
    assert [len(row) for row in offline.prompt_logprobs[1:]] == [len(rows[0])] * 19
