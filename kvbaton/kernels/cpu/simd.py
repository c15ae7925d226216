"""Gives Numba pointers and 16-lane float32 vectors, as portable LLVM IR.

The width is fixed and nothing is reassociated, so a sum has the same order on AVX2, AVX-512 and
Arm. LLVM picks the instructions. A `uint16` pointer points at bfloat16, and a `uint8` pointer at
e4m3.

A function that takes a `builder` emits IR while a kernel is compiled. Kernels call the others.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_jitable, register_model

from kvbaton import rounding

Pointer = Any
Vector = Any

LANES = 16
I32 = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(I32, LANES)
_ZIPPED = [lane + side for lane in range(LANES) for side in (0, LANES)]

# Decorates the functions that kernels call, which allocate nothing and raise nothing.
helper = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
for function in (rounding.cdiv, rounding.round_up):  # so that kernels can call them too
    register_jitable(error_model="numpy")(function)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("float32x16")


vector = VectorType()


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, FLOATS)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, lanes: int = LANES) -> ir.Value:
    one = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, lanes), None), scalar, I32(0))
    return shuffle(builder, one, one, [0] * lanes)


def words(value: int) -> ir.Constant:
    return ir.Constant(WORDS, [value] * LANES)


def floats(value: float) -> ir.Constant:
    return ir.Constant(FLOATS, [value] * LANES)


def lanes_at(builder: ir.IRBuilder, pointer: ir.Value, element: ir.Type, count: int = LANES) -> ir.Value:
    """Casts a pointer, so that it points at a vector of `count` elements."""
    return builder.bitcast(pointer, ir.VectorType(element, count).as_pointer())


def from_e4m3(builder: ir.IRBuilder, codes: ir.Value) -> ir.Value:
    """Widens the low byte of each word. It forms no float32 subnormal, on which some CPUs are slow."""
    magnitude = builder.and_(codes, words(0x7F))
    sign = builder.shl(builder.and_(codes, words(0x80)), words(24))
    normal = builder.add(builder.shl(magnitude, words(20)), words(120 << 23))
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(magnitude, FLOATS), floats(2**-9)), WORDS)
    bits = builder.select(builder.icmp_signed("<", magnitude, words(8)), subnormal, normal)
    return builder.bitcast(builder.or_(bits, sign), FLOATS)


def _to_e4m3(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Rounds values within ±448 to nearest even."""
    bits = builder.bitcast(value, WORDS)
    magnitude = builder.and_(bits, words(0x7FFFFFFF))
    sign = builder.and_(builder.lshr(bits, words(24)), words(0x80))
    odd = builder.and_(builder.lshr(magnitude, words(20)), words(1))
    normal = builder.lshr(builder.add(builder.add(magnitude, words(0x7FFFF - (120 << 23))), odd), words(20))
    # Floats from 2**14 up are 2**-9 apart, as the subnormals are, so this sum does the rounding.
    subnormal = builder.bitcast(builder.fadd(builder.bitcast(magnitude, FLOATS), floats(2.0**14)), WORDS)
    code = builder.select(builder.icmp_signed("<", magnitude, words(121 << 23)), subnormal, normal)
    return builder.trunc(builder.or_(code, sign), ir.VectorType(ir.IntType(8), LANES))


def widen(builder: ir.IRBuilder, raw: ir.Value, dtype: types.Type) -> ir.Value:
    if dtype == types.uint8:
        return from_e4m3(builder, builder.zext(raw, WORDS))
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(raw, WORDS), words(16)), FLOATS)
    if dtype in (types.int8, types.int32):
        return builder.sitofp(raw, FLOATS)
    return raw


def narrow(builder: ir.IRBuilder, value: ir.Value, dtype: types.Type) -> ir.Value:
    if dtype == types.float32:
        return value
    if dtype == types.uint8:
        return _to_e4m3(builder, value)
    bits = builder.bitcast(value, WORDS)
    odd = builder.and_(builder.lshr(bits, words(16)), words(1))
    nearest_even = builder.lshr(builder.add(builder.add(bits, words(0x7FFF)), odd), words(16))
    kept = builder.select(builder.fcmp_unordered("uno", value, value), words(0x7FC0), nearest_even)
    return builder.trunc(kept, ir.VectorType(ir.IntType(16), LANES))


def _first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    lanes = ir.Constant(WORDS, list(range(LANES)))
    return builder.icmp_signed("<", lanes, broadcast(builder, builder.trunc(count, I32)))


def _suffix(element: ir.Type) -> str:
    return f"v{LANES}{element.intrinsic_name}.p0"


def _as_vectors(context: Any, builder: ir.IRBuilder, kinds: Any, values: Any) -> list[ir.Value]:
    return [
        value if kind == vector else broadcast(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(kinds, values, strict=True)
    ]


@intrinsic
def load(typing: Any, pointer: Any, count: Any, fill: Any) -> Any:
    """Loads `count` elements as float32, up to 16, and touches no others. The other lanes get
    `fill`.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        element = context.get_data_type(pointer.dtype)
        address = lanes_at(builder, args[0], element)
        out = cgutils.alloca_once(builder, FLOATS)
        is_whole = builder.icmp_signed(">=", args[1], args[1].type(LANES))
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(widen(builder, builder.load(address, align=1), pointer.dtype), out)
            with part:
                mask = _first_lanes(builder, args[1])
                zero = ir.Constant(ir.VectorType(element, LANES), None)
                name = f"llvm.masked.load.{_suffix(element)}"
                raw = call(builder, name, zero.type, address, I32(1), mask, zero)
                (rest,) = _as_vectors(context, builder, [fill], args[2:])
                builder.store(builder.select(mask, widen(builder, raw, pointer.dtype), rest), out)
        return builder.load(out)

    return vector(pointer, types.int64, fill), emit


@intrinsic
def load_one(typing: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        lanes = broadcast(builder, builder.load(args[0]))
        return builder.extract_element(widen(builder, lanes, pointer.dtype), I32(0))

    return types.float32(pointer), emit


@intrinsic
def store(typing: Any, pointer: Any, count: Any, value: Any) -> Any:
    """Writes the first `count` lanes, up to 16, rounded to the pointer's type."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        raw = narrow(builder, args[2], pointer.dtype)
        address = lanes_at(builder, args[0], raw.type.element)
        is_whole = builder.icmp_signed(">=", args[1], args[1].type(LANES))
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(raw, address, align=1)
            with part:
                name = f"llvm.masked.store.{_suffix(raw.type.element)}"
                call(builder, name, ir.VoidType(), raw, address, I32(1), _first_lanes(builder, args[1]))

    return types.void(pointer, types.int64, vector), emit


def _lanewise(result: types.Type, build: Callable[..., ir.Value], arity: int) -> Any:
    """Makes an intrinsic over vectors, which broadcasts any scalar argument."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return build(builder, *_as_vectors(context, builder, signature.args, args))

    typers = (
        lambda typing, a: (result(a), emit),
        lambda typing, a, b: (result(a, b), emit),
        lambda typing, a, b, c: (result(a, b, c), emit),
        lambda typing, a, b, c, d: (result(a, b, c, d), emit),
    )
    return intrinsic(typers[arity - 1])


def _larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _fold(builder: ir.IRBuilder, value: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    for half in (8, 4, 2, 1):
        swapped = shuffle(builder, value, value, [lane ^ half for lane in range(LANES)])
        value = combine(builder, value, swapped)
    return builder.extract_element(value, I32(0))


def _power_of_two(builder: ir.IRBuilder, exponent: ir.Value) -> ir.Value:
    biased = builder.add(builder.fptosi(exponent, WORDS), words(127))
    return builder.bitcast(builder.shl(biased, words(23)), FLOATS)


splat = _lanewise(vector, lambda builder, a: a, 1)
# If either argument is NaN, `maximum` and `minimum` return the second.
maximum = _lanewise(vector, _larger, 2)
minimum = _lanewise(vector, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b), 2)
fma = _lanewise(vector, lambda builder, *abc: call(builder, "llvm.fma.v16f32", FLOATS, *abc), 3)
where_at_least = _lanewise(  # c where a >= b, and 0 elsewhere
    vector, lambda builder, a, b, c: builder.select(builder.fcmp_ordered(">=", a, b), c, ir.Constant(FLOATS, None)), 3
)
choose_above = _lanewise(  # c where a > b, and d elsewhere
    vector, lambda builder, a, b, c, d: builder.select(builder.fcmp_ordered(">", a, b), c, d), 4
)
square_root = _lanewise(vector, lambda builder, a: call(builder, "llvm.sqrt.v16f32", FLOATS, a), 1)
lane_sum = _lanewise(types.float32, lambda builder, a: _fold(builder, a, ir.IRBuilder.fadd), 1)
lane_max = _lanewise(types.float32, lambda builder, a: _fold(builder, a, _larger), 1)
_round = _lanewise(vector, lambda builder, a: call(builder, "llvm.rint.v16f32", FLOATS, a), 1)
_exp2 = _lanewise(vector, _power_of_two, 1)
# These four turn two vectors of (x, y) pairs into a vector of x and one of y, and back.
evens = _lanewise(vector, lambda builder, a, b: shuffle(builder, a, b, list(range(0, 2 * LANES, 2))), 2)
odds = _lanewise(vector, lambda builder, a, b: shuffle(builder, a, b, list(range(1, 2 * LANES, 2))), 2)
zip_low = _lanewise(vector, lambda builder, a, b: shuffle(builder, a, b, _ZIPPED[:LANES]), 2)
zip_high = _lanewise(vector, lambda builder, a, b: shuffle(builder, a, b, _ZIPPED[LANES:]), 2)


def _overload_arithmetic(symbol: Any, instruction: Callable[..., ir.Value]) -> None:
    apply = _lanewise(vector, instruction, 2)
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if vector in (a, b) else None)


_overload_arithmetic(operator.add, ir.IRBuilder.fadd)
_overload_arithmetic(operator.sub, ir.IRBuilder.fsub)
_overload_arithmetic(operator.mul, ir.IRBuilder.fmul)
_overload_arithmetic(operator.truediv, ir.IRBuilder.fdiv)


@intrinsic
def lanes_at_least(typing: Any, values: Any, cutoff: Any) -> Any:
    """Returns a mask whose bit i is set if lane i is at or above the cut-off."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        mask = builder.fcmp_ordered(">=", *_as_vectors(context, builder, signature.args, args))
        return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(vector, cutoff), emit


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def count_bits(typing: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])


@intrinsic
def _advance(typing: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.int64), lambda context, builder, signature, args: builder.gep(args[0], [args[1]])


overload(operator.add)(lambda a, b: (lambda a, b: _advance(a, b)) if isinstance(a, types.CPointer) else None)


def cast(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return builder.bitcast(args[-1], context.get_value_type(signature.return_type))


# These cast a pointer. `like` gives it the type of an example.
as_floats = intrinsic(lambda typing, pointer: (types.CPointer(types.float32)(pointer), cast))
as_int32 = intrinsic(lambda typing, pointer: (types.CPointer(types.int32)(pointer), cast))
as_int64 = intrinsic(lambda typing, pointer: (types.CPointer(types.int64)(pointer), cast))
like = intrinsic(lambda typing, example, pointer: (example(example, pointer), cast))


@intrinsic
def distance(typing: Any, origin: Any, pointer: Any) -> Any:
    """Returns how many elements `pointer` is past `origin`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        start, end = (builder.ptrtoint(arg, cgutils.intp_t) for arg in args)
        return builder.sdiv(builder.sub(end, start), cgutils.intp_t(origin.dtype.bitwidth // 8))

    return types.int64(origin, pointer), emit


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value, ahead: int, locality: int) -> None:
    """Prefetches `ahead` bytes past any address. Locality 3 is the nearest cache, and 2 the next."""
    address = builder.gep(builder.bitcast(pointer, cgutils.voidptr_t), [I32(ahead)])
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(locality), I32(1))


@intrinsic
def prefetch(typing: Any, pointer: Any, count: Any) -> Any:
    """Starts bringing `count` elements into the second-level cache."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        index = args[1].type
        per_cache_line = index(512 // pointer.dtype.bitwidth)
        with cgutils.for_range_slice(builder, index(0), args[1], per_cache_line) as (i, _):
            emit_prefetch(builder, builder.gep(args[0], [i]), 0, 2)

    return types.void(pointer, types.int64), emit


@intrinsic
def is_fp8(typing: Any, pointer: Any) -> Any:
    """The result is known at compile time, so other types pay nothing for a branch on it."""
    return types.boolean(pointer), lambda context, *_: context.get_constant(types.boolean, pointer.dtype == types.uint8)


@helper
def exp(x: Vector) -> Vector:
    """Computes `exp` within 2 ulp. The result is 0 below -87, and saturates above 87."""
    clamped = 0.0 - maximum(0.0 - maximum(x, -87.0), -87.0)
    n = _round(clamped * 1.4426950408889634)
    r = fma(n, 2.1219444005469057e-4, fma(n, -0.693359375, clamped))  # x - n ln 2, with ln 2 in two parts
    series = fma(fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24), r, 1 / 6)
    return where_at_least(x, -87.0, fma(fma(fma(series, r, 0.5), r, 1.0), r, 1.0) * _exp2(n))


@helper
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - x))


@helper
def copy(out: Pointer, x: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store(out + i, count - i, load(x + i, count - i, 0.0))


@helper
def largest(x: Pointer, count: int) -> float:
    top = splat(-np.inf)
    for i in range(0, count, LANES):
        top = maximum(load(x + i, count - i, -np.inf), top)
    return lane_max(top)


@helper
def exponentials(out: Pointer, x: Pointer, count: int, top: float, scale: float) -> float:
    """Writes `exp((x - top) * scale)`, and returns its sum."""
    total = splat(0.0)
    for i in range(0, count, LANES):
        value = exp((load(x + i, count - i, -np.inf) - top) * scale)
        store(out + i, count - i, value)
        total = total + value
    return lane_sum(total)
