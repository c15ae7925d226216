"""The `WeightFormat` of each quantized GGUF type. `blocks.py` has the half that needs torch."""

from kvbaton.engine.checkpoint.formats import BlockFormat, HeaderChecker, Shape
from kvbaton.engine.checkpoint.gguf.ggml_types import QUANTIZED_TYPES, GgmlType
from kvbaton.engine.checkpoint.weight_files import Headers

GLOBAL_SCALE_SUFFIX = "_scale_2"  # names the one float32 by which a whole matrix may be multiplied


class GgufFormat(BlockFormat):
    """A matrix whose header has the weight's own shape, and the name of a GGUF type as its dtype."""

    def __init__(self, ggml_type: GgmlType) -> None:
        self.type = ggml_type
        self.name = f"GGUF {ggml_type.name}"
        self.bits = ggml_type.bits

    def recognizes(self, name: str, shape: Shape, headers: Headers) -> bool:
        return find_gguf_format(name, shape, headers) is self

    def check(self, name: str, shape: Shape, checker: HeaderChecker) -> None:
        checker.require(name, shape, [self.type.name])

    def bytes_per_weight(self, float_bytes: int) -> float:
        return self.bits / 8 + self.type.factor_bytes / self.type.block_size

    def tensor_names(self, name: str, headers: Headers) -> list[str]:
        global_scale = name + GLOBAL_SCALE_SUFFIX
        return [name, global_scale] if global_scale in headers else [name]


# By the dtype in a tensor's header.
GGUF_FORMATS = {ggml_type.name: GgufFormat(ggml_type) for ggml_type in QUANTIZED_TYPES}


def find_gguf_format(name: str, shape: Shape, headers: Headers) -> GgufFormat | None:
    is_matrix = name in headers and len(shape) == 2
    return GGUF_FORMATS.get(headers[name].dtype) if is_matrix else None
