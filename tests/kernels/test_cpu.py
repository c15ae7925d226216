"""Tests what only the CPU backend has: its packing, screening, sharing of work and captures."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.kernels import load_backend
from kvbaton.kernels.cpu.panels import SQUEEZES
from kvbaton.kernels.operands import Rows
from kvbaton.kernels.quantization import dequantize_fp4
from tests.kernels.backends import open_backend, seeded
from tests.kernels.inputs import ints, paged, random_weight


def cpu(dtype="float32"):
    return open_backend("cpu", dtype)


@seeded
@given(st.integers(1, 110), st.integers(1, 70), st.integers(1, 9))
def test_mxfp4_weights_stay_narrow_and_give_the_bits_of_float32_ones(rows, outputs, blocks):
    torch.manual_seed(outputs)
    ops = cpu().ops
    weight = random_weight("fp4", 2, outputs, 32 * blocks)
    x = torch.randn(rows, 2, 32 * blocks)
    cpu().check(lambda ops, r: ops.linear(x[r], ops.pack(weight)), rows)
    narrow = ops.pack(weight)
    wide = ops.pack(dequantize_fp4(weight.values, weight.scales))
    assert torch.equal(ops.linear(x, narrow), ops.linear(x, wide))
    assert narrow.data.nbytes <= 2 * (outputs + 31) * 17 * blocks


def test_activations_are_rounded_to_nearest_unless_the_weights_are_float32():
    ops = cpu("bfloat16").ops
    x = torch.randn(3, 41)
    assert torch.equal(ops.linear(x, ops.pack(torch.eye(41).bfloat16())), x.bfloat16().float())
    assert torch.equal(ops.linear(x, ops.pack(torch.eye(41))), x)


@seeded
@given(st.integers(1, 20), st.integers(2, 70))
def test_swiglu_of_large_values(rows, width):
    torch.manual_seed(width)
    x = torch.randn(rows, 2 * width) * 30
    cpu().check(lambda ops, r: ops.swiglu(x[r]), rows)


@pytest.mark.parametrize("rows", [1, 30])
def test_every_bfloat16_weight_is_kept_whether_or_not_its_panel_is_squeezed(rows):
    """The panels span from one size to twenty, with zeros of both signs, so some just fit and some just do not."""
    torch.manual_seed(0)
    ops, spans = cpu().ops, torch.arange(1, 21).repeat_interleave(32)[:, None]
    sizes = torch.randint(1, 100, (20, 1)).repeat_interleave(32, 0) + torch.randint(1000, (640, 301)) % spans
    bits = (sizes << 8 | torch.randint(256, sizes.shape)) * (torch.rand(sizes.shape) < 0.9)
    weight = (bits - 0x8000 * torch.randint(2, sizes.shape)).short().view(torch.bfloat16)
    packed, inputs = ops.pack(weight), torch.eye(301)
    assert torch.equal(torch.cat([ops.linear(x, packed) for x in inputs.split(rows)]), weight.float().T)
    assert (packed.data.nbytes < 0.9 * weight.nbytes) == SQUEEZES


def test_packing_drops_zero_blocks():
    assert cpu().ops.pack(torch.eye(512)).data.numel() <= 512 * 32


@seeded
@given(
    st.integers(16, 64),
    st.sampled_from([3, 128, 193]),
    st.sampled_from([1, 1e-3, 1e-5, 1e-7]),
    st.sampled_from([1, 1e-25, 1e15]),
    st.integers(1, 400),
)
def test_screening_selects_what_float32_scores_would(heads, width, spread, size, k):
    """The keys may be too alike for int16 to tell apart, or too small or large for their lengths to be squared."""
    torch.manual_seed(k)
    ops, count = cpu().ops, 600
    keys = (torch.randn(width) + spread * torch.randn(count, width)) * size
    keys[k] *= 3
    query, weights = torch.randn(1, heads, width), torch.randn(1, heads)
    dots = ops.linear(query[0], ops.pack(keys))  # the same chains of float32 as an exact score has
    scores = ops.linear(weights, ops.pack(dots.relu().T.contiguous()))[0]
    expected = scores.sort(descending=True, stable=True).indices[:k].sort().values
    rows = Rows(ints([count - 1]), ints([0]), ints([[0]]), count)
    assert ops.select(query, weights, keys[None], rows, 0, k)[0].tolist() == expected.tolist()


def test_selection_in_groups_of_rows():
    (keys,), count, rows = paged([90, 70, 300, 50], 16, [8], torch.bfloat16, 0)
    query, weights = torch.randint(-2, 3, (count, 3, 8)).float(), torch.ones(count, 3)
    cpu().check(lambda ops, r: ops.select(query[r], weights[r], keys, rows(r)._replace(context=2**15), 0, 9), count)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_attention_is_the_same_however_it_is_shared_out_and_whatever_later_keys_hold(dtype):
    torch.manual_seed(0)
    ops, count, length = load_backend("cpu", 2, "cpu", dtype), 200, 333
    cache = [torch.randn(1, length, width).bfloat16() for width in (193, 65)]
    query = [torch.randn(count, 9, width) for width in (193, 65)]
    rows = Rows(torch.arange(length - count, length).int(), torch.zeros(count).int(), ints([[0]]), length)
    whole = ops.attend(query, cache, rows, 0, None, 0.1)
    cache[0][0, 301:] = torch.nan
    for threads in 64, 3, 2:
        ops._launcher.threads = threads  # which decides the tasks. Two threads still run them
        for part in slice(0, 200), slice(5, 6), slice(166, 171):
            out = ops.attend([half[part] for half in query], cache, rows.only(part), 0, None, 0.1)
            is_clean = rows.positions[part] < 301
            assert torch.equal(out[is_clean], whole[part][is_clean])
            assert out[~is_clean].isnan().all()


def test_a_capture_follows_its_inputs_and_keeps_its_results():
    ops, x, weight = cpu().ops, torch.randn(3, 40), torch.randn(40)
    matrix = ops.pack(torch.randn(80, 40))

    def block():
        return ops.norm(ops.swiglu(ops.linear(ops.norm(x, weight, 1e-6), matrix)), weight, 1e-6)

    replay, other = ops.capture(block), ops.capture(lambda: ops.swiglu(ops.linear(x, matrix)))
    before, expected = replay(), block()
    x += 1
    other()
    assert torch.equal(before, expected)
    assert torch.equal(replay(), block())
    assert not torch.equal(before, block())


def test_captured_launches_by_rows_wait_for_rows_that_another_task_writes():
    """The norms would form one chain, but the second reads the first's rows from further on."""
    ops = load_backend("cpu", 2)
    x, weight, between = torch.randn(40, 64), torch.randn(64), torch.empty(43, 64)

    def forward():
        ops.norm(x, weight, 1e-6, out=between[:40])
        return ops.norm(between[3:], weight, 1e-6)

    replay = ops.capture(forward)
    between.fill_(1)
    assert torch.equal(replay(), forward())
