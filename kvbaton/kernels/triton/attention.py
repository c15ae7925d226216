"""Index scoring and sparse attention over the paged cache. A program has one row, so no row can affect another.

Keys and queries are taken in blocks of columns. A thread then addresses few keys, and its registers suffice.
"""

# Triton has tuples but no lists, and mypy does not let a tuple grow.
# mypy: disable-error-code="assignment"

from kvbaton.kernels.triton.common import BLOCK, Tile, View, jit, narrow, operand, tl


@jit
def _queries(
    query: View, row: Tile, head: Tile, live: Tile, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, DOT: tl.constexpr
) -> Tile:
    """A tuple of `[heads, COLUMNS]` blocks."""
    starts, blocks = query.data + row * query.stride + head[:, None] * query.group_stride, ()
    for start in tl.static_range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        blocks += (operand(narrow(tl.load(starts + column, live[:, None] & (column < WIDTH), 0.0), DOT), DOT),)
    return blocks


@jit
def _keys(
    field: View, scales: View, page: Tile, slot: Tile, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, DOT: tl.constexpr
) -> Tile:
    """A tuple of `[keys, COLUMNS]` blocks. FP8 scales are powers of two, so bfloat16 holds the products exactly."""
    starts, blocks = field.data + (page * field.stride + slot * field.group_stride)[:, None], ()
    for start in tl.static_range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        keys = tl.load(starts + column) if start + COLUMNS <= WIDTH else tl.load(starts + column, column < WIDTH, 0.0)
        keys = operand(keys, DOT)
        if scales is not None:
            scale = tl.load(scales.data + page * scales.stride + slot * scales.group_stride + start // BLOCK)
            keys *= operand(scale, DOT)[:, None]
        blocks += (keys,)
    return blocks


@jit
def _add_dots(total: Tile, a: Tile, b: Tile) -> Tile:
    for block in tl.static_range(len(a)):
        total = tl.dot(a[block], tl.trans(b[block]), total, input_precision="ieee")
    return total


@jit(do_not_specialize=["first", "k"], do_not_specialize_on_alignment=["positions", "sequences"])
def index_scores(
    scores: View,
    query: View,
    weights: View,
    keys: View,
    scales: View,
    positions: Tile,
    sequences: Tile,
    tables: View,
    first: Tile,
    k: Tile,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    DOT: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """`scores[row, i]` is for position `first + i`, and a program fills SPAN. Rows that see at most `k` need none."""
    row, base = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN
    count = tl.load(positions + row) + 1 - first
    if count > tl.maximum(k, base):
        head, table = tl.arange(0, HEAD_TILE), tables.data + tl.load(sequences + row).to(tl.int64) * tables.stride
        q = _queries(query, row, head, head < HEADS, WIDTH, COLUMNS, DOT)
        weight = tl.load(weights.data + row * weights.stride + head, head < HEADS, 0.0)[None, :]
        for start in range(base, tl.minimum(base + SPAN, count), KEYS):
            key = start + tl.arange(0, KEYS)
            position = first + tl.minimum(key, count - 1)  # the last key fills the tile: no other slot is read
            page = tl.load(table + position // PAGE).to(tl.int64)
            blocks = _keys(keys, scales, page, position % PAGE, WIDTH, COLUMNS, DOT)
            dots = _add_dots(tl.full((KEYS, HEAD_TILE), 0.0, tl.float32), blocks, q)
            tl.store(scores.data + row * scores.stride + key, tl.sum(tl.maximum(dots, 0.0) * weight, 1), key < count)


@jit(do_not_specialize=["first", "k"])
def attend(
    out: View,
    q_latent: View,
    q_rope: View,
    latents: View,
    scales: View,
    ropes: View,
    positions: Tile,
    sequences: Tile,
    tables: View,
    selected: Tile,
    k: Tile,
    first: Tile,
    scale: Tile,
    heads: Tile,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE: tl.constexpr,
    DOT: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    LATENT_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Online softmax, in position order. With `k` 0 there is no selection, and the very same code sees every key."""
    parts = (heads + HEAD_TILE - 1) // HEAD_TILE  # a row's programs are adjacent, and share keys in L2
    row, head = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts * HEAD_TILE + tl.arange(0, HEAD_TILE)
    count = tl.load(positions + row) + 1 - first
    count = tl.where(k > 0, tl.minimum(count, k), count)
    table = tables.data + tl.load(sequences + row).to(tl.int64) * tables.stride
    turned = _queries(q_rope, row, head, head < heads, ROPE, ROPE_TILE, DOT)
    if q_latent is not None:
        absorbed = _queries(q_latent, row, head, head < heads, LATENT, LATENT_TILE, DOT)
    top, total = tl.full((HEAD_TILE,), float("-inf"), tl.float32), tl.full((HEAD_TILE,), 0.0, tl.float32)
    mixed = ()
    for _ in tl.static_range(0, LATENT, LATENT_TILE):
        mixed += (tl.full((HEAD_TILE, LATENT_TILE), 0.0, tl.float32),)
    for start in range(0, count, KEYS):
        key = start + tl.arange(0, KEYS)
        index = tl.minimum(key, count - 1)
        position = tl.where(k > 0, tl.load(selected + row * k + index, index < k, 0), first + index)
        page, slot = tl.load(table + position // PAGE).to(tl.int64), position % PAGE
        latent = _keys(latents, scales, page, slot, LATENT, LATENT_TILE, DOT)
        rope = _keys(ropes, None, page, slot, ROPE, ROPE_TILE, DOT)
        scores = _add_dots(tl.full((HEAD_TILE, KEYS), 0.0, tl.float32), turned, rope)
        if q_latent is not None:
            scores = _add_dots(scores, absorbed, latent)
        scores = tl.where(key[None, :] < count, scores * (scale * 1.4426950408889634), float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        top, total = higher, total * decay + tl.sum(shares, 1)
        shares, updated = operand(narrow(shares, DOT), DOT), ()
        for block in tl.static_range(len(mixed)):
            updated += (tl.dot(shares, latent[block], mixed[block] * decay[:, None], input_precision="ieee"),)
        mixed = updated
    starts = out.data + row * out.stride + head[:, None] * out.group_stride
    for block in tl.static_range(len(mixed)):
        column = block * LATENT_TILE + tl.arange(0, LATENT_TILE)[None, :]
        tl.store(starts + column, mixed[block] / total[:, None], (head[:, None] < heads) & (column < LATENT))
