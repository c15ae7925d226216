"""Defines how integer products round their rows, and which weights they take in place of other quantized ones."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvbaton.kernels.block_sizes import ROUNDING_BLOCK
from kvbaton.kernels.block_weights import E8M0, BlockWeight, Factor, byte_codes
from kvbaton.kernels.operands import FP4_BLOCK, FP8_BLOCK, Quantization, QuantizedWeight
from kvbaton.kernels.quantization import FP4_VALUES, dequantize_fp8

_PIECE_OUTPUTS = 256  # are converted at a time, since converting FP8 goes through float32


def round_to_int8(x: Tensor, block: int = ROUNDING_BLOCK) -> tuple[Tensor, Tensor]:
    """Rounds float32 rows in blocks from their first column. Returns the int8 values, and each block's scale.

    A block of zeros has the scale 0, and a block with a NaN or an infinity has a scale that is not finite.
    """
    width = x.shape[-1]
    blocks = pad(x, (0, -width % block)).unflatten(-1, (-1, block))
    scales = blocks.abs().amax(-1) / 127
    inverses = 1 / scales.clamp_min(torch.finfo(torch.float32).tiny)
    values = (blocks * inverses[..., None]).round_().nan_to_num_(0).to(torch.int8)
    return values.flatten(-2)[..., :width], scales


def rounded_rows(x: Tensor) -> Tensor:
    """Returns in float64 what an integer product multiplies in place of `x`."""
    values, scales = round_to_int8(x.float())
    return values.double() * scales.repeat_interleave(ROUNDING_BLOCK, -1)[..., : x.shape[-1]]


def _round_weight(weight: Tensor) -> BlockWeight:
    """Rounds a float32 matrix, whose blocks each get a bfloat16 scale. That is rounded up, so no value overflows."""
    inputs = weight.shape[1]
    blocks = pad(weight, (0, -inputs % ROUNDING_BLOCK)).unflatten(1, (-1, ROUNDING_BLOCK))
    scales = (blocks.abs().amax(2) * ((1 + 2**-7) / 127)).bfloat16()
    divisors = scales.float().clamp_min(torch.finfo(torch.float32).tiny)
    levels = (blocks / divisors[..., None]).round_().nan_to_num_(0).to(torch.int8).flatten(1)[:, :inputs]
    return BlockWeight(codes=byte_codes(levels), bits=8, zero=128, scales=(Factor(scales, ROUNDING_BLOCK),))


def as_block_weight(weight: QuantizedWeight) -> BlockWeight:
    """Only an FP8 weight changes its values. They are rounded to int8, in blocks of the same size."""
    match weight.quantization:
        case Quantization.INT8:
            codes = byte_codes(weight.values)
            return BlockWeight(codes=codes, bits=8, zero=128, output_scales=weight.scales[..., None])
        case Quantization.FP8:
            levels, scales = round_to_int8(dequantize_fp8(weight.values, weight.scales), FP8_BLOCK)
            return BlockWeight(codes=byte_codes(levels), bits=8, zero=128, scales=(Factor(scales, FP8_BLOCK),))
        case Quantization.MXFP4:
            pairs = weight.values.short()
            codes = ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)  # a byte for each half of a pair
            exponents = Factor(weight.scales.view(E8M0), FP4_BLOCK)
            return BlockWeight(codes=codes, bits=4, table=FP4_VALUES, scales=(exponents,))


class Pieces(NamedTuple):
    """Holds the first arguments of `Ops.pack_pieces`."""

    pieces: Iterable[BlockWeight]
    members: int
    outputs: int


def cut_into_pieces(weight: BlockWeight | QuantizedWeight) -> Pieces:
    if isinstance(weight, BlockWeight):
        members = weight.members()
        return Pieces(members, len(members), weight.shape[-2])
    if weight.values.ndim == 2:
        weight = weight._replace(values=weight.values[None], scales=weight.scales[None])
    count, outputs, _ = weight.values.shape
    parts = [slice(start, start + _PIECE_OUTPUTS) for start in range(0, outputs, _PIECE_OUTPUTS)]
    pieces = (
        as_block_weight(weight._replace(values=values[part], scales=scales[part]))
        for values, scales in zip(weight.values, weight.scales, strict=True)
        for part in parts
    )
    return Pieces(pieces, count, outputs)


def round_into_pieces(stack: Tensor) -> Pieces:
    """Rounds a float32 stack to int8, for a weight whose own scales were for blocks as small as those of the rows."""
    count, outputs, _ = stack.shape
    return Pieces((_round_weight(part) for matrix in stack for part in matrix.split(_PIECE_OUTPUTS)), count, outputs)
