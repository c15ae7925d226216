"""These kernels attend to the paged cache, in fixed segments of keys.

A program has one row, so no row can affect another. Each segment has a softmax of its own, and
those are folded together from first to last. The running *state* is the highest score, the sum of
weights, and the weighted sums of values.

In a large batch, one program folds all of a row's segments. In a small batch a row has more
programs. The first folds as many segments as the others leave, each other program takes one, and
`merge` goes on folding. Both forms run the same machine code in the same order, so they give the
same bits.
"""

# Triton has tuples but no lists, and mypy does not let a tuple grow.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

from kvbaton.kernels.triton.common import (
    BLOCK,
    INTERPRETED,
    Rope,
    ScaledView,
    Tile,
    View,
    jit,
    opaque,
    operand,
    rounded,
    tl,
)
from kvbaton.kernels.triton.keys import KeyColumns, address, load_keys, load_queries

_FROM_FP8 = tl.constexpr(
    "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
)
_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST_SCORE = tl.constexpr(-3e38)


class AttentionPlan(NamedTuple):
    DOT: tl.constexpr
    ROPE_DOT: tl.constexpr
    HEADS: tl.constexpr  # in a program. In `dense_attention.py` they are of several rows
    KEYS: tl.constexpr  # in a segment
    STAGES: tl.constexpr


class Softmaxes(NamedTuple):
    """The programs of a row leave these for `merge`."""

    mixed: Tile  # [rows, programs, heads, width]: the weighted sums of values
    totals: Tile  # [rows, programs, heads, 2]: the highest score, and the sum of weights
    num_used: Tile  # [rows]: how many of the programs had keys


class KeyCache(NamedTuple):
    latents: ScaledView
    ropes: View


@jit
def _queries(
    query: View, row: Tile, head: Tile, live: Tile, columns: KeyColumns, rope: Rope, at: Tile, DOT: Tile
) -> Tile:
    blocks = load_queries(query, row, head, live, columns, rope, at)
    result = ()
    for block in tl.static_range(len(blocks)):
        result += (rounded(blocks[block], DOT),)
    return result


@jit
def mla_queries(
    q_latent: View,
    q_rope: View,
    rope: Rope,
    row: Tile,
    head: Tile,
    live: Tile,
    position: Tile,
    latent_columns: KeyColumns,
    rope_columns: KeyColumns,
    plan: AttentionPlan,
) -> Tile:
    """Returns the latent query's blocks, and then the rotated RoPE query's."""
    query = _queries(q_rope, row, head, live, rope_columns, rope, position, plan.ROPE_DOT)
    if q_latent is not None:
        query = _queries(q_latent, row, head, live, latent_columns, None, None, plan.DOT) + query
    return query


@jit
def _widen(keys: Tile, DOT: tl.constexpr, HEADS: tl.constexpr) -> Tile:
    """Converts keys for a matmul in DOT.

    Below 64 heads there is no wgmma. Triton then prefetches no key that goes straight to both
    matmuls, and lays FP8 keys out so that `ldmatrix` cannot read them. So the keys are made
    `opaque`, the FP8 ones as they are widened.
    """
    if INTERPRETED or HEADS >= 64 or DOT == tl.float32:
        wide = operand(keys, DOT)
    elif keys.dtype == tl.float8e4nv:
        wide = tl.inline_asm_elementwise(_FROM_FP8, "=r,=r,r", [keys], tl.float16, is_pure=False, pack=4)
    else:
        wide = opaque(keys).to(DOT)
    return wide


@jit
def _keys(starts: Tile, latent_columns: KeyColumns, rope_columns: KeyColumns, plan: AttentionPlan) -> Tile:
    """Loads the latents' blocks, and then the RoPE keys'. `starts` is (latents, their scales, RoPE
    keys).
    """
    latents = load_keys(starts[0], latent_columns)
    ropes = load_keys(starts[2], rope_columns)
    keys = ()
    for block in tl.static_range(len(latents)):
        key = _widen(latents[block], plan.DOT, plan.HEADS)
        if latents[0].dtype == tl.float8e4nv:  # a scale is a power of two, which rounds nothing
            key *= operand(tl.load(starts[1] + block * latent_columns.BLOCK // BLOCK), plan.DOT)[:, None]
        keys += (key,)
    for block in tl.static_range(len(ropes)):
        keys += (_widen(ropes[block], plan.ROPE_DOT, plan.HEADS),)
    return keys


@jit
def _zeros(columns: KeyColumns, HEADS: tl.constexpr) -> Tile:
    blocks = ()
    for _ in tl.static_range(0, columns.WIDTH, columns.BLOCK):
        blocks += (tl.full((HEADS, columns.BLOCK), 0.0, tl.float32),)
    return blocks


@jit
def empty_state(columns: KeyColumns, HEADS: tl.constexpr) -> Tile:
    top = tl.full((HEADS,), float("-inf"), tl.float32)
    total = tl.full((HEADS,), 0.0, tl.float32)
    return top, total, _zeros(columns, HEADS)


@jit
def _row_and_heads(heads: Tile, HEADS: tl.constexpr) -> Tile:
    tiles = (heads + HEADS - 1) // HEADS  # a row's programs are adjacent, and share keys in L2
    row, tile = divide(tl.program_id(0), tiles)
    return row.to(tl.int64), tile * HEADS + tl.arange(0, HEADS)


@jit
def own_keys(count: Tile, KEYS: tl.constexpr) -> Tile:
    """Returns the range of keys that this program folds, and how many programs have any."""
    program = tl.program_id(1)
    segments = (count + KEYS - 1) // KEYS
    leading = tl.maximum(1, segments - tl.num_programs(1) + 1)
    stop = (leading + program) * KEYS
    begin = tl.where(program == 0, 0, stop - KEYS)
    return begin, tl.minimum(stop, count), segments - leading + 1


@jit
def _fold_totals(top: Tile, total: Tile, new_top: Tile, new_total: Tile) -> Tile:
    """Folds two softmaxes' totals, whose scores are in base 2.

    It also returns the factors for the old sums and for the new ones.
    """
    higher = tl.maximum(top, new_top)
    old = tl.exp2(top - higher)
    new = tl.exp2(new_top - higher)
    return higher, tl.fma(new_total, new, total * old), old, new


@jit
def _fold_segment(state: Tile, query: Tile, keys: Tile, live: Tile, scale: Tile, plan: AttentionPlan) -> Tile:
    """The query's blocks go with the last of the keys' blocks. The values are the first of those
    blocks. `live` says which keys count, in one line for all heads or in a line for each.
    """
    top, total, mixed = state
    scores = tl.full((plan.HEADS, plan.KEYS), 0.0, tl.float32)
    for block in tl.static_range(len(query)):
        key = keys[len(keys) - len(query) + block]
        scores = tl.dot(query[block], tl.trans(key), scores, input_precision="ieee")
    scores = tl.where(live, scores * (scale * _LOG2_E), float("-inf"))
    own_top = tl.max(scores, 1)
    if live.shape[0] > 1:  # a line may have no key, and the difference of two infinities is NaN
        own_top = tl.maximum(own_top, _LOWEST_SCORE)
    shares = tl.exp2(scores - own_top[:, None])
    top, total, old, new = _fold_totals(top, total, own_top, tl.sum(shares, 1))
    shares = rounded(shares, plan.DOT)
    updated = ()
    for block in tl.static_range(len(mixed)):
        own = tl.dot(shares, keys[block], input_precision="ieee")
        # `opaque` makes each block's fold end before the next block's matmul, which frees its registers.
        updated += (opaque(tl.fma(own, new[:, None], mixed[block] * old[:, None])),)
    return top, total, updated


@jit
def fold_segments(
    state: Tile,
    query: Tile,
    LOCATE: tl.constexpr,
    where: Tile,
    begin: Tile,
    stop: Tile,
    counts: Tile,
    scale: Tile,
    latents: KeyColumns,
    ropes: KeyColumns,
    plan: AttentionPlan,
) -> Tile:
    """Folds the keys from number `begin` up to `stop` into the state.

    `LOCATE(where, numbers)` gives the keys' addresses. The last key fills up a segment, so no other
    slot is read. `counts` has the number of keys that each head sees, or is None if all see the same.
    """
    # Half of the registers are sums, so nothing is hoisted out of the loop into the rest.
    for start in tl.range(begin, stop, plan.KEYS, num_stages=plan.STAGES, disable_licm=True):
        number = start + tl.arange(0, plan.KEYS)
        starts = LOCATE(where, tl.minimum(number, stop - 1))
        keys = _keys(starts, latents, ropes, plan)
        if counts is None:
            live = (number < stop)[None, :]
        else:
            live = tl.arange(0, plan.KEYS)[None, :] < (counts - start)[:, None]
        state = _fold_segment(state, query, keys, live, scale, plan)
    return state


@jit
def store_blocks(starts: Tile, blocks: Tile, factor: Tile, live: Tile, WIDTH: tl.constexpr) -> None:
    for block in tl.static_range(len(blocks)):
        column = block * blocks[0].shape[1] + tl.arange(0, blocks[0].shape[1])[None, :]
        tl.store(starts[:, None] + column, blocks[block] * factor[:, None], live[:, None] & (column < WIDTH))


@jit
def finish_program(
    out: Tile, softmaxes: Softmaxes, state: Tile, row: Tile, head: Tile, live: Tile, heads: Tile, WIDTH: tl.constexpr
) -> Tile:
    """Returns where the heads' sums go, and the factor for each.

    A row's only program finishes the result itself. Any other program leaves its totals for
    `merge`.
    """
    top, total, _ = state
    is_alone = tl.num_programs(1) == 1
    softmax = (row * tl.num_programs(1) + tl.program_id(1)) * heads + head
    if not is_alone:
        tl.store(softmaxes.totals + 2 * softmax, top, live)
        tl.store(softmaxes.totals + 2 * softmax + 1, total, live)
    starts = tl.where(is_alone, out, softmaxes.mixed) + softmax * WIDTH
    return starts, 1 / tl.where(is_alone, total, 1.0)


@jit
def _finish_row(out: Tile, softmaxes: Softmaxes, state: Tile, heads: Tile, WIDTH: tl.constexpr) -> Tile:
    """Returns what `finish_program` does, and which heads are real."""
    # The row and its heads are worked out anew, since the main loop has no register to keep them in.
    heads = opaque(heads)
    row, head = _row_and_heads(heads, state[0].shape[0])
    starts, factor = finish_program(out, softmaxes, state, row, head, head < heads, heads, WIDTH)
    return starts, factor, head < heads


@jit(do_not_specialize=["programs"])
def merge(
    out: Tile, softmaxes: Softmaxes, programs: Tile, heads: Tile, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """A program has some columns of one head of one row."""
    row = (tl.program_id(0) // heads).to(tl.int64)
    head = tl.program_id(0) % heads
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first = row * programs * heads + head
    top = tl.load(softmaxes.totals + 2 * first)
    total = tl.load(softmaxes.totals + 2 * first + 1)
    mixed = tl.load(softmaxes.mixed + first * WIDTH + column, column < WIDTH, 0.0)
    for program in tl.range(1, tl.load(softmaxes.num_used + row), loop_unroll_factor=8):
        softmax = first + program * heads
        own_top = tl.load(softmaxes.totals + 2 * softmax)
        own_total = tl.load(softmaxes.totals + 2 * softmax + 1)
        top, total, old, new = _fold_totals(top, total, own_top, own_total)
        own_mixed = tl.load(softmaxes.mixed + softmax * WIDTH + column, column < WIDTH, 0.0)
        mixed = tl.fma(own_mixed, new, mixed * old)
    tl.store(out + (row * heads + head) * WIDTH + column, mixed * (1 / total), column < WIDTH)


@jit
def divide(number: Tile, size: Tile) -> Tile:
    """Returns the quotient and the remainder. It divides as unsigned, which takes fewer
    instructions.
    """
    number = number.to(tl.uint32)
    size = tl.cast(size, tl.uint32)
    return (number // size).to(tl.int32), (number % size).to(tl.int32)


@jit
def locate(where: Tile, number: Tile) -> Tile:
    cache, places, k, first, page_size = where
    in_table, offset = divide(first + number, page_size)
    # `places` is the row's selected slots if it has any, and otherwise its page table.
    place = tl.load(places + tl.where(k > 0, number, in_table))
    page, slot = divide(place, page_size)
    page = tl.where(k > 0, page, place)
    slot = tl.where(k > 0, slot, offset)
    scales = page if cache.latents.scales is None else address(cache.latents.scales, page, slot)
    return address(cache.latents.elements, page, slot), scales, address(cache.ropes, page, slot)


@jit(do_not_specialize=["first", "k", "heads"])
def attend(
    out: Tile,
    softmaxes: Softmaxes,
    q_latent: View,
    q_rope: View,
    rope: Rope,
    cache: KeyCache,
    positions: Tile,
    sequences: Tile,
    tables: View,
    selected: Tile,
    k: Tile,
    first: Tile,
    scale: Tile,
    heads: Tile,
    PAGE: tl.constexpr,
    latent_columns: KeyColumns,
    rope_columns: KeyColumns,
    plan: AttentionPlan,
) -> None:
    """With `k` 0 there is no selection, and the very same code sees every key."""
    row, head = _row_and_heads(heads, plan.HEADS)
    position = tl.load(positions + row)
    count = tl.where(k > 0, tl.minimum(position + 1 - first, k), position + 1 - first)
    begin, stop, num_used = own_keys(count, plan.KEYS)
    if tl.program_id(1) < tl.maximum(1, num_used):
        tl.store(softmaxes.num_used + row, num_used)
        table = tables.data + tl.load(sequences + row).to(tl.int64) * tables.stride
        places = tl.where(k > 0, selected + row * k, table)
        query = mla_queries(
            q_latent, q_rope, rope, row, head, head < heads, position, latent_columns, rope_columns, plan
        )
        state = empty_state(latent_columns, plan.HEADS)
        where = cache, places, k, first, PAGE
        state = fold_segments(state, query, locate, where, begin, stop, None, scale, latent_columns, rope_columns, plan)
        starts, factor, live = _finish_row(out, softmaxes, state, heads, latent_columns.WIDTH)
        store_blocks(starts, state[2], factor, live, latent_columns.WIDTH)


@jit
def _pick(ring: View, fresh: View, entries: View, places: Tile) -> Tile:
    """Returns each key's address, in whichever of the three caches it is. Their slots have one size."""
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
    token = oldest + number
    entry = number - in_window
    is_entry = number >= in_window
    is_fresh = (token >= step_start) & ~is_entry
    is_selected = is_entry & (k > 0)
    of_entry = divide(entry, entry_slots)
    of_token = divide(token, page_size)
    in_table = tl.where(is_entry, of_entry[0], of_token[0])
    offset = tl.where(is_entry, of_entry[1], of_token[1])
    place = tl.load(tl.where(is_selected, selected + entry, table + in_table))
    page, slot = divide(place, entry_slots)
    page = tl.where(is_selected, page, place)
    slot = tl.where(is_selected, slot, offset)
    slot = tl.where(is_entry, slot, divide(offset, ring_slots)[1])
    own_page = tl.where(is_fresh, position_to_row + token, page)
    own_slot = tl.where(is_fresh, 0, slot)
    places = is_fresh, is_entry, own_page, own_slot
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
    ring: KeyCache,
    fresh: KeyCache,
    entries: KeyCache,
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
    latent_columns: KeyColumns,
    rope_columns: KeyColumns,
    plan: AttentionPlan,
) -> None:
    """Attends to the window's keys and then the entries, as one list.

    Only a key's address depends on where the key is.
    """
    row, head = _row_and_heads(heads, plan.HEADS)
    position = tl.load(positions + row)
    step_start = tl.load(starts + row)
    oldest = tl.maximum(first, position + 1 - WINDOW)
    in_window = position + 1 - oldest
    count = in_window
    if last is not None:
        num_entries = tl.load(last + row) + 1
        count += tl.where(k > 0, tl.minimum(num_entries, k), num_entries)
    begin, stop, num_used = own_keys(count, plan.KEYS)
    if tl.program_id(1) < tl.maximum(1, num_used):
        tl.store(softmaxes.num_used + row, num_used)
        table = tables.data + tl.load(sequences + row).to(tl.int64) * tables.stride
        query = _queries(q_latent, row, head, head < heads, latent_columns, None, None, plan.DOT)
        query += _queries(q_rope, row, head, head < heads, rope_columns, None, None, plan.ROPE_DOT)
        has_sink = (head < heads) & (tl.program_id(1) == 0)  # it comes before the first segment
        top = tl.load(sinks + head, has_sink, float("-inf")) * _LOG2_E
        total = has_sink.to(tl.float32)
        state = top, total, _zeros(latent_columns, plan.HEADS) + _zeros(rope_columns, plan.HEADS)
        window = oldest, in_window, step_start, row.to(tl.int32) - position
        where = (ring, fresh, entries), (PAGE, RING_SLOTS, ENTRY_SLOTS), window, table, selected + row * k, k
        state = fold_segments(
            state, query, _locate_in_window, where, begin, stop, None, scale, latent_columns, rope_columns, plan
        )
        LATENT: tl.constexpr = latent_columns.WIDTH
        SPLIT: tl.constexpr = (LATENT + latent_columns.BLOCK - 1) // latent_columns.BLOCK
        targets, factor, live = _finish_row(out, softmaxes, state, heads, LATENT + rope_columns.WIDTH)
        store_blocks(targets, state[2][:SPLIT], factor, live, LATENT)
        store_blocks(targets + LATENT, state[2][SPLIT:], factor, live, rope_columns.WIDTH)
