"""Every backend samples the reference's tokens."""

import numpy as np
import torch
from hypothesis import strategies as st

from kvbaton.kernels.operands import SamplingInputs
from tests.kernels.backends import REFERENCE, cases, only_on

# Each is a temperature, top-k, top-p and min-p.
FILTERS = [
    [0, 0, 1, 0],
    [1, 0, 1, 0],
    [2, 7, 1, 0],
    [0.3, 10**6, 0.9, 0],
    [2, 0, 1e-6, 0],
    [2, 40, 0.5, 0.05],
    [1e-30, 1, 0.5, 0],
    [9, 0, 0.3, 0],
    [9, 0, 1, 0.8],
    [1, 0, 1, 1],
]


def tied_logits(rows, vocab_size):
    logits = (torch.randn(rows, vocab_size) * 16).round() / 8
    logits[:, 1::5] = -torch.inf
    return logits


@cases((1,), (2100,))
def test_each_filter(backend, vocab_size):
    logits = tied_logits(10, vocab_size)
    filters = torch.tensor(FILTERS)
    counters = torch.stack([torch.randint(-(2**63), 2**63 - 1, (10,)), torch.arange(10)], 1)

    def sample(ops, r):
        return ops.sample(logits[r], SamplingInputs(filters[r], counters[r]))

    def kept(ops):
        return (logits[1:] >= ops.lowest_kept(logits[1:], filters[1:])[:, None]) & logits[1:].isfinite()

    backend.check(sample, 10)
    instances = [backend.ops]
    if backend.name == "triton" and vocab_size > 1:
        # With these blocks, some rows' cut-offs are among the shortlists and some are not.
        instances.append(backend.tiled(logits_block=1024, shortlist=16))
        assert torch.equal(sample(instances[-1], slice(None)), sample(REFERENCE, slice(None)))
    for ops in instances:
        assert torch.equal(kept(ops), kept(REFERENCE))
    logits[:5] = torch.nan
    logits[5:8, 0] = torch.nan
    logits[8:, 0] = torch.inf
    with np.errstate(invalid="ignore"):
        assert set(sample(instances[-1], slice(None)).tolist()) <= set(range(vocab_size))


@only_on("cpu-float32")
@cases(
    drawn=(
        st.integers(1, 3000),
        st.tuples(
            st.sampled_from([0, 0.3, 1, 2]),
            st.sampled_from([0, 1, 7, 10**6]),
            st.sampled_from([1, 0.9, 1e-6]),
            st.sampled_from([0, 0.05, 1]),
        ),
        st.integers(-(2**63), 2**63 - 1),
    )
)
def test_any_mix_of_filters(backend, vocab_size, row_filters, seed):
    logits = tied_logits(30, vocab_size)
    filters = torch.tensor([row_filters] * 30, dtype=torch.float32)
    counters = torch.tensor([[seed, position] for position in range(30)])
    backend.check(lambda ops, r: ops.sample(logits[r], SamplingInputs(filters[r], counters[r])), 30)


def test_finite_rows(backend):
    # Triton's op adds up a row, so it calls one whose sum overflows infinite.
    logits = torch.full((5, 37), 3e36 if backend.name == "triton" else 3e38)
    logits[1, 36], logits[2, 0], logits[3, 20] = torch.nan, torch.inf, -torch.inf
    assert backend.ops.finite_rows(logits).tolist() == [1, 0, 0, 0, 1]


@only_on("cpu-float32")
def test_samples_follow_the_softmax(backend):
    draws = 40_000
    logits = torch.tensor([2.0, 1.0, 0.0, -1.0, -3.0])
    counters = torch.stack([torch.arange(draws) % 200, torch.arange(draws) // 200], 1)
    filters = torch.tensor([[0.8, 0, 1, 0]]).repeat(draws, 1)
    counts = backend.ops.sample(logits.repeat(draws, 1), SamplingInputs(filters, counters)).bincount(minlength=5)
    expected = (logits / 0.8).softmax(0) * draws
    assert ((counts - expected) ** 2 / expected).sum() < 18.5  # chi-squared, 4 degrees of freedom, p = 0.001
