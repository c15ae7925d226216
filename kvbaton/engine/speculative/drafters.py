"""Ways to guess the next tokens. A draft depends only on the sequence's tokens and pages."""

from array import array
from typing import Protocol

import numpy as np
from torch import Tensor

from kvbaton.engine.models.family import Model
from kvbaton.engine.runner.batch import Batch, BatchRunner, ForwardPass, SequenceRows
from kvbaton.engine.runner.device import upload
from kvbaton.engine.runner.summaries import SummaryCache
from kvbaton.engine.sampling.sampler import Sampler, SampleRows
from kvbaton.engine.scheduler.step import ScheduledSequence

_LONGEST_NGRAM = 4


class Drafter(Protocol):
    def draft(self, sequences: list[ScheduledSequence]) -> list[list[int]]:
        """Up to `num_drafts` tokens or placeholders for each sequence. It may write only slots from `start` on.

        The sequences come sorted by `num_drafts`, highest first.
        """


class NgramDrafter:
    """Repeats what followed the latest earlier occurrence of the longest matching suffix."""

    def __init__(self) -> None:
        # Turning a list into an array takes far longer than searching it.
        self._arrays = SummaryCache(lambda _: array("i"))

    def keep_only(self, sequences: list[ScheduledSequence]) -> None:
        self._arrays.keep_only(sequences)

    def draft(self, sequences: list[ScheduledSequence]) -> list[list[int]]:
        return [self._lookup(np.frombuffer(self._arrays.get(seq), np.intc), seq.num_drafts) for seq in sequences]

    def _lookup(self, tokens: np.ndarray, num_drafts: int) -> list[int]:
        match_ends = np.flatnonzero(tokens[:-1] == tokens[-1])
        if not len(match_ends):
            return []
        for back in range(1, min(_LONGEST_NGRAM, len(tokens))):
            longer = match_ends[(match_ends >= back) & (tokens[match_ends - back] == tokens[-1 - back])]
            if not len(longer):
                break
            match_ends = longer
        continuation = tokens[match_ends[-1] + 1 :][:num_drafts]
        return np.resize(continuation, num_drafts).tolist()  # which repeats it if it is too short


def _draft_one_by_one(
    sequences: list[ScheduledSequence], next_logits: ForwardPass, batch_runner: BatchRunner, sampler: Sampler
) -> list[list[int]]:
    """Samples with the noise that the target model will use, so a good guess is the target's own sample."""
    drafts: list[list[int]] = [[] for _ in sequences]
    for depth in range(sequences[0].num_drafts):
        rows = [SampleRows(seq, run) for seq, run in zip(sequences, drafts, strict=True) if seq.num_drafts > depth]
        batch = [SequenceRows([(run or seq.tokens)[-1]], seq.start + depth, seq.pages) for seq, run, _ in rows]
        logits = sampler.process(batch_runner.run(next_logits, batch), rows, drafting=True)
        tokens = sampler.sample(logits, rows)
        for row, token in zip(rows, tokens, strict=True):
            row.drafts.append(token)
    return drafts


class StandaloneDrafter:
    """A smaller model, whose fields lie in the same pages as the target's."""

    def __init__(self, model: Model, batch_runner: BatchRunner, sampler: Sampler) -> None:
        self._model = model
        self._batch_runner = batch_runner
        self._sampler = sampler

    def draft(self, sequences: list[ScheduledSequence]) -> list[list[int]]:
        return _draft_one_by_one(sequences, self.next_logits, self._batch_runner, self._sampler)

    def next_logits(self, batch: Batch) -> Tensor:
        return self._model.logits(self._model.forward(batch))


class MtpDrafter:
    """Starts from the last page's carry, then feeds the MTP layer its own output."""

    def __init__(
        self, model: Model, batch_runner: BatchRunner, sampler: Sampler, max_sequences: int, page_size: int
    ) -> None:
        assert model.mtp is not None
        self._model = model
        self._mtp = model.mtp
        self._ops = model.ops
        self._batch_runner = batch_runner
        self._sampler = sampler
        self._page_size = page_size
        # Each sequence's latest hidden state. It stays put, because recorded passes read and write it.
        max_rows = self._ops.recorded_rows(max_sequences) or max_sequences
        self._hidden = self._ops.empty(max_rows, self._mtp.carry.shape[2]).zero_()

    def draft(self, sequences: list[ScheduledSequence]) -> list[list[int]]:
        last_pages = [seq.pages[(seq.start - 1) // self._page_size] for seq in sequences]
        self._ops.read(self._mtp.carry, upload(last_pages, self._ops.device), out=self._hidden[: len(sequences)])
        return _draft_one_by_one(sequences, self.next_logits, self._batch_runner, self._sampler)

    def next_logits(self, batch: Batch) -> Tensor:
        previous_hidden = self._hidden[: len(batch.tokens)]
        hidden = self._mtp.forward(self._model.embed(batch), previous_hidden, batch)
        # Each sequence has one row, which is its own previous row. So this is a copy, by an op that can be recorded.
        self._ops.read(hidden[:, None], batch.previous_rows, out=previous_hidden)
        return self._model.logits(hidden, draft=True)
