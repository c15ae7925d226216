"""Every backend selects keys and attends to them as the reference does."""

import torch
from hypothesis import strategies as st

from kvbaton.kernels.operands import Rotation, Rows
from kvbaton.kernels.quantization import FP8
from tests.kernels.backends import REFERENCE, as_selection, cases, in_both_types
from tests.kernels.inputs import CACHE_TYPES, ints, paged

# The sequences' lengths, the page size, the cache's type, and the first position that has a key.
DRAWN_CACHES = (
    st.lists(st.integers(2, 700), min_size=1, max_size=3),
    st.sampled_from([1, 5, 16]),
    CACHE_TYPES,
    st.integers(0, 1),
)


def rows_to_run(backend):
    """Returns how many of each sequence's last rows to run."""
    return 19 if backend.name == "cpu" else 2


@in_both_types
@cases(
    ([2, 9], 1, torch.float32, 1, 1, 1, 1),
    bfloat16=[([4200, 37], 16, torch.bfloat16, 0, 5, 37, 36), ([13, 140], 5, FP8, 1, 17, 150, 12)],
    drawn=(*DRAWN_CACHES, st.integers(1, 32), st.integers(1, 37) | st.just(150), st.integers(1, 60)),
)
def test_selection_breaks_ties_by_position(backend, lengths, page_size, dtype, first, heads, width, k):
    (keys,), count, rows = paged(lengths, page_size, [width], dtype, first, rows_to_run(backend))
    query = torch.randint(-2, 3, (count, heads, width)).float()
    weights = torch.randint(-2, 3, (count, heads)).float()

    def select(ops, r):
        selected = ops.select(query[r], weights[r], keys, rows(r), first, k)
        if ops is REFERENCE:
            selected = as_selection(backend.ops, selected, rows(r), page_size)
        return selected.masked_fill(torch.arange(k) > rows(r).positions[:, None] - first, -1)

    backend.check(select, count)
    if backend.name == "triton":
        in_rounds = backend.tiled(top_k_tile=16, index_rows=1, index_programs=1)
        assert torch.equal(select(in_rounds, slice(None)), select(REFERENCE, slice(None)))


@cases((False,), (True,))
def test_selection_rotates_its_queries(backend, interleaved):
    (keys,), count, rows = paged([40], 5, [9], torch.float32, 0, last_rows=3)
    rows = rows(slice(None))
    query = torch.randn(count, 9, 9)
    arguments = (torch.rand(count, 9), keys, rows, 0, 7, Rotation(rows.positions, torch.randn(40, 6), interleaved))
    expected = as_selection(backend.ops, REFERENCE.select(query, *arguments), rows, 5)
    assert torch.equal(backend.ops.select(query, *arguments), expected)


@in_both_types
@cases(
    ([150, 2, 67], 5, torch.float32, 1, 1, 1, 1, True, True),
    ([150, 2, 67], 5, FP8, 0, 17, 270, 6, True, True),
    ([150, 2, 67], 5, torch.bfloat16, 0, 3, 19, 40, False, True),
    bfloat16=[
        ([150, 2, 67], 5, torch.bfloat16, 1, 65, 70, 18, True, True),
        ([150, 2, 67], 5, FP8, 0, 5, 256, 16, True, True),
    ],
    drawn=(
        *DRAWN_CACHES,
        st.integers(1, 40),
        st.integers(1, 70) | st.just(270),
        st.integers(1, 40),
        st.booleans(),
        st.booleans(),
    ),
)
def test_attention(backend, lengths, page_size, dtype, first, heads, latent, rope, absorbed, sparse):
    cache, count, rows = paged(lengths, page_size, [latent, rope], dtype, first, rows_to_run(backend))
    q_latent = torch.randn(count, heads, latent * absorbed).bfloat16().float()
    q_rope = torch.randn(count, heads, rope).bfloat16().float()
    k = 70
    positions = REFERENCE.select(q_rope, torch.ones(count, heads), cache[1], rows(slice(None)), first, k)
    quarter_turns = torch.tensor([0.0, 1.0]).repeat_interleave(rope // 2).repeat(max(lengths), 1)  # round nothing

    def attend(ops, r, sparse=sparse):
        selected = as_selection(ops, positions[r], rows(r), page_size) if sparse else None
        rotation = Rotation(rows(r).positions, quarter_turns, interleaved=heads == 3) if rope % 2 == 0 else None
        return ops.attend((q_latent[r], q_rope[r].clone()), cache, rows(r), first, selected, 0.1, rotation)

    atol = 2e-5
    if backend.dtype == "bfloat16":  # a weight is off by at most 2**-8 of itself, and a value is at most 3
        atol = 1e-2 if backend.name == "triton" else 3 * 2**-8
    backend.check(attend, count, atol)
    sees_all = (rows(slice(None)).positions - first < k).nonzero()[:, 0]
    if len(sees_all):
        assert torch.equal(attend(backend.ops, sees_all, sparse=False), attend(backend.ops, sees_all, sparse=True))
    if backend.name == "triton":
        unsplit = backend.tiled(most_split_rows=0)
        assert torch.equal(attend(unsplit, slice(0, 2)), attend(backend.ops, slice(0, 2)))


@in_both_types
@cases(
    ([18, 3], torch.float32, 1, 5, True),
    bfloat16=[([67, 2, 130], FP8, 0, 20, True), ([66], torch.bfloat16, 1, 4, False), ([3], FP8, 0, 33, True)],
)
def test_attention_to_all_keys(backend, lengths, dtype, first, heads, absorbed):
    """The rows that share a GPU's tile end in different segments, and some are of another sequence."""
    cache, count, rows = paged(lengths, 5, [19, 4], dtype, first, last_rows=5)
    q_latent = torch.randn(count, heads, 19 * absorbed).bfloat16().float()
    q_rope = torch.randn(count, heads, 4).bfloat16().float()
    turns = torch.tensor([[0.0, 0, 1, 1], [1, 1, 0, 0], [-1, 0, 0, 1]]).repeat(max(lengths), 1)  # round nothing

    def attend(ops, r):
        rotation = Rotation(rows(r).positions, turns, interleaved=True)
        return ops.attend_to_all((q_latent[r], q_rope[r].clone()), cache, rows(r), first, 0.1, rotation)

    backend.check(attend, count, atol=3 * 2**-8 if backend.dtype == "bfloat16" else 2e-5)
    if backend.name == "triton":
        looped = backend.tiled(most_split_rows=0)
        alone = torch.cat([attend(looped, slice(row, row + 1)) for row in range(count)])
        assert torch.equal(attend(looped, slice(None)), alone)
        assert torch.equal(attend(backend.ops, slice(None)), alone)


@in_both_types
@cases((), bfloat16=[()])
def test_a_slots_padding_is_ignored(backend):
    cache, count, rows = paged([20], 5, [19, 4], torch.bfloat16, 0, last_rows=2)
    padded = [torch.nn.functional.pad(field, (0, -field.shape[2] % 16), value=torch.nan) for field in cache]
    query = torch.randn(count, 3, 19), torch.randn(count, 3, 4)

    def attend(fields):
        return backend.ops.attend(query, fields, rows(slice(None)), 0, None, 0.1)

    assert torch.equal(attend((padded[0][..., :19], padded[1][..., :4])), attend(cache))


def test_offsets_past_32_bits(backend):
    """Only the page that is used is ever touched."""
    ops = backend.ops
    field = torch.empty(3, 2**30 + 64, dtype=torch.bfloat16)[:, :32].unflatten(1, (2, 16))
    x = torch.randn(2, 16).bfloat16().float()
    slots = ints([4, 5])
    ops.write(field, slots, x)
    assert torch.equal(field[2].float(), x) and torch.equal(ops.read(field, slots), x)
    rows = Rows(ints([1]), ints([0]), ints([[2]]), 2)
    query = torch.randn(1, 3, 16)
    backend.check(lambda ops, _: ops.attend((query, query), (field, field), rows, 0, None, 0.1), 1)
    arguments = (query, torch.ones(1, 3), field, rows, 0, 1)
    assert torch.equal(ops.select(*arguments), as_selection(ops, REFERENCE.select(*arguments), rows, 2))
