"""Lists where a block's keys are, and multiplies queries by them."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kvbaton.kernels.cpu.arguments import Array, at
from kvbaton.kernels.cpu.integer_attention.quads import QUAD
from kvbaton.kernels.cpu.integer_attention.tiles import SCORE_QUADS, ScoreTile, score_tile
from kvbaton.kernels.cpu.simd import LANES, Pointer, helper, prefetch
from kvbaton.kernels.cpu.words import per_word
from kvbaton.kernels.integer_cache import BLOCK_KEYS
from kvbaton.rounding import round_up

# A *key list* is int64s: the address of each key's codes, and then that of each key's scales.
LIST_SIZE = 2 * BLOCK_KEYS
SCORES = BLOCK_KEYS * QUAD  # that a quad of heads has for a block
DOTS = SCORE_QUADS * SCORES


@intrinsic
def _address(typing: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, _, args: builder.ptrtoint(args[0], cgutils.intp_t)


@intrinsic
def _floats_at(typing: Any, address: Any) -> Any:
    floats = ir.FloatType().as_pointer()
    return types.CPointer(types.float32)(address), lambda context, builder, _, args: builder.inttoptr(args[0], floats)


@helper
def list_key(keys: Pointer, number: int, codes: Array, scales: Array, page: int, slot: int) -> None:
    keys[number] = _address(at(codes, page, slot))
    keys[BLOCK_KEYS + number] = _address(at(scales, page, slot))


@helper
def fill_last_quad(keys: Pointer, count: int) -> None:
    """Repeats the last key, so that no other slot is read."""
    for number in range(count, round_up(count, QUAD)):
        keys[number] = keys[count - 1]
        keys[BLOCK_KEYS + number] = keys[BLOCK_KEYS + count - 1]


@helper
def read_scales(out: Pointer, keys: Pointer, key_quads: int) -> None:
    """Writes a block of the keys' scales, and then a block of what the queries' offset adds for each."""
    for number in range(key_quads * QUAD):
        scales = _floats_at(keys[BLOCK_KEYS + number])
        out[number] = scales[0]
        out[BLOCK_KEYS + number] = scales[1]


class HeadQuads(NamedTuple):
    """Names at most SCORE_QUADS quads of one row's heads."""

    row: int
    first: int
    number: int


@helper
def dot_products(
    out: Pointer, query: Array, heads: HeadQuads, keys: Pointer, next_keys: Pointer, key_quads: int
) -> None:
    """Computes `out[head quad, key quad, lane]` from the query's codes, and prefetches the next keys.

    A prefetch touches no memory, so `next_keys` may have any addresses.
    """
    steps = query.width // (LANES * per_word(query.data))
    for quad in range(key_quads):
        first = quad * QUAD
        for key in range(QUAD):
            prefetch(_floats_at(next_keys[BLOCK_KEYS + first + key]), 1)
        tile = ScoreTile(
            out=out + quad * LANES,
            out_stride=SCORES,
            query=at(query, heads.row, heads.first),
            query_stride=query.group_stride,
            quads=heads.number,
            keys=keys + first,
            next_keys=next_keys + first,
            steps=steps,
        )
        score_tile(tile)
