"""The host's part of a step: all the time that it spends outside the kernels."""

import time
from statistics import median
from typing import Any

from benchmarks.questions import QUESTIONS
from benchmarks.servers import Peers, show
from kvbaton.engine.offline import Engine
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import StepPlan
from kvbaton.tools.convert import default_model

_NEW_TOKENS = 48


def _time_steps(engine: Engine) -> list[tuple[int, float, float]]:
    """From now on, each step adds its number of streams, its seconds, and those outside the kernels."""
    launcher, steps, in_kernels = engine.runner.ops._launcher, [], [0.0]
    run_kernels, run_step = launcher._run, engine.runner.step

    def kernels(*args: Any) -> None:
        began = time.perf_counter()
        run_kernels(*args)
        in_kernels[0] += time.perf_counter() - began

    def step(plan: StepPlan) -> Any:
        in_kernels[0], began = 0.0, time.perf_counter()
        output = run_step(plan)
        seconds = time.perf_counter() - began
        steps.append((sum(seq.samples for seq in plan.sequences), seconds, seconds - in_kernels[0]))
        return output

    launcher._run, engine.runner.step = kernels, step
    return steps


def host(peers: Peers) -> None:
    for drafts in 0, 2:
        flags = {"speculative_num_steps": str(drafts)} if drafts else {"speculative_algorithm": "none"}
        engine = Engine(EngineOptions(str(default_model.folder()), **flags))
        steps = _time_steps(engine)
        for streams in 1, 64:
            steps.clear()
            prompts = (list(QUESTIONS[i % len(QUESTIONS)].encode()[:16]) for i in range(streams))
            engine.generate(
                (prompt, SequenceParams(_NEW_TOKENS, temperature=1, seed=i)) for i, prompt in enumerate(prompts)
            )
            whole, outside = (median(step[i] for step in steps if step[0] == streams) for i in (1, 2))
            show(f"Host work, {streams} at once, {drafts} drafts", f"{1000 * outside:.2f} ms of {1000 * whole:.1f}")
