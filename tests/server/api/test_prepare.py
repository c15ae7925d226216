"""What each route makes of a body, before any worker sees it."""

import pytest

from kvbaton.server.api.anthropic.schema import MessagesRequest
from kvbaton.server.api.anthropic.translate import prepare_message
from kvbaton.server.api.generation.prepare import prepare_chat, prepare_completion
from kvbaton.server.api.generation.schema import ChatRequest, CompletionRequest
from kvbaton.server.api.http.body import validate_body
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.openai.schema import TokenizeRequest
from kvbaton.server.api.responses.schema import ResponsesRequest
from kvbaton.server.api.responses.translate import prepare_response
from kvbaton.server.api.sglang.schema import GenerateRequest
from kvbaton.server.api.sglang.translate import prepare_generate
from tests.support.chat_models import encode, model_for

CONTEXT = 1000
HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "now"}}]
ROUTES = {
    "completions": (CompletionRequest, prepare_completion, {"prompt": "Hi"}),
    "chat": (ChatRequest, prepare_chat, {"messages": HI}),
    "generate": (GenerateRequest, prepare_generate, {"text": "Hi"}),
    "responses": (ResponsesRequest, prepare_response, {"input": "Hi"}),
    "messages": (MessagesRequest, prepare_message, {"messages": HI, "max_tokens": 9}),
}


def prepare(route, **fields):
    kind, prepare_body, least = ROUTES[route]
    return prepare_body(validate_body(kind, least | fields), model_for("hermes"), CONTEXT)


def blamed(route, **fields):
    with pytest.raises(ApiError) as refusal:
        prepare(route, **fields)
    assert refusal.value.status == 400
    return refusal.value.param


def seeds(request):
    return [choice.params.seed for choice in request.choices]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("name", "value", "neutral"),
    [
        ("stop_regex", "a+", []),
        ("use_beam_search", True, False),
        ("structural_tag", '{"type": "structural_tag"}', ""),
        ("image_data", "cat.png", [None]),
        ("lora_path", "adapter", None),
        ("token_ids_logprob", [0], []),
        ("truncation", "auto", "disabled"),
        ("best_of", 3, 1),
        ("modalities", ["text", "audio"], ["text"]),
        ("include_reasoning", False, True),
        ("chat_template", "{{ 1 }}", ""),
        ("previous_response_id", "resp_1", None),
        ("context_management", {"edits": [{"type": "compact_20260112"}]}, {"edits": [{"type": "clear_thinking_2025"}]}),
        ("context_management", [{"type": "compaction"}], []),
        ("mcp_servers", [{"type": "url"}], []),
    ],
)
def test_every_route_refuses_what_it_would_drop_but_takes_a_neutral_value(route, name, value, neutral):
    assert blamed(route, **{name: value}) == name
    assert prepare(route, **{name: neutral}).choices[0].prompt == prepare(route).choices[0].prompt


@pytest.mark.parametrize(
    ("route", "fields", "path"),
    [
        ("completions", {"tools": TOOLS}, "tools"),
        ("completions", {"thinking_token_budget": 0}, "thinking_token_budget"),
        ("completions", {"structured_outputs": {"regexp": "a"}}, "structured_outputs.regexp"),
        ("completions", {"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ("completions", {f"junk{index}": 1 for index in range(100)} | {"stop_regex": "a"}, "stop_regex"),
        ("completions", {"bad_words": ["a"], "regex": "a"}, "bad_words"),
        ("chat", {"system": "Be brief"}, "system"),
        ("chat", {"echo": True}, "echo"),
        ("chat", {"web_search_options": {}}, "web_search_options"),
        ("generate", {"temperature": 0}, "temperature"),
        ("generate", {"sampling_params": {"max_tokens": 5}}, "sampling_params.max_tokens"),
        ("generate", {"sampling_params": {"custom_params": {"a": 1}}}, "sampling_params.custom_params"),
        ("responses", {"structured_outputs": {"regex": "a"}}, "structured_outputs"),
        ("messages", {"n": 2}, "n"),
    ],
)
def test_a_field_in_the_wrong_place_is_refused_by_its_path(route, fields, path):
    assert blamed(route, **fields) == path


def test_what_changes_nothing_is_listed():
    fields = {"user": "me", "service_tier": "flex", "length_penalty": 1.0, "max_new_tokens": 5, "unheard_of": 1}
    assert prepare("completions", max_tokens=5, grammar="", **fields).ignored_fields == list(fields)


def test_counting_tokens_refuses_only_what_would_change_them():
    validate_body(TokenizeRequest, {"messages": HI, "max_tokens": 5, "stop_regex": "a"})
    with pytest.raises(ApiError, match="--chat-template"):
        validate_body(TokenizeRequest, {"messages": HI, "chat_template": "{{ 1 }}"})


def test_neighbouring_seeds_share_no_choice_and_the_first_keeps_its_seed():
    by_request = [seeds(prepare("completions", seed=seed, n=128)) for seed in range(16)]
    assert [own[0] for own in by_request] == list(range(16))
    assert len({seed for own in by_request for seed in own}) == 16 * 128
    assert by_request[7][:8] == seeds(prepare("generate", sampling_params={"sampling_seed": 7, "n": 8}))
    assert all(0 <= seed < 2**53 for own in by_request for seed in own)


def test_equal_prompts_without_a_seed_are_sampled_independently():
    assert len(set(seeds(prepare("completions", prompt=["Hi"] * 4, n=2)))) == 8


@pytest.mark.parametrize("route", ROUTES)
def test_a_seed_of_minus_one_is_drawn(route):
    fields = {"sampling_params": {"sampling_seed": -1}} if route == "generate" else {"seed": -1}
    assert prepare(route, **fields).seed != prepare(route, **fields).seed


@pytest.mark.parametrize("route", ROUTES)
def test_extra_key_is_part_of_the_salt(route):
    def salt(cache_salt, extra_key):
        return prepare(route, cache_salt=cache_salt, extra_key=extra_key).cache_salt

    pairs = [("", ""), ("ab", ""), ("a", "b"), ("", "ab"), ("b", "a"), ("a", "c")]
    assert len({salt(*pair) for pair in pairs}) == len(pairs)
    assert (salt("ab", ""), salt("a", "b")) == ("ab", salt("a", "b"))
    assert blamed(route, cache_salt=salt("a", "b")) == "cache_salt"


@pytest.mark.parametrize("route", ["completions", "chat", "responses", "messages"])
def test_a_prompt_is_truncated_on_request(route):
    whole = prepare(route).choices[0].prompt
    assert prepare(route, truncate_prompt_tokens=1).choices[0].prompt == whole[-1:]
    assert prepare(route, truncate_prompt_tokens=1, truncation_side="right").choices[0].prompt == whole[:1]
    assert prepare(route, truncate_prompt_tokens=len(whole) + 1).choices[0].prompt == whole


def test_a_prompt_far_past_the_context_is_truncated_to_leave_room_for_the_answer():
    text = "word " * 20_000
    (choice,) = prepare("completions", prompt=text, max_tokens=100, truncate_prompt_tokens=-1).choices
    assert (choice.prompt, choice.params.max_tokens) == (encode(model_for("hermes"), text)[-900:], 100)
    assert blamed("completions", max_tokens=CONTEXT, truncate_prompt_tokens=-1) == "truncate_prompt_tokens"


def test_a_null_max_new_tokens_is_the_rest_of_the_context():
    assert prepare("generate").choices[0].params.max_tokens == 128
    assert prepare("generate", sampling_params={"max_new_tokens": None}).choices[0].params.max_tokens == CONTEXT - 2


@pytest.mark.parametrize("route", ["completions", "chat", "responses", "messages"])
@pytest.mark.parametrize("name", ["rid", "request_id"])
def test_a_client_names_its_request(route, name):
    assert prepare(route, **{name: "job1_0"}).prompt_ids == ["job1_0"]


@pytest.mark.parametrize(("given", "mode"), [("none", "none"), ("auto", "auto"), ("any", "required")])
def test_a_tool_choice_may_be_an_object_with_only_a_type(given, mode):
    as_object, as_string = (prepare("chat", tools=TOOLS, tool_choice=choice) for choice in ({"type": given}, mode))
    assert (as_object.grammar, list(as_object.chat.tools)) == (as_string.grammar, list(as_string.chat.tools))


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 5},
        {"thinking": {"type": "enabled", "budget_tokens": 5}},
        {"reasoning": {"max_tokens": 5}},
    ],
)
def test_a_thinking_budget_is_taken_under_each_of_its_names(fields):
    assert prepare("chat", **fields).choices[0].params.thinking_budget.num_tokens == 5
    assert prepare("chat", max_tokens=5, **fields).choices[0].params.thinking_budget is None


def test_choices_share_their_prompt_and_their_parameters():
    fields = {"allowed_token_ids": list(range(200)), "logit_bias": {"1": 1.0}}
    first, second, third, _ = prepare("completions", prompt=["a", "b"], n=2, **fields).choices
    assert first.prompt is second.prompt
    assert first.params.allowed_token_ids is third.params.allowed_token_ids
    assert first.params.logit_bias is third.params.logit_bias
