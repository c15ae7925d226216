"""Defines how kernels see a tensor, how they round, and how several programs finish one result.

The compiler is told to fuse no multiply with an add, so every variant of a kernel rounds at the
same places.

Triton's interpreter multiplies correctly only in float32, and rounds wrongly to narrower types. So
there a value is put on the narrow grid by integer arithmetic, and widened before use. The operands
are then a GPU's, and only the sums differ.

In all kernels, an upper-case name is known at compile time, and `live` is the mask of a load or a
store.
"""

from typing import NamedTuple, TypeAlias

import triton  # type: ignore[import-untyped]
import triton.language as tl  # type: ignore[import-untyped]

from kvbaton.kernels import operands
from kvbaton.kernels.triton.interpreter import mend_interpreter

Tile: TypeAlias = tl.tensor  # a scalar, a block or a pointer
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
BLOCK = tl.constexpr(operands.FP8_BLOCK)
jit = triton.jit
if INTERPRETED:
    mend_interpreter()


class View(NamedTuple):
    """A kernel sees a `[rows, width]` or `[rows, groups, width]` tensor in this form.

    `groups` is the middle dimension, whatever it counts. Rows and pages are indexed in 64 bits.
    """

    data: Tile
    stride: Tile
    group_stride: Tile


class ScaledView(NamedTuple):
    """Holds some values, and for FP8 a scale for each block of them."""

    elements: View
    scales: View | None


class Rope(NamedTuple):
    """Rotates the first `2 * PAIRS` columns."""

    table: View
    PAIRS: tl.constexpr
    INTERLEAVED: tl.constexpr


@jit
def narrow(x: Tile, dtype: tl.constexpr) -> Tile:
    """Rounds float32 to nearest even. For e4m3, the value must be within ±448."""
    if INTERPRETED and dtype != tl.float32 and dtype != tl.float16:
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
    """Converts `x` for a matmul in `dtype`, which must represent it exactly."""
    return x.to(tl.float32 if INTERPRETED else dtype)


@jit
def rounded(x: Tile, dtype: tl.constexpr) -> Tile:
    """Converts `x` for a matmul in `dtype`, and rounds it if need be."""
    return operand(x if x.dtype == dtype else narrow(x.to(tl.float32), dtype), dtype)


@jit
def opaque(x: Tile) -> Tile:
    """Returns the same values, but hides from the compiler where they came from.

    Triton does not look past an instruction that may have side effects. So it lays `x` out for its
    load, 16 bytes a thread, and not for the matmul that it goes into.
    """
    if not INTERPRETED:
        PACK: tl.constexpr = 32 // x.dtype.primitive_bitwidth
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=PACK)
    return x


@jit
def fp8_scale(largest: Tile) -> Tile:
    """Returns a block's scale, as in `quantize_fp8`, and the scale's exact inverse."""
    exponent = ((tl.maximum(largest, 1e-4).to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8
    return (exponent << 23).to(tl.float32, bitcast=True), ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@jit
def mix(x: Tile) -> Tile:
    """Applies SplitMix64's hash to uint64s."""
    x += 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@jit
def store_quantized(values: Tile, scales: Tile, x: Tile, live: Tile, first: Tile, width: Tile) -> None:
    """Stores `[rows, columns]` from column `first` on, which begins a block.

    `values` and `scales` point at the starts of the rows.
    """
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    if scales is not None:
        COUNT: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
        blocks = tl.reshape(x, (ROWS, COUNT, COLUMNS // COUNT))
        block = first // BLOCK + tl.arange(0, COUNT)[None, :]
        scale, inverse = fp8_scale(tl.max(tl.abs(blocks), 2))
        tl.store(scales + block, scale, live & (block * BLOCK < width))
        x = tl.reshape(blocks * inverse[:, :, None], (ROWS, COLUMNS))
    column = first + tl.arange(0, COLUMNS)[None, :]
    tl.store(values + column, narrow(x, values.dtype.element_ty), live & (column < width))


@jit
def rope_partners(rope: Rope, column: Tile) -> Tile:
    """Returns whether each column is rotated, the other column of its pair, and the pair's number."""
    if rope.INTERLEAVED:
        pair = column // 2
        partner = column ^ 1
    else:
        pair = column % rope.PAIRS
        partner = (column + rope.PAIRS) % (2 * rope.PAIRS)
    return column < 2 * rope.PAIRS, partner, pair


@jit
def rotate(rope: Rope, x: Tile, partners: Tile, column: Tile, position: Tile) -> Tile:
    """`partners` has the value of each column's partner, or zero."""
    is_rotated, partner, pair = rope_partners(rope, column)
    angles = rope.table.data + position.to(tl.int64) * rope.table.stride + pair
    cos = tl.load(angles, is_rotated, 1.0)
    sin = tl.load(angles + rope.PAIRS, is_rotated, 0.0)
    return tl.fma(x, cos, partners * tl.where(partner < column, sin, -sin))


@jit
def is_last(counter: Tile, num_programs: Tile) -> Tile:
    """Returns true in the last of these programs to get here.

    That program may then read with `load_others` what all of them have stored. So one launch both
    spreads the work and puts it together, and no program waits. The counter ends at zero again.
    """
    tl.debug_barrier()  # one thread counts, once all have stored
    last = tl.atomic_add(counter, 1, sem="acq_rel") == num_programs - 1
    tl.store(counter, 0, last)
    return last


@jit
def load_others(places: Tile, live: Tile, other: Tile) -> Tile:
    """Loads past this SM's own cache, which does not see other SMs' stores."""
    return tl.load(places, live, other, cache_modifier=".cg")
