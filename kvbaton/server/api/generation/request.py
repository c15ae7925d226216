"""Describes what a client has asked for, in no dialect's terms."""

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
    echo: PromptText | None  # the choice's text starts with this; a prompt's choices share it


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """Holds a request that has been tokenised and checked. Each choice becomes one sequence."""

    tokenizer: ModelTokenizer
    # The choices of one prompt are adjacent, share one list of tokens, and differ only in seed.
    choices: list[ChoiceRequest]
    choices_per_prompt: int
    cache_salt: str
    stream: bool
    stop_strings: list[str]
    include_stop: bool  # the stop string or stop token stays in the answer's text
    skip_special_tokens: bool
    ignored_fields: Sequence[str] = ()
    prompt_ids: Sequence[str] = ()  # the client's own name for each prompt, if it gave any
    grammar_field: str = "response_format"  # an error about the grammar names this field
    chat: ChatParserConfig | None = None  # how to split a chat answer; None for plain text

    @property
    def seed(self) -> int:
        """Is the first choice's seed, from which the seeds of that prompt's other choices follow."""
        return self.choices[0].params.seed

    @property
    def priority(self) -> int:
        """Is the priority that all the choices share. A lower one is more urgent."""
        return self.choices[0].params.priority

    @property
    def grammar(self) -> str | None:
        """Is the grammar that all the choices share."""
        return self.choices[0].params.grammar
