"""The parts of the GPU path that need no GPU: waits, overlapping steps, graphs, padding, and refusals."""

import json
import random

import pytest
import torch

from benchmarks.gpu.idle import DecodeBatch, HostReads, idle_runner
from gpu_checks.geometries import FP8_WEIGHTS, TINY, write_config
from kvbaton.engine import config as engine_config
from kvbaton.engine.checkpoint.reader import WeightReader
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.distributed.mesh import Axis
from kvbaton.engine.hardware import Gpu
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.runner.device import warn_if_gpu_is_taken
from kvbaton.engine.runner.warm_up import capture_graphs
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.speculative.registry import DRAFTERS
from tests.support import tiny

PROCESSED = {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "logit_bias": ((3, 1.5),), "min_tokens": 9}
PROCESSED |= {"stop_token_ids": tuple(range(9, 20)), "logprobs": 2}
LETTERS = json.dumps({"grammars": [{"lark_grammar": "start: /[a-z]{40}/"}]})


def requests(**settings):
    return [
        (tiny.prompt(15 + 7 * n), SequenceParams(max_tokens=30, temperature=n % 2, seed=n, **settings))
        for n in range(5)
    ]


def pages_by_key(engine):
    by_key = engine.scheduler.allocator._page_by_key
    return {key: engine.runner.pool.data[page].numpy().tobytes() for key, page in by_key.items()}


def model_for(checkpoints, drafter):
    return {"path": checkpoints["v4 dspark" if drafter == "dspark" else "glm"]}


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("settings", [{}, PROCESSED])
def test_placeholders_and_padding_change_no_token_draft_or_byte(checkpoints, drafter, settings):
    options = {"speculative_algorithm": drafter, "chunked_prefill_size": 19} | model_for(checkpoints, drafter)
    options |= {"speculative_draft_model_path": checkpoints["small"]} if drafter == "standalone" else {}
    plain = tiny.engine(**options)
    expected = plain.generate(requests(**settings))
    unpadded, padded = (tiny.deferring_engine(rows_multiple=multiple, **options) for multiple in (1, 8))
    for engine in unpadded, padded:
        for answer, other in zip(engine.generate(requests(**settings)), expected, strict=True):
            assert (answer.tokens, answer.logprobs, answer.drafts) == (other.tokens, other.logprobs, other.drafts)
    assert pages_by_key(padded) == pages_by_key(plain) != {}  # overlapping steps take pages in another order
    assert torch.equal(padded.runner.pool.data, unpadded.runner.pool.data)


@pytest.mark.parametrize("drafter", ["mtp", "dspark", "ngram", "none"])
@pytest.mark.parametrize(("settings", "pool_tokens"), [({}, 4096), (PROCESSED, 4096), ({"prompt_logprobs": 1}, 112)])
def test_overlapping_steps_change_no_token_or_draft(checkpoints, drafter, settings, pool_tokens):
    options = {"speculative_algorithm": drafter, "chunked_prefill_size": 19, "max_total_tokens": pool_tokens}
    options |= model_for(checkpoints, drafter)
    expected = tiny.engine(**options).generate(requests(**settings))
    engine, num_ahead = tiny.deferring_engine(**options), 0
    step = engine.runner.step

    def counted(plan):
        nonlocal num_ahead
        num_ahead += sum(seq.num_in_flight == 2 and not seq.num_missing for seq in engine.scheduler.running)
        return step(plan)

    engine.runner.step = counted
    answers = engine.generate(requests(**settings))
    for answer, other in zip(answers, expected, strict=True):
        assert (answer.tokens, answer.logprobs, answer.drafts) == (other.tokens, other.logprobs, other.drafts)
    assert num_ahead > sum(len(answer.drafts) for answer in answers) / 2
    assert (engine.scheduler.num_retractions > 0) == (pool_tokens < 4096)
    assert engine.scheduler.allocator.num_held == 0


def reads_of_each_step(engine, requests):
    """Leaves out the calls that had no rows to collect, and did not wait."""
    counts, step = [], engine.runner.step

    def counted(plan):
        with HostReads() as reads:
            output = step(plan)
        if reads.count or any(result.rows for result in output.results):
            counts.append(reads.count)
        return output

    engine.runner.step = counted
    return engine.generate(requests), counts


@pytest.mark.parametrize("settings", [{}, PROCESSED | {"prompt_logprobs": 3}, {"allowed_token_ids": (1, 5, 200)}])
@pytest.mark.parametrize("variant", ["deepseek", "v4 dspark"])
def test_a_step_waits_for_the_device_once(checkpoints, settings, variant):
    engine = tiny.deferring_engine(checkpoints[variant], chunked_prefill_size=19)
    answers, counts = reads_of_each_step(engine, requests(**settings))
    assert sum(answer.counts.accepted_tokens for answer in answers) > 0
    assert set(counts) == {1}


@pytest.mark.parametrize(("depth", "most_waits"), [("0", 1), ("3", 2)])
def test_a_grammar_waits_once_more_if_there_are_drafts(checkpoints, depth, most_waits):
    expected = tiny.engine(checkpoints["deepseek"]).generate(requests(grammar=LETTERS))
    engine = tiny.deferring_engine(checkpoints["deepseek"], speculative_num_steps=depth)
    answers, counts = reads_of_each_step(engine, requests(grammar=LETTERS))
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]
    assert max(counts) == most_waits


def test_the_triton_backend_reads_once_a_step_and_captures_nothing_after_its_start():
    (runner, launch), rng = idle_runner(TINY, max_running=150, context=300, groups=Axis()), random.Random(0)
    capture_graphs(runner, runner.newest)
    at_start = launch.num_captures
    params = SequenceParams(50, temperature=1, top_p=0.9, processed_logprobs=True, **PROCESSED)
    runner.step(DecodeBatch(1, 5, params).next_plan())
    for count, length, depth in (150, 200, 3), *((rng.randint(1, 150), rng.choice([3, 99]), n % 4) for n in range(8)):
        with HostReads() as reads:
            runner.step(DecodeBatch(count, length, params if count < 60 else SequenceParams(), depth).next_plan())
        assert reads.count == 1
    assert launch.num_captures == at_start
    assert runner.newest.batch_runner._captured.cache_info().hits == 1 + 3 + 4 + 2 * (1 + 2 + 3 + 4)  # none was eager


@pytest.mark.parametrize(
    ("gpu", "options", "message"),
    [
        (
            Gpu("NVIDIA RTX A6000", 86, 48),
            {},
            r"does not support the NVIDIA RTX A6000 \(sm_86\).*A100.*L40S.*H200.*B200",
        ),
        (Gpu("NVIDIA A100", 80, 80), {"kv_cache_dtype": "fp8_e4m3"}, "the NVIDIA A100 has no FP8"),
    ],
)
def test_a_card_that_cannot_work_is_refused_by_name(checkpoints, monkeypatch, gpu, options, message):
    monkeypatch.setattr(engine_config, "find_gpus", lambda: {"0": gpu})
    with pytest.raises(ValueError, match=message):
        EngineConfig(EngineOptions(checkpoints["glm"], device="cuda", **options))


def test_a_gpu_has_its_own_chunk_and_page_size(checkpoints, monkeypatch):
    monkeypatch.setattr(engine_config, "find_gpus", lambda: {"0": Gpu("NVIDIA L40S", 89, 48)})
    on_gpu, on_cpu = (EngineConfig(EngineOptions(checkpoints["glm"], device=device)) for device in ("cuda", "cpu"))
    assert (on_gpu.chunk_size, on_gpu.page_size, on_cpu.chunk_size, on_cpu.page_size) == (4096, 64, 256, 16)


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


@pytest.mark.parametrize(("free_gb", "warns"), [(79, False), (16, True)])
def test_a_gpu_that_is_mostly_taken_is_warned_of(monkeypatch, caplog, free_gb, warns):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gb * 10**9, 80 * 10**9))
    warn_if_gpu_is_taken(torch.device("cuda", 1))
    assert (f"only {free_gb} of the 80 GB of cuda:1 are free" in caplog.text) == warns


@pytest.mark.parametrize(("device", "repeats"), [("cpu", False), ("cuda", True)])
def test_a_gpus_dummy_matrices_repeat_and_are_the_same_on_every_rank(tmp_path, device, repeats):
    folder = write_config(TINY | FP8_WEIGHTS | {"num_hidden_layers": 2}, tmp_path)
    config = EngineConfig(EngineOptions(folder, load_format="dummy", device=device), check_gpus=False)
    first, second = (WeightReader(config.checkpoints["target"]) for _ in range(2))

    def read(reader, name):
        return reader.read_raw(f"model.layers.{name}.weight").float()

    earlier, later = read(first, "0.mlp.experts.0.up_proj"), read(first, "1.mlp.experts.1.up_proj")
    assert earlier.equal(later) == repeats and later.equal(read(second, "1.mlp.experts.1.up_proj"))
    assert not earlier.equal(read(first, "0.mlp.experts.0.gate_proj"))
    assert not read(first, "0.mlp.gate").equal(read(first, "1.mlp.gate"))
