"""The block formats of safetensors files: compressed-tensors' integers, AWQ, GPTQ and NVFP4. Imports no torch.

`block_decoders.py` has their other halves. A module's codes are always named `weight` here, whatever a file calls them.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from kvbaton.engine.checkpoint.formats import E4M3, FLOAT_DTYPES, BlockFormat, HeaderChecker, Shape
from kvbaton.engine.checkpoint.weight_files import Headers
from kvbaton.kernels.block_sizes import LEAST_SPAN, ROUNDING_BLOCK
from kvbaton.refusals import InputError
from kvbaton.rounding import cdiv, round_up

WORD_BITS = 32
INTEGER_BITS = (4, 8)
NVFP4_GROUP = 16
# A module may have these tensors beside its `weight`.
_COMPANIONS = (
    "weight_scale",
    "weight_zero_point",
    "weight_g_idx",
    "weight_global_scale",
    "weight_scale_2",
    "scales",
    "qzeros",
    "g_idx",
)


class Expected(NamedTuple):
    """Says what a tensor's header must have."""

    shape: Shape
    dtypes: tuple[str, ...]


class SafetensorsBlockFormat(BlockFormat):
    """A block format that stores a module as several tensors."""

    @property
    @abstractmethod
    def suffixes(self) -> list[str]:
        """Returns the last word of each tensor's name, in the order in which the decoder takes them."""

    @abstractmethod
    def stored_tensors(self, shape: Shape) -> dict[str, Expected]:
        """Describes the tensors of a weight of this shape, by their suffixes."""

    def recognizes(self, name: str, shape: Shape, headers: Headers) -> bool:
        return find_block_format(name, shape, headers) == self

    def check(self, name: str, shape: Shape, checker: HeaderChecker) -> None:
        stored = self.stored_tensors(shape)
        for suffix in self.suffixes:
            checker.require(_beside(name, suffix), *stored[suffix], because=f"its config and {self.name} make it")

    def tensor_names(self, name: str, headers: Headers) -> list[str]:
        return [_beside(name, suffix) for suffix in self.suffixes]


@dataclass(frozen=True, kw_only=True)
class IntegerFormat(SafetensorsBlockFormat):
    """Integer codes in 32-bit words. Each group of inputs has a scale, and perhaps a zero point."""

    METHOD: ClassVar[str]
    SCALES: ClassVar[str] = "scales"
    ZERO_POINTS: ClassVar[str] = "qzeros"
    GROUP_INDEX: ClassVar[str] = "g_idx"

    bits: int
    group_size: int
    scale_dtype: str = "F16"
    has_zero_points: bool = True
    has_group_index: bool = False

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.METHOD} int{self.bits} (groups of {self.group_size})"

    @property
    def per_word(self) -> int:
        return WORD_BITS // self.bits

    @property
    def suffixes(self) -> list[str]:
        suffixes = ["weight", self.SCALES]
        if self.has_zero_points:
            suffixes.append(self.ZERO_POINTS)
        if self.has_group_index:
            suffixes.append(self.GROUP_INDEX)
        return suffixes

    def bytes_per_weight(self, float_bytes: int) -> float:
        group_bytes = 4 if self.scale_dtype == "F32" else 2
        if self.has_zero_points:
            group_bytes += self.bits // 4
        return self.bits / 8 + group_bytes / self.group_size

    def stored_tensors(self, shape: Shape) -> dict[str, Expected]:
        outputs, inputs = shape
        groups = cdiv(inputs, self.group_size)
        return {
            "weight": Expected(self.codes_shape(outputs, inputs), ("I32",)),
            self.SCALES: Expected(self.in_file_order(outputs, groups), FLOAT_DTYPES),
            self.ZERO_POINTS: Expected(self.in_file_order(cdiv(outputs, self.per_word), groups), ("I32",)),
            self.GROUP_INDEX: Expected((inputs,), ("I32", "I64")),
        }

    @staticmethod
    def in_file_order(along_outputs: int, along_inputs: int) -> Shape:
        """Orders two sizes as the file's tensors have them. Doing so twice restores the order."""
        return along_inputs, along_outputs

    def codes_shape(self, outputs: int, inputs: int) -> Shape:
        return self.in_file_order(outputs, cdiv(inputs, self.per_word))


class PackQuantized(IntegerFormat):
    """compressed-tensors' `pack-quantized`, in which Kimi K2.5's experts are published."""

    METHOD = "compressed-tensors"
    SCALES = "weight_scale"
    ZERO_POINTS = "weight_zero_point"
    GROUP_INDEX = "weight_g_idx"

    @staticmethod
    def in_file_order(along_outputs: int, along_inputs: int) -> Shape:
        return along_outputs, along_inputs


class Awq(IntegerFormat):
    """AutoAWQ's `gemm` layout, in which a word has eight outputs of one input."""

    METHOD = "AWQ"

    def codes_shape(self, outputs: int, inputs: int) -> Shape:
        return inputs, cdiv(outputs, self.per_word)


class Gptq(IntegerFormat):
    """GPTQ's first and usual layout, which stores each zero point less 1."""

    METHOD = "GPTQ"
    ZERO_POINT_BIAS: ClassVar[int] = 1


class GptqV2(Gptq):
    METHOD = "GPTQ v2"
    ZERO_POINT_BIAS = 0


@dataclass(frozen=True)
class Nvfp4(SafetensorsBlockFormat):
    """Two 4-bit floats in each byte, with an e4m3 scale for each 16 inputs, and one more for the module."""

    divides: bool  # compressed-tensors divides by the module's scale, and ModelOpt multiplies by it
    scale_shape: Shape = ()  # of the module's scale, which is one number either way

    bits = 4

    @property
    def name(self) -> str:  # type: ignore[override]
        return "compressed-tensors NVFP4" if self.divides else "ModelOpt NVFP4"

    @property
    def suffixes(self) -> list[str]:
        return ["weight", "weight_scale", "weight_global_scale" if self.divides else "weight_scale_2"]

    def stored_tensors(self, shape: Shape) -> dict[str, Expected]:
        outputs, inputs = shape
        pairs = Expected((outputs, inputs // 2), ("U8",))
        group_scales = Expected((outputs, cdiv(inputs, NVFP4_GROUP)), (E4M3,))
        module_scale = Expected(self.scale_shape, FLOAT_DTYPES)
        return dict(zip(self.suffixes, (pairs, group_scales, module_scale), strict=True))

    def bytes_per_weight(self, float_bytes: int) -> float:
        return 1 / 2 + 1 / NVFP4_GROUP


# By `TensorHeader.quant_method`.
INTEGER_FORMATS: dict[str, type[IntegerFormat]] = {
    "compressed-tensors": PackQuantized,
    "awq": Awq,
    "gptq": Gptq,
    "gptq_v2": GptqV2,
}


def companion_names(weight: str) -> list[str]:
    """Returns the names of all the tensors that some block format would store beside this weight."""
    return [_beside(weight, suffix) for suffix in _COMPANIONS]


def is_valid_group_size(size: int) -> bool:
    return size == LEAST_SPAN or (size > 0 and size % ROUNDING_BLOCK == 0)


def find_block_format(name: str, shape: Shape, headers: Headers) -> BlockFormat | None:
    """Returns the format that a weight's tensors have, or None if it is none of this module's."""
    header = headers.get(name)
    if header is None or len(shape) != 2:
        return None
    if header.dtype == "U8":
        return _find_nvfp4(name, headers)
    if header.dtype == "I32":
        return _find_integer_format(name, shape, headers)
    return None


def _find_nvfp4(name: str, headers: Headers) -> Nvfp4 | None:
    for divides in (False, True):
        module_scale = headers.get(_beside(name, Nvfp4(divides).suffixes[-1]))
        if module_scale:
            return Nvfp4(divides, scale_shape=(1,) if module_scale.shape else ())
    return None


def _find_integer_format(name: str, shape: Shape, headers: Headers) -> IntegerFormat:
    """Goes by the tensors' shapes, since a checkpoint may give each module bits and groups of its own."""
    codes = headers[name]
    if codes.quant_method not in INTEGER_FORMATS:
        raise InputError(f"{name} holds packed integers, and config.json has no quantization_config that says how")
    kind = INTEGER_FORMATS[codes.quant_method]
    scales = headers.get(_beside(name, kind.SCALES))
    if scales is None or len(scales.shape) != 2:
        raise InputError(f"{name} holds packed integers, and lacks the matrix {_beside(name, kind.SCALES)}")
    _, num_groups = kind.in_file_order(*scales.shape)
    group_size = _find_group_size(name, shape[1], num_groups, codes.group_sizes)
    candidates = [
        kind(
            bits=bits,
            group_size=group_size,
            scale_dtype=scales.dtype,
            has_zero_points=kind is not PackQuantized or _beside(name, kind.ZERO_POINTS) in headers,
            has_group_index=_beside(name, kind.GROUP_INDEX) in headers,
        )
        for bits in ((4,) if kind is Awq else INTEGER_BITS)
    ]
    fitting = [each for each in candidates if each.codes_shape(*shape) == codes.shape]
    return (fitting or candidates)[0]  # if none fits, the check of the first says what is wrong


def _find_group_size(name: str, inputs: int, num_groups: int, configured: tuple[int, ...]) -> int:
    """Prefers the config's sizes, because the shapes cannot tell the size if a row's last group is short."""
    if num_groups == 1:
        return round_up(inputs, ROUNDING_BLOCK)
    for size in configured:
        if cdiv(inputs, size) == num_groups:
            return size
    if num_groups and inputs % num_groups == 0 and is_valid_group_size(inputs // num_groups):
        return inputs // num_groups
    raise InputError(f"{name} has {inputs} inputs, and its {num_groups} scales a row fit no supported group size")


def _beside(weight: str, suffix: str) -> str:
    return weight.removesuffix("weight") + suffix
