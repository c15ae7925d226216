"""Fields that steer sampling, on a deployment that drafts, against workers that do not."""

import json
import re

import jsonschema
import pytest

from tests.server.api.test_api import CITY, schema
from tests.support.deploy import body

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
GBNF = 'root ::= "[" item ("," item){2} "]"\nitem ::= [a-c]{2} | "(" item ")"'
LARK = 'start: "[" item "," item "," item "]"\nitem: /[a-c]{2}/ | "(" item ")"'


def ids(api, text):
    return api.complete({"prompt": text}, "/tokenize")["tokens"]


def test_each_choice_reports_a_seed_that_repeats_it_alone(pair):
    def sample(**more):
        return pair.complete(body(10, 20, temperature=3, **more))["choices"]

    first, second = sample(seed=7, n=8), sample(seed=8, n=8)
    assert len({tuple(choice["token_ids"]) for choice in first + second}) == 16
    assert sample(seed=7) == first[:1]
    assert sample(seed=first[5]["seed"]) == [first[5] | {"index": 0}]

    chat = {"messages": HELLO, "max_tokens": 20, "temperature": 3}
    _, other = pair.complete(chat | {"n": 2}, CHAT)["choices"]
    assert pair.complete(chat | {"seed": other["seed"]}, CHAT)["choices"] == [other | {"index": 0}]

    def generate(**more):
        params = {"max_new_tokens": 20, "temperature": 3} | more
        return pair.complete({"text": "Hi", "sampling_params": params}, "/generate")

    _, other = generate(n=2)
    assert generate(sampling_seed=other["meta_info"]["seed"])["output_ids"] == other["output_ids"]


@pytest.mark.parametrize(
    "fields",
    [{"structured_outputs": {"grammar": GBNF}}, {"guided_grammar": LARK}, {"grammar": GBNF}, {"ebnf": GBNF}],
    ids=min,
)
def test_a_grammar_is_enforced_under_each_of_its_names(pair, fields):
    choice = pair.complete(body(10, 200, temperature=3, **fields))["choices"][0]
    message = pair.complete({"messages": HELLO, "seed": 1} | fields, CHAT)["choices"][0]["message"]
    for text in choice["text"], message["content"]:
        assert re.fullmatch(r"\[[a-c]{2},[a-c]{2},[a-c]{2}\]", re.sub("[()]", "", text))
        assert text.count("(") == text.count(")")


def test_generate_takes_a_grammar_and_a_bad_one_names_its_field(pair):
    reply = pair.complete({"text": "Hi", "sampling_params": {"ebnf": 'root ::= "yes" | "no"'}}, "/generate")
    assert reply["text"] in ("yes", "no")
    error = pair.http.post("/v1/completions", json=body(5, grammar="start: missing")).json()["error"]
    assert error["param"] == "grammar" and "missing" in error["message"]
    assert "look-around" in pair.http.post("/v1/completions", json=body(5, regex="(?!a)b")).json()["error"]["message"]


@pytest.mark.parametrize("limit", [1, 200])
def test_structured_output_inside_draft_runs(pair, references, limit):
    requests = [body(n, limit, response_format=schema(CITY)) for n in range(5, 15)]
    replies = references().check(pair, requests)
    references(speculative_algorithm="none").check(pair, requests, replies, drafts=False)
    for reply in replies:
        (choice,) = reply["choices"]
        if limit == 1:
            assert (choice["text"], choice["finish_reason"]) == ("{", "length")
        else:
            jsonschema.validate(json.loads(choice["text"]), CITY)
            assert (choice["finish_reason"], reply["stats"]["accepted_tokens"] > 0) == ("stop", True)


def test_bad_words_are_never_written_whatever_is_drafted(pair, references):
    request = body(5, 60, temperature=5, logit_bias=dict.fromkeys(ids(pair, "abcdefgh"), 100))
    free = pair.complete(request)["choices"][0]["text"]
    words = [free[10:12], free[30:33], free[50]]
    requests = [request | {"bad_words": words, "seed": request["seed"] + step} for step in range(6)]
    replies = references(speculative_algorithm="none").check(pair, requests, drafts=False)
    assert sum(reply["stats"]["accepted_tokens"] for reply in replies)
    texts = [reply["choices"][0]["text"] for reply in replies]
    assert all(len(text) == 60 and not any(word in text for word in words) for text in texts)
    assert set("".join(texts)) == set("abcdefgh") - {free[50]}


@pytest.mark.parametrize("constraint", [{}, {"regex": "[0-9]{3}"}])
def test_a_thinking_budget_ends_the_reasoning_at_any_offset_of_a_draft_run(pair, constraint):
    request = {"messages": HELLO, "enable_thinking": True, "max_tokens": 30, "seed": 1, "temperature": 2} | constraint
    request["logit_bias"] = dict.fromkeys(ids(pair, "abcdefgh"), 60)
    endless = pair.complete(request, CHAT)["choices"][0]["message"]["reasoning"]
    assert len(endless) == 30
    for budget in range(9):
        message = pair.complete(request | {"thinking_token_budget": budget}, CHAT)["choices"][0]["message"]
        assert message.get("reasoning", "") == endless[:budget]
        assert re.fullmatch(constraint.get("regex", f"[a-h]{{{29 - budget}}}"), message["content"])


def test_requests_that_differ_in_extra_key_share_no_page(pair):
    def cached(key):
        return pair.complete(body(100, 1, extra_key=key))["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("tenant a"), cached("tenant b"), cached("tenant a") >= 96] == [0, 0, True]
