"""Which tokens a grammar allows next. Matchers are only a cache: any of them can be rebuilt from the tokens."""

from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.models.checkpoint import Checkpoint


class Grammars:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._matchers: dict[str, tuple[Any, int]] = {}  # by sequence: a matcher, and the tokens it has consumed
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
        matcher.compute_bitmask()
        return matcher

    def keep_only(self, sequences: Collection[str]) -> None:
        self._matchers = {id: entry for id, entry in self._matchers.items() if id in sequences}
        self.errors = {}

    def allowed(self, id: str, grammar: str, answer: list[int], drafts: int) -> Tensor:
        """The mask after `answer`, whose last `drafts` tokens are only proposals."""
        matcher, consumed = self._matchers.get(id) or (self.compile(grammar).deep_copy(), 0)
        settled = len(answer) - drafts
        matcher.consume_tokens(answer[consumed:settled])
        self._matchers[id] = matcher, settled
        if drafts:
            matcher = matcher.deep_copy()
            if matcher.try_consume_tokens(answer[settled:]) < drafts:  # such a draft is rejected before this row
                return torch.ones(self._tokenizer.vocab_size, dtype=torch.bool)
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        if matcher.is_error():
            self.errors[id] = f"the grammar cannot go on: {matcher.get_error().splitlines()[0]}"
        return torch.from_numpy(bits.view(np.bool_))
