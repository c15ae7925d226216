"""Finds the highest of a row's scores without sorting them."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.choose import cutoff_for
from kvbaton.kernels.cpu.index import count_at_least, count_ties, take_from
from kvbaton.kernels.cpu.simd import (
    I32,
    LANES,
    WORDS,
    Pointer,
    count_bits,
    helper,
    lane_max,
    lanes_at_least,
    load,
    maximum,
    minimum,
    splat,
)
from kvbaton.kernels.cpu.words import HAS_AVX512

_MOST_GUESSES = 20
_LEAST_STEP = 0.1  # as a share of the range that is left, which therefore shrinks however the scores are spread


@intrinsic
def _store_numbers(typing: Any, out: Any, first: Any, lanes: Any) -> Any:
    """Stores `first + i` for each bit i of `lanes`, one after another."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        if not HAS_AVX512:
            return
        bits = ir.IntType(LANES)
        mask = ir.VectorType(ir.IntType(1), LANES)
        first = simd.broadcast(builder, builder.trunc(args[1], I32))
        numbers = builder.add(first, ir.Constant(WORDS, list(range(LANES))))
        chosen = builder.bitcast(builder.trunc(args[2], bits), mask)
        packed = simd.call(builder, "llvm.x86.avx512.mask.compress.v16i32", WORDS, numbers, numbers, chosen)
        one = args[2].type(1)
        filled = builder.bitcast(builder.trunc(builder.sub(builder.shl(one, builder.ctpop(args[2])), one), bits), mask)
        place = simd.lanes_at(builder, args[0], I32)
        simd.call(builder, "llvm.masked.store.v16i32.p0", ir.VoidType(), packed, place, I32(4), filled)

    return types.void(out, types.int64, types.int64), emit


@helper
def _guess_cutoff(values: Pointer, count: int, k: int) -> Any:
    """Returns a cut-off that keeps exactly `k` values, or NaN if interpolation finds none, as with a tie."""
    lowest = splat(np.inf)
    highest = splat(-np.inf)
    for i in range(0, count, LANES):
        value = load(values + i, count - i, np.nan)
        lowest = minimum(value, lowest)
        highest = maximum(value, highest)
    low, kept_at_low = -lane_max(0.0 - lowest), count
    high, kept_at_high = lane_max(highest), 0
    for _ in range(_MOST_GUESSES):
        share = (kept_at_low - k) / (kept_at_low - kept_at_high)
        guess = np.float32(low + (high - low) * min(max(share, _LEAST_STEP), 1 - _LEAST_STEP))
        kept = count_at_least(values, count, guess)
        if kept == k:
            return guess
        if kept > k:
            low, kept_at_low = guess, kept
        else:
            high, kept_at_high = guess, kept
    return np.float32(np.nan)


@helper
def take_best(out: Pointer, k: int, values: Pointer, count: int, first: int) -> None:
    """Writes `first + i` for the `k` highest `values[i]`, in ascending order. Ties go to the earlier one."""
    cutoff = _guess_cutoff(values, count, k) if count > k else np.float32(np.nan)
    if np.isnan(cutoff):
        for i in range(k):  # the answer for a short row, and a safe one should the values be NaN
            out[i] = first + i
        if count > k:
            cutoff = cutoff_for(values, values, False, count, float(k))
            take_from(out, k, values, count, cutoff, count_ties(values, count, k, cutoff), first)
    elif HAS_AVX512:
        for start in range(0, count, LANES):
            lanes = lanes_at_least(load(values + start, count - start, np.nan), cutoff)
            _store_numbers(out, first + start, lanes)
            out = out + count_bits(lanes)
    else:
        take_from(out, k, values, count, cutoff, k, first)
