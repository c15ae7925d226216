"""`kvbaton serve --device cuda` on simulated devices: a hand-off, the host tier, and an update among steps."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from gpu_checks.checkpoints import write_checkpoint
from kvbaton.engine.offline import Engine
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.gpu.serving import serve
from tests.gpu.steps import FLAGS, MODEL
from tests.kernels.backends import needs_triton
from tests.support import tiny
from tests.support.deploy import Served, flags, join
from tests.support.forks import ForkedCommand, fork

pytestmark = needs_triton
# With no drafts, one request at a time and no indexer, a worker has one graph, so an update takes little time.
QUICK = {"max_running_requests": 1, "speculative_num_steps": 0, "context_length": 8}
FULL = {"max_running_requests": 2, "hicache_size": 0.001, "enable_return_routed_experts": True}
THREE_STAGES = QUICK | {"prefill_pp_size": 3, "decode_pp_size": 3, "context_length": 12}
PROMPT = [3, 1, 4, 1, 5, 9]


class _SimulatedCommand(ForkedCommand):
    def __init__(self, arguments, log_path):
        self._arguments = arguments
        self._process = fork(partial(serve, arguments, dict(os.environ)), log_path)
        self.pid = self._process.pid


class SimulatedServer(Served):
    def __init__(self, folder, options):
        self.path = folder / "serve.log"
        self.path.touch()
        self.process = _SimulatedCommand(flags(options), self.path)


def request(max_tokens, **more):
    sampling = {"temperature": 1, "seed": 7, "ignore_eos": True}
    return {"prompt": PROMPT, "max_tokens": max_tokens, "logprobs": 0, "return_token_ids": True} | sampling | more


def answer_of(reply):
    (choice,) = reply["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def interpreted_answer(path, max_tokens, tp_slices):
    options = FLAGS | {"device": "cpu", "kernel_backend": "triton", "speculative_num_steps": "0"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        engine = Engine(EngineOptions(path, tp_slices=tp_slices, **options))
    (answer,) = engine.generate([(PROMPT, SequenceParams(max_tokens, temperature=1, seed=7, logprobs=0))])
    return answer.tokens, [entry.value for entry in answer.logprobs]


@pytest.mark.parametrize(
    "options",
    [
        QUICK | {"decode_dp_size": 2},
        pytest.param(FULL | {"decode_dp_size": 2, "update_weights_in_place": True}, marks=pytest.mark.slow),
        pytest.param({"prefill_tp_size": 2, "decode_pp_size": 2, "decode_dp_size": 2}, marks=pytest.mark.slow),
        pytest.param(THREE_STAGES | {"disaggregation_transfer_backend": "tcp"}, marks=pytest.mark.slow),
    ],
    ids=["groups", "in place", "ranks, stages and groups", "tcp"],
)
def test_a_hand_off_and_an_update_keep_the_interpreters_bits(tmp_path, options):
    num_layers = max(options.get("prefill_pp_size", 1), options.get("decode_pp_size", 1))
    model = MODEL | {
        "num_hidden_layers": num_layers,
        "vocab_size": 264,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
    }
    old, new = (write_checkpoint(model, tmp_path / str(version), version) for version in range(2))
    tiny.write_tokenizer(Path(old))
    options = FLAGS | {"model_path": old, "open_admin_routes": True, "max_running_requests": 1} | options
    num_tokens = options["context_length"] - len(PROMPT)
    routed = {"return_routed_experts": True} if "enable_return_routed_experts" in options else {}

    with SimulatedServer(tmp_path, options) as server, ThreadPoolExecutor(1) as thread:
        with server.stream(request(num_tokens)) as events:
            first = next(events)
            updating = thread.submit(server.update, new)
            before = join([first, *events])
        updating.result()
        after = server.complete(request(2, **routed))
        assert "graphs for the new weights" in server.log()

    for reply in before, after:
        assert (reply["stats"]["transferred_tokens"], reply["stats"]["recomputed_tokens"]) == (len(PROMPT) - 1, 0)
    tp_slices = options.get("prefill_tp_size", 1)
    assert answer_of(before) == interpreted_answer(old, num_tokens, tp_slices)
    assert answer_of(after) == interpreted_answer(new, 2, tp_slices)
    assert answer_of(after)[1] != answer_of(before)[1][:2]
    assert bool(after["choices"][0].get("routed_experts")) == bool(routed)
