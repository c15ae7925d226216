"""Decodes the blocks of each quantized GGUF type into a `BlockWeight`, without rounding anything.

A decoder takes `[rows, bytes]`, cuts each block into its fields, and spreads the packed bits out to a byte each. Every
step works on one flat array, which is several times faster in numpy than working along a block's short axis.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.checkpoint.formats import Shape
from kvbaton.engine.checkpoint.gguf.formats import GgufFormat
from kvbaton.kernels.block_weights import E8M0, BlockWeight, Factor
from kvbaton.kernels.quantization import FP4_VALUES, FP8

Bytes = np.ndarray  # uint8, with a row for each output

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_LEVELS = tuple(level + 0.0 for level in FP4_VALUES)  # ggml has no negative zero
_E4M3_NAN = 0x7F


def decode_gguf(weight_format: GgufFormat, stored: Sequence[Tensor], shape: Shape, rows: slice) -> BlockWeight:
    """Decodes some rows of a matrix. `stored` has its bytes, and then any scale of the whole matrix."""
    blocks, *global_scale = stored
    weight = _DECODERS[weight_format.type.name](blocks[rows].numpy())
    if not global_scale:
        return weight
    return replace(weight, output_scales=global_scale[0].expand(weight.shape[0], 1))


def _fields(blocks: Bytes, *sizes: int) -> list[Bytes]:
    """Cuts each block into fields of these many bytes, and gathers each field's bytes in an array of its own."""
    records = blocks.view([(str(number), f"V{size}") for number, size in enumerate(sizes)])
    return [records[str(number)].copy().view(np.uint8) for number in range(len(sizes))]


def _unpack(packed: Bytes, bits: int, run: int) -> Bytes:
    """Gives each value of `bits` bits a byte.

    Each `run` bytes hold consecutive values: their lowest bits have the first `run` values, their next bits the next
    `run` values, and so on.
    """
    whole_run = f"V{run}"
    per_byte = 8 // bits
    values = np.empty((len(packed), packed.shape[1] // run, per_byte), whole_run)
    for number in range(per_byte):
        values[..., number] = ((packed >> number * bits) & (1 << bits) - 1).view(whole_run)
    return values.view(np.uint8).reshape(len(packed), -1)


def _factor(values: Bytes, dtype: torch.dtype, span: int) -> Factor:
    return Factor(torch.from_numpy(values).view(dtype), span)


def _half(values: Bytes, span: int) -> Factor:
    return _factor(values, torch.float16, span)


def _negated_half(values: Bytes, span: int) -> Factor:
    """Turns a term that ggml adds into an offset, which is subtracted."""
    return Factor(-_half(values, span).values, span)


def _codes(low: Bytes, high: Bytes | None = None, low_bits: int = 4) -> Tensor:
    if high is not None:
        high <<= low_bits
        low |= high
    return torch.from_numpy(low)


def _q8_0(blocks: Bytes) -> BlockWeight:
    scale, levels = _fields(blocks, 2, 32)
    return BlockWeight(codes=_codes(levels ^ 128), bits=8, zero=128, scales=(_half(scale, 32),))


def _q4_0(blocks: Bytes, zero: int = 8, table: tuple[int, ...] = ()) -> BlockWeight:
    scale, nibbles = _fields(blocks, 2, 16)
    codes = _codes(_unpack(nibbles, 4, run=16))
    return BlockWeight(codes=codes, bits=4, zero=zero, table=table, scales=(_half(scale, 32),))


def _q4_1(blocks: Bytes) -> BlockWeight:
    scale, least, nibbles = _fields(blocks, 2, 2, 16)
    codes = _codes(_unpack(nibbles, 4, run=16))
    return BlockWeight(codes=codes, bits=4, scales=(_half(scale, 32),), offsets=(_negated_half(least, 32),))


def _five_bit_codes(fifth_bits: Bytes, nibbles: Bytes) -> Tensor:
    return _codes(_unpack(nibbles, 4, run=16), np.unpackbits(fifth_bits, axis=1, bitorder="little"))


def _q5_0(blocks: Bytes) -> BlockWeight:
    scale, fifth_bits, nibbles = _fields(blocks, 2, 4, 16)
    return BlockWeight(codes=_five_bit_codes(fifth_bits, nibbles), bits=5, zero=16, scales=(_half(scale, 32),))


def _q5_1(blocks: Bytes) -> BlockWeight:
    scale, least, fifth_bits, nibbles = _fields(blocks, 2, 2, 4, 16)
    codes = _five_bit_codes(fifth_bits, nibbles)
    return BlockWeight(codes=codes, bits=5, scales=(_half(scale, 32),), offsets=(_negated_half(least, 32),))


def _q2_k(blocks: Bytes) -> BlockWeight:
    group_factors, pairs, scale, offset = _fields(blocks, 16, 64, 2, 2)
    return BlockWeight(
        codes=_codes(_unpack(pairs, 2, run=32)),
        bits=2,
        scales=(_half(scale, 256), _factor(group_factors & 15, torch.uint8, 16)),
        offsets=(_half(offset, 256), _factor(group_factors >> 4, torch.uint8, 16)),
    )


def _signed_group_scales(nibbles: Bytes, top_bits: Bytes, span: int) -> Factor:
    """Joins scales of six bits, which are stored with 32 added."""
    return _factor((nibbles | top_bits << 4) - 32, torch.int8, span)


def _q3_k(blocks: Bytes) -> BlockWeight:
    third_bits, pairs, scale_nibbles, scale_tops, scale = _fields(blocks, 32, 64, 8, 4, 2)
    codes = _codes(_unpack(pairs, 2, run=32), _unpack(third_bits, 1, run=32), low_bits=2)
    group_scales = _signed_group_scales(_unpack(scale_nibbles, 4, run=8), _unpack(scale_tops, 2, run=4), span=16)
    return BlockWeight(codes=codes, bits=3, zero=4, scales=(_half(scale, 256), group_scales))


def _with_k_factors(codes: Tensor, bits: int, factors: Bytes) -> BlockWeight:
    """Reads the 16 bytes that begin a block of Q4_K or Q5_K, whose eight groups have 6-bit scales and offsets.

    The first four groups have theirs in the low bits of a byte each. The other four have their low nibbles together
    in the last bytes, and their top two bits above the first groups'.
    """
    scale, offset, scale_bytes, offset_bytes, nibbles = _fields(factors, 2, 2, 4, 4, 4)

    def group_factors(own_bytes: Bytes, low_nibbles: Bytes) -> Factor:
        halves = [own_bytes & 63, low_nibbles | own_bytes >> 6 << 4]
        in_order = np.stack([half.view(np.uint32) for half in halves], axis=-1)
        return _factor(in_order.view(np.uint8).reshape(len(factors), -1), torch.uint8, 32)

    return BlockWeight(
        codes=codes,
        bits=bits,
        scales=(_half(scale, 256), group_factors(scale_bytes, nibbles & 15)),
        offsets=(_half(offset, 256), group_factors(offset_bytes, nibbles >> 4)),
    )


def _q4_k(blocks: Bytes) -> BlockWeight:
    factors, nibbles = _fields(blocks, 16, 128)
    return _with_k_factors(_codes(_unpack(nibbles, 4, run=32)), 4, factors)


def _q5_k(blocks: Bytes) -> BlockWeight:
    factors, fifth_bits, nibbles = _fields(blocks, 16, 32, 128)
    return _with_k_factors(_codes(_unpack(nibbles, 4, run=32), _unpack(fifth_bits, 1, run=32)), 5, factors)


def _q6_k(blocks: Bytes) -> BlockWeight:
    nibbles, top_bits, group_scales, scale = _fields(blocks, 128, 64, 16, 2)
    codes = _codes(_unpack(nibbles, 4, run=64), _unpack(top_bits, 2, run=32))
    return BlockWeight(codes=codes, bits=6, zero=32, scales=(_half(scale, 256), _factor(group_scales, torch.int8, 16)))


def _iq4_xs(blocks: Bytes) -> BlockWeight:
    scale, scale_tops, scale_nibbles, nibbles = _fields(blocks, 2, 2, 4, 128)
    codes = _codes(_unpack(nibbles, 4, run=16))
    group_scales = _signed_group_scales(_unpack(scale_nibbles, 4, run=1), _unpack(scale_tops, 2, run=1), span=32)
    return BlockWeight(codes=codes, bits=4, table=_IQ4_LEVELS, scales=(_half(scale, 256), group_scales))


def _mxfp4(blocks: Bytes) -> BlockWeight:
    exponent, nibbles = _fields(blocks, 1, 16)
    codes = _codes(_unpack(nibbles, 4, run=16))
    return BlockWeight(codes=codes, bits=4, table=_FP4_LEVELS, scales=(_factor(exponent, E8M0, 32),))


def _nvfp4(blocks: Bytes) -> BlockWeight:
    scales, nibbles = _fields(blocks, 4, 32)
    scales &= 0x7F  # ggml's scales have no sign
    scales[scales == _E4M3_NAN] = 0  # as in ggml
    codes = _codes(_unpack(nibbles, 4, run=8))
    return BlockWeight(codes=codes, bits=4, table=_FP4_LEVELS, scales=(_factor(scales, FP8, 16),))


_DECODERS: dict[str, Callable[[Bytes], BlockWeight]] = {
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": partial(_q4_0, zero=0, table=_IQ4_LEVELS),
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
}
