"""Transports and tiers on a pool that the host reaches only by copies. Host memory stands in for the device's."""

import queue

import numpy as np
import pytest
import torch

from kvbaton.engine.cache.pool import DeviceMemory
from kvbaton.kernels import reference
from kvbaton.transport.base import Range, page_checksums
from kvbaton.transport.storage.stores import FolderStore
from kvbaton.transport.storage.tiers import HostTier, StoreTier
from kvbaton.transport.tcp import TcpTransport


def device_pool(seed):
    data = torch.randint(256, (6, 192), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return data, DeviceMemory(data, reference)


def loaded(tier, entries):
    reports = queue.SimpleQueue()
    tier.load(entries, report=reports.put)
    return [reports.get(timeout=5) for _ in entries]


def test_tcp_writes_between_device_pools_and_their_checksums_see_place_and_label():
    (source, near), (target, far) = device_pool(0), device_pool(1)
    untouched, ends = (
        target[0].clone(),
        [TcpTransport(pool, "127.0.0.1", "127.0.0.1", timeout_s=3) for pool in (near, far)],
    )
    ends[0].write(ends[1].descriptor, [Range(192, 3 * 192, 192)]).result(5)
    for end in ends:
        end.close()
    assert torch.equal(target[3], source[1]) and torch.equal(target[0], untouched)
    sent = page_checksums(near, [1], [b"a"])
    assert sent == page_checksums(far, [3], [b"a"]) != page_checksums(far, [3], [b"b"])
    target[3] = target[3].roll(8)
    assert sent != page_checksums(far, [3], [b"a"])


@pytest.mark.parametrize("on_device", [True, False])
def test_the_host_tier_keeps_the_newest_pages_and_rejects_a_damaged_one(on_device):
    data, pool = device_pool(0)
    before, tier = data.clone(), HostTier(pool if on_device else data.numpy(), 2 * 192 + 100)
    tier.save([(0, b"a"), (1, b"b"), (2, b"c")])
    assert loaded(tier, [(4, b"c"), (5, b"b"), (3, b"a")]) == [True, True, False]
    assert torch.equal(data[3:], before[[3, 2, 1]])
    tier._slots[:, 7] ^= 1
    assert loaded(tier, [(4, b"c")]) == [False]
    assert tier.counts["rejected"] == 1


def test_a_device_pool_stores_the_same_objects_as_a_host_pool(tmp_path):
    (data, pool), host, store = device_pool(0), np.zeros((2, 192), np.uint8), FolderStore(tmp_path, 10**6)
    tier = StoreTier(pool, store, pages_per_step=1)
    tier.save([(4, b"a")]).result(5)
    tier.flush(5)
    assert loaded(StoreTier(host, store, 1), [(1, b"a")]) == loaded(tier, [(0, b"a")]) == [True]
    assert host[1].tobytes() == data[4].numpy().tobytes() == data[0].numpy().tobytes()


def test_a_device_pool_clears_parts_of_a_page_and_sums_one_that_is_too_large_for_a_launch(monkeypatch):
    monkeypatch.setattr("kvbaton.engine.cache.pool._MAX_SUMMED_BYTES", 64)
    data, pool = device_pool(0)
    data[1], data[2] = data[0], data[0].roll(64)
    first, same, with_its_pieces_moved = pool.checksums([0, 1, 2])
    assert first == same != with_its_pieces_moved
    pool.clear(1, [slice(128, 136), slice(184, 192)])
    assert pool.checksums([1]) != [first] and pool.checksums([1], slice(128)) == pool.checksums([0], slice(128))
    assert not data[1, 128:136].any() and torch.equal(data[1, 136:184], data[0, 136:184])
