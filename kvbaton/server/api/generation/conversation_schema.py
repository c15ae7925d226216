"""Declares the messages and tools of a chat request, in OpenAI's form, with their limits."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, PrivateAttr, field_validator, model_validator
from pydantic.functional_validators import ModelWrapValidatorHandler

from kvbaton.refusals import InputError
from kvbaton.server.api.generation.media import TEXT_PART_TYPES, TextPartType
from kvbaton.server.api.http.body import INT64_LIMIT, Body, List
from kvbaton.server.api.http.json_object import Json
from kvbaton.text.formats.conversation import ToolMode

MAX_TOOLS = 512
MAX_MESSAGES = 16384

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
TokenLimit = Annotated[int, Field(ge=-1, lt=INT64_LIMIT)]  # each field gives -1 its own meaning
Effort = Annotated[str, Field(max_length=32)]


class VerbatimBody(Body):
    """Keeps an object as the client wrote it, since the model is shown every key in that order."""

    _written: Json = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_written(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        body = validate(given)
        if isinstance(given, dict):
            body._written = given
        return body

    @property
    def written(self) -> Json:
        return self._written


class Function(VerbatimBody):
    # Unknown keys reach the model, so they are not listed as ignored.
    model_config = ConfigDict(extra="ignore")

    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class FunctionTool(VerbatimBody):
    model_config = ConfigDict(extra="ignore")

    type: Literal["function"] = "function"
    function: Function

    @property
    def name(self) -> str:
        return self.function.name


class CustomGrammar(Body):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomFormat(Body):
    type: Literal["text", "grammar"] = "text"
    grammar: CustomGrammar = CustomGrammar()


class Custom(Body):
    name: ToolName
    description: str | None = None
    format: CustomFormat = CustomFormat()


class CustomTool(Body):
    """Takes one free text in place of arguments."""

    type: Literal["custom"]
    custom: Custom

    @property
    def name(self) -> str:
        return self.custom.name


ChatTool = FunctionTool | CustomTool


class JsonSchema(Body):
    schema_: Json = Field({}, alias="schema")
    name: Any = None
    description: Any = None
    strict: Any = None  # every schema is enforced, whatever this says


class ResponseFormat(VerbatimBody):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class TextPart(Body):
    type: TextPartType
    text: str


class ThinkingPart(Body):
    type: Literal["thinking"]
    thinking: str


class RefusalPart(Body):
    type: Literal["refusal"]
    refusal: str


class MediaPart(Body):
    """Stands for a part that no served model can read, such as an image, a sound or a file."""

    type: str = Field(max_length=64)

    @field_validator("type")
    @classmethod
    def _is_not_text(cls, kind: str) -> str:
        """Keeps a text part that lacks its text from passing for media."""
        if kind in (*TEXT_PART_TYPES, "thinking", "refusal"):
            raise InputError(f"a part of type {kind} needs its text")
        return kind


ContentPart = TextPart | ThinkingPart | RefusalPart | MediaPart


class CalledFunction(Body):
    name: str
    arguments: str | Json = "{}"


class FunctionToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class CalledCustomTool(Body):
    name: str
    input: str


class CustomToolCall(Body):
    id: str = ""
    type: Literal["custom"]
    custom: CalledCustomTool


ChatToolCall = FunctionToolCall | CustomToolCall


class ChatMessage(Body):
    role: Literal["system", "developer", "latest_reminder", "user", "assistant", "tool", "function"]
    content: List[ContentPart] | str = ""
    name: str | None = None
    refusal: str = ""
    reasoning_content: str | None = None
    reasoning: Any = None  # vLLM's name for `reasoning_content`; other servers put objects here
    tool_calls: List[ChatToolCall] | None = None
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None
    # These three are DeepSeek's.
    prefix: bool = False  # the answer continues this message, if it is the last
    tools: List[ChatTool] = Field([], max_length=MAX_TOOLS)
    response_format: ResponseFormat | None = None

    @property
    def parts(self) -> list[ContentPart]:
        """Is empty if the content is one string."""
        return [] if isinstance(self.content, str) else self.content

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        has_instructions = bool(self.tools or self.response_format)
        if has_instructions and self.role not in ("system", "developer"):
            raise InputError("only a system or developer message may have tools or response_format")
        if self.prefix and self.role != "assistant":
            raise InputError("only an assistant message may have prefix")
        needs_content = self.role not in ("assistant", "function") and not has_instructions
        if needs_content and "content" not in self.model_fields_set:
            raise InputError("content is required")
        return self


class Thinking(Body):
    """Switches reasoning on or off, as DeepSeek's and GLM's own APIs spell it."""

    type: Literal["enabled", "disabled", "adaptive"] | None = None
    budget_tokens: TokenLimit | None = None
    # This is GLM's. False keeps the reasoning of earlier turns in the prompt.
    clear_thinking: bool | None = None


class Reasoning(Body):
    """Switches reasoning on or off, as the Responses API and OpenRouter spell it."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: TokenLimit | None = None


class ConversationBody(Body):
    """Has the fields from which a chat's prompt is rendered."""

    messages: List[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: List[ChatTool] = Field([], max_length=MAX_TOOLS)
    functions: List[Function] = Field([], max_length=MAX_TOOLS)  # the older form of `tools`
    response_format: ResponseFormat | None = None
    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    thinking: Thinking = Thinking()
    enable_thinking: bool | None = None
    chat_template_kwargs: Json = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def tool_mode(self) -> ToolMode:
        """Is the request's `tool_choice` where that is just a mode, for a format that states it in the prompt."""
        return "auto"
