"""The end of a step: from a batch's final hidden states to each sequence's result."""

from typing import NamedTuple

from torch import Tensor

from kvbaton.engine.cache.pool import ModelFields
from kvbaton.engine.device import SampledTokens, upload
from kvbaton.engine.grammar import GrammarMatchers
from kvbaton.engine.models.family import Model
from kvbaton.engine.models.routed_experts import RoutedExperts
from kvbaton.engine.sampling import Sampler, SampleRow
from kvbaton.engine.speculative.carries import carry_pages
from kvbaton.engine.step import NAN_LOGITS_ERROR, ScheduledSequence, StepResult


class _Entry(NamedTuple):
    seq: ScheduledSequence
    result: StepResult
    first_row: int  # in the batch


class _Verified(NamedTuple):
    """A row for each pending token and each draft. The lists may hold placeholders."""

    logits: Tensor
    samples: list[int]
    finite: list[int]  # whether the row's logits are


class Verifier:
    """Samples every row, keeps the drafts that match, and writes the carries. All is queued before the host waits."""

    def __init__(
        self,
        sampler: Sampler,
        sampled: SampledTokens,
        grammars: GrammarMatchers,
        fields: ModelFields,
        routed_experts: RoutedExperts,
    ) -> None:
        self._sampler = sampler
        self._sampled = sampled
        self._grammars = grammars
        self._fields = fields
        self._routed_experts = routed_experts

    def __call__(
        self, model: Model, sequences: list[ScheduledSequence], drafts: list[list[int]], hidden: Tensor
    ) -> list[StepResult]:
        entries, num_rows = [], 0
        for seq, own_drafts in zip(sequences, drafts, strict=True):
            entries.append(_Entry(seq, StepResult(drafts=own_drafts), first_row=num_rows))
            num_rows += seq.stop - seq.start + len(own_drafts)
        sampling = [entry for entry in entries if entry.seq.samples]
        verified = self._verify(model, hidden, sampling) if sampling else _Verified(hidden[:0], [], [])
        if model.mtp:
            pages = carry_pages(sequences, drafts, verified.samples, self._sampled, self._fields.page_size)
            model.ops.write(model.mtp.carry, pages, hidden)

        self._sampled.wait()
        self._accept(model, sampling, verified, hidden)
        for seq, result, first_row in entries:
            num_committed = seq.stop - seq.start + result.num_accepted
            result.hidden = hidden[first_row : first_row + num_committed]
            if seq.score_from is not None:
                self._score_prompt(model, seq, result, seq.score_from)
            if result.tokens and seq.params and seq.params.routed_experts:
                result.routed_experts = self._read_experts(seq, seq.start + len(result.tokens))
        return [entry.result for entry in entries]

    def _verify(self, model: Model, hidden: Tensor, entries: list[_Entry]) -> _Verified:
        """Sample after each pending token, and after each draft."""
        rows, row_indices = [], []
        for seq, result, first_row in entries:
            for count in range(len(result.drafts) + 1):
                rows.append(SampleRow(seq, result.drafts[:count]))
                row_indices.append(first_row + count)
        if len(rows) < len(hidden):  # the batch has prompt rows too
            hidden = model.ops.read(hidden[:, None], upload(row_indices, hidden.device))
        logits = model.logits(hidden)
        samples = self._sampler.sample(logits, rows)
        return _Verified(logits, samples, self._sampled.add(model.ops.finite_rows(logits)))

    def _accept(self, model: Model, entries: list[_Entry], verified: _Verified, hidden: Tensor) -> None:
        """Keep each sequence's samples up to and including the first that differs from its draft.

        They also end before a row whose logits are not finite. Only the pending token's row fails a request. If a
        draft's row is the bad one, that draft is pending in the next step, so the request fails after the same
        tokens as it would without speculation.
        """
        samples = self._sampled.to_host(verified.samples)
        finite = self._sampled.to_host(verified.finite)
        row = 0
        for entry in entries:
            seq, result, _ = entry
            assert seq.params is not None
            result.drafts = self._sampled.to_host(result.drafts)
            for index, draft in enumerate([*result.drafts, None], row):
                if not finite[index]:
                    self._rewind_carry(model, entry, hidden)
                    break
                token = samples[index]
                result.tokens.append(token)
                if token != draft or token in seq.params.stop_token_ids:
                    break
            if result.tokens and seq.params.logprobs is not None:
                kept = verified.logits[row : row + len(result.tokens)]
                if seq.params.processed_logprobs:
                    kept = self._sampler.as_sampled(kept, seq, result.tokens)
                result.logprobs = self._sampler.logprobs(kept, result.tokens, seq.params.logprobs)
            grammar_error = self._grammars.errors.pop(seq.id, None)
            result.error = grammar_error if result.tokens else NAN_LOGITS_ERROR
            row += len(result.drafts) + 1

    def _rewind_carry(self, model: Model, entry: _Entry, hidden: Tensor) -> None:
        """The device took a bad row to be committed. The page may yet be shared, so it gets the last good row's."""
        seq, result, first_row = entry
        if model.mtp and result.tokens:
            last = len(result.tokens) - 1
            page = seq.pages[(seq.start + last) // self._fields.page_size]
            model.ops.write(model.mtp.carry, upload([page], hidden.device), hidden[first_row + last][None])
            self._sampled.wait()

    def _score_prompt(self, model: Model, seq: ScheduledSequence, result: StepResult, score_from: int) -> None:
        assert seq.params is not None
        first = max(seq.start, score_from)
        if first >= seq.stop:
            return
        logits = model.logits(result.hidden[first - seq.start :])
        if model.ops.finite_rows(logits).all():
            next_tokens = seq.tokens[first + 1 : seq.stop + 1]
            result.logprobs = self._sampler.prompt_logprobs(logits, next_tokens, seq.params.prompt_logprobs or 0)
        else:
            result.error = NAN_LOGITS_ERROR

    def _read_experts(self, seq: ScheduledSequence, stop: int) -> bytes:
        start = 0 if len(seq.tokens) == seq.prompt_length else seq.start
        return self._routed_experts.read(self._fields, seq.pages, start, stop)
