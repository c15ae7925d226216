"""`--cpu-products bfloat16`, given inputs that need no rounding, so that the reference still applies."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.kernels import load_backend
from tests.kernels import windowed
from tests.kernels.test_kernels import REFERENCE, caches, check, paged, seeded, stored


@pytest.fixture(scope="module")
def backends():
    return [load_backend("cpu", threads, "cpu", "bfloat16") for threads in (1, 2)]


def rounded(*shape):
    return torch.randn(shape).bfloat16().float()


@seeded
@given(st.integers(1, 130), st.integers(1, 3), st.integers(1, 100), st.integers(1, 90))
def test_linear(backends, rows, heads, outputs, inputs):
    torch.manual_seed(rows)
    weight = (torch.randn(heads, outputs, inputs) / math.sqrt(inputs)).bfloat16()
    weight[:, : outputs // 2, : inputs // 3] = 0
    x = rounded(rows, heads, inputs + 1)
    x[..., inputs] = torch.nan  # which an odd last input must not be paired with
    check(backends, lambda ops, r: ops.linear(x[r, :, :inputs], ops.pack(weight)), rows)


def test_activations_are_rounded_to_nearest_unless_the_weights_are_float32(backends):
    ops, x = backends[1], torch.randn(3, 41)
    assert torch.equal(ops.linear(x, ops.pack(torch.eye(41).bfloat16())), x.bfloat16().float())
    assert torch.equal(ops.linear(x, ops.pack(torch.eye(41))), x)


@seeded
@given(*caches, st.integers(1, 40), st.integers(1, 70) | st.just(270), st.integers(1, 40), st.booleans(), st.booleans())
def test_attention(backends, lengths, page_size, dtype, first, heads, latent, rope, absorbed, sparse):
    """Each weight of the softmax is rounded by at most 2**-8 of itself, and the values are at most 3."""
    torch.manual_seed(latent)
    cache, count, rows = paged(lengths, page_size, [latent, rope], dtype, first)
    q_latent, q_rope = rounded(count, heads, latent * absorbed), rounded(count, heads, rope)
    selected = REFERENCE.select(q_rope, torch.ones(count, heads), cache[1], rows(slice(None)), first, 41)

    def attend(ops, r):
        return ops.attend((q_latent[r], q_rope[r]), cache, rows(r), first, selected[r] if sparse else None, 0.1)

    check(backends, attend, count, atol=3 * 2**-8)


@seeded
@given(
    stored.filter(lambda dtype: dtype != torch.float32),
    st.integers(1, 40),
    st.integers(1, 70) | st.just(448),
    st.integers(1, 64),
    st.sampled_from([None, "all", "selected"]),
    st.sampled_from([1, 7, 128]),
    st.integers(2, 400),
)
def test_windowed_attention(backends, dtype, heads, latent, rope, entries, size, length):
    torch.manual_seed(length)
    windowed.check_attention(backends, dtype, heads, latent, rope, entries, size, length, atol=4 * 2**-8)
