"""Emits the index scores of one row and a *panel* of keys.

A panel has a key in each lane, and a word of four channels in each vector. It is gathered once for many rows. A head's
sums then need no shuffle, and only a conversion, a maximum and one multiplication come on top of its dot products.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.integer_attention.quads import QUAD
from kvbaton.kernels.cpu.integer_attention.tiles import (
    STEP_BYTES,
    add_byte_products,
    element,
    for_each_case,
    load_floats,
    load_words,
)
from kvbaton.kernels.cpu.panels import unrolled_loop
from kvbaton.kernels.cpu.simd import FLOATS, I32, LANES, WORDS, Pointer
from kvbaton.kernels.cpu.words import HAS_AVX512

PANEL_KEYS = 64 if HAS_AVX512 else 16  # whose sums for a quad of heads fit in the registers
_KEY_LANES = range(0, PANEL_KEYS, LANES)
_STEP_WORDS = STEP_BYTES // 4


class IndexTile(NamedTuple):
    """Describes `totals += sum(factor * relu(query . key))` over the first `heads` of a quad."""

    totals: Pointer
    heads: Any
    query: Pointer  # this and the next two are the quad's, from `query_codes`
    factors: Pointer
    unrounded_query: Pointer
    panel: Pointer  # `[words, PANEL_KEYS]`
    steps: Any
    excesses: Pointer  # this and the next have a float for each key
    unrounded_keys: Pointer
    has_unrounded: Any


def _emit_dots(builder: ir.IRBuilder, tile: IndexTile, heads: int) -> list[list[ir.Value]]:
    """Returns the places of `[head][vector of keys]` floats."""
    excesses = [load_floats(builder, element(builder, tile.excesses, lane)) for lane in _KEY_LANES]
    starts = [builder.neg(builder.fptosi(excess, WORDS)) for excess in excesses]
    sums = [[cgutils.alloca_once_value(builder, start) for start in starts] for _ in range(heads)]
    query = builder.bitcast(tile.query, I32.as_pointer())
    with unrolled_loop(builder, tile.steps, 1) as step:
        keys = element(builder, tile.panel, step, _STEP_WORDS * PANEL_KEYS)
        queries = element(builder, query, step, QUAD * _STEP_WORDS)
        for word in range(_STEP_WORDS):
            key_words = [load_words(builder, element(builder, keys, word * PANEL_KEYS + lane)) for lane in _KEY_LANES]
            for head, own_sums in enumerate(sums):
                query_word = simd.broadcast(builder, builder.load(element(builder, queries, head * _STEP_WORDS + word)))
                for total, words in zip(own_sums, key_words, strict=True):
                    builder.store(add_byte_products(builder, builder.load(total), query_word, words), total)
    return [
        [cgutils.alloca_once_value(builder, builder.sitofp(builder.load(total), FLOATS)) for total in own_sums]
        for own_sums in sums
    ]


def _emit_tile(builder: ir.IRBuilder, tile: IndexTile, heads: int) -> None:
    def of_head(values: ir.Value, head: int) -> ir.Value:
        return simd.broadcast(builder, builder.load(element(builder, values, head * QUAD)))

    def fma(*operands: ir.Value) -> ir.Value:
        return simd.call(builder, "llvm.fma.v16f32", FLOATS, *operands)

    dots = _emit_dots(builder, tile, heads)
    with builder.if_then(tile.has_unrounded):
        for head, own_dots in enumerate(dots):
            for lane, dot in zip(_KEY_LANES, own_dots, strict=True):
                of_keys = load_floats(builder, element(builder, tile.unrounded_keys, lane))
                builder.store(fma(of_head(tile.unrounded_query, head), of_keys, builder.load(dot)), dot)
    factors = [of_head(tile.factors, head) for head in range(heads)]
    zero = simd.floats(0.0)
    for vector, lane in enumerate(_KEY_LANES):
        place = simd.lanes_at(builder, element(builder, tile.totals, lane), FLOATS.element)
        total = builder.load(place, align=4)
        for own_dots, factor in zip(dots, factors, strict=True):
            dot = builder.load(own_dots[vector])
            total = fma(builder.select(builder.fcmp_ordered(">", dot, zero), dot, zero), factor, total)
        builder.store(total, place, align=4)


@intrinsic
def index_tile(typing: Any, arguments: Any) -> Any:
    assert IndexTile(*arguments).query.dtype == types.int8, "an integer index key is of bytes"

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        tile = IndexTile(*cgutils.unpack_tuple(builder, values[0]))
        for heads in for_each_case(builder, tile.heads, range(1, QUAD + 1)):
            _emit_tile(builder, tile, heads)

    return types.void(arguments), emit
