"""A `ChatFormat` renders a conversation as one model's prompt, and says how to parse and constrain the answer."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import count, groupby
from typing import Any, NamedTuple, Protocol

from tokenizers import Tokenizer

from kvbaton.text.chat_parser import ChatParserConfig
from kvbaton.text.control_tokens import ControlTokens
from kvbaton.text.formats.calls import CallFormat, Tool
from kvbaton.text.formats.conversation import INSTRUCTION_ROLES, Conversation, Message, ToolCall
from kvbaton.text.grammars import GAP, Lark
from kvbaton.text.markup import Markup
from kvbaton.text.schemas.limits import check_tool_limits
from kvbaton.text.schemas.patterns import drop_unsupported_patterns
from kvbaton.text.schemas.tree import close_objects, drop_huge_bounds
from kvbaton.text.schemas.values import ANY_TEXT


class Prompt(NamedTuple):
    text: str  # with the clients' control tokens escaped
    in_reasoning: bool  # the prompt has opened the reasoning, so the answer starts inside it


class Template(Protocol):
    def render(self, conversation: Conversation) -> Prompt:
        """Raises InputError for a conversation that the model cannot take."""


@dataclass(frozen=True)
class AnswerRules:
    """Says what one request allows in its answer."""

    in_reasoning: bool = False
    tools: Sequence[Tool] = ()  # those that may be called
    must_call: bool = False
    single_call: bool = False
    hides_tools: bool = False  # the prompt has other tools, which may not be called
    content_rule: str | None = None  # such as `grammars.json_rule` gives


class _MatchedCall(NamedTuple):
    position: int  # among the calls of its message
    prompt_id: str  # the id that the prompt gives it


class ChatFormat:
    def __init__(
        self, template: Template, calls: CallFormat, backend: Tokenizer, default_variables: dict[str, Any]
    ) -> None:
        self._template = template
        self._default_variables = _with_both_spellings(default_variables)
        self._calls = calls
        self.tags = calls.tags
        self._markup_tokens = (*self.tags.tokens, *calls.tokens)
        self._added_ids = {token.content: id for id, token in backend.get_added_tokens_decoder().items()}
        self.control_tokens = ControlTokens(backend, self._markup_tokens)

    def render(self, conversation: Conversation) -> Prompt:
        escape = self.control_tokens.escape
        conversation = replace(
            conversation,
            messages=[self._escaped(message) for message in self._with_results_matched(conversation.messages)],
            tools=escape(conversation.tools),
            response_format=escape(conversation.response_format),
            variables=self._default_variables | _with_both_spellings(escape(conversation.variables)),
            add_generation_prompt=conversation.add_generation_prompt and not conversation.continue_final_message,
        )
        if conversation.continue_final_message:
            return self._continue_final_message(conversation)
        return self._template.render(conversation)

    def parser_config(self, rules: AnswerRules) -> ChatParserConfig:
        return ChatParserConfig(
            self._markup(rules),
            self._calls,
            in_reasoning=rules.in_reasoning,
            tools={tool.name: tool for tool in rules.tools},
            single_call=rules.single_call,
            content_or_calls=rules.content_rule is not None,
        )

    def grammar(self, rules: AnswerRules) -> str | None:
        """Returns the answer's grammar, or None if the answer is free.

        The grammar has the shape that `ChatParser` reads, and never constrains the reasoning.
        """
        has_strict_tool = any(tool.strict for tool in rules.tools)
        if not (rules.content_rule or rules.must_call or rules.hides_tools or has_strict_tool):
            return None
        tags = self.tags
        lark = Lark(self._markup(rules))
        has_free_text = not rules.must_call and not rules.content_rule
        answers = []
        if rules.content_rule and not rules.must_call:
            answers.append(f"{lark.rule(rules.content_rule)} {lark.optional(tags.content_close)}")
        text_then_calls = None
        if rules.tools:
            opening = self._calls.openings[0]
            calls = self._calls.calls_rule(lark, _as_enforced(rules), rules.single_call)
            text_then_calls = f"{lark.between('', ANY_TEXT, opening)} {calls}"
            if has_free_text:
                answers += [ANY_TEXT, text_then_calls]
            else:
                answers.append(f"{lark.optional(tags.content_close)} {GAP} {lark.literal(opening)} {calls}")
            if has_free_text and lark.markup.has_token_in(tags.content_close):  # otherwise the free text covers it
                answers.append(f"{lark.between('', ANY_TEXT, tags.content_close)} ({lark.literal(opening)} {calls})?")
        ending = lark.optional(tags.answer_close)
        answer = lark.rule(f"({' | '.join(answers)}) {ending}")
        may_open_reasoning = has_free_text and lark.markup.has_token_in(tags.think_open)
        if not (rules.in_reasoning or may_open_reasoning):
            return lark.grammar(answer)

        endings = [f"{lark.between('', ANY_TEXT, tags.think_close)} {lark.optional(tags.content_open)} {answer}"]
        if text_then_calls:  # some models call a tool without closing their reasoning
            endings.append(f"{text_then_calls} {ending}")
        from_reasoning = lark.rule(" | ".join(endings))
        if rules.in_reasoning:
            return lark.grammar(from_reasoning)
        return lark.grammar(f"{answer} | {lark.literal(tags.think_open)} {from_reasoning}")

    def _markup(self, rules: AnswerRules) -> Markup:
        return Markup(self._markup_tokens if rules.tools else self.tags.tokens, self._added_ids)

    def _escaped(self, message: Message) -> Message:
        """Escapes the control tokens in a message.

        Instructions and answers keep their markup tokens. A system prompt may teach the markup, and a client may send
        an answer back with the markup in it. But where the same tokens frame the messages, they could forge one.
        """
        escape = self.control_tokens.escape
        keeps_markup = message.role in (*INSTRUCTION_ROLES, "assistant") and not self.tags.frames_content
        keep = self._markup_tokens if keeps_markup else ()
        return Message(
            message.role,
            content=self._escaped_content(message, keep),
            name=escape(message.name),
            reasoning=escape(message.reasoning),
            calls=[ToolCall(*map(escape, call)) for call in message.calls],
            call_id=escape(message.call_id),
            tools=escape(message.tools),
            response_format=escape(message.response_format),
        )

    def _escaped_content(self, message: Message, keep: Collection[str]) -> Any:
        """A template may trim parts and join them. Parts that would then spell a control token become one text."""
        escape = self.control_tokens.escape
        if isinstance(message.content, str):
            return escape(message.content, keep)
        parts = [escape(part, keep) for part in message.content]
        joined = "".join(part.strip() for part in parts)
        if escape(joined, keep) == joined:
            return parts
        return escape(message.text(separator=""), keep)

    def _with_results_matched(self, messages: list[Message]) -> Iterator[Message]:
        """Gives calls and their results the ids that the model expects, and puts results in their calls' order.

        The order matters because most formats pair a result with its call by position.
        """
        indices = count()
        last_calls: dict[str | None, _MatchedCall] = {}  # by the client's id
        for are_results, run in groupby(messages, key=lambda message: message.role == "tool"):
            if are_results:
                yield from _matched_results(list(run), last_calls)
                continue
            for message in run:
                calls = [call._replace(id=self._calls.call_id(call, next(indices))) for call in message.calls]
                if calls:
                    last_calls = {
                        given.id: _MatchedCall(position, calls[position].id)
                        for position, given in enumerate(message.calls)
                    }
                yield replace(message, calls=calls)

    def _continue_final_message(self, conversation: Conversation) -> Prompt:
        """A template would close or drop reasoning that is still open, so that is added to the prompt here."""
        final = conversation.messages[-1]
        if final.role != "assistant" or final.calls:
            return self._template.render(conversation)
        text = final.text(separator="")
        think_open = self.tags.think_open
        is_closed = self.tags.think_close in text
        if final.reasoning and not text:
            cue = self._thinking_cue(conversation)
            opening = "" if cue.in_reasoning else think_open
            return Prompt(cue.text + opening + final.reasoning, in_reasoning=True)
        if not text.lstrip().startswith(think_open):
            return self._template.render(conversation)
        if is_closed:
            with suppress(ValueError):  # transformers finds no place to go on from if the template rewrites the tags
                return self._template.render(conversation)
        cue = self._thinking_cue(conversation)
        before_tag = cue.text.rpartition(think_open)[0] if cue.text.rstrip().endswith(think_open) else cue.text
        return Prompt(before_tag + text, in_reasoning=not is_closed)

    def _thinking_cue(self, conversation: Conversation) -> Prompt:
        """Renders the prompt that asks for the last message, with thinking on."""
        request = replace(
            conversation,
            messages=conversation.messages[:-1],
            variables=conversation.variables | {"thinking": True, "enable_thinking": True},
            add_generation_prompt=True,
            continue_final_message=False,
        )
        return self._template.render(request)


def _matched_results(results: list[Message], calls: dict[str | None, _MatchedCall]) -> Iterator[Message]:
    """Sorts results by their calls. A result that answers none of `calls` comes last, and keeps its id."""
    unknown = _MatchedCall(position=len(calls), prompt_id="")
    for result in sorted(results, key=lambda result: calls.get(result.call_id, unknown).position):
        call = calls.get(result.call_id, unknown)
        yield replace(result, call_id=call.prompt_id or result.call_id)


def _with_both_spellings(variables: dict[str, object]) -> dict[str, object]:
    """DeepSeek's templates read `thinking`, and GLM's and Qwen's `enable_thinking`. Either one sets the other."""
    given = [variables[name] for name in ("thinking", "enable_thinking") if name in variables]
    if not given:
        return variables
    return {"thinking": any(given), "enable_thinking": any(given)} | variables


def _as_enforced(rules: AnswerRules) -> list[Tool]:
    """Returns the tools with the schemas that the grammar enforces.

    A call that is neither forced nor strict may have any arguments.
    """
    enforced = {tool.name for tool in rules.tools if tool.strict or rules.must_call}
    check_tool_limits([tool.schema for tool in rules.tools if tool.name in enforced])
    tools = []
    for tool in rules.tools:
        schema = deepcopy(tool.schema) if tool.name in enforced else {}
        close_objects(schema)
        if not tool.strict:
            drop_huge_bounds(schema)
            drop_unsupported_patterns(schema)
        tools.append(Tool(tool.name, schema, tool.strict))
    return tools
