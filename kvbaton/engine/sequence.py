"""A sequence is its tokens, a computed count and its pages. Steps are planned and answered as plain data."""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int = 16
    min_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop_token_ids: tuple[int, ...] = ()  # with the model's EOS ids, unless the request ignores them
    grammar: str | None = None  # in llguidance's format
    logprobs: int | None = None  # how many alternatives to report with each token
    prompt_logprobs: bool = False


class Logprob(NamedTuple):
    value: float
    top: list[tuple[int, float]]


@dataclass
class Counts:
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    transferred_tokens: int = 0
    recomputed_tokens: int = 0
    retractions: int = 0
    queue_ms: float = 0.0
    prefill_ms: float = 0.0
    transfer_ms: float = 0.0

    def add(self, other: "Counts") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


def chain(parent: bytes, content: bytes) -> bytes:
    return hashlib.blake2b(parent + content, digest_size=20).digest()


def page_key(parent: bytes, tokens: list[int]) -> bytes:
    return chain(parent, array("I", tokens).tobytes())


@dataclass(eq=False)
class Sequence:
    id: str
    tokens: list[int]
    prompt_length: int
    params: SamplingParams | None  # None on a prefill worker, which never samples
    root: bytes  # the start of its hash chain: the fingerprint and the salt
    page_size: int
    shared: bool = True  # whether other requests can have this root
    scored: int = 0  # prompt tokens after the first whose logprob has been reported
    arrival: int = 0
    computed: int = 0
    owed: int = 0  # tokens below this were computed once already, here or by a peer
    pages: list[int] = field(default_factory=list)
    counts: Counts = field(default_factory=Counts)  # since the last report
    _keys: list[bytes] = field(default_factory=list)

    @property
    def known(self) -> int:
        """Tokens that pages can hold now. The last token is pending: running it yields the next one."""
        return len(self.tokens) - 1

    @property
    def unscored(self) -> bool:
        return self.params is not None and self.params.prompt_logprobs and self.scored < self.prompt_length - 1

    @property
    def reusable(self) -> int:
        """Tokens that may come from a copy. Prompt logprobs need logits, which no page holds."""
        return self.scored - self.scored % self.page_size if self.unscored else self.known

    @property
    def finish_reason(self) -> str | None:
        generated = len(self.tokens) - self.prompt_length
        if self.params is None or self.params.max_tokens == 0:
            done = self.computed == self.known if self.params is None else not self.unscored
            return "length" if done else None
        if generated and self.tokens[-1] in self.params.stop_token_ids:
            return "stop"
        return "length" if generated >= self.params.max_tokens else None

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def end(self, index: int) -> int:
        """The computed count once that page is in place."""
        return min((index + 1) * self.page_size, self.known)

    def key(self, index: int) -> bytes:
        """The page's name. A partial last page has one too, which changes with every token."""
        size, keys = self.page_size, self._keys
        while len(keys) <= index:
            start = len(keys) * size
            key = page_key(keys[-1] if keys else self.root, self.tokens[start : self.end(len(keys))])
            if start + size > self.known:
                return key
            keys.append(key)
        return keys[index]

    def work(self, stop: int, depth: int) -> "Work":
        request = (self.prompt_length, self.params, self.scored if self.unscored else None)
        return Work(self.id, self.tokens, self.pages, self.computed, stop, depth, *request, stop > self.known)


class Work(NamedTuple):
    """One sequence's part of a step: run `tokens[start:stop]`; if that is the pending token, draft and sample."""

    id: str
    tokens: list[int]
    pages: list[int]
    start: int
    stop: int
    depth: int
    prompt_length: int
    params: SamplingParams | None
    score_from: int | None  # report the logprob of each prompt token after this position
    samples: bool


@dataclass
class Result:
    drafts: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)  # of `tokens`, or else of prompt tokens
    error: str | None = None
    hidden: Any = None  # the final hidden states of the rows that ran

    @property
    def accepted(self) -> int:
        return sum(draft == token for draft, token in zip(self.drafts, self.tokens, strict=False))
