"""Emits the integer products: those of queries and keys, and those of weights and values."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.dot import I16, VnniDot, filled
from kvbaton.kernels.cpu.integer_attention.quads import QUAD, repeat_quad
from kvbaton.kernels.cpu.panels import unrolled_loop
from kvbaton.kernels.cpu.simd import FLOATS, I32, LANES, WORDS, Pointer
from kvbaton.kernels.cpu.words import HAS_AVX512, HAS_VNNI, multiply_add
from kvbaton.kernels.operands import INTEGER_STRIP

# A tile has as many sums as the registers hold.
SCORE_QUADS = 5 if HAS_AVX512 else 1  # of heads, in a tile of scores
_VALUE_VECTORS = 4 if HAS_AVX512 else 1  # of a strip, in a tile of values
STEP_BYTES = 16  # of a key, in each step of a tile of scores
_STRIP_VECTORS = INTEGER_STRIP // LANES
_INDEX = cgutils.intp_t
_SHORTS = ir.VectorType(I16, 2 * LANES)


def _add_short_products(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    return multiply_add(builder, types.int16, a, b, total)


def add_byte_products(builder: ir.IRBuilder, total: ir.Value, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """Without VNNI, the even bytes and then the odd ones are widened, as AVX2's byte products would saturate."""
    if HAS_VNNI:
        return VnniDot(builder, largest_code=255).add_products(total, [unsigned], [signed])
    unsigned, signed = builder.bitcast(unsigned, _SHORTS), builder.bitcast(signed, _SHORTS)
    eight = filled(_SHORTS, 8)
    even = builder.and_(unsigned, filled(_SHORTS, 255)), builder.ashr(builder.shl(signed, eight), eight)
    odd = builder.lshr(unsigned, eight), builder.ashr(signed, eight)
    return _add_short_products(builder, _add_short_products(builder, total, *even), *odd)


def element(builder: ir.IRBuilder, pointer: ir.Value, number: ir.Value | int, size: ir.Value | int = 1) -> ir.Value:
    """Emits the address of element `number * size`."""
    factors = (_INDEX(x) if isinstance(x, int) else x for x in (number, size))
    return builder.gep(pointer, [builder.mul(*factors)])


def load_words(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.load(simd.lanes_at(builder, pointer, I32), align=1)


def load_floats(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.load(simd.lanes_at(builder, pointer, FLOATS.element), align=4)


def for_each_case(builder: ir.IRBuilder, value: ir.Value, cases: Iterable[int]) -> Iterator[int]:
    """Emits a switch. The caller's loop emits each case's code."""
    done = builder.append_basic_block()
    switch = builder.switch(value, done)
    for case in cases:
        block = builder.append_basic_block()
        switch.add_case(case, block)
        builder.position_at_end(block)
        yield case
        builder.branch(done)
    builder.position_at_end(done)


def _key(builder: ir.IRBuilder, addresses: ir.Value, number: ir.Value | int) -> ir.Value:
    return builder.inttoptr(builder.load(element(builder, addresses, number)), cgutils.voidptr_t)


def _within_heads(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, pattern: tuple[int, ...]) -> ir.Value:
    """Emits a shuffle that picks the same lanes of each 128 bits. `b`'s lanes are numbered after all of `a`'s."""
    starts = range(0, a.type.count, len(pattern))
    return simd.shuffle(builder, a, b, [start + pick for start in starts for pick in pattern])


def _add_up(builder: ir.IRBuilder, by_key: list[ir.Value]) -> ir.Value:
    """Turns four keys' vectors, with four partial sums for each head, into one vector of scores."""

    def add_halves(a: ir.Value, b: ir.Value, *patterns: tuple[int, ...]) -> ir.Value:
        return builder.add(*(_within_heads(builder, a, b, pattern) for pattern in patterns))

    pairs = [add_halves(by_key[key], by_key[key + 1], (0, 16, 1, 17), (2, 18, 3, 19)) for key in (0, 2)]
    return add_halves(pairs[0], pairs[1], (0, 1, 16, 17), (2, 3, 18, 19))


class ScoreTile(NamedTuple):
    """Describes the dot products of some quads of heads with one quad of keys."""

    out: Pointer  # gets a vector of int32 for each quad of heads
    out_stride: Any
    query: Pointer  # its type is that of the keys too
    query_stride: Any
    quads: Any
    keys: Pointer  # the addresses of four keys, and of the next four
    far_keys: Pointer  # those of four that come much later
    steps: Any


def _emit_scores(builder: ir.IRBuilder, tile: ScoreTile, quads: int, add_products: Callable[..., ir.Value]) -> None:
    keys = [_key(builder, tile.keys, key) for key in range(QUAD)]
    queries = [
        builder.bitcast(element(builder, tile.query, q, tile.query_stride), cgutils.voidptr_t) for q in range(quads)
    ]
    sums = [[cgutils.alloca_once_value(builder, simd.words(0)) for _ in keys] for _ in queries]
    with unrolled_loop(builder, tile.steps, 1) as step:
        # A step reads a cache line's worth of keys, and so moves one line to the L2 cache and one to the L1.
        for addresses, locality in (tile.far_keys, 2), (element(builder, tile.keys, QUAD), 3):
            later_key = _key(builder, addresses, builder.and_(step, _INDEX(QUAD - 1)))
            simd.emit_prefetch(builder, element(builder, later_key, step, STEP_BYTES), 0, locality)
        key_words = [repeat_quad(builder, element(builder, key, step, STEP_BYTES), I32) for key in keys]
        for query, own_sums in zip(queries, sums, strict=True):
            query_words = load_words(builder, element(builder, query, step, QUAD * STEP_BYTES))
            for total, words in zip(own_sums, key_words, strict=True):
                builder.store(add_products(builder, builder.load(total), query_words, words), total)
    for quad, own_sums in enumerate(sums):
        scores = _add_up(builder, [builder.load(total) for total in own_sums])
        builder.store(scores, simd.lanes_at(builder, element(builder, tile.out, quad, tile.out_stride), I32), align=4)


@intrinsic
def score_tile(typing: Any, arguments: Any) -> Any:
    add_products = add_byte_products if ScoreTile(*arguments).query.dtype == types.int8 else _add_short_products

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        tile = ScoreTile(*cgutils.unpack_tuple(builder, values[0]))
        for quads in for_each_case(builder, tile.quads, range(1, SCORE_QUADS + 1)):
            _emit_scores(builder, tile, quads, add_products)

    return types.void(arguments), emit


def _interleave(builder: ir.IRBuilder, keys: ir.Value, start: ir.Value) -> list[ir.Value]:
    """Turns a strip of the four keys at those addresses into a word for each column, with a byte of each key.

    Its shuffles stay within 128 bits, so the columns come out in the order that `restore_order` undoes.
    """

    def zip_halves(a: ir.Value, b: ir.Value, bits: int) -> list[ir.Value]:
        kind = ir.VectorType(ir.IntType(bits), 8 * INTEGER_STRIP // bits)
        a, b = builder.bitcast(a, kind), builder.bitcast(b, kind)
        half = 64 // bits
        patterns = ([i + side for i in range(s, s + half) for side in (0, kind.count)] for s in (0, half))
        return [_within_heads(builder, a, b, tuple(pattern)) for pattern in patterns]

    rows = [load_words(builder, element(builder, _key(builder, keys, key), start)) for key in range(QUAD)]
    pairs = zip(zip_halves(rows[0], rows[1], 8), zip_halves(rows[2], rows[3], 8), strict=True)
    return [builder.bitcast(words, WORDS) for first, second in pairs for words in zip_halves(first, second, 16)]


@intrinsic
def restore_order(typing: Any, strip: Any) -> Any:
    """Puts a strip of sums, whose columns are in the order of `_interleave`, in their own order."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        places = [simd.lanes_at(builder, element(builder, args[0], i, LANES), I32) for i in range(_STRIP_VECTORS)]
        vectors = [builder.load(place, align=4) for place in places]
        for _ in range(2):  # taking the even quads and then the odd ones twice over transposes four by four
            picks = ([start + i for start in range(odd, 2 * LANES, 2 * QUAD) for i in range(QUAD)] for odd in (0, QUAD))
            vectors = [simd.shuffle(builder, vectors[i], vectors[i + 1], pick) for pick in picks for i in (0, 2)]
        for vector, place in zip(vectors, places, strict=True):
            builder.store(vector, place, align=4)

    return types.void(strip), emit


# These are the kinds of a tile of values. A strip's first tile takes it from the keys, with shuffles that cost next to
# nothing beside the products. The last two kinds leave out what only pads the heads or the strip.
FROM_KEYS, FROM_STRIPS, ONE_HEAD, FOUR_COLUMNS = range(4)


class ValueTile(NamedTuple):
    """Describes `sums = sums * shrink + (weights @ values) * factor`, for a quad of heads and one strip."""

    kind: Any
    sums: Pointer
    sums_stride: Any  # from head to head
    weights: Pointer  # a word for each quad of keys and head
    keys: Pointer  # their addresses
    start: Any  # of the strip, in each key
    strips: Pointer  # one for each quad of keys, which a tile FROM_KEYS writes for the others
    key_quads: Any
    shrinks: Pointer  # this and the next are vectors, in which each head has four equal lanes
    factors: Pointer


def _emit_values(builder: ir.IRBuilder, tile: ValueTile, heads: int, vectors: range, from_keys: bool) -> None:
    sums = [[cgutils.alloca_once_value(builder, simd.words(0)) for _ in vectors] for _ in range(heads)]
    with unrolled_loop(builder, tile.key_quads, 2) as key_quad:
        strip = element(builder, tile.strips, key_quad, INTEGER_STRIP)
        if from_keys:
            for number, words in enumerate(
                _interleave(builder, element(builder, tile.keys, key_quad, QUAD), tile.start)
            ):
                builder.store(words, simd.lanes_at(builder, element(builder, strip, number, LANES), I32), align=4)
        columns = [load_words(builder, element(builder, strip, number, LANES)) for number in vectors]
        weights = element(builder, tile.weights, key_quad, QUAD)
        for head, own_sums in enumerate(sums):
            word = simd.broadcast(builder, builder.load(element(builder, weights, head)))
            for total, words in zip(own_sums, columns, strict=True):
                builder.store(add_byte_products(builder, builder.load(total), word, words), total)
    for head, own_sums in enumerate(sums):
        shrink = simd.broadcast(builder, builder.load(element(builder, tile.shrinks, head, QUAD)))
        factor = simd.broadcast(builder, builder.load(element(builder, tile.factors, head, QUAD)))
        row = element(builder, tile.sums, head, tile.sums_stride)
        for number, total in zip(vectors, own_sums, strict=True):
            place = simd.lanes_at(builder, element(builder, row, number, LANES), FLOATS.element)
            earlier = builder.fmul(builder.load(place, align=4), shrink)
            added = builder.sitofp(builder.load(total), FLOATS)
            builder.store(simd.call(builder, "llvm.fma.v16f32", FLOATS, added, factor, earlier), place, align=4)


@intrinsic
def value_tile(typing: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        tile = ValueTile(*cgutils.unpack_tuple(builder, values[0]))
        for kind in for_each_case(builder, tile.kind, (FROM_KEYS, FROM_STRIPS, ONE_HEAD, FOUR_COLUMNS)):
            heads = 1 if kind == ONE_HEAD else QUAD
            vectors = range(1 if kind == FOUR_COLUMNS else _STRIP_VECTORS)
            for first in vectors[::_VALUE_VECTORS]:
                from_keys = kind == FROM_KEYS and first == 0
                _emit_values(builder, tile, heads, vectors[first : first + _VALUE_VECTORS], from_keys)

    return types.void(arguments), emit
