"""Integer products match the reference, and keep their bits in any batch and on every instruction set."""

import math
import pickle
from dataclasses import replace
from functools import cache

import pytest
import torch

from gpu_checks.block_kinds import KINDS, random_blocks
from kvbaton.kernels import load_backend
from kvbaton.kernels.block_weights import byte_codes
from kvbaton.kernels.cpu.block_layout import QUADS, RECORD_SCALE, RECORD_WORDS
from kvbaton.kernels.cpu.block_products import BlockProducts
from kvbaton.kernels.cpu.dot import runnable_instruction_sets
from kvbaton.kernels.cpu.launch import Launcher
from kvbaton.kernels.integer_products import as_block_weight, round_to_int8
from kvbaton.kernels.quantization import dequantize_fp4, dequantize_fp8
from tests.kernels.backends import open_backend
from tests.kernels.inputs import ints, random_weight

REFERENCE = load_backend("reference", 1, dtype="int8")
# Between them, these have every width of code, table and way to scale. The other kinds only recombine them.
QUICK_KINDS = ["Q2_K", "Q3_K", "Q4_K", "Q6_K", "Q5_0", "IQ4_XS", "MXFP4", "NVFP4", "int4", "AWQ", "int8"]


def for_each_kind(*quick):
    marks = {kind: () if kind in quick else pytest.mark.slow for kind in KINDS}
    return pytest.mark.parametrize("kind", [pytest.param(kind, marks=mark) for kind, mark in marks.items()])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def cpu():
    return open_backend("cpu", "int8")


@cache
def products_with(instruction_set):
    return BlockProducts(Launcher(1), instruction_set)


def check(cpu, op, rows):
    """The tolerance follows the results' size, which differs from kind to kind."""
    expected = op(REFERENCE, slice(None))
    cpu.check(op, rows, atol=2e-6 * float(expected.abs().max()), expected=expected)


@for_each_kind(*QUICK_KINDS)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (4, 64, 512), (131, 71, 592)])
def test_linear(cpu, kind, rows, outputs, inputs):
    weight = random_blocks(kind, outputs, inputs)
    bias = torch.randn(outputs)
    x = (torch.randn(rows, inputs + 3) * torch.randn(inputs + 3).exp())[:, 3:]
    residual = torch.randn(rows, outputs)
    check(cpu, lambda ops, r: ops.linear(x[r], ops.pack(weight, bias), residual[r]), rows)


@for_each_kind("Q2_K", "Q4_K", "Q6_K", "Q5_0", "IQ4_XS", "NVFP4", "int8")
def test_every_instruction_set_gives_the_same_bits(cpu, kind):
    """Some rows and outputs have only the extreme values, where sums in 16 bits would overflow."""
    weight = random_blocks(kind, 40, 288)
    weight.codes[:3] = torch.tensor([0, 2**weight.bits - 1, 2**weight.bits // 2 - 1])[:, None]
    x = torch.cat([torch.ones(1, 288), -torch.ones(1, 288), torch.randn(3, 288)])
    check(cpu, lambda ops, r: ops.linear(x[r], ops.pack(weight)), len(x))
    matrix = cpu.ops.pack(weight)
    for instruction_set in runnable_instruction_sets():
        products = products_with(instruction_set)
        out = torch.empty(len(x), 40)
        products.multiply(out, products.round(x), matrix, None, None)
        assert torch.equal(out, cpu.ops.linear(x, matrix)), instruction_set


def test_rows_are_rounded_exactly_as_defined():
    sizes = torch.tensor([0, 1e-44, 1e-38, 1e-20, 1, 3e37])[:, None]
    x = torch.cat([torch.randn(6, 96) * sizes, torch.arange(127, 79, -0.5)[None], torch.randn(300, 96)])
    rounded = products_with(runnable_instruction_sets()[0]).round(x)
    records = rounded.records.unflatten(1, (-1, RECORD_WORDS)).transpose(0, 1).contiguous()
    values, scales = round_to_int8(x)
    assert torch.equal(records[..., :QUADS].contiguous().view(torch.int8).flatten(1), values)
    assert torch.equal(records[..., RECORD_SCALE].view(torch.float32), scales)
    assert values.min() == -127


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_spoils_just_its_own_row(cpu, value):
    weight = random_blocks("Q4_K", 40, 256)
    x = torch.randn(3, 256)
    x[1, 77] = value
    for ops in cpu.ops, REFERENCE:
        is_finite = ops.linear(x, ops.pack(weight)).isfinite()
        assert is_finite[[0, 2]].all() and not is_finite[1].any()


def test_linear_by_head(cpu):
    weight = random_blocks("Q5_0", 3 * 37, 48).as_stack(3)
    x = torch.randn(130, 3, 50)
    x[..., 48] = torch.nan  # the last block must not take this in
    check(cpu, lambda ops, r: ops.linear(x[r, :, :48], ops.pack(weight)), len(x))


def test_joined_matrices_may_differ_in_type(cpu):
    weights = [random_blocks("Q4_K", 33, 256), random_weight("bfloat16", 5, 256), random_blocks("Q6_K", 64, 256)]
    biases = [torch.randn(33), None, torch.randn(64)]
    x = torch.randn(7, 256)
    residual = torch.randn(7, 102)
    check(cpu, lambda ops, r: ops.linear(x[r], ops.join(list(map(ops.pack, weights, biases))), residual[r]), len(x))


def _weight(kind, *shape):
    return random_blocks(kind, *shape) if kind in KINDS else random_weight(kind, *shape)


@pytest.mark.parametrize(
    "kinds", [("Q4_K", "Q4_K", "Q6_K"), ("Q4_K", "bfloat16", "Q5_0"), ("MXFP4", "NVFP4", "bfloat16")], ids=str
)
@pytest.mark.parametrize("rows", [1, 8, 150])
def test_experts_and_mlps_give_the_bits_of_their_steps(cpu, kinds, rows):
    """Expert 3 gets every row. The stacks lack the experts below 2, which another rank has."""
    gate = _weight(kinds[0], 5, 40, 96)
    up = _weight(kinds[1], 5, 40, 96)
    down = _weight(kinds[2], 5, 96, 40)
    x = torch.randn(rows, 96)
    residual = torch.randn(rows, 96)
    chosen = torch.stack([torch.randint(3, (rows,)), torch.full((rows,), 3), torch.randint(4, 7, (rows,))], 1).int()
    weights = torch.rand(rows, 3)

    def experts(ops, r):
        gate_up = ops.join([ops.pack(gate), ops.pack(up)])
        return ops.experts(x[r], gate_up, ops.pack(down), chosen[r], weights[r], residual[r], limit=7.0, first=2)

    for ops in cpu.ops, REFERENCE:
        outputs = []
        members = (weight if isinstance(weight, torch.Tensor) else weight.members() for weight in (gate, up, down))
        for own in zip(*members, strict=True):
            gate_up = ops.join([ops.pack(own[0]), ops.pack(own[1])])
            outputs.append(ops.linear(ops.swiglu(ops.linear(x, gate_up), 7.0), ops.pack(own[2])))
            assert torch.equal(ops.mlp(x, gate_up, ops.pack(own[2]), None, 7.0), outputs[-1])
        places = torch.where(chosen < 2, -1, (chosen - 2) * rows + torch.arange(rows)[:, None]).int()
        expected = ops.add_experts(torch.cat(outputs), places, weights, residual)
        if ops is REFERENCE:  # which rounds no expert's output to float32
            torch.testing.assert_close(experts(ops, slice(None)), expected, rtol=0, atol=1e-6 * expected.abs().max())
        else:
            assert torch.equal(experts(ops, slice(None)), expected)
            cpu.check(experts, rows, expected=expected)


@pytest.mark.parametrize("width", [32, 40], ids=["whole blocks", "blocks that straddle"])
def test_outputs_that_are_rounded_as_they_are_written_keep_their_bits(cpu, width):
    ops = cpu.ops
    stack = ops.pack(random_blocks("Q4_K", 2, width, 64))
    gate_up = ops.pack(random_blocks("Q4_K", 4 * width, 64), torch.randn(4 * width))
    joint = ops.pack(random_blocks("Q6_K", 50, 2 * width))
    x = torch.randn(131, 2, 64)
    residual = torch.randn(131, 50)
    expected = ops.linear(ops.linear(x, stack).flatten(1), joint, residual)
    assert torch.equal(ops.join_heads(x, stack, joint, residual), expected)
    expected = ops.linear(ops.swiglu(ops.linear(x[:, 0], gate_up)), joint, residual)
    assert torch.equal(ops.mlp(x[:, 0], gate_up, joint, residual), expected)


@for_each_kind("Q4_K", "Q6_K", "MXFP4", "int8")
def test_look_up_reads_the_dequantized_rows(cpu, kind):
    weight = random_blocks(kind, 70, 304)
    ids = ints([69, 0, -1, 33, 33])
    expected = torch.where(ids[:, None] < 0, 5.0, weight.dequantize()[ids])
    # An output's factor, and a float32 scale's zero point, are applied in another order.
    exact = {} if kind in ("NVFP4", "AWQ") else {"rtol": 0, "atol": 0}
    for ops in cpu.ops, REFERENCE:
        torch.testing.assert_close(ops.look_up(ops.pack(weight), ids, torch.full((5, 304), 5.0)), expected, **exact)


def test_zeros_at_the_ends_of_a_panel_are_not_stored(cpu):
    levels = torch.eye(200, dtype=torch.int8) * -128
    levels[64:96] = 0
    weight = replace(random_blocks("int8", 200, 200), codes=byte_codes(levels))
    matrix = cpu.ops.pack(weight)
    assert matrix.codes.nbytes == 6 * 32 * 32
    x = torch.randn(5, 200)
    check(cpu, lambda ops, r: ops.linear(x[r], ops.pack(weight)), len(x))
    assert torch.equal(cpu.ops.look_up(matrix, torch.arange(200).int()), weight.dequantize())


def test_pieces_give_the_same_matrix_as_the_whole_and_it_survives_a_copy(cpu):
    stack = random_blocks("Q4_K", 2, 300, 2048)  # a member takes more than one chunk
    cuts = slice(0, 32), slice(32, 300)
    pieces = (member.cut_outputs(cut) for member in stack.members() for cut in cuts)
    matrix = pickle.loads(pickle.dumps(cpu.ops.pack_pieces(pieces, 2, 300)))
    x = torch.randn(2, 2, 2048)
    check(cpu, lambda ops, r: ops.linear(x[r], ops.pack(stack)), len(x))
    assert torch.equal(cpu.ops.linear(x, matrix), cpu.ops.linear(x, cpu.ops.pack(stack)))
    assert (matrix.codes.nbytes + matrix.factors.nbytes) * 8 == 2 * 320 * 2048 * 4.625


@pytest.mark.parametrize("kind", KINDS)
def test_cutting_a_weight_keeps_its_values(kind):
    weight = random_blocks(kind, 6, 600)
    whole = weight.dequantize()
    for inputs in slice(0, 100), slice(16, 600), slice(96, 512), slice(384, 599), slice(512, None):
        assert torch.equal(weight.cut_inputs(inputs).cut_outputs(slice(2, 5)).dequantize(), whole[2:5, inputs])
    assert torch.equal(weight.as_stack(3).members()[2].dequantize(), whole[4:])


@pytest.mark.parametrize("kind", ["int8", "fp8", "fp4"])
def test_int8_products_take_the_other_quantized_weights(cpu, kind):
    weight = random_weight(kind, 2, 300, 160)
    x = torch.randn(5, 2, 160)
    check(cpu, lambda ops, r: ops.linear(x[r], ops.pack(weight)), len(x))
    converted = as_block_weight(weight).dequantize()
    if kind == "fp8":
        original = dequantize_fp8(weight.values, weight.scales)
        assert ((converted - original).abs() <= original.abs().amax(-1, keepdim=True) / 253).all()
    elif kind == "fp4":
        assert torch.equal(converted, dequantize_fp4(weight.values, weight.scales))
    else:
        assert torch.equal(converted, weight.values * weight.scales[..., None])


def test_a_captured_pass_gives_the_same_bits(cpu):
    ops = cpu.ops
    table = ops.pack(random_blocks("Q4_K", 50, 64))
    gate_up = ops.join([ops.pack(random_blocks(kind, 40, 64)) for kind in ("Q4_K", "Q6_K")])
    down = ops.pack(random_blocks("Q5_0", 64, 40))
    ids = ints([1, 2, 3])

    def forward():
        x = ops.look_up(table, ids)
        return ops.linear(ops.mlp(x, gate_up, down, x), table)

    replay = ops.capture(forward)
    ids += 40
    assert torch.equal(replay(), forward())


def test_a_chain_of_launches_by_rows_reuses_no_memory_that_its_later_rows_write(cpu):
    """The first norm's result is free again before the rounding, whose records would fit in its place."""
    ops = cpu.ops
    matrix = ops.pack(random_blocks("Q4_K", 32, 128))
    x, other, weight = torch.randn(7, 128), torch.randn(7, 24), torch.randn(24)

    def forward():
        normed = ops.norm(ops.norm(other, weight, 1e-6), weight, 1e-6)
        return ops.linear(x, matrix), normed

    assert torch.equal(ops.capture(lambda: forward()[0])(), forward()[0])
