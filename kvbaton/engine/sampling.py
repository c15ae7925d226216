"""From logits to tokens and logprobs. A draw depends only on the parameters and on the tokens before it."""

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.device import Drawn, upload
from kvbaton.engine.grammar import Grammars
from kvbaton.engine.sequence import Logprob, SamplingParams, Work
from kvbaton.kernels.ops import Draws, Ops

Row = tuple[Work, list[int]]  # a sequence, and the drafts between its last token and this draw


def _penalize(logits: Tensor, params: SamplingParams, prompt: list[int], answer: list[int]) -> None:
    """Elementwise arithmetic only, which is exact whatever torch does with the shapes."""

    def tally(tokens: list[int]) -> Tensor:
        return torch.tensor(tokens, dtype=torch.int64).bincount(minlength=len(logits))[: len(logits)].to(logits.device)

    if params.repetition_penalty != 1:
        seen, penalty = tally(prompt + answer).nonzero()[:, 0], params.repetition_penalty
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if params.frequency_penalty or params.presence_penalty:
        counts = tally(answer)
        logits -= counts * params.frequency_penalty + (counts > 0) * params.presence_penalty


def _steered(work: Work, params: SamplingParams) -> bool:
    penalized = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    early = len(work.tokens) - work.prompt_length < params.min_tokens
    return bool(penalized or early or params.logit_bias or params.grammar)


class Sampler:
    def __init__(self, ops: Ops, grammars: Grammars, drawn: Drawn) -> None:
        self.ops, self.grammars, self.drawn = ops, grammars, drawn

    def _steer(self, logits: Tensor, work: Work, params: SamplingParams, drafts: list[int]) -> None:
        """In place. A draft head's logits may stop short of the vocabulary. This makes the host wait."""
        answer = work.tokens[work.prompt_length :] + self.drawn.on_host(drafts)
        if bias := [pair for pair in params.logit_bias if pair[0] < len(logits)]:
            logits[[token for token, _ in bias]] += logits.new_tensor([value for _, value in bias])
        _penalize(logits, params, work.tokens[: work.prompt_length], answer)
        if params.grammar:
            allowed = self.grammars.allowed(work.id, params.grammar, answer, len(drafts))
            logits.masked_fill_(~allowed[: len(logits)].to(logits.device), -torch.inf)
        if len(answer) < params.min_tokens:
            others = logits.clone()
            others[[token for token in params.stop_token_ids if token < len(logits)]] = -torch.inf
            if others.max() > -torch.inf:  # a grammar that has ended leaves nothing else
                logits.copy_(others)

    def sample(self, logits: Tensor, rows: list[Row]) -> list[int]:
        """Returns stand-ins for the tokens."""
        filters, counters, steered = [], [], logits
        for index, (work, drafts) in enumerate(rows):
            params = work.params
            assert params is not None
            if _steered(work, params):
                steered = logits.clone() if steered is logits else steered
                self._steer(steered[index], work, params, drafts)
            filters.append((params.temperature, params.top_k, params.top_p, params.min_p))
            counters.append((params.seed, len(work.tokens) + len(drafts)))
        draws = Draws(upload(filters, logits.device, np.float32), upload(counters, logits.device, np.int64))
        return self.drawn.add(self.ops.sample(steered, draws))

    def logprobs(self, logits: Tensor, tokens: list[int], alternatives: int) -> list[Logprob]:
        """Of the model's own distribution: before temperature, penalties and grammars."""
        out = []
        for row, token in zip(self.ops.log_softmax(logits), tokens, strict=True):
            top: list[tuple[int, float]] = []
            if alternatives:
                near = (row >= row.topk(min(alternatives, len(row))).values[-1]).nonzero()[:, 0]
                best = near[row[near].sort(descending=True, stable=True).indices[:alternatives]]
                top = list(zip(best.tolist(), row[best].tolist(), strict=True))
            out.append(Logprob(row[token].item(), top))
        return out
