"""Emits the loop that reads a panel of weights, and widens them to float32.

A *panel* is PANEL adjacent outputs of a matrix. It is stored as `[inputs, PANEL]`, with a row for
each input.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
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
# A packed panel's rows are interleaved over so many planes, which are read as separate streams. A
# Xeon's core draws a fifth more from memory on four streams than on one, and a Zen 5's a little less.
PLANES = 1 if CPU_NAME == "znver5" else 4
SQUEEZES = HAS_AVX512
SQUEEZED_ROW = PANEL * squeeze.BITS // 16  # the elements that a squeezed row takes
FP4_PER_WORD = 8  # inputs of one output
CACHE_LINE = 64
PREFETCH_BYTES = 6144 if PLANES == 1 else 1024


class PanelFormat(Enum):
    """Says what a panel's rows contain. A matmul is compiled for each format."""

    FLOAT32 = auto()  # or any other words that are multiplied as they are stored
    BFLOAT16 = auto()
    BFLOAT16_PAIRS = auto()  # two inputs to a word, which are multiplied without being widened
    INT8 = auto()
    FP8 = auto()
    MXFP4 = auto()  # FP4_PER_WORD inputs to a word, in a single plane

    @property
    def may_be_squeezed(self) -> bool:
        return SQUEEZES and self in (PanelFormat.BFLOAT16, PanelFormat.BFLOAT16_PAIRS)


class Panel(NamedTuple):
    """Describes a panel to the code that emits a loop over it."""

    format: PanelFormat
    start: ir.Value
    element_bits: int  # of what `start` points at
    stride: ir.Value  # from one row to the next; if `planar`, from one plane to the next
    planar: bool
    scales: ir.Value | None  # for FP8 a float32 for each output, and for MXFP4 an E8M0 byte
    width: int = PANEL  # a panel of plain words may be narrower
    base: ir.Value | None = None  # of a squeezed panel

    @property
    def row_length(self) -> int:
        return PANEL if self.base is None else SQUEEZED_ROW


def _vectors(builder: ir.IRBuilder, row: ir.Value, element: ir.Type) -> list[ir.Value]:
    whole = builder.load(simd.lanes_at(builder, row, element, PANEL), align=1)
    return _split(builder, whole)


def _split(builder: ir.IRBuilder, whole: ir.Value) -> list[ir.Value]:
    return [simd.shuffle(builder, whole, whole, list(range(i, i + LANES))) for i in range(0, PANEL, LANES)]


def _from_bfloat16(builder: ir.IRBuilder, pairs: ir.Value) -> list[ir.Value]:
    """Word j holds columns j and j + PANEL / 2, so that one instruction widens either."""
    low = builder.shl(pairs, ir.Constant(pairs.type, [16] * (PANEL // 2)))
    high = builder.and_(pairs, ir.Constant(pairs.type, [-65536] * (PANEL // 2)))
    halves = [simd.shuffle(builder, low, high, list(range(i, i + LANES))) for i in range(0, PANEL, LANES)]
    return [builder.bitcast(half, FLOATS) for half in halves]


def _from_fp8(builder: ir.IRBuilder, row: ir.Value) -> list[ir.Value]:
    """Gives each value over 256, which is what its bits mean in the places of a float16.

    The CPU widens float16 in one step.
    """
    shorts = ir.VectorType(ir.IntType(16), PANEL)
    codes = builder.sext(builder.load(simd.lanes_at(builder, row, ir.IntType(8), PANEL), align=1), shorts)
    shifted = builder.shl(codes, ir.Constant(shorts, [7] * PANEL))
    bits = builder.and_(shifted, ir.Constant(shorts, [~0x4000] * PANEL))
    halves = ir.VectorType(ir.HalfType(), LANES)
    return [builder.fpext(builder.bitcast(part, halves), FLOATS) for part in _split(builder, bits)]


def _from_fp4_by_halves(builder: ir.IRBuilder, codes: ir.Value) -> ir.Value:
    """Looks up the eight magnitudes with AVX2, for half of the lanes at a time.

    A code that is shifted to the top of its word has its sign in place. The table cancels the
    code's other bits.
    """
    half = ir.VectorType(I32, LANES // 2)
    magnitudes = np.array(FP4_VALUES[:8], np.float32).view(np.int32) ^ (np.arange(8) << 28)
    parts = (simd.shuffle(builder, codes, codes, list(range(i, i + half.count))) for i in (0, half.count))
    table = ir.Constant(half, magnitudes.tolist())
    low, high = (simd.call(builder, "llvm.x86.avx2.permd", half, table, part) for part in parts)
    found = simd.shuffle(builder, low, high, list(range(LANES)))
    return builder.bitcast(builder.xor(found, builder.shl(codes, words(28))), FLOATS)


def _from_fp4(builder: ir.IRBuilder, codes: ir.Value) -> ir.Value:
    """Widens the low four bits of each word."""
    if HAS_AVX512:  # one instruction looks up all 16 values
        table = ir.Constant(FLOATS, FP4_VALUES)
        return simd.call(builder, "llvm.x86.avx512.permvar.sf.512", FLOATS, table, codes)
    if HAS_AVX2:
        return _from_fp4_by_halves(builder, codes)
    magnitude = builder.and_(codes, words(7))
    sign = builder.shl(builder.and_(codes, words(8)), words(28))
    normal = builder.add(builder.shl(magnitude, words(22)), words(126 << 23))
    half_or_zero = builder.and_(builder.neg(magnitude), words(126 << 23))
    bits = builder.select(builder.icmp_signed("<", magnitude, words(2)), half_or_zero, normal)
    return builder.bitcast(builder.or_(bits, sign), FLOATS)


def _scales(builder: ir.IRBuilder, panel: Panel) -> list[ir.Value]:
    if panel.format is PanelFormat.MXFP4:
        exponents = [builder.zext(part, WORDS) for part in _vectors(builder, panel.scales, ir.IntType(8))]
        return [builder.bitcast(builder.shl(part, words(23)), FLOATS) for part in exponents]
    undo = simd.floats(256.0)  # what `_from_fp8` divides by
    return [builder.fmul(part, undo) for part in _vectors(builder, panel.scales, FLOATS.element)]


def _load_row(builder: ir.IRBuilder, row: ir.Value, panel: Panel, index: ir.Value) -> list[ir.Value]:
    if panel.base is not None:
        vectors = _unsqueezed(builder, row, panel)
        return _from_bfloat16(builder, *vectors) if panel.format is PanelFormat.BFLOAT16 else vectors
    if panel.format is PanelFormat.BFLOAT16:
        pairs = builder.load(simd.lanes_at(builder, row, I32, PANEL // 2), align=1)
        return _from_bfloat16(builder, pairs)
    if panel.format is PanelFormat.FP8:
        return _from_fp8(builder, row)
    if panel.format is PanelFormat.MXFP4:
        first_bit = builder.and_(builder.shl(builder.trunc(index, I32), I32(2)), I32(31))
        shift = simd.broadcast(builder, first_bit)
        return [_from_fp4(builder, builder.lshr(part, shift)) for part in _vectors(builder, row, I32)]
    if panel.format is PanelFormat.INT8:
        return [simd.widen(builder, part, types.int8) for part in _vectors(builder, row, ir.IntType(8))]
    places = (builder.gep(row, [I32(i)]) for i in range(0, panel.width, LANES))
    return [builder.load(simd.lanes_at(builder, place, FLOATS.element), align=4) for place in places]


def _unsqueezed(builder: ir.IRBuilder, row: ir.Value, panel: Panel) -> list[ir.Value]:
    """Restores a squeezed row's words, as a plain panel has them."""
    table = squeeze.size_table(builder, panel.base)
    step = 32 * squeeze.BITS // panel.element_bits
    return [squeeze.load_vector(builder, builder.gep(row, [I32(i)]), table) for i in range(0, SQUEEZED_ROW, step)]


def _step(builder: ir.IRBuilder, panel: Panel, index: ir.Value) -> ir.Value:
    """Returns the distance from this input's row to the next input's."""

    def at_end_of(period: int, then: ir.Value, otherwise: ir.Value) -> ir.Value:
        is_last = builder.icmp_signed("==", builder.urem(index, index.type(period)), index.type(period - 1))
        return builder.select(is_last, then, otherwise)

    if panel.format is PanelFormat.MXFP4:
        return at_end_of(FP4_PER_WORD, index.type(PANEL), index.type(0))
    if panel.planar:
        back = builder.sub(index.type(panel.row_length), builder.mul(panel.stride, index.type(PLANES - 1)))
        return at_end_of(PLANES, back, panel.stride)
    return panel.stride


@contextmanager
def unrolled_loop(builder: ir.IRBuilder, count: ir.Value, unroll: int) -> Iterator[ir.Value]:
    """Emits a loop that is unrolled just so far.

    Left to itself, LLVM spills a tile's sums to overlap several iterations.
    """
    with cgutils.for_range(builder, count) as loop:
        yield loop.index
        last_block = builder.block
    module = builder.module
    rule = module.add_metadata(["llvm.loop.unroll.count", I32(unroll)])
    hints = ir.MDValue(module, [], name=str(len(module.metadata)))
    hints.operands = (hints, rule)  # a loop's hints start with themselves
    last_block.terminator.set_metadata("llvm.loop", hints)


@contextmanager
def for_each_input(
    builder: ir.IRBuilder, panel: Panel, count: ir.Value, unroll: int = 1
) -> Iterator[tuple[ir.Value, list[ir.Value]]]:
    """Gives the loop's body an input's number and its row. Scaled weights come as if stored in
    float32.
    """
    place = cgutils.alloca_once_value(builder, panel.start)
    scales = None if panel.scales is None else _scales(builder, panel)
    ahead = PREFETCH_BYTES * (PLANES if panel.format is PanelFormat.MXFP4 else 1)
    with unrolled_loop(builder, count, unroll) as index:
        row = builder.load(place)
        if panel.planar:
            for offset in range(0, PANEL * panel.element_bits // 8, CACHE_LINE):
                simd.emit_prefetch(builder, row, ahead + offset, 3)
        builder.store(builder.gep(row, [_step(builder, panel, index)]), place)
        columns = _load_row(builder, row, panel, index)
        if scales:
            columns = list(map(builder.fmul, columns, scales))
        yield index, columns
