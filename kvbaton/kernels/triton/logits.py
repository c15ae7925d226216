"""Launches the ops that read logits, whose kernels are in `choose.py`."""

import torch
from torch import Tensor

from kvbaton.kernels.operands import SamplingInputs
from kvbaton.kernels.triton import choose
from kvbaton.kernels.triton.launch import Launcher
from kvbaton.kernels.triton.tiling import power_of_two
from kvbaton.rounding import cdiv


class LogitOps:
    def __init__(self, launch: Launcher) -> None:
        self._launch = launch

    def _block_size(self, vocab_size: int) -> int:
        return min(self._launch.tiling.logits_block, power_of_two(vocab_size))

    def _bounds(self, logits: Tensor, filters: Tensor) -> Tensor:
        """Returns two floats for each row: the lowest logit that may be sampled, and the highest."""
        launch = self._launch
        rows, vocab_size = logits.shape
        block_size = self._block_size(vocab_size)
        blocks = cdiv(vocab_size, block_size)
        shortlist = min(block_size, launch.tiling.shortlist)
        bounds = launch.empty(2 * rows)
        summaries = choose.BlockSummaries(
            shortlists=launch.empty(rows * blocks * shortlist),
            edges=launch.empty(rows * blocks),
            tops=launch.empty(rows * blocks),
            masses=launch.empty(rows * blocks),
        )
        launch(
            choose.find_bounds,
            (rows, blocks),
            bounds=bounds,
            all_logits=logits,
            filters=filters,
            blocks=summaries,
            counters=launch.counters(rows),
            count=vocab_size,
            CHUNK=block_size,
            SHORTLIST=shortlist,
            BLOCKS=power_of_two(blocks, 1),
            num_warps=8,
        )
        return bounds

    def lowest_kept(self, logits: Tensor, filters: Tensor) -> Tensor:
        return self._bounds(logits, filters)[::2]

    def sample(self, logits: Tensor, draws: SamplingInputs) -> Tensor:
        launch = self._launch
        rows, vocab_size = logits.shape
        block_size = self._block_size(vocab_size)
        blocks = cdiv(vocab_size, block_size)
        out = launch.empty(rows, dtype=torch.int32)
        winners = launch.empty(rows * blocks, dtype=torch.int64)
        launch(
            choose.gumbel_argmax,
            (rows, blocks),
            out=out,
            all_logits=logits,
            filters=draws.filters,
            seeds=draws.counters,
            bounds=self._bounds(logits, draws.filters),
            winners=winners,
            counters=launch.counters(rows),
            count=vocab_size,
            CHUNK=block_size,
            BLOCKS=power_of_two(blocks, 1),
            num_warps=8,
        )
        return out

    def finite_rows(self, logits: Tensor) -> Tensor:
        """Reads the logits only once: a sum keeps NaN and infinity, and 0 times either is NaN."""
        return (logits.sum(1) * 0 == 0).int()

    def log_softmax(self, logits: Tensor) -> Tensor:
        rows, vocab_size = logits.shape
        out = self._launch.empty(rows, vocab_size)
        self._launch(
            choose.log_softmax,
            (rows,),
            out=out,
            all_logits=logits,
            count=vocab_size,
            CHUNK=8192,
            num_warps=16,
        )
        return out
