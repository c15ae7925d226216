"""On the Triton backend, a block weight is multiplied as if it had been dequantized to `--dtype`."""

from dataclasses import replace

import pytest
import torch

from gpu_checks.block_kinds import KINDS, random_blocks
from kvbaton.engine.checkpoint.block_formats import Awq, Nvfp4, PackQuantized
from kvbaton.engine.checkpoint.gguf.formats import GGUF_FORMATS
from kvbaton.kernels.block_weights import BlockWeight
from tests.kernels.backends import REFERENCE, needs_triton, only_on
from tests.kernels.inputs import ints, random_weight

pytestmark = [needs_triton, only_on("triton-bfloat16")]


def blocks_of(kind, *shape):
    with torch.device("cpu"):
        return random_blocks(kind, *shape)


def dequantized(weight):
    with torch.device("cpu"):
        values = weight.dequantize()
    return values.to(torch.get_default_device())


def as_multiplied(weight):
    """Returns float32 values. The scale of a whole output is applied to its sum, and so is not rounded."""
    if not isinstance(weight, BlockWeight):
        return weight
    codes_alone = dequantized(replace(weight, output_scales=None, output_divisors=None))
    return dequantized(weight) * (codes_alone.bfloat16().float() / codes_alone).nan_to_num(0)


def check(backend, op, rows, tolerance=2e-6):
    """`op(ops, slice, pack)` gets a function that packs a weight, or for the reference its dequantized twin."""
    expected = op(REFERENCE, slice(None), lambda weight, *bias: REFERENCE.pack(as_multiplied(weight), *bias))
    atol = tolerance * float(expected.abs().max())
    backend.check(lambda ops, r: op(ops, r, ops.pack), rows, atol, expected)


def rows_of(*shape):
    return torch.randn(shape).bfloat16().float()


@pytest.mark.parametrize("kind", KINDS)
def test_each_weight_is_exact_in_every_cards_layout(backend, kind):
    """The inputs are a shard that begins and ends inside a block."""
    weight = blocks_of(kind, 70, 464).cut_inputs(slice(160, None))
    ids = ints([69, 0, -1, 33])
    expected = torch.where(ids[:, None] < 0, 5.0, dequantized(weight)[ids])
    # An output's factor is applied in another order.
    exact = {} if KINDS[kind].by_output else {"rtol": 0, "atol": 0}
    for run in 1, 2, 16:
        ops = backend.tiled(pairs_in_a_run=run)
        torch.testing.assert_close(ops.look_up(ops.pack(weight), ids, torch.full((4, 304), 5.0)), expected, **exact)


@pytest.mark.parametrize("kind", KINDS)
def test_linear(backend, kind):
    """The inputs are cut into two parts."""
    weight = blocks_of(kind, 40, 592)
    x = rows_of(3, 592)
    bias = torch.randn(40)
    residual = torch.randn(3, 40)
    check(backend, lambda ops, r, pack: ops.linear(x[r], pack(weight, bias), residual[r]), len(x))


@pytest.mark.parametrize("kind", ["Q6_K", "NVFP4"])
def test_a_row_has_the_same_bits_at_every_place_of_every_tile(backend, kind):
    stack = backend.ops.pack(blocks_of(kind, 2, 70, 144))
    row = torch.randn(1, 2, 144)
    alone = backend.ops.linear(row, stack)
    for tile in backend.ops.launch.tiling.matmul_tiles:
        tiled = backend.tiled(matmul_tiles=(tile,) * 3)
        for parity in 0, 1:
            x = torch.randn(tile.rows + 2, 2, 144) * 100
            x[parity::2] = row
            assert (tiled.linear(x, stack)[parity::2] == alone).all()


def test_linear_by_head(backend):
    weight = blocks_of("Q5_0", 3 * 37, 48).as_stack(3)
    x = rows_of(2, 3, 50)
    x[..., 48] = torch.nan  # the last step must not take this in
    check(backend, lambda ops, r, pack: ops.linear(x[r, :, :48], pack(weight)), len(x))


def test_joined_matrices_may_differ_in_type(backend):
    weights = [blocks_of("Q4_K", 33, 256), random_weight("bfloat16", 5, 256), random_weight("fp8", 16, 256)]
    biases = [torch.randn(33), None, torch.randn(16)]
    x = rows_of(2, 256)
    residual = torch.randn(2, 54)

    def linear(ops, r, pack):
        parts = list(map(pack, weights, biases))
        if ops is REFERENCE:
            return torch.cat([ops.linear(x[r], part) for part in parts], 1) + residual[r]
        return ops.linear(x[r], ops.join(parts), residual[r])

    check(backend, linear, len(x))


def test_experts_and_mlps_have_the_same_bits_with_gate_and_up_apart(backend):
    """The stacks lack the experts below 2, which another rank has."""
    ops = backend.ops
    gate_up = blocks_of("int4", 3, 80, 96)
    down = blocks_of("int4", 3, 96, 40)
    x = rows_of(3, 96) * 9
    chosen = ints([[1, 3], [2, 4], [3, 4]])
    weights = torch.rand(3, 2)

    def experts(ops, r, gate_up, down):
        return ops.experts(x[r], gate_up, down, chosen[r], weights[r], torch.zeros_like(x[r]), limit=2.0, first=2)

    def apart(weight):
        return ops.join([ops.pack(weight.cut_outputs(half)) for half in (slice(40), slice(40, None))])

    # The hidden rows and each expert's output are rounded to bfloat16.
    check(backend, lambda ops, r, pack: experts(ops, r, pack(gate_up), pack(down)), len(x), tolerance=2**-7)
    together = experts(ops, slice(None), ops.pack(gate_up), ops.pack(down))
    assert torch.equal(experts(ops, slice(None), apart(gate_up), ops.pack(down)), together)
    first, last = gate_up.members()[0], ops.pack(down.members()[0])
    assert torch.equal(ops.mlp(x, apart(first), last, x), ops.mlp(x, ops.pack(first), last, x))


def test_only_some_pieces_may_scale_their_outputs(backend):
    pieces = [blocks_of("Q4_0", 3, 32) for _ in range(3)]
    pieces[1] = replace(pieces[1], output_scales=torch.full((3, 1), 4.0, device="cpu"))
    rows = backend.ops.look_up(backend.ops.pack_pieces(pieces, 1, 9), torch.arange(9).int())
    assert torch.equal(rows, torch.cat([dequantized(piece) for piece in pieces]))


def test_a_dry_run_counts_the_bytes_that_are_packed(backend):
    formats = {kind: GGUF_FORMATS[kind] for kind in KINDS.keys() & GGUF_FORMATS.keys()}
    formats["NVFP4"] = Nvfp4(divides=True)
    formats["int4"] = PackQuantized(bits=4, group_size=64, has_zero_points=False)
    formats["AWQ-128"] = Awq(bits=4, group_size=128)
    for kind, weight_format in formats.items():
        matrix = backend.ops.pack(blocks_of(kind, 2, 512))
        planes = [matrix.weight, *(view.data for view in (matrix.codes.high_plane, matrix.codes.records) if view)]
        assert sum(tensor.nbytes for tensor in planes) == 2 * 512 * weight_format.gpu_bytes_per_weight(), kind
