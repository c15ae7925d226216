"""Every backend picks candidate blocks, selects among them, and gates Engram's value, as DeepSeek-V4.1 needs."""

import pytest
import torch
from hypothesis import strategies as st

from kvbaton.kernels.operands import Candidates, Rows, Scaled
from kvbaton.kernels.quantization import FP8
from tests.kernels.backends import REFERENCE, as_selection, cases, in_both_types, only_on
from tests.kernels.inputs import CACHE_TYPES, ints, paged


def best_among_the_best_blocks(picking, selecting, size, num_blocks, k):
    """Takes two lists of a row's scores. Python's sort is stable, so ties go to the earlier one."""
    *earlier, newest = [range(start, min(start + size, len(picking))) for start in range(0, len(picking), size)]
    blocks = [*sorted(earlier, key=lambda block: -max(picking[i] for i in block))[: num_blocks - 1], newest]
    candidates = sorted(i for block in blocks for i in block)
    return sorted(sorted(candidates, key=lambda i: -selecting[i])[:k])


@in_both_types
@cases(
    (torch.float32, 3, 14, 3, 4, 5, (2, 13, 50)),
    (FP8, 17, 130, 8, 20, 33, (300,)),
    (torch.bfloat16, 2, 5, 4, 1, 1, (9,)),
    bfloat16=[(torch.bfloat16, 5, 32, 2, 3, 4, (31,))],
    drawn=(
        CACHE_TYPES,
        st.integers(1, 40),
        st.integers(1, 140),
        st.integers(1, 9),
        st.integers(1, 40),
        st.integers(1, 50),
        st.lists(st.integers(1, 600), min_size=1, max_size=3),
    ),
)
def test_one_query_picks_blocks_and_another_selects_among_them(backend, dtype, heads, width, size, blocks, k, lengths):
    """Keys and queries are small whole numbers, so that scores are exact, and tie."""
    page_size = 2 * size
    (keys,), count, rows_of = paged(lengths, page_size, [width], dtype, 0, 40 if backend.name == "cpu" else 3)
    queries = torch.randint(-2, 3, (2, count, heads, width)).float()
    weights = torch.randint(-1, 3, (2, count, heads)).float()
    rows = rows_of(slice(None))
    plain_keys = keys.values.float() * keys.scales.repeat_interleave(128, 2)[..., :width] if dtype == FP8 else keys
    expected = torch.zeros(count, k, dtype=torch.int32)
    is_specified = torch.zeros(count, k, dtype=torch.bool)
    for row, position in enumerate(rows.positions.tolist()):
        visible = plain_keys[rows.tables[rows.sequences[row]]].flatten(0, 1)[: position + 1].float()
        scores = (weights[:, row, None] @ (queries[:, row] @ visible.T).relu())[:, 0].tolist()
        best = best_among_the_best_blocks(*scores, size, blocks, k)
        expected[row, : len(best)] = ints(best)
        is_specified[row, : len(best)] = True

    def run(ops, r):
        picked = ops.pick_blocks(queries[0, r], weights[0, r], keys, rows_of(r), size, blocks)
        selected = ops.select_among(queries[1, r], weights[1, r], keys, rows_of(r), Candidates(picked, size), k)
        return selected * is_specified[r]

    backend.check(run, count, atol=0, expected=as_selection(backend.ops, expected, rows, page_size) * is_specified)


def test_a_row_that_sees_no_key_reads_none(backend):
    """The first token of a layer whose entries stand for two tokens is such a row."""
    keys, query = torch.randn(1, 4, 16), torch.randn(2, 2, 16)
    rows = Rows(ints([-1, 0]), ints([0, 0]), ints([[0]]), context=4)
    picked = backend.ops.pick_blocks(query, query[..., 0].contiguous(), keys, rows, 2, 1)
    selected = backend.ops.select_among(query, query[..., 0].contiguous(), keys, rows, Candidates(picked, 2), 1)
    assert selected[1].tolist() == [0]


@only_on("cpu-float32")
@pytest.mark.parametrize("width", [14, 128])
def test_integer_keys_get_the_scores_that_a_plain_selection_gives_them(backend, width):
    """A query's best k keys lie in its own best k blocks, or in the newest."""
    ops, length, count, k = backend.ops, 700, 70, 20
    keys = Scaled(torch.zeros(44, 16, 128, dtype=torch.int8)[..., :width], torch.zeros(44, 16, 2))
    tables = torch.randperm(44).int()[None]
    positions = torch.arange(length).int()
    ops.store(keys, tables[0, positions // 16] * 16 + positions % 16, torch.randn(length, width), None, None)
    rows = Rows(positions[9::10].contiguous(), ints([0] * count), tables, length)
    query, weights = torch.randn(count, 24, width), torch.randn(count, 24)
    plain = ops.select(query, weights, keys, rows, 0, k)[1:]
    for num_blocks, is_same in (k + 1, True), (k // 2, False):
        among = Candidates(ops.pick_blocks(query, weights, keys, rows, 8, num_blocks), 8)
        assert torch.equal(ops.select_among(query, weights, keys, rows, among, k)[1:], plain) == is_same
    assert torch.equal(among.blocks[8:], REFERENCE.pick_blocks(query, weights, keys, rows, 8, num_blocks)[8:])


@cases((3, 4, 52), (2, 4, 5120), drawn=(st.integers(1, 9), st.integers(1, 4), st.integers(1, 100)))
def test_the_gated_sum(backend, rows, count, width):
    streams, weight = torch.randn(rows, count, width) * 3, torch.randn(count, width)
    projected = torch.randn(rows, count + 1, width)
    keys, value = projected[:, :count], projected[:, count]
    keys[0, 0] = 0  # its match is the least, and counts as positive
    normed = [torch.nn.functional.rms_norm(x.double(), [width], eps=1e-20) for x in (streams, keys)]
    match = (normed[0] * normed[1] * weight).sum(2, keepdim=True) / width**0.5 + 0.0
    expected = streams + match.abs().clamp(min=1e-6).sqrt().copysign(match).sigmoid() * value[:, None]
    backend.check(
        lambda ops, r: ops.add_gated(streams[r], keys[r], value[r], weight, 1e-20), rows, expected=expected.float()
    )
