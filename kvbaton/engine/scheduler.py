"""Decides which sequences hold pages and what each step runs. The same for every role; integers only.

A sequence waits, is admitted with all the pages that its tokens need, has them filled by whoever has copies, and
then runs: what is still missing is computed. There is no prefill or decode phase, only a count catching up.
"""

from bisect import insort
from collections.abc import Iterator
from operator import attrgetter

from kvbaton.engine.cache.allocator import Pages
from kvbaton.engine.sequence import Result, Sequence, Work

_by_arrival = attrgetter("arrival")


class Scheduler:
    def __init__(self, pages: int, chunk_size: int, max_running: int) -> None:
        self.pages = Pages(pages)
        self.chunk_size, self.max_running = chunk_size, max_running
        self.waiting: list[Sequence] = []
        self.filling: list[Sequence] = []
        self.running: list[Sequence] = []
        self.stepping: dict[Sequence, Work] = {}  # the step in flight, which holds these sequences' pages
        self.published: list[tuple[Sequence, int]] = []  # pages computed here, for the owner to take
        self.retracted: list[Sequence] = []  # likewise
        self._arrivals = 0
        self._stalled = False

    def add(self, seq: Sequence) -> None:
        self._arrivals += 1
        seq.arrival = self._arrivals
        self.waiting.append(seq)

    def admit(self, quarantined: int = 0) -> Iterator[Sequence]:
        """Reserve pages in order of arrival. The owner fills what it can of each sequence, then calls `start`."""
        for seq in list(self.waiting):
            active = len(self.filling) + len(self.running)
            if active >= self.max_running or (self._stalled and self.running):
                return
            total = seq.pages_for(len(seq.tokens) if seq.params else seq.known)
            if total > self.pages.count - quarantined:
                continue  # it waits for a silent peer, and others need not wait behind it
            cached = list(self._cached(seq))
            needed = total - sum(self.pages.holds[page] > 0 for page in cached)
            if needed + (active if seq.params else 0) > self.pages.available:  # leave each of the others a page
                return
            self._reuse(seq)
            seq.pages += [self.pages.allocate() for _ in range(total - len(seq.pages))]
            self.waiting.remove(seq)
            self.filling.append(seq)
            yield seq

    def _cached(self, seq: Sequence) -> Iterator[int]:
        """The pages in the pool that carry on from the computed count."""
        if seq.computed < seq.reusable:
            for index in range(seq.computed // seq.page_size, seq.pages_for(seq.reusable)):
                if (page := self.pages.find(seq.key(index))) is None:
                    return
                yield page

    def _reuse(self, seq: Sequence) -> None:
        for page in list(self._cached(seq)):
            index, before = seq.computed // seq.page_size, seq.computed
            self.pages.hold(page)
            for replaced in seq.pages[index : index + 1]:
                self.pages.release(replaced)
            seq.pages[index : index + 1] = [page]
            seq.computed = seq.end(index)
            seq.counts.cached_tokens += 0 if seq.owed else seq.computed - before
            if seq.computed % seq.page_size:
                self.pages.forget(page)  # a partial page goes on being written, so it is private again

    def filled(self, seq: Sequence) -> int:
        """A copy has filled the sequence's next page. Returns the tokens gained."""
        index, before = seq.computed // seq.page_size, seq.computed
        seq.computed = seq.end(index)
        if seq.computed % seq.page_size == 0:
            self.pages.publish(seq.pages[index], seq.key(index))
        return seq.computed - before

    def start(self, seq: Sequence) -> None:
        self.filling.remove(seq)
        insort(self.running, seq, key=_by_arrival)

    def requeue(self, seq: Sequence) -> None:
        """Back to waiting. What it has computed stays findable by name, in the pool or wherever evicted pages go."""
        if seq.computed == seq.known and seq.computed % seq.page_size:
            index = seq.computed // seq.page_size
            self.pages.publish(seq.pages[index], seq.key(index))
        seq.owed = max(seq.owed, seq.computed - (seq.computed < seq.known) * (seq.computed % seq.page_size))
        self._unlist(seq)
        self._release(seq)
        insort(self.waiting, seq, key=_by_arrival)

    def remove(self, seq: Sequence) -> None:
        self._unlist(seq)
        if seq not in self.stepping:
            for page in () if seq.shared else seq.pages:
                self.pages.forget(page)
            self._release(seq)

    def _unlist(self, seq: Sequence) -> None:
        for queue in (self.running, self.filling, self.waiting):
            if seq in queue:
                queue.remove(seq)

    def _release(self, seq: Sequence) -> None:
        for page in reversed(seq.pages):  # so that a prefix outlives its continuations
            self.pages.release(page)
        seq.pages, seq.computed = [], 0

    def _grow(self, seq: Sequence, tokens: int) -> bool:
        """Only younger sequences are retracted, so the oldest always advances and none starves."""
        needed = seq.pages_for(tokens) - len(seq.pages)
        while needed > self.pages.available and self.running[-1] is not seq:
            victim = self.running[-1]
            victim.counts.retractions += 1
            self.retracted.append(victim)
            self.requeue(victim)
        if needed > self.pages.available:
            return False
        seq.pages += [self.pages.allocate() for _ in range(needed)]
        return True

    def plan(self, depth: int) -> list[Work]:
        """The next step. Pressure never shortens a draft run, so a request's drafts are the same on every path."""
        assert not self.stepping, "one step at a time"
        budget, self._stalled = self.chunk_size, False
        for seq in self.running:  # retraction shortens this list from its end
            if seq.computed < seq.known and budget:
                self._reuse(seq)  # a twin may have computed these since
            start, drafts = seq.computed, 0
            if start < seq.known:
                stop = min(start + budget, seq.known)
                budget -= stop - start
            elif seq.params:
                left = seq.prompt_length + seq.params.max_tokens - len(seq.tokens)
                stop, drafts = start + 1, max(0, min(depth, left - 1)) if start else 0
            else:
                continue
            if not self._grow(seq, stop + drafts):
                self._stalled = True
            elif stop > start:
                self.stepping[seq] = seq.work(stop, drafts)
        return list(self.stepping.values())

    def advance(self, results: list[Result]) -> list[tuple[Sequence, Result]]:
        """Take in the step's results. The owner removes the sequences that have finished."""
        step, self.stepping, advanced = self.stepping, {}, []
        for (seq, work), result in zip(step.items(), results, strict=True):
            if seq not in self.running:  # removed while the step held it
                self.remove(seq)
                continue
            seq.tokens += result.tokens
            seq.computed = work.start + len(result.tokens) if work.samples else work.stop
            seq.scored += 0 if work.samples else len(result.logprobs)
            seq.counts.drafted_tokens += len(result.drafts)
            seq.counts.accepted_tokens += result.accepted
            seq.counts.recomputed_tokens += max(0, min(work.stop, seq.owed) - work.start)
            for index in range(work.start // seq.page_size, seq.computed // seq.page_size):
                if self.pages.publish(seq.pages[index], seq.key(index)):
                    self.published.append((seq, index))
            advanced.append((seq, result))
        return advanced
