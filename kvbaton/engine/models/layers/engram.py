"""Engram adds to the residual streams what a table holds for the n-grams that end at each token.

The table is far too large for a device, so the host looks the rows up before the pass. They depend only on the last
few tokens, so Engram has no page field.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from kvbaton.engine.checkpoint.mapped_table import Table
    from kvbaton.engine.models.family import Activations
    from kvbaton.engine.models.layers.decoder import Block, Residual
    from kvbaton.engine.runner.batch import Batch
    from kvbaton.kernels.operands import Matrix
    from kvbaton.kernels.ops import Ops


class NgramHash(NamedTuple):
    """An n-gram's hash is the XOR of its tokens' classes, each times a multiplier.

    Each length from 2 up has as many heads. A head takes the hash modulo its prime, and owns that many rows.
    """

    multipliers: tuple[int, ...]  # for the token itself, for the one before, and so on
    primes: tuple[int, ...]  # by length and then by head, which is also the order of the heads' rows


class NgramLookup:
    """The `TokenLookup` that gives each token one row of the table for each head, side by side."""

    def __init__(
        self, *, table: Table, row_width: int, classes: np.ndarray, ngram_hash: NgramHash, device: torch.device
    ) -> None:
        self.num_tokens = len(ngram_hash.multipliers)
        self.width = len(ngram_hash.primes) * row_width
        self._table = table
        self._classes = classes
        self._device = device
        self._multipliers = np.array(ngram_hash.multipliers)
        self._primes = np.reshape(ngram_hash.primes, (self.num_tokens - 1, -1))
        self._first_rows = self._primes.cumsum().reshape(self._primes.shape) - self._primes

    def look_up(self, latest: np.ndarray) -> Tensor:
        hashes = np.bitwise_xor.accumulate(self._classes[latest] * self._multipliers, axis=1)
        rows = hashes[:, 1:, None] % self._primes + self._first_rows  # [tokens, lengths, heads]
        return self._table(rows.ravel(), self._device).reshape(len(latest), self.width)


@dataclass(kw_only=True)
class EngramResidual:
    """Adds Engram's value to the streams, and then is the `Residual` that it wraps."""

    ops: Ops
    lookup: NgramLookup
    projection: Matrix  # from the table's rows to a key for each stream, and then the value
    match_weight: Tensor  # [streams, hidden]
    eps: float
    residual: Residual

    def start(self, embedded: Tensor, batch: Batch) -> Tensor:
        return self.residual.start(embedded, batch)

    def read(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError("only an MTP layer is asked, and that has no Engram")

    def __call__(self, block: Block, x: Activations, batch: Batch) -> Activations:
        hidden_size = self.match_weight.shape[1]
        projected = self.ops.linear(batch.looked_up[self.lookup], self.projection).unflatten(1, (-1, hidden_size))
        streams = x.hidden.unflatten(1, (-1, hidden_size))
        streams = self.ops.add_gated(streams, projected[:, :-1], projected[:, -1], self.match_weight, self.eps)
        return self.residual(block, x.with_hidden(streams.flatten(1)), batch)
