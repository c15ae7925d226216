"""All of a worker's decisions, for either role. It takes events and returns commands, and touches nothing else."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kvbaton.engine.sequence import Counts, Result, Sequence
from kvbaton.engine.speculative.tuner import Depth
from kvbaton.server.protocol import messages as wire
from kvbaton.server.protocol.messages import MOST_KILLS, PATIENCE, Output, Peer
from kvbaton.server.worker import events
from kvbaton.server.worker.events import Command, Compile, Event, Keep, Send, Share, Step
from kvbaton.server.worker.handoff.receiver import Fetcher, Sources
from kvbaton.server.worker.handoff.sender import Sender
from kvbaton.server.worker.state import Site

_COUNTERS = {
    "drafted_tokens": "spec_decode_num_draft_tokens_total",
    "accepted_tokens": "spec_decode_num_accepted_tokens_total",
    "recomputed_tokens": "recomputed_tokens_total",
    "cached_tokens": "prefix_cache_hits_total",
}


@dataclass
class Request:
    router: str
    seq: Sequence
    kills: int
    asked: float
    serial: int = 0


class Node:
    def __init__(self, site: Site, depth: Depth) -> None:
        self.site, self.scheduler, self.depth = site, site.scheduler, depth
        self.fetcher, self.sender = Fetcher(site, self._killed), Sender(site, self._remove)
        self.requests: dict[str, Request] = {}
        self.draining = False
        self._keeping: dict[int, tuple[list[int], Callable[[], None]]] = {}
        self._keeps = 0

    @property
    def idle(self) -> bool:
        return not (self.requests or self.sender.deliveries or self.scheduler.stepping)

    def handle(self, event: Event, now: float) -> list[Command]:
        site = self.site
        site.now = now
        match event:
            case events.Received(sender, message):
                self._receive(sender, message)
            case events.Stepped(results, seconds):
                self._stepped(results, seconds)
            case events.Wrote():
                self.sender.wrote(event)
            case events.Loaded(number, found):
                self.fetcher.loaded(number, found)
            case events.Kept(number):
                pages, then = self._keeping.pop(number)
                for page in pages:
                    self.scheduler.pages.release(page)
                then()
            case events.Compiled(id) if id in self.requests:
                self.scheduler.add(self.requests[id].seq)
            case events.Tick():
                self.fetcher.tick()
                self.sender.tick()
                for request in [r for r in self.requests.values() if now - r.asked > 2 * PATIENCE]:
                    self._remove(request.seq)
        self._schedule()
        commands, site.commands = site.commands, []
        return commands

    def _receive(self, sender: str, message: wire.Message) -> None:
        match message:
            case wire.Submit() if message.id not in self.requests:
                self._submit(sender, message)
            case wire.Abort(id) if id in self.requests:
                self._remove(self.requests[id].seq)
            case wire.Poll(wanted):
                self._polled(sender, wanted)
            case wire.Grant():
                self.sender.granted(sender, message)
            case wire.Ask():
                self.sender.asked(sender, message)
            case wire.Working():
                self.fetcher.working(sender, message)
            case wire.Written():
                self.fetcher.written(sender, message)
            case wire.Closed():
                self.fetcher.closed(sender, message)
            case wire.Gone():
                self.fetcher.gone(sender)

    def _submit(self, router: str, m: wire.Submit) -> None:
        site = self.site
        seq = site.sequence(m.id, m.tokens, m.prompt_length, m.params, m.salt)
        seq.scored = m.scored
        request = self.requests[m.id] = Request(router, seq, m.kills, site.now)
        self.fetcher.sources[seq] = Sources(m.salt, m.prefills)
        fits = m.prompt_length + m.params.max_tokens <= site.context
        self._output(request, Result(error=None if fits else f"the request does not fit in {site.context} tokens"))
        if m.id in self.requests:
            site.counters["prompt_tokens_total"] += m.prompt_length
            if m.params.grammar:
                site.commands.append(Compile(m.id, m.params.grammar))
            else:
                self.scheduler.add(seq)

    def _polled(self, router: str, wanted: list[str]) -> None:
        kept = set(wanted)
        for id, request in list(self.requests.items()):
            if id in kept:
                request.asked = self.site.now
            elif request.router == router:
                self._remove(request.seq)
        report = wire.Report(self.draining, [id for id in wanted if id not in self.requests], self.metrics())
        self.site.commands.append(Send(Peer(router), report))

    def _remove(self, seq: Sequence) -> None:
        self.requests.pop(seq.id, None)
        self.fetcher.drop(seq)
        self.site.remove(seq)

    def _killed(self, seq: Sequence) -> None:
        """A prefill worker died while it had this sequence."""
        if request := self.requests.get(seq.id):
            request.kills += 1
            self._output(request, Result(error=wire.KILLER if request.kills >= MOST_KILLS else None))

    def _output(self, request: Request, result: Result) -> None:
        seq, counters = request.seq, self.site.counters
        counts, seq.counts = seq.counts, Counts()
        for name, counter in _COUNTERS.items():
            counters[counter] += getattr(counts, name)
        counters["generation_tokens_total"] += len(result.tokens)
        reason = "error" if result.error else seq.finish_reason
        output = Output(
            seq.id, request.serial, result.tokens, result.logprobs, counts, request.kills, reason, result.error
        )
        request.serial += 1
        self.site.commands.append(Send(Peer(request.router), output))
        if reason:
            self._remove(seq)

    def _stepped(self, results: list[Result], seconds: float) -> None:
        site, scheduler = self.site, self.scheduler
        self.depth.observe(list(scheduler.stepping.values()), results, seconds)
        for seq, work in scheduler.stepping.items():
            if not work.samples:
                seq.counts.prefill_ms += 1000 * seconds
                site.counters["prefill_tokens_total"] += work.stop - work.start
        advanced = scheduler.advance(results)
        if "store" in site.tiers and site.reuse:
            site.commands += [Share(seq.pages[index], seq.key(index)) for seq, index in scheduler.published]
        scheduler.published.clear()
        for seq, result in advanced:
            if seq.params and (result.tokens or result.logprobs or result.error):
                self._output(self.requests[seq.id], result)

    def _schedule(self) -> None:
        scheduler = self.scheduler
        self._admit()
        if scheduler.running and not scheduler.stepping:
            works = scheduler.plan(self.depth.choose(len(scheduler.running)))
            self.site.counters["num_retractions_total"] += len(scheduler.retracted)
            scheduler.retracted.clear()
            for seq in scheduler.stepping:
                self.site.dequeue(seq)
            if works:
                self._after_evictions(lambda: self.site.commands.append(Step(works)))
        self.sender.pump()

    def _admit(self) -> None:
        if self.scheduler.waiting:
            for seq in self.scheduler.admit(self.fetcher.quarantined):
                self._after_evictions(partial(self._fill, seq))

    def _fill(self, seq: Sequence) -> None:
        if seq in self.scheduler.filling:  # and was not removed while it waited
            self.fetcher.begin(seq)

    def _after_evictions(self, then: Callable[[], None]) -> None:
        """Pages that were just allocated may be written once their old contents are in the host tier."""
        pages = self.scheduler.pages
        evicted, pages.evicted = pages.evicted, []
        if not (evicted and "host" in self.site.tiers):
            return then()
        for page, _ in evicted:
            pages.hold(page)
        self._keeps += 1
        self._keeping[self._keeps] = [page for page, _ in evicted], then
        self.site.commands.append(Keep(self._keeps, evicted))

    def metrics(self) -> dict[str, float]:
        scheduler, pages = self.scheduler, self.scheduler.pages
        return {
            **self.site.counters,
            "num_requests_running": len(scheduler.running),
            "num_requests_waiting": len(scheduler.waiting) + len(scheduler.filling),
            "kv_cache_usage_perc": pages.held / pages.count,
            "kv_pages": pages.count,
            "kv_pages_held": pages.held,
            "kv_pages_quarantined": self.fetcher.quarantined,
        }
