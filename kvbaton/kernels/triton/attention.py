"""Index scoring and sparse attention over the paged cache. A program has one row, so no row can affect another.

Keys and queries are taken in blocks of columns. A thread then addresses few keys, and its registers suffice.
"""

# Triton has tuples but no lists, and mypy does not let a tuple grow.
# mypy: disable-error-code="assignment"

from kvbaton.kernels.triton.common import BLOCK, Tile, View, jit, narrow, operand, tl

_LOG2_E = tl.constexpr(1.4426950408889634)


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
def _address(field: View, page: Tile, slot: Tile) -> Tile:
    return field.data + (page * field.stride + slot * field.group_stride)


@jit
def _keys_at(starts: Tile, scales: Tile, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, DOT: tl.constexpr) -> Tile:
    """A tuple of `[keys, COLUMNS]` blocks. FP8 scales are powers of two, so bfloat16 holds the products exactly."""
    blocks = ()
    for start in tl.static_range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        places = starts[:, None] + column
        keys = operand(tl.load(places) if start + COLUMNS <= WIDTH else tl.load(places, column < WIDTH, 0.0), DOT)
        if scales is not None:
            keys *= operand(tl.load(scales + start // BLOCK), DOT)[:, None]
        blocks += (keys,)
    return blocks


@jit
def _keys(
    field: View, scales: View, page: Tile, slot: Tile, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, DOT: tl.constexpr
) -> Tile:
    scale_starts = None if scales is None else _address(scales, page, slot)
    return _keys_at(_address(field, page, slot), scale_starts, WIDTH, COLUMNS, DOT)


@jit
def _zeros(HEADS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> Tile:
    blocks = ()
    for _ in tl.static_range(0, WIDTH, COLUMNS):
        blocks += (tl.full((HEADS, COLUMNS), 0.0, tl.float32),)
    return blocks


@jit
def _add_values(top: Tile, total: Tile, mixed: Tile, scores: Tile, values: Tile, DOT: tl.constexpr) -> Tile:
    """One step of the online softmax, with scores in base 2."""
    higher = tl.maximum(top, tl.max(scores, 1))
    shares, decay = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
    total = total * decay + tl.sum(shares, 1)
    shares, updated = operand(narrow(shares, DOT), DOT), ()
    for block in tl.static_range(len(mixed)):
        updated += (tl.dot(shares, values[block], mixed[block] * decay[:, None], input_precision="ieee"),)
    return higher, total, updated


@jit
def _store_blocks(starts: Tile, blocks: Tile, total: Tile, live: Tile, WIDTH: tl.constexpr) -> None:
    for block in tl.static_range(len(blocks)):
        column = block * blocks[0].shape[1] + tl.arange(0, blocks[0].shape[1])[None, :]
        tl.store(starts[:, None] + column, blocks[block] / total[:, None], live[:, None] & (column < WIDTH))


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
    mixed = _zeros(HEAD_TILE, LATENT, LATENT_TILE)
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
        scores = tl.where(key[None, :] < count, scores * (scale * _LOG2_E), float("-inf"))
        top, total, mixed = _add_values(top, total, mixed, scores, latent, DOT)
    _store_blocks(out.data + row * out.stride + head * out.group_stride, mixed, total, head < heads, LATENT)


@jit
def _pick(ring: View, fresh: View, entries: View, places: Tile) -> Tile:
    """Each key's address, in whichever of the three it is."""
    is_fresh, is_entry, page, slot = places
    address = tl.where(is_fresh, _address(fresh, page, slot), _address(ring, page, slot))
    if entries is not None:
        address = tl.where(is_entry, _address(entries, page, slot), address)
    return address


@jit(do_not_specialize=["first", "k"])
def attend_window(
    out: View,
    q_latent: View,
    q_rope: View,
    ring: View,
    ring_scales: View,
    ring_ropes: View,
    fresh: View,
    fresh_scales: View,
    fresh_ropes: View,
    entries: View,
    entry_scales: View,
    entry_ropes: View,
    positions: Tile,
    sequences: Tile,
    tables: View,
    starts: Tile,
    last: Tile,
    selected: Tile,
    k: Tile,
    sinks: Tile,
    first: Tile,
    scale: Tile,
    heads: Tile,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    RING_SLOTS: tl.constexpr,
    ENTRY_SLOTS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    DOT: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The window's keys and then the entries, as one list. Only a key's address depends on where it is."""
    parts = (heads + HEAD_TILE - 1) // HEAD_TILE
    row, head = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts * HEAD_TILE + tl.arange(0, HEAD_TILE)
    position, step_start = tl.load(positions + row), tl.load(starts + row)
    oldest = tl.maximum(first, position + 1 - WINDOW)
    in_window = position + 1 - oldest
    count = in_window
    if entries is not None:
        num_entries = tl.load(last + row) + 1
        count += tl.where(k > 0, tl.minimum(num_entries, k), num_entries)
    table = tables.data + tl.load(sequences + row).to(tl.int64) * tables.stride
    query = _queries(q_latent, row, head, head < heads, LATENT, COLUMNS, DOT)
    query += _queries(q_rope, row, head, head < heads, ROPE, COLUMNS, DOT)
    top, total = tl.load(sinks + head, head < heads, 0.0) * _LOG2_E, tl.full((HEAD_TILE,), 1.0, tl.float32)
    mixed = _zeros(HEAD_TILE, LATENT, COLUMNS) + _zeros(HEAD_TILE, ROPE, COLUMNS)
    for start in range(0, count, KEYS):
        key = start + tl.arange(0, KEYS)
        index = tl.minimum(key, count - 1)
        token, is_entry = oldest + index, index >= in_window
        page, slot, is_fresh = token // PAGE, token % PAGE % RING_SLOTS, (token >= step_start) & ~is_entry
        if entries is not None:
            entry = index - in_window
            entry = tl.where(k > 0, tl.load(selected + row * k + entry, is_entry & (entry < k), 0), entry)
            page, slot = tl.where(is_entry, entry // ENTRY_SLOTS, page), tl.where(is_entry, entry % ENTRY_SLOTS, slot)
        page = tl.where(is_fresh, row - position + token, tl.load(table + page).to(tl.int64))
        places = (is_fresh, is_entry, page, tl.where(is_fresh, 0, slot))
        scales = None if ring_scales is None else _pick(ring_scales, fresh_scales, entry_scales, places)
        keys = _keys_at(_pick(ring, fresh, entries, places), scales, LATENT, COLUMNS, DOT)
        keys += _keys_at(_pick(ring_ropes, fresh_ropes, entry_ropes, places), None, ROPE, COLUMNS, DOT)
        scores = _add_dots(tl.full((HEAD_TILE, KEYS), 0.0, tl.float32), query, keys)
        scores = tl.where(key[None, :] < count, scores * (scale * _LOG2_E), float("-inf"))
        top, total, mixed = _add_values(top, total, mixed, scores, keys, DOT)
    SPLIT: tl.constexpr = (LATENT + COLUMNS - 1) // COLUMNS
    targets = out.data + row * out.stride + head * out.group_stride
    _store_blocks(targets, mixed[:SPLIT], total, head < heads, LATENT)
    _store_blocks(targets + LATENT, mixed[SPLIT:], total, head < heads, ROPE)
