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
from kvbaton.rounding import cdiv, round_up

# A *key list* is int64s: the address of each key's codes, and then that of each key's scales.
# It has a block, and then the keys that are prefetched while the block's last ones are multiplied.
AHEAD = 32
LISTED = BLOCK_KEYS + AHEAD
LIST_SIZE = 2 * LISTED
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
    keys[LISTED + number] = _address(at(scales, page, slot))


@helper
def list_field(addresses: Pointer, field: Array, pages: Pointer, slots: Pointer, count: int) -> None:
    """Fills half of a key list. LLVM turns this loop into vectors."""
    for number in range(count):
        addresses[number] = _address(at(field, pages[number], slots[number]))


@helper
def prefetch_first(keys: Pointer, num_bytes: int) -> None:
    """Fetches the keys that come too early for `dot_products` to do it."""
    for number in range(AHEAD):
        prefetch(_floats_at(keys[number]), cdiv(num_bytes, 4))


@helper
def fill_list(keys: Pointer, listed: int, count: int) -> None:
    """Repeats the last listed key as far as a block of `count` keys looks, so that no other slot is read."""
    for number in range(listed, round_up(count, QUAD) + AHEAD):
        keys[number] = keys[listed - 1]
        keys[LISTED + number] = keys[LISTED + listed - 1]


@helper
def read_scales(out: Pointer, keys: Pointer, key_quads: int, width: int) -> None:
    """Gathers the first `width` of the floats that lie beside each key's codes, into a block for each."""
    for column in range(width):
        for number in range(key_quads * QUAD):
            out[column * BLOCK_KEYS + number] = _floats_at(keys[LISTED + number])[column]


class HeadQuads(NamedTuple):
    """Names at most SCORE_QUADS quads of one row's heads."""

    row: int
    first: int
    number: int


@helper
def dot_products(
    out: Pointer, query: Array, heads: HeadQuads, keys: Pointer, key_quads: int, values: Pointer, value_bytes: int
) -> None:
    """Computes `out[head quad, key quad, lane]` from the query's codes.

    It meanwhile prefetches so many bytes at each address of `values`, which is another key list.
    """
    steps = query.width // (LANES * per_word(query.data))
    for quad in range(key_quads):
        first = quad * QUAD
        for key in range(first, first + QUAD if value_bytes else first):
            prefetch(_floats_at(values[key]), value_bytes // 4)
        tile = ScoreTile(
            out=out + quad * LANES,
            out_stride=SCORES,
            query=at(query, heads.row, heads.first),
            query_stride=query.group_stride,
            quads=heads.number,
            keys=keys + first,
            far_keys=keys + first + AHEAD,
            steps=steps,
        )
        score_tile(tile)
