"""Lays block weights out on the device as `blocks.py` reads them, one piece at a time."""

import math
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvbaton.kernels.block_weights import E8M0, BlockWeight, Factor
from kvbaton.kernels.operands import FP8_BLOCK
from kvbaton.kernels.quantization import FP4_VALUES, FP8
from kvbaton.kernels.triton.blocks import PAIRS, THREADS, BlockCodes, PackedFactor
from kvbaton.kernels.triton.common import tl
from kvbaton.kernels.triton.launch import Launcher, constants, view
from kvbaton.rounding import cdiv

STEP = FP8_BLOCK  # inputs in a step of the main loop
_WORD_BYTES = 4
_TABLE_ZERO = 128
_PLANE_BITS = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}  # by a code's bits, from the lowest on
_FACTOR_TYPES = {
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    FP8: tl.float8e4nv,
    E8M0: tl.uint8,
    torch.int8: tl.int8,
    torch.uint8: tl.uint8,
}


class PackedBlocks(NamedTuple):
    low_plane: Tensor  # int32 [stack, outputs, words]
    codes: BlockCodes
    output_scales: Tensor | None  # float32 [stack, outputs]
    inputs: int


class _Place(NamedTuple):
    """Says where a record has a factor."""

    dtype: torch.dtype
    span: int  # divides a step. A value for more inputs is repeated in each of their records
    first_byte: int

    @property
    def num_bytes(self) -> int:
        return STEP // self.span * self.dtype.itemsize


def pack_blocks(pieces: Iterable[BlockWeight], members: int, outputs: int, launch: Launcher) -> PackedBlocks:
    """Allocates the stack once, and copies each piece into its place before it asks for the next."""
    pieces = iter(pieces)
    first = next(pieces)
    device = launch.device
    run = launch.tiling.pairs_in_a_run
    inputs = first.shape[1]
    steps = cdiv(inputs, STEP)
    places = _lay_out_record(first)
    planes = [
        launch.empty(members, outputs, steps * THREADS.value * bits, dtype=torch.int32)
        for bits in _PLANE_BITS[first.bits]
    ]
    records = launch.empty(members, steps * _num_words(places), outputs, dtype=torch.int32)
    output_scales = None
    num_packed = 0
    for piece in chain([first], pieces):
        member, start = divmod(num_packed, outputs)
        own = slice(start, start + piece.shape[0])
        num_packed += piece.shape[0]
        for stack, words in zip(planes, _planes(piece.codes.to(device), piece.bits, run), strict=True):
            stack[member, own] = words
        if places:
            records[member, :, own] = _records(piece, places, device).T
        if (own_scales := _output_scales(piece)) is not None:
            if output_scales is None:  # a GGUF file may have such a scale for only some matrices
                output_scales = launch.empty(members, outputs).fill_(1)
            output_scales[member, own] = own_scales.to(device)
    return PackedBlocks(planes[0], _describe(first, planes, records, places, run), output_scales, inputs)


def step_bytes(codes: BlockCodes) -> int:
    """Returns how much a kernel loads for one output in a step."""
    code_bytes = STEP * (codes.LOW_BITS.value + codes.HIGH_BITS.value) // 8
    return code_bytes + _WORD_BYTES * codes.RECORD_WORDS.value


def _planes(codes: Tensor, bits: int, run: int) -> list[Tensor]:
    """Returns the `[outputs, words]` of each plane. The inputs are padded to whole steps."""
    runs = pad(codes, (0, -codes.shape[1] % STEP)).view(len(codes), -1, PAIRS.value // run, THREADS.value, run, 2)
    remaining = runs.transpose(2, 3).reshape(len(codes), -1, 2)  # each thread's pairs, in order
    planes = []
    for plane_bits in _PLANE_BITS[bits]:
        per_byte = 8 // plane_bits
        # [outputs, words, halves of a word, bytes of a half, fields of a byte]
        fields = (remaining & (1 << plane_bits) - 1).unflatten(1, (-1, 2, per_byte)).movedim(-1, -3)
        packed = fields[..., 0].contiguous()
        for field in range(1, per_byte):
            packed |= fields[..., field] << field * plane_bits
        planes.append(packed.flatten(1).view(torch.int32))
        remaining = remaining >> plane_bits
    return planes


def _factors_of(weight: BlockWeight) -> list[Factor]:
    return [*weight.scales, *weight.offsets, *filter(None, [weight.zero_points])]


def _lay_out_record(weight: BlockWeight) -> list[_Place]:
    """Puts the factors with more bytes first, so that each is aligned."""
    places = [_Place(factor.values.dtype, math.gcd(factor.span, STEP), 0) for factor in _factors_of(weight)]
    first_byte = 0
    for number, place in sorted(enumerate(places), key=lambda numbered: -numbered[1].num_bytes):
        places[number] = place._replace(first_byte=first_byte)
        first_byte += place.num_bytes
    return places


def _num_words(places: list[_Place]) -> int:
    return cdiv(sum(place.num_bytes for place in places), _WORD_BYTES)


def _records(weight: BlockWeight, places: list[_Place], device: torch.device) -> Tensor:
    """Returns `[outputs, steps * words]`, with zeros for the spans that only pad the last step."""
    outputs, inputs = weight.shape
    steps = cdiv(inputs, STEP)
    records = torch.zeros(outputs, steps, _num_words(places) * _WORD_BYTES, dtype=torch.uint8, device=device)
    for factor, place in zip(_factors_of(weight), places, strict=True):
        values = factor.values if place.span == factor.span else factor.for_each(place.span, cdiv(inputs, place.span))
        own_bytes = values.clone(memory_format=torch.contiguous_format).view(torch.uint8).to(device)
        padded = pad(own_bytes, (0, steps * place.num_bytes - own_bytes.shape[1]))
        records[..., place.first_byte : place.first_byte + place.num_bytes] = padded.view(outputs, steps, -1)
    return records.flatten(1).view(torch.int32)


def _output_scales(weight: BlockWeight) -> Tensor | None:
    scales = weight.output_scales
    if weight.output_divisors is not None:
        scales = (1 if scales is None else scales) / weight.output_divisors
    return None if scales is None else scales[:, 0]


def _fits_bfloat16(weight: BlockWeight) -> bool:
    has_small_levels = weight.table == FP4_VALUES if weight.table else weight.bits < 8
    factor_types = [factor.values.dtype for factor in _factors_of(weight)]
    has_one_narrow_scale = len(weight.scales) == 1 and factor_types in ([torch.bfloat16], [FP8], [E8M0])
    return has_small_levels and has_one_narrow_scale


def _describe_factor(place: _Place) -> PackedFactor:
    return PackedFactor(
        **constants(
            TYPE=_FACTOR_TYPES[place.dtype],
            IS_EXPONENT=place.dtype == E8M0,
            BITS=8 * place.dtype.itemsize,
            COUNT=STEP // place.span,
            FIRST_BIT=8 * place.first_byte,
        )
    )


def _describe(weight: BlockWeight, planes: list[Tensor], records: Tensor, places: list[_Place], run: int) -> BlockCodes:
    """Describes a stack whose pieces are all like `weight`."""
    factors = tuple(map(_describe_factor, places))
    offsets = slice(len(weight.scales), len(weight.scales) + len(weight.offsets))
    is_fp4 = weight.table == FP4_VALUES
    table = b"" if is_fp4 else bytes(int(level) + _TABLE_ZERO for level in weight.table)
    low_bits = _PLANE_BITS[weight.bits][0]
    return BlockCodes(
        high_plane=view(planes[1] if len(planes) > 1 else None),
        records=view(records if places else None),
        scales=factors[: offsets.start],
        offsets=factors[offsets],
        zero_points=factors[offsets.stop :],
        **constants(
            RECORD_WORDS=_num_words(places),
            RUN=run,
            LOW_BITS=low_bits,
            HIGH_BITS=weight.bits - low_bits,
            ZERO=_TABLE_ZERO if table else weight.zero,
            IS_FP4=is_fp4,
            HAS_TABLE=bool(table),
            TABLE_START=int.from_bytes(table[:8], "little"),
            TABLE_END=int.from_bytes(table[8:], "little"),
            FITS_BFLOAT16=_fits_bfloat16(weight),
        ),
    )
