"""Makes the inputs that a model has the host look up for each row, such as rows of a table that no GPU could hold."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from kvbaton.engine.runner.device import SampledTokens
from kvbaton.engine.runner.sequences import RunnerSequence
from kvbaton.kernels.ops import Ops

NO_TOKEN = -1  # stands before position 0


class TokenLookup(Protocol):
    """An input that the host works out before a pass, from each row's latest tokens. It is in `Batch.looked_up`."""

    num_tokens: int
    width: int

    def look_up(self, latest: np.ndarray) -> Tensor:
        """Returns `[rows, width]` on the model's device. A row of `latest` has its own token, and then earlier ones."""


class LookupBuffers:
    """Has the results in buffers that never move, so that a captured pass can read them."""

    def __init__(self, lookups: Sequence[TokenLookup], ops: Ops, sampled: SampledTokens, max_rows: int) -> None:
        self._sampled = sampled
        self._buffers = {lookup: ops.empty(max_rows, lookup.width).zero_() for lookup in lookups}
        self._num_earlier = max((lookup.num_tokens for lookup in lookups), default=1) - 1

    def first_rows(self, num_rows: int) -> dict[TokenLookup, Tensor]:
        return {lookup: buffer[:num_rows] for lookup, buffer in self._buffers.items()}

    def fill(self, sequences: list[RunnerSequence], starts: list[int], stops: list[int], tokens: list[int]) -> None:
        """Takes the fields of `BatchRows`. If some tokens are placeholders, the host waits for the device's drafts."""
        if not self._buffers:
            return
        tokens = self._sampled.to_host(tokens)
        spans: list[int] = []  # each sequence's tokens, after those that come before them
        places: list[int] = []  # where each row's token is in `spans`
        for seq, start, stop in zip(sequences, starts, stops, strict=True):
            earlier = seq.tokens[max(0, start - self._num_earlier) : start]
            spans += [NO_TOKEN] * (self._num_earlier - len(earlier)) + earlier
            own = tokens[len(places) : len(places) + stop - start]
            places += range(len(spans), len(spans) + len(own))
            spans += own
        latest = np.array(spans)[np.subtract.outer(places, range(self._num_earlier + 1))]
        for lookup, buffer in self._buffers.items():
            buffer[: len(places)] = lookup.look_up(latest[:, : lookup.num_tokens])
