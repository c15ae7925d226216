"""Makes weights and paged caches for the kernels' tests."""

import math

import torch
from hypothesis import strategies as st

from kvbaton.kernels.operands import Quantization, QuantizedWeight, Rows, Scaled
from kvbaton.kernels.quantization import FP8, quantize_fp8, quantize_int8
from kvbaton.rounding import cdiv

CACHE_TYPES = st.sampled_from([torch.float32, torch.bfloat16, FP8])


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def weight_of(kind, values):
    """Converts float32 values to that kind of weight. FP8's scales are not left as powers of two."""
    if kind == "fp8":
        codes, scales = quantize_fp8(values)
        return QuantizedWeight(Quantization.FP8, codes, scales * (0.5 + torch.rand(scales.shape)))
    if kind == "int8":
        return QuantizedWeight(Quantization.INT8, *quantize_int8(values))
    return values.to(getattr(torch, kind))


def random_weight(kind, *shape):
    """An MXFP4 weight has every code, under scales that differ from block to block."""
    *outer, inputs = shape
    if kind != "fp4":
        return weight_of(kind, torch.randn(shape) / math.sqrt(inputs))
    exponents = torch.randint(119, 123, (*outer, inputs // 32), dtype=torch.uint8)
    pairs = torch.randint(256, (*outer, inputs // 2), dtype=torch.uint8)
    return QuantizedWeight(Quantization.MXFP4, pairs, exponents)


def paged(lengths, page_size, widths, dtype, first, last_rows=19):
    """Puts sequences on shuffled pages, with NaN in every slot that must not be read.

    Returns the fields, the number of rows, and a function from a slice of those to their `Rows`.
    """
    per_sequence = cdiv(max(lengths), page_size)
    tables = torch.randperm(len(lengths) * per_sequence).int().view(len(lengths), -1)
    fields = [torch.full((tables.numel(), page_size, width), torch.nan) for width in widths]
    for table, length in zip(tables, lengths, strict=True):
        positions = torch.arange(first, length)
        for field in fields:
            values = torch.randint(-3, 4, (len(positions), field.shape[2]))  # whole, so that scores tie
            field[table[positions // page_size], positions % page_size] = values.float()
    if dtype == FP8:
        sizes = 2.0 ** torch.randint(-2, 1, (*fields[0].shape[:2], 1))
        fields = [Scaled(*quantize_fp8(fields[0] * sizes)), *(field.bfloat16() for field in fields[1:])]
    else:
        fields = [field.to(dtype) for field in fields]
    ranges = [range(max(first, length - last_rows), length) for length in lengths]
    positions = ints([position for own in ranges for position in own])
    sequences = ints([sequence for sequence, own in enumerate(ranges) for _ in own])
    return fields, len(positions), lambda r: Rows(positions[r], sequences[r], tables, max(lengths))
