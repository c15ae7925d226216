"""The CPU kernels behind DeepSeek-V4's layers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.kernels import load_backend
from tests.kernels import windowed
from tests.kernels.test_kernels import check, seeded, stored


@pytest.fixture(scope="module")
def pair():
    return load_backend("cpu", 1), load_backend("cpu", 2)


@seeded
@given(st.integers(1, 20), st.integers(2, 70))
def test_the_ops_of_hyper_connections_and_the_variants_of_others(pair, rows, width):
    torch.manual_seed(width)
    for case in windowed.rowwise_cases(rows, width):
        check(pair, case, rows)


@seeded
@given(st.sampled_from([1, 4, 5, 128]), st.integers(1, 2), st.integers(1, 40), st.integers(1, 300))
def test_compression(pair, ratio, overlap, width, length):
    torch.manual_seed(length)
    windowed.check_compression(pair, ratio, overlap, width, length)


@seeded
@given(
    stored,
    st.integers(1, 40),
    st.integers(1, 70) | st.just(448),
    st.integers(1, 64),
    st.sampled_from([None, "all", "selected"]),
    st.sampled_from([1, 7, 128]),
    st.integers(2, 400),
)
def test_windowed_attention(pair, dtype, heads, latent, rope, entries, size, length):
    torch.manual_seed(length)
    windowed.check_attention(pair, dtype, heads, latent, rope, entries, size, length)
