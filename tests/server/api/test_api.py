"""The HTTP API of a disaggregated deployment, through the openai SDK, against transformers and a colocated worker."""

import json
import socket

import jsonschema
import openai
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.server.api.routers import another_router
from tests.support import ROOT, tiny
from tests.support.deploy import body, join, until

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello there"}]
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/name"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"name": {"type": "string", "maxLength": 6}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]


def schema(definition):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": definition}}


@pytest.fixture(scope="module")
def tokenizer(checkpoints):
    return AutoTokenizer.from_pretrained(checkpoints["deepseek"])


@pytest.fixture(scope="module")
def ascii_only(tokenizer):
    """A bias that makes the random model write letters."""
    return {str(token): 40 for token in tokenizer("abcdefghijklmnopqrstuvwxyz").input_ids}


def test_a_stream_adds_up_to_the_whole_reply_and_its_text_to_the_tokenizers(pair, tokenizer):
    for n in range(8):
        request = body("Grüße, 世界", 60, temperature=1.5 + n)
        whole = pair.complete(request)
        with pair.stream(request | {"stream_options": {"include_usage": True}}) as events:
            events = list(events)
        (choice,) = whole["choices"]
        assert join(events)["choices"] == [choice]
        assert choice["text"] == tokenizer.decode(choice["token_ids"], skip_special_tokens=True)
        assert (events[-1]["choices"], events[-1]["usage"]["completion_tokens"]) == ([], 60)
        assert ["stats" in event for event in events] == [False] * 60 + [True]
    assert set(whole["stats"]) == {
        *("seed", "drafted_tokens", "accepted_tokens", "transferred_tokens", "recomputed_tokens"),
        *("fetched_tokens", "host_tier_tokens", "store_tokens"),
        *("dropped_reasoning_tokens", "retokenized_tokens", "edited_tokens"),
        *("retractions", "migrations", "queue_ms", "prefill_ms", "transfer_ms"),
        *("decode_ms", "prefill_worker", "decode_worker", "decode_workers", "weight_version", "ignored_fields"),
    }
    Completion.model_validate(whole)


def test_chat_through_the_sdk(pair, tokenizer):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello there"}]}]
    options = {"model": "any", "seed": 3, "max_completion_tokens": 20, "logprobs": True, "top_logprobs": 4}
    whole = pair.sdk.chat.completions.create(messages=HELLO, **options)
    chunks = list(pair.sdk.chat.completions.create(messages=parts, stream=True, **options))
    ChatCompletion.model_validate(whole.to_dict())
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    (choice,) = whole.choices
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == choice.logprobs.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {4}
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert pair.complete({"messages": HELLO}, "/tokenize")["tokens"] == prompt
    assert whole.usage.prompt_tokens == len(prompt)
    assert pair.complete({"tokens": prompt}, "/detokenize")["prompt"] == tokenizer.decode(prompt)
    assert pair.sdk.models.retrieve(whole.model) == pair.sdk.models.list().data[0]


def test_the_reported_seed_repeats_an_answer(pair):
    first, second = (pair.complete(body(10, 30, seed=None, temperature=3)) for _ in range(2))
    assert first["choices"] != second["choices"]
    assert pair.complete(body(10, 30, seed=first["stats"]["seed"], temperature=3))["choices"] == first["choices"]


def test_n_and_lists_of_prompts(pair, tokenizer):
    texts = ["first prompt", "the second one"]
    reply = pair.complete(body(texts, 5, n=3, seed=10, temperature=3, cache_salt="n"))
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    assert reply["usage"] == {
        "prompt_tokens": 26,
        "completion_tokens": 30,
        "total_tokens": 56,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    assert (
        pair.complete(body(tokenizer(texts).input_ids, 5, n=3, seed=10, temperature=3))["choices"] == reply["choices"]
    )
    last = reply["choices"][5]
    assert pair.complete(body(texts[1], 5, seed=last["seed"], temperature=3))["choices"] == [last | {"index": 0}]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt_as_transformers_does(pair, reference, checkpoints, max_tokens):
    pair.complete(body(50))  # a warm cache has no logits
    request = body(50, max_tokens, echo=True)
    (choice,) = pair.complete(request)["choices"]
    assert [choice] == reference.complete(request)["choices"]
    tokens = torch.tensor(request["prompt"] + choice["token_ids"])
    model = AutoModelForCausalLM.from_pretrained(checkpoints["deepseek"], experts_implementation="eager")
    expected = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    first, *values = choice["logprobs"]["token_logprobs"]
    assert first is None
    assert values == pytest.approx(expected.tolist(), abs=1e-4)
    for label, value, top in zip(
        choice["logprobs"]["tokens"][1:], values, choice["logprobs"]["top_logprobs"][1:], strict=True
    ):
        assert top[label] == value


def test_every_kind_of_stop_at_each_offset_of_a_draft_run(pair, ascii_only):
    request = body(20, 40, logit_bias=ascii_only, temperature=2, return_draft_marks=True)
    (full,) = pair.complete(request)["choices"]
    tokens, text = full["token_ids"], full["text"]
    assert "TTT" in "".join("FT"[mark] for mark in full["draft_marks"])

    def ends(change, count, characters, reason):
        reply = pair.complete(request | change)
        (choice,) = reply["choices"]
        assert (choice["token_ids"], choice["text"], choice["finish_reason"]) == (
            tokens[:count],
            text[:characters],
            reason,
        )
        assert reply["usage"]["completion_tokens"] == len(choice["logprobs"]["tokens"]) == count
        assert reply["stats"]["accepted_tokens"] == sum(choice["draft_marks"])

    for n in range(1, 36):
        ends({"max_tokens": n}, n, n, "length")
        ends({"stop_token_ids": [tokens[n]]}, tokens.index(tokens[n]) + 1, tokens.index(tokens[n]), "stop")
        stop = text[n : n + 3]
        ends({"stop": ["never there", stop]}, text.index(stop) + 3, text.index(stop), "stop")
        with pair.stream(request | {"stop": stop}) as events:
            accepted = list(events)[-1]["stats"]["accepted_tokens"]
        assert accepted == sum(full["draft_marks"][: text.index(stop) + 3])
    with pair.stream(request | {"stop": text[9:14]}) as events:
        assert join(list(events))["choices"][0]["text"] == text[: text.index(text[9:14])]
    pair.wait_clean()


def test_the_checkpoints_eos_min_tokens_and_ignore_eos(pair):
    def answer(**more):
        (choice,) = pair.complete(body(10, 8, logit_bias={str(tiny.EOS): 100}, **more))["choices"]
        return len(choice["token_ids"]), choice["token_ids"].count(tiny.EOS), choice["finish_reason"]

    assert answer(ignore_eos=False) == (1, 1, "stop")
    assert answer(ignore_eos=False, min_tokens=5) == (6, 1, "stop")
    assert answer(ignore_eos=True) == (8, 8, "length")


def test_json_object(pair, tokenizer):
    closing = {str(token): 12 for token in tokenizer('"}').input_ids}
    reply = pair.sdk.chat.completions.create(
        model="", messages=HELLO, response_format={"type": "json_object"}, logit_bias=closing, seed=1
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}], ids=["required", "named"]
)
def test_forced_tool_calls_whole_and_streamed(pair, choice):
    names = []
    for seed in range(6):
        options = {
            "model": "",
            "messages": HELLO,
            "tools": TOOLS,
            "tool_choice": choice,
            "seed": seed,
            "temperature": 1000,
        }
        (whole,) = pair.sdk.chat.completions.create(**options).choices
        with pair.sdk.chat.completions.stream(**options) as stream:
            (streamed,) = stream.get_final_completion().choices
        calls = [
            [(call.function.name, call.function.arguments) for call in c.message.tool_calls] for c in (whole, streamed)
        ]
        assert calls[0] == calls[1]
        assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
        for name, arguments in calls[0]:
            jsonschema.validate(json.loads(arguments), CITY if name == "weather" else {"const": {}})
            names.append(name)
    assert (set(names), len(names) > 6) == (
        ({"weather", "now"}, True) if choice == "required" else ({"weather"}, False)
    )
    history = [
        *HELLO,
        whole.message.to_dict(),
        {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "sunny"},
    ]
    assert pair.sdk.chat.completions.create(model="", messages=history, tools=TOOLS, max_tokens=3).choices


def test_reasoning_stays_free_and_apart_from_a_structured_answer(pair, tokenizer, ascii_only):
    bias = ascii_only | {str(tokenizer.convert_tokens_to_ids("</think>")): 40}
    request = {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": True}, "logit_bias": bias, "seed": 1}
    reply = pair.complete(request | {"response_format": schema(CITY), "temperature": 3}, CHAT)
    message = reply["choices"][0]["message"]
    assert message["reasoning_content"].isalpha()
    jsonschema.validate(json.loads(message["content"]), CITY)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": [[]]}, "prompt"),
        ({"prompt": [1, -2]}, "prompt[1]"),
        ({"prompt": [tiny.VOCABULARY]}, "prompt"),
        ({"prompt": "x" * 2048}, "prompt"),
        ({"prompt": "x" * 5_000_000}, "prompt"),
        ({"prompt": ["x"] * 1025}, "prompt"),
        ({"max_tokens": 2048}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"min_tokens": 99}, "min_tokens"),
        ({"n": 129}, "n"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"seed": 2**63}, "seed"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {"263": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias.5"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"stop_token_ids": [999]}, "stop_token_ids"),
        ({"suffix": "end"}, "suffix"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": schema({"type": "banana"})}, "response_format"),
        ({"response_format": schema({"$ref": "other.json"})}, "response_format"),
        ({"response_format": schema(nested(70))}, "response_format"),
        ({"response_format": schema({"enum": list(range(60_000))})}, "response_format"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "contents": "hi"}]}, "messages[0]"),
        ({"messages": [{"content": "hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
        ({"messages": HELLO, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "messages"),
        ({"messages": HELLO, "tool_choice": "required"}, "tool_choice"),
        ({"messages": HELLO, "max_completion_tokens": 0}, "max_completion_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_field_and_reaches_no_worker(pair, change, param):
    before = pair.metric("prompt_tokens_total")
    response = pair.http.post(CHAT if "messages" in change else "/v1/completions", json={"prompt": "x"} | change)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert pair.metric("prompt_tokens_total") == before


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b'{"prompt": "\xff"}', 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "x", "temperature": NaN}', 400),
        (b'{"prompt": "x", "temperature": 1e999}', 400),
        (b'{"prompt": "x", "a": ' + b"[" * 201 + b"]" * 201 + b"}", 400),
        (b'{"prompt": "x", "a": [' + b"[]," * 100_000 + b"1]}", 400),
        (b" " * (8 << 20) + b"{}", 413),
        (b'\xef\xbb\xbf{"prompt": "x", "unknown": 1, "stop": null, "top_k": -1}\r\n', 200),
    ],
    ids=range(10),
)
def test_bodies(pair, content, status):
    response = pair.http.post("/v1/completions", content=content)
    assert (response.status_code, "error" in response.json()) == (status, status != 200)


def test_a_client_that_stops_reading_stalls_nobody(pair, reference):
    payload = json.dumps(body(10, 400, n=12, logprobs=20, stream=True)).encode()
    with socket.socket() as stuck:
        stuck.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stuck.connect(("127.0.0.1", pair.http.base_url.port))
        pair.decode.set(untraced=True)
        stuck.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(payload), payload)
        )
        until(lambda: pair.metric("num_requests_running", "decode"))
        pair.wait_clean()
        pair.decode.set()
        reference.check(pair, [body(30)])
    until(lambda: "disconnected: 10 prompt" in pair.router.log())


def test_request_ids_and_one_log_line_without_the_prompt(pair):
    for given, kept in (("trace-17", True), ("two words\t%s", False)):
        response = pair.http.post("/v1/completions", json=body("my secret"), headers={"X-Request-ID": given})
        assert (response.headers["x-request-id"] == given) == kept
        (line,) = until(
            lambda r=response: [x for x in pair.router.log().splitlines() if r.headers["x-request-id"] in x]
        )
        assert all(word in line for word in ("9 prompt", "12 new", "queue", "prefill", "transfer", "total"))
    assert not any("my secret" in role.log() for role in pair.roles)


def test_the_api_key_guards_all_but_three_paths(pair):
    guarded = ("/workers", "/v1/models", "/openapi.json", "/tokenize", "/v1/completions", "//v1/models", "/nothing")
    with another_router(pair, api_key="sesame") as keyed:
        assert [keyed.http.get(path).status_code for path in ("/", "/health", "/metrics", "/get_load")] == [200] * 4
        assert keyed.http.head("/metrics").status_code == 200
        assert {keyed.http.get(keyed.url + path).status_code for path in guarded} == {401}
        with pytest.raises(openai.AuthenticationError):
            keyed.sdk.completions.create(model="", prompt="x")
        assert keyed.sdk.with_options(api_key="sesame").completions.create(model="", prompt="x").choices


def test_metrics_start_at_zero_follow_requests_and_are_documented(deploy):
    from prometheus_client.parser import text_string_to_metric_families

    cluster = deploy()
    families = list(text_string_to_metric_families(cluster.http.get("/metrics").text))
    samples = [sample for family in families for sample in family.samples]
    assert all({"worker", "role"} <= set(sample.labels) for sample in samples)
    assert {sample.name for sample in samples if sample.value} == {
        f"kvbaton:{name}" for name in ("kv_pages", "num_workers_ready", "num_weight_sets")
    } | {"vllm:cache_config_info"}
    manual = (ROOT / "docs/reference/metrics.md").read_text()
    assert not [family.name for family in families if f"`{family.name.removeprefix('kvbaton:')}" not in manual]
    stats = cluster.complete(body(30, 20))["stats"]
    expected = {"prompt_tokens_total": 30, "generation_tokens_total": 20, "time_to_first_token_seconds_count": 1}
    expected |= {f"request_{phase}_time_seconds_count": 1 for phase in ("queue", "prefill", "transfer", "decode")}
    assert 20 / 4 <= cluster.metric("step_time_seconds_count", "decode") <= 20
    assert cluster.metric("step_time_seconds_sum", "prefill") == pytest.approx(stats["prefill_ms"] / 1000, abs=1e-4)
    expected["spec_decode_num_accepted_tokens_total"] = stats["accepted_tokens"]
    assert {name: cluster.metric(name) for name in expected} == expected
