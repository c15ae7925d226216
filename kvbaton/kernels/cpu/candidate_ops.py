"""Launches the two ops that narrow a selection to candidate blocks, over any type of cache."""

import torch
from torch import Tensor

from kvbaton.kernels.cpu import candidates
from kvbaton.kernels.cpu.integer_attention.paged import IntegerPagedOps
from kvbaton.kernels.cpu.launch import Launcher
from kvbaton.kernels.cpu.paged import PagedOps
from kvbaton.kernels.cpu.score_chunks import score_chunks
from kvbaton.kernels.operands import Cache, Candidates, Rows, Selection


class CandidateOps:
    def __init__(self, launcher: Launcher, paged: PagedOps | IntegerPagedOps) -> None:
        self._launcher = launcher
        self._paged = paged

    def pick_blocks(
        self, query: Tensor, weights: Tensor, keys: Cache, rows: Rows, block_size: int, num_blocks: int
    ) -> Tensor:
        blocks = self._launcher.empty(len(query), num_blocks, dtype=torch.int32)
        for part, scores in score_chunks(self._launcher, len(query), rows.context):
            own_rows = rows.only(part)
            self._paged.score(scores, query[part], weights[part], keys, own_rows, first=0, k=num_blocks * block_size)
            args = candidates.BestBlocksArgs(
                blocks=blocks[part], scores=scores, positions=own_rows.positions, block_size=block_size
            )
            self._launcher.launch(candidates.best_blocks, len(scores), args, scratch=rows.context // block_size)
        return blocks

    def select_among(
        self, query: Tensor, weights: Tensor, keys: Cache, rows: Rows, among: Candidates, k: int
    ) -> Selection:
        selected = self._launcher.empty(len(query), k, dtype=torch.int32)
        for part, scores in score_chunks(self._launcher, len(query), among.num_keys):
            own_rows = rows.only(part)
            own = among.only(part)
            self._paged.score(scores, query[part], weights[part], keys, own_rows, first=0, k=k, among=own)
            args = candidates.BestCandidatesArgs(
                selected=selected[part],
                scores=scores,
                blocks=own.blocks,
                positions=own_rows.positions,
                block_size=own.block_size,
            )
            self._launcher.launch(candidates.best_candidates, len(scores), args)
        return Selection(selected)
