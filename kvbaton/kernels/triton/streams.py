"""These kernels compute hyper-connections, whose residual is several streams.

A program takes COLUMNS channels of ROWS rows.
"""

from kvbaton.kernels.triton.common import Tile, View, jit, tl
from kvbaton.kernels.triton.gates import sigmoid


@jit(do_not_specialize=["rows"])
def collapse_streams(
    out: View,
    streams: View,
    logits: View,
    eps: Tile,
    rows: Tile,
    STREAMS: tl.constexpr,
    width: Tile,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (row < rows) & (column < width)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for stream in tl.static_range(STREAMS):
        gate = sigmoid(tl.load(logits.data + row * logits.stride + stream, row < rows, 0.0)) + eps
        total += gate * tl.load(streams.data + row * streams.stride + stream * streams.group_stride + column, live, 0.0)
    tl.store(out.data + row * out.stride + column, total, live)


@jit(do_not_specialize=["rows"])
def mix_streams(
    out: View,
    streams: View,
    update: View,
    logits: View,
    iterations: Tile,
    eps: Tile,
    rows: Tile,
    STREAMS: tl.constexpr,
    width: Tile,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each of a row's programs works out the small mixing matrix for itself."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None, None]
    down = tl.arange(0, STREAMS)[None, :, None]
    across = tl.arange(0, STREAMS)[None, None, :]
    row_logits = logits.data + row * logits.stride
    mix = tl.load(row_logits + STREAMS + down * STREAMS + across, row < rows, 0.0)  # [rows, source, target]
    mix = tl.exp(mix - tl.max(mix, 2, keep_dims=True))
    mix = mix / tl.sum(mix, 2, keep_dims=True) + eps
    mix /= tl.sum(mix, 1, keep_dims=True) + eps
    for _ in range(iterations - 1):
        mix /= tl.sum(mix, 2, keep_dims=True) + eps
        mix /= tl.sum(mix, 1, keep_dims=True) + eps

    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    live = (row < rows) & (column < width)
    gates = 2 * sigmoid(tl.load(row_logits + down, row < rows, 0.0))
    total = gates * tl.load(update.data + row * update.stride + column, live, 0.0).to(tl.float32)
    for source in tl.static_range(STREAMS):  # `total` is [rows, target, columns]
        shares = tl.sum(tl.where(down == source, mix, 0.0), 1)[:, :, None]
        stream = streams.data + row * streams.stride + source * streams.group_stride
        total += shares * tl.load(stream + column, live, 0.0)
    tl.store(out.data + row * out.stride + down * out.group_stride + column, total, live)
