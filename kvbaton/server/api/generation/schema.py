"""Declares a completion and a chat request, with their limits.

They are in OpenAI's form, with the fields that vLLM and SGLang add. Every other dialect, and `LLM`,
is translated into one of the two.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from kvbaton.server.api.generation.conversation_schema import (
    MAX_TOOLS,
    ChatTool,
    ConversationBody,
    Function,
    ResponseFormat,
    TokenLimit,
)
from kvbaton.server.api.generation.field_table import refuse_unhonoured
from kvbaton.server.api.generation.salts import MAX_SALT_CHARS
from kvbaton.server.api.http.body import INT64_LIMIT, Body, List
from kvbaton.server.api.http.json_object import Json
from kvbaton.text.formats.conversation import ToolMode
from kvbaton.text.options import MAX_PRIORITY

MAX_CHOICES = 1024  # prompts times n

TokenId = Annotated[int, Field(ge=0, strict=True)]
StopString = Annotated[str, Field(max_length=1024)]
Count = Annotated[int, Field(ge=0, lt=INT64_LIMIT)]
Position = Annotated[int, Field(ge=-1, lt=INT64_LIMIT)]  # -1 is the last
NumTopLogprobs = Annotated[int, Field(ge=-1, lt=INT64_LIMIT)]  # -1 is all; --max-logprobs is the limit
Penalty = Annotated[float, Field(ge=-2, le=2)]
Regex = Annotated[str, Field(min_length=1)]
GuidedChoices = Annotated[List[str], Field(min_length=1)]
SchemaOrText = Json | str  # a string holds the schema as JSON
Salt = Annotated[str, Field(max_length=MAX_SALT_CHARS)]
RequestId = Annotated[str, Field(min_length=1, max_length=256)]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]
BadWord = Annotated[str, Field(min_length=1, max_length=128)]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class StructuredOutputs(Body):
    """Constrains the answer, as vLLM spells it."""

    json_: SchemaOrText | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Regex | None = None
    choice: GuidedChoices | None = None
    grammar: str = ""


class CheckedBody(Body):
    """Refuses a request for an answer if a field that it does not declare would change the answer."""

    priority: int | None = Field(None, ge=-MAX_PRIORITY, le=MAX_PRIORITY)

    @model_validator(mode="after")
    def _refuse_unhonoured(self) -> Self:
        honoured = self.model_fields_set & type(self).model_fields.keys()
        refuse_unhonoured(self.undeclared_fields(), honoured)
        return self


class SamplingBody(CheckedBody):
    """Has the fields that completions, chat, Responses and Messages all take under these names."""

    model: str = ""
    min_tokens: Count = 0
    temperature: float = Field(1.0, ge=0, le=1e6)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=INT64_LIMIT)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-INT64_LIMIT, lt=INT64_LIMIT)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(1.0, ge=1e-3, le=1e3)
    logit_bias: dict[Count, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=4096)
    ignore_eos: bool = False
    stream: bool = False
    bad_words: List[BadWord] = Field([], max_length=1024)
    truncate_prompt_tokens: TokenLimit | None = None  # -1 keeps as many as leave room for the answer
    truncation_side: Literal["left", "right"] = "left"  # the side that is cut off
    cache_salt: Salt = ""
    extra_key: Salt = ""  # SGLang's second salt
    # An administrator can abort the request by these ids, which are SGLang's and vLLM's.
    rid: RequestId | List[RequestId] | None = None  # a list has one for each prompt
    request_id: str = Field("", max_length=256)


class GenerationBody(SamplingBody):
    """Has the fields that a completion and a chat request share."""

    max_tokens: Count | None = None
    n: int = Field(1, ge=1, le=128)
    allowed_token_ids: List[TokenId] | None = Field(None, min_length=1, max_length=16384)
    stop: StopString | Annotated[List[StopString], Field(max_length=64)] = Field([])
    stop_token_ids: List[TokenId] = Field([], max_length=1024)
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False  # SGLang's name for `include_stop_str_in_output`
    skip_special_tokens: bool = True
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_draft_marks: bool = False
    return_routed_experts: bool = False
    logprobs_mode: LogprobsMode = "raw_logprobs"
    prompt_logprobs: NumTopLogprobs | None = None
    # The tokens after this position are scored. A list has a position for each prompt.
    logprob_start_len: Position | List[Position] = 0
    # At most one of these constrains the answer.
    # The first is OpenAI's. Then come vLLM's, SGLang's and llama.cpp's.
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: SchemaOrText | None = None
    guided_regex: Regex | None = None
    guided_choice: GuidedChoices | None = None
    guided_grammar: str = ""
    json_schema: SchemaOrText | None = None
    regex: Regex | None = None
    ebnf: str = ""
    grammar: str = ""


class CompletionRequest(GenerationBody):
    prompt: str | List[TokenId] | List[str] | List[List[TokenId]]
    echo: bool = False
    logprobs: NumTopLogprobs | None = None
    best_of: int | None = None
    suffix: str = ""
    add_special_tokens: bool = True


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: List[ChatTool] = Field(max_length=MAX_TOOLS)


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ModeChoice(Body):
    """Takes a mode of `tool_choice` in Anthropic's form, as clients of both APIs send it."""

    type: Literal["none", "auto", "required", "any"]


class ChatRequest(GenerationBody, ConversationBody):
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: NumTopLogprobs = 0
    thinking_token_budget: TokenLimit | None = None
    tool_choice: ChatTool | AllowedToolsChoice | ModeChoice | ToolMode = "auto"
    function_call: Function | Literal["none", "auto"] = "auto"
    parallel_tool_calls: bool = True

    @property
    def max_reasoning_tokens(self) -> int | None:
        """Is the thinking budget under vLLM's, Anthropic's or OpenRouter's name, or None for none."""
        budgets = self.thinking_token_budget, self.thinking.budget_tokens, self.reasoning.max_tokens
        for budget in budgets:
            if budget is not None and budget >= 0:
                return budget
        return None

    @property
    def tool_mode(self) -> ToolMode:
        choice = self.function_call if self.uses_functions else self.tool_choice
        mode = choice.type if isinstance(choice, ModeChoice) else choice
        if mode in ("required", "any"):
            return "required"
        return "none" if mode == "none" else "auto"

    @property
    def uses_functions(self) -> bool:
        """Says that only the older `functions` are offered. Then the reply has a `function_call`."""
        has_tools = self.tools or any(message.tools for message in self.messages)
        return bool(self.functions) and not has_tools
