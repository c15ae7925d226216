"""A panel is `[inputs, PANEL]`: a line for each input. This emits the loop that widens its lines to float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils

from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.simd import FLOATS, I32, LANES, WORDS, words
from kvbaton.kernels.quantization import FP4_VALUES

_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
HAS_AVX512 = "+avx512f" in _FEATURES
_HAS_AVX2 = "+avx2" in _FEATURES
PANEL = 2 * LANES if HAS_AVX512 else LANES
# Weights are dealt out to this many planes, input by input. Several streams draw more from memory than one does.
PLANES = 4
FP4_PER_WORD = 8  # an int32 panel is MXFP4. Each word has this many inputs of one output, and there is one plane
_PREFETCH_BYTES = 1024


class Panel(NamedTuple):
    start: ir.Value
    dtype: types.Type
    stride: ir.Value  # from one line to the next; if `planar`, from one plane to the next
    planar: bool
    scales: ir.Value | None  # for FP8 a float32 for each output, and for MXFP4 an E8M0 byte


def _vectors(builder: ir.IRBuilder, line: ir.Value, element: ir.Type) -> list[ir.Value]:
    whole = builder.load(simd.lanes_at(builder, line, element, PANEL), align=1)
    return _split(builder, whole)


def _split(builder: ir.IRBuilder, whole: ir.Value) -> list[ir.Value]:
    return [simd.shuffle(builder, whole, whole, list(range(i, i + LANES))) for i in range(0, PANEL, LANES)]


def _from_bfloat16(builder: ir.IRBuilder, line: ir.Value) -> list[ir.Value]:
    """Word j holds columns j and j + PANEL / 2, so that one instruction widens either."""
    pairs = builder.load(simd.lanes_at(builder, line, I32, PANEL // 2), align=1)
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
    if _HAS_AVX2:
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


def _load_line(builder: ir.IRBuilder, line: ir.Value, dtype: types.Type, index: ir.Value) -> list[ir.Value]:
    if dtype == types.uint16:
        return _from_bfloat16(builder, line)
    if dtype == types.uint8:
        return _from_fp8(builder, line)
    if dtype == types.int32:
        shift = simd.broadcast(builder, builder.and_(builder.shl(builder.trunc(index, I32), I32(2)), I32(31)))
        return [_from_fp4(builder, builder.lshr(part, shift)) for part in _vectors(builder, line, I32)]
    element = ir.IntType(8) if dtype == types.int8 else FLOATS.element
    return [simd.widen(builder, part, dtype) for part in _vectors(builder, line, element)]


def _step(builder: ir.IRBuilder, panel: Panel, index: ir.Value) -> ir.Value:
    """From this input's line to the next one's."""

    def at_end_of(period: int, then: ir.Value, otherwise: ir.Value) -> ir.Value:
        is_last = builder.icmp_signed("==", builder.urem(index, index.type(period)), index.type(period - 1))
        return builder.select(is_last, then, otherwise)

    if panel.dtype == types.int32:
        return at_end_of(FP4_PER_WORD, index.type(PANEL), index.type(0))
    if panel.planar:
        back = builder.sub(index.type(PANEL), builder.mul(panel.stride, index.type(PLANES - 1)))
        return at_end_of(PLANES, back, panel.stride)
    return panel.stride


@contextmanager
def for_each_line(builder: ir.IRBuilder, panel: Panel, count: ir.Value) -> Iterator[tuple[ir.Value, list[ir.Value]]]:
    """Gives the loop's body an input's number, and its line. Scaled weights come as if stored in float32."""
    place = cgutils.alloca_once_value(builder, panel.start)
    scales = None if panel.scales is None else _scales(builder, panel)
    with cgutils.for_range(builder, count) as loop:
        line = builder.load(place)
        if panel.planar:
            simd.emit_prefetch(builder, line, _PREFETCH_BYTES * (PLANES if panel.dtype == types.int32 else 1), 3)
        builder.store(builder.gep(line, [_step(builder, panel, loop.index)]), place)
        columns = _load_line(builder, line, panel.dtype, loop.index)
        yield loop.index, list(map(builder.fmul, columns, scales)) if scales else columns
