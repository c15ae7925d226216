"""Moves values within a vector that has a quad of heads and a quad of keys."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.simd import LANES, Vector, helper, maximum, vector

QUAD = 4


def _swapping(distance: int) -> Any:
    """Makes an intrinsic that swaps the lanes whose numbers differ in just that bit."""
    lanes = [lane ^ distance for lane in range(LANES)]

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return simd.shuffle(builder, args[0], args[0], lanes)

    return intrinsic(lambda typing, x: (vector(vector), emit))


_swap_1, _swap_2, _swap_4, _swap_8 = map(_swapping, (1, 2, 4, 8))


@helper
def max_over_keys(x: Vector) -> Vector:
    x = maximum(x, _swap_1(x))
    return maximum(x, _swap_2(x))


@helper
def sum_over_keys(x: Vector) -> Vector:
    x = x + _swap_1(x)
    return x + _swap_2(x)


@helper
def sum_over_heads(x: Vector) -> Vector:
    x = x + _swap_4(x)
    return x + _swap_8(x)


def repeat_quad(builder: ir.IRBuilder, pointer: ir.Value, element: ir.Type) -> ir.Value:
    """Emits a load of four words, which gives them to each head."""
    quad = builder.load(simd.lanes_at(builder, pointer, element, QUAD), align=1)
    return simd.shuffle(builder, quad, quad, list(range(QUAD)) * QUAD)


@intrinsic
def load_quad(typing: Any, pointer: Any) -> Any:
    """Loads a float for each of four keys."""
    return vector(pointer), lambda context, builder, _, args: repeat_quad(builder, args[0], ir.FloatType())


@intrinsic
def store_quad(typing: Any, pointer: Any, value: Any) -> Any:
    """Stores the first head's four lanes."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        quad = simd.shuffle(builder, args[1], args[1], list(range(QUAD)))
        builder.store(quad, simd.lanes_at(builder, args[0], ir.FloatType(), QUAD), align=4)

    return types.void(pointer, vector), emit
