"""From logits to tokens and logprobs. A sample depends only on the parameters and on the tokens before it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.device import SampledTokens, upload
from kvbaton.engine.grammar import GrammarMatchers
from kvbaton.engine.penalties import TokenHistory
from kvbaton.engine.sequence import Logprob, SamplingParams
from kvbaton.engine.step import ScheduledSequence
from kvbaton.engine.summaries import SummaryCache
from kvbaton.kernels.ops import Draws, Ops


class SampleRow(NamedTuple):
    """What a row of logits follows: a sequence's tokens, and then these drafts."""

    seq: ScheduledSequence
    drafts: list[int]


def _forbid_stopping(logits: Tensor, params: SamplingParams) -> None:
    others = logits.clone()
    others[[token for token in params.stop_token_ids if token < len(logits)]] = -torch.inf
    if others.max() > -torch.inf:  # a grammar that has ended allows nothing else
        logits.copy_(others)


def _allow_only(logits: Tensor, tokens: tuple[int, ...]) -> None:
    ids = np.array(tokens)
    forbidden = np.ones(len(logits), np.bool_)
    forbidden[ids[ids < len(logits)]] = False
    logits.masked_fill_(torch.from_numpy(forbidden).to(logits.device), -torch.inf)


def _needs_processing(seq: ScheduledSequence, params: SamplingParams) -> bool:
    has_penalty = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    below_min_tokens = len(seq.tokens) - seq.prompt_length < params.min_tokens
    return bool(has_penalty or below_min_tokens or params.logit_bias or params.allowed_token_ids or params.grammar)


def _lowest_kept(logits: Tensor, params: SamplingParams) -> float:
    """The lowest logit that top-k, top-p and min-p leave, as `Ops.sample` defines them."""
    if not params.top_k and params.top_p >= 1 and not params.min_p:
        return -torch.inf
    ranked = np.sort(logits.cpu().numpy())[::-1].astype(np.float64)
    ranked = ranked[ranked >= ranked[(params.top_k or len(ranked)) - 1]]
    weights = np.exp((ranked - ranked[0]) / params.temperature)
    within_top_p = (weights.cumsum() - weights < params.top_p * weights.sum()) | (params.top_p >= 1)
    return float(ranked[within_top_p & (weights >= params.min_p)][-1])


class Sampler:
    def __init__(self, ops: Ops, grammars: GrammarMatchers, sampled: SampledTokens, vocab_size: int) -> None:
        self._ops = ops
        self._grammars = grammars
        self._sampled = sampled
        self._histories = SummaryCache(lambda seq: TokenHistory(seq, vocab_size, ops.device))

    def keep_only(self, sequences: list[ScheduledSequence]) -> None:
        self._histories.keep_only(sequences)

    def sample(self, logits: Tensor, rows: list[SampleRow]) -> list[int]:
        """Returns the tokens, or on a GPU their placeholders."""
        processed = logits
        filters, counters = [], []
        for index, (seq, drafts) in enumerate(rows):
            params = seq.params
            assert params is not None
            if _needs_processing(seq, params):
                if processed is logits:
                    processed = logits.clone()  # logprobs are taken from the originals
                self._process(processed[index], seq, params, drafts)
            filters.append((params.temperature, params.top_k, params.top_p, params.min_p))
            counters.append((params.seed, len(seq.tokens) + len(drafts)))
        draws = Draws(upload(filters, logits.device, np.float32), upload(counters, logits.device, np.int64))
        return self._sampled.add(self._ops.sample(processed, draws))

    def _process(self, logits: Tensor, seq: ScheduledSequence, params: SamplingParams, drafts: list[int]) -> None:
        """Bias, penalties, masks and `min_tokens`, in place. They need the drafts, so a GPU's host waits here.

        A draft head's logits may stop short of the vocabulary.
        """
        history = self._histories.get(seq)
        drafts = self._sampled.to_host(drafts)
        answer = history.answer(drafts)
        if bias := [(token, value) for token, value in params.logit_bias if token < len(logits)]:
            logits[[token for token, _ in bias]] += logits.new_tensor([value for _, value in bias])
        history.penalize(logits, drafts)
        if params.allowed_token_ids:
            _allow_only(logits, params.allowed_token_ids)
        if params.grammar:
            allowed = self._grammars.allowed_tokens(seq.id, params.grammar, answer, num_drafts=len(drafts))
            logits.masked_fill_(~allowed[: len(logits)].to(logits.device), -torch.inf)
        if len(answer) < params.min_tokens:
            _forbid_stopping(logits, params)

    def as_sampled(self, logits: Tensor, seq: ScheduledSequence, tokens: list[int]) -> Tensor:
        """The logits of the distributions that a step's tokens were drawn from. A greedy one is left unscaled."""
        params = seq.params
        assert params is not None
        processed = logits.clone()
        for index, (row, token) in enumerate(zip(processed, tokens, strict=True)):
            if _needs_processing(seq, params):
                self._process(row, seq, params, tokens[:index])
            if params.temperature:
                # The kernel sums in another order, so at the very edge of top-p it may have kept one token more.
                row.masked_fill_(row < min(_lowest_kept(row, params), row[token].item()), -torch.inf)
                row /= params.temperature
        return processed

    def logprobs(self, logits: Tensor, tokens: list[int], num_alternatives: int) -> list[Logprob]:
        rows = zip(self._ops.log_softmax(logits), tokens, strict=True)
        return [Logprob(row[token].item(), _top_logprobs(row, num_alternatives)) for row, token in rows]

    def prompt_logprobs(self, logits: Tensor, tokens: list[int], num_alternatives: int) -> list[Logprob]:
        rows = zip(self._ops.log_softmax(logits), tokens, strict=True)
        return [
            Logprob(row[token].item(), _top_logprobs(row, num_alternatives), _rank(row, token)) for row, token in rows
        ]


def _rank(row: Tensor, token: int) -> int:
    """Ties go to the lower id."""
    return 1 + int((row[:token] >= row[token]).sum() + (row[token:] > row[token]).sum())


def _top_logprobs(row: Tensor, count: int) -> list[tuple[int, float]]:
    """Ties go to the lower id, which `topk` alone does not promise. Tokens that cannot be sampled are left out."""
    if not count:
        return []
    threshold = row.topk(min(count, len(row))).values[-1]
    candidates = ((row >= threshold) & (row > -torch.inf)).nonzero()[:, 0]
    best = candidates[row[candidates].sort(descending=True, stable=True).indices[:count]]
    return list(zip(best.tolist(), row[best].tolist(), strict=True))
