"""OpenAI's request bodies, with their limits."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, model_validator

from kvbaton.server.api.body import Body

MAX_CHOICES = 1024  # prompts times n
_INT64 = 2**63

T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]
Token = Annotated[int, Field(ge=0, strict=True)]
Stop = Annotated[str, Field(max_length=1024)]
Count = Annotated[int, Field(ge=0, lt=_INT64)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    schema_: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationBody(Body):
    model: str = ""
    max_tokens: Count | None = None
    min_tokens: Count = 0
    n: int = Field(1, ge=1, le=128)
    temperature: float = Field(1.0, ge=0, le=1e6)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=_INT64)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-_INT64, lt=_INT64)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(1.0, ge=1e-3, le=1e3)
    logit_bias: dict[Count, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=4096)
    stop: Stop | Annotated[List[Stop], Field(max_length=64)] = Field([])
    stop_token_ids: List[Token] = Field([], max_length=1024)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str = Field("", max_length=1024)
    return_token_ids: bool = False
    return_draft_marks: bool = False


class CompletionRequest(GenerationBody):
    prompt: str | List[Token] | List[str] | List[List[Token]]
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int | None = None
    suffix: str = ""


class TextPart(Body):
    type: Literal["text"]
    text: str


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: List[TextPart] | str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: List[ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> "Message":
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("content is required")
        return self


class Function(Body):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class Conversation(Body):
    messages: List[Message] = Field(min_length=1, max_length=16384)
    tools: List[Tool] = Field([], max_length=512)
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatRequest(GenerationBody, Conversation):
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: Tool | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True


class TokenizeRequest(Conversation):
    messages: List[Message] = Field([], max_length=16384)
    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeRequest(Body):
    tokens: List[Token]
