"""A matmul multiplies one 32-bit *word* in each lane: a float32, or a pair of adjacent inputs.

A pair is bfloat16 (behind a `uint16` pointer) or int16. Where the processor multiplies pairs, a
matmul is twice as fast.
"""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.extending import intrinsic

from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.simd import FLOATS, I32, LANES, WORDS, vector, words

CPU_NAME = config.CPU_NAME or binding.get_host_cpu_name()
_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
HAS_AVX2 = "+avx2" in _FEATURES
HAS_AVX512 = "+avx512bw" in _FEATURES
HAS_BFLOAT16_PAIRS = "+avx512bf16" in _FEATURES
HAS_VNNI = HAS_AVX512 and "+avx512vnni" in _FEATURES
HAS_AVX_VNNI = "+avxvnni" in _FEATURES  # the same instructions on 256 bits, for processors without AVX-512
# AVX-512 without VNNI adds in a second instruction on the same two ports, and so gains nothing.
HAS_INT16_PAIRS = HAS_VNNI if HAS_AVX512 else HAS_AVX2

_SHORTS = ir.VectorType(ir.IntType(16), LANES)
# Floats of this size are whole numbers. So adding it rounds a value, into the low bits of the sum.
ROUNDER = 1.5 * 2**23


def _fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    return simd.call(builder, "llvm.fma.v16f32", FLOATS, builder.bitcast(a, FLOATS), builder.bitcast(b, FLOATS), total)


def _add_bfloat16_pairs(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    if HAS_BFLOAT16_PAIRS:
        return simd.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, b, a)
    # This adds in that instruction's order. But the instruction takes subnormals for zero, so the two
    # ways have different fingerprints.
    total = _fma(builder, builder.and_(a, words(-65536)), builder.and_(b, words(-65536)), total)
    return _fma(builder, builder.shl(a, words(16)), builder.shl(b, words(16)), total)


def _add_int16_pairs(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    if HAS_VNNI:
        return simd.call(builder, "llvm.x86.avx512.vpdpwssd.512", WORDS, total, b, a)
    if not HAS_AVX2:
        lows = (builder.ashr(builder.shl(x, words(16)), words(16)) for x in (a, b))
        highs = (builder.ashr(x, words(16)) for x in (a, b))
        return builder.add(total, builder.add(builder.mul(*lows), builder.mul(*highs)))
    half = ir.VectorType(I32, LANES // 2)
    halves = []
    for start in 0, half.count:
        parts = (simd.shuffle(builder, x, x, list(range(start, start + half.count))) for x in (a, b))
        shorts = [builder.bitcast(part, _SHORTS) for part in parts]
        halves.append(simd.call(builder, "llvm.x86.avx2.pmadd.wd", half, *shorts))
    return builder.add(total, simd.shuffle(builder, halves[0], halves[1], list(range(LANES))))


def sums_of(dtype: types.Type) -> ir.VectorType:
    return WORDS if dtype == types.int16 else FLOATS


def multiply_add(builder: ir.IRBuilder, dtype: types.Type, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    """Emits `total + a * b`, for vectors of words that contain `dtype`."""
    if dtype == types.float32:
        return _fma(builder, a, b, total)
    add = _add_int16_pairs if dtype == types.int16 else _add_bfloat16_pairs
    return add(builder, builder.bitcast(a, WORDS), builder.bitcast(b, WORDS), total)


@intrinsic
def per_word(typing: Any, pointer: Any) -> Any:
    """Returns how many elements a word has. That is a constant, so a branch on it costs nothing."""
    count = 32 // pointer.dtype.bitwidth
    return types.int64(pointer), lambda context, *_: context.get_constant(types.int64, count)


@intrinsic
def as_sums(typing: Any, operand: Any, pointer: Any) -> Any:
    """Casts `pointer` to the type in which a matmul of `operand` accumulates."""
    element = types.int32 if operand.dtype == types.int16 else types.float32
    return types.CPointer(element)(operand, pointer), simd.cast


def _rounded(builder: ir.IRBuilder, value: ir.Value, dtype: types.Type) -> ir.Value:
    """Rounds each value into the low half of its word."""
    if dtype == types.int16:
        whole = builder.fadd(value, simd.floats(ROUNDER))
        return builder.and_(builder.bitcast(whole, WORDS), words(0xFFFF))
    return builder.zext(simd.narrow(builder, value, types.uint16), WORDS)


@intrinsic
def store_pairs(typing: Any, out: Any, first: Any, second: Any) -> Any:
    """Stores a word for each lane, with both values rounded to nearest. For int16 they must be in
    range.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        low, high = (_rounded(builder, value, out.dtype) for value in args[1:])
        pairs = builder.or_(low, builder.shl(high, words(16)))
        builder.store(pairs, simd.lanes_at(builder, args[0], I32), align=4)

    return types.void(out, vector, vector), emit


@intrinsic
def zip_pairs(typing: Any, out: Any, first: Any, second: Any) -> Any:
    """Interleaves the next 32 values at two 16-bit pointers into 32 words."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        short = _SHORTS.element
        count = 2 * LANES
        a, b = (builder.load(simd.lanes_at(builder, pointer, short, count), align=2) for pointer in args[1:])
        zipped = simd.shuffle(builder, a, b, [lane + side for lane in range(count) for side in (0, count)])
        builder.store(zipped, simd.lanes_at(builder, args[0], short, 2 * count), align=2)

    return types.void(out, first, second), emit
