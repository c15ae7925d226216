"""Adds up each row's weighted experts as a tree, so that other ranks can add up any of its subtrees.

`kernels/expert_tree.py` defines the tree. A row has only a few of its leaves, and an absent leaf adds nothing.
"""

from kvbaton.kernels.triton.common import Tile, View, jit, narrow, tl

_ABOVE_ALL = tl.constexpr(1 << 30)


@jit
def _leaf_path(expert: Tile, first: Tile, stop: Tile, odd_size: Tile) -> Tile:
    """Returns the turns from the root to an expert's leaf, as bits. Two leaves part at the highest bit that differs."""
    member = tl.minimum(tl.maximum(expert, first), stop - 1) - first
    return (member // odd_size << 15) | member % odd_size


@jit(do_not_specialize=["rows", "first", "stop", "odd_size"])
def combine(
    out: View,
    results: View,
    chosen: View,
    weights: View,
    residual: View,
    rows: Tile,
    width: Tile,
    first: Tile,
    stop: Tile,
    odd_size: Tile,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds the tree of the experts from `first` up to `stop` to each row's residual.

    `results` has a row for each choice, and every node is rounded to its type. A row's choices ascend, so they
    are its leaves from left to right. Each finished subtree waits until its right sibling is finished too.
    """
    dtype: tl.constexpr = results.data.dtype.element_ty
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (row < rows) & (column < width)
    experts = chosen.data + row * chosen.stride
    expert = tl.load(experts, row < rows, -1)
    subtrees: Tile = ()  # subtrees[i] ends with choice i
    parents: Tile = ()  # how high each one's parent is, or _ABOVE_ALL + 1 once it has been added
    for choice in tl.static_range(CHOICES):
        is_ours = (expert >= first) & (expert < stop)
        weight = tl.load(weights.data + row * weights.stride + choice, is_ours, 0.0)
        result = tl.load(results.data + (row * CHOICES + choice) * results.stride + column, live & is_ours, 0.0)
        total = narrow(result.to(tl.float32) * weight, dtype)

        parent = tl.full((ROWS, 1), _ABOVE_ALL, tl.int32)
        if choice + 1 < CHOICES:
            following = tl.load(experts + choice + 1, row < rows, -1)
            parent = _leaf_path(expert, first, stop, odd_size) ^ _leaf_path(following, first, stop, odd_size)
            expert = following
        later_parents: Tile = (parent,)
        for left in tl.static_range(choice - 1, -1, -1):
            is_sibling = parents[left] <= parent
            joined = narrow(subtrees[left].to(tl.float32) + total.to(tl.float32), dtype)
            total = tl.where(is_sibling, joined, total)
            later_parents = (tl.where(is_sibling, _ABOVE_ALL + 1, parents[left]),) + later_parents  # noqa: RUF005
        subtrees = subtrees + (total,)  # noqa: RUF005
        parents = later_parents

    root = total.to(tl.float32)
    if residual is not None:
        root += tl.load(residual.data + row * residual.stride + column, live, 0.0).to(tl.float32)
    tl.store(out.data + row * out.stride + column, narrow(root, out.data.dtype.element_ty), live)
