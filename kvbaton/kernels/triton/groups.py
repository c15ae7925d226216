"""This kernel turns the cache slots of some groups' keys into those of the groups' tokens. A program has a row."""

from kvbaton.kernels.triton.common import Tile, View, jit, tl


@jit
def _pages_before(pages: Tile, table: Tile, num_pages: Tile, CHUNK: tl.constexpr) -> Tile:
    """Finds each of those pages in a sequence's table, and returns the page before it."""
    before = tl.full(pages.shape, 0, tl.int32)
    for start in range(1, num_pages, CHUNK):
        index = start + tl.arange(0, CHUNK)[None, :]
        is_found = pages[:, None] == tl.load(table + index, index < num_pages, -1)
        before += tl.sum(tl.where(is_found, tl.load(table + index - 1, index < num_pages, 0), 0), 1)
    return before


@jit
def expand_groups(
    out: View,
    selected: View,
    positions: Tile,
    sequences: Tile,
    tables: View,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    K: tl.constexpr,
    PAGE: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, GROUP_TILE)
    token = tl.arange(0, TOKEN_TILE)
    own = out.data + row * out.stride
    table = tables.data + tl.load(sequences + row).to(tl.int64) * tables.stride
    stop = tl.load(positions + row) + 1
    num_groups = tl.minimum((stop - FIRST) // SIZE, K)
    num_left = (stop - FIRST) % SIZE

    first_slots = tl.load(selected.data + row * selected.stride + group, group < num_groups, 0) * SIZE
    pages = first_slots // PAGE
    offsets = (first_slots % PAGE - (SIZE - FIRST) % SIZE)[:, None] + token[None, :]
    slots = pages[:, None] * PAGE + offsets
    if FIRST > 0:  # a page's first group then begins in the page before
        before = _pages_before(pages, table, (stop + PAGE - 1) // PAGE, 16)
        slots = tl.where(offsets < 0, (before[:, None] + 1) * PAGE + offsets, slots)
    is_listed = (group < num_groups)[:, None] & (token < SIZE)[None, :]
    tl.store(own + group[:, None] * SIZE + token[None, :], slots, is_listed)

    position = stop - num_left + token
    page = tl.load(table + position // PAGE, token < num_left, 0)
    tl.store(own + num_groups * SIZE + token, page * PAGE + position % PAGE, token < num_left)
