"""Reads regions of plain, FP8 and MXFP4 weights, and makes dummy weights in every format.

`formats.py` has the half of each format that needs no torch.
"""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from kvbaton.engine.checkpoint import formats
from kvbaton.engine.checkpoint.formats import SMALL_FP8_BLOCK, Shape, SmallBlockFp8Format, WeightFormat
from kvbaton.engine.checkpoint.tensor_source import ReadTensor, Region
from kvbaton.engine.checkpoint.tensor_spec import TensorSpec
from kvbaton.kernels.block_sizes import ROUNDING_BLOCK
from kvbaton.kernels.block_weights import BlockWeight, Factor
from kvbaton.kernels.operands import FP4_BLOCK, FP8_BLOCK, Quantization, QuantizedWeight
from kvbaton.kernels.quantization import FP4_PAIR, FP8, dequantize_fp4, dequantize_fp8
from kvbaton.refusals import InputError
from kvbaton.rounding import cdiv

_DUMMY_FP8_SCALE = 2.0**-8
_E8M0_BIAS = 127
_RANDOM_FP4_DEVIATION = 3  # roughly the standard deviation of values whose codes are uniformly random


class FormatReader(ABC):
    """Reads the weights of one format. In every method, `names` are those that `WeightFormat.tensor_names` gives.

    The weights' digest covers each call of `read_tensor`, so a released format must go on reading the same regions.
    """

    @abstractmethod
    def read(
        self, read_tensor: ReadTensor, names: Sequence[str], spec: TensorSpec, region: Region
    ) -> Tensor | QuantizedWeight:
        """Returns a region of a weight. A quantized one has the scales of each block that the region touches."""

    @abstractmethod
    def dummy(self, names: Sequence[str], spec: TensorSpec, name: str) -> Tensor:
        """Returns the stored tensor `name`, which is one of `names`, for a checkpoint that has only a config."""


class _FloatReader(FormatReader):
    def read(self, read_tensor: ReadTensor, names: Sequence[str], spec: TensorSpec, region: Region) -> Tensor:
        return read_tensor(names[0], region)

    def dummy(self, names: Sequence[str], spec: TensorSpec, name: str) -> Tensor:
        return dummy_tensor(name, spec.shape)


class _IdsReader(FormatReader):
    def read(self, read_tensor: ReadTensor, names: Sequence[str], spec: TensorSpec, region: Region) -> Tensor:
        """Checks the ids' range, since kernels index by them unchecked."""
        ids = read_tensor(names[0], region)
        if ids.min() < 0 or ids.max() >= spec.ids_below:
            raise InputError(f"{names[0]} has a value outside 0 to {spec.ids_below - 1}")
        return ids

    def dummy(self, names: Sequence[str], spec: TensorSpec, name: str) -> Tensor:
        """Makes the ids of a row consecutive, so that they differ."""
        num_rows, num_columns = spec.shape
        firsts = torch.randint(spec.ids_below, (num_rows, 1), generator=_generator(name), device="cpu")
        return (firsts + torch.arange(num_columns, device="cpu")) % spec.ids_below


class _Fp8Reader(FormatReader):
    def read(
        self, read_tensor: ReadTensor, names: Sequence[str], spec: TensorSpec, region: Region
    ) -> Tensor | QuantizedWeight:
        """Gives each row scales of its own, so that matrices can be joined or cut at any row."""
        values_name, scales_name = names
        rows, columns = rows_and_columns(region, spec.shape)
        values = read_tensor(values_name, region)
        block_scales = read_tensor(scales_name, ()).float()
        blocks = slice(columns.start // FP8_BLOCK, cdiv(columns.stop, FP8_BLOCK))
        row_scales = block_scales[:, blocks].repeat_interleave(FP8_BLOCK, 0)
        return QuantizedWeight(Quantization.FP8, values, row_scales[rows])

    def dummy(self, names: Sequence[str], spec: TensorSpec, name: str) -> Tensor:
        if name == names[0]:
            return (dummy_tensor(name, spec.shape) / _DUMMY_FP8_SCALE).to(FP8)
        return torch.full(self.scale_shape(spec.shape), _DUMMY_FP8_SCALE)

    def scale_shape(self, shape: Shape) -> Shape:
        return formats.fp8_scale_shape(shape)


class _SmallBlockFp8Reader(_Fp8Reader):
    def __init__(self, weight_format: SmallBlockFp8Format) -> None:
        self._format = weight_format

    def read(self, read_tensor: ReadTensor, names: Sequence[str], spec: TensorSpec, region: Region) -> Tensor:
        values_name, scales_name = names
        rows, columns = rows_and_columns(region, spec.shape)
        row_scales = read_tensor(scales_name, ()).float().repeat_interleave(self._format.block_rows, 0)[rows]
        scales = row_scales.repeat_interleave(SMALL_FP8_BLOCK, 1)[:, columns]
        return read_tensor(values_name, region).float().mul_(scales)

    def scale_shape(self, shape: Shape) -> Shape:
        return self._format.scale_shape(shape)


class _Mxfp4Reader(FormatReader):
    def read(self, read_tensor: ReadTensor, names: Sequence[str], spec: TensorSpec, region: Region) -> QuantizedWeight:
        """Reads whole tensors. Only routed experts have this format, and no shard divides one of those."""
        pairs_name, scales_name = names
        assert rows_and_columns(region, spec.shape) == rows_and_columns((), spec.shape)
        pairs = read_tensor(pairs_name, ()).view(FP4_PAIR)
        scales = read_tensor(scales_name, ()).view(torch.uint8)
        return QuantizedWeight(Quantization.MXFP4, pairs, scales)

    def dummy(self, names: Sequence[str], spec: TensorSpec, name: str) -> Tensor:
        outputs, inputs = spec.shape
        if name == names[0]:
            return torch.randint(256, (outputs, inputs // 2), generator=_generator(name), dtype=FP4_PAIR)
        exponent = _E8M0_BIAS - round(math.log2(_RANDOM_FP4_DEVIATION * inputs**0.5))
        return torch.full((outputs, inputs // FP4_BLOCK), exponent, dtype=torch.uint8)


FORMAT_READERS: dict[WeightFormat, FormatReader] = {
    formats.FLOAT: _FloatReader(),
    formats.IDS: _IdsReader(),
    formats.FP8: _Fp8Reader(),
    formats.FP8_32: _SmallBlockFp8Reader(formats.FP8_32),
    formats.FP8_ROWS: _SmallBlockFp8Reader(formats.FP8_ROWS),
    formats.MXFP4: _Mxfp4Reader(),
}


def rows_and_columns(region: Region, shape: Shape) -> tuple[slice, slice]:
    """Returns both sides of a matrix's region, with any side that was left out filled in."""
    rows = region[0] if region else slice(0, shape[0])
    columns = region[1] if len(region) > 1 else slice(0, shape[1])
    return rows, columns


def dequantize(weight: QuantizedWeight, first_column: int) -> Tensor:
    """Returns in float32 a region that a `FormatReader` has read, and that begins at this column of its matrix."""
    if weight.quantization is Quantization.MXFP4:
        return dequantize_fp4(weight.values, weight.scales)
    offset_in_block = first_column % FP8_BLOCK
    from_block_edge = torch.nn.functional.pad(weight.values.float(), (offset_in_block, 0))
    return dequantize_fp8(from_block_edge, weight.scales)[:, offset_in_block:]


def is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    if tensor.itemsize == 1:
        # Neither 8-bit float has an infinity, and a NaN has every bit set, apart from e4m3's sign.
        nan = 0x7F if tensor.dtype == FP8 else 0xFF
        return int((tensor.view(torch.uint8) & nan).max()) != nan
    return all(math.isfinite(extreme) for extreme in tensor.aminmax())  # a NaN makes both extremes NaN


def dummy_block_weight(name: str, shape: Shape, bits: int) -> BlockWeight:
    """Makes a weight for any `BlockFormat` whose codes have so many bits. Its variance is about 1 / inputs."""
    outputs, inputs = shape
    codes = torch.randint(1, 2**bits, shape, generator=_generator(name), dtype=torch.uint8)
    scale = (12 / inputs) ** 0.5 / 2**bits
    scales = torch.full((outputs, cdiv(inputs, ROUNDING_BLOCK)), scale, dtype=torch.bfloat16)
    return BlockWeight(codes=codes, bits=bits, zero=2 ** (bits - 1), scales=(Factor(scales, ROUNDING_BLOCK),))


def dummy_tensor(name: str, shape: Shape) -> Tensor:
    """Makes an unquantized tensor. Its name is the seed, so every worker makes the same one."""
    if len(shape) == 1:
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
    centered = torch.rand(shape, generator=_generator(name)) - 0.5
    return (centered * (12 / shape[1]) ** 0.5).bfloat16()  # its variance is 1 / inputs


def _generator(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))
