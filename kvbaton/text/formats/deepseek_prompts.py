"""Renders the prompts of DeepSeek-V3.2, V4 and V4.1, which ship a Python encoder and no Jinja template.

The layout is written here. The prose is DeepSeek's own and must match byte for byte, so it is read from the encoder's
string constants.
"""

import logging
from abc import ABC, abstractmethod
from dataclasses import replace
from itertools import groupby, zip_longest
from typing import Any, NamedTuple

from kvbaton.refusals import InputError
from kvbaton.text.formats.chat_format import Prompt
from kvbaton.text.formats.conversation import Conversation, Message, ToolJson, function_of, with_system_first
from kvbaton.text.formats.deepseek_v3 import special_token
from kvbaton.text.formats.dsml import DSML, DsmlCalls
from kvbaton.text.formats.efforts import is_thinking, nearest_effort
from kvbaton.text.formats.encoder_source import read_constants
from kvbaton.text.markup import END_THINK, THINK
from kvbaton.text.parsing.json_values import to_json

log = logging.getLogger(__name__)

BOS = special_token("begin of sentence")
EOS = special_token("end of sentence")
USER = special_token("User")
ASSISTANT = special_token("Assistant")
SYSTEM = special_token("System")
LATEST_REMINDER = special_token("latest_reminder")
_TURN_ROLES = ("user", "developer", "tool")
# V4.1's paragraph about tools has fields for the names of its tags, which are these constants of its encoder.
_TAG_NAME_CONSTANTS = {
    "tc_block_name": "tool_calls_block_name",
    "tool_call_tag_name": "tool_call_tag_name",
    "tool_parameter_tag_name": "tool_parameter_tag_name",
}


class _Entry(NamedTuple):
    message: Message
    late_system_messages: list[Message]  # which the client put between this message and its answer


class DeepSeekTemplate(ABC):
    """Has the layout that all these prompts share.

    A *turn* is a user's, developer's or tool's message. It is followed by a *cue*, the generation prompt that asks the
    assistant to answer, which ends in <think> or </think>.

    The prompt is the encoder's, except in two cases where the encoder would lose a client's instructions:

    - A system message between a turn and its answer goes before the cue. V3.2's encoder puts it after the cue, where
      the model takes it for its own words, and V4's leaves out the cue, so that the answer is empty.
    - A developer message of an earlier turn is kept in thinking mode too, where the encoders drop it.
    """

    encoder_file: str
    known_token = USER  # a checkpoint with neither this nor the encoder is taken to have another format
    tools_constant: str
    calls: DsmlCalls
    part_separator: str  # between the text parts of a message
    has_reminders: bool  # otherwise a `latest_reminder` is a system message

    def __init__(self, files: dict[str, bytes]) -> None:
        self._constants = read_constants(files, self.encoder_file)
        try:
            self._tools_block([])
        except ValueError as error:
            log.warning("%s; chat without tools still works", error)

    @abstractmethod
    def _is_thinking(self, variables: dict[str, Any]) -> bool:
        """Says whether the request is in thinking mode."""

    @abstractmethod
    def _first_thinking_index(self, conversation: Conversation, messages: list[Message]) -> int:
        """Returns the index of `messages` from which reasoning is kept, in thinking mode."""

    @abstractmethod
    def _write_turn(self, message: Message, previous: Message, following: Message | None) -> str:
        """Writes a user's, developer's or tool's message, with what it needs between these neighbours."""

    @abstractmethod
    def _cue(self, turn: Message, following: Message | None) -> str | None:
        """Returns what goes before the cue's last tag, or None if no cue goes between these two."""

    def _preamble(self, conversation: Conversation, thinks: bool) -> str:
        """Returns what follows BOS."""
        return ""

    def _entries(self, messages: list[Message]) -> list[_Entry]:
        return _with_late_system_messages(messages)

    def render(self, conversation: Conversation) -> Prompt:
        entries = self._entries(self._as_encoder_input(conversation))
        messages = [entry.message for entry in entries]
        thinks = self._is_thinking(conversation.variables)
        pieces = [BOS, self._preamble(conversation, thinks)]
        thinks_from = len(messages) + 1  # which no message and no cue reaches
        if thinks:
            thinks_from = self._first_thinking_index(conversation, messages)
        open_tag = None  # the last tag of a cue that nothing has answered yet
        for index, (message, late_messages) in enumerate(entries):
            following = messages[index + 1] if index + 1 < len(messages) else None
            if message.role == "system":
                pieces.append(self._write_system(message))
            elif message.role == "latest_reminder":
                pieces.append(LATEST_REMINDER + self._text(message))
            elif message.role == "assistant":
                is_continued = conversation.continue_final_message and following is None
                pieces.append(self._write_answer(message, thinks=index >= thinks_from))
                if not is_continued:
                    pieces.append(EOS)
                open_tag = None
            else:
                pieces.append(self._write_turn(message, messages[index - 1], following))
                pieces += [f"\n\n{self._write_system(late)}" for late in late_messages]
                cue = self._cue(message, following)
                open_tag = None
                if cue is not None and (following or conversation.add_generation_prompt):
                    open_tag = THINK if index + 1 >= thinks_from else END_THINK
                    pieces.append(cue + open_tag)
        if conversation.add_generation_prompt and open_tag is None and messages[-1].role != "assistant":
            open_tag = THINK if thinks else END_THINK
            pieces.append(ASSISTANT + open_tag)
        return Prompt("".join(pieces), in_reasoning=open_tag == THINK)

    def _as_encoder_input(self, conversation: Conversation) -> list[Message]:
        """The encoders read tools and the response format from messages, so the request's go on the first."""
        messages = []
        for message in conversation.messages:
            becomes_system = message.role == "latest_reminder" and not self.has_reminders
            messages.append(replace(message, role="system") if becomes_system else message)
        first, *others = with_system_first(messages)
        tools = [*conversation.tools, *first.tools]
        response_format = conversation.response_format or first.response_format
        return [replace(first, tools=tools, response_format=response_format), *others]

    def _text(self, message: Message) -> str:
        return message.text(self.part_separator)

    def _write_system(self, message: Message) -> str:
        return self._text(message) + self._write_instructions(message)

    def _write_instructions(self, message: Message) -> str:
        """Writes the tools and the response format that a system or developer message has."""
        text = ""
        if message.tools:
            text += "\n\n" + self._tools_block(message.tools)
        if message.response_format:
            # A checkpoint without its encoder still shows the schema, though without DeepSeek's sentence.
            template = str(self._constants.get("response_format_template", "{schema}"))
            text += "\n\n" + template.replace("{schema}", to_json(message.response_format))
        return text

    def _write_answer(self, message: Message, thinks: bool) -> str:
        reasoning = (message.reasoning or "") + END_THINK if thinks else ""
        calls = f"\n\n{self.calls.write_calls(message.calls)}" if message.calls else ""
        return reasoning + self._text(message) + calls

    def _tools_block(self, tools: list[ToolJson]) -> str:
        template = self._constants.get(self.tools_constant)
        if not isinstance(template, str):
            raise InputError(f"tools need {self.tools_constant} from {self.encoder_file}, which this checkpoint lacks")
        try:
            return template.format(
                dsml_token=DSML,
                thinking_start_token=THINK,
                thinking_end_token=END_THINK,
                tool_schemas="\n".join(to_json(function_of(tool)) for tool in tools),
                **{name: self._constants.get(constant, "") for name, constant in _TAG_NAME_CONSTANTS.items()},
            )
        except (LookupError, AttributeError, ValueError) as error:
            raise InputError(f"{self.tools_constant} in {self.encoder_file} has an unknown field: {error}") from None


def _with_late_system_messages(messages: list[Message]) -> list[_Entry]:
    """Pairs each message with the system messages that stand between it and its answer, which leave the list."""
    runs = [list(run) for _, run in groupby(messages, key=lambda message: message.role == "system")]
    entries: list[_Entry] = []
    for run, next_run in zip_longest(runs, runs[1:]):
        follows_turn = bool(entries) and entries[-1].message.role in _TURN_ROLES
        precedes_answer = next_run is None or next_run[0].role not in _TURN_ROLES
        if run[0].role == "system" and follows_turn and precedes_answer:
            entries[-1].late_system_messages.extend(run)
        else:
            entries += [_Entry(message, []) for message in run]
    return entries


def _after_last(messages: list[Message], *roles: str) -> int:
    """Returns the index after the last message that has one of the roles, or 0 if none has."""
    indices = (index for index, message in enumerate(messages) if message.role in roles)
    return max(indices, default=-1) + 1


class DeepSeekV32Template(DeepSeekTemplate):
    """Puts tool results in a block of their own, and keeps only the reasoning after the user's last message."""

    encoder_file = "encoding/encoding_dsv32.py"
    tools_constant = "TOOLS_SYSTEM_TEMPLATE"
    calls = DsmlCalls("function_calls")
    part_separator = "\n"
    has_reminders = False

    def _is_thinking(self, variables: dict[str, Any]) -> bool:
        return bool(variables.get("thinking") or variables.get("enable_thinking"))

    def _first_thinking_index(self, conversation: Conversation, messages: list[Message]) -> int:
        return _after_last(messages, "user", "developer")

    def _write_turn(self, message: Message, previous: Message, following: Message | None) -> str:
        text = self._text(message)
        if message.role == "user":
            return USER + text
        if message.role == "developer":
            return f"{USER}{self._write_instructions(message)}\n\n# The user's message is: {text}"
        opening = "" if previous.role == "tool" else "\n\n<function_results>"
        closing = "" if following and following.role == "tool" else "\n</function_results>"
        return f"{opening}\n<result>{text}</result>{closing}"

    def _cue(self, turn: Message, following: Message | None) -> str | None:
        if turn.role != "tool":
            return ASSISTANT
        return None if following and following.role == "tool" else "\n\n"


class DeepSeekV4Template(DeepSeekTemplate):
    """Puts tool results in the user's turn, and keeps all the reasoning if the conversation has tools."""

    encoder_file = "encoding/encoding_dsv4.py"
    tools_constant = "TOOLS_TEMPLATE"
    calls = DsmlCalls("tool_calls")
    part_separator = "\n\n"
    has_reminders = True

    def _is_thinking(self, variables: dict[str, Any]) -> bool:
        """V4 thinks unless it is told not to, as in DeepSeek's API."""
        return is_thinking(variables)

    def _first_thinking_index(self, conversation: Conversation, messages: list[Message]) -> int:
        has_tools = bool(conversation.tools) or any(message.tools for message in conversation.messages)
        if has_tools or not conversation.variables.get("drop_thinking", True):
            return 0
        return _after_last(messages, *_TURN_ROLES)

    def _write_turn(self, message: Message, previous: Message, following: Message | None) -> str:
        text = self._text(message)
        if message.role == "developer":
            return USER + text + self._write_instructions(message)
        opening = "\n\n" if previous.role in ("user", "tool") else USER
        return opening + (text if message.role == "user" else f"<tool_result>{text}</tool_result>")

    def _cue(self, turn: Message, following: Message | None) -> str | None:
        return ASSISTANT if following is None or following.role in ("assistant", "latest_reminder") else None

    def _preamble(self, conversation: Conversation, thinks: bool) -> str:
        """Returns the paragraph for `reasoning_effort`. V4's first encoder has one for `max` alone, not a table."""
        if not thinks:
            return ""
        effort = str(conversation.variables.get("reasoning_effort"))
        if effort == "xhigh":
            effort = "max"
        paragraphs = self._constants.get("REASONING_EFFORT_PROMPTS")
        if not isinstance(paragraphs, dict):
            paragraphs = {"max": self._constants.get("REASONING_EFFORT_MAX", "")}
        return str(paragraphs.get(effort, ""))


def _begins_with_instructions(conversation: Conversation) -> bool:
    return any(message.role in ("system", "developer") for message in conversation.messages[:1])


class DeepSeekV41Template(DeepSeekV4Template):
    """Has a token for system messages, which are turns wherever they stand, and states the effort as a number.

    The encoder has no developer role, so such a message is written as a system message. Within this class, every system
    message after the first has that role, which makes it a turn.
    """

    encoder_file = "encoding/encoding.py"
    calls = DsmlCalls("calls", "tool_calls", space=" ")

    def _as_encoder_input(self, conversation: Conversation) -> list[Message]:
        messages = list(conversation.messages)
        if _begins_with_instructions(conversation):
            messages[0] = replace(messages[0], role="system")
        return super()._as_encoder_input(replace(conversation, messages=messages))

    def _entries(self, messages: list[Message]) -> list[_Entry]:
        first, *others = messages
        turns = [replace(message, role="developer") if message.role == "system" else message for message in others]
        return [_Entry(message, []) for message in (first, *turns)]

    def _write_turn(self, message: Message, previous: Message, following: Message | None) -> str:
        if message.role == "developer":
            return SYSTEM + self._write_system(message)
        return super()._write_turn(message, previous, following)

    def _preamble(self, conversation: Conversation, thinks: bool) -> str:
        if thinks:
            # A checkpoint without its encoder still states the number, though without DeepSeek's explanation.
            template = str(self._constants.get("REASONING_EFFORT_TEMPLATE", "Reasoning Effort: {budget}\n\n"))
            return SYSTEM + template.replace("{budget}", str(self._budget(conversation.variables)))
        has_system_text = _begins_with_instructions(conversation) or conversation.tools or conversation.response_format
        return SYSTEM if has_system_text else ""

    def _budget(self, variables: dict[str, Any]) -> int:
        """Returns the effort, from 1 to 100. The numbers for its names differ between releases of the encoder."""
        budgets = self._constants.get("REASONING_EFFORT_MAPPINGS")
        if not isinstance(budgets, dict):
            budgets = {"low": 50, "high": 75, "max": 100}
        effort = variables.get("reasoning_effort")
        name = str(self._constants.get("DEFAULT_REASONING_EFFORT", "high") if effort is None else effort)
        budget = str(budgets.get(name) or budgets.get(nearest_effort(name)) or name)
        if budget not in map(str, range(1, 101)):
            raise InputError(f"this model's reasoning_effort is {', '.join(budgets)} or a number from 1 to 100")
        return int(budget)
