"""The ways in which a checkpoint can store a weight, as far as the files' headers tell. Imports no torch.

The launcher checks and sizes a checkpoint without torch, so a format has two halves. Its `WeightFormat` recognizes a
weight, checks its shapes and counts its bytes. The other half reads the weight: a function that decodes it if it is a
`BlockFormat`, and otherwise a `FormatReader`. `reader.py` pairs the halves.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from kvbaton.engine.checkpoint.weight_files import Headers
from kvbaton.kernels.block_sizes import LEAST_SPAN
from kvbaton.kernels.operands import FP4_BLOCK, FP8_BLOCK
from kvbaton.refusals import InputError
from kvbaton.rounding import cdiv, round_up

Shape = tuple[int, ...]

SCALE_SUFFIX = "_scale_inv"
SMALL_FP8_BLOCK = 32

# The dtypes are spelled as in a safetensors header.
FLOAT_DTYPES = ("F32", "BF16", "F16")
E4M3 = "F8_E4M3"
_E8M0 = "F8_E8M0"  # a power of two
_BYTE_DTYPES = ("I8", "U8")
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class HeaderChecker:
    """Refuses a checkpoint whose headers lack a tensor, or give it the wrong shape or dtype."""

    model: str  # names the checkpoint in each refusal
    headers: Headers

    def require(self, name: str, shape: Shape, dtypes: Collection[str], because: str = "its config says") -> None:
        header = self.headers.get(name)
        if header is None:
            raise InputError(f"{self.model} lacks the tensor {name}")
        if header.shape != shape:
            raise InputError(f"{self.model}: {name} is {list(header.shape)}, but {because} {list(shape)}")
        if header.dtype not in dtypes:
            raise InputError(f"{self.model}: {name} is stored as {header.dtype}, which is not supported")

    def require_scales(self, weight: str, shape: Shape, dtypes: Collection[str], block: str) -> None:
        name = scale_name(weight, self.headers)
        if name not in self.headers:
            raise InputError(f"{self.model} lacks the tensor with the scales of {weight}, such as {name}")
        self.require(name, shape, dtypes, because=f"blocks of {block} make it")


class WeightFormat(ABC):
    """One way to store a weight. In every method, `shape` is the weight's shape according to the model's config."""

    name: str  # tells the format from every other that could be read from the same bytes
    block_size = 0  # how many adjacent inputs share a scale, or 0 if the format is not quantized
    stays_with_int8 = False  # whether the format is smaller than int8, so that `--quantization int8` leaves it alone

    @abstractmethod
    def recognizes(self, name: str, shape: Shape, headers: Headers) -> bool:
        """Tells whether the weight is stored in this format."""

    @abstractmethod
    def check(self, name: str, shape: Shape, checker: HeaderChecker) -> None:
        """Raises InputError if one of the weight's tensors is missing, or has the wrong shape or dtype."""

    @abstractmethod
    def bytes_per_weight(self, float_bytes: int) -> float:
        """Returns the memory that one loaded element takes, where an element in `--dtype` takes `float_bytes`."""

    def tensor_names(self, name: str, headers: Headers) -> list[str]:
        """Returns the names of all the tensors that store the weight."""
        return [name]


class BlockFormat(WeightFormat):
    """A format that decodes into a `BlockWeight`, such as one of GGUF's types, int4 or NVFP4.

    The weights' digest covers its `name` and the whole of its tensors, so neither may change once it is released.
    """

    bits: int  # of a code
    block_size = LEAST_SPAN  # a shard may start at any multiple of this, whatever the format's own blocks are
    stays_with_int8 = True

    def gpu_bytes_per_weight(self) -> float:
        """A GPU keeps the factors of each FP8_BLOCK inputs in whole words."""
        code_bytes = self.bits / 8
        factor_bytes = math.ceil((self.bytes_per_weight(0) - code_bytes) * FP8_BLOCK)
        return code_bytes + round_up(factor_bytes, _FLOAT32_BYTES) / FP8_BLOCK


class PlainFormat(WeightFormat):
    """A weight that is one tensor of unquantized numbers."""

    def __init__(self, name: str, dtypes: Collection[str]) -> None:
        self.name = name
        self._dtypes = dtypes

    def recognizes(self, name: str, shape: Shape, headers: Headers) -> bool:
        return _dtype_of(name, headers) in self._dtypes

    def check(self, name: str, shape: Shape, checker: HeaderChecker) -> None:
        checker.require(name, shape, self._dtypes)

    def bytes_per_weight(self, float_bytes: int) -> float:
        return float_bytes


class Fp8Format(WeightFormat):
    """A matrix of e4m3 values, with one scale for each block of 128 x 128."""

    name = "FP8"
    block_size = FP8_BLOCK

    def recognizes(self, name: str, shape: Shape, headers: Headers) -> bool:
        return len(shape) == 2 and _dtype_of(name, headers) == E4M3

    def check(self, name: str, shape: Shape, checker: HeaderChecker) -> None:
        checker.require(name, shape, [E4M3])
        scale_dtypes = [*FLOAT_DTYPES, _E8M0]
        block = f"{FP8_BLOCK} x {FP8_BLOCK}"
        checker.require_scales(name, fp8_scale_shape(shape), scale_dtypes, block)

    def bytes_per_weight(self, float_bytes: int) -> float:
        return 1 + _FLOAT32_BYTES / FP8_BLOCK  # in memory, each row has scales of its own

    def tensor_names(self, name: str, headers: Headers) -> list[str]:
        return [name, scale_name(name, headers)]


class SmallBlockFp8Format(WeightFormat):
    """A matrix of e4m3 values, with one scale for each 32 inputs of `block_rows` outputs.

    No kernel multiplies it, so it is widened as it is read. With scales that are powers of two, bfloat16 is exact.
    """

    def __init__(self, block_rows: int) -> None:
        self.block_rows = block_rows
        self._block = f"{block_rows} x {SMALL_FP8_BLOCK}"
        self.name = f"FP8 {self._block}"

    def recognizes(self, name: str, shape: Shape, headers: Headers) -> bool:
        is_fp8_matrix = len(shape) == 2 and _dtype_of(name, headers) == E4M3
        return is_fp8_matrix and headers[name].group_sizes == (SMALL_FP8_BLOCK,)

    def check(self, name: str, shape: Shape, checker: HeaderChecker) -> None:
        checker.require(name, shape, [E4M3])
        checker.require_scales(name, self.scale_shape(shape), [*FLOAT_DTYPES, _E8M0], self._block)

    def scale_shape(self, shape: Shape) -> Shape:
        outputs, inputs = shape
        return cdiv(outputs, self.block_rows), cdiv(inputs, SMALL_FP8_BLOCK)

    def bytes_per_weight(self, float_bytes: int) -> float:
        is_table = self.block_rows == 1  # which is mapped, and so stays as it is stored
        return 1 + 1 / SMALL_FP8_BLOCK if is_table else float_bytes

    def tensor_names(self, name: str, headers: Headers) -> list[str]:
        return [name, scale_name(name, headers)]


class Mxfp4Format(WeightFormat):
    """A matrix with two 4-bit floats in each byte, and a power of two as the scale of each 32 inputs."""

    name = "MXFP4"
    block_size = FP4_BLOCK
    stays_with_int8 = True

    def recognizes(self, name: str, shape: Shape, headers: Headers) -> bool:
        return _dtype_of(name, headers) in _BYTE_DTYPES and shape[1] % FP4_BLOCK == 0

    def check(self, name: str, shape: Shape, checker: HeaderChecker) -> None:
        outputs, inputs = shape
        pairs_shape = (outputs, inputs // 2)
        scales_shape = (outputs, inputs // FP4_BLOCK)
        checker.require(name, pairs_shape, _BYTE_DTYPES, because="its config and MXFP4 make it")
        checker.require_scales(name, scales_shape, [_E8M0, "U8"], block=f"1 x {FP4_BLOCK}")

    def bytes_per_weight(self, float_bytes: int) -> float:
        return 1 / 2 + 1 / FP4_BLOCK

    def tensor_names(self, name: str, headers: Headers) -> list[str]:
        return [name, scale_name(name, headers)]


FLOAT: WeightFormat = PlainFormat("float", FLOAT_DTYPES)
IDS: WeightFormat = PlainFormat("ids", ("I64", "I32"))
FP8: WeightFormat = Fp8Format()
FP8_32 = SmallBlockFp8Format(block_rows=SMALL_FP8_BLOCK)
FP8_ROWS = SmallBlockFp8Format(block_rows=1)  # for a table whose rows are looked up
MXFP4: WeightFormat = Mxfp4Format()


def has_block_formats(formats: Iterable[WeightFormat]) -> bool:
    return any(isinstance(each, BlockFormat) for each in set(formats))


def scale_spellings(weight: str) -> list[str]:
    """Returns the names that DeepSeek-V3, compressed-tensors and DeepSeek-V4 give a weight's block scales."""
    return [weight + SCALE_SUFFIX, f"{weight}_scale", f"{weight.removesuffix('weight')}scale"]


def scale_name(weight: str, headers: Headers) -> str:
    """Returns the name of the tensor that has a quantized weight's block scales."""
    for name in scale_spellings(weight):
        if name in headers:
            return name
    return weight + SCALE_SUFFIX


def fp8_scale_shape(shape: Shape) -> Shape:
    return tuple(cdiv(size, FP8_BLOCK) for size in shape)


def _dtype_of(name: str, headers: Headers) -> str | None:
    return headers[name].dtype if name in headers else None
