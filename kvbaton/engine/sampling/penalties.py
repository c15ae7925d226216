"""Applies repetition, frequency and presence penalties, at a cost that ignores the context's length."""

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.runner.device import upload
from kvbaton.engine.scheduler.sequence import SequenceParams


class TokenHistory:
    """Summarizes the tokens of one sequence, as far as its sampling depends on them.

    Drafts may yet be rejected, so each call is given its own drafts, and none is remembered.
    """

    def __init__(
        self,
        params: SequenceParams,
        prompt_length: int,
        vocab_size: int,
        device: torch.device,
    ) -> None:
        self._params = params
        self._prompt_length = prompt_length
        self._device = device
        self.num_tokens = 0  # that `extend` has been given
        self._answer: list[int] = []  # followed by the drafts of the last call to `answer`
        self._answer_length = 0
        # For each token id: the repetition penalty once it has occurred, and until then 1, which
        # changes no bit.
        self._factors: Tensor | None = None
        # For each token id: how often the answer has it.
        self._counts: Tensor | None = None
        if params.repetition_penalty != 1:
            self._factors = torch.ones(vocab_size, dtype=torch.float32, device=device)
        if params.frequency_penalty or params.presence_penalty:
            self._counts = torch.zeros(vocab_size, dtype=torch.int32, device=device)

    def extend(self, tokens: list[int]) -> None:
        """Takes in the sequence's next tokens."""
        num_prompt_left = max(0, self._prompt_length - self.num_tokens)
        answered = tokens[num_prompt_left:]
        self.num_tokens += len(tokens)
        self._answer[self._answer_length :] = answered
        self._answer_length += len(answered)
        if self._factors is not None:
            self._mark(self._factors, upload(tokens, self._device, np.int64))
        if self._counts is not None:
            self._count(self._counts, upload(answered, self._device, np.int64))

    def answer(self, drafts: list[int]) -> list[int]:
        """Returns the answer and then the drafts, in a list that the next call changes."""
        self._answer[self._answer_length :] = drafts
        return self._answer

    def penalize(self, logits: Tensor, drafts: Tensor) -> None:
        """Changes one row in place. Elementwise arithmetic is exact whatever torch does with shapes."""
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
        # The penalty is rounded first, because `index_fill_` refuses a number past float32's range.
        penalty = torch.tensor(self._params.repetition_penalty, dtype=torch.float32)
        return factors.index_fill_(0, tokens, float(penalty.numpy()))

    def _count(self, counts: Tensor, tokens: Tensor) -> Tensor:
        return counts.index_add_(0, tokens, counts.new_ones(len(tokens)))
