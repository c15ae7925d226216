"""Converts to and from the narrow number formats, in plain torch."""

import torch
from torch import Tensor

from kvbaton.kernels.operands import FP4_BLOCK, FP8_BLOCK

FP8 = torch.float8_e4m3fn
FP4_PAIR = torch.uint8  # two MXFP4 values, the even input in the low four bits
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the values and their blocks' scales.

    A scale is the least power of two that brings its block within ±448, so dividing by it rounds
    nothing.
    """
    width = x.shape[-1]
    padded = torch.nn.functional.pad(x.float(), (0, -width % FP8_BLOCK))
    blocks = padded.unflatten(-1, (-1, FP8_BLOCK))
    largest_bits = blocks.abs().amax(-1).clamp_min(1e-4).view(torch.int32)
    # 448 is 1.75 * 2**8. The addition carries into the exponent if the mantissa is above 1.75.
    exponents = ((largest_bits + 0x1FFFFF) >> 23) - 8
    scales = (exponents << 23).view(torch.float32)
    scaled = (blocks / scales[..., None]).flatten(-2)
    return scaled[..., :width].to(FP8), scales


def dequantize_fp8(values: Tensor, scales: Tensor) -> Tensor:
    return values.float() * scales.repeat_interleave(FP8_BLOCK, -1)[..., : values.shape[-1]]


def dequantize_fp4(pairs: Tensor, scales: Tensor) -> Tensor:
    """A scale byte is the exponent bits of a float32, and so stands for `2 ** (byte - 127)`."""
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).int()
    factors = (scales.int() << 23).view(torch.float32).repeat_interleave(FP4_BLOCK, -1)
    return torch.tensor(FP4_VALUES, device=pairs.device)[codes] * factors


def quantize_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns symmetric int8 values, and a scale for each output."""
    scale = weight.abs().amax(-1).float().clamp_min(1e-30) / 127
    return (weight / scale[..., None]).round_().to(torch.int8), scale
