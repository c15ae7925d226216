"""What holds in chat, Responses and Messages alike, through the openai and anthropic SDKs."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import jsonschema
import openai
import pydantic
import pytest

from kvbaton.server.api.generation.reply import KEEP_ALIVE_S
from tests.server.api.routers import another_router
from tests.support.deploy import Forced, until
from tests.support.dialects import DIALECTS, Chat, Messages, Responses, anthropic_sdk, openai_sdk
from tests.support.forced import call

each_dialect = pytest.mark.parametrize("dialect", DIALECTS)
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": HI},
    "/v1/messages": {"messages": HI, "max_tokens": 50},
}
TOOLS = {
    "weather": {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}},
    "now": {"type": "object", "properties": {}},
}
AWKWARD = 'Zürich "世界"\n\\ \u2028\n\ndata: [DONE]'


class Forecast(pydantic.BaseModel):
    city: str
    days: int


def script_a_tool_loop(forced):
    calls = call("weather", city=AWKWARD, days=2) + call("now")
    forced.script.add("Rain?", "I should look.</think>Let me see.", calls)
    forced.script.add("12:30", "Enough.</think>No rain at half past twelve.")


def run_a_tool_loop(forced, dialect, stream, **extra):
    talk = dialect(forced, "Rain?", tools=TOOLS, thinking=True)
    first = talk.ask(stream, **extra)
    talk.give("dry", "12:30")
    return first, talk.ask(stream, **extra)


@whole_and_streamed
@each_dialect
def test_a_tool_loop(forced, dialect, stream):
    script_a_tool_loop(forced)
    first, second = run_a_tool_loop(forced, dialect, stream, cache_salt=f"{dialect.__name__} {stream}")
    assert (first.reasoning, first.text, first.finish) == ("I should look.", "Let me see.", "tool_calls")
    calls = [(name, json.loads(arguments)) for name, arguments in first.calls]
    assert calls == [("weather", {"city": AWKWARD, "days": 2}), ("now", {})]
    assert (second.text, second.calls, second.finish) == ("No rain at half past twelve.", [], "stop")
    assert len("Enough.") <= second.reasoning_tokens <= len("Enough.") + 1  # with or without its closing token
    # The second prompt holds the first answer just as the model wrote it, so its pages are used again.
    assert first.cached_tokens == 0
    assert second.cached_tokens > first.prompt_tokens + first.completion_tokens - forced.options["page_size"] - 2
    assert forced.script.prompts()[-1].endswith("dry<|end|><|start|>tool\n12:30<|end|><|start|>assistant\n<think>")


def test_every_dialect_makes_the_same_prompts_and_reports_the_same_answers(forced):
    script_a_tool_loop(forced)
    loops = [run_a_tool_loop(forced, dialect, stream) for dialect in DIALECTS for stream in (False, True)]
    assert loops == [loops[0]] * 6
    assert forced.script.prompts() == forced.script.prompts()[:2] * 6


def test_every_dialect_samples_the_same_tokens(pair):
    sampling = {"temperature": 2.5, "top_p": 0.97, "top_k": 90, "presence_penalty": 0.4, "ignore_eos": True}

    def ask(dialect, stream, seed):
        return dialect(pair, "Say anything.", tools=TOOLS).ask(stream, max_tokens=80, seed=seed, **sampling)

    answers = [ask(dialect, stream, seed=5) for dialect in DIALECTS for stream in (False, True)]
    assert answers == [answers[0]] * 6
    assert len({(answer.stats["drafted_tokens"], answer.stats["accepted_tokens"]) for answer in answers}) == 1
    assert ask(Responses, False, seed=6) == ask(Messages, False, seed=6) != answers[0]


@whole_and_streamed
@each_dialect
def test_a_cut_call_is_not_reported_as_whole_and_the_conversation_goes_on(forced, dialect, stream):
    written = call("weather", days=2, city="Llanfairpwllgwyngyll")
    forced.script.add("Rain?", written)
    forced.script.add("unreadable", "Sorry.")
    talk = dialect(forced, "Rain?", tools=TOOLS)
    cut = talk.ask(stream, max_tokens=written.index("pwll"))
    assert (cut.finish, [name for name, _ in cut.calls]) == ("length", ["weather"])
    if dialect is Responses:
        assert talk.history[-1].status == "incomplete"
    if dialect is Messages:
        assert talk.history[-1]["content"][0].input == {"days": 2}
    talk.give("unreadable")
    assert talk.ask(stream).text == "Sorry."


def test_each_sdk_parses_structured_output_which_a_grammar_enforces(forced):
    openai_client, anthropic_client = openai_sdk(forced.url), anthropic_sdk(forced.url)

    def chat():
        reply = openai_client.chat.completions.parse(model="", messages=HI, response_format=Forecast)
        return reply.choices[0].message.parsed

    def responses():
        return openai_client.responses.parse(model="", input="Hi", text_format=Forecast).output_parsed

    def messages():
        return anthropic_client.messages.parse(
            model="", messages=HI, max_tokens=99, output_format=Forecast
        ).parsed_output

    forced.script.add("Hi", '{"city": "Oslo", "days": 3}')
    assert chat() == responses() == messages() == Forecast(city="Oslo", days=3)
    forced.script.add("Hi", '{"city": 4')
    for ask, field in (chat, "response_format"), (responses, "text.format"), (messages, "output_config.format"):
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match=f"{field}: the grammar forbids"):
            ask()


@whole_and_streamed
def test_parse_runs_a_tool_loop_that_ends_in_structured_output(forced, stream):
    forced.script.add("Hi", call("Forecast", city="Oslo", days=3))
    forced.script.add("dry", '{"city": "Bergen", "days": 1}')
    completions, history = openai_sdk(forced.url).chat.completions, list(HI)
    options = {"model": "", "tools": [openai.pydantic_function_tool(Forecast)], "response_format": Forecast}

    def ask():
        if not stream:
            return completions.parse(messages=history, **options).choices[0].message
        with completions.stream(messages=history, **options) as events:
            return events.get_final_completion().choices[0].message

    first = ask()
    assert first.tool_calls[0].function.parsed_arguments == Forecast(city="Oslo", days=3)
    history += [first, {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "dry"}]
    assert ask().parsed == Forecast(city="Bergen", days=1)


@each_dialect
def test_an_error_in_the_middle_of_a_stream_is_raised_by_the_sdk(forced, dialect):
    forced.script.add("Hi", "Some thought, so that the stream has begun.</think>This is no call.")
    talk = dialect(forced, "Hi", tools=TOOLS, thinking=True)
    with pytest.raises((openai.APIError, anthropic.APIError), match="tools: the grammar forbids"):
        talk.ask(stream=True, must_call=True)
    assert len(talk.events) > 10


def test_killing_the_decode_worker_in_the_middle_of_a_call_changes_no_byte_of_it(tmp_path):
    """Each dialect streams two calls at once: a scripted one under `auto`, and one that the model samples."""
    words = {"type": "array", "items": {"type": "string", "maxLength": 6}, "minItems": 16, "maxItems": 16}
    tools = {"save": {"type": "object", "properties": {"words": words}, "required": ["words"]}}
    cases = {"Scripted": {}, "Sampled": {"must_call": True, "seed": 3, "temperature": 2}}
    with Forced(tmp_path) as cluster:
        cluster.script.add("Scripted", call("save", words=[AWKWARD] * 8))
        wanted = {question: Chat(cluster, question, tools=tools).ask(False, **cases[question]) for question in cases}
        assert {answer.finish for answer in wanted.values()} == {"tool_calls"}
        jsonschema.validate(json.loads(wanted["Sampled"].calls[0].arguments), tools["save"])

        def replace_the_worker():
            cluster.decode.kill()
            cluster.decode.set(untraced=True)
            cluster.decode.start()

        all_in_a_call = threading.Barrier(2 * len(DIALECTS), action=replace_the_worker, timeout=120)

        def ask(dialect, question):
            talk, pieces = dialect(cluster, question, tools=tools), []
            talk.on_arguments = lambda piece: pieces.append(piece) or (len(pieces) == 20 and all_in_a_call.wait())
            return talk.ask(True, **cases[question])

        cluster.decode.set(untraced=True, step_delay=0.1)
        with ThreadPoolExecutor(all_in_a_call.parties) as threads:
            asked = [(q, threads.submit(ask, dialect, q)) for dialect in DIALECTS for q in cases]
        for question, future in asked:
            assert (future.result(), future.result().stats["migrations"]) == (wanted[question], 1)
        cluster.wait_clean()


def test_keep_alives_cover_a_long_prefill_and_are_no_part_of_the_answer(forced):
    forced.script.add("", "Here.")
    signs = {"/v1/chat/completions": b": keep-alive\n\n", "/v1/responses": b"in_progress", "/v1/messages": b"ping"}
    all_alive = threading.Barrier(len(signs), action=forced.prefill.set, timeout=60)

    def read(path):
        request = BODIES[path] | {"stream": True, "cache_salt": f"slow {path}"}
        with forced.http.stream("POST", path, json=request) as response:
            pieces = response.iter_bytes()
            first = next(pieces)
            all_alive.wait()
            return first, b"".join(pieces)

    forced.prefill.set(hold_steps=True)
    try:
        with ThreadPoolExecutor(2 * len(signs)) as threads:
            talks = [dialect(forced, f"Slow, in {dialect.__name__}") for dialect in DIALECTS]
            answers = [threads.submit(talk.ask, stream=True, cache_salt="slow") for talk in talks]
            until(lambda: forced.workers("decode")[0]["running"] == len(talks))
            began = time.monotonic()
            streams = dict(zip(signs, threads.map(read, signs), strict=True))
    finally:
        forced.prefill.set()
    assert time.monotonic() - began >= KEEP_ALIVE_S
    for path, (first, rest) in streams.items():
        assert signs[path] in first and b'"H"' not in first and b'"H"' in rest
    assert [answer.result().text for answer in answers] == ["Here."] * 3


@pytest.fixture
def guarded(forced):
    with another_router(forced, api_key="sesame") as api:
        yield api


def test_the_key_works_in_either_header_and_its_refusal_has_the_dialects_shape(guarded):
    request = {"model": "", "messages": HI, "max_tokens": 1}
    assert anthropic_sdk(guarded.url, "sesame").messages.create(**request).usage.output_tokens == 1
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        anthropic_sdk(guarded.url, "wrong").messages.create(**request)
    assert anthropic.types.ErrorResponse.model_validate(refusal.value.body).error.type == "authentication_error"
    with pytest.raises(openai.AuthenticationError) as refusal:
        openai_sdk(guarded.url, "wrong").responses.create(model="", input="Hi")
    assert refusal.value.code == "invalid_api_key"
    both = {"Authorization": "Bearer sesame", "x-api-key": "left over from another provider"}
    assert guarded.http.post("/v1/messages/count_tokens", json=request, headers=both).status_code == 200
