"""From logits to tokens. A sample depends only on the parameters and on the tokens before it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.runner.device import SampledTokens, upload
from kvbaton.engine.runner.summaries import SummaryCache
from kvbaton.engine.sampling.grammar import GrammarMatchers
from kvbaton.engine.sampling.penalties import TokenHistory
from kvbaton.engine.sampling.token_rules import TokenRules, TokenRulesCache, has_spent_budget, lengths_near_budget
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import ScheduledSequence
from kvbaton.kernels.ops import Ops, SamplingInputs


class SampleRows(NamedTuple):
    """A sequence's rows of logits. The last follows all these drafts, and each earlier one a draft fewer."""

    seq: ScheduledSequence
    drafts: list[int]
    num_rows: int = 1

    @property
    def params(self) -> SequenceParams:
        assert self.seq.params is not None
        return self.seq.params

    @property
    def depths(self) -> range:
        return range(len(self.drafts) + 1 - self.num_rows, len(self.drafts) + 1)


class _SequenceState(NamedTuple):
    """What the sampler keeps for a sequence between steps. It can be rebuilt from the tokens and the parameters."""

    history: TokenHistory
    rules: TokenRules

    def extend(self, tokens: list[int]) -> None:
        self.history.extend(tokens)


def _ids(tokens: Sequence[int], logits: Tensor) -> Tensor:
    """A draft head's logits may stop short of the vocabulary."""
    return upload([token for token in tokens if token < len(logits)], logits.device, np.int64)


def _replace_unless_empty(logits: Tensor, narrowed: Tensor) -> None:
    """Some token must be left to sample. A grammar that has ended, for one, allows nothing but stopping."""
    torch.where(narrowed.max() > -torch.inf, narrowed, logits, out=logits)


def _forbid(logits: Tensor, tokens: Sequence[int]) -> None:
    _replace_unless_empty(logits, logits.index_fill(0, _ids(tokens, logits), -torch.inf))


def _force(logits: Tensor, token: int) -> None:
    only = torch.full_like(logits, -torch.inf)
    only[token : token + 1] = logits[token : token + 1]
    _replace_unless_empty(logits, only)


def _allow_only(logits: Tensor, allowed: np.ndarray) -> None:
    logits.masked_fill_(upload(~allowed[: len(logits)], logits.device, np.bool_), -torch.inf)


def _reads_answer(params: SequenceParams, answer_length: int) -> bool:
    """Returns whether the next token's mask depends on the answer's tokens, which the host must then have."""
    budget = params.thinking_budget
    return bool(params.grammar or params.bad_words or (budget and answer_length in lengths_near_budget(budget)))


def _needs_processing(rows: SampleRows) -> bool:
    params = rows.params
    has_penalty = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    answer_length = len(rows.seq.tokens) - rows.seq.prompt_length
    if has_penalty or params.logit_bias or params.allowed_token_ids or answer_length < params.min_tokens:
        return True
    if params.thinking_budget:
        return any(_reads_answer(params, answer_length + depth) for depth in rows.depths)
    return _reads_answer(params, answer_length)


def _filters(params: SequenceParams) -> tuple[float, ...]:
    return params.temperature, params.top_k, params.top_p, params.min_p


class Sampler:
    def __init__(self, ops: Ops, grammars: GrammarMatchers, sampled: SampledTokens, vocab_size: int) -> None:
        self._ops = ops
        self._grammars = grammars
        self._sampled = sampled
        self._vocab_size = vocab_size
        self._rules = TokenRulesCache(vocab_size, ops.device)
        self._states = SummaryCache(self._new_state)

    def _new_state(self, seq: ScheduledSequence) -> _SequenceState:
        assert seq.params is not None
        return _SequenceState(TokenHistory(seq, self._vocab_size, self._ops.device), self._rules.get(seq.params))

    def keep_only(self, sequences: list[ScheduledSequence]) -> None:
        self._states.keep_only(sequences)

    def process(self, logits: Tensor, batch: list[SampleRows], drafting: bool = False) -> Tensor:
        """Bias, penalties, masks and `min_tokens`. The originals are left as they are, for logprobs."""
        processed, row = logits, 0
        for rows in batch:
            if _needs_processing(rows):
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
        draws = SamplingInputs(
            upload(filters, device, np.float32).view(-1, 4), upload(counters, device, np.int64).view(-1, 2)
        )
        return self._sampled.add(self._ops.sample(logits, draws))

    def _process(
        self, logits: Tensor, seq: ScheduledSequence, params: SequenceParams, drafts: list[int], drafting: bool
    ) -> None:
        """Changes one row in place.

        Some masks need the drafts on the host. A GPU's later drafts do without those, to save a wait for each.
        """
        history, rules = self._states.get(seq)
        answer_length = len(seq.tokens) - seq.prompt_length + len(drafts)
        rules.add_bias(logits)
        if history.has_penalties:
            history.penalize(logits, self._sampled.tensor(drafts).long())
        rules.keep_allowed(logits)
        if _reads_answer(params, answer_length) and not (drafting and drafts and self._sampled.on_device):
            answer = history.answer(self._sampled.to_host(drafts))
            if params.grammar:
                _allow_only(logits, self._grammars.allowed_tokens(seq.id, params.grammar, answer, len(drafts)).numpy())
            if bad_tokens := rules.bad_next_tokens(answer):
                _forbid(logits, bad_tokens)
            if params.thinking_budget and has_spent_budget(params.thinking_budget, answer):
                _force(logits, params.thinking_budget.end_tokens[0])
        if answer_length < params.min_tokens:
            _forbid(logits, params.stop_token_ids)

    def as_sampled(self, processed: Tensor, params: SequenceParams, tokens: list[int]) -> Tensor:
        """The logits of the distributions that those tokens were drawn from. A greedy one is left unscaled."""
        if not params.temperature:
            return processed
        filters = upload([_filters(params)] * len(tokens), processed.device, np.float32)
        # A kernel sums in its own order, so at the very edge of top-p it may have kept one token more.
        own = processed.gather(1, self._sampled.tensor(tokens).long()[:, None])
        lowest = torch.minimum(self._ops.lowest_kept(processed, filters)[:, None], own)
        return processed.masked_fill(processed < lowest, -torch.inf) / params.temperature
