"""A panel is `[inputs, PANEL]`: a line for each input. This emits the loop that widens its lines to float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from kvbaton.kernels.cpu import simd, squeeze
from kvbaton.kernels.cpu.simd import FLOATS, I32, LANES, WORDS, words
from kvbaton.kernels.cpu.words import CPU_NAME, HAS_AVX2, HAS_AVX512
from kvbaton.kernels.quantization import FP4_VALUES

PANEL = 2 * LANES if HAS_AVX512 else LANES
# Weights are dealt out to this many planes, input by input. A Xeon's core draws a fifth more from memory on four
# streams than on one, and a Zen 5's a little less.
PLANES = 1 if CPU_NAME == "znver5" else 4
SQUEEZES = HAS_AVX512
SQUEEZED_LINE = PANEL * squeeze.BITS // 16
FP4_PER_WORD = 8  # an int32 panel is MXFP4. Each word has this many inputs of one output, and there is one plane
CACHE_LINE = 64
PREFETCH_BYTES = 6144 if PLANES == 1 else 1024


class Panel(NamedTuple):
    start: ir.Value
    dtype: types.Type
    stride: ir.Value  # from one line to the next; if `planar`, from one plane to the next
    planar: bool
    scales: ir.Value | None  # for FP8 a float32 for each output, and for MXFP4 an E8M0 byte
    width: int = PANEL  # a panel of plain words may be narrower
    base: ir.Value | None = None  # if it is squeezed

    @property
    def line_length(self) -> int:
        return PANEL if self.base is None else SQUEEZED_LINE


def _vectors(builder: ir.IRBuilder, line: ir.Value, element: ir.Type) -> list[ir.Value]:
    whole = builder.load(simd.lanes_at(builder, line, element, PANEL), align=1)
    return _split(builder, whole)


def _split(builder: ir.IRBuilder, whole: ir.Value) -> list[ir.Value]:
    return [simd.shuffle(builder, whole, whole, list(range(i, i + LANES))) for i in range(0, PANEL, LANES)]


def _from_bfloat16(builder: ir.IRBuilder, pairs: ir.Value) -> list[ir.Value]:
    """Word j holds columns j and j + PANEL / 2, so that one instruction widens either."""
    low = builder.shl(pairs, ir.Constant(pairs.type, [16] * (PANEL // 2)))
    high = builder.and_(pairs, ir.Constant(pairs.type, [-65536] * (PANEL // 2)))
    halves = [simd.shuffle(builder, low, high, list(range(i, i + LANES))) for i in range(0, PANEL, LANES)]
    return [builder.bitcast(half, FLOATS) for half in halves]


def _from_fp8(builder: ir.IRBuilder, line: ir.Value) -> list[ir.Value]:
    """Each value over 256, which is what its bits mean in a float16's places. The CPU widens those in one step."""
    shorts = ir.VectorType(ir.IntType(16), PANEL)
    codes = builder.sext(builder.load(simd.lanes_at(builder, line, ir.IntType(8), PANEL), align=1), shorts)
    bits = builder.and_(builder.shl(codes, ir.Constant(shorts, [7] * PANEL)), ir.Constant(shorts, [~0x4000] * PANEL))
    halves = ir.VectorType(ir.HalfType(), LANES)
    return [builder.fpext(builder.bitcast(part, halves), FLOATS) for part in _split(builder, bits)]


def _from_fp4_by_halves(builder: ir.IRBuilder, codes: ir.Value) -> ir.Value:
    """AVX2 looks up the eight sizes. A code shifted to the top has its sign in place; the table undoes the rest."""
    half = ir.VectorType(I32, LANES // 2)
    sizes = np.array(FP4_VALUES[:8], np.float32).view(np.int32) ^ (np.arange(8) << 28)
    parts = (simd.shuffle(builder, codes, codes, list(range(i, i + half.count))) for i in (0, half.count))
    low, high = (simd.call(builder, "llvm.x86.avx2.permd", half, ir.Constant(half, sizes.tolist()), x) for x in parts)
    found = simd.shuffle(builder, low, high, list(range(LANES)))
    return builder.bitcast(builder.xor(found, builder.shl(codes, words(28))), FLOATS)


def _from_fp4(builder: ir.IRBuilder, codes: ir.Value) -> ir.Value:
    """The low four bits of each word."""
    if HAS_AVX512:  # one instruction looks up all 16 values
        return simd.call(builder, "llvm.x86.avx512.permvar.sf.512", FLOATS, ir.Constant(FLOATS, FP4_VALUES), codes)
    if HAS_AVX2:
        return _from_fp4_by_halves(builder, codes)
    size, sign = builder.and_(codes, words(7)), builder.shl(builder.and_(codes, words(8)), words(28))
    normal = builder.add(builder.shl(size, words(22)), words(126 << 23))
    half_or_zero = builder.and_(builder.neg(size), words(126 << 23))
    bits = builder.select(builder.icmp_signed("<", size, words(2)), half_or_zero, normal)
    return builder.bitcast(builder.or_(bits, sign), FLOATS)


def _scales(builder: ir.IRBuilder, panel: Panel) -> list[ir.Value]:
    if panel.dtype == types.int32:
        exponents = [builder.zext(part, WORDS) for part in _vectors(builder, panel.scales, ir.IntType(8))]
        return [builder.bitcast(builder.shl(part, words(23)), FLOATS) for part in exponents]
    undo = ir.Constant(FLOATS, [256.0] * LANES)  # what `_from_fp8` divides by
    return [builder.fmul(part, undo) for part in _vectors(builder, panel.scales, FLOATS.element)]


def _load_line(builder: ir.IRBuilder, line: ir.Value, panel: Panel, index: ir.Value) -> list[ir.Value]:
    dtype = panel.dtype
    if panel.base is not None:
        vectors = _unsqueezed(builder, line, panel)
        return _from_bfloat16(builder, *vectors) if dtype == types.uint16 else vectors
    if dtype == types.uint16:
        return _from_bfloat16(builder, builder.load(simd.lanes_at(builder, line, I32, PANEL // 2), align=1))
    if dtype == types.uint8:
        return _from_fp8(builder, line)
    if dtype == types.int32:
        shift = simd.broadcast(builder, builder.and_(builder.shl(builder.trunc(index, I32), I32(2)), I32(31)))
        return [_from_fp4(builder, builder.lshr(part, shift)) for part in _vectors(builder, line, I32)]
    if dtype == types.int8:
        return [simd.widen(builder, part, dtype) for part in _vectors(builder, line, ir.IntType(8))]
    places = (builder.gep(line, [I32(i)]) for i in range(0, panel.width, LANES))
    return [builder.load(simd.lanes_at(builder, place, FLOATS.element), align=4) for place in places]


def _unsqueezed(builder: ir.IRBuilder, line: ir.Value, panel: Panel) -> list[ir.Value]:
    """A line's words, as a plain panel has them."""
    table, step = squeeze.size_table(builder, panel.base), 32 * squeeze.BITS // panel.dtype.bitwidth
    return [squeeze.load_vector(builder, builder.gep(line, [I32(i)]), table) for i in range(0, SQUEEZED_LINE, step)]


def _step(builder: ir.IRBuilder, panel: Panel, index: ir.Value) -> ir.Value:
    """From this input's line to the next one's."""

    def at_end_of(period: int, then: ir.Value, otherwise: ir.Value) -> ir.Value:
        is_last = builder.icmp_signed("==", builder.urem(index, index.type(period)), index.type(period - 1))
        return builder.select(is_last, then, otherwise)

    if panel.dtype == types.int32:
        return at_end_of(FP4_PER_WORD, index.type(PANEL), index.type(0))
    if panel.planar:
        back = builder.sub(index.type(panel.line_length), builder.mul(panel.stride, index.type(PLANES - 1)))
        return at_end_of(PLANES, back, panel.stride)
    return panel.stride


@contextmanager
def _loop(builder: ir.IRBuilder, count: ir.Value, unroll: int) -> Iterator[ir.Value]:
    """Unrolled just so far. Left to itself, LLVM spills a tile's sums to overlap several turns."""
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        last_block = builder.block
    module = builder.module
    rule = module.add_metadata(["llvm.loop.unroll.count", I32(unroll)])
    hints = ir.MDValue(module, [], name=str(len(module.metadata)))
    hints.operands = (hints, rule)  # a loop's hints start with themselves
    last_block.terminator.set_metadata("llvm.loop", hints)


@contextmanager
def for_each_line(
    builder: ir.IRBuilder, panel: Panel, count: ir.Value, unroll: int = 1
) -> Iterator[tuple[ir.Value, list[ir.Value]]]:
    """Gives the loop's body an input's number, and its line. Scaled weights come as if stored in float32."""
    place = cgutils.alloca_once_value(builder, panel.start)
    scales = None if panel.scales is None else _scales(builder, panel)
    ahead = PREFETCH_BYTES * (PLANES if panel.dtype == types.int32 else 1)
    with _loop(builder, count, unroll) as index:
        line = builder.load(place)
        for offset in range(0, PANEL * panel.dtype.bitwidth // 8 if panel.planar else 0, CACHE_LINE):
            simd.emit_prefetch(builder, line, ahead + offset, 3)
        builder.store(builder.gep(line, [_step(builder, panel, index)]), place)
        columns = _load_line(builder, line, panel, index)
        yield index, list(map(builder.fmul, columns, scales)) if scales else columns
