"""The messages and tools of OpenAI's chat request, with their limits."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ModelWrapValidatorHandler, PrivateAttr, field_validator, model_validator

from kvbaton.refusals import InputError
from kvbaton.server.api.generation.media import TEXT_PART_TYPES, TextPartType
from kvbaton.server.api.http.body import Body, List

MAX_TOOLS = 512
MAX_MESSAGES = 16384

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


class VerbatimBody(Body):
    """An object that the model is shown as the client wrote it, with every key and in the client's order."""

    _written: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_written(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        body = validate(given)
        if isinstance(given, dict):
            body._written = given
        return body

    @property
    def written(self) -> dict[str, Any]:
        return self._written


class Function(VerbatimBody):
    model_config = ConfigDict(extra="ignore")  # unknown keys reach the model, so they are not listed as ignored

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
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
    """A tool that takes one free text in place of arguments."""

    type: Literal["custom"]
    custom: Custom

    @property
    def name(self) -> str:
        return self.custom.name


class JsonSchema(Body):
    schema_: dict[str, Any] = Field({}, alias="schema")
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
    """A part that no served model can read, such as an image, a sound or a file."""

    type: str = Field(max_length=64)

    @field_validator("type")
    @classmethod
    def _is_not_text(cls, kind: str) -> str:
        """Without this, a text part that lacks its text would pass for media."""
        if kind in (*TEXT_PART_TYPES, "thinking", "refusal"):
            raise InputError(f"a part of type {kind} needs its text")
        return kind


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = "{}"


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


class ChatMessage(Body):
    role: Literal["system", "developer", "latest_reminder", "user", "assistant", "tool", "function"]
    content: List[TextPart | ThinkingPart | RefusalPart | MediaPart] | str = ""
    name: str | None = None
    refusal: str = ""
    reasoning_content: str | None = None
    reasoning: Any = None  # the same, in vLLM's name. Other servers have objects here.
    tool_calls: List[FunctionToolCall | CustomToolCall] | None = None
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None
    # These three are DeepSeek's.
    prefix: bool = False  # the answer continues this message, if it is the last
    tools: List[FunctionTool | CustomTool] = Field([], max_length=MAX_TOOLS)
    response_format: ResponseFormat | None = None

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
    """The switch of DeepSeek's and GLM's own APIs."""

    type: Literal["enabled", "disabled", "adaptive"] | None = None
    budget_tokens: int | None = Field(default=None, ge=-1, lt=2**63)
    clear_thinking: bool | None = None  # GLM's: false keeps the reasoning of earlier turns in the prompt


class Reasoning(Body):
    """The switch as the Responses API and OpenRouter spell it."""

    effort: str | None = Field(default=None, max_length=32)
    enabled: bool | None = None
    max_tokens: int | None = Field(default=None, ge=-1, lt=2**63)


class ConversationBody(Body):
    messages: List[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: List[FunctionTool | CustomTool] = Field([], max_length=MAX_TOOLS)
    functions: List[Function] = Field([], max_length=MAX_TOOLS)  # the form before `tools`
    response_format: ResponseFormat | None = None
    reasoning_effort: str | None = Field(None, max_length=32)
    reasoning: Reasoning = Reasoning()
    thinking: Thinking = Thinking()
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False
