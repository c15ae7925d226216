"""Tensor ranks, stages and data-parallel groups on simulated devices, against one rank that has no graphs."""

import pickle
from functools import cache, partial

import pytest

from gpu_checks.checkpoints import write_checkpoint
from gpu_checks.geometries import V4_TINY
from kvbaton.engine.offline import Engine
from kvbaton.engine.options import EngineOptions
from kvbaton.server.options import ServerOptions
from tests.gpu.steps import FLAGS, MODEL, run_rank, run_steps
from tests.kernels.backends import needs_triton
from tests.support.deploy import free_port, until
from tests.support.forks import fork

pytestmark = needs_triton
DSPARK = {
    "dspark_block_size": 2,
    "dspark_markov_rank": 16,
    "dspark_noise_token_id": 9,
    "dspark_target_layer_ids": [0, 1],
}
MODELS = {
    "one layer": MODEL,
    "bfloat16": MODEL | {"quantization_config": None, "hidden_size": 64},  # a matmul could take its rows in float32
    "two layers": MODEL | {"num_hidden_layers": 2},
    "v4": V4_TINY | {"n_routed_experts": 4},
    "dspark": V4_TINY | DSPARK | {"n_routed_experts": 4, "num_hidden_layers": 2, "compress_ratios": [4, 0, 0]},
}
LAYER_KERNELS = {"attend", "attend_window", "route", "expert_linear", "combine"}


@pytest.fixture(scope="module")
def expected_of(tmp_path_factory):
    """Gives a model's path, and its answers under the plain interpreter."""

    @cache
    def run(model, tp_slices):
        path = write_checkpoint(MODELS[model], tmp_path_factory.mktemp("model"))
        flags = FLAGS | {"device": "cpu", "kernel_backend": "triton", "tp_slices": tp_slices}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            runner = Engine(EngineOptions(path, **flags)).runner
        runner.newest.batch_runner.captures = False
        return path, list(run_steps(runner))

    return run


def records_by_rank(folder, model_path, **flags):
    """Returns each rank's record of each of the `STEPS`."""
    if "nnodes" in flags:
        flags["dist_init_addr"] = f"127.0.0.1:{free_port()}"
    options = ServerOptions(model_path, **FLAGS | flags)
    folder.mkdir()
    ranks = range(options.parallel_sizes.num_ranks)
    processes = [fork(partial(run_rank, options, rank, folder), folder / "log") for rank in ranks]
    try:
        until(lambda: any(each.exitcode for each in processes) or all(each.exitcode == 0 for each in processes), 300)
        assert not any(each.exitcode for each in processes), (folder / "log").read_text()
    finally:
        for process in processes:
            process.kill()
    return [pickle.loads((folder / f"{rank}.records").read_bytes()) for rank in ranks]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        ("one layer", {}),
        ("one layer", {"dp_size": 4, "nnodes": 2}),
        slow("one layer", {"dp_size": 2}),
        slow("one layer", {"dp_size": 3}),
        slow("one layer", {"dp_size": 4}),
        slow("one layer", {"tp_size": 2}),
        slow("one layer", {"tp_size": 2, "dp_size": 2}),
        slow("one layer", {"tp_slices": 2, "dp_size": 2}),
        slow("two layers", {"pp_size": 2}),
        slow("two layers", {"pp_size": 2, "dp_size": 2}),
        slow("bfloat16", {"dp_size": 2}),
        slow("v4", {"dp_size": 2}),
        slow("dspark", {"dp_size": 2, "pp_size": 2}),
    ],
    ids=str,
)
def test_a_decode_step_is_a_replay_with_one_wait_and_one_ranks_bits(tmp_path, expected_of, model, sizes):
    path, expected = expected_of(model, sizes.get("tp_slices", sizes.get("tp_size", 1)))
    by_rank = records_by_rank(tmp_path / "ranks", path, **sizes)
    for step_records, answers in zip(zip(*by_rank, strict=True), expected, strict=True):
        found = [item for record in step_records for item in record.answers.items()]
        assert dict(found) == answers and all(answers[number] == answer for number, answer in found)

    for prefill, with_drafts, without_drafts in by_rank:
        assert prefill.num_replays == 0 and "combine" in prefill.eager_kernels
        for decode in with_drafts, without_drafts:
            assert decode.num_replays and not decode.num_captures and not decode.eager_kernels & LAYER_KERNELS
        if "pp_size" not in sizes:  # the last stage also waits for the drafts, which it sends to the first
            assert (with_drafts.num_replays, without_drafts.num_replays) == (2, 1)
            assert [len(step.waits) for step in (prefill, with_drafts, without_drafts)] == [1, 1, 1]
