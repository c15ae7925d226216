"""What a forked `kvbaton serve` runs, so that it and the workers that it forks each have a simulated device."""

import os
import sys

from gpu_checks.simulated.device import simulated_device
from kvbaton.cli import main as cli
from kvbaton.engine.runner import warm_up


def _watch_steps(card, runner):
    step = runner.step

    def checked_step(plan):
        num_captures = card.num_captures
        output = step(plan)
        assert card.num_captures == num_captures, "a request had to wait for a capture"
        return output

    runner.step = checked_step


def serve(arguments, env):
    os.environ.clear()
    os.environ.update(env)
    with simulated_device() as card:
        real_warm_up = warm_up.warm_up

        def quick_warm_up(runner):
            card.runs_kernels = False
            real_warm_up(runner)
            card.synchronize()
            card.runs_kernels = True
            _watch_steps(card, runner)

        warm_up.warm_up = quick_warm_up
        sys.argv = ["kvbaton", "serve", "--port=0", *arguments]
        cli.main()
