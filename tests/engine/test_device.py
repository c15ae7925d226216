"""The parts of the GPU path that need no GPU: steps that wait once, padding, device pools, and dealing out GPUs."""

import queue

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from kvbaton.cli import launcher
from kvbaton.engine.cache.pool import DeviceMemory
from kvbaton.engine.config import Blueprint
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.sequence import SamplingParams
from kvbaton.kernels import reference
from kvbaton.kernels.cpu.backend import CpuOps
from kvbaton.transport.base import Range, page_checksums
from kvbaton.transport.storage.stores import MemoryStore
from kvbaton.transport.storage.tiers import PinnedTier, Tier
from kvbaton.transport.tcp import TcpTransport
from tests.support import tiny


class Waits(TorchFunctionMode):
    """Counts the calls that would make the host wait for a device."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("tolist", "item", "nonzero", "cpu", "__bool__", "__int__", "__index__")
        return function(*args, **kwargs or {})


def requests(**settings):
    return [
        (tiny.prompt(15 + 7 * n), SamplingParams(max_tokens=30, temperature=n % 2, seed=n, **settings))
        for n in range(5)
    ]


@pytest.mark.parametrize("drafter", ["mtp", "standalone", "ngram"])
@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.3, "logprobs": 2}])
def test_stand_ins_and_padding_change_no_token_draft_or_byte(checkpoints, monkeypatch, drafter, settings):
    options = {"speculative_algorithm": drafter, "chunked_prefill_size": 19}
    options |= {"speculative_draft_model_path": checkpoints["small"]} if drafter == "standalone" else {}
    plain = tiny.engine(checkpoints["glm"], **options)
    expected = plain.generate(requests(**settings))
    monkeypatch.setattr(CpuOps, "recorded_rows", lambda self, rows: rows + -rows % 8)
    lazy = tiny.engine(checkpoints["glm"], **options)
    lazy.runner.drawn.lazy = True
    for answer, other in zip(lazy.generate(requests(**settings)), expected, strict=True):
        assert (answer.tokens, answer.logprobs, answer.drafts) == (other.tokens, other.logprobs, other.drafts)
    assert torch.equal(lazy.runner.pool.data, plain.runner.pool.data)


def test_a_step_waits_for_the_device_once(checkpoints):
    engine, counts = tiny.engine(checkpoints["deepseek"], chunked_prefill_size=19), []
    engine.runner.drawn.lazy, step = True, engine.runner.step

    def counted(works):
        with Waits() as waits:
            results = step(works)
        counts.append(waits.count)
        return results

    engine.runner.step = counted
    assert sum(answer.counts.accepted_tokens for answer in engine.generate(requests())) > 0
    assert set(counts) == {1}


def device_pool(seed):
    data = torch.randint(256, (6, 192), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return data, DeviceMemory(data, reference)


def loaded(tier, entries):
    reports = queue.SimpleQueue()
    tier.load(entries, reports.put)
    return [reports.get(timeout=5) for _ in entries]


def test_tcp_writes_between_device_pools_and_their_checksums_see_place_and_label():
    (source, near), (target, far) = device_pool(0), device_pool(1)
    untouched, ends = target[0].clone(), [TcpTransport(pool, "127.0.0.1", "127.0.0.1") for pool in (near, far)]
    ends[0].write(ends[1].descriptor, [Range(192, 3 * 192, 192)]).result(5)
    for end in ends:
        end.close()
    assert torch.equal(target[3], source[1]) and torch.equal(target[0], untouched)
    sent = page_checksums(near, [1], [b"a"])
    assert sent == page_checksums(far, [3], [b"a"]) != page_checksums(far, [3], [b"b"])
    target[3] = target[3].roll(8)
    assert sent != page_checksums(far, [3], [b"a"])


def test_the_pinned_tier_keeps_the_newest_pages_and_rejects_a_damaged_one():
    data, pool = device_pool(0)
    before, tier = data.clone(), PinnedTier("host", 2 * 192 + 100, pool)
    tier.keep([(0, b"a"), (1, b"b"), (2, b"c")])
    assert loaded(tier, [(4, b"c"), (5, b"b"), (3, b"a")]) == [True, True, False]
    assert torch.equal(data[3:], before[[3, 2, 1]])
    tier._slots[:, 7] ^= 1
    assert loaded(tier, [(4, b"c")]) == [False]
    assert tier.counts["rejected"] == 1


def test_a_device_pool_stores_the_same_objects_as_a_host_pool():
    (data, pool), host, store = device_pool(0), np.zeros((2, 192), np.uint8), MemoryStore(10**6)
    Tier("store", store, pool).keep([(4, b"a")]).result(5)
    assert loaded(Tier("store", store, host), [(1, b"a")]) == loaded(Tier("store", store, pool), [(0, b"a")]) == [True]
    assert host[1].tobytes() == data[4].numpy().tobytes() == data[0].numpy().tobytes()


def test_gpus_are_dealt_out_in_turn_and_shared_when_too_few(monkeypatch):
    monkeypatch.setattr(launcher, "gpus", lambda: {"3": 80, "5": 140})
    assert launcher._places("cuda", 1) == [("3", 80)]
    assert launcher._places("cuda", 3) == [("3", 40), ("5", 140), ("3", 40)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda"}, "needs an NVIDIA GPU"),
        ({"device": "cuda", "kernel_backend": "reference"}, "only on --device cpu"),
        ({"kernel_backend": "triton"}, "TRITON_INTERPRET=1"),
    ],
)
def test_a_device_that_cannot_work_is_refused(checkpoints, monkeypatch, options, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match=message):
        Blueprint(EngineOptions(model_path=checkpoints["glm"], **options))
