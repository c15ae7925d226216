"""Picks a row's candidate blocks of index keys, and selects among their keys. A task is a row.

The scores come from `index.py` or from `integer_attention/index.py`.
"""

from typing import NamedTuple

import numpy as np

from kvbaton.kernels.cpu.arguments import ArrayArg, at
from kvbaton.kernels.cpu.best import take_best
from kvbaton.kernels.cpu.index import count_keys, position_of_key
from kvbaton.kernels.cpu.simd import Pointer


class BestBlocksArgs(NamedTuple):
    blocks: ArrayArg
    scores: ArrayArg  # of every key. A row whose blocks are all candidates has none
    positions: Pointer
    block_size: int


def best_blocks(arguments: Pointer, row: int, maxima: Pointer) -> None:
    """The newest block is always a candidate, so the whole blocks before it compete for the other places."""
    args: BestBlocksArgs = arguments[0]
    out = at(args.blocks, row)
    scores = at(args.scores, row)
    size = args.block_size
    places = args.blocks.width - 1
    newest = args.positions[row] // size
    for block in range(newest if newest > places else 0):
        best = scores[block * size]
        for i in range(block * size + 1, (block + 1) * size):
            best = max(best, scores[i])
        maxima[block] = best
    take_best(out, places, maxima, newest, np.int64(0))
    out[places] = max(newest, places)


class BestCandidatesArgs(NamedTuple):
    selected: ArrayArg
    scores: ArrayArg  # of the candidates' keys, in order
    blocks: ArrayArg
    positions: Pointer
    block_size: int


def best_candidates(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: BestCandidatesArgs = arguments[0]
    out = at(args.selected, row)
    k = args.selected.width
    first = np.int64(0)
    count = count_keys(args.positions[row], first, args.blocks, args.block_size)
    take_best(out, k, at(args.scores, row), count, first)
    for i in range(min(k, count)):
        out[i] = position_of_key(out[i], first, args.blocks, args.block_size, row)
