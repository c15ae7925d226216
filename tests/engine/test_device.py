"""The parts of the GPU path that need no GPU: steps that wait once, padding, and refusals."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.sequence import SamplingParams
from kvbaton.kernels.cpu.backend import CpuOps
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
def test_placeholders_and_padding_change_no_token_draft_or_byte(checkpoints, monkeypatch, drafter, settings):
    options = {"speculative_algorithm": drafter, "chunked_prefill_size": 19}
    options |= {"speculative_draft_model_path": checkpoints["small"]} if drafter == "standalone" else {}
    plain = tiny.engine(checkpoints["glm"], **options)
    expected = plain.generate(requests(**settings))
    monkeypatch.setattr(CpuOps, "recorded_rows", lambda self, rows: rows + -rows % 8)
    lazy = tiny.engine(checkpoints["glm"], **options)
    lazy.runner.sampled.on_device = True
    for answer, other in zip(lazy.generate(requests(**settings)), expected, strict=True):
        assert (answer.tokens, answer.logprobs, answer.drafts) == (other.tokens, other.logprobs, other.drafts)
    assert torch.equal(lazy.runner.pool.data, plain.runner.pool.data)


def test_a_step_waits_for_the_device_once(checkpoints):
    engine, counts = tiny.engine(checkpoints["deepseek"], chunked_prefill_size=19), []
    engine.runner.sampled.on_device, step = True, engine.runner.step

    def counted(sequences):
        with Waits() as waits:
            results = step(sequences)
        counts.append(waits.count)
        return results

    engine.runner.step = counted
    assert sum(answer.counts.accepted_tokens for answer in engine.generate(requests())) > 0
    assert set(counts) == {1}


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
        EngineConfig(EngineOptions(model_path=checkpoints["glm"], **options))
