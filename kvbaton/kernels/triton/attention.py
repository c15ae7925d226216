"""Attention over the paged cache, in fixed segments of keys. A program has one row, so no row can affect another.

Each segment has a softmax of its own, and they are folded together from first to last. A large batch has one program
fold all of a row's. A small one has more: the first folds as many as the others leave, each other takes one segment,
and `merge` goes on folding. Both forms run the same machine code in the same order, so they give the same bits.
"""

# Triton has tuples but no lists, and mypy does not let a tuple grow.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

from kvbaton.kernels.triton.common import (
    BLOCK,
    INTERPRETED,
    Quantized,
    Rope,
    Tile,
    View,
    jit,
    opaque,
    operand,
    rounded,
    tl,
)
from kvbaton.kernels.triton.keys import Columns, address, load_keys, load_queries

_FROM_FP8 = tl.constexpr(
    "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
)
_LOG2_E = tl.constexpr(1.4426950408889634)


class Plan(NamedTuple):
    DOT: tl.constexpr
    ROPE_DOT: tl.constexpr
    HEADS: tl.constexpr  # in a program
    KEYS: tl.constexpr  # in a segment
    STAGES: tl.constexpr


class Softmaxes(NamedTuple):
    """What the programs of a row leave for `merge`."""

    mixed: Tile  # [rows, programs, heads, width]: the weighted sums of values
    totals: Tile  # [rows, programs, heads, 2]: the highest score, and the sum of weights
    num_used: Tile  # [rows]: how many of the programs had keys


class Cached(NamedTuple):
    latents: Quantized
    ropes: View


@jit
def _queries(
    query: View, row: Tile, head: Tile, heads: Tile, columns: Columns, rope: Rope, at: Tile, DOT: Tile
) -> Tile:
    blocks, result = load_queries(query, row, head, head < heads, columns, rope, at), ()
    for block in tl.static_range(len(blocks)):
        result += (rounded(blocks[block], DOT),)
    return result


@jit
def _widen(keys: Tile, DOT: tl.constexpr, HEADS: tl.constexpr) -> Tile:
    """Below 64 heads there is no wgmma. Triton then prefetches no key that goes straight to both products, and lays
    FP8 ones out so that `ldmatrix` cannot read them. So they are made `opaque`, FP8 ones as they are widened.
    """
    if INTERPRETED or HEADS >= 64 or DOT == tl.float32:
        wide = operand(keys, DOT)
    elif keys.dtype == tl.float8e4nv:
        wide = tl.inline_asm_elementwise(_FROM_FP8, "=r,=r,r", [keys], tl.float16, is_pure=False, pack=4)
    else:
        wide = opaque(keys).to(DOT)
    return wide


@jit
def _keys(starts: Tile, latent_columns: Columns, rope_columns: Columns, plan: Plan) -> Tile:
    """The latents' blocks, and then the RoPE keys'."""
    latents, ropes, keys = load_keys(starts[0], latent_columns), load_keys(starts[2], rope_columns), ()
    for block in tl.static_range(len(latents)):
        key = _widen(latents[block], plan.DOT, plan.HEADS)
        if latents[0].dtype == tl.float8e4nv:  # a scale is a power of two, which rounds nothing
            key *= operand(tl.load(starts[1] + block * latent_columns.BLOCK // BLOCK), plan.DOT)[:, None]
        keys += (key,)
    for block in tl.static_range(len(ropes)):
        keys += (_widen(ropes[block], plan.ROPE_DOT, plan.HEADS),)
    return keys


@jit
def _zeros(columns: Columns, HEADS: tl.constexpr) -> Tile:
    blocks = ()
    for _ in tl.static_range(0, columns.WIDTH, columns.BLOCK):
        blocks += (tl.full((HEADS, columns.BLOCK), 0.0, tl.float32),)
    return blocks


@jit
def _row_and_heads(heads: Tile, HEADS: tl.constexpr) -> Tile:
    tiles = (heads + HEADS - 1) // HEADS  # a row's programs are adjacent, and share keys in L2
    row, tile = _divide(tl.program_id(0), tiles)
    return row.to(tl.int64), tile * HEADS + tl.arange(0, HEADS)


@jit
def _own_keys(count: Tile, KEYS: tl.constexpr) -> Tile:
    """The range that this program folds, and how many programs have any."""
    program, segments = tl.program_id(1), (count + KEYS - 1) // KEYS
    leading = tl.maximum(1, segments - tl.num_programs(1) + 1)
    stop = (leading + program) * KEYS
    return tl.where(program == 0, 0, stop - KEYS), tl.minimum(stop, count), segments - leading + 1


@jit
def _fold_totals(top: Tile, total: Tile, new_top: Tile, new_total: Tile) -> Tile:
    """Scores are in base 2. Also returns what the old sums and the new ones are multiplied by."""
    higher = tl.maximum(top, new_top)
    old, new = tl.exp2(top - higher), tl.exp2(new_top - higher)
    return higher, tl.fma(new_total, new, total * old), old, new


@jit
def _fold_segment(state: Tile, query: Tile, keys: Tile, live: Tile, scale: Tile, plan: Plan) -> Tile:
    """The query has the last of the keys' blocks, and the values are the first."""
    top, total, mixed = state
    scores = tl.full((plan.HEADS, plan.KEYS), 0.0, tl.float32)
    for block in tl.static_range(len(query)):
        scores = tl.dot(query[block], tl.trans(keys[len(keys) - len(query) + block]), scores, input_precision="ieee")
    scores = tl.where(live[None, :], scores * (scale * _LOG2_E), float("-inf"))
    own_top = tl.max(scores, 1)
    shares = tl.exp2(scores - own_top[:, None])
    top, total, old, new = _fold_totals(top, total, own_top, tl.sum(shares, 1))
    shares, updated = rounded(shares, plan.DOT), ()
    for block in tl.static_range(len(mixed)):
        own = tl.dot(shares, keys[block], input_precision="ieee")
        # `opaque` makes each block's fold end before the next block's product, which frees its registers.
        updated += (opaque(tl.fma(own, new[:, None], mixed[block] * old[:, None])),)
    return top, total, updated


@jit
def _fold_segments(
    state: Tile,
    query: Tile,
    LOCATE: tl.constexpr,
    where: Tile,
    begin: Tile,
    stop: Tile,
    scale: Tile,
    latents: Columns,
    ropes: Columns,
    plan: Plan,
) -> Tile:
    """`LOCATE(where, numbers)` gives those keys' addresses. The last key fills a segment, so no other slot is read."""
    # Half of the registers are sums, so nothing is hoisted out of the loop into the rest.
    for start in tl.range(begin, stop, plan.KEYS, num_stages=plan.STAGES, disable_licm=True):
        number = start + tl.arange(0, plan.KEYS)
        keys = _keys(LOCATE(where, tl.minimum(number, stop - 1)), latents, ropes, plan)
        state = _fold_segment(state, query, keys, number < stop, scale, plan)
    return state


@jit
def _store_blocks(starts: Tile, blocks: Tile, factor: Tile, live: Tile, WIDTH: tl.constexpr) -> None:
    for block in tl.static_range(len(blocks)):
        column = block * blocks[0].shape[1] + tl.arange(0, blocks[0].shape[1])[None, :]
        tl.store(starts[:, None] + column, blocks[block] * factor[:, None], live[:, None] & (column < WIDTH))


@jit
def _leave(out: Tile, softmaxes: Softmaxes, state: Tile, heads: Tile, WIDTH: tl.constexpr) -> Tile:
    """Where the heads' sums go, what they are multiplied by, and which heads are real.

    A row's only program finishes the result itself.
    """
    top, total, _ = state
    heads = opaque(heads)  # so that these are worked out anew: the main loop has no register to keep them in
    row, head = _row_and_heads(heads, top.shape[0])
    is_alone, line = tl.num_programs(1) == 1, (row * tl.num_programs(1) + tl.program_id(1)) * heads + head
    if not is_alone:
        tl.store(softmaxes.totals + 2 * line, top, head < heads)
        tl.store(softmaxes.totals + 2 * line + 1, total, head < heads)
    return tl.where(is_alone, out, softmaxes.mixed) + line * WIDTH, tl.where(is_alone, 1 / total, 1.0), head < heads


@jit(do_not_specialize=["programs"])
def merge(
    out: Tile, softmaxes: Softmaxes, programs: Tile, heads: Tile, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """A program has some columns of one head of one row."""
    row, head = (tl.program_id(0) // heads).to(tl.int64), tl.program_id(0) % heads
    column, first = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), row * programs * heads + head
    top, total = tl.load(softmaxes.totals + 2 * first), tl.load(softmaxes.totals + 2 * first + 1)
    mixed = tl.load(softmaxes.mixed + first * WIDTH + column, column < WIDTH, 0.0)
    for program in tl.range(1, tl.load(softmaxes.num_used + row), loop_unroll_factor=8):
        line = first + program * heads
        own_top, own_total = tl.load(softmaxes.totals + 2 * line), tl.load(softmaxes.totals + 2 * line + 1)
        top, total, old, new = _fold_totals(top, total, own_top, own_total)
        mixed = tl.fma(tl.load(softmaxes.mixed + line * WIDTH + column, column < WIDTH, 0.0), new, mixed * old)
    tl.store(out + (row * heads + head) * WIDTH + column, mixed * (1 / total), column < WIDTH)


@jit
def _divide(number: Tile, size: Tile) -> Tile:
    """As unsigned numbers, which takes fewer instructions."""
    number, size = number.to(tl.uint32), tl.cast(size, tl.uint32)
    return (number // size).to(tl.int32), (number % size).to(tl.int32)


@jit
def _locate(where: Tile, number: Tile) -> Tile:
    cache, places, k, first, page_size = where
    in_table, offset = _divide(first + number, page_size)
    place = tl.load(places + tl.where(k > 0, number, in_table))
    page, slot = _divide(place, page_size)
    page, slot = tl.where(k > 0, page, place), tl.where(k > 0, slot, offset)
    scales = page if cache.latents.scales is None else address(cache.latents.scales, page, slot)
    return address(cache.latents.elements, page, slot), scales, address(cache.ropes, page, slot)


@jit(do_not_specialize=["first", "k", "heads"])
def attend(
    out: Tile,
    softmaxes: Softmaxes,
    q_latent: View,
    q_rope: View,
    rope: Rope,
    cache: Cached,
    positions: Tile,
    sequences: Tile,
    tables: View,
    selected: Tile,
    k: Tile,
    first: Tile,
    scale: Tile,
    heads: Tile,
    PAGE: tl.constexpr,
    latent_columns: Columns,
    rope_columns: Columns,
    plan: Plan,
) -> None:
    """With `k` 0 there is no selection, and the very same code sees every key."""
    row, head = _row_and_heads(heads, plan.HEADS)
    position = tl.load(positions + row)
    count = tl.where(k > 0, tl.minimum(position + 1 - first, k), position + 1 - first)
    begin, stop, num_used = _own_keys(count, plan.KEYS)
    if tl.program_id(1) < tl.maximum(1, num_used):
        tl.store(softmaxes.num_used + row, num_used)
        table = tables.data + tl.load(sequences + row).to(tl.int64) * tables.stride
        places = tl.where(k > 0, selected + row * k, table)
        query = _queries(q_rope, row, head, heads, rope_columns, rope, position, plan.ROPE_DOT)
        if q_latent is not None:
            query = _queries(q_latent, row, head, heads, latent_columns, None, None, plan.DOT) + query
        top, total = tl.full((plan.HEADS,), float("-inf"), tl.float32), tl.full((plan.HEADS,), 0.0, tl.float32)
        state = top, total, _zeros(latent_columns, plan.HEADS)
        where = cache, places, k, first, PAGE
        state = _fold_segments(state, query, _locate, where, begin, stop, scale, latent_columns, rope_columns, plan)
        starts, factor, live = _leave(out, softmaxes, state, heads, latent_columns.WIDTH)
        _store_blocks(starts, state[2], factor, live, latent_columns.WIDTH)


@jit
def _pick(ring: View, fresh: View, entries: View, places: Tile) -> Tile:
    """Each key's address, in whichever of the three it is. Their slots have the same size."""
    is_fresh, is_entry, page, slot = places
    data = tl.where(is_entry, entries.data, tl.where(is_fresh, fresh.data, ring.data))
    stride = tl.where(is_entry, entries.stride, tl.where(is_fresh, fresh.stride, ring.stride))
    return data + (page.to(tl.int64) * stride + slot * ring.group_stride)


@jit
def _locate_in_window(where: Tile, number: Tile) -> Tile:
    caches, sizes, window, table, selected, k = where
    ring, fresh, entries = caches
    page_size, ring_slots, entry_slots = sizes
    oldest, in_window, step_start, position_to_row = window
    token, entry, is_entry = oldest + number, number - in_window, number >= in_window
    is_fresh, is_selected = (token >= step_start) & ~is_entry, is_entry & (k > 0)
    of_entry, of_token = _divide(entry, entry_slots), _divide(token, page_size)
    in_table, offset = tl.where(is_entry, of_entry[0], of_token[0]), tl.where(is_entry, of_entry[1], of_token[1])
    place = tl.load(tl.where(is_selected, selected + entry, table + in_table))
    page, slot = _divide(place, entry_slots)
    page, slot = tl.where(is_selected, page, place), tl.where(is_selected, slot, offset)
    slot = tl.where(is_entry, slot, _divide(offset, ring_slots)[1])
    places = is_fresh, is_entry, tl.where(is_fresh, position_to_row + token, page), tl.where(is_fresh, 0, slot)
    scales = page
    if ring.latents.scales is not None:
        scales = _pick(ring.latents.scales, fresh.latents.scales, entries.latents.scales, places)
    latents = _pick(ring.latents.elements, fresh.latents.elements, entries.latents.elements, places)
    return latents, scales, _pick(ring.ropes, fresh.ropes, entries.ropes, places)


@jit(do_not_specialize=["first", "k", "heads"])
def attend_window(
    out: Tile,
    softmaxes: Softmaxes,
    q_latent: View,
    q_rope: View,
    ring: Cached,
    fresh: Cached,
    entries: Cached,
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
    latent_columns: Columns,
    rope_columns: Columns,
    plan: Plan,
) -> None:
    """The window's keys and then the entries, as one list. Only a key's address depends on where it is."""
    row, head = _row_and_heads(heads, plan.HEADS)
    position, step_start = tl.load(positions + row), tl.load(starts + row)
    oldest = tl.maximum(first, position + 1 - WINDOW)
    in_window = position + 1 - oldest
    count = in_window
    if last is not None:
        num_entries = tl.load(last + row) + 1
        count += tl.where(k > 0, tl.minimum(num_entries, k), num_entries)
    begin, stop, num_used = _own_keys(count, plan.KEYS)
    if tl.program_id(1) < tl.maximum(1, num_used):
        tl.store(softmaxes.num_used + row, num_used)
        table = tables.data + tl.load(sequences + row).to(tl.int64) * tables.stride
        query = _queries(q_latent, row, head, heads, latent_columns, None, None, plan.DOT)
        query += _queries(q_rope, row, head, heads, rope_columns, None, None, plan.ROPE_DOT)
        has_sink = (head < heads) & (tl.program_id(1) == 0)  # it comes before the first segment
        top, total = tl.load(sinks + head, has_sink, float("-inf")) * _LOG2_E, has_sink.to(tl.float32)
        state = top, total, _zeros(latent_columns, plan.HEADS) + _zeros(rope_columns, plan.HEADS)
        window = oldest, in_window, step_start, row.to(tl.int32) - position
        where = (ring, fresh, entries), (PAGE, RING_SLOTS, ENTRY_SLOTS), window, table, selected + row * k, k
        state = _fold_segments(
            state, query, _locate_in_window, where, begin, stop, scale, latent_columns, rope_columns, plan
        )
        LATENT: tl.constexpr = latent_columns.WIDTH
        SPLIT: tl.constexpr = (LATENT + latent_columns.BLOCK - 1) // latent_columns.BLOCK
        targets, factor, live = _leave(out, softmaxes, state, heads, LATENT + rope_columns.WIDTH)
        _store_blocks(targets, state[2][:SPLIT], factor, live, LATENT)
        _store_blocks(targets + LATENT, state[2][SPLIT:], factor, live, rope_columns.WIDTH)
