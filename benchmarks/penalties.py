"""What penalties cost a token in a short and in a long context. The target is at most 10% more in the long one."""

import json
import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from benchmarks.servers import Peers, in_turn, report
from benchmarks.slice_model import SLICE
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.runner.runner import ModelRunner
from kvbaton.engine.runner.warm_up import warm_up
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import StepPlan, plan_alone

_CONTEXTS = (1000, 100_000)
_STEPS, _ROUNDS = 8, 15
_PENALTIES = SequenceParams(repetition_penalty=1.1, frequency_penalty=0.2, presence_penalty=0.3)


def _runner() -> ModelRunner:
    """The slice model with a longer context, on pages of random numbers."""
    length = max(_CONTEXTS) + 1024
    config = json.loads((SLICE / "config.json").read_text()) | {"max_position_embeddings": length}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        options = EngineOptions(folder, load_format="dummy", speculative_algorithm="none", max_total_tokens=length)
        runner = ModelRunner(EngineConfig(options))
    for field in runner.pool.fields.values():
        field.copy_(torch.randn(field.shape[1:]))
    warm_up(runner)
    return runner


class _Case(NamedTuple):
    context: int
    params: SequenceParams


def penalties(peers: Peers) -> None:
    """The model's own pass grows with the context, so sampling, where penalties are applied, is timed by itself."""
    runner, seconds = _runner(), list[float]()
    torch_threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a worker, and only now, because loading the kernels resets it

    def timed(method: Callable[..., Any], *args: Any) -> Any:
        began = time.perf_counter()
        result = method(*args)
        seconds[-1] += time.perf_counter() - began
        return result

    def microseconds(case: _Case) -> float:
        """Half of the context is the answer. The first step reads all of the tokens, and is left out."""
        tokens = random.choices(range(runner.config.model.vocab_size), k=case.context)
        pages = list(range((case.context + _STEPS) // runner.page_size + 1))
        plan = plan_alone(tokens, pages, replace(case.params, max_tokens=2 * case.context))
        plan.new_sequences[0] = plan.new_sequences[0]._replace(prompt_length=case.context // 2)
        seconds.clear()
        for _ in range(1 + _STEPS):
            seconds.append(0.0)
            (result,) = runner.run_to_end(plan)
            assert result.error is None, result.error
            plan = StepPlan(plan.sequences)
        return 1e6 * median(seconds[1:])

    for name in "process", "sample":
        setattr(runner.sampler, name, partial(timed, getattr(runner.sampler, name)))
    cases = {f"{context}": _Case(context, _PENALTIES) for context in _CONTEXTS}
    cases |= {f"{context}, none": _Case(context, SequenceParams()) for context in _CONTEXTS}
    short, long = map(str, _CONTEXTS)
    report("Sampling with penalties", "microseconds a token", in_turn(microseconds, cases, _ROUNDS), (long, short))
    torch.set_num_threads(torch_threads)
