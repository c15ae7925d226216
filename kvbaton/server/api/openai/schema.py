"""Request bodies, and their limits. Unknown fields are ignored, and null means the default."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json

from kvbaton.server.api.errors import ApiError

BODY_BYTES = 8 << 20
MOST_CHOICES = 1024  # prompts times n
_MOST_CONTAINERS = 100_000
_INT64 = 2**63

T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]
Token = Annotated[int, Field(ge=0, strict=True)]
Stop = Annotated[str, Field(max_length=1024)]
Count = Annotated[int, Field(ge=0, lt=_INT64)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    schema_: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Generation(Body):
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
    stop: Stop | Annotated[List[Stop], Field(max_length=64)] = []
    stop_token_ids: List[Token] = Field([], max_length=1024)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str = Field("", max_length=1024)
    return_token_ids: bool = False
    return_draft_marks: bool = False


class CompletionRequest(Generation):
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
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatRequest(Generation, Conversation):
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


B = TypeVar("B", bound=Body)


def _path(error: ErrorDetails, given: Any) -> str:
    """The field that an error is about. pydantic's location also names the members of unions, which are left out."""
    path = ""
    for step in error["loc"]:
        if isinstance(given, list) and isinstance(step, int):
            path, given = f"{path}[{step}]", given[step]
        elif isinstance(given, dict) and step in given:
            path, given = f"{path}.{str(step)[:64]}", given[step]
    absent = f".{error['loc'][-1]}" if error["type"] == "missing" else ""
    return (path if path.endswith(absent) else path + absent).lstrip(".")


def parse_body(kind: type[B], body: bytes) -> B:
    if body.count(b"[") + body.count(b"{") > _MOST_CONTAINERS:  # building them would hold the GIL for seconds
        raise ApiError(400, f"the body may have at most {_MOST_CONTAINERS} opening brackets and braces")
    try:  # this parser also refuses lone surrogates, and nesting past 200
        given = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ApiError(400, "the body must be a JSON object")
    try:
        return kind.model_validate(given)
    except ValidationError as failure:
        errors = failure.errors(include_url=False, include_input=False)
        # Of a union's members, the one that got furthest has the most to say.
        related = [error for error in errors if error["loc"][:1] == errors[0]["loc"][:1]]
        worst = max(related, key=lambda e: (not e["type"].endswith("_type"), len(e["loc"])))
        raise ApiError(400, worst["msg"], _path(worst, given)) from None
