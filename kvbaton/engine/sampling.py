"""From logits to tokens. A sample depends only on the parameters and on the tokens before it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.device import SampledTokens, upload
from kvbaton.engine.grammar import GrammarMatchers
from kvbaton.engine.penalties import TokenHistory
from kvbaton.engine.sequence import SamplingParams
from kvbaton.engine.step import ScheduledSequence
from kvbaton.engine.summaries import SummaryCache
from kvbaton.kernels.ops import Draws, Ops


class SampleRows(NamedTuple):
    """A sequence's rows of logits. The last follows all these drafts, and each earlier one a draft fewer."""

    seq: ScheduledSequence
    drafts: list[int]
    num_rows: int = 1

    @property
    def params(self) -> SamplingParams:
        assert self.seq.params is not None
        return self.seq.params

    @property
    def depths(self) -> range:
        return range(len(self.drafts) + 1 - self.num_rows, len(self.drafts) + 1)


def _ids(tokens: list[int], logits: Tensor) -> Tensor:
    """A draft head's logits may stop short of the vocabulary."""
    return upload([token for token in tokens if token < len(logits)], logits.device, np.int64)


def _forbid_stopping(logits: Tensor, params: SamplingParams) -> None:
    others = logits.index_fill(0, _ids(list(params.stop_token_ids), logits), -torch.inf)
    torch.where(others.max() > -torch.inf, others, logits, out=logits)  # a grammar that has ended allows nothing else


def _allow_only(logits: Tensor, allowed: np.ndarray) -> None:
    logits.masked_fill_(upload(~allowed[: len(logits)], logits.device, np.bool_), -torch.inf)


def _needs_processing(seq: ScheduledSequence, params: SamplingParams) -> bool:
    has_penalty = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    below_min_tokens = params.min_tokens and len(seq.tokens) - seq.prompt_length < params.min_tokens
    return bool(has_penalty or below_min_tokens or params.logit_bias or params.allowed_token_ids or params.grammar)


def _filters(params: SamplingParams) -> tuple[float, ...]:
    return params.temperature, params.top_k, params.top_p, params.min_p


class Sampler:
    def __init__(self, ops: Ops, grammars: GrammarMatchers, sampled: SampledTokens, vocab_size: int) -> None:
        self._ops = ops
        self._grammars = grammars
        self._sampled = sampled
        self._vocab_size = vocab_size
        self._histories = SummaryCache(lambda seq: TokenHistory(seq, vocab_size, ops.device))

    def keep_only(self, sequences: list[ScheduledSequence]) -> None:
        self._histories.keep_only(sequences)

    def process(self, logits: Tensor, batch: list[SampleRows], drafting: bool = False) -> Tensor:
        """Bias, penalties, masks and `min_tokens`. The originals are left as they are, for logprobs."""
        processed, row = logits, 0
        for rows in batch:
            if _needs_processing(rows.seq, rows.params):
                processed = logits.clone() if processed is logits else processed
                for index, depth in enumerate(rows.depths, row):
                    self._process(processed[index], rows.seq, rows.params, rows.drafts[:depth], drafting)
            row += rows.num_rows
        return processed

    def sample(self, logits: Tensor, batch: list[SampleRows]) -> list[int]:
        """Returns the tokens, or on a GPU their placeholders."""
        filters: list[float] = []
        counters: list[int] = []
        for seq, drafts, num_rows in batch:
            assert seq.params is not None
            filters += _filters(seq.params) * num_rows
            last = len(seq.tokens) + len(drafts)
            for position in range(last + 1 - num_rows, last + 1):
                counters += seq.params.seed, position
        device = logits.device
        draws = Draws(upload(filters, device, np.float32).view(-1, 4), upload(counters, device, np.int64).view(-1, 2))
        return self._sampled.add(self._ops.sample(logits, draws))

    def _process(
        self, logits: Tensor, seq: ScheduledSequence, params: SamplingParams, drafts: list[int], drafting: bool
    ) -> None:
        """Only a grammar needs the drafts on the host. A GPU's later drafts do without it, to save a wait for each."""
        history = self._histories.get(seq)
        if bias := [(token, value) for token, value in params.logit_bias if token < len(logits)]:
            tokens, values = zip(*bias, strict=True)
            logits[_ids(list(tokens), logits)] += upload(values, logits.device, np.float32)
        if history.has_penalties:
            history.penalize(logits, self._sampled.tensor(drafts).long())
        if params.allowed_token_ids:
            allowed = np.zeros(self._vocab_size, np.bool_)
            allowed[list(params.allowed_token_ids)] = True
            _allow_only(logits, allowed)
        if params.grammar and not (drafting and drafts and self._sampled.on_device):
            answer = history.answer(self._sampled.to_host(drafts))
            _allow_only(logits, self._grammars.allowed_tokens(seq.id, params.grammar, answer, len(drafts)).numpy())
        if len(seq.tokens) - seq.prompt_length + len(drafts) < params.min_tokens:
            _forbid_stopping(logits, params)

    def as_sampled(self, processed: Tensor, params: SamplingParams, tokens: list[int]) -> Tensor:
        """The logits of the distributions that those tokens were drawn from. A greedy one is left unscaled."""
        if not params.temperature:
            return processed
        filters = upload([_filters(params)] * len(tokens), processed.device, np.float32)
        # A kernel sums in its own order, so at the very edge of top-p it may have kept one token more.
        own = processed.gather(1, self._sampled.tensor(tokens).long()[:, None])
        lowest = torch.minimum(self._ops.lowest_kept(processed, filters)[:, None], own)
        return processed.masked_fill(processed < lowest, -torch.inf) / params.temperature
