"""Stores the logprobs that wait to be sent, and limits how many one request may keep."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

from kvbaton.engine.scheduler.sequence import LogprobEntry
from kvbaton.server.api.generation.request import ChoiceRequest
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.http.json_object import Json
from kvbaton.text.request_rules import WHOLE_VOCABULARY
from kvbaton.text.tokenizer import ModelTokenizer

MAX_KEPT_LOGPROBS = 1 << 24
# So many may wait for a slow reader as Python objects, which take about 110 bytes each.
MAX_UNREAD_LOGPROBS = 1 << 21


def num_alternatives(asked: int, tokenizer: ModelTokenizer, field: str) -> int:
    """Returns how many alternatives a field asks for, or refuses more than `--max-logprobs`."""
    limit = tokenizer.request_rules.max_logprobs
    if limit == WHOLE_VOCABULARY:
        limit = tokenizer.vocab_size
    count = tokenizer.vocab_size if asked == WHOLE_VOCABULARY else asked
    if count > limit:
        raise ApiError(
            400, f"asks for {count} alternatives, and may ask for at most {limit} (see --max-logprobs)", field
        )
    return count


def check_kept_logprobs(count: int) -> None:
    if count > MAX_KEPT_LOGPROBS:
        message = (
            f"a reply may hold at most {MAX_KEPT_LOGPROBS} logprobs, "
            "counting every choice and alternative; ask for fewer, or stream the answer"
        )
        raise ApiError(400, message, "logprobs")


class TokenLogprob(NamedTuple):
    token: int
    logprob: LogprobEntry | None  # the first token of a prompt has none
    text_offset: int


class LogprobTable:
    """Stores a list of `TokenLogprob` in flat arrays, so a logprob takes 12 bytes and not 110.

    A token's row has its own logprob first, and then its alternatives. Here token 7 has no logprob,
    and token 9 has the alternatives 4 and 9:

        tokens    7    9
        sizes     0    3
        ids            9     4     9
        values         -1.5  -0.5  -1.5
    """

    def __init__(self) -> None:
        self._tokens = array("I")
        self._text_offsets = array("Q")
        self._sizes = array("I")
        self._ranks = array("I")
        self._ids = array("I")
        self._values = array("d")

    @property
    def num_logprobs(self) -> int:
        return len(self._values)

    def __len__(self) -> int:
        return len(self._tokens)

    def __iter__(self) -> Iterator[TokenLogprob]:
        start = 0
        rows = zip(self._tokens, self._text_offsets, self._sizes, self._ranks, strict=True)
        for token, text_offset, size, rank in rows:
            end = start + size
            logprob = None
            if size:
                top_ids = self._ids[start + 1 : end]
                top_values = self._values[start + 1 : end]
                top = list(zip(top_ids, top_values, strict=True))
                logprob = LogprobEntry(self._values[start], top, rank)
            yield TokenLogprob(token, logprob, text_offset)
            start = end

    def append(self, token: int, logprob: LogprobEntry | None, text_offset: int) -> None:
        row = [(token, logprob.value), *logprob.top] if logprob else []
        self._tokens.append(token)
        self._text_offsets.append(text_offset)
        self._sizes.append(len(row))
        self._ranks.append(logprob.rank if logprob else 0)
        self._ids.extend(id for id, _ in row)
        self._values.extend(value for _, value in row)

    def extend(self, other: "LogprobTable") -> None:
        self._tokens += other._tokens
        self._text_offsets += other._text_offsets
        self._sizes += other._sizes
        self._ranks += other._ranks
        self._ids += other._ids
        self._values += other._values


def whole_prompt(choice: ChoiceRequest, scored: LogprobTable | None) -> Iterator[TokenLogprob]:
    """Yields an entry for each of the prompt's tokens, or none at all if `scored` is None.

    The tokens before the scored ones have no logprob.
    """
    if scored is None:
        return
    for position in range(choice.params.first_scored - 1):
        text_offset = choice.echo.offsets[position] if choice.echo else 0
        yield TokenLogprob(choice.prompt[position], None, text_offset)
    yield from scored


def by_token_id(
    entry: TokenLogprob,
    count: int,
    tokenizer: ModelTokenizer,
) -> dict[int, Json] | None:
    """Returns an entry in vLLM's form: the token itself, and then the `count` likeliest tokens."""
    if entry.logprob is None:
        return None

    def describe(token: int, value: float, rank: int) -> Json:
        return {"logprob": value, "rank": rank, "decoded_token": tokenizer.token_label(token)}

    described = {entry.token: describe(entry.token, entry.logprob.value, entry.logprob.rank)}
    for rank, (token, value) in enumerate(entry.logprob.top[:count], start=1):
        described[token] = describe(token, value, rank)
    return described
