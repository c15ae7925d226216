"""Every backend's matmuls match the reference on awkward shapes, and ignore the batch."""

import math

import torch
from hypothesis import strategies as st

from kvbaton.kernels.operands import CacheWrite, NormParams, Quantization, QuantizedWeight
from kvbaton.kernels.quantization import FP8
from tests.kernels.backends import REFERENCE, cases, in_both_types
from tests.kernels.inputs import random_weight, weight_of

KINDS = ["float32", "bfloat16", "int8", "fp8"]
SHAPES = [(kind, *shape) for kind in KINDS for shape in [(1, 1, 1), (67, 35, 300)]]


@in_both_types
@cases(
    *SHAPES,
    bfloat16=SHAPES,
    drawn=(st.sampled_from(KINDS), st.integers(1, 130), st.integers(1, 100), st.integers(1, 400)),
)
def test_linear(backend, kind, rows, outputs, inputs):
    """Some panels begin with zeros or have nothing else, which the CPU does not store."""
    values = torch.randn(outputs, inputs) / math.sqrt(inputs)
    values[: outputs // 2, : inputs // 2] = 0
    values[64:] = 0
    weight = weight_of(kind, values)
    bias = torch.randn(outputs)
    x = torch.randn(rows, inputs + 3)[:, 3:]
    residual = torch.randn(rows, outputs)
    expected = REFERENCE.linear(backend.as_multiplied(x, kind), REFERENCE.pack(weight, bias), residual)
    atol = 5e-5 if backend.name == "triton" else 2e-5  # tensor cores keep 16 bits of a float32
    backend.check(lambda ops, r: ops.linear(x[r], ops.pack(weight, bias), residual[r]), rows, atol, expected)


@in_both_types
@cases(
    ("float32", 5, 3, 37, 131),
    ("fp4", 5, 3, 37, 160),
    bfloat16=[("bfloat16", 5, 3, 37, 131), ("int8", 5, 3, 37, 131), ("fp8", 5, 3, 37, 131), ("fp4", 5, 3, 37, 160)],
    drawn=(
        st.sampled_from(["float32", "bfloat16"]),
        st.integers(1, 130),
        st.integers(1, 5),
        st.integers(1, 100),
        st.integers(1, 90),
    ),
)
def test_linear_by_head(backend, kind, rows, heads, outputs, inputs):
    weight = random_weight(kind, heads, outputs, inputs)
    x = torch.randn(rows, heads, inputs + 5)
    x[..., inputs] = torch.nan  # an odd last input must not be paired with this
    x = x[..., :inputs]
    expected = REFERENCE.linear(backend.as_multiplied(x, kind), REFERENCE.pack(weight))
    backend.check(lambda ops, r: ops.linear(x[r], ops.pack(weight)), rows, expected=expected)


@cases((1,), (20,))
def test_every_fp8_weight_is_widened_exactly(backend, rows):
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
    values = codes.view(FP8)[:, None]
    matrix = backend.ops.pack(QuantizedWeight(Quantization.FP8, values, torch.full((254, 1), 0.3)))
    widened = backend.ops.linear(torch.ones(rows, 1), matrix)
    assert torch.equal(widened[-1], values.float()[:, 0] * torch.tensor(0.3))


@cases((5, 70), drawn=(st.integers(1, 20), st.integers(2, 70)))
def test_mlp(backend, rows, width):
    x = torch.randn(rows, width)
    gate_up = random_weight("float32", 14, width)
    down = torch.randn(3, 7)
    backend.check(lambda ops, r: ops.mlp(x[r], ops.pack(gate_up), ops.pack(down), None, limit=0.7), rows)


@in_both_types
@cases(
    ("bfloat16", 24),
    bfloat16=[(kind, value_width) for kind in ("bfloat16", "fp8") for value_width in (128, 24)],
)
def test_fused_ops_give_the_bits_of_their_steps(backend, kind, value_width):
    ops = backend.ops
    x = torch.randn(19, 2, 256)
    residual = torch.randn(19, 9)
    by_head = ops.pack(random_weight("bfloat16", 2, value_width, 256))
    joint = ops.pack(random_weight(kind, 9, 2 * value_width))
    expected = ops.linear(ops.linear(x, by_head).flatten(1), joint, residual)
    assert torch.equal(ops.join_heads(x, by_head, joint, residual), expected)

    x = torch.randn(19, 2 * value_width)
    norm = NormParams(torch.randn(2 * value_width), 1e-6)
    field = torch.zeros(19, 1, 7)
    slots = torch.arange(19).int().flip(0)
    normed = ops.norm_for(x, norm, joint, [CacheWrite(field, slots, x[:, :7], None, None)])
    assert torch.equal(normed, ops.norm(x, norm.weight, norm.eps))
    assert torch.equal(field[:, 0].flip(0), x[:, :7])
    assert torch.equal(ops.linear(normed[3:], joint), ops.linear(normed.clone(), joint)[3:])
