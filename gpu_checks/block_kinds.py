"""Makes random block-quantized weights, with the structure of each type that checkpoints have."""

from typing import Any, NamedTuple

import torch

from kvbaton.kernels.block_weights import E8M0, BlockWeight, Factor
from kvbaton.kernels.quantization import FP4_VALUES, FP8
from kvbaton.rounding import cdiv

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


FactorKind = tuple[torch.dtype, int]  # the values' type, and their span


class Kind(NamedTuple):
    bits: int
    zero: int = 0
    table: tuple[float, ...] = ()
    scales: tuple[FactorKind, ...] = ()
    offsets: tuple[FactorKind, ...] = ()
    zero_points: FactorKind | None = None
    by_output: str | None = None


def _two_levels(dtype: torch.dtype, span: int) -> tuple[FactorKind, ...]:
    return (torch.float16, 256), (dtype, span)


_HALVES = ((torch.float16, 32),)
KINDS = {
    "Q2_K": Kind(2, scales=_two_levels(torch.uint8, 16), offsets=_two_levels(torch.uint8, 16)),
    "Q3_K": Kind(3, zero=4, scales=_two_levels(torch.int8, 16)),
    "Q4_K": Kind(4, scales=_two_levels(torch.uint8, 32), offsets=_two_levels(torch.uint8, 32)),
    "Q5_K": Kind(5, scales=_two_levels(torch.uint8, 32), offsets=_two_levels(torch.uint8, 32)),
    "Q6_K": Kind(6, zero=32, scales=_two_levels(torch.int8, 16)),
    "Q4_0": Kind(4, zero=8, scales=_HALVES),
    "Q5_0": Kind(5, zero=16, scales=_HALVES),
    "Q5_1": Kind(5, scales=_HALVES, offsets=_HALVES),
    "Q8_0": Kind(8, zero=128, scales=_HALVES),
    "IQ4_XS": Kind(4, table=IQ4_LEVELS, scales=_two_levels(torch.int8, 32)),
    "MXFP4": Kind(4, table=FP4_VALUES, scales=((E8M0, 32),)),
    "NVFP4": Kind(4, table=FP4_VALUES, scales=((FP8, 16),), by_output="output_divisors"),
    "int4": Kind(4, zero=8, scales=((torch.bfloat16, 64),)),
    "AWQ": Kind(4, scales=((torch.float32, 96),), zero_points=(torch.uint8, 96)),
    "AWQ-128": Kind(4, scales=((torch.float16, 128),), zero_points=(torch.uint8, 128)),
    "int8": Kind(8, zero=128, by_output="output_scales"),
}


def _random_factor(dtype: torch.dtype, span: int, shape: tuple[int, ...]) -> Factor:
    shape = (*shape[:-1], cdiv(shape[-1], span))
    if dtype == E8M0:
        return Factor(torch.randint(119, 123, shape, dtype=torch.uint8).view(E8M0), span)
    if dtype == FP8:  # every finite code, with the subnormal ones
        return Factor(torch.randint(0x7F, shape, dtype=torch.uint8).view(FP8), span)
    if dtype.is_floating_point:
        return Factor((torch.randn(shape) / 100).to(dtype), span)
    limits = torch.iinfo(dtype)
    return Factor(torch.randint(limits.min, limits.max + 1, shape, dtype=dtype), span)


def random_blocks(name: str, *shape: int) -> BlockWeight:
    kind = KINDS[name]
    by_output: dict[str, Any] = {kind.by_output: 0.5 + torch.rand(*shape[:-1], 1)} if kind.by_output else {}
    return BlockWeight(
        codes=torch.randint(2**kind.bits, shape, dtype=torch.uint8),
        bits=kind.bits,
        zero=kind.zero,
        table=kind.table,
        scales=tuple(_random_factor(*factor, shape) for factor in kind.scales),
        offsets=tuple(_random_factor(*factor, shape) for factor in kind.offsets),
        zero_points=_random_factor(*kind.zero_points, shape) if kind.zero_points else None,
        **by_output,
    )
