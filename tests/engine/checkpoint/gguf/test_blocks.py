"""Each quantized type against the `gguf` package."""

import gguf
import numpy as np
import pytest
import torch

from kvbaton.engine.checkpoint.gguf.blocks import decode_gguf
from kvbaton.engine.checkpoint.gguf.formats import GGUF_FORMATS
from kvbaton.engine.checkpoint.gguf.ggml_types import GGML_TYPES, unsupported_type_name

SHAPE = (300, 768)


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_any_bytes_have_the_packages_values_bit_for_bit(name):
    weight_format = GGUF_FORMATS[name]
    content = np.random.default_rng(0).integers(256, size=(SHAPE[0], weight_format.type.bytes_of(SHAPE[1])), dtype="u1")
    if name == "MXFP4":  # the exponent 255 stands for NaN
        content[:, ::17] %= 255
    if name == "NVFP4":  # a scale has no sign bit
        content.reshape(-1, 36)[:, :4] &= 0x7F
    before = content.copy()
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(content, gguf.GGMLQuantizationType[name])[5:]
    weight = decode_gguf(weight_format, [torch.from_numpy(content)], SHAPE, slice(5, SHAPE[0]))
    found = weight.dequantize().numpy()

    is_number = ~np.isnan(expected)
    assert is_number.mean() > 0.9 and np.array_equal(np.isnan(found), ~is_number)
    assert np.array_equal(found[is_number].view(np.uint32), expected[is_number].view(np.uint32))
    assert np.array_equal(content, before)
    assert (weight.bits, int(weight.codes.max())) == (weight_format.bits, 2**weight_format.bits - 1)
    factor_bytes = sum(factor.values.nbytes for factor in (*weight.scales, *weight.offsets))
    assert weight_format.bytes_per_weight(2) == weight.bits / 8 + factor_bytes / weight.codes.numel()


def test_every_type_of_the_package_has_its_name_and_size():
    for kind in gguf.GGMLQuantizationType:
        if kind in GGML_TYPES:
            ours = GGML_TYPES[kind]
            assert (ours.name, (ours.block_size, ours.block_bytes)) == (kind.name, gguf.GGML_QUANT_SIZES[kind])
        else:
            assert unsupported_type_name(kind) == kind.name
    assert [unsupported_type_name(id) for id in (139, 212, 1000)] == ["IQ4_K", "Q4_K_R4", "type 1000"]
