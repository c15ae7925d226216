"""An agent's history becomes a prompt, whatever its SDK puts in it. These need no server."""

import json
import re
import typing

import pytest
from anthropic.types import ContentBlockParam, beta
from openai.types.beta.beta_response_input_item_param import BetaResponseInputItemParam
from openai.types.responses import ResponseInputItemParam, ToolParam

from kvbaton.server.api.anthropic.schema import MessagesRequest
from kvbaton.server.api.anthropic.translate import prepare_message
from kvbaton.server.api.generation.prepare import prepare_chat
from kvbaton.server.api.generation.schema import ChatRequest
from kvbaton.server.api.http.body import validate_body
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.responses.schema import ResponsesRequest
from kvbaton.server.api.responses.translate import prepare_response
from tests.support import chat_models, forced
from tests.support.sdk_examples import examples, members, strings
from tests.text.test_prompts import deepseek_model

BEFORE = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
AFTER = [{"role": "user", "content": "Go on."}]
TEXT_KEYS = {
    *("text", "refusal", "thinking", "content", "input", "output", "result", "title", "snippet", "context"),
    *("stdout", "stderr", "logs", "code", "command", "commands", "diff", "path", "queries", "query", "current_time"),
}
OPAQUE_KEYS = {"encrypted_content", "encrypted_stdout", "signature", "image_url", "audio_url", "file_data"}
# Under these keys are tools' definitions, and notes on a text that is itself shown.
NOT_SAID = ("tools", "tool", "tool_changes", "annotations", "citations", "logprobs", "environment")


class Prompt(typing.NamedTuple):
    text: str
    ignored: list[str]
    grammar: str | None

    @property
    def tools(self):
        """As `forced.TEMPLATE` lists them."""
        listed = re.search(r"<\|start\|>tools\n(.*)\nCall one", self.text, re.S)
        return {tool["name"]: tool for tool in map(json.loads, listed[1].splitlines())} if listed else {}


def prompt_of(prepare, body, model):
    model = model or chat_models.model(template=forced.TEMPLATE)
    request = prepare(body, model, 1 << 16)
    text = b"".join(map(model.token_bytes, request.choices[0].prompt)).decode()
    return Prompt(text, list(request.ignored_fields), request.grammar)


def responses(*items, model=None, **fields):
    body = validate_body(ResponsesRequest, {"input": [*BEFORE, *items, *AFTER]} | fields)
    return prompt_of(prepare_response, body, model)


def messages(*turns, model=None, **fields):
    body = validate_body(MessagesRequest, {"messages": [*BEFORE, *turns, *AFTER], "max_tokens": 1} | fields)
    return prompt_of(prepare_message, body, model)


def check_shown(example, prompt):
    """Its text is in the prompt unless the reply says that some was left out. No media or cipher ever is."""
    said = [(key, text) for key, text in strings(example, NOT_SAID) if re.fullmatch(rf"{key}_\d+", text)]
    assert not [text for key, text in said if key in OPAQUE_KEYS and text in prompt.text], example
    missing = [text for key, text in said if key in TEXT_KEYS and text not in prompt.text]
    assert not missing or (prompt.ignored and "left out" in prompt.text), (example, prompt.text)


def each(*unions):
    kinds = [kind for union in unions for kind in members(union) if "ItemReference" not in kind.__name__]
    return pytest.mark.parametrize("kind", kinds, ids=lambda kind: kind.__name__)


@each(ResponseInputItemParam, BetaResponseInputItemParam)
def test_responses_takes_every_item_of_the_sdk_and_shows_its_text(kind):
    for item in examples(kind):
        prompt = responses(item)
        if not (item.get("type") == "reasoning" and item.get("content")):  # then its summary is not needed
            check_shown(item, prompt)


@pytest.mark.parametrize("role", ["user", "assistant"])
@each(ContentBlockParam, beta.BetaContentBlockParam)
def test_messages_takes_every_block_of_the_sdk_and_shows_its_text(kind, role):
    for block in examples(kind):
        check_shown(block, messages({"role": role, "content": [block]}))


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4"])
def test_deepseeks_formats_take_every_item_and_block_too(model_type):
    model = deepseek_model(model_type)
    for kind in members(BetaResponseInputItemParam):
        if "ItemReference" not in kind.__name__:
            assert "Go on." in responses(examples(kind)[0], model=model).text
    for kind in members(beta.BetaContentBlockParam):
        assert "Go on." in messages({"role": "assistant", "content": examples(kind)[:1]}, model=model).text


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4"])
def test_instructions_never_run_into_the_next_message(model_type):
    model, question = deepseek_model(model_type), {"role": "user", "content": "Q"}
    developer = {"role": "developer", "content": "D"}
    chat = validate_body(ChatRequest, {"messages": [{"role": "system", "content": "S"}, developer, question]})
    prompt = responses(instructions="S", input=[developer, question], model=model)
    assert prompt == prompt_of(prepare_chat, chat, model) and "SD" not in prompt.text
    assert (
        "S\n\nT" in responses(instructions="S", input=[{"role": "system", "content": "T"}, question], model=model).text
    )


def test_messages_takes_every_system_turn_of_the_sdk():
    for turn in examples(beta.BetaSystemMessageParam):
        check_shown(turn, messages(turn))


def test_responses_offers_every_tool_of_the_sdk_or_lists_it_as_ignored():
    offered = set()
    for tool in examples(ToolParam):
        prompt = responses(tools=[tool])
        assert bool(prompt.tools) != ("tools[0]" in prompt.ignored), tool
        offered |= {tool["type"]} if prompt.tools else set()
    assert offered == {"function", "custom", "namespace", "apply_patch", "shell", "local_shell", "tool_search"}


def test_the_patch_tool_asks_for_the_hunk_header_that_clients_parse():
    description = responses(tools=[{"type": "apply_patch"}]).tools["apply_patch"]["description"]
    assert "starts with a line that is @@" in description


def function(name, **fields):
    return {"type": "function", "name": name, **fields}


def test_responses_offers_the_tools_that_its_history_adds():
    search = {"type": "tool_search", "execution": "client"}
    declared = [search, function("now"), function("later", defer_loading=True)]
    assert list(responses(tools=declared).tools) == ["tool_search", "now"]
    assert list(responses(tools=[{"type": "tool_search"}, *declared[1:]]).tools) == ["now", "later"]  # nobody searches
    wiki = {"type": "namespace", "name": "wiki", "description": "", "tools": [function("read", defer_loading=True)]}
    prompt = responses(
        {"type": "additional_tools", "role": "developer", "tools": [function("added"), {"type": "web_search"}]},
        {"type": "tool_search_call", "call_id": "1", "execution": "client", "arguments": {"query": "wiki"}},
        {"type": "tool_search_output", "call_id": "1", "tools": [wiki, declared[2]]},
        tools=declared,
    )
    assert list(prompt.tools) == ["tool_search", "now", "later", "added", "wiki.read"]
    assert forced.call("tool_search", query="wiki") in prompt.text and "called: wiki.read, later" in prompt.text
    assert "input[2].tools[1]" in prompt.ignored


def test_a_configuration_update_changes_the_tools_the_effort_and_the_format():
    def update(**fields):
        return {"type": "configuration_update", **fields}

    def tools_after(*changes):
        return list(responses(*(update(tools=change) for change in changes), tools=[a, b]).tools)

    a, b, c = map(function, "abc")
    assert tools_after({"remove": [a], "add": [{"definition": c}]}) == ["b", "c"]
    assert tools_after({"remove": [a]}, {"add": [{"reference": a}]}) == ["a", "b"]
    assert tools_after({"replace": [{"reference": b}, {"definition": {"type": "shell"}}]}) == ["b", "shell"]
    assert tools_after({"replace": []}) == []
    wiki = {"type": "namespace", "name": "wiki", "tools": [a, b]}
    changes = {"add": [{"definition": wiki}]}, {"remove": [wiki]}, {"add": [{"reference": b | {"namespace": "wiki"}}]}
    assert tools_after(*changes) == ["a", "b", "wiki.b"]
    assert responses(update(reasoning={"effort": "high"}), reasoning={"effort": "none"}).text.endswith("<think>")
    as_json = {"format": {"type": "json_schema", "schema": {"const": "banana"}}}
    assert "banana" in responses(update(text=as_json)).grammar
    assert responses(update(text={"format": {"type": "text"}}), text=as_json).grammar is None


def test_a_hosted_call_is_a_call_with_its_result():
    item = {
        "type": "mcp_call",
        "id": "1",
        "server_label": "tides",
        "name": "table",
        "arguments": "{}",
        "output": "Six.",
    }
    written = forced.call("mcp", server_label="tides", name="table", arguments="{}")
    assert f"{written}<|end|><|start|>tool\noutput: Six.<|end|>" in responses(item).text


def test_an_image_is_refused_in_a_first_turn_and_is_a_note_once_there_is_a_history():
    for ask, field, kind in (responses, "input", "input_image"), (messages, "messages", "image"):
        turn = {"role": "user", "content": [{"type": kind}]}
        with pytest.raises(ApiError, match="reads only text") as refusal:
            ask(**{field: [turn]})
        assert refusal.value.param == f"{field}[0].content[0].type"
        prompt = ask(**{field: [*BEFORE, turn]})
        assert f"[{kind} left out" in prompt.text and prompt.ignored == [f"{field}[2].content[0]"]


def test_a_text_document_and_a_search_result_are_shown_even_in_a_first_turn():
    document = {"type": "document", "title": "Tides", "source": {"type": "text", "data": "High at six.\nLow at noon."}}
    found = {"type": "search_result", "source": "wiki", "title": "Moon", "content": [{"type": "text", "text": "Full."}]}
    prompt = messages(messages=[{"role": "user", "content": [document, found]}])
    lines = ["type: document", "title: Tides", "High at six.", "Low at noon."]
    lines += ["type: search_result", "source: wiki", "title: Moon", "Full."]
    assert "\n".join(lines) in prompt.text and prompt.ignored == []


def tool(name, **fields):
    return {"name": name, "input_schema": {"type": "object"}, **fields}


def result(content, **fields):
    return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": content, **fields}]}


def test_messages_offers_the_tools_that_its_history_adds_or_finds():
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}

    def tools_after(*turns):
        return list(messages(*turns, tools=[tool("now"), tool("later", defer_loading=True)]).tools)

    assert tools_after() == ["now"]
    assert tools_after(change("addition", type="tool_reference", name="later")) == ["now", "later"]
    assert tools_after(result([{"type": "tool_reference", "tool_name": "later"}])) == ["now", "later"]
    assert tools_after(change("addition", type="tool_definition", definition=tool("new"))) == ["now", "new"]
    assert tools_after(change("removal", type="tool_reference", name="now")) == []
    assert messages(tools=[tool("a", input_examples=[{"b": "é"}])]).tools["a"]["description"].endswith('{"b": "é"}')


@pytest.mark.parametrize("failure", [{"is_error": True}, {"status": "failed"}], ids=str)
def test_the_model_is_told_that_a_call_failed(failure):
    assert "tool\n[error]\nNo such file<" in messages(result("No such file", **failure)).text
    assert "tool\nNo such file<" in messages(result("No such file", is_error=False)).text


def test_a_servers_result_ends_the_assistants_message():
    page = {"type": "web_search_result", "title": "Tides", "url": "u", "encrypted_content": "secret"}
    blocks = [
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "tide"}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": [page]},
    ]
    turn = {"role": "assistant", "content": [*blocks, {"type": "text", "text": "At six."}]}
    shown = "<|end|><|start|>tool\ntype: web_search_result\ntitle: Tides\nurl: u<|end|><|start|>assistant\n"
    assert f"{forced.call('web_search', query='tide')}{shown}At six.<|end|>" in messages(turn).text
    for num_blocks in 1, 2:  # a paused turn is sent back as it is
        paused = messages(messages=[BEFORE[0], {"role": "assistant", "content": blocks[:num_blocks]}])
        assert "web_search" in paused.text


def test_a_summary_replaces_the_turns_before_it():
    def compacted(content):
        return messages({"role": "assistant", "content": [{"type": "compaction", "content": content}]}, system="S").text

    assert compacted("We met.").startswith(
        "<|start|>system\nS<|end|><|start|>user\nWe met.<|end|><|start|>user\nGo on."
    )
    assert "Hello." in compacted(None)


def test_a_system_turn_can_be_for_one_turn_and_can_set_the_effort():
    turn = {"role": "system", "content": "It is Monday.", "clear_at": "next_user_message"}
    assert "Monday" in messages(messages=[BEFORE[0], turn]).text and "Monday" not in messages(turn).text
    assert messages({"role": "system", "output_config": {"effort": "high"}}).text.endswith("<think>")
