"""Repetition, frequency and presence penalties, at a cost that depends on the vocabulary and not on the context."""

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.runner.device import upload
from kvbaton.engine.scheduler.step import ScheduledSequence


class TokenHistory:
    """The summary of a sequence's tokens that its sampling depends on.

    Drafts may yet be rejected, so each call is given its own, and none of them is remembered.
    """

    def __init__(self, seq: ScheduledSequence, vocab_size: int, device: torch.device) -> None:
        assert seq.params is not None
        self._params = seq.params
        self._device = device
        self._num_prompt_left = seq.prompt_length
        self._answer: list[int] = []  # and after it, the drafts of the last call to `answer`
        self._answer_length = 0
        # For each token: the repetition penalty once it has occurred, and until then 1, which changes no bit.
        self._factors: Tensor | None = None
        # For each token: how often the answer has it.
        self._counts: Tensor | None = None
        if self._params.repetition_penalty != 1:
            self._factors = torch.ones(vocab_size, dtype=torch.float32, device=device)
        if self._params.frequency_penalty or self._params.presence_penalty:
            self._counts = torch.zeros(vocab_size, dtype=torch.int32, device=device)

    @property
    def has_penalties(self) -> bool:
        return self._factors is not None or self._counts is not None

    def extend(self, tokens: list[int]) -> None:
        answered = tokens[self._num_prompt_left :]
        self._num_prompt_left -= len(tokens) - len(answered)
        self._answer[self._answer_length :] = answered
        self._answer_length += len(answered)
        if self._factors is not None:
            self._mark(self._factors, upload(tokens, self._device, np.int64))
        if self._counts is not None:
            self._count(self._counts, upload(answered, self._device, np.int64))

    def answer(self, drafts: list[int]) -> list[int]:
        """The answer and then the drafts. It is not a copy, so it holds only until the next call."""
        self._answer[self._answer_length :] = drafts
        return self._answer

    def penalize(self, logits: Tensor, drafts: Tensor) -> None:
        """In place. Elementwise arithmetic only, which is exact whatever torch does with the shapes."""
        params = self._params
        if self._factors is not None:
            factors = self._mark(self._factors.clone(), drafts) if len(drafts) else self._factors
            factors = factors[: len(logits)]
            torch.where(logits > 0, logits / factors, logits * factors, out=logits)
        if self._counts is not None:
            counts = self._count(self._counts.clone(), drafts) if len(drafts) else self._counts
            counts = counts[: len(logits)]
            logits -= counts * params.frequency_penalty + (counts > 0) * params.presence_penalty

    def _mark(self, factors: Tensor, tokens: Tensor) -> Tensor:
        penalty = torch.tensor(self._params.repetition_penalty, dtype=torch.float32)  # torch refuses one past float32
        return factors.index_fill_(0, tokens, float(penalty.numpy()))

    def _count(self, counts: Tensor, tokens: Tensor) -> Tensor:
        return counts.index_add_(0, tokens, counts.new_ones(len(tokens)))
