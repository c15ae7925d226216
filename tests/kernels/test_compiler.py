"""Kernels are compiled in a child process, which leaves nothing in its parent and does not outlive it."""

import os
import subprocess
import sys

import psutil

from tests.support.deploy import ended, until

SCRIPT = """
import torch
from kvbaton.kernels.cpu.backend import CpuOps, rowwise
ops, x = CpuOps(1), torch.ones(1, 2)
print(round(ops.swiglu(x).item(), 4), rowwise.exp.signatures, flush=True)
ops.linear(x, ops.pack(x))
"""


def test_a_cold_start_compiles_in_a_child_that_ends_with_it(tmp_path):
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], env=env, stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "0.7311 []\n"
        children = until(psutil.Process(parent.pid).children)
        parent.kill()
    until(lambda: ended(children))
    assert not list(tmp_path.glob("**/matmul.linear*"))
