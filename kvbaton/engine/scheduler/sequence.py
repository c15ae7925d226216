"""A sequence is its tokens, a computed count and its pages, with fixed sampling parameters."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from itertools import chain
from typing import NamedTuple

from kvbaton.engine.cache.ends import EndIndex, end_key, end_length
from kvbaton.engine.cache.keys import digest, page_keys
from kvbaton.rounding import cdiv


class ThinkingBudget(NamedTuple):
    """Limits an answer's reasoning. After `num_tokens` tokens, the first of `end_tokens` is forced."""

    num_tokens: int
    start_token: int | None  # which opens the reasoning; None if the prompt has opened it
    end_tokens: tuple[int, ...]  # any of which closes it
    rest_of_tag: tuple[int, ...] = ()  # forced after that token, where the closing tag has several


@dataclass(frozen=True)
class SequenceParams:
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
    allowed_token_ids: tuple[int, ...] = ()  # if there are any, no others are sampled
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the answer never completes
    thinking_budget: ThinkingBudget | None = None
    stop_token_ids: tuple[int, ...] = ()  # with the model's EOS ids, unless the request ignores them
    grammar: str | None = None  # in llguidance's format
    logprobs: int | None = None  # how many alternatives to report with each token
    processed_logprobs: bool = False  # of the distribution that was sampled, and not of the model's own
    prompt_logprobs: int | None = None  # as `logprobs`, for the prompt's tokens
    first_scored: int = 1  # the position of the first prompt token that gets one
    routed_experts: bool = False
    priority: int = 0  # a lower one is more urgent. It changes no token

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)

    @property
    def may_change_logits(self) -> bool:
        """Says whether anything but temperature, top-k, top-p and min-p can affect a sample."""
        has_masks = self.allowed_token_ids or self.bad_words or self.grammar or self.thinking_budget
        return bool(self.has_penalties or self.logit_bias or self.min_tokens or has_masks)

    def finish_reason(self, tokens: list[int], prompt_length: int) -> str | None:
        """Says why the answer in these tokens is complete, or returns None if it is not."""
        num_generated = len(tokens) - prompt_length
        if num_generated and tokens[-1] in self.stop_token_ids:
            return "stop"
        return "length" if num_generated >= self.max_tokens else None


class LogprobEntry(NamedTuple):
    value: float
    top: list[tuple[int, float]]
    rank: int = 0  # of a prompt's token, from 1


@dataclass(slots=True)
class Counts:
    """Counts what has been done for a sequence. These add up to a reply's `stats`."""

    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    transferred_tokens: int = 0
    recomputed_tokens: int = 0
    retractions: int = 0
    queue_ms: float = 0.0
    prefill_ms: float = 0.0
    transfer_ms: float = 0.0
    fetched_tokens: int = 0  # from another worker's cache
    host_tier_tokens: int = 0
    store_tokens: int = 0
    # Each prefill chunk, on any worker, adds the positions that it computed, as (start, stop).
    computed_spans: tuple[tuple[int, int], ...] = ()

    def add(self, other: "Counts") -> None:
        """Names each field, for speed: the router calls this for every token."""
        self.cached_tokens += other.cached_tokens
        self.drafted_tokens += other.drafted_tokens
        self.accepted_tokens += other.accepted_tokens
        self.transferred_tokens += other.transferred_tokens
        self.recomputed_tokens += other.recomputed_tokens
        self.retractions += other.retractions
        self.queue_ms += other.queue_ms
        self.prefill_ms += other.prefill_ms
        self.transfer_ms += other.transfer_ms
        self.fetched_tokens += other.fetched_tokens
        self.host_tier_tokens += other.host_tier_tokens
        self.store_tokens += other.store_tokens
        self.computed_spans += other.computed_spans


class SequenceStatus(Enum):
    NEW = auto()  # not yet given to the scheduler
    WAITING = auto()  # for pages
    FILLING = auto()  # its pages are being copied in, from a tier or a prefill worker
    RUNNING = auto()
    REMOVED = auto()


class Standing(IntEnum):
    """Is the worker's own reason to move a sequence in the order. A lower value goes first."""

    ON_TRIAL = 0  # the one suspect that may run now
    SUSPECT = 1  # it was running on a worker that died
    NORMAL = 2
    SURPLUS = 3  # beyond its request's share of the worker


class Order(NamedTuple):
    """Places a sequence among the others on its worker. The fields compare in turn, lowest first."""

    suspicion: Standing  # other requests wait for a suspect's trial, whatever their priority
    priority: int
    standing: Standing
    arrival: int


@dataclass(eq=False)
class Sequence:
    """Describes one stream of tokens on one worker, as the scheduler knows it.

    The last token is *pending*: no page holds it yet, and running it yields the next token. With 4
    tokens a page:

        tokens         t0 t1 t2 t3 | t4 t5 t6 t7 | t8 t9 t10
        num_computed   6: t0 to t5 are in the pages, so the next step starts at t6
        num_cacheable  10: t0 to t9 could be, so t6 to t9 are still to be computed or copied in

    Once `num_computed` reaches `num_cacheable`, each step runs the pending token and appends what
    it samples.

    The choices of a prompt share one list of its tokens, and one list of its pages' keys. A choice
    copies the tokens only when it first has to append to them.
    """

    id: str
    tokens: list[int]  # only ever appended to, so a plan need carry only the new ones
    prompt_length: int
    params: SequenceParams | None  # None on a prefill worker, which never samples
    page_size: int
    weights_id: bytes  # its fingerprint's digest, which says whose weights it runs on
    chain_start: bytes  # what the hash chain of its pages' keys starts from
    shares_pages: bool = True  # False if no other sequence has that start
    prompt_keys: list[bytes] = field(default_factory=list)  # of its first whole pages; never changed
    owns_tokens: bool = False
    keeps_ends: bool = False  # its pages are large and shared, so it goes on from ends and leaves its own
    latest_end: int = 0  # the number of tokens up to the last end that it has gone on from or left
    status: SequenceStatus = SequenceStatus.NEW
    group: str = ""  # the same for all the choices of a request
    priority: int = 0  # its request's; fixed once the scheduler has the sequence
    standing: Standing = Standing.NORMAL
    arrival: int = 0
    order: Order = field(init=False, repr=False)  # from those three, once the scheduler has the sequence
    # It is filling, and a more urgent sequence needs its room as soon as its copies have ended.
    must_yield: bool = False
    min_length: int = 0  # once it has failed to grow, the tokens that it needed room for
    pages: list[int] = field(default_factory=list)
    num_computed: int = 0
    # The tokens after the computed ones that are in unfinished steps. Drafts do not count.
    num_in_flight: int = 0
    # The prompt tokens after the first whose logprobs have been reported, or are not wanted.
    num_scored: int = 0
    # Tokens below this position were computed once already, or a prefill worker was to do so.
    recompute_below: int = 0
    counts: Counts = field(default_factory=Counts)  # since `take_counts`
    _later_keys: list[bytes] = field(default_factory=list)  # of the whole pages after `prompt_keys`
    _partial_page_key: bytes = b""  # the latest that was asked for
    _partial_page_end: int = 0  # the number of tokens that this key stands for

    @property
    def room_needed(self) -> int:
        """Counts the tokens that its pages must hold. A prefill worker never runs the pending one."""
        return max(self.min_length, len(self.tokens) if self.params else self.num_cacheable)

    @property
    def num_missing(self) -> int:
        return self.num_cacheable - self.num_computed

    @property
    def num_left(self) -> int:
        """Counts the tokens that it may still generate."""
        return self.prompt_length + self.params.max_tokens - len(self.tokens) if self.params else 0

    @property
    def num_unscheduled(self) -> int:
        """Counts the missing tokens that are in no step yet."""
        return max(0, self.num_missing - self.num_in_flight)

    @property
    def num_cacheable(self) -> int:
        return len(self.tokens) - 1

    @property
    def needs_prompt_logprobs(self) -> bool:
        wants_them = self.params is not None and self.params.prompt_logprobs is not None
        return wants_them and self.num_scored < self.prompt_length - 1

    @property
    def num_reusable(self) -> int:
        """Counts the tokens that a cache or a copy may supply. No page holds the logits for logprobs."""
        if self.needs_prompt_logprobs:
            return self.num_scored - self.num_scored % self.page_size
        return self.num_cacheable

    @property
    def next_page_index(self) -> int:
        """Gives the index in `pages` of the first token that is not computed."""
        return self.num_computed // self.page_size

    @property
    def ends_in_partial_page(self) -> bool:
        return self.num_computed % self.page_size != 0

    @property
    def finish_reason(self) -> str | None:
        if self.params is None:
            return "length" if self.num_computed == self.num_cacheable else None
        if self.params.max_tokens == 0:
            return None if self.needs_prompt_logprobs else "length"
        return self.params.finish_reason(self.tokens, self.prompt_length)

    def num_pages_for(self, num_tokens: int) -> int:
        return cdiv(num_tokens, self.page_size)

    def page_end(self, index: int) -> int:
        """Returns what `num_computed` is once that page is in place."""
        return min((index + 1) * self.page_size, self.num_cacheable)

    def page_key(self, index: int) -> bytes:
        """Returns a page's key. A partial last page has a key too, which changes with every token.

        That key is private to the request. Whoever finds a partial page goes on writing it, so
        another request with the same tokens would take the page away.
        """
        if index < len(self.prompt_keys):
            return self.prompt_keys[index]
        keys = self._later_keys
        later_index = index - len(self.prompt_keys)
        if later_index < len(keys):
            return keys[later_index]
        end = self.page_end(index)
        if end == self._partial_page_end:
            return self._partial_page_key
        parent = (keys or self.prompt_keys or [self.chain_start])[-1]
        start = (len(self.prompt_keys) + len(keys)) * self.page_size
        keys += page_keys(parent, self.tokens[start:end], self.page_size)
        if end % self.page_size == 0:
            return keys[later_index]
        request_id = self.group or self.id
        self._partial_page_key = digest(keys.pop() + request_id.encode())
        self._partial_page_end = end
        return self._partial_page_key

    def key_before(self, index: int) -> bytes:
        return self.page_key(index - 1) if index else self.chain_start

    def end_key(self, num_tokens: int) -> bytes:
        """Returns the public key of a partial page that ends after that many of the sequence's tokens."""
        index = num_tokens // self.page_size
        return end_key(self.key_before(index), self.tokens[index * self.page_size : num_tokens])

    def ends_in(self, ends: EndIndex, index: int, stop: int) -> list[bytes]:
        """Returns the ends that lie in that page and within its first `stop` tokens, the longest last."""
        return ends.matches(self.key_before(index), self.tokens, index * self.page_size, stop)

    def next_end(self, ends: EndIndex) -> bytes | None:
        """Returns the key of the longest of these ends that it can go on from, in its next page."""
        if not (ends and self.keeps_ends):
            return None
        keys = self.ends_in(ends, self.next_page_index, self.num_reusable)
        return keys[-1] if keys and self.reach_of(keys[-1]) > self.num_computed else None

    def reach_of(self, end: bytes) -> int:
        """Returns what `num_computed` is once that end is its next page."""
        return self.next_page_index * self.page_size + end_length(end)

    def reusable_keys(self) -> Iterator[bytes]:
        """Yields the keys of the pages that it lacks and may take from a cache, in order."""
        start = self.next_page_index
        stop = self.num_pages_for(self.num_reusable)
        later = range(max(start, len(self.prompt_keys)), stop)
        return chain(self.prompt_keys[start:stop], map(self.page_key, later))

    def shareable_key(self, index: int) -> bytes | None:
        """Returns a page's key if another sequence could supply that page, and otherwise None.

        Any sequence can supply a whole page. Only the choices of a request share a partial one.
        """
        is_whole = (index + 1) * self.page_size <= self.num_reusable
        is_shared_by_choices = bool(self.group) and index * self.page_size < self.num_reusable
        return self.page_key(index) if is_whole or is_shared_by_choices else None

    def take_counts(self) -> Counts:
        counts = self.counts
        self.counts = Counts()
        return counts
