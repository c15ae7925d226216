"""The quick part of `make gpu-simulate`: the allocator's model, two shipped workers, and planted faults."""

import random
from collections import deque
from functools import cache
from itertools import pairwise

import pytest
import torch

from gpu_checks.allocator import CachingAllocator
from gpu_checks.deployments import gpu_files, shipped_worker, worker_flags
from gpu_checks.meta_memory import META, MetaMemory
from kvbaton.cli.dry_run import describe_worker
from kvbaton.engine.distributed import even_exchange
from kvbaton.engine.gpu_memory import NCCL_BYTES
from tests.kernels.backends import needs_triton

MIB = 1 << 20
PREFILL = ("deepseek-v3.2-h100", "--pp-size 16")
DECODE = ("deepseek-v3.2-h100", "--dp-size 32")
H100_FREE_BYTES = 84_400_000_000  # more than the config's 80 GB, so a fault must show even with the whole card
worker_of = cache(shipped_worker)


@pytest.mark.parametrize(("size", "segment"), [(1, 2), (MIB, 2), (MIB + 1, 20), (10 * MIB, 10), (11 * MIB, 12)])
def test_a_segment_has_torchs_size(size, segment):
    allocator = CachingAllocator(capacity=1 << 30)
    allocator.allocate(size)
    assert allocator.reserved == segment * MIB


def test_a_small_tensor_keeps_a_freed_segment_from_a_larger_one():
    allocator = CachingAllocator(capacity=150 * MIB)
    allocator.free(allocator.allocate(100 * MIB))
    small = allocator.allocate(2 * MIB)
    allocator.free(allocator.allocate(100 * MIB))
    assert allocator.peak == 200 * MIB
    allocator.free(small)
    allocator.allocate(120 * MIB)
    assert allocator.reserved == 120 * MIB


def test_graphs_share_their_memory_and_keep_it():
    allocator = CachingAllocator(capacity=1 << 30)
    for _ in range(2):
        with allocator.capturing():
            allocator.free(allocator.allocate(30 * MIB))
    allocator.empty_cache()
    allocator.allocate(30 * MIB)
    assert allocator.reserved == 60 * MIB


def test_blocks_never_overlap_and_all_come_back():
    allocator, rng, blocks = CachingAllocator(capacity=1 << 28), random.Random(0), []
    for _ in range(2000):
        if blocks and rng.random() < 0.45:
            allocator.free(blocks.pop(rng.randrange(len(blocks))))
        else:
            blocks.append(allocator.allocate(int(2 ** rng.uniform(0, 26))))
    blocks.sort(key=lambda block: block.address)
    assert all(first.address + first.size <= second.address for first, second in pairwise(blocks))
    for block in blocks:
        allocator.free(block)
    assert allocator.allocated == allocator.held == 0


def test_a_meta_tensor_has_its_block_until_its_last_view_dies():
    allocator = CachingAllocator(capacity=1 << 30)
    with MetaMemory(allocator):
        for _ in range(2):  # the second time, the sum's layout is remembered
            row = (torch.zeros(2, 1024).to(META) + 1).mul_(2)[0]
            assert allocator.allocated == 8192
            del row
            assert allocator.allocated == 0


@needs_triton
@pytest.mark.parametrize("names", [PREFILL, DECODE], ids=" ".join)
def test_the_worker_fits_its_card_and_the_dry_run_agrees(names):
    from gpu_checks.memory import failures, simulate_worker

    assert names[0] in gpu_files() and names[1] in worker_flags(names[0])
    worker = worker_of(*names)
    ranks = list(simulate_worker(worker))
    assert [text for rank in ranks for text in failures(worker, rank)] == []
    report = describe_worker(worker.options, worker.config, worker.card_bytes)
    printed = float(report.partition("peak per rank")[2].split()[0])
    assert 0 <= printed - max(rank.peak for rank in ranks) / 1e9 <= 2 and "to spare" in report


@needs_triton
def test_a_loader_that_copies_a_layers_experts_does_not_fit(monkeypatch):
    from gpu_checks.meta_rank import Headers, meta_rank
    from kvbaton.kernels.triton.linear import LinearOps

    def copied(self, tensor, multiple=1):
        return tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] + -tensor.shape[-1] % multiple, device=META)

    def loading_peak():
        allocator = CachingAllocator(H100_FREE_BYTES - NCCL_BYTES)
        with meta_rank(worker_of(*PREFILL).config, 15, H100_FREE_BYTES, allocator, Headers(deque(), [])):
            return allocator.peak

    assert loading_peak() < H100_FREE_BYTES - NCCL_BYTES
    monkeypatch.setattr(LinearOps, "_padded", copied)
    assert loading_peak() > H100_FREE_BYTES - NCCL_BYTES


@needs_triton
def test_loading_v4s_hashed_layers_reads_nothing_back_from_the_device():
    from gpu_checks.meta_rank import Headers, meta_rank

    config = worker_of("deepseek-v4-pro-h100", "--pp-size 16").config
    allocator = CachingAllocator(H100_FREE_BYTES - NCCL_BYTES)
    with meta_rank(config, 0, H100_FREE_BYTES, allocator, Headers(None, [])):
        assert config.stage_weight_bytes(config.stages[0]) < allocator.peak < H100_FREE_BYTES - NCCL_BYTES


@needs_triton
def test_an_exchange_of_all_rows_at_once_does_not_fit(monkeypatch):
    from gpu_checks.memory import failures, simulate_worker

    monkeypatch.setattr(even_exchange, "ROUND_ROWS", 1 << 40)
    worker = worker_of(*DECODE)
    (rank,) = simulate_worker(worker)
    assert rank.peak > H100_FREE_BYTES and "GB short" in failures(worker, rank)[0]


def test_the_dry_run_says_when_the_largest_step_would_not_fit():
    worker = worker_of(DECODE[0], f"{DECODE[1]} --mem-fraction-static 0.95")
    assert "too much, so lower --mem-fraction-static" in describe_worker(worker.options, worker.config, 80 * 10**9)
