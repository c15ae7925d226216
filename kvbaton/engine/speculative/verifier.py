"""Turns a batch's final hidden states into each sequence's result."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.engine.cache.pool import ModelFields
from kvbaton.engine.models.family import Model
from kvbaton.engine.models.routed_experts import RoutedExperts
from kvbaton.engine.runner.device import download, upload
from kvbaton.engine.runner.sequences import SequenceStep
from kvbaton.engine.sampling.logprobs import DeviceLogprobs
from kvbaton.engine.sampling.sampler import Sampler, SampleRows
from kvbaton.engine.scheduler.step import NAN_LOGITS_ERROR

MAX_SCORED_ROWS = 128  # of a prompt, whose logits are held at once


class _ScoredRows(NamedTuple):
    is_finite: Tensor
    logprobs: DeviceLogprobs


@dataclass(slots=True)
class Verification:
    """Holds what the device is working out for a batch. `Verifier.read` takes it after the wait."""

    # These two have an entry for each pending token and each draft, which may be a placeholder.
    samples: list[int] = field(default_factory=list)
    is_finite: list[int] = field(default_factory=list)  # whether that row's logits are all finite
    logprobs: DeviceLogprobs | None = None
    first_logprob_rows: dict[SequenceStep, int] = field(default_factory=dict)  # in `logprobs`
    prompt_scores: dict[SequenceStep, list[_ScoredRows]] = field(default_factory=dict)


def _count_kept(drafts: list[int], samples: list[int]) -> int:
    """Counts a sequence's samples, up to and including the first that differs from its draft."""
    count = 1
    while count <= len(drafts) and samples[count - 1] == drafts[count - 1]:
        count += 1
    return count


class Verifier:
    """Samples after the pending token and after each draft, and keeps the drafts that match."""

    def __init__(
        self,
        sampler: Sampler,
        fields: ModelFields,
        routed_experts: RoutedExperts,
    ) -> None:
        self._sampler = sampler
        self._sampled = sampler.sampled
        self._fields = fields
        self._routed_experts = routed_experts

    def launch(self, model: Model, parts: list[SequenceStep], hidden: Tensor) -> Verification:
        """Queues all the sampling and scoring of a batch, without waiting for the device."""
        verification = Verification()
        sampling: list[SequenceStep] = []
        first_row = 0
        for part in parts:
            rows = range(first_row, first_row + part.stop - part.start)
            part.result.batch_hidden = hidden
            part.result.rows = rows
            first_row = rows.stop + len(part.drafts)
            if part.samples:
                sampling.append(part)
            elif part.score_from is not None:
                first_position = max(part.start, part.score_from)
                verification.prompt_scores[part] = self._score_prompt(model, part, first_position)
        if sampling:
            if len(sampling) < len(parts):
                hidden = self._without_prompt_rows(model, sampling, hidden)
            self._sample(model, sampling, hidden, verification)
        return verification

    def read(self, parts: list[SequenceStep], verification: Verification) -> list[SequenceStep]:
        """Fills in each part's result, once the host has waited for the device.

        Returns the parts whose tokens end early, before a row whose logits are not finite. Only the
        pending token's row fails a request. If a draft's row is the bad one, that draft is pending in
        the next step, so the request fails after the same tokens as it would without speculation.
        """
        sampling = [part for part in parts if part.samples]
        samples = self._sampled.to_host(verification.samples)
        is_finite = self._sampled.to_host(verification.is_finite)
        drafts = self._sampled.to_host([draft for part in sampling for draft in part.drafts])
        all_are_finite = all(is_finite)
        cut_short = []
        first = 0
        for index, part in enumerate(sampling):
            result = part.result
            params = part.seq.params
            assert params is not None
            stop = first + len(part.drafts) + 1
            first_draft = first - index  # each earlier part has one draft fewer than it has samples
            result.drafts = drafts[first_draft : first_draft + len(part.drafts)]
            tokens = samples[first:stop]
            del tokens[_count_kept(result.drafts, tokens) :]
            if params.stop_token_ids:
                _cut_after_stop_token(tokens, params.stop_token_ids)
            if not all_are_finite and not all(is_finite[first : first + len(tokens)]):
                num_finite = is_finite.index(0, first) - first
                del tokens[num_finite:]
                cut_short.append(part)
            result.tokens = tokens
            result.error = part.seq.grammar_error if tokens else NAN_LOGITS_ERROR
            if tokens and params.routed_experts:
                result.routed_experts = self._read_experts(part)
            first = stop
        _read_logprobs(verification)
        return cut_short

    def _without_prompt_rows(
        self,
        model: Model,
        sampling: list[SequenceStep],
        hidden: Tensor,
    ) -> Tensor:
        indices: list[int] = []
        for part in sampling:
            rows = part.result.rows
            indices += range(rows.start, rows.stop + len(part.drafts))
        return model.ops.read(hidden[:, None], upload(indices, hidden.device))

    def _sample(
        self,
        model: Model,
        parts: list[SequenceStep],
        hidden: Tensor,
        verification: Verification,
    ) -> None:
        rows = [SampleRows(part.seq, part.drafts, len(part.drafts) + 1) for part in parts]
        logits = model.logits(hidden)
        processed = self._sampler.process(logits, rows)
        verification.samples = self._sampler.sample(processed, rows)
        verification.is_finite = self._sampled.add(model.ops.finite_rows(logits))
        self._launch_logprobs(model, parts, logits, processed, verification)

    def _launch_logprobs(
        self,
        model: Model,
        parts: list[SequenceStep],
        logits: Tensor,
        processed: Tensor,
        verification: Verification,
    ) -> None:
        """Computes logprobs for each row that may turn out to be kept, of the sequences that ask."""
        pieces: list[Tensor] = []
        tokens: list[int] = []
        most_alternatives = 0
        stop = 0
        for part in parts:
            first = stop
            stop += len(part.drafts) + 1
            params = part.seq.params
            if params is None or params.logprobs is None:
                continue
            samples = verification.samples[first:stop]
            if not self._sampled.on_device:  # the host knows already which drafts were right
                del samples[_count_kept(part.drafts, samples) :]
            rows = slice(first, first + len(samples))
            if params.processed_logprobs:
                pieces.append(self._sampler.as_sampled(processed[rows], params, samples))
            else:
                pieces.append(logits[rows])
            verification.first_logprob_rows[part] = len(tokens)
            tokens += samples
            most_alternatives = max(most_alternatives, params.logprobs)
        if pieces:
            logprobs = model.ops.log_softmax(torch.cat(pieces))
            token_ids = self._sampled.tensor(tokens)
            verification.logprobs = DeviceLogprobs(logprobs, token_ids, most_alternatives)

    def _score_prompt(
        self,
        model: Model,
        part: SequenceStep,
        first_position: int,
    ) -> list[_ScoredRows]:
        """Computes the logprob of the token after each of the chunk's rows, from that position on."""
        assert part.seq.params is not None
        num_alternatives = part.seq.params.prompt_logprobs or 0
        hidden = part.result.hidden
        scored = []
        for start in range(first_position, part.stop, MAX_SCORED_ROWS):
            stop = min(start + MAX_SCORED_ROWS, part.stop)
            logits = model.logits(hidden[start - part.start : stop - part.start])
            next_tokens = upload(part.seq.tokens[start + 1 : stop + 1], hidden.device)
            logprobs = model.ops.log_softmax(logits)
            table = DeviceLogprobs(logprobs, next_tokens, num_alternatives, ranked=True)
            scored.append(_ScoredRows(download(model.ops.finite_rows(logits)), table))
        return scored

    def _read_experts(self, part: SequenceStep) -> bytes:
        seq = part.seq
        is_first_token = len(seq.tokens) == seq.prompt_length
        start = 0 if is_first_token else part.start
        stop = part.start + len(part.result.tokens)
        return self._routed_experts.read(self._fields, seq.pages, start, stop)


def _cut_after_stop_token(tokens: list[int], stop_token_ids: tuple[int, ...]) -> None:
    for count, token in enumerate(tokens, 1):
        if token in stop_token_ids:
            del tokens[count:]
            return


def _read_logprobs(verification: Verification) -> None:
    for part, first in verification.first_logprob_rows.items():
        assert verification.logprobs and part.seq.params
        rows = slice(first, first + len(part.result.tokens))
        part.result.logprobs = verification.logprobs.read(rows, part.seq.params.logprobs or 0)
    for part, pieces in verification.prompt_scores.items():
        assert part.seq.params
        if not all(piece.is_finite.numpy().all() for piece in pieces):
            part.result.error = NAN_LOGITS_ERROR
            continue
        num_alternatives = part.seq.params.prompt_logprobs or 0
        for piece in pieces:
            part.result.prompt_logprobs += piece.logprobs.read(slice(None), num_alternatives)
