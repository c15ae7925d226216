"""This kernel attends to every key, for a model that has no indexer and few heads on a rank.

A tile's *lines* are the heads of several adjacent rows, so that rows of one sequence load each key
once. With 16 heads and 64 lines, a chunk's rows 0 to 3 share a program, then rows 4 to 7, and so on.
A row that is alone gets the same tile, and so the same instructions and bits.

The segments and their folding are those of `attention.py`. A key past a row's position gets the
weight 0, and a segment of only such keys leaves the row's state as it was.
"""

# Triton has tuples but no lists, and mypy does not let a tuple grow.
# mypy: disable-error-code="assignment"

from kvbaton.kernels.triton.attention import (
    AttentionPlan,
    KeyCache,
    Softmaxes,
    divide,
    empty_state,
    finish_program,
    fold_segments,
    locate,
    mla_queries,
    own_keys,
    store_blocks,
)
from kvbaton.kernels.triton.common import Rope, Tile, View, jit, tl
from kvbaton.kernels.triton.keys import KeyColumns


@jit
def _lines(zero: Tile, sequences: Tile, rows: Tile, heads: tl.constexpr, LINES: tl.constexpr) -> Tile:
    """Returns each line's row and head, and whether that row is of this program's sequence.

    Any other line gets the program's own row. A `zero` that the compiler cannot see makes it work
    all this out anew.
    """
    ROWS: tl.constexpr = LINES // heads
    own_row = zero + tl.program_id(0)
    offset, head = divide(zero + tl.arange(0, LINES), heads)
    row = own_row // ROWS * ROWS + offset
    sequence = tl.load(sequences + row, (offset < ROWS) & (row < rows), -1)
    live = sequence == tl.load(sequences + own_row)
    return tl.where(live, row, own_row).to(tl.int64), head, live


@jit(do_not_specialize=["rows", "first"])
def attend_to_all(
    out: Tile,
    softmaxes: Softmaxes,
    q_latent: View,
    q_rope: View,
    rope: Rope,
    cache: KeyCache,
    positions: Tile,
    sequences: Tile,
    tables: View,
    rows: Tile,
    first: Tile,
    scale: Tile,
    heads: tl.constexpr,
    PAGE: tl.constexpr,
    latent_columns: KeyColumns,
    rope_columns: KeyColumns,
    plan: AttentionPlan,
) -> None:
    """Each row has programs. Those of a sequence's first row in a tile do all its rows there."""
    row, head, live = _lines(0, sequences, rows, heads, plan.HEADS)
    position = tl.load(positions + row)
    counts = position + 1 - first
    begin, stop, num_used = own_keys(tl.max(counts), plan.KEYS)
    if (tl.min(row) == tl.program_id(0)) & (tl.program_id(1) < tl.maximum(1, num_used)):
        tl.store(softmaxes.num_used + row, num_used, live & (head == 0))
        table = tables.data + tl.load(sequences + tl.program_id(0)).to(tl.int64) * tables.stride
        query = mla_queries(
            q_latent, q_rope, rope, row[:, None], head, live, position[:, None], latent_columns, rope_columns, plan
        )
        state = empty_state(latent_columns, plan.HEADS)
        where = cache, table, 0, first, PAGE
        state = fold_segments(
            state, query, locate, where, begin, stop, counts, scale, latent_columns, rope_columns, plan
        )
        # The main loop has no register to keep the lines in. The grid has only two dimensions.
        row, head, live = _lines(tl.program_id(2), sequences, rows, heads, plan.HEADS)
        starts, factor = finish_program(out, softmaxes, state, row, head, live, heads, latent_columns.WIDTH)
        store_blocks(starts, state[2], factor, live, latent_columns.WIDTH)
