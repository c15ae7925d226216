"""Dequantizes tiles of block weights in registers, for the matmuls and for an embedding.

Every format is described by the same few fields, and a kernel is compiled for each description. A
weight is worked out exactly, and then rounded once, to the type that the tensor cores multiply.

In a step of 128 inputs, an output has a few words of codes and a *record* of its factors. The codes
lie in one or two *planes* of 8, 4, 2 or 1 bits. Four threads share an output, and take turns to feed
RUN *pairs* of adjacent inputs to the tensor cores. So a plane has, for each thread, words with its 16
pairs in order. A pair's codes are at the same place in the two halves of a word, where one shift and
one mask extract both.

Triton keeps a tile in the tensor cores' layout only if it is made of nothing but loads and constants.
So fields are spread by `tl.interleave`, and never by shifts that come from `tl.arange`.
"""

from typing import NamedTuple

from kvbaton.kernels.triton.common import BLOCK, INTERPRETED, Tile, View, jit, rounded, tl

THREADS = tl.constexpr(4)  # that share an output
PAIRS = tl.constexpr(16)  # of a thread, in a step
_BOTH_HALVES = tl.constexpr(0x00010001)


class PackedFactor(NamedTuple):
    """Says where a record has a factor's values, each of which is for an equal part of the step."""

    TYPE: tl.constexpr
    IS_EXPONENT: tl.constexpr  # of a power of two, as in E8M0
    BITS: tl.constexpr  # of a value
    COUNT: tl.constexpr
    FIRST_BIT: tl.constexpr


class BlockCodes(NamedTuple):
    """Says how the codes in a matrix's elements become weights, as `BlockWeight` defines that."""

    high_plane: View  # has the codes' top bits, if the elements do not have them all
    records: View  # int32 [stack, steps, words, outputs], with the middle two as one
    scales: tuple[PackedFactor, ...]
    offsets: tuple[PackedFactor, ...]
    zero_points: tuple[PackedFactor, ...]
    RECORD_WORDS: tl.constexpr
    RUN: tl.constexpr
    LOW_BITS: tl.constexpr
    HIGH_BITS: tl.constexpr
    ZERO: tl.constexpr
    IS_FP4: tl.constexpr
    # A table of integer levels has a byte for each code, which is its level plus ZERO.
    HAS_TABLE: tl.constexpr
    TABLE_START: tl.constexpr  # the first eight bytes
    TABLE_END: tl.constexpr
    FITS_BFLOAT16: tl.constexpr  # it holds each level and scale, and a weight is just their product


@jit
def _fields(words: Tile, USED_BITS: tl.constexpr, BITS: tl.constexpr) -> Tile:
    """Gives each field in a word's lowest bits a column, at whose bottom it then is. The higher bits stay."""
    for halving in tl.static_range(1, 6):
        if USED_BITS >> halving >= BITS:
            words = tl.interleave(words, words >> (USED_BITS >> halving))
    return words


@jit
def _code_pairs(plane: View, member: Tile, output: Tile, step: Tile, BITS: tl.constexpr) -> Tile:
    """Returns `[outputs, THREADS * PAIRS]` words, with a code at the bottom of each half."""
    WORDS: tl.constexpr = THREADS * BITS
    starts = plane.data + member * plane.stride + output.to(tl.int64) * plane.group_stride
    words = tl.load(starts[:, None] + tl.arange(0, WORDS)[None, :] + step * WORDS)
    return _fields(words, 16, BITS) & ((_BOTH_HALVES << BITS) - _BOTH_HALVES)


@jit
def _in_input_order(pairs: Tile, RUN: tl.constexpr) -> Tile:
    runs = tl.reshape(pairs, (pairs.shape[0], THREADS, PAIRS // RUN, RUN))
    return tl.reshape(tl.permute(runs, (0, 2, 1, 3)), pairs.shape)


@jit
def _halves(pairs: Tile) -> Tile:
    return _fields(pairs, 32, 16) & 0xFFFF


@jit
def _from_bfloat16_bits(bits: Tile, WIDE: tl.constexpr) -> Tile:
    if WIDE == tl.float32:
        value = (bits << 16).to(tl.float32, bitcast=True)
    else:
        value = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return value


@jit
def _fma(a: Tile, b: Tile, c: Tile) -> Tile:
    """In bfloat16, one instruction does both weights of a pair."""
    b = tl.cast(b, a.dtype)
    c = tl.cast(c, a.dtype)
    if a.dtype == tl.float32:
        result = tl.fma(a, b, c)
    else:
        result = tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], a.dtype, True, 2)
    return result


@jit
def _levels(pairs: Tile, blocks: BlockCodes, WIDE: tl.constexpr) -> Tile:
    """Builds floats from the codes' bits, since a conversion from an integer is a slow instruction."""
    if blocks.IS_FP4:  # a code's bits, at the bottom of bfloat16's range, are its level times 2**-126
        bits = (pairs & 7 * _BOTH_HALVES) << 6 | (pairs & 8 * _BOTH_HALVES) << 12
        levels = _fma(_from_bfloat16_bits(_halves(bits), WIDE), 2.0**126, 0.0)
    elif blocks.FITS_BFLOAT16:  # from 128 on, its values are 1 apart
        levels = _fma(_from_bfloat16_bits(_halves(pairs | 0x4300 * _BOTH_HALVES), WIDE), 1.0, -128.0 - blocks.ZERO)
    else:  # and so are float32's from 2**23 on
        codes = _halves(pairs)
        if blocks.HAS_TABLE:
            start = tl.full((1, 1), blocks.TABLE_START, tl.uint64)
            end = tl.full((1, 1), blocks.TABLE_END, tl.uint64)
            codes = (tl.where(codes < 8, start, end) >> ((codes & 7) * 8).to(tl.uint64)).to(tl.int32) & 0xFF
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + blocks.ZERO)
    return levels


@jit
def _as_float32(bits: Tile, factor: PackedFactor) -> Tile:
    """Converts the value at the bottom of each word. It uses no instruction for FP8, which an A100 lacks."""
    if factor.TYPE == tl.float32:
        value = bits.to(tl.float32, bitcast=True)
    elif factor.TYPE == tl.bfloat16:
        value = _from_bfloat16_bits(bits, tl.float32)
    elif factor.TYPE == tl.float16:
        value = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif factor.IS_EXPONENT:
        value = ((bits & 0xFF) << 23).to(tl.float32, bitcast=True)
    elif factor.TYPE == tl.float8e4nv:
        value = ((bits & 0x7F) << 20 | (bits & 0x80) << 24).to(tl.float32, bitcast=True) * 2.0**120
    elif factor.TYPE == tl.int8:
        value = (bits << 24 >> 24).to(tl.float32)
    else:
        value = (bits & 0xFF).to(tl.float32)
    return value


@jit
def _factor_values(factor: PackedFactor, records: Tile, word_stride: Tile) -> Tile:
    """Returns a float32 for each output and each input of the step."""
    OUTPUTS: tl.constexpr = records.shape[0]
    WORDS: tl.constexpr = (factor.COUNT * factor.BITS + 31) // 32
    word = factor.FIRST_BIT // 32 + tl.arange(0, WORDS)
    words = tl.load(records[:, None] + word[None, :] * word_stride) >> factor.FIRST_BIT % 32
    values = _as_float32(_fields(words, factor.COUNT * factor.BITS // WORDS, factor.BITS), factor)
    spans = tl.broadcast_to(values[:, :, None], (OUTPUTS, factor.COUNT, BLOCK // factor.COUNT))
    return tl.reshape(spans, (OUTPUTS, BLOCK))


@jit
def _product(factors: Tile, blocks: BlockCodes, member: Tile, output: Tile, step: Tile) -> Tile:
    stack = blocks.records
    records = stack.data + member * stack.stride + step * blocks.RECORD_WORDS * stack.group_stride + output
    product = _factor_values(factors[0], records, stack.group_stride)
    for number in tl.static_range(1, len(factors)):
        product *= _factor_values(factors[number], records, stack.group_stride)
    return product


@jit
def dequantize(low_plane: View, blocks: BlockCodes, member: Tile, output: Tile, step: Tile, DOT: tl.constexpr) -> Tile:
    """Returns `[outputs, BLOCK]` weights for a matmul in DOT, without any scale of whole outputs.

    Where bfloat16 is enough to work in, its one rounding gives the same weights as float32 would.
    """
    WIDE: tl.constexpr = DOT if blocks.FITS_BFLOAT16 and not INTERPRETED else tl.float32
    pairs = _code_pairs(low_plane, member, output, step, blocks.LOW_BITS)
    if blocks.high_plane is not None:
        pairs |= _code_pairs(blocks.high_plane, member, output, step, blocks.HIGH_BITS) << blocks.LOW_BITS
    weights = _levels(_in_input_order(pairs, blocks.RUN), blocks, WIDE)
    if len(blocks.zero_points) > 0:
        weights -= _product(blocks.zero_points, blocks, member, output, step)
    scales = _product(blocks.scales, blocks, member, output, step) if len(blocks.scales) > 0 else 1.0
    offsets = _product(blocks.offsets, blocks, member, output, step) if len(blocks.offsets) > 0 else 0.0
    return rounded(_fma(weights, scales, -offsets), DOT)


@jit(do_not_specialize=["rows"])
def look_up(
    out: View,
    ids: Tile,
    low_plane: View,
    blocks: BlockCodes,
    output_scales: View,
    rows: Tile,
    width: Tile,
    ROWS: tl.constexpr,
) -> None:
    """A program reads one step of ROWS rows."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    step = tl.program_id(1)
    id = tl.load(ids + row, row < rows, -1)
    output = tl.maximum(id, 0)
    weights = dequantize(low_plane, blocks, 0, output, step, tl.float32)
    if output_scales is not None:
        weights *= tl.load(output_scales.data + output)[:, None]
    column = step * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out.data + row[:, None] * out.stride + column, weights, (id >= 0)[:, None] & (column < width))
