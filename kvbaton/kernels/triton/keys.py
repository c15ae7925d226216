"""Loads queries and cached keys, as tuples of blocks of columns. A thread then addresses few keys."""

# Triton has tuples but no lists, and mypy does not let a tuple grow.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

from kvbaton.kernels.triton.common import Rope, Tile, View, jit, rope_partners, rotate, tl


class KeyColumns(NamedTuple):
    """Says how a key is cut into blocks."""

    WIDTH: tl.constexpr
    READABLE: tl.constexpr  # with the slot's padding, which lets an odd width be loaded in whole vectors
    BLOCK: tl.constexpr


@jit
def address(field: View, page: Tile, slot: Tile) -> Tile:
    return field.data + (page.to(tl.int64) * field.stride + slot * field.group_stride)


@jit
def load_queries(
    query: View, row: Tile, head: Tile, live: Tile, columns: KeyColumns, rope: Rope, position: Tile
) -> Tile:
    """Loads float32 blocks of `[heads, BLOCK]`, and rotates them if there is a `rope`."""
    starts = query.data + row * query.stride + head[:, None] * query.group_stride
    blocks = ()
    for start in tl.static_range(0, columns.WIDTH, columns.BLOCK):
        column = start + tl.arange(0, columns.BLOCK)[None, :]
        block = tl.load(starts + column, live[:, None] & (column < columns.WIDTH), 0.0)
        if rope is not None:
            is_rotated, partner, _ = rope_partners(rope, column)
            partners = tl.load(starts + partner, live[:, None] & is_rotated, 0.0)
            block = rotate(rope, block, partners, column, position)
        blocks += (block,)
    return blocks


@jit
def load_keys(starts: Tile, columns: KeyColumns) -> Tile:
    """Loads blocks of `[keys, BLOCK]`, in the type that they are stored in."""
    blocks = ()
    for start in tl.static_range(0, columns.WIDTH, columns.BLOCK):
        column = start + tl.arange(0, columns.BLOCK)[None, :]
        if start + columns.BLOCK <= columns.WIDTH:
            block = tl.load(starts[:, None] + column)
        else:
            block = tl.load(starts[:, None] + column, column < columns.READABLE, 0.0)
            if columns.READABLE > columns.WIDTH:  # the padding may hold anything
                block = tl.where(column < columns.WIDTH, block, tl.full(block.shape, 0.0, tl.float32).to(block.dtype))
        blocks += (block,)
    return blocks
