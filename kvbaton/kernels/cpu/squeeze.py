"""*Squeezes* bfloat16 weights into 13 bits, with nothing lost.

Decoding waits on memory, so fewer bytes make it faster. The high byte of a weight is its sign and its
*size*, which is the top seven bits of its exponent. In nearly every panel, each size is zero or one of
the 15 above some `base`, so four bits say which. Any other panel is left as it is. A vector of 32
weights becomes:

    32 bytes    the low bytes
    16 bytes    the sizes, less the base. Weight j's is in 16-bit word `j % 8`, from bit `4 * (j // 8)` on
     4 bytes    the signs
"""

from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.simd import I32, WORDS

BITS = 13
NOT_SQUEEZED = -1  # in place of a base
_COUNT = 32
_SHORTS = ir.VectorType(ir.IntType(16), _COUNT)
_BYTE = ir.IntType(8)
_SHIFTS = ir.Constant(_SHORTS, [4 * (j // 8) for j in range(_COUNT)])
_SIZE_BITS = 0x7F00


def _each(value: int) -> ir.Constant:
    return ir.Constant(_SHORTS, [value] * _COUNT)


def base_of(weights: np.ndarray) -> int:
    """Returns the base with which a panel can be squeezed, or NOT_SQUEEZED if it has none."""
    sizes = weights.view(np.uint16) & _SIZE_BITS
    base = max(0, (int(sizes.max()) >> 8) - 15)
    sizes -= 1  # zero wraps round, and so is not the least
    return base if int(sizes.min()) >> 8 >= base else NOT_SQUEEZED


@intrinsic
def _store_vector(typing: Any, out: Any, weights: Any, base: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        start, origin = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        bits = builder.load(simd.lanes_at(builder, origin, _SHORTS.element, _COUNT), align=1)
        floor = builder.insert_element(_each(0), builder.trunc(args[2], _SHORTS.element), I32(0))
        sizes = builder.lshr(builder.and_(bits, _each(_SIZE_BITS)), _each(8))
        codes = builder.sub(sizes, simd.shuffle(builder, floor, floor, [0] * _COUNT))
        is_zero = builder.icmp_signed("==", sizes, _each(0))
        codes = builder.shl(builder.select(is_zero, sizes, codes), _SHIFTS)
        quarters = (simd.shuffle(builder, codes, codes, list(range(j, j + 8))) for j in range(0, _COUNT, 8))
        low = builder.trunc(bits, ir.VectorType(_BYTE, _COUNT))
        signs = builder.icmp_signed("<", bits, _each(0))
        for offset, part in (0, low), (32, reduce(builder.or_, quarters)), (48, signs):
            place = builder.gep(start, [I32(offset)])
            builder.store(part, builder.bitcast(place, part.type.as_pointer()), align=1)

    return types.void(*[types.int64] * 3), emit


def squeeze(out: int, weights: int, num_bytes: int, base: int) -> None:
    """Squeezes the weights at one address into another. The function works only when compiled."""
    for vector in range(num_bytes // (2 * _COUNT)):
        _store_vector(out + vector * 4 * BITS, weights + vector * 2 * _COUNT, base)


def size_table(builder: ir.IRBuilder, base: ir.Value) -> ir.Value:
    """Emits the high byte for each four-bit code. The table comes twice, as a lookup reads five
    bits.
    """
    codes = ir.Constant(WORDS, list(range(16)))
    sizes = builder.shl(builder.add(codes, simd.broadcast(builder, builder.trunc(base, I32))), simd.words(8))
    sizes = builder.trunc(builder.insert_element(sizes, I32(0), I32(0)), ir.VectorType(_SHORTS.element, 16))
    return simd.shuffle(builder, sizes, sizes, list(range(_COUNT)))


def load_vector(builder: ir.IRBuilder, start: ir.Value, table: ir.Value) -> ir.Value:
    """Emits a load that restores 32 weights. It needs AVX-512."""

    def part(offset: int, element: ir.Type, count: int) -> ir.Value:
        place = builder.gep(builder.bitcast(start, cgutils.voidptr_t), [I32(offset)])
        return builder.load(simd.lanes_at(builder, place, element, count), align=1)

    low = builder.zext(part(0, _BYTE, _COUNT), _SHORTS)
    words = part(32, _SHORTS.element, 8)
    spread = simd.shuffle(builder, words, words, [j % 8 for j in range(_COUNT)])
    codes = builder.lshr(spread, _SHIFTS)
    high = simd.call(builder, "llvm.x86.avx512.permvar.hi.512", _SHORTS, table, codes)
    positive = builder.or_(low, high)
    negative = builder.add(positive, _each(-0x8000))
    signs = part(48, ir.IntType(1), _COUNT)
    return builder.bitcast(builder.select(signs, negative, positive), WORDS)
