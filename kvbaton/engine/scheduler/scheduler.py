"""Plans what each step runs, and takes in its results. Both roles use the same scheduler."""

import math
from collections import deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from kvbaton.engine.cache.allocator import KeyedPages, PageAllocator
from kvbaton.engine.cache.ends import is_end
from kvbaton.engine.cache.keys import chain_start, page_keys
from kvbaton.engine.scheduler.admission import Admission, Admitter
from kvbaton.engine.scheduler.context_drafts import ContextDrafts, ContextLimits
from kvbaton.engine.scheduler.end_keeper import EndKeeper, KeptEnd
from kvbaton.engine.scheduler.fairness import ChoiceGroups, limit_logprobs, share_chunk
from kvbaton.engine.scheduler.growth import Grower
from kvbaton.engine.scheduler.queues import SequenceQueues
from kvbaton.engine.scheduler.sequence import Sequence, SequenceParams, SequenceStatus, Standing
from kvbaton.engine.scheduler.slots import SequenceSlots
from kvbaton.engine.scheduler.step import ContextRun, PrefillChunk, ScheduledSequence, StepPlan, StepResult
from kvbaton.engine.scheduler.tuner import DraftDepthTuner
from kvbaton.rounding import cdiv


@dataclass(frozen=True)
class SchedulerConfig:
    num_pages: int
    page_size: int
    chunk_size: int  # prompt tokens in a step
    max_running: int  # sequences that hold pages
    fixed_draft_depth: int | None = 0  # None: tuned while serving
    draft_block_size: int | None = None  # the deepest that a block drafter may go
    prefix_caching: bool = True
    keeps_ends: bool = False  # of prompts and answers, for hits that are finer than a page
    num_stages: int = 1  # of the pipeline
    overlaps_steps: bool = False  # with one stage: each step is planned while the one before runs
    num_drafter_slots: Callable[[int], int] | None = None  # the drafter's `Drafter.num_slots`
    # To be admitted, a sequence displaces a less urgent one only if their priorities differ by more.
    preemption_threshold: float = 0
    context_limits: ContextLimits | None = None  # None: no sequence drafts from its context

    @property
    def num_steps_in_flight(self) -> int:
        return self.num_stages + self.overlaps_steps


class NextStep(NamedTuple):
    plan: StepPlan
    evicted: KeyedPages  # cached pages that the step overwrites; the caller may save them first


@dataclass
class StepOutcome:
    advanced: list[tuple[Sequence, StepResult]] = field(default_factory=list)
    published: KeyedPages = field(default_factory=list)  # pages that the step completed
    untrimmed: list[KeptEnd] = field(default_factory=list)  # the caller trims these, and tells `Scheduler.ends`
    num_prefill_tokens: int = 0


@dataclass
class _StepInFlight:
    # A tuner must see a step end before it chooses for the next, so each place in the queue has one.
    tuner: DraftDepthTuner
    sequences: dict[Sequence, ScheduledSequence] = field(default_factory=dict)  # it holds their pages
    seconds: float = 0.0


class Scheduler:
    """Has no prefill or decode phase. Each sequence's computed count just catches up with its tokens.

        add              admit                          start
        ----> WAITING ---------> FILLING ------------------------> RUNNING: schedule, run, update
                 ^     (all the pages       (what could be copied     |
                 |      of its tokens)       in has been)             |
                 +---------------------- requeue ---------------------+

    The whole engine loop is `admit`, `schedule`, `update`. The offline engine calls them in a row,
    and a worker calls them as its events arrive. A sequence is requeued when a copy into its pages
    fails, or when it is retracted (preempted, in vLLM's word).

    Sequences have one `Order`, mainly by priority and then by arrival. A sequence that lacks room
    retracts those after it, and never one before it, so the first always advances. That is what
    lets a later sequence borrow idle room, with no risk of starving an earlier one.

    A page that has a key is never written. The choices of a request share even their prompt's
    partial last page. The first choice to have that page publishes it, and each choice then goes on
    in a copy, which its next step makes. So does a sequence that goes on from an earlier turn's end.

    Several steps may be in flight, and each `update` ends the oldest. With pipeline stages, a
    prompt's chunks follow one another through the steps. A decoding sequence is in one step at a
    time, so those sequences are spread evenly over the steps. With overlapping steps, a decoding
    sequence is in both.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.allocator = PageAllocator(config.num_pages)
        self.ends = EndKeeper(self.allocator)
        self._slots = SequenceSlots(config.max_running)
        self._queues = SequenceQueues(self.allocator, self._slots)
        self.waiting = self._queues.waiting
        self.filling = self._queues.filling
        self.running = self._queues.running
        self._admitter = Admitter(
            self._queues,
            config.chunk_size,
            config.max_running,
            config.preemption_threshold,
        )
        # The oldest step comes first. `schedule` fills the last, and `update` replaces the first by
        # a new last one.
        self._steps: deque[_StepInFlight] = deque()
        for _ in range(config.num_steps_in_flight):
            self._steps.append(_StepInFlight(DraftDepthTuner(config.fixed_draft_depth, config.draft_block_size)))
        self._context_drafts = ContextDrafts(config.context_limits) if config.context_limits else None
        # The most tokens that one sequence can have. The caller may lower it.
        self.capacity = config.num_pages * config.page_size
        self.choice_groups = ChoiceGroups(config.max_running, self.set_standing)
        self._grower = Grower(self._queues, self.choice_groups)
        self._num_arrivals = 0
        self._stalled: Sequence | None = None  # the first that could not grow in the last step

    @property
    def num_retractions(self) -> int:
        return self._queues.num_retractions

    @property
    def num_spare_pages(self) -> int:
        """Counts the pages that the running sequences will soon ask for."""
        return self._queues.count_spare_pages(self.running)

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
        """Makes a sequence, which never changes the list `tokens`.

        A `sibling` has the same prompt, whose pages then need not be hashed again.
        """
        page_size = self.config.page_size
        shares_pages = self.config.prefix_caching and not private
        start = chain_start(weights_id, salt, private_to=None if shares_pages else id)
        seq = Sequence(id, tokens, prompt_length, params, page_size, weights_id, start, shares_pages)
        seq.keeps_ends = shares_pages and self.config.keeps_ends
        if sibling and sibling.chain_start == start:
            seq.prompt_keys = sibling.prompt_keys
        elif shares_pages:
            num_whole_pages = (prompt_length - 1) // page_size
            seq.prompt_keys = list(page_keys(start, tokens[: num_whole_pages * page_size], page_size))
        if params:
            seq.num_scored = params.first_scored - 1
            seq.priority = params.priority
        return seq

    def add(self, seq: Sequence) -> None:
        self._num_arrivals += 1
        seq.arrival = self._num_arrivals
        if seq.group:
            self.choice_groups.join(seq)
        self._queues.move(seq, SequenceStatus.WAITING)

    def set_standing(self, seq: Sequence, standing: Standing) -> None:
        if seq.standing is not standing:
            seq.standing = standing
            self._queues.move(seq, seq.status)

    def admit(self) -> Iterator[Admission]:
        """Reserves pages, in order. The caller fills what it can of a sequence, then calls `start`."""
        # Free pages are kept for a sequence that could not grow, unless a more urgent one wants them.
        priority_to_beat = self._stalled.priority if self._stalled and self.running else math.inf
        return self._admitter.admit(self.capacity, priority_to_beat)

    def take_interrupted(self) -> list[Sequence]:
        """Returns the filling sequences that `admit` or `schedule` has newly told to yield.

        The caller ends their copies early, and then calls `start` as usual.
        """
        return self._queues.take_interrupted()

    def reuse_cached_pages(self, seq: Sequence) -> bool:
        """Takes the pool's pages that go on from the computed count. Returns whether there were any."""
        return self._queues.reuse_cached_pages(seq)

    def page_filled(self, seq: Sequence, key: bytes = b"") -> int:
        """Notes that a copy has filled the sequence's next page, and returns how many tokens it had.

        `key` is the one that was asked for, if any. The copy of an end is the sequence's own, to go on in.
        """
        index = seq.next_page_index
        num_computed_before = seq.num_computed
        if is_end(key):
            seq.num_computed = seq.latest_end = seq.reach_of(key)
        else:
            seq.num_computed = seq.page_end(index)
        if not seq.ends_in_partial_page or (not seq.num_missing and self.choice_groups.another_wants_next_page(seq)):
            self.allocator.publish(seq.pages[index], seq.page_key(index))
        return seq.num_computed - num_computed_before

    def start(self, seq: Sequence) -> None:
        """Ends the filling of a sequence. It runs from now on, unless it must yield."""
        assert seq.status is SequenceStatus.FILLING
        if seq.must_yield:
            self._queues.retract(seq)
        else:
            self._queues.reuse_end(seq)
            self._queues.move(seq, SequenceStatus.RUNNING)

    def requeue(self, seq: Sequence) -> None:
        """Makes a sequence wait again. Its pages keep their keys, so it can find them later."""
        self._queues.requeue(seq)

    def remove(self, seq: Sequence) -> None:
        """Takes a sequence out for good. If a step holds its pages, `update` releases them later."""
        self._queues.move(seq, SequenceStatus.REMOVED)
        self.choice_groups.leave(seq)
        self._slots.release(seq)
        if seq.num_in_flight:
            return
        if not seq.shares_pages:
            for page in seq.pages:
                self.allocator.unpublish(page)
        self._queues.release_pages(seq)

    def schedule(self, barred: Container[Sequence] = ()) -> NextStep:
        """Plans a step: one chunk of prompt tokens, and pending tokens with their drafts.

        The sequences in `barred` are left out.
        """
        step = self._steps[-1]
        assert not step.sequences, "one new step for each update"
        self._grower.evicted = []
        self._admitter.num_pages_admitted = 0
        self._stalled = None
        for seq in self.running:
            if seq.num_missing and not seq.num_in_flight:
                self.reuse_cached_pages(seq)  # a sequence with the same prefix may have computed some
                self._queues.reuse_end(seq)
        yielding = self._admitter.about_to_yield
        candidates = [seq for seq in self.running if seq not in yielding and seq not in barred]
        shares = share_chunk(candidates, self.config.chunk_size)
        decode_batch = self._choose_decode_batch(candidates)
        depth = step.tuner.choose(len(shares) + len(decode_batch))
        limit_logprobs(candidates, shares, decode_batch, depth)
        for seq in candidates:
            if seq.status is not SequenceStatus.RUNNING:
                continue  # it has just been retracted
            if seq.num_in_flight and self._stalled:
                continue  # so that it can be retracted, once its steps have ended
            if seq in shares:
                self._schedule_chunk(seq, shares[seq])
            elif seq in decode_batch and seq.num_in_flight:
                self._schedule_decode_ahead(seq, depth)
            elif seq in decode_batch:
                self._schedule_decode(seq, depth)
        if shares and self.config.keeps_ends:
            self._add_end_pages(step)
        if self._context_drafts and not (self._stalled or step.tuner.is_probing):
            for seq, run in self._context_drafts.choose(step.sequences, step.tuner.expected_tokens).items():
                self._add_context_run(seq, run)
        return NextStep(self._slots.write_plan(step.sequences), self._grower.evicted)

    def update(self, results: list[StepResult], seconds: float) -> StepOutcome:
        """Takes in the oldest step's results. The caller removes the sequences that have finished."""
        self._admitter.about_to_yield = []  # `admit` will name them again
        for step in islice(self._steps, self.config.num_stages):
            step.seconds += seconds
        oldest = self._steps.popleft()
        self._steps.append(_StepInFlight(oldest.tuner))
        planned = list(oldest.sequences.values())
        oldest.tuner.observe(planned, results, oldest.seconds)
        if self._context_drafts:
            self._context_drafts.observe(planned, results, oldest.seconds)
        outcome = StepOutcome()
        for (seq, scheduled), result in zip(oldest.sequences.items(), results, strict=True):
            seq.num_in_flight -= scheduled.num_tokens
            if scheduled.copy_from is not None:
                self.allocator.release(scheduled.copy_from)
            if scheduled.chunk:
                seq.counts.prefill_ms += 1000 * seconds
                outcome.num_prefill_tokens += scheduled.num_tokens
                if scheduled.chunk.end_page is not None:
                    outcome.untrimmed += self.ends.keep_prompt_end(seq, scheduled.chunk)
            if seq.status is SequenceStatus.REMOVED:
                self.remove(seq)
                continue
            start = seq.num_computed
            _advance(seq, scheduled, result)
            self._publish(seq, start, scheduled, outcome)
            if seq.keeps_ends and result.tokens and seq.finish_reason and not result.error:
                outcome.untrimmed += self.ends.keep_answer_end(seq, start)
            outcome.advanced.append((seq, result))
        return outcome

    def _publish(self, seq: Sequence, start: int, scheduled: ScheduledSequence, outcome: StepOutcome) -> None:
        """Gives their keys to the pages that a step from `start` has completed."""
        for index in range(start // seq.page_size, seq.next_page_index):
            page = seq.pages[index]
            key = seq.page_key(index)
            if self.allocator.publish(page, key):
                outcome.published.append((page, key))
        has_just_caught_up = scheduled.chunk and not seq.num_missing
        if has_just_caught_up and seq.ends_in_partial_page and self.choice_groups.another_wants_next_page(seq):
            index = seq.next_page_index
            self.allocator.publish(seq.pages[index], seq.page_key(index))

    # Planning a step

    def _choose_decode_batch(self, candidates: list[Sequence]) -> set[Sequence]:
        decoding = [seq for seq in candidates if seq.params and not seq.num_missing]
        batch_size = cdiv(len(decoding), self.config.num_stages)
        overlaps = self.config.overlaps_steps
        ready = [seq for seq in decoding if not seq.num_in_flight or (overlaps and seq.num_left > 1)]
        return set(ready[:batch_size])

    def _schedule_chunk(self, seq: Sequence, num_tokens: int) -> None:
        start = seq.num_computed + seq.num_in_flight
        score_from = seq.num_scored if seq.needs_prompt_logprobs else None
        chunk = PrefillChunk(start, start + num_tokens, score_from)
        self._schedule(seq, chunk, num_drafts=0, room=chunk.stop)

    def _add_end_pages(self, step: _StepInFlight) -> None:
        """Has the step copy the prompts' ends that it reaches, into pages that no sequence needs."""
        for seq, scheduled in step.sequences.items():
            if not (scheduled.chunk and self.ends.wants_prompt_end(seq, scheduled.chunk)):
                continue
            if self._stalled or self.allocator.num_available <= self.num_spare_pages:
                self.ends.num_skipped += 1
                continue
            (page,) = self._grower.allocate(1)
            step.sequences[seq] = scheduled._replace(chunk=scheduled.chunk._replace(end_page=page))

    def _schedule_decode(self, seq: Sequence, depth: int) -> None:
        """Never drafts less for lack of pages, so that a request's drafts are the same on every path."""
        num_drafts = max(0, min(depth, seq.num_left - 1))  # a step yields one token more than it accepts
        if seq.num_computed == 0:
            num_drafts = 0  # a one-token prompt has no hidden state to draft from
        room = self._room_to_decode(seq, seq.num_computed, num_drafts)
        self._schedule(seq, chunk=None, num_drafts=num_drafts, room=room)

    def _schedule_decode_ahead(self, seq: Sequence, depth: int) -> None:
        """Plans a step for a sequence that is still in the running step, whose result is not known.

        With 10 tokens and 3 drafts in the running step, the next step starts somewhere from position
        10 to 13, and needs pages for any of those. If the pages are not free, the sequence waits.
        """
        num_drafts = min(depth, seq.num_left - 2)
        if self._grow_if_free(seq, self._room_to_decode(seq, self._latest_start(seq), num_drafts)):
            self._add_to_step(seq, chunk=None, num_drafts=num_drafts, copy_from=None)

    def _add_context_run(self, seq: Sequence, run: ContextRun) -> None:
        """Gives a sequence of the step its run, unless another sequence would lose its pages for that."""
        room = min(self._latest_start(seq) + 1 + run.length, seq.num_cacheable + seq.num_left)
        if self._grow_if_free(seq, room):
            sequences = self._steps[-1].sequences
            sequences[seq] = sequences[seq]._replace(context_run=run)

    def _latest_start(self, seq: Sequence) -> int:
        """Returns where a decoding sequence's new step starts, if a running step accepts all its drafts."""
        running = self._steps[0].sequences.get(seq) if self.config.overlaps_steps else None
        return seq.num_computed + (1 + running.most_drafts if running else 0)

    def _room_to_decode(self, seq: Sequence, start: int, num_drafts: int) -> int:
        """Counts the tokens that its pages must hold, to draft and verify from that position."""
        num_slots = 1 + num_drafts
        if num_drafts and self.config.num_drafter_slots:
            num_slots = max(num_slots, self.config.num_drafter_slots(num_drafts))
        most_ever_run = seq.num_cacheable + seq.num_left
        return min(start + num_slots, most_ever_run)

    def _schedule(
        self,
        seq: Sequence,
        chunk: PrefillChunk | None,
        num_drafts: int,
        room: int,
    ) -> None:
        """Adds the sequence to the step, if it can get pages for `room` tokens."""
        if seq.params and room > self.capacity:
            if not seq.num_in_flight:
                seq.min_length = room
                self._queues.retract(seq)  # so that it holds up nobody
            return
        index = seq.next_page_index
        partial_page = seq.pages[index] if seq.ends_in_partial_page else None
        if not (self._grower.grow(seq, room) and self._grower.make_writable(seq)):
            self._stalled = self._stalled or seq
            return
        # If the partial page was replaced, the step copies it, and takes over the hold on it.
        copy_from = None if partial_page == seq.pages[index] else partial_page
        self._add_to_step(seq, chunk, num_drafts, copy_from)

    def _add_to_step(
        self,
        seq: Sequence,
        chunk: PrefillChunk | None,
        num_drafts: int,
        copy_from: int | None,
    ) -> None:
        scheduled = self._slots.schedule(seq, chunk, num_drafts, copy_from)
        seq.num_in_flight += scheduled.num_tokens
        self._steps[-1].sequences[seq] = scheduled

    def _grow_if_free(self, seq: Sequence, num_tokens: int) -> bool:
        num_needed = seq.num_pages_for(num_tokens) - len(seq.pages)
        fits = num_tokens <= self.capacity and num_needed <= self.allocator.num_available
        return fits and self._grower.grow(seq, num_tokens)


def _advance(seq: Sequence, scheduled: ScheduledSequence, result: StepResult) -> None:
    start = seq.num_computed
    if scheduled.chunk:
        seq.num_computed = scheduled.chunk.stop
        seq.num_scored += len(result.prompt_logprobs)
        seq.counts.computed_spans += ((start, scheduled.chunk.stop),)
    else:
        if not seq.owns_tokens:
            seq.tokens = list(seq.tokens)
            seq.owns_tokens = True
        seq.tokens += result.tokens
        seq.num_computed += len(result.tokens)
        seq.counts.drafted_tokens += len(result.drafts)
        seq.counts.accepted_tokens += result.num_accepted
    if start < seq.recompute_below:
        seq.counts.recomputed_tokens += min(scheduled.num_tokens, seq.recompute_below - start)
