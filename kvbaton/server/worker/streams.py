"""Turns a router's submissions into sequences, and their results into outputs. It does no I/O."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from kvbaton.engine.scheduler.sequence import Sequence, SequenceStatus
from kvbaton.engine.scheduler.step import NAN_LOGITS_ERROR, StepResult
from kvbaton.server.protocol.messages import Output, Poll, Returned, Submit, SubmittedChoice, Suspect
from kvbaton.server.protocol.timeouts import ORPHAN_PEER_TIMEOUTS
from kvbaton.server.worker.commands import CompileGrammar
from kvbaton.server.worker.events import GrammarCompiled
from kvbaton.server.worker.handoff.receiver import PageReceiver
from kvbaton.server.worker.handoff.sources import PageSources
from kvbaton.server.worker.state import WorkerState
from kvbaton.server.worker.trials import Trials


@dataclass
class OutputStream:
    """Ties a sequence to the router that submitted it, and that gets its outputs."""

    seq: Sequence
    router_id: str
    trace_context: str
    began: float
    last_polled: float
    next_serial: int = 0
    compiled_grammar: object = None  # this reference keeps the grammar compiled


class StreamManager:
    """Keeps the sequences that routers have submitted, for as long as their routers want them."""

    def __init__(
        self,
        state: WorkerState,
        receiver: PageReceiver,
        trials: Trials,
        remove_sequence: Callable[[Sequence], None],
    ) -> None:
        self._state = state
        self._receiver = receiver
        self._trials = trials
        self._remove_sequence = remove_sequence
        self.streams: dict[str, OutputStream] = {}

    def on_submit(self, router_id: str, submit: Submit) -> None:
        """Makes the choices share the prompt's tokens, its keys, and all the parameters but the seed."""
        prompt = submit.prompt
        sibling = None
        for choice in submit.choices:
            if choice.id in self.streams:
                continue
            seq = self._state.new_sequence(
                id=choice.id,
                tokens=prompt + choice.answer if choice.answer else prompt,
                prompt_length=len(prompt),
                params=replace(submit.params, seed=choice.seed),
                weights_id=submit.weights_id,
                salt=submit.salt,
                sibling=sibling,
            )
            self._begin(seq, router_id, submit, choice)
            sibling = seq

    def on_grammar_compiled(self, event: GrammarCompiled) -> None:
        if stream := self.streams.get(event.sequence_id):
            stream.compiled_grammar = event.compiled
            self._state.scheduler.add(stream.seq)

    def on_abort(self, ids: list[str]) -> None:
        for id in ids:
            if id in self.streams:
                self._remove_sequence(self.streams[id].seq)

    def on_poll(self, router_id: str, poll: Poll) -> None:
        wanted_ids = set(poll.wanted)
        for id, stream in list(self.streams.items()):
            if id in wanted_ids:
                stream.last_polled = self._state.now
            elif stream.router_id == router_id:  # its abort was lost
                self._remove_sequence(stream.seq)

    def tick(self, capacity: int) -> None:
        """Drops orphans, and gives back sequences that exceed `capacity` tokens or lack their weights."""
        state = self._state
        orphan_timeout_s = ORPHAN_PEER_TIMEOUTS * state.peer_timeout_s
        for stream in list(self.streams.values()):
            seq = stream.seq
            if state.now - stream.last_polled > orphan_timeout_s:
                self._remove_sequence(seq)
            elif seq.weights_id not in state.weights_ids:
                self.give_back(seq, Returned(lacks_weights=True))
            elif seq.status is SequenceStatus.WAITING and seq.room_needed > capacity:
                self.give_back(seq, Returned())

    def give_back(self, seq: Sequence, reason: Returned) -> None:
        self.output(seq, StepResult(), reason)

    def output(self, seq: Sequence, result: StepResult, returned: Returned | None = None) -> None:
        """Sends the router a result, or gives the sequence back. It removes a sequence that is done."""
        stream = self.streams[seq.id]
        counters = self._state.counters
        counts = seq.take_counts()
        counters["generation_tokens_total"] += len(result.tokens)
        counters["spec_decode_num_draft_tokens_total"] += counts.drafted_tokens
        counters["spec_decode_num_accepted_tokens_total"] += counts.accepted_tokens
        counters["recomputed_tokens_total"] += counts.recomputed_tokens
        counters["prefix_cache_hits_total"] += counts.cached_tokens
        if result.error == NAN_LOGITS_ERROR:
            counters["nan_logits_total"] += 1
        finish_reason = None if returned else seq.finish_reason
        output = Output(
            id=seq.id,
            serial=stream.next_serial,
            tokens=result.tokens,
            logprobs=result.logprobs,
            prompt_logprobs=result.prompt_logprobs,
            counts=counts,
            finish_reason="error" if result.error else finish_reason,
            error=result.error,
            prefill_id=self._receiver.prefill_ids.pop(seq, None),
            returned=returned,
            routed_experts=result.routed_experts,
        )
        stream.next_serial += 1
        self._state.send_output(stream.router_id, output)
        if output.finish_reason or returned:
            self._remove_sequence(seq)

    def drop(self, seq: Sequence) -> None:
        if stream := self.streams.pop(seq.id, None):
            self._state.record_span(
                "decode",
                stream.trace_context,
                stream.began,
                tokens=len(seq.tokens),
                ended=seq.finish_reason or "unfinished",
            )

    def _begin(self, seq: Sequence, router_id: str, submit: Submit, choice: SubmittedChoice) -> None:
        state = self._state
        suspect = Suspect(router_id, seq.id) if choice.is_suspect else None
        seq.num_scored = submit.num_scored
        seq.recompute_below = choice.recompute_below
        seq.group = "" if suspect else submit.group  # or it might come last, as a surplus choice
        self.streams[seq.id] = OutputStream(
            seq,
            router_id,
            submit.trace_context,
            began=state.now,
            last_polled=state.now,
        )
        has_weights = seq.weights_id in state.weights_ids
        self.output(seq, StepResult(), None if has_weights else Returned(lacks_weights=True))
        if seq.status is SequenceStatus.REMOVED:
            return  # it was given back, or asked for nothing that needs computing
        state.counters["prompt_tokens_total"] += seq.prompt_length
        self._trials.add(seq, suspect)
        self._receiver.sources[seq] = PageSources(
            holders=choice.holders,
            trace_context=submit.trace_context,
            prefills=choice.prefills,
            salt=submit.salt,
            always_hand_off=submit.always_hand_off,
            suspect=suspect,
        )
        if submit.params.grammar:
            state.commands.append(CompileGrammar(seq.id, submit.params.grammar))
        else:
            state.scheduler.add(seq)
