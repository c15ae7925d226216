"""Narrows a selection to candidate blocks of index keys, with the scores and the tournament of `index.py`.

A candidate is listed as a *block slot*: its first key's cache slot over the block size. A row's candidates are then a
page table of its own, whose pages are blocks.
"""

# Triton has tuples but no lists, and mypy does not let a tuple grow.
# mypy: disable-error-code="assignment"

import torch
from torch import Tensor

from kvbaton.kernels.operands import Cache, Candidates, Rows, Selection
from kvbaton.kernels.triton.common import ScaledView, Tile, View, jit, tl
from kvbaton.kernels.triton.index import IndexPlan, load_index_keys, load_index_query, score_keys
from kvbaton.kernels.triton.keys import KeyColumns
from kvbaton.kernels.triton.launch import Launcher, scaled_view, values_of
from kvbaton.kernels.triton.paged import PagedOps, key_columns
from kvbaton.kernels.triton.tiling import power_of_two
from kvbaton.rounding import cdiv, round_up

_BLOCKS = 128  # that a program takes the maxima of at a time


@jit(do_not_specialize=["k"], do_not_specialize_on_alignment=["positions"])
def block_maxima(
    maxima: View,
    scores: View,
    positions: Tile,
    k: Tile,
    SIZE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Gives the newest block infinity. A row that has at most `k` blocks has no scores, and needs no maxima."""
    row = tl.program_id(0).to(tl.int64)
    newest = tl.load(positions + row) // SIZE
    offset = tl.arange(0, SIZE_TILE)[None, :]
    if newest >= k:
        for start in tl.range(tl.program_id(1) * BLOCKS, newest + 1, tl.num_programs(1) * BLOCKS):
            block = start + tl.arange(0, BLOCKS)
            live = (block < newest)[:, None] & (offset < SIZE)
            own = tl.load(scores.data + row * scores.stride + block[:, None] * SIZE + offset, live, float("-inf"))
            best = tl.where(block == newest, float("inf"), tl.max(own, 1))
            tl.store(maxima.data + row * maxima.stride + block, best, block <= newest)


@jit(do_not_specialize_on_alignment=["last_candidates"])
def candidate_scores(
    scores: View,
    query: View,
    weights: View,
    cache: ScaledView,
    blocks: View,
    last_candidates: Tile,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    columns: KeyColumns,
    plan: IndexPlan,
) -> None:
    """Writes the score of a row's candidate i to `scores[row, i]`. Its programs take the tiles of keys in turn."""
    row = tl.program_id(0).to(tl.int64)
    last = tl.load(last_candidates + row)
    own_query, weight = load_index_query(query, weights, None, last_candidates, row, columns, plan)
    step = tl.num_programs(1) * plan.KEYS
    for start in tl.range(tl.program_id(1) * plan.KEYS, last + 1, step, num_stages=plan.STAGES, disable_licm=True):
        key = start + tl.arange(0, plan.KEYS)
        number = tl.minimum(key, last)  # the last key fills the tile: no other slot is read
        slot = tl.load(blocks.data + row * blocks.stride + number // SIZE) * SIZE + number % SIZE
        keys, scales = load_index_keys(cache, slot // PAGE, slot % PAGE, columns)
        tl.store(
            scores.data + row * scores.stride + key, score_keys(keys, scales, own_query, weight, plan), key <= last
        )


class CandidateOps:
    def __init__(self, launch: Launcher, paged: PagedOps) -> None:
        self._launch = launch
        self._paged = paged

    def pick_blocks(
        self, query: Tensor, weights: Tensor, keys: Cache, rows: Rows, block_size: int, num_blocks: int
    ) -> Tensor:
        launch = self._launch
        block_rows = rows._replace(positions=rows.positions // block_size, context=cdiv(rows.context, block_size))
        width = round_up(rows.context, 16)

        def score_blocks(maxima: Tensor, part: slice) -> None:
            own_rows = rows.only(part)
            scores = launch.empty(len(maxima), width)
            self._paged.score(scores, query[part], weights[part], keys, own_rows, 0, num_blocks * block_size)
            launch(
                block_maxima,
                (len(maxima), self._programs_per_row(len(maxima), cdiv(block_rows.context, _BLOCKS))),
                maxima=maxima,
                scores=scores,
                positions=own_rows.positions,
                k=num_blocks,
                SIZE=block_size,
                SIZE_TILE=power_of_two(block_size, 1),
                BLOCKS=_BLOCKS,
            )

        blocks_per_page = values_of(keys).shape[1] // block_size
        return self._paged.top_k(score_blocks, block_rows, 0, num_blocks, blocks_per_page, scratch_per_row=4 * width)

    def select_among(
        self, query: Tensor, weights: Tensor, keys: Cache, rows: Rows, among: Candidates, k: int
    ) -> Selection:
        size = among.block_size
        field = values_of(keys)
        plan = self._paged.index_plan(keys, heads=query.shape[1])
        candidate_rows = Rows(
            positions=torch.minimum(rows.positions, among.num_keys - size + rows.positions % size),
            sequences=torch.arange(len(query), dtype=torch.int32, device=query.device),
            tables=among.blocks,
            context=among.num_keys,
        )

        def score_candidates(scores: Tensor, part: slice) -> None:
            self._launch(
                candidate_scores,
                (len(scores), self._programs_per_row(len(scores), cdiv(among.num_keys, 2 * plan.KEYS.value))),
                scores=scores,
                query=query[part],
                weights=weights[part],
                cache=scaled_view(keys),
                blocks=among.blocks[part],
                last_candidates=candidate_rows.positions[part],
                SIZE=size,
                PAGE=field.shape[1],
                columns=key_columns(field, least=32),
                plan=plan,
                num_warps=self._paged.index_warps(heads=query.shape[1]),
            )

        return Selection(self._paged.top_k(score_candidates, candidate_rows, 0, k, size))

    def _programs_per_row(self, num_rows: int, most: int) -> int:
        return min(most, cdiv(self._launch.tiling.index_programs, num_rows))
