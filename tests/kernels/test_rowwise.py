"""Every backend's norms, rotations, cache writes and hyper-connections match the reference."""

import torch
from hypothesis import strategies as st

from kvbaton.kernels.operands import NormParams, Rotation, Scaled
from kvbaton.kernels.quantization import FP8
from kvbaton.rounding import cdiv
from tests.kernels.backends import REFERENCE, cases
from tests.kernels.inputs import ints

ROTATIONS = [(*shape, interleaved) for shape in [(1, 1, 1), (23, 3, 19)] for interleaved in (False, True)]
DRAWN_ROTATIONS = (st.integers(1, 20), st.integers(1, 4), st.integers(1, 40), st.booleans())


@cases((1, 2), (19, 140), (3, 4200), drawn=(st.integers(1, 20), st.integers(4, 140)))
def test_norm_and_log_softmax(backend, rows, width):
    x = torch.randn(rows, width) * 30
    weight, bias = torch.randn(2, width)
    backend.check(lambda ops, r: ops.norm(x[r], weight, 1e-5), rows)
    backend.check(lambda ops, r: ops.norm(x[r], weight, 1e-5, bias), rows)
    backend.check(lambda ops, r: ops.log_softmax(x[r]), rows)


@cases(*ROTATIONS, drawn=DRAWN_ROTATIONS)
def test_rope_and_its_inverse(backend, rows, heads, pairs, interleaved):
    x = torch.randn(rows, heads, 2 * pairs + 3)
    table = torch.randn(50, 2 * pairs)
    positions = torch.randint(50, (rows,)).int()
    for inverse in False, True:

        def rotate(ops, r, inverse=inverse):
            out = x[r].clone()
            ops.rope(out[..., 3:], positions[r], table, interleaved, inverse)
            return out

        backend.check(rotate, rows, atol=0)


@cases(*ROTATIONS, drawn=DRAWN_ROTATIONS)
def test_a_store_norms_and_then_rotates_the_leading_columns(backend, rows, _, pairs, interleaved):
    width = 2 * pairs + 3
    x = torch.randn(rows, width)
    weight, bias = torch.randn(2, width)
    table = torch.randn(50, 2 * pairs)
    positions = torch.randint(50, (rows,)).int()
    slots = 24 - torch.arange(rows).int()
    for norm in None, NormParams(weight, 1e-6), NormParams(weight, 1e-6, bias):

        def store(ops, r, norm=norm):
            field = torch.zeros(5, 5, width)
            ops.store(field, slots[r], x[r].clone(), norm, Rotation(positions[r], table, interleaved))
            return ops.read(field, slots[r])

        expected = REFERENCE.norm(x, *norm) if norm else x.clone()
        REFERENCE.rope(expected[:, None, : 2 * pairs], positions, table, interleaved)
        backend.check(store, rows, expected=expected)


@cases(
    (2077, torch.float32),
    (2077, torch.bfloat16),
    drawn=(st.integers(1, 40), st.sampled_from([torch.float32, torch.bfloat16])),
)
def test_write_rounds_as_torch_does_and_skips_negative_slots(backend, width, dtype):
    x = torch.randn(4, width)
    x[0, 0], x[2, 0] = 1 + 2**-8, 1 + 3 * 2**-8  # halfway between two bfloat16 values
    slots = ints([7, -1, 0, 11])
    field, expected = torch.zeros(2, 4, 3, width, dtype=dtype)
    expected.view(12, width)[slots[slots >= 0]] = x[slots >= 0].to(dtype)
    backend.ops.write(field, slots, x)
    assert torch.equal(field, expected)
    read = backend.ops.read(field, slots, torch.ones(4, width))
    assert torch.equal(read, torch.where(slots[:, None] < 0, 1, x.to(dtype).float()))


def every_rounding():
    """Returns each e4m3 value, the points halfway between them, and those points' neighbours."""
    grid = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    middles = (grid[1:] + grid[:-1]) / 2
    rows = torch.stack([grid[:-1], middles, middles.nextafter(grid[1:]), middles.nextafter(grid[:-1])])
    rows = torch.cat([rows, torch.full((4, 2), 448.0)], 1)  # so that the block's scale is 1
    return torch.cat([rows, -rows / 1024, rows * 1.001, rows * 0], 1)[:, :-77].contiguous()


@cases((19,), (435,))
def test_an_fp8_store_rounds_as_torch_does(backend, width):
    x = every_rounding()[:, :width]

    def stored(ops, slots):
        cache = Scaled(torch.zeros(2, 3, width, dtype=FP8), torch.zeros(2, 3, cdiv(width, 128)))
        ops.store(cache, slots, x.clone(), None, None)
        return cache.values.view(torch.uint8), cache.scales

    for slots in ints([5, 0, 3, 2]), ints([1, -1, -1, 4]):
        values, scales = stored(backend.ops, slots)
        expected_values, expected_scales = stored(REFERENCE, slots)
        assert torch.equal(values, expected_values) and torch.equal(scales, expected_scales)
    assert scales[0, 1].tolist() == ([1, 2**-10, 2, 2**-22] if width > 128 else [2**-13])


@cases((5, 70), drawn=(st.integers(1, 20), st.integers(2, 70)))
def test_the_ops_of_hyper_connections(backend, rows, width):
    streams = torch.randn(rows, 4 * width + 5)[:, 5:].unflatten(1, (4, -1))
    update = torch.randn(rows, width)
    logits = torch.randn(rows, 24) * 3
    weight = torch.randn(width)
    backend.check(lambda ops, r: ops.collapse_streams(streams[r], logits[r, :4], 0.01), rows)
    backend.check(lambda ops, r: ops.mix_streams(streams[r], update[r], logits[r, 4:], 3, 0.01), rows)
    backend.check(lambda ops, r: ops.mix_streams(streams[r], update[r], logits[r, 4:], 20, 1e-6), rows)
    backend.check(lambda ops, r: ops.norm(streams[r], weight, 1e-6), rows)
