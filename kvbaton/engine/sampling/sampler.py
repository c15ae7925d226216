"""Samples tokens from logits. A sample depends only on the parameters and the tokens before it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.runner.device import SampledTokens, upload
from kvbaton.engine.runner.sequences import RunnerSequence
from kvbaton.engine.sampling.grammar import GrammarCompiler, GrammarMatcher
from kvbaton.engine.sampling.penalties import TokenHistory
from kvbaton.engine.sampling.token_rules import (
    TokenRules,
    TokenRulesCache,
    forced_by_budget,
    lengths_near_budget,
)
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.kernels.operands import SamplingInputs
from kvbaton.kernels.ops import Ops


class SampleRows(NamedTuple):
    """Describes a sequence's rows of logits.

    The last row follows all these drafts, and each earlier row follows one draft fewer.
    """

    seq: RunnerSequence
    drafts: list[int]
    num_rows: int = 1

    @property
    def depths(self) -> range:
        """Gives the number of drafts that each row follows."""
        return range(len(self.drafts) + 1 - self.num_rows, len(self.drafts) + 1)


@dataclass(slots=True)
class _SequenceState:
    """Holds what the sampler keeps for one sequence, in `RunnerSequence.caches`."""

    params: SequenceParams
    history: TokenHistory
    rules: TokenRules
    matcher: GrammarMatcher | None


def _ids_within(tokens: Sequence[int], logits: Tensor) -> Tensor:
    """Leaves out the tokens past these logits, since a draft head may stop short of the vocabulary."""
    return upload([token for token in tokens if token < len(logits)], logits.device, np.int64)


def _replace_unless_empty(logits: Tensor, narrowed: Tensor) -> None:
    """Leaves some token to sample. A grammar that has ended, for one, allows nothing but stopping."""
    torch.where(narrowed.max() > -torch.inf, narrowed, logits, out=logits)


def _forbid(logits: Tensor, tokens: Sequence[int]) -> None:
    _replace_unless_empty(logits, logits.index_fill(0, _ids_within(tokens, logits), -torch.inf))


def _force(logits: Tensor, token: int) -> None:
    only = torch.full_like(logits, -torch.inf)
    only[token : token + 1] = logits[token : token + 1]
    _replace_unless_empty(logits, only)


def _allow_only(logits: Tensor, allowed: np.ndarray) -> None:
    logits.masked_fill_(upload(~allowed[: len(logits)], logits.device, np.bool_), -torch.inf)


def _reads_answer(params: SequenceParams, answer_length: int) -> bool:
    """Returns whether the next token's mask depends on the answer, which the host must then have."""
    if params.grammar or params.bad_words:
        return True
    budget = params.thinking_budget
    return budget is not None and answer_length in lengths_near_budget(budget)


def _needs_processing(rows: SampleRows) -> bool:
    params = rows.seq.params
    assert params is not None
    answer_length = len(rows.seq.tokens) - rows.seq.prompt_length
    if params.has_penalties or params.logit_bias or params.allowed_token_ids:
        return True
    if answer_length < params.min_tokens:
        return True
    return any(_reads_answer(params, answer_length + depth) for depth in rows.depths)


def _filters(params: SequenceParams) -> tuple[float, ...]:
    """Returns one row of `SamplingInputs.filters`."""
    return params.temperature, params.top_k, params.top_p, params.min_p


class Sampler:
    def __init__(
        self,
        ops: Ops,
        grammars: GrammarCompiler,
        sampled: SampledTokens,
        vocab_size: int,
    ) -> None:
        self.sampled = sampled
        self._ops = ops
        self._grammars = grammars
        self._vocab_size = vocab_size
        self._rules = TokenRulesCache(vocab_size, ops.device)

    def process(self, logits: Tensor, batch: list[SampleRows], drafting: bool = False) -> Tensor:
        """Applies biases, penalties, masks and `min_tokens` to a copy. Logprobs need the original."""
        processed = logits
        first_row = 0
        for rows in batch:
            if rows.seq.may_change_logits and _needs_processing(rows):
                if processed is logits:
                    processed = logits.clone()
                for row, depth in enumerate(rows.depths, first_row):
                    self._process_row(processed[row], rows.seq, rows.drafts[:depth], drafting)
            first_row += rows.num_rows
        return processed

    def sample(self, logits: Tensor, batch: list[SampleRows]) -> list[int]:
        """Returns the tokens, or on a GPU their placeholders."""
        filters: list[float] = []
        counters: list[int] = []
        for seq, drafts, num_rows in batch:
            params = seq.params
            assert params is not None
            filters += _filters(params) * num_rows
            stop = len(seq.tokens) + len(drafts) + 1
            for position in range(stop - num_rows, stop):
                counters += params.seed, position
        inputs = SamplingInputs(
            filters=upload(filters, logits.device, np.float32).view(-1, 4),
            counters=upload(counters, logits.device, np.int64).view(-1, 2),
        )
        return self.sampled.add(self._ops.sample(logits, inputs))

    def as_sampled(self, processed: Tensor, params: SequenceParams, tokens: list[int]) -> Tensor:
        """Returns the logits of the distributions that these tokens were drawn from.

        A greedy distribution is left unscaled.
        """
        if not params.temperature:
            return processed
        filters = upload([_filters(params)] * len(tokens), processed.device, np.float32)
        # A kernel sums in its own order, so at the very edge of top-p it may have kept one token more.
        sampled_logits = processed.gather(1, self.sampled.tensor(tokens).long()[:, None])
        lowest = torch.minimum(self._ops.lowest_kept(processed, filters)[:, None], sampled_logits)
        return processed.masked_fill(processed < lowest, -torch.inf) / params.temperature

    def _state_of(self, seq: RunnerSequence) -> _SequenceState:
        """Returns the sequence's state, brought up to its last token."""
        state = seq.caches.get(Sampler)
        if state is None:
            params = seq.params
            assert params is not None
            state = _SequenceState(
                params=params,
                history=TokenHistory(params, seq.prompt_length, self._vocab_size, self._ops.device),
                rules=self._rules.get(params),
                matcher=GrammarMatcher(self._grammars, params.grammar) if params.grammar else None,
            )
            seq.caches[Sampler] = state
        if state.history.num_tokens < len(seq.tokens):
            state.history.extend(seq.tokens[state.history.num_tokens :])
        return state

    def _process_row(
        self,
        logits: Tensor,
        seq: RunnerSequence,
        drafts: list[int],
        drafting: bool,
    ) -> None:
        """Changes one row in place."""
        state = self._state_of(seq)
        params = state.params
        answer_length = len(seq.tokens) - seq.prompt_length + len(drafts)
        state.rules.add_bias(logits)
        if params.has_penalties:
            state.history.penalize(logits, self.sampled.tensor(drafts).long())
        state.rules.keep_allowed(logits)
        # These masks need the drafts on the host. A GPU's later drafts do without, to save a wait each.
        skips_masks = drafting and drafts and self.sampled.on_device
        if _reads_answer(params, answer_length) and not skips_masks:
            self._mask_by_answer(logits, seq, state, self.sampled.to_host(drafts))
        if answer_length < params.min_tokens:
            _forbid(logits, params.stop_token_ids)

    def _mask_by_answer(
        self,
        logits: Tensor,
        seq: RunnerSequence,
        state: _SequenceState,
        drafts: list[int],
    ) -> None:
        answer = state.history.answer(drafts)
        if state.matcher:
            _allow_only(logits, state.matcher.allowed_tokens(answer, len(drafts)))
            seq.grammar_error = state.matcher.error or seq.grammar_error
        bad_tokens = state.rules.bad_next_tokens(answer)
        if bad_tokens:
            _forbid(logits, bad_tokens)
        budget = state.params.thinking_budget
        if budget and (token := forced_by_budget(budget, answer)) is not None:
            _force(logits, token)
