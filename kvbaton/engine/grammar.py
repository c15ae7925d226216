"""Which tokens a grammar allows next."""

from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.models.checkpoint import Checkpoint


class _Progress(NamedTuple):
    matcher: Any
    num_consumed: int


class GrammarMatchers:
    """An llguidance matcher for each sequence. They are only a cache: any of them can be rebuilt from the tokens."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._progress: dict[str, _Progress] = {}  # by sequence
        self.errors: dict[str, str] = {}  # by sequence: why its grammar cannot go on
        self.compile = lru_cache(maxsize=128)(self._compile)

    @cached_property
    def _tokenizer(self) -> Any:
        from llguidance import LLTokenizer

        checkpoint = self._checkpoint
        text = (checkpoint.folder / "tokenizer.json").read_text(encoding="utf-8")
        return LLTokenizer(text, checkpoint.config.vocab_size, list(checkpoint.eos_token_ids) or None)

    def _compile(self, grammar: str) -> Any:
        """May be called from any thread, so that a step need not wait for it."""
        from llguidance import LLMatcher

        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # the first mask is the slow one
        return matcher

    def begin_step(self, sequence_ids: Collection[str]) -> None:
        """Forget the sequences that are not in it."""
        self._progress = {id: progress for id, progress in self._progress.items() if id in sequence_ids}
        self.errors = {}

    def allowed_tokens(self, id: str, grammar: str, answer: list[int], num_drafts: int) -> Tensor:
        """The mask after `answer`, whose last `num_drafts` tokens may yet be rejected."""
        matcher, num_consumed = self._progress.get(id) or _Progress(self.compile(grammar).deep_copy(), 0)
        num_committed = len(answer) - num_drafts
        matcher.consume_tokens(answer[num_consumed:num_committed])
        self._progress[id] = _Progress(matcher, num_committed)
        if num_drafts:
            matcher = matcher.deep_copy()
            if matcher.try_consume_tokens(answer[num_committed:]) < num_drafts:
                # A draft breaks the grammar. It will be rejected, so this row's sample is never used.
                return torch.ones(self._tokenizer.vocab_size, dtype=torch.bool)
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        if matcher.is_error():
            self.errors[id] = f"the grammar cannot go on: {matcher.get_error().splitlines()[0]}"
        return torch.from_numpy(bits.view(np.bool_))
