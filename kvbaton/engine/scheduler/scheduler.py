"""Decides which sequences hold pages, and what each step runs. The same for every role; integers only."""

from bisect import insort
from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from kvbaton.engine.cache.allocator import KeyedPages, PageAllocator
from kvbaton.engine.cache.keys import chain_start, page_keys
from kvbaton.engine.scheduler.fairness import ChoiceGroups, pages_freed, share_chunk, should_wait_for_prefix
from kvbaton.engine.scheduler.sequence import Priority, Sequence, SequenceParams, SequenceStatus
from kvbaton.engine.scheduler.step import ScheduledSequence, StepResult
from kvbaton.engine.scheduler.tuner import DraftDepthTuner
from kvbaton.rounding import cdiv

_SHORT_CHUNKS = 4  # a sequence of at most this many chunks may go ahead of one that does not fit yet
_MAX_PAGES_ADMITTED = 1 << 14  # between two steps. Taking that many from the cache keeps the caller for a few ms


@dataclass(frozen=True)
class SchedulerConfig:
    num_pages: int
    page_size: int
    chunk_size: int  # prompt tokens in a step
    max_running: int  # sequences that hold pages
    fixed_draft_depth: int | None = 0  # None: tuned while serving
    prefix_caching: bool = True
    num_stages: int = 1  # of the pipeline, which is how many steps can be in flight
    overlaps_steps: bool = False  # with one stage: each step is planned while the one before runs

    @property
    def num_steps_in_flight(self) -> int:
        return self.num_stages + self.overlaps_steps


class Admission(NamedTuple):
    seq: Sequence
    evicted: KeyedPages  # cached pages that it was given; the caller may save them before it fills them


@dataclass
class StepPlan:
    sequences: list[ScheduledSequence] = field(default_factory=list)
    evicted: KeyedPages = field(default_factory=list)  # the caller may save these before it runs the step


@dataclass
class StepOutcome:
    advanced: list[tuple[Sequence, StepResult]] = field(default_factory=list)
    published: KeyedPages = field(default_factory=list)  # pages that the step completed
    num_prefill_tokens: int = 0


@dataclass
class _StepInFlight:
    tuner: DraftDepthTuner  # a tuner must see each step end before it chooses for the next, so each place has one
    sequences: dict[Sequence, ScheduledSequence] = field(default_factory=dict)  # whose pages it holds
    seconds: float = 0.0


class Scheduler:
    """There is no prefill or decode phase, only each sequence's computed count catching up with its tokens.

        add              admit                          start
        ----> WAITING ---------> FILLING ------------------------> RUNNING: schedule, run, update, again
                 ^     (all the pages       (what could be copied     |
                 |      of its tokens)       in has been)             |
                 +---------------------- requeue ---------------------+

    The whole engine loop is `admit`, `schedule`, `update`. The offline engine calls them in a row, and a worker
    calls them as its events arrive. A sequence is requeued when a copy into it fails, or when it is retracted.

    Sequences have one order: by priority, then by arrival. A sequence that lacks room retracts those after it, and
    never one before it, so the first always advances. That is what lets a later sequence borrow room that is idle,
    with no risk of starving an earlier one.

    A page that has a key is never written. The choices of a request share even their prompt's partial last page: the
    first to have it publishes it, and each then goes on in a copy, which its next step makes.

    With pipeline stages, each `update` ends the oldest of several steps. A prompt's chunks follow one another through
    them. A sequence that samples is in one at a time, so those are spread evenly over the steps.
    Overlapping steps end in the same way, but such a sequence is in both: see `Lookahead`.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.allocator = PageAllocator(config.num_pages)
        # Each in that order.
        self.waiting: list[Sequence] = []
        self.filling: list[Sequence] = []
        self.running: list[Sequence] = []
        self._queues = {
            SequenceStatus.WAITING: self.waiting,
            SequenceStatus.FILLING: self.filling,
            SequenceStatus.RUNNING: self.running,
        }
        # Oldest first. `schedule` fills the last, and `update` empties the first and makes it the last.
        self._steps = deque(
            _StepInFlight(DraftDepthTuner(config.fixed_draft_depth)) for _ in range(config.num_steps_in_flight)
        )
        self._about_to_yield: list[Sequence] = []  # they get no new step, so that all can be retracted together
        self.capacity = config.num_pages * config.page_size  # for one sequence, in tokens. The caller may lower it
        self.num_retractions = 0
        self.groups = ChoiceGroups(config.max_running, self.set_priority)
        self._num_arrivals = 0
        self._num_pages_admitted = 0  # since the last step was planned
        self._out_of_pages = False  # a running sequence could not grow in the last step

    @property
    def in_flight(self) -> list[Sequence]:
        return [seq for step in self._steps for seq in step.sequences]

    def new_sequence(
        self,
        id: str,
        tokens: list[int],
        prompt_length: int,
        params: SequenceParams | None,
        weights_id: bytes = b"",
        salt: str = "",
        private: bool = False,
        sibling: Sequence | None = None,
    ) -> Sequence:
        """Makes a sequence, which never changes the list `tokens`. A `sibling` has the same prompt, hashed already."""
        page_size = self.config.page_size
        shares_pages = self.config.prefix_caching and not private
        start = chain_start(weights_id, salt, private_to=None if shares_pages else id)
        seq = Sequence(id, tokens, prompt_length, params, page_size, weights_id, start, shares_pages)
        if sibling and sibling.chain_start == start:
            seq.prompt_keys = sibling.prompt_keys
        elif shares_pages:
            num_whole_pages = (prompt_length - 1) // page_size
            seq.prompt_keys = list(page_keys(start, tokens[: num_whole_pages * page_size], page_size))
        if params:
            seq.num_scored = params.first_scored - 1
        return seq

    def add(self, seq: Sequence) -> None:
        self._num_arrivals += 1
        seq.arrival = self._num_arrivals
        if seq.group:
            self.groups.join(seq)
        self._move(seq, SequenceStatus.WAITING)

    def set_priority(self, seq: Sequence, priority: Priority) -> None:
        if seq.priority is not priority:
            seq.priority = priority
            self._move(seq, seq.status)

    def admit(self) -> Iterator[Admission]:
        """Reserve pages, in order. The caller fills what it can of each sequence, then calls `start`."""
        if self._out_of_pages and self.running:
            return
        only_short = False
        num_slots = self.config.max_running
        for seq in list(self.waiting):
            if seq.room_needed > self.capacity:
                continue  # the caller moves it elsewhere
            step_is_overdue = self._num_pages_admitted > _MAX_PAGES_ADMITTED and self.running
            if (only_short or step_is_overdue) and seq.room_needed > _SHORT_CHUNKS * self.config.chunk_size:
                continue
            if should_wait_for_prefix(seq, self.filling, self.config.chunk_size):
                num_slots -= 1  # it keeps its place
                if num_slots <= len(self.filling):
                    return
                continue
            victims = self._victims_for(seq, num_slots)
            if victims is None:
                if only_short or len(self.filling) + len(self.running) >= num_slots:
                    return
                only_short = True
                continue
            if not all(map(_can_retract, victims)):
                return  # they soon can be, or will have finished; until then nothing else may take the room
            if any(victim.num_in_flight for victim in victims):
                self._about_to_yield = victims
                return
            for victim in victims:
                self._retract(victim)
            if victims and self._victims_for(seq, num_slots) != []:
                return  # a copy still holds some of their pages
            self.reuse_cached_pages(seq)
            allocation = self.allocator.allocate(seq.num_pages_for(seq.room_needed) - len(seq.pages))
            seq.pages += allocation.pages
            self._num_pages_admitted += len(seq.pages)
            self._move(seq, SequenceStatus.FILLING)
            yield Admission(seq, allocation.evicted)

    def reuse_cached_pages(self, seq: Sequence) -> bool:
        """Take the pages in the pool that carry on from the computed count. Returns whether there were any."""
        cached = self._cached_pages(seq)
        if not cached:
            return False
        start, before = seq.next_page_index, seq.num_computed
        stop = start + len(cached)
        self.allocator.hold_all(cached)
        self.allocator.release_all(seq.pages[start:stop])
        seq.pages[start:stop] = cached
        seq.num_computed = seq.page_end(stop - 1)
        if not seq.recompute_below:  # finding its own pages again is no cache hit
            seq.counts.cached_tokens += seq.num_computed - before
        return True

    def page_filled(self, seq: Sequence) -> int:
        """A copy has filled the sequence's next page. Returns the tokens gained."""
        index, before = seq.next_page_index, seq.num_computed
        seq.num_computed = seq.page_end(index)
        if not seq.ends_in_partial_page or self._is_wanted_by_another_choice(seq):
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
        """If a step holds its pages, `update` releases them."""
        self._move(seq, SequenceStatus.REMOVED)
        self.groups.leave(seq)
        if seq.num_in_flight:
            return
        if not seq.shares_pages:
            for page in seq.pages:
                self.allocator.unpublish(page)
        self._release_pages(seq)

    def schedule(self, barred: Container[Sequence] = ()) -> StepPlan:
        """Plans the next step, without `barred`: a chunk of prompt tokens, and the pending tokens with their drafts."""
        step = self._steps[-1]
        assert not step.sequences, "one new step for each update"
        plan = StepPlan()
        self._num_pages_admitted = 0
        self._out_of_pages = False
        for seq in self.running:
            if seq.num_missing and not seq.num_in_flight:
                self.reuse_cached_pages(seq)  # a sequence with the same prefix may have computed some by now
        candidates = [seq for seq in self.running if seq not in self._about_to_yield and seq not in barred]
        shares = share_chunk([seq for seq in candidates if seq.num_missing], self.config.chunk_size)
        decoding = [seq for seq in candidates if seq.params and not seq.num_missing]
        batch_size = cdiv(len(decoding), self.config.num_stages)
        batch = set([seq for seq in decoding if not seq.num_in_flight or self._can_follow_itself(seq)][:batch_size])
        depth = step.tuner.choose(len(shares) + len(batch))
        for seq in candidates:
            if seq.status is not SequenceStatus.RUNNING:
                continue  # it has just been retracted
            if seq.num_in_flight and self._out_of_pages:
                continue  # so that it can be retracted, once its chunks are through
            if seq in shares:
                self._schedule(seq, shares[seq], num_drafts=0, plan=plan)
            elif seq.params and seq in batch and seq.num_in_flight:
                self._schedule_ahead(seq, seq.params, depth, plan)
            elif seq.params and seq in batch:
                self._schedule(seq, 1, _num_drafts(seq, depth), plan)
        return plan

    def update(self, results: list[StepResult], seconds: float) -> StepOutcome:
        """Take in the oldest step's results. The caller removes the sequences that have finished."""
        self._about_to_yield = []  # `admit` will say again
        for step in islice(self._steps, self.config.num_stages):
            step.seconds += seconds
        oldest = self._steps.popleft()
        self._steps.append(_StepInFlight(oldest.tuner))
        oldest.tuner.observe(list(oldest.sequences.values()), results, oldest.seconds)
        outcome = StepOutcome()
        for (seq, scheduled), result in zip(oldest.sequences.items(), results, strict=True):
            seq.num_in_flight -= scheduled.stop - scheduled.start
            if scheduled.copy_from is not None:
                self.allocator.release(scheduled.copy_from)
            if not scheduled.samples:
                seq.counts.prefill_ms += 1000 * seconds
                outcome.num_prefill_tokens += scheduled.stop - scheduled.start
            if seq.status is SequenceStatus.REMOVED:
                self.remove(seq)
                continue
            if scheduled.samples:  # one that was planned ahead has only now a start
                scheduled = scheduled._replace(start=seq.num_computed, stop=seq.num_computed + 1)
            _advance(seq, scheduled, result)
            for index in range(scheduled.start // seq.page_size, seq.next_page_index):
                page, key = seq.pages[index], seq.page_key(index)
                if self.allocator.publish(page, key):
                    outcome.published.append((page, key))
            has_just_caught_up = not scheduled.samples and not seq.num_missing
            if has_just_caught_up and seq.ends_in_partial_page and self._is_wanted_by_another_choice(seq):
                self.allocator.publish(seq.pages[seq.next_page_index], seq.page_key(seq.next_page_index))
            outcome.advanced.append((seq, result))
        return outcome

    def _move(self, seq: Sequence, status: SequenceStatus) -> None:
        if seq.status in self._queues:
            self._queues[seq.status].remove(seq)
        seq.status = status
        if status in self._queues:
            insort(self._queues[status], seq, key=attrgetter("order"))

    def _victims_for(self, seq: Sequence, num_slots: int) -> list[Sequence] | None:
        """The fewest sequences from the end of the order that must go for this one to fit. None if that won't do."""
        ref_counts = self.allocator.ref_counts
        active = self.filling + self.running
        later = sorted((other for other in active if other.order > seq.order), key=attrgetter("order"), reverse=True)
        if len(active) - len(later) >= num_slots:
            return None
        already_held = {page for page in self._cached_pages(seq) if ref_counts[page]}
        num_needed = seq.num_pages_for(seq.room_needed) - len(already_held)
        for num_victims, num_freed in enumerate(chain([0], pages_freed(later, ref_counts, keep=already_held))):
            num_others = len(active) - num_victims
            headroom = num_others if seq.params else 0  # a page for each of them to grow into
            if num_others < num_slots and num_needed + headroom <= self.allocator.num_available + num_freed:
                return later[:num_victims]
        return None

    def _retract(self, seq: Sequence) -> None:
        seq.counts.retractions += 1
        self.num_retractions += 1
        self.requeue(seq)

    def _schedule(self, seq: Sequence, num_tokens: int, num_drafts: int, plan: StepPlan) -> None:
        """A lack of pages never shortens a draft run, so a request's drafts are the same on every path."""
        start = seq.num_computed + seq.num_in_flight
        stop = start + num_tokens
        if seq.params and stop + num_drafts > self.capacity:
            if not seq.num_in_flight:
                seq.min_length = stop + num_drafts
                self._retract(seq)  # so that it holds up nobody
            return
        index = seq.next_page_index
        first_page = seq.pages[index] if seq.ends_in_partial_page else None
        if not (self._grow(seq, stop + num_drafts, plan) and self._make_writable(seq, plan)):
            self._out_of_pages = True
            return
        if seq.params and not seq.owns_tokens:
            seq.tokens, seq.owns_tokens = list(seq.tokens), True
        seq.num_in_flight += num_tokens
        scheduled = self._steps[-1].sequences[seq] = ScheduledSequence(
            id=seq.id,
            tokens=seq.tokens,
            pages=seq.pages,
            start=start,
            stop=stop,
            samples=stop > seq.num_cacheable,
            num_drafts=num_drafts,
            prompt_length=seq.prompt_length,
            params=seq.params,
            score_from=seq.num_scored if seq.needs_prompt_logprobs else None,
            copy_from=None if first_page == seq.pages[index] else first_page,  # the step takes over the hold on it
            weights_id=seq.weights_id,
        )
        plan.sequences.append(scheduled)

    def _can_follow_itself(self, seq: Sequence) -> bool:
        return self.config.overlaps_steps and seq.num_left > 1

    def _schedule_ahead(self, seq: Sequence, params: SequenceParams, depth: int, plan: StepPlan) -> None:
        """With pages for wherever the running step may leave it. If they are not free, it waits for that step."""
        running = self._steps[0].sequences[seq]
        start, num_drafts = seq.num_computed + 1, min(depth, seq.num_left - 2)
        most_tokens = min(start + running.num_drafts + 1 + num_drafts, seq.prompt_length + params.max_tokens - 1)
        num_needed = seq.num_pages_for(most_tokens) - len(seq.pages)
        if most_tokens <= self.capacity and num_needed <= self.allocator.num_available:
            self._grow(seq, most_tokens, plan)
            seq.num_in_flight += 1
            ahead = running._replace(start=start, stop=start + 1, num_drafts=num_drafts, copy_from=None)
            self._steps[-1].sequences[seq] = ahead
            plan.sequences.append(ahead)

    def _retract_last(self, for_seq: Sequence) -> bool:
        """Returns whether there was one after `for_seq`, and no step had it."""
        last = self.running[-1]
        if last is for_seq or last.num_in_flight:
            return False
        self._retract(last)
        return True

    def _grow(self, seq: Sequence, num_tokens: int, plan: StepPlan) -> bool:
        """Get pages for that many tokens, from later sequences if need be."""
        num_needed = seq.num_pages_for(num_tokens) - len(seq.pages)
        if num_needed <= 0:
            return True
        while num_needed > self.allocator.num_available:
            if not self._retract_last(seq):
                return False
        allocation = self.allocator.allocate(num_needed)
        seq.pages += allocation.pages
        plan.evicted += allocation.evicted
        return True

    def _make_writable(self, seq: Sequence, plan: StepPlan) -> bool:
        """If its next page has a key, take the key away or, if others need that page, put a new one in its place."""
        allocator, index = self.allocator, seq.next_page_index
        page = seq.pages[index]
        if (key := allocator.key_of(page)) is None:
            return True
        while allocator.ref_counts[page] > 1 and not allocator.num_available:
            if not self._retract_last(seq):
                return False
        is_wanted = self._is_wanted_by_another_choice(seq)
        if allocator.ref_counts[page] > 1 or (is_wanted and allocator.num_available):
            allocation = allocator.allocate(1)
            seq.pages[index] = allocation.pages[0]
            plan.evicted += allocation.evicted
        else:
            allocator.unpublish(page)
            if is_wanted:  # there is no room for a copy, but the host tier can keep one
                plan.evicted.append((page, key))
        return True

    def _is_wanted_by_another_choice(self, seq: Sequence) -> bool:
        """Of its partial last page."""
        index = seq.next_page_index
        lacking = (other for other in self.groups.members.get(seq.group, ()) if other.num_missing)
        return any(other.shareable_key(index) == seq.shareable_key(index) is not None for other in lacking)

    def _cached_pages(self, seq: Sequence) -> list[int]:
        """The unbroken run of pages in the pool that carries on from the computed count."""
        return self.allocator.find_run(seq.reusable_keys()) if seq.num_computed < seq.num_reusable else []

    def _release_pages(self, seq: Sequence) -> None:
        self.allocator.release_all(seq.pages)
        seq.pages = []
        seq.num_computed = 0


def _can_retract(seq: Sequence) -> bool:
    """A prefill worker's sequences are left to finish, since they end with their prompts."""
    return seq.status is SequenceStatus.RUNNING and seq.params is not None


def _num_drafts(seq: Sequence, depth: int) -> int:
    if seq.num_computed == 0:  # a one-token prompt has no hidden state to draft from
        return 0
    return max(0, min(depth, seq.num_left - 1))  # the step yields one token more than it accepts


def _advance(seq: Sequence, scheduled: ScheduledSequence, result: StepResult) -> None:
    if scheduled.samples:
        seq.tokens += result.tokens
        seq.num_computed = scheduled.start + len(result.tokens)
    else:
        seq.num_computed = scheduled.stop
        seq.num_scored += len(result.prompt_logprobs)
    seq.counts.drafted_tokens += len(result.drafts)
    seq.counts.accepted_tokens += result.num_accepted
    seq.counts.recomputed_tokens += max(0, min(scheduled.stop, seq.recompute_below) - scheduled.start)
