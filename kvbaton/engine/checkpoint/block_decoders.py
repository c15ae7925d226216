"""Decodes rows of the formats in `block_formats.py`. Each decoder takes the whole of a module's tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvbaton.engine.checkpoint.block_formats import (
    NVFP4_GROUP,
    Awq,
    Gptq,
    IntegerFormat,
    Nvfp4,
    PackQuantized,
)
from kvbaton.engine.checkpoint.formats import Shape
from kvbaton.kernels.block_weights import BlockWeight, Factor
from kvbaton.kernels.quantization import FP4_VALUES
from kvbaton.refusals import InputError
from kvbaton.rounding import cdiv

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where a word has each of its eight outputs
_NO_GROUP = -1  # compressed-tensors' group index when it has not reordered the inputs


def decode_pack_quantized(
    weight_format: PackQuantized, stored: Sequence[Tensor], shape: Shape, rows: slice
) -> BlockWeight:
    words, scales, *others = stored
    zero_points = None
    if weight_format.has_zero_points:
        zero_points = _unpack_outputs(weight_format, others[0].T, rows)
    codes = _unpack(words[rows], weight_format.bits)
    return _integer_weight(weight_format, stored, codes[:, : shape[1]], scales[rows], zero_points)


def decode_awq(weight_format: Awq, stored: Sequence[Tensor], shape: Shape, rows: slice) -> BlockWeight:
    words, scales, zero_words, *_ = stored
    codes = _unpack_outputs(weight_format, words, rows, order=_AWQ_NIBBLES)
    zero_points = _unpack_outputs(weight_format, zero_words, rows, order=_AWQ_NIBBLES)
    return _integer_weight(weight_format, stored, codes, scales.T[rows], zero_points)


def decode_gptq(weight_format: Gptq, stored: Sequence[Tensor], shape: Shape, rows: slice) -> BlockWeight:
    words, scales, zero_words, *_ = stored
    codes = _unpack(words.T[rows], weight_format.bits)
    zero_points = _unpack_outputs(weight_format, zero_words, rows).short() + weight_format.ZERO_POINT_BIAS
    return _integer_weight(weight_format, stored, codes[:, : shape[1]], scales.T[rows], zero_points)


def decode_nvfp4(weight_format: Nvfp4, stored: Sequence[Tensor], shape: Shape, rows: slice) -> BlockWeight:
    pairs, group_scales, module_scale = stored
    codes = _unpack(pairs[rows], bits=4)
    for_each_output = module_scale.float().expand(len(codes), 1)
    return BlockWeight(
        codes=codes,
        bits=4,
        table=FP4_VALUES,
        scales=(Factor(group_scales[rows], NVFP4_GROUP),),
        output_scales=None if weight_format.divides else for_each_output,
        output_divisors=for_each_output if weight_format.divides else None,
    )


def _integer_weight(
    weight_format: IntegerFormat,
    stored: Sequence[Tensor],
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
) -> BlockWeight:
    """Returns `(code - zero point) * scale`. Without zero points, the middle code is zero."""
    bits = weight_format.bits
    group_size = weight_format.group_size
    if weight_format.has_group_index:
        _check_group_index(stored[-1], group_size)
    zero = 2 ** (bits - 1)
    zero_factor = None
    if zero_points is not None and bits == 4:
        zero = 0
        zero_factor = Factor(zero_points.to(torch.uint8), group_size)
    elif zero_points is not None:
        # A level must fit in a signed byte. The zero point then lies in -128 to 128, which float16 has exactly.
        zero_factor = Factor(zero_points.half() - zero, group_size)
    return BlockWeight(codes=codes, bits=bits, zero=zero, scales=(Factor(scales, group_size),), zero_points=zero_factor)


def _check_group_index(index: Tensor, group_size: int) -> None:
    in_order = torch.arange(len(index)) // group_size
    if not ((index == in_order).all() or (index == _NO_GROUP).all()):
        raise InputError("its g_idx reorders the inputs (desc_act, or actorder 'group'), which is not supported")


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Returns a byte for each code in the last dimension's words, lowest bits first."""
    packed = words.flatten().contiguous().view(torch.uint8)
    if bits == 4:
        packed = torch.stack([packed & 15, packed >> 4], -1)
    return packed.view(*words.shape[:-1], -1)


def _unpack_outputs(weight_format: IntegerFormat, words: Tensor, rows: slice, order: Sequence[int] = ()) -> Tensor:
    """Turns `[n, words of outputs]` into `[those rows, n]`. `order` says where a word has each of its outputs."""
    per_word = weight_format.per_word
    first_word, skipped = divmod(rows.start, per_word)
    codes = _unpack(words[:, first_word : cdiv(rows.stop, per_word)], weight_format.bits).T
    outputs = torch.arange(skipped, skipped + rows.stop - rows.start)
    if order:
        outputs += torch.tensor(order)[outputs % per_word] - outputs % per_word
    return codes.contiguous()[outputs]
