"""Tests what only the Triton backend has: its tiles, its sums across ranks, and its checksums."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvbaton.engine.distributed import group
from kvbaton.kernels import reference
from kvbaton.kernels.operands import Rotation
from kvbaton.kernels.quantization import FP8, dequantize_fp8, quantize_fp8
from kvbaton.kernels.triton.tiling import num_parts
from tests.kernels.backends import needs_triton, only_on
from tests.kernels.inputs import ints, paged, random_weight

pytestmark = [needs_triton, only_on("triton-bfloat16")]


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int8", "fp8", "fp4"])
def test_a_row_has_the_same_bits_at_every_place_of_every_tile(backend, kind):
    """The first matmul's inputs are cut into parts, and the second's are not."""
    ops = backend.ops
    gate_up = ops.pack(random_weight(kind, 64, 512), torch.randn(64))
    down = ops.pack(random_weight(kind, 70, 32))
    assert num_parts(1, 64, gate_up.steps) > 1
    assert num_parts(1, 70, down.steps) == 1
    row = torch.randn(1, 512)
    alone = ops.mlp(row, gate_up, down, None)
    for tile in ops.launch.tiling.matmul_tiles:
        tiled = backend.tiled(matmul_tiles=(tile,) * 3)
        for parity in 0, 1:
            x = torch.randn(tile.rows + 2, 512) * 100
            x[parity::2] = row
            assert (tiled.mlp(x, gate_up, down, None)[parity::2] == alone).all()


@pytest.mark.parametrize("value_width", [128, 24])
def test_zero_as_a_residual_only_rounds_the_result(backend, value_width):
    ops = backend.ops
    x = torch.randn(3, 2, 64)
    by_head = ops.pack(random_weight("bfloat16", 2, value_width, 64))
    joint = ops.pack(random_weight("fp8", 9, 2 * value_width))
    expected = ops.join_heads(x, by_head, joint, None).bfloat16()
    assert torch.equal(ops.join_heads(x, by_head, joint, ops.zero), expected)


def test_selection_in_slabs_of_rows(backend, monkeypatch):
    (keys,), count, rows = paged([40], 5, [9], torch.float32, 0)
    rows = rows(slice(None))
    rotation = Rotation(rows.positions, torch.randn(40, 6), interleaved=False)
    arguments = (torch.randn(count, 9, 9), torch.rand(count, 9), keys, rows, 0, 7, rotation)
    at_once = backend.ops.select(*arguments)
    monkeypatch.setattr("kvbaton.kernels.triton.paged.SCRATCH_BYTES", 1)
    assert torch.equal(backend.ops.select(*arguments), at_once)


@pytest.mark.parametrize("count", [1, 2, 3, 6, 8])
def test_parts_are_added_as_a_tree(backend, count):
    parts, residual = torch.randn(count, 2100).bfloat16(), torch.randn(2100)
    level = list(parts)
    while len(level) > 1:
        level = [sum(level[start : start + 2]) for start in range(0, len(level), 2)]
    assert torch.equal(backend.ops.add_parts(parts, residual), (level[0] + residual).bfloat16())


class ThreadAxis:
    def __init__(self, rank, sent, barrier):
        self.rank, self.size, self._sent, self._barrier = rank, len(sent), sent, barrier

    def _exchange(self, x, pick):
        self._sent[self.rank] = x
        self._barrier.wait()
        received = torch.cat([pick(each) for each in self._sent])
        self._barrier.wait()
        return received

    def all_gather(self, x):
        return self._exchange(x, lambda each: each)

    def even_all_to_all(self, rows):
        return self._exchange(rows, lambda each: each[self.rank][None])


@pytest.mark.parametrize(("num_shards", "parallel_sizes"), [(8, (2, 4, 8)), (12, (2, 3, 6))])
@pytest.mark.parametrize("gathered_bytes", [0, 1 << 20])
def test_a_sum_has_the_same_bits_on_any_number_of_ranks(
    backend, monkeypatch, num_shards, parallel_sizes, gathered_bytes
):
    monkeypatch.setattr(group, "_GATHERED_BYTES", gathered_bytes)
    parts, residual = torch.randn(num_shards, 5, 7).bfloat16(), torch.randn(5, 7)
    expected = backend.ops.add_parts(parts.flatten(1), residual.flatten()).view(5, 7)
    for size in 1, *parallel_sizes:
        sent, barrier = [None] * size, threading.Barrier(size, timeout=60)
        groups = [group.TensorParallelGroup(ThreadAxis(rank, sent, barrier), num_shards) for rank in range(size)]
        with ThreadPoolExecutor(size) as threads:
            sums = threads.map(lambda g, own: g.tree_sum(backend.ops, list(own), residual), groups, parts.chunk(size))
            assert all(torch.equal(each, expected) for each in sums)


def test_index_scores_ignore_the_rows_that_share_their_keys(backend):
    (keys,), count, rows = paged([70, 9, 150], 5, [128], FP8, 0)
    query, shares = torch.randn(count, 16, 128), torch.randn(count, 16)

    def scores(part):
        out = torch.zeros(len(query[part]), 160)
        backend.ops.paged.score(out, query[part], shares[part], keys, rows(part), 0, 0)
        return out.masked_fill(torch.arange(160) > rows(part).positions[:, None], 0)

    whole, rounded = scores(slice(14, 34)), dequantize_fp8(*quantize_fp8(query[33]))
    for row in range(16, 32, 3):
        assert torch.equal(scores(slice(row, row + 1))[0], whole[row - 14])
    visible = dequantize_fp8(*keys)[rows(slice(None)).tables[2]].flatten(0, 1)[:137]
    torch.testing.assert_close(whole[-1, :137], shares[33] @ (rounded @ visible.T).relu(), atol=1e-3, rtol=1e-4)


def test_attention_with_fewer_programs_than_segments(backend, monkeypatch):
    cache, count, rows = paged([300, 70], 5, [19, 4], torch.bfloat16, 0, last_rows=2)
    query = torch.randn(count, 3, 19), torch.randn(count, 3, 4)
    arguments = (query, cache, rows(slice(None)), 0, None, 0.1)
    looped = backend.tiled(most_split_rows=0).attend(*arguments)
    monkeypatch.setattr("kvbaton.kernels.triton.paged.SCRATCH_BYTES", 2 * 3 * looped.nbytes)
    assert torch.equal(backend.ops.attend(*arguments), looped)


def test_checksums(backend):
    pool, pages = torch.randint(256, (4, 8 * 2056), dtype=torch.uint8), ints([3, 0, 3])
    assert torch.equal(backend.ops.checksums(pool, pages).cpu(), reference.checksums(pool.cpu(), pages.cpu()))
