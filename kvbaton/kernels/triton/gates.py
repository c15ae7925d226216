"""These kernels weigh a row's values by functions of the same row."""

from kvbaton.kernels.triton.common import Tile, View, jit, tl


@jit
def sigmoid(x: Tile) -> Tile:
    return 1 / (1 + tl.exp(tl.minimum(-x, 87.0)))


@jit(do_not_specialize=["total_heads"])
def gate_heads(
    out: View,
    x: View,
    logits: View,
    weight: Tile,
    eps: Tile,
    total_heads: Tile,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes ROWS whole heads, of any rows."""
    number = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    row = number // HEADS
    head = number % HEADS
    column = tl.arange(0, COLUMNS)[None, :]
    live = (number < total_heads) & (column < WIDTH)
    values = tl.load(x.data + row * x.stride + head * x.group_stride + column, live, 0.0)
    if weight is not None:
        values /= tl.sqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
        values *= tl.load(weight + column, column < WIDTH, 0.0)
    gates = sigmoid(tl.load(logits.data + row * logits.stride + head * WIDTH + column, live, 0.0))
    tl.store(out.data + row * out.stride + head * WIDTH + column, values * gates, live)


@jit(do_not_specialize=["count"])
def blend(
    out: View, vectors: View, query: Tile, eps: Tile, count: Tile, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """A program takes a row. It reads each vector once, and keeps a running softmax."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)
    live = column < WIDTH
    own_query = tl.load(query + column, live, 0.0)
    top = tl.full((), float("-inf"), tl.float32)
    total_share = tl.full((), 0.0, tl.float32)
    total = tl.full((COLUMNS,), 0.0, tl.float32)
    for number in range(count):
        vector = tl.load(vectors.data + row * vectors.stride + number * vectors.group_stride + column, live, 0.0)
        vector = vector.to(tl.float32)
        score = tl.sum(vector * own_query, 0) / tl.sqrt(tl.sum(vector * vector, 0) / WIDTH + eps)
        higher = tl.maximum(top, score)
        decay = tl.exp(top - higher)
        share = tl.exp(score - higher)
        top = higher
        total_share = total_share * decay + share
        total = total * decay + vector * share
    tl.store(out.data + row * out.stride + column, total / total_share, live)


@jit
def _soft_clamp(x: Tile, limit: Tile) -> Tile:
    """Computes `limit * tanh(x / limit)`. Near zero it takes a series, since the difference there would lose digits."""
    t = x / limit
    square = t * t
    series = (((square * (62 / 2835) - 17 / 315) * square + 2 / 15) * square - 1 / 3) * square + 1
    return tl.where(tl.abs(t) > 0.25, (2 * sigmoid(2 * t) - 1) * limit, x * series)


@jit(do_not_specialize=["rows"])
def situ(
    out: View,
    x: View,
    gate_limit: Tile,
    up_limit: Tile,
    rows: Tile,
    width: Tile,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (row < rows) & (column < width)
    gate = tl.load(x.data + row * x.stride + column, live, 0.0)
    up = tl.load(x.data + row * x.stride + width + column, live, 0.0)
    result = _soft_clamp(gate, gate_limit) * sigmoid(gate) * _soft_clamp(up, up_limit)
    tl.store(out.data + row * out.stride + column, result, live)
