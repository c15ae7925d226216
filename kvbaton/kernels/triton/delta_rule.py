"""These two kernels run KDA's recurrence.

`prepare_tokens` does in parallel all that needs no state, for the pass's rows and for the tokens that
the pages' states lack. `fold_tokens` then goes through a span's tokens, with a head's state for some
value columns in its registers. One loop serves every token, so none is rounded differently.
"""

from kvbaton.kernels import recurrence
from kvbaton.kernels.triton.common import Tile, View, jit, narrow, tl
from kvbaton.kernels.triton.gates import sigmoid

TAPS = tl.constexpr(recurrence.TAPS)
LENGTH_EPS = tl.constexpr(recurrence.LENGTH_EPS)
NUM_PARTS = 4  # of a prepared head: its query, key, value and decay


@jit
def _as_stored(
    fresh: View, ring: View, where: Tile, position: Tile, column: Tile, live: Tile, PAGE: Tile, SLOTS: Tile
) -> Tile:
    """Loads a position's inputs from the pass's rows, rounded as the ring will round them, or else from the ring."""
    first_row, start, table = where
    is_fresh = position >= start
    is_kept = (position >= 0) & (position < start)
    kept_position = tl.maximum(position, 0)
    page = tl.load(table + kept_position // PAGE, is_kept, 0).to(tl.int64)
    slot = ring.data + page * ring.stride + kept_position % PAGE % SLOTS * ring.group_stride
    kept = tl.load(slot + column, live & is_kept, 0.0)
    own = tl.load(fresh.data + (first_row + position - start) * fresh.stride + column, live & is_fresh, 0.0)
    return tl.where(is_fresh, narrow(own, ring.data.dtype.element_ty).to(tl.float32), kept.to(tl.float32))


@jit
def _softplus(x: Tile) -> Tile:
    """Takes log(1 + e) as the series of 2 atanh(e / (2 + e)), which keeps the digits of a small e."""
    e = tl.exp(-tl.abs(x))
    t = e / (2 + e)
    series = tl.full(x.shape, 1 / 15, tl.float32)
    for term in tl.static_range(7):
        series = series * (t * t) + 1 / (13 - 2 * term)
    return 2 * t * series + tl.maximum(x, 0.0)


@jit(do_not_specialize=["rows"])
def prepare_tokens(
    out: View,
    prepared: View,
    betas: View,
    lags: View,
    qkvb: View,
    forget: View,
    filter: View,
    forget_bias: Tile,
    rates: Tile,
    lower_bound: Tile,
    folded: View,
    qkvb_ring: View,
    forget_ring: View,
    sequences: Tile,
    tables: View,
    first_rows: Tile,
    starts: Tile,
    save_positions: Tile,
    positions: Tile,
    rows: Tile,
    PAGE: tl.constexpr,
    SLOTS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program has one head of one token. After the pass's rows come the positions just before each span."""
    LAG: tl.constexpr = SLOTS - (TAPS - 1)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    is_replayed = token >= rows
    replayed = tl.maximum(token - rows, 0)
    span = replayed // LAG
    row = tl.where(is_replayed, tl.load(first_rows + span), token)
    if row < 0:
        return
    column = tl.arange(0, COLUMNS)
    live = column < WIDTH
    if tl.load(save_positions + row) < 0:  # the row is only padding
        tl.store(out.data + row * out.stride + head * out.group_stride + column, 0.0, live)
        return
    start = tl.load(starts + row)
    own_position = tl.load(positions + row)
    position = tl.where(is_replayed, start - LAG + (replayed % LAG).to(tl.int32), own_position)
    table = tables.data + tl.load(sequences + row).to(tl.int64) * tables.stride

    # The next launch overwrites `folded`, so it is read here. A warm-up runs on pages that nothing has written.
    index = tl.maximum(start - 1, 0) // PAGE
    page = tl.load(table + index).to(tl.int64)
    lag = start - index * PAGE - tl.load(folded.data + page * folded.stride + head)
    lag = tl.minimum(tl.maximum(lag, 0), tl.minimum(start, LAG))
    tl.store(lags.data + span * lags.stride + head, lag, is_replayed & (position == start - 1))
    if position < start - lag:
        return

    where = (row - (own_position - start), start, table)
    parts = prepared.data + token * prepared.stride + head * prepared.group_stride + column
    for part in tl.static_range(3):
        channel = (part * HEADS + head) * WIDTH + column
        x = tl.full((COLUMNS,), 0.0, tl.float32)
        for tap in tl.static_range(TAPS):
            raw = _as_stored(qkvb, qkvb_ring, where, position + (tap + 1 - TAPS), channel, live, PAGE, SLOTS)
            x = tl.fma(raw, tl.load(filter.data + tap * filter.stride + channel, live, 0.0), x)
        x *= sigmoid(x)
        if part < 2:
            x /= tl.sqrt((tl.sum(x * x, 0) + LENGTH_EPS) * (WIDTH if part == 0 else 1))
        tl.store(parts + part * WIDTH, x, live)

    channel = head * WIDTH + column
    z = _as_stored(forget, forget_ring, where, position, channel, live, PAGE, SLOTS)
    z += tl.load(forget_bias + channel, live, 0.0)
    rate = tl.load(rates + head)
    if lower_bound is None:  # noqa: SIM108
        log_decay = -rate * _softplus(z)
    else:
        log_decay = lower_bound * sigmoid(rate * z)
    tl.store(parts + 3 * WIDTH, tl.exp(log_decay), live)
    one = tl.arange(0, 1)
    beta_logit = _as_stored(qkvb, qkvb_ring, where, position, 3 * HEADS * WIDTH + head + one, one == 0, PAGE, SLOTS)
    tl.store(betas.data + token * betas.stride + head + one, sigmoid(beta_logit))


@jit(do_not_specialize=["rows"])
def fold_tokens(
    out: View,
    prepared: View,
    betas: View,
    lags: View,
    state: View,
    folded: View,
    sequences: Tile,
    tables: View,
    first_rows: Tile,
    starts: Tile,
    stops: Tile,
    save_positions: Tile,
    rows: Tile,
    PAGE: tl.constexpr,
    LAG: tl.constexpr,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program has one span, one head and COLUMNS value columns. No other program touches that part of a state."""
    span = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    first_row = tl.load(first_rows + span).to(tl.int64)
    if first_row < 0:
        return
    start = tl.load(starts + first_row)
    stop = tl.load(stops + first_row)
    table = tables.data + tl.load(sequences + first_row).to(tl.int64) * tables.stride
    key = tl.arange(0, KEYS)[:, None]
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (key < WIDTH) & (column < WIDTH)
    cells = state.data + (head * WIDTH + key) * WIDTH + column
    results = out.data + head * out.group_stride + column

    source = tl.load(table + tl.maximum(start - 1, 0) // PAGE).to(tl.int64)
    matrix = tl.load(cells + source * state.stride, live & (start > 0), 0.0)
    for position in range(start - tl.load(lags.data + span * lags.stride + head), stop):
        row = first_row + tl.maximum(position - start, 0)
        if position == tl.load(save_positions + row):
            page = tl.load(table + position // PAGE).to(tl.int64)
            tl.debug_barrier()  # a cell may be loaded by one thread, and stored by another
            tl.store(cells + page * state.stride, matrix, live)
            tl.store(folded.data + page * folded.stride + head, position % PAGE, tl.program_id(2) == 0)
        token = tl.where(position < start, rows + (span + 1) * LAG + (position - start), row)
        parts = prepared.data + token * prepared.stride + head * prepared.group_stride
        query = tl.load(parts + key, key < WIDTH, 0.0)
        own_key = tl.load(parts + WIDTH + key, key < WIDTH, 0.0)
        value = tl.load(parts + 2 * WIDTH + column, column < WIDTH, 0.0)
        matrix *= tl.load(parts + 3 * WIDTH + key, key < WIDTH, 0.0)
        beta = tl.load(betas.data + token * betas.stride + head)
        matrix += own_key * (beta * (value - tl.sum(matrix * own_key, 0, keep_dims=True)))
        result = tl.sum(matrix * query, 0, keep_dims=True)
        tl.store(results + row * out.stride, result, (column < WIDTH) & (position >= start))
