"""The CPU backend gives the same bits on every instruction set.

Instruction sets differ in their tiles and planes, in how they store and widen weights, in whether they
screen index keys, and in how they multiply pairs. A child process compiles for a lesser one.
"""

import hashlib
import os
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch

from gpu_checks.block_kinds import random_blocks
from kvbaton.kernels import load_backend
from kvbaton.kernels.cpu import index, panels
from kvbaton.kernels.cpu.words import HAS_AVX2, HAS_AVX512
from tests.kernels.inputs import paged, random_weight
from tests.support import ROOT


class Target(NamedTuple):
    cpu: str
    features: str
    panel: int
    screens: bool


AVX512 = Target("skylake-avx512", "+avx512f,+avx512bw", panel=32, screens=False)
AVX2 = Target("haswell", "+avx2,+fma", panel=16, screens=True)
AVX = Target("x86-64", "+avx,+fma,+f16c", panel=16, screens=False)
PLAIN = Target("generic", "", panel=16, screens=False)


def runnable_targets():
    """Returns lesser instruction sets that this host can run. The first is the nearest one that differs."""
    if HAS_AVX512:
        return [AVX2, AVX512, AVX]
    return [AVX] if HAS_AVX2 else [PLAIN]


def kernel_bits():
    """Runs one variant of each kernel whose code depends on the instruction set: each takes a compile."""
    torch.manual_seed(0)
    ops = load_backend("cpu", 1)
    results = []
    for kind in "bfloat16", "fp4":
        matrix = ops.pack(random_weight(kind, 70, 160))
        results += [ops.linear(torch.randn(rows, 160), matrix) for rows in (1, 29)]
    results.append(ops.linear(torch.randn(7, 160), ops.pack(random_blocks("Q4_K", 70, 160))))
    cache, count, rows = paged([150, 40], 16, [70, 18], torch.bfloat16, 0)
    query = torch.randn(count, 17, 70), torch.randn(count, 17, 18)
    selected = ops.select(query[1], torch.randn(count, 17), cache[1], rows(slice(None)), 0, 20)
    results += [selected, ops.attend(query, cache, rows(slice(None)), 0, None, 0.1)]
    return [hashlib.sha256(result.contiguous().numpy()).hexdigest()[:16] for result in results]


def model_bits(path, dtype):
    from kvbaton.engine.scheduler.sequence import SequenceParams
    from tests.support import tiny

    engine = tiny.engine(path, dtype="bfloat16", cpu_products=dtype)
    (answer,) = engine.generate([(tiny.prompt(150), SequenceParams(20, temperature=1, logprobs=3))])
    return answer.logprobs


def report(function, *args):
    print(panels.PANEL, index.screens(16))
    print(function(*args))


def assert_same_on(target, function, *args):
    script = f"import {__name__} as this, {function.__module__} as own; this.report(own.{function.__name__}, *{args!r})"
    env = os.environ | {"NUMBA_CPU_NAME": target.cpu, "NUMBA_CPU_FEATURES": target.features}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=env, text=True)
    assert output.splitlines() == [f"{target.panel} {target.screens}", str(function(*args))]


def test_kernels_have_the_same_bits_on_another_instruction_set():
    assert_same_on(runnable_targets()[0], kernel_bits)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("target", runnable_targets(), ids=lambda target: target.cpu)
def test_a_model_has_the_same_bits_on_every_instruction_set(tmp_path, target, dtype):
    from tests.support import tiny

    assert_same_on(target, model_bits, tiny.write_checkpoint(tmp_path, "deepseek", index_n_heads=16), dtype)
