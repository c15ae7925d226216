"""What the kernels share: how they see a tensor, and how they round.

Triton's interpreter multiplies correctly only in float32, and rounds wrongly to narrower types. So there a value is
put on the narrow grid by integer arithmetic, and widened before use: the operands are a GPU's, and only sums differ.
"""

from typing import NamedTuple, TypeAlias

import triton  # type: ignore[import-untyped]
import triton.language as tl  # type: ignore[import-untyped]

from kvbaton.kernels import ops

Tile: TypeAlias = tl.tensor  # a scalar, a block or a pointer
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
BLOCK = tl.constexpr(ops.FP8_BLOCK)
FP4_BLOCK = tl.constexpr(ops.FP4_BLOCK)
jit = triton.jit


class View(NamedTuple):
    """A `[rows, width]` or `[rows, groups, width]` tensor. Rows and pages are indexed in 64 bits."""

    data: Tile
    stride: Tile
    group_stride: Tile


@jit
def narrow(x: Tile, dtype: tl.constexpr) -> Tile:
    """float32 to nearest even. For e4m3 it must be within ±448."""
    if INTERPRETED and dtype != tl.float32:
        dropped: tl.constexpr = 16 if dtype == tl.bfloat16 else 20
        bits = x.to(tl.int32, bitcast=True)
        bits = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped << dropped
        rounded = bits.to(tl.float32, bitcast=True)
        if dtype == tl.float8e4nv:  # its subnormals are 2**-9 apart, as floats are from 2**14 up
            small = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True)
            code = tl.where(tl.abs(x) < 0.015625, small, (bits >> 20) - (120 << 3)) & 0x7F
            x = (code | ((bits >> 24) & 0x80)).to(tl.uint8).to(dtype, bitcast=True)
        else:
            x = rounded
    return x.to(dtype)


@jit
def operand(x: Tile, dtype: tl.constexpr) -> Tile:
    """For a product in `dtype`, which must hold `x` exactly."""
    return x.to(tl.float32 if INTERPRETED else dtype)


@jit
def fp8_scale(largest: Tile) -> Tile:
    """As `quantize_fp8` has it, and its exact inverse."""
    exponent = ((tl.maximum(largest, 1e-4).to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8
    return (exponent << 23).to(tl.float32, bitcast=True), ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@jit
def mix(x: Tile) -> Tile:
    """SplitMix64, on uint64."""
    x += 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)
