"""Decides which sequences hold pages, and what each step runs. The same for every role; integers only."""

from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from kvbaton.engine.cache.allocator import KeyedPages, PageAllocator
from kvbaton.engine.cache.keys import chain_start
from kvbaton.engine.sequence import SamplingParams, Sequence, SequenceStatus
from kvbaton.engine.speculative.tuner import DraftDepthTuner
from kvbaton.engine.step import ScheduledSequence, StepResult


@dataclass(frozen=True)
class SchedulerConfig:
    num_pages: int
    page_size: int
    chunk_size: int  # prompt tokens in a step
    max_running: int  # sequences that hold pages
    root_key: bytes  # the fingerprint's digest
    fixed_draft_depth: int | None = 0  # None: tuned while serving
    prefix_caching: bool = True


class Admission(NamedTuple):
    seq: Sequence
    evicted: KeyedPages  # cached pages that it was given; the caller may save them before it fills them


@dataclass
class StepPlan:
    sequences: list[ScheduledSequence] = field(default_factory=list)
    evicted: KeyedPages = field(default_factory=list)  # the caller may save these before it runs the step
    num_retracted: int = 0


@dataclass
class StepOutcome:
    advanced: list[tuple[Sequence, StepResult]] = field(default_factory=list)
    published: KeyedPages = field(default_factory=list)  # pages that the step completed
    num_prefill_tokens: int = 0


class Scheduler:
    """There is no prefill or decode phase, only each sequence's computed count catching up with its tokens.

        add              admit                          start
        ----> WAITING ---------> FILLING ------------------------> RUNNING: schedule, run, update, again
                 ^     (all the pages       (what could be copied     |
                 |      of its tokens)       in has been)             |
                 +---------------------- requeue ---------------------+

    The whole engine loop is `admit`, `schedule`, `update`. The offline engine calls them in a row, and a worker
    calls them as its events arrive. A sequence is requeued when a copy into it fails, or when it is retracted to
    make room for an older one.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.allocator = PageAllocator(config.num_pages)
        self._tuner = DraftDepthTuner(config.fixed_draft_depth)
        # Each in order of arrival.
        self.waiting: list[Sequence] = []
        self.filling: list[Sequence] = []
        self.running: list[Sequence] = []
        self._queues = {
            SequenceStatus.WAITING: self.waiting,
            SequenceStatus.FILLING: self.filling,
            SequenceStatus.RUNNING: self.running,
        }
        self.in_flight: dict[Sequence, ScheduledSequence] = {}  # the running step, which holds these sequences' pages
        self._num_arrivals = 0
        self._out_of_pages = False  # a running sequence could not grow in the last step

    def new_sequence(
        self,
        id: str,
        tokens: list[int],
        prompt_length: int,
        params: SamplingParams | None,
        salt: str = "",
        private: bool = False,
    ) -> Sequence:
        shares_pages = self.config.prefix_caching and not private
        start = chain_start(self.config.root_key, salt, private_to=None if shares_pages else id)
        return Sequence(id, tokens, prompt_length, params, self.config.page_size, start, shares_pages)

    def add(self, seq: Sequence) -> None:
        self._num_arrivals += 1
        seq.arrival = self._num_arrivals
        self._move(seq, SequenceStatus.WAITING)

    def admit(self, num_quarantined: int = 0) -> Iterator[Admission]:
        """Reserve pages in order of arrival. The caller fills what it can of each sequence, then calls `start`."""
        allocator = self.allocator
        for seq in list(self.waiting):
            num_active = len(self.filling) + len(self.running)
            if num_active >= self.config.max_running or (self._out_of_pages and self.running):
                return
            # A prefill worker never runs the pending token, so its sequences never grow.
            will_grow = seq.params is not None
            num_pages = seq.num_pages_for(len(seq.tokens) if will_grow else seq.num_cacheable)
            if num_pages > allocator.num_pages - num_quarantined:
                continue  # it fits only once pages leave quarantine, which may take long, so others go ahead
            num_already_held = sum(allocator.ref_counts[page] > 0 for page in self._cached_pages(seq))
            headroom = num_active if will_grow else 0  # a page for each of the others to grow into
            if num_pages - num_already_held + headroom > allocator.num_available:
                return
            self._reuse_cached_pages(seq)
            allocation = allocator.allocate(num_pages - len(seq.pages))
            seq.pages += allocation.pages
            self._move(seq, SequenceStatus.FILLING)
            yield Admission(seq, allocation.evicted)

    def page_filled(self, seq: Sequence) -> int:
        """A copy has filled the sequence's next page. Returns the tokens gained."""
        index, before = seq.next_page_index, seq.num_computed
        seq.num_computed = seq.page_end(index)
        if not seq.ends_in_partial_page:
            self.allocator.publish(seq.pages[index], seq.page_key(index))
        return seq.num_computed - before

    def start(self, seq: Sequence) -> None:
        assert seq.status is SequenceStatus.FILLING
        self._move(seq, SequenceStatus.RUNNING)

    def requeue(self, seq: Sequence) -> None:
        """Back to waiting. Its pages keep their keys, so it finds them again in the pool or in the host tier."""
        num_findable = seq.num_computed
        if seq.ends_in_partial_page:
            index = seq.next_page_index
            if seq.num_computed == seq.num_cacheable:
                self.allocator.publish(seq.pages[index], seq.page_key(index))
            else:  # a chunk ended inside this page, and only a sequence's last page is looked for when partial
                num_findable = index * seq.page_size
        seq.recompute_below = max(seq.recompute_below, num_findable)
        self._release_pages(seq)
        self._move(seq, SequenceStatus.WAITING)

    def remove(self, seq: Sequence) -> None:
        """If the running step holds its pages, `update` releases them."""
        self._move(seq, SequenceStatus.REMOVED)
        if seq in self.in_flight:
            return
        if not seq.shares_pages:
            for page in seq.pages:
                self.allocator.unpublish(page)
        self._release_pages(seq)

    def schedule(self) -> StepPlan:
        """The next step: a chunk of prompt tokens, oldest sequence first, and every pending token with its drafts."""
        assert not self.in_flight, "one step at a time"
        plan = StepPlan()
        depth = self._tuner.choose(len(self.running))
        budget = self.config.chunk_size
        self._out_of_pages = False
        for seq in self.running:  # retraction shortens this list from its end
            if budget and seq.num_computed < seq.num_cacheable:
                self._reuse_cached_pages(seq)  # a sequence with the same prefix may have computed some by now
            if seq.num_computed < seq.num_cacheable:
                num_tokens = min(budget, seq.num_cacheable - seq.num_computed)
                budget -= num_tokens
                self._schedule(seq, num_tokens, num_drafts=0, plan=plan)
            elif seq.params:
                self._schedule(seq, 1, _num_drafts(seq, seq.params, depth), plan)
        return plan

    def update(self, results: list[StepResult], seconds: float) -> StepOutcome:
        """Take in the running step's results. The caller removes the sequences that have finished."""
        step, self.in_flight = self.in_flight, {}
        self._tuner.observe(list(step.values()), results, seconds)
        outcome = StepOutcome()
        for (seq, scheduled), result in zip(step.items(), results, strict=True):
            if not scheduled.samples:
                seq.counts.prefill_ms += 1000 * seconds
                outcome.num_prefill_tokens += scheduled.stop - scheduled.start
            if seq.status is SequenceStatus.REMOVED:
                self.remove(seq)
                continue
            _advance(seq, scheduled, result)
            for index in range(scheduled.start // seq.page_size, seq.next_page_index):
                page, key = seq.pages[index], seq.page_key(index)
                if self.allocator.publish(page, key):
                    outcome.published.append((page, key))
            outcome.advanced.append((seq, result))
        return outcome

    def _move(self, seq: Sequence, status: SequenceStatus) -> None:
        if seq.status in self._queues:
            self._queues[seq.status].remove(seq)
        seq.status = status
        if status in self._queues:
            insort(self._queues[status], seq, key=attrgetter("arrival"))

    def _schedule(self, seq: Sequence, num_tokens: int, num_drafts: int, plan: StepPlan) -> None:
        """A lack of pages never shortens a draft run, so a request's drafts are the same on every path."""
        stop = seq.num_computed + num_tokens
        if not self._grow(seq, stop + num_drafts, plan):
            self._out_of_pages = True
        elif num_tokens:
            self.in_flight[seq] = ScheduledSequence(
                id=seq.id,
                tokens=seq.tokens,
                pages=seq.pages,
                start=seq.num_computed,
                stop=stop,
                samples=stop > seq.num_cacheable,
                num_drafts=num_drafts,
                prompt_length=seq.prompt_length,
                params=seq.params,
                score_from=seq.num_scored if seq.needs_prompt_logprobs else None,
            )
            plan.sequences.append(self.in_flight[seq])

    def _grow(self, seq: Sequence, num_tokens: int, plan: StepPlan) -> bool:
        """Get pages for that many tokens. Only younger sequences are retracted, so the oldest always advances."""
        num_needed = seq.num_pages_for(num_tokens) - len(seq.pages)
        if num_needed <= 0:
            return True
        while num_needed > self.allocator.num_available:
            youngest = self.running[-1]
            if youngest is seq:
                return False
            youngest.counts.retractions += 1
            plan.num_retracted += 1
            self.requeue(youngest)
        allocation = self.allocator.allocate(num_needed)
        seq.pages += allocation.pages
        plan.evicted += allocation.evicted
        return True

    def _cached_pages(self, seq: Sequence) -> list[int]:
        """The unbroken run of pages in the pool that carries on from the computed count."""
        pages: list[int] = []
        if seq.num_computed < seq.num_reusable:
            for index in range(seq.next_page_index, seq.num_pages_for(seq.num_reusable)):
                if (page := self.allocator.find(seq.page_key(index))) is None:
                    break
                pages.append(page)
        return pages

    def _reuse_cached_pages(self, seq: Sequence) -> None:
        for page in self._cached_pages(seq):
            index, before = seq.next_page_index, seq.num_computed
            self.allocator.hold(page)
            if index < len(seq.pages):
                self.allocator.release(seq.pages[index])
                seq.pages[index] = page
            else:
                seq.pages.append(page)
            seq.num_computed = seq.page_end(index)
            if not seq.recompute_below:  # finding its own pages again is no cache hit
                seq.counts.cached_tokens += seq.num_computed - before
            if seq.ends_in_partial_page:
                self.allocator.unpublish(page)  # the sequence goes on writing it

    def _release_pages(self, seq: Sequence) -> None:
        for page in reversed(seq.pages):  # so that a prefix is evicted after its continuations
            self.allocator.release(page)
        seq.pages = []
        seq.num_computed = 0


def _num_drafts(seq: Sequence, params: SamplingParams, depth: int) -> int:
    if seq.num_computed == 0:  # a one-token prompt has no hidden state to draft from
        return 0
    num_left = seq.prompt_length + params.max_tokens - len(seq.tokens)
    return max(0, min(depth, num_left - 1))  # the step yields one token more than it accepts


def _advance(seq: Sequence, scheduled: ScheduledSequence, result: StepResult) -> None:
    if scheduled.samples:
        seq.tokens += result.tokens
        seq.num_computed = scheduled.start + len(result.tokens)
    else:
        seq.num_computed = scheduled.stop
        seq.num_scored += len(result.logprobs)
    seq.counts.drafted_tokens += len(result.drafts)
    seq.counts.accepted_tokens += result.num_accepted
    seq.counts.recomputed_tokens += max(0, min(scheduled.stop, seq.recompute_below) - scheduled.start)
