"""OpenAI's request bodies, with their limits."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from kvbaton.server.api.generation.conversation_schema import (
    MAX_TOOLS,
    ConversationBody,
    CustomTool,
    Function,
    FunctionTool,
    ResponseFormat,
)
from kvbaton.server.api.generation.field_table import refuse_unhonoured
from kvbaton.server.api.generation.salts import MAX_SALT_CHARS
from kvbaton.server.api.http.body import Body, List

MAX_CHOICES = 1024  # prompts times n
_INT64 = 2**63

Token = Annotated[int, Field(ge=0, strict=True)]
Stop = Annotated[str, Field(max_length=1024)]
Count = Annotated[int, Field(ge=0, lt=_INT64)]
Position = Annotated[int, Field(ge=-1, lt=_INT64)]  # -1 is the last
Limit = Annotated[int, Field(ge=-1, lt=_INT64)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Regex = Annotated[str, Field(min_length=1)]
Choices = Annotated[List[str], Field(min_length=1)]
Schema = dict[str, Any] | str  # a string holds it as JSON
Salt = Annotated[str, Field(max_length=MAX_SALT_CHARS)]
Rid = Annotated[str, Field(min_length=1, max_length=256)]
BadWord = Annotated[str, Field(min_length=1, max_length=128)]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class StructuredOutputs(Body):
    """vLLM's."""

    json_: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Regex | None = None
    choice: Choices | None = None
    grammar: str = ""


class CheckedBody(Body):
    """A request for an answer. It is refused if a field that it does not declare would change that answer."""

    @model_validator(mode="after")
    def _refuse_unhonoured(self) -> Self:
        refuse_unhonoured(self.undeclared_fields(), honoured=self.model_fields_set & type(self).model_fields.keys())
        return self


class SamplingBody(CheckedBody):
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
    bad_words: List[BadWord] = Field([], max_length=1024)
    truncate_prompt_tokens: Limit | None = None  # -1 keeps as many as leave room for the answer
    truncation_side: Literal["left", "right"] = "left"  # the side that is cut off
    cache_salt: Salt = ""
    extra_key: Salt = ""  # SGLang's second salt
    rid: Rid | List[Rid] | None = None  # SGLang's name by which to abort it. A list is by prompt
    request_id: str = Field("", max_length=256)  # vLLM's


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
    # At most one of these constrains the answer. After OpenAI's come vLLM's, SGLang's and llama.cpp's.
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: Regex | None = None
    guided_choice: Choices | None = None
    guided_grammar: str = ""
    json_schema: Schema | None = None
    regex: Regex | None = None
    ebnf: str = ""
    grammar: str = ""


class CompletionRequest(GenerationBody):
    prompt: str | List[Token] | List[str] | List[List[Token]]
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int | None = None
    suffix: str = ""
    add_special_tokens: bool = True


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: List[FunctionTool | CustomTool] = Field(max_length=MAX_TOOLS)


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ModeChoice(Body):
    """Clients that also speak Anthropic's API write `tool_choice`'s modes in its form."""

    type: Literal["none", "auto", "required", "any"]


class ChatRequest(GenerationBody, ConversationBody):
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    thinking_token_budget: Limit | None = None
    tool_choice: FunctionTool | CustomTool | AllowedToolsChoice | ModeChoice | Literal["none", "auto", "required"] = (
        "auto"
    )
    function_call: Function | Literal["none", "auto"] = "auto"
    parallel_tool_calls: bool = True

    @property
    def max_reasoning_tokens(self) -> int | None:
        """Is None for no limit. vLLM, Anthropic and OpenRouter each have a name for it."""
        spellings = (self.thinking_token_budget, self.thinking.budget_tokens, self.reasoning.max_tokens)
        return next((budget for budget in spellings if budget is not None and budget >= 0), None)

    @property
    def uses_functions(self) -> bool:
        """Then the reply has `function_call` in place of `tool_calls`."""
        return bool(self.functions and not self.tools and not any(message.tools for message in self.messages))
