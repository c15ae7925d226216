"""OpenAI's request bodies, with their limits."""

from typing import Annotated, Any, Literal

from pydantic import Field

from kvbaton.server.api.body import Body, List
from kvbaton.server.api.openai.conversation_schema import AllowedToolsChoice, Conversation, Function, Message, Tool

MAX_CHOICES = 1024  # prompts times n
_INT64 = 2**63

Token = Annotated[int, Field(ge=0, strict=True)]
Stop = Annotated[str, Field(max_length=1024)]
Count = Annotated[int, Field(ge=0, lt=_INT64)]
Position = Annotated[int, Field(ge=-1, lt=_INT64)]  # -1 is the last
Alternatives = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Regex = Annotated[str, Field(min_length=1)]
Choices = Annotated[List[str], Field(min_length=1)]
Schema = dict[str, Any] | str  # a string holds it as JSON


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    schema_: dict[str, Any] = Field({}, alias="schema")
    name: Any = None  # these two change nothing: every schema is enforced
    strict: Any = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Body):
    """vLLM's."""

    json_: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Regex | None = None
    choice: Choices | None = None


class SamplingBody(Body):
    """The fields that every API has, under these names."""

    model: str = ""
    min_tokens: Count = 0
    temperature: float = Field(1.0, ge=0, le=1e6)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=_INT64)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-_INT64, lt=_INT64)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(1.0, ge=1e-3, le=1e3)
    logit_bias: dict[Count, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=4096)
    ignore_eos: bool = False
    stream: bool = False
    cache_salt: str = Field("", max_length=1024)


class GenerationBody(SamplingBody):
    max_tokens: Count | None = None
    n: int = Field(1, ge=1, le=128)
    allowed_token_ids: List[Token] | None = Field(None, min_length=1, max_length=16384)
    stop: Stop | Annotated[List[Stop], Field(max_length=64)] = Field([])
    stop_token_ids: List[Token] = Field([], max_length=1024)
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False  # SGLang's name for that
    skip_special_tokens: bool = True
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_draft_marks: bool = False
    return_routed_experts: bool = False
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    prompt_logprobs: Alternatives | None = None
    logprob_start_len: Position | List[Position] = 0  # the tokens after it are scored. A list is by prompt
    # At most one of these constrains the answer. After OpenAI's come vLLM's, and then SGLang's.
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: Regex | None = None
    guided_choice: Choices | None = None
    json_schema: Schema | None = None
    regex: Regex | None = None


class CompletionRequest(GenerationBody):
    prompt: str | List[Token] | List[str] | List[List[Token]]
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int | None = None
    suffix: str = ""
    add_special_tokens: bool = True


class ChatRequest(GenerationBody, Conversation):
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: Tool | AllowedToolsChoice | Literal["none", "auto", "required"] = "auto"
    function_call: Function | Literal["none", "auto"] = "auto"
    parallel_tool_calls: bool = True

    @property
    def uses_functions(self) -> bool:
        """Then the reply has `function_call` in place of `tool_calls`."""
        return bool(self.functions and not self.tools)


class TokenizeRequest(Conversation):
    messages: List[Message] = Field([], max_length=16384)
    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeRequest(Body):
    tokens: List[Token]
