"""This kernel adds Engram's value to the streams. A program takes one stream of one row."""

from kvbaton.kernels import operands
from kvbaton.kernels.triton.common import Tile, View, jit, tl

_LEAST_MATCH = tl.constexpr(operands.LEAST_MATCH)


@jit
def add_gated(
    out: View,
    streams: View,
    keys: View,
    value: View,
    weight: View,
    eps: Tile,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    number = tl.program_id(1)
    column = tl.arange(0, COLUMNS)
    live = column < WIDTH
    stream = tl.load(streams.data + row * streams.stride + number * streams.group_stride + column, live, 0.0)
    key = tl.load(keys.data + row * keys.stride + number * keys.group_stride + column, live, 0.0)
    products = stream * key * tl.load(weight.data + number * weight.stride + column, live, 0.0)
    stream_rms = tl.sqrt_rn(tl.sum(stream * stream) / WIDTH + eps)
    key_rms = tl.sqrt_rn(tl.sum(key * key) / WIDTH + eps)
    match = tl.sum(products) / (stream_rms * key_rms * WIDTH**0.5)
    root = tl.sqrt_rn(tl.where(tl.abs(match) < _LEAST_MATCH, _LEAST_MATCH, tl.abs(match)))
    gate = 1 / (1 + tl.exp(tl.where(match < 0, tl.minimum(root, 87.0), -root)))
    total = stream + gate * tl.load(value.data + row * value.stride + column, live, 0.0)
    tl.store(out.data + row * out.stride + number * out.group_stride + column, total, live)
