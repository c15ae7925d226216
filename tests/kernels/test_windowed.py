"""Every backend compresses tokens into entries, and attends to a window, as DeepSeek-V4 needs."""

import random

import torch
from hypothesis import strategies as st

from kvbaton.kernels.operands import Entries, Rows, Scaled, Snapshots, Window
from kvbaton.kernels.quantization import FP8
from kvbaton.rounding import cdiv
from tests.kernels.backends import REFERENCE, cases, in_both_types
from tests.kernels.inputs import CACHE_TYPES, ints


@cases(
    (4, 2, 19, 37),
    (16, 1, 130, 37),
    drawn=(st.sampled_from([1, 4, 5, 128]), st.integers(1, 2), st.integers(1, 40), st.integers(1, 300)),
)
def test_compression(backend, ratio, overlap, width, length):
    """Any chunks give the same bits, and those are close to one softmax over each entry's tokens."""
    x, bias = torch.randn(length, 2 * overlap * width) * 3, torch.randn(ratio, overlap * width)

    def run(ops, cuts):
        field, out = torch.full((2, 2, overlap * 3 * width), torch.nan), []
        for start, stop in zip([0, *cuts], [*cuts, length], strict=True):
            positions = torch.arange(start, stop).int()
            starts, slots = torch.full_like(positions, start), torch.where(positions >= stop - 4, positions % 4, -1)
            snapshots = Snapshots(field, torch.full_like(positions, (start - 1) % 4 if start else -1), slots, overlap)
            out.append(ops.compress(x[start:stop], bias, snapshots, positions, starts))
        return torch.cat(out), field[(length - 1) % 4 // 2, (length - 1) % 2]

    values, scores = x.view(length, 2, overlap, width).unbind(1)
    scores = scores + bias.view(ratio, overlap, width)[torch.arange(length) % ratio]
    expected = torch.zeros(length, width)
    for last in range(ratio - 1, length, ratio):
        tokens = torch.arange(max(0, last + 1 - overlap * ratio), last + 1)
        parts = overlap - 1 - (last - tokens) // ratio
        expected[last] = (scores[tokens, parts].softmax(0) * values[tokens, parts]).sum(0)
    cuts = sorted(random.Random(length).sample(range(1, length), min(6, length - 1)))
    for ops in [backend.ops, *backend.twins]:
        whole = run(ops, [])
        torch.testing.assert_close(whole[0], expected, atol=2e-5, rtol=1e-5)
        assert all(map(torch.equal, whole, run(ops, cuts)))


def _stored(keys, slots, shape, dtype, rope):
    """Returns a cache that has the keys in those slots, and NaN everywhere else."""

    def field(width, dtype):
        return torch.full((*shape, width), torch.nan).to(dtype)

    latent = keys.shape[1] - rope
    latents = field(latent, dtype)
    if dtype == FP8:
        latents = Scaled(latents, field(cdiv(latent, 128), torch.float32))
    ropes = field(rope, torch.bfloat16 if dtype == FP8 else dtype)
    REFERENCE.store(latents, slots, keys[:, :latent], None, None)
    REFERENCE.write(ropes, slots, keys[:, latent:])
    return latents, ropes


@in_both_types
@cases(
    (torch.float32, 3, 5, 2, None, 50, 75),
    (FP8, 17, 140, 40, "selected", 50, 75),
    bfloat16=[(torch.bfloat16, 5, 70, 18, "all", 50, 75)],
    drawn=(
        CACHE_TYPES,
        st.integers(1, 40),
        st.integers(1, 70) | st.just(448),
        st.integers(1, 64),
        st.sampled_from([None, "all", "selected"]),
        st.sampled_from([1, 7, 128]),
        st.integers(2, 400),
    ),
)
def test_windowed_attention(backend, dtype, heads, latent, rope, kind, size, length):
    """A span's last rows get the same bits from a later start, when the keys between are in the ring instead."""
    atol = 2e-5
    if backend.dtype == "bfloat16":
        atol = 2e-2 if backend.name == "triton" else 4 * 2**-8
        if dtype == torch.float32:  # the tolerance is for keys that need no rounding
            dtype = torch.bfloat16
    num_rows = 9 if backend.name == "cpu" else 4
    page_size, ring_size, first = 64, min(64, size + 3), length % 2
    num_rows, tables = min(num_rows, length - first), torch.randperm(cdiv(length, 64) + 1).int()[None]
    keys, pooled = torch.randn(length, latent + rope), torch.randn(length // 4, latent + rope)
    query, sinks = torch.randn(length, heads, latent + rope).bfloat16().float(), torch.randn(heads) * 3
    numbers = torch.arange(len(pooled))
    entry_cache = _stored(pooled, tables[0, numbers // 16] * 16 + numbers % 16, (tables.numel(), 16), dtype, rope)
    last = (torch.arange(length).int() + 1) // 4 - 1
    selected = torch.zeros(length, 5, dtype=torch.int32)
    for row, count in enumerate((last + 1).tolist()):
        selected[row, :count] = torch.randperm(count)[:5].sort().values

    def run(ops, start):
        old, new = torch.arange(max(first, start - size), start), torch.arange(start, length).int()
        ring_slots = tables[0, old // page_size] * ring_size + old % page_size % ring_size
        ring = _stored(keys[old], ring_slots, (tables.numel(), ring_size), dtype, rope)
        fresh = _stored(keys[new], new - start, (len(new), 1), dtype, rope)
        window = Window(ring, fresh, ints([start] * len(new)), size, first, page_size)
        picked = selected if ops.pool_is_on_host else tables[0, selected // 16] * 16 + selected % 16
        entries = kind and Entries(entry_cache, last[new], picked[new] if kind == "selected" else None)
        return ops.attend_window(query[new], window, entries, Rows(new, new * 0, tables, length), sinks, 0.1)

    start = length - num_rows
    whole = run(backend.ops, start)
    torch.testing.assert_close(whole, run(REFERENCE, start), atol=atol, rtol=1e-5)
    twins = [backend.tiled(most_split_rows=0)] if backend.name == "triton" else backend.twins
    for ops in [backend.ops, *twins]:
        for skipped in {num_rows // 2, num_rows - 1}:
            assert torch.equal(run(ops, start + skipped), whole[skipped:])
