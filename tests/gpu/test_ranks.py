"""Tensor ranks, stages and data-parallel groups on simulated devices, against one rank that has no graphs."""

import pickle
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import pytest

from gpu_checks.checkpoints import write_checkpoint
from gpu_checks.geometries import V4_TINY
from kvbaton.engine.offline import Engine
from kvbaton.engine.options import EngineOptions
from kvbaton.server.options import ServerOptions
from tests.engine.models.hybrid.test_triton import write_two_layers
from tests.gpu.steps import FLAGS, MODEL, run_rank, run_steps
from tests.kernels.backends import needs_triton
from tests.support import tiny_dspark, tiny_hybrid, tiny_v41
from tests.support.deploy import free_port, until
from tests.support.forks import fork

pytestmark = needs_triton
DSPARK = {
    "dspark_block_size": 2,
    "dspark_markov_rank": 16,
    "dspark_noise_token_id": 9,
    "dspark_target_layer_ids": [0, 1],
}
V4 = V4_TINY | {"n_routed_experts": 4}
V41 = tiny_v41.ONE_SOURCE | tiny_dspark.V41 | DSPARK | {"compress_ratios": [2, 2, 0], "num_nextn_predict_layers": 1}
LONG_PAGES = {"page_size": 16}  # which a recurrent layer needs
NGRAMS = LONG_PAGES | {"speculative_algorithm": "ngram"}


class Model(NamedTuple):
    write: Callable  # takes a folder
    flags: dict = {}  # noqa: RUF012
    num_draft_replays: int = 1
    num_draft_waits: int = 0


def random_weights(config):
    return partial(write_checkpoint, config)


MODELS = {
    "one layer": Model(random_weights(MODEL)),
    # A matmul this small could take its rows in float32.
    "bfloat16": Model(random_weights(MODEL | {"quantization_config": None, "hidden_size": 64})),
    "two layers": Model(random_weights(MODEL | {"num_hidden_layers": 2})),
    "v4": Model(random_weights(V4)),
    "dspark": Model(random_weights(V4 | DSPARK | {"num_hidden_layers": 2, "compress_ratios": [4, 0, 0]})),
    # The host looks up Engram's rows, for which it needs the drafts.
    "v41": Model(partial(tiny_v41.write_checkpoint, **V41), num_draft_waits=1),
    "kimi linear": Model(partial(write_two_layers, variant="kimi linear"), NGRAMS, num_draft_replays=0),
    "kimi k3": Model(partial(write_two_layers, variant="kimi k3"), NGRAMS, num_draft_replays=0),
    "glm 5.3 flash": Model(partial(tiny_hybrid.write_checkpoint, variant="glm 5.3 flash", index_topk=8), LONG_PAGES),
}
LAYER_KERNELS = {"attend", "attend_window", "route", "expert_linear", "combine"}


@pytest.fixture(scope="module")
def expected_of(tmp_path_factory):
    """Gives a model's path, and its answers under the plain interpreter."""

    @cache
    def run(model, tp_slices):
        path = MODELS[model].write(tmp_path_factory.mktemp("model"))
        flags = FLAGS | MODELS[model].flags | {"device": "cpu", "kernel_backend": "triton", "tp_slices": tp_slices}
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
        ("one layer", {"dp_size": 4, "nnodes": 2}),
        slow("one layer", {}),
        slow("one layer", {"dp_size": 2}),
        slow("one layer", {"dp_size": 3}),
        slow("one layer", {"dp_size": 4}),
        slow("one layer", {"tp_size": 2}),
        slow("one layer", {"tp_size": 2, "dp_size": 2}),
        slow("one layer", {"tp_slices": 2, "dp_size": 2}),
        slow("two layers", {"pp_size": 2}),
        slow("two layers", {"pp_size": 2, "dp_size": 2}),
        slow("bfloat16", {"dp_size": 2}),
        *(slow(family, {"dp_size": 2}) for family in ("v4", "v41", "kimi linear", "kimi k3", "glm 5.3 flash")),
        slow("dspark", {"dp_size": 2, "pp_size": 2}),
        slow("v41", {"tp_size": 2}),
    ],
    ids=str,
)
def test_a_decode_step_is_a_replay_with_one_wait_and_one_ranks_bits(tmp_path, expected_of, model, sizes):
    path, expected = expected_of(model, sizes.get("tp_slices", sizes.get("tp_size", 1)))
    by_rank = records_by_rank(tmp_path / "ranks", path, **sizes, **MODELS[model].flags)
    for step_records, answers in zip(zip(*by_rank, strict=True), expected, strict=True):
        found = [item for record in step_records for item in record.answers.items()]
        assert dict(found) == answers and all(answers[number] == answer for number, answer in found)

    for prefill, with_drafts, without_drafts in by_rank:
        assert prefill.num_replays == 0 and "combine" in prefill.eager_kernels
        for decode in with_drafts, without_drafts:
            assert decode.num_replays and not decode.num_captures and not decode.eager_kernels & LAYER_KERNELS
        if "pp_size" not in sizes:  # the last stage also waits for the drafts, which it sends to the first
            assert (with_drafts.num_replays, without_drafts.num_replays) == (1 + MODELS[model].num_draft_replays, 1)
            assert len(prefill.waits) == len(without_drafts.waits) == 1
            assert 1 <= len(with_drafts.waits) <= 1 + MODELS[model].num_draft_waits
