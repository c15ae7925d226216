"""Ways to guess the next tokens. A drafter keeps nothing between steps: its state is in the pages, or nowhere."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from torch import Tensor

from kvbaton.engine.batch import Batch, Batcher, Span
from kvbaton.engine.device import upload
from kvbaton.engine.models.deepseek_v32 import Model
from kvbaton.engine.sampling import Sampler
from kvbaton.engine.sequence import Work

_LONGEST_NGRAM = 4


class Drafter(Protocol):
    def draft(self, works: list[Work]) -> list[list[int]]:
        """Up to `depth` tokens or stand-ins each, writing only slots from `start` on. The deepest work comes first."""


class NgramDrafter:
    """Repeats what followed the latest earlier occurrence of the longest matching suffix."""

    def draft(self, works: list[Work]) -> list[list[int]]:
        return [self._lookup(np.array(work.tokens), work.depth) for work in works]

    def _lookup(self, tokens: np.ndarray, depth: int) -> list[int]:
        ends = np.flatnonzero(tokens[:-1] == tokens[-1])
        for back in range(1, min(_LONGEST_NGRAM, len(tokens))):
            longer = ends[(ends >= back) & (tokens[ends - back] == tokens[-1 - back])]
            if not len(longer):
                break
            ends = longer
        return np.resize(tokens[ends[-1] + 1 :], depth).tolist() if len(ends) else []


def _unroll(works: list[Work], sampler: Sampler, logits_for: Callable[[list[Span]], Tensor]) -> list[list[int]]:
    """One token at a time, with the noise that the target will use, so a good guess is the target's own sample."""
    drafts: list[list[int]] = [[] for _ in works]
    for step in range(works[0].depth):
        rows = [(work, run) for work, run in zip(works, drafts, strict=True) if work.depth > step]
        spans = [Span((run or work.tokens)[-1:], work.start + step, work.pages) for work, run in rows]
        for (_, run), token in zip(rows, sampler.sample(logits_for(spans), rows), strict=True):
            run.append(token)
    return drafts


class StandaloneDrafter:
    """A smaller model, whose fields lie in the same pages as the target's."""

    def __init__(self, model: Model, batcher: Batcher, sampler: Sampler) -> None:
        self.model, self.batcher, self.sampler = model, batcher, sampler

    def _logits(self, batch: Batch) -> Tensor:
        return self.model.logits(self.model.forward(batch))

    def draft(self, works: list[Work]) -> list[list[int]]:
        return _unroll(works, self.sampler, lambda spans: self.batcher.run(self._logits, spans))


class MtpDrafter:
    """Starts from the carry, then feeds the MTP layer its own output."""

    def __init__(self, model: Model, batcher: Batcher, sampler: Sampler, max_spans: int, page_size: int) -> None:
        assert model.mtp is not None
        self.model, self.mtp, self.batcher, self.sampler, self.page_size = model, model.mtp, batcher, sampler, page_size
        self.hidden = model.ops.empty(model.ops.recorded_rows(max_spans) or max_spans, model.config.hidden_size).zero_()

    def _logits(self, batch: Batch) -> Tensor:
        ops, before = self.model.ops, self.hidden[: len(batch.tokens)]
        hidden = self.mtp(self.model.embed(batch), before, batch)
        ops.read(hidden[:, None], batch.previous, out=before)  # each span is one row, so this is a copy
        return self.model.logits(hidden, draft=True)

    def draft(self, works: list[Work]) -> list[list[int]]:
        pages = upload([work.pages[(work.start - 1) // self.page_size] for work in works], self.hidden.device)
        self.model.ops.read(self.mtp.carry, pages, out=self.hidden[: len(works)])
        return _unroll(works, self.sampler, lambda spans: self.batcher.run(self._logits, spans))
