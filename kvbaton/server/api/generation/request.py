"""What a client has asked for, in no dialect's terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.text.chat_parser import ChatParserConfig
from kvbaton.text.detokenizer import PromptText
from kvbaton.text.tokenizer import ModelTokenizer


class ChoiceRequest(NamedTuple):
    prompt: list[int]
    params: SequenceParams
    echo: PromptText | None  # what its text starts with; the choices of one prompt share it


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """Tokenised and checked. Each choice becomes one sequence."""

    tokenizer: ModelTokenizer
    choices: list[ChoiceRequest]  # those of one prompt are adjacent, share its list, and differ only in their seeds
    choices_per_prompt: int
    cache_salt: str
    stream: bool
    stop_strings: list[str]
    include_stop: bool  # what stopped the answer stays in its text
    skip_special_tokens: bool
    ignored_fields: Sequence[str] = ()
    prompt_ids: Sequence[str] = ()  # the client's own name for each prompt, if it gave any
    grammar_field: str = "response_format"  # the one to blame for a bad grammar
    chat: ChatParserConfig | None = None  # how to split a chat answer; None for plain text

    @property
    def seed(self) -> int:
        """Is the first choice's, from which the other choices of its prompt follow."""
        return self.choices[0].params.seed

    @property
    def grammar(self) -> str | None:
        """Every choice has the same."""
        return self.choices[0].params.grammar
