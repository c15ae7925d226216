"""The end of a step: from a batch's final hidden states to each sequence's result."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.engine.cache.pool import ModelFields
from kvbaton.engine.models.family import Model
from kvbaton.engine.models.routed_experts import RoutedExperts
from kvbaton.engine.runner.device import SampledTokens, download, upload
from kvbaton.engine.sampling.grammar import GrammarMatchers
from kvbaton.engine.sampling.logprobs import DeviceLogprobs
from kvbaton.engine.sampling.sampler import Sampler, SampleRows
from kvbaton.engine.scheduler.step import NAN_LOGITS_ERROR, ScheduledSequence, StepResult
from kvbaton.engine.speculative.carries import carry_pages

SCORED_ROWS = 128  # of a prompt, whose logits are held at once


class _Scored(NamedTuple):
    finite: Tensor
    table: DeviceLogprobs


@dataclass(slots=True)
class _Entry:
    seq: ScheduledSequence
    result: StepResult
    first_sample: int = 0  # among the rows that are sampled
    first_reported: int = 0  # among those whose logprobs are reported
    scored: list[_Scored] = field(default_factory=list)

    @property
    def first_row(self) -> int:
        """In the batch."""
        return self.result.rows.start


class _Verified(NamedTuple):
    """A row for each pending token and each draft. The lists may hold placeholders."""

    samples: list[int]
    finite: list[int]  # whether the row's logits are
    logprobs: DeviceLogprobs | None


def _read_scores(parts: list[_Scored], num_alternatives: int, result: StepResult) -> None:
    if all(part.finite.numpy().all() for part in parts):
        for part in parts:
            result.prompt_logprobs += part.table.read(slice(None), num_alternatives)
    else:
        result.error = NAN_LOGITS_ERROR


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

    def launch(
        self, model: Model, sequences: list[ScheduledSequence], drafts: list[list[int]], hidden: Tensor
    ) -> Callable[[], list[StepResult]]:
        """Returns what reads the results, once the host has waited for the device."""
        entries, num_rows = [], 0
        for seq, own_drafts in zip(sequences, drafts, strict=True):
            rows = range(num_rows, num_rows + seq.stop - seq.start)
            entries.append(_Entry(seq, StepResult(own_drafts, batch_hidden=hidden, rows=rows)))
            num_rows = rows.stop + len(own_drafts)
        sampling = [entry for entry in entries if entry.seq.samples]
        verified = self._verify(model, hidden, sampling) if sampling else _Verified([], [], None)
        if model.mtp:
            pages = carry_pages(sequences, drafts, verified.samples, self._sampled, self._fields.page_size)
            model.ops.write(model.mtp.carry, pages, hidden)
        for entry in entries:
            if entry.seq.score_from is not None:
                self._score_prompt(model, entry, hidden, max(entry.seq.start, entry.seq.score_from))
        return partial(self._results, model, entries, verified, hidden)

    def _verify(self, model: Model, hidden: Tensor, entries: list[_Entry]) -> _Verified:
        """Sample after each pending token, and after each draft."""
        rows: list[SampleRows] = []
        indices: list[int] = []
        for entry in entries:
            drafts, entry.first_sample = entry.result.drafts, len(indices)
            rows.append(SampleRows(entry.seq, drafts, num_rows=len(drafts) + 1))
            indices += range(entry.first_row, entry.first_row + len(drafts) + 1)
        if len(indices) < len(hidden):  # the batch has prompt rows too
            hidden = model.ops.read(hidden[:, None], upload(indices, hidden.device))
        logits = model.logits(hidden)
        processed = self._sampler.process(logits, rows)
        samples = self._sampler.sample(processed, rows)
        finite = self._sampled.add(model.ops.finite_rows(logits))
        return _Verified(samples, finite, self._report(model, entries, logits, processed, samples))

    def _report(
        self, model: Model, entries: list[_Entry], logits: Tensor, processed: Tensor, samples: list[int]
    ) -> DeviceLogprobs | None:
        """For each row that may turn out to be kept, of the sequences that ask."""
        parts: list[Tensor] = []
        tokens: list[int] = []
        most_alternatives = 0
        for entry in entries:
            params, drafts, first = entry.seq.params, entry.result.drafts, entry.first_sample
            if params is None or params.logprobs is None:
                continue
            rows = slice(first, first + len(drafts) + 1)
            if not self._sampled.on_device:  # the host knows already which drafts were right
                rows = slice(first, first + StepResult(drafts, samples[rows]).num_accepted + 1)
            if params.processed_logprobs:
                parts.append(self._sampler.as_sampled(processed[rows], params, samples[rows]))
            else:
                parts.append(logits[rows])
            entry.first_reported = len(tokens)
            tokens += samples[rows]
            most_alternatives = max(most_alternatives, params.logprobs)
        if not parts:
            return None
        return DeviceLogprobs(model.ops.log_softmax(torch.cat(parts)), self._sampled.tensor(tokens), most_alternatives)

    def _score_prompt(self, model: Model, entry: _Entry, hidden: Tensor, first: int) -> None:
        seq = entry.seq
        assert seq.params is not None
        for start in range(first, seq.stop, SCORED_ROWS):
            next_tokens = seq.tokens[start + 1 : min(start + SCORED_ROWS, seq.stop) + 1]
            logits = model.logits(hidden[entry.first_row + start - seq.start :][: len(next_tokens)])
            tokens, num_alternatives = upload(next_tokens, hidden.device), seq.params.prompt_logprobs or 0
            table = DeviceLogprobs(model.ops.log_softmax(logits), tokens, num_alternatives, ranked=True)
            entry.scored.append(_Scored(download(model.ops.finite_rows(logits)), table))

    def _results(self, model: Model, entries: list[_Entry], verified: _Verified, hidden: Tensor) -> list[StepResult]:
        samples, finite = self._sampled.to_host(verified.samples), self._sampled.to_host(verified.finite)
        for entry in entries:
            seq, result, params = entry.seq, entry.result, entry.seq.params
            if seq.samples:
                self._accept(model, entry, samples, finite, hidden)
            if params is None:
                continue
            if verified.logprobs and result.tokens and params.logprobs is not None:
                rows = slice(entry.first_reported, entry.first_reported + len(result.tokens))
                result.logprobs = verified.logprobs.read(rows, params.logprobs)
            if entry.scored:
                _read_scores(entry.scored, params.prompt_logprobs or 0, result)
            if result.tokens and params.routed_experts:
                result.routed_experts = self._read_experts(seq, seq.start + len(result.tokens))
        return [entry.result for entry in entries]

    def _accept(self, model: Model, entry: _Entry, samples: list[int], finite: list[int], hidden: Tensor) -> None:
        """Keep the sequence's samples up to and including the first that differs from its draft.

        They also end before a row whose logits are not finite. Only the pending token's row fails a request. If a
        draft's row is the bad one, that draft is pending in the next step, so the request fails after the same
        tokens as it would without speculation.
        """
        seq, result = entry.seq, entry.result
        assert seq.params is not None
        result.drafts = self._sampled.to_host(result.drafts)
        for index, draft in enumerate([*result.drafts, None], entry.first_sample):
            if not finite[index]:
                self._rewind_carry(model, entry, hidden)
                break
            token = samples[index]
            result.tokens.append(token)
            if token != draft or token in seq.params.stop_token_ids:
                break
        grammar_error = self._grammars.errors.pop(seq.id, None)
        result.error = grammar_error if result.tokens else NAN_LOGITS_ERROR

    def _rewind_carry(self, model: Model, entry: _Entry, hidden: Tensor) -> None:
        """The device took a bad row to be committed. The page may yet be shared, so it gets the last good row's."""
        if model.mtp and entry.result.tokens:
            last = len(entry.result.tokens) - 1
            page = entry.seq.pages[(entry.seq.start + last) // self._fields.page_size]
            model.ops.write(model.mtp.carry, upload([page], hidden.device), hidden[entry.first_row + last][None])
            self._sampled.wait()

    def _read_experts(self, seq: ScheduledSequence, stop: int) -> bytes:
        start = 0 if len(seq.tokens) == seq.prompt_length else seq.start
        return self._routed_experts.read(self._fields, seq.pages, start, stop)
