"""Lets one test run on every backend. Triton's runs on a GPU if there is one, and is else interpreted."""

import sys
from dataclasses import dataclass
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only

from kvbaton.kernels import load_backend
from kvbaton.kernels.quantization import dequantize_fp8, quantize_fp8

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_NAMES = ["reference", "cpu", "triton"] if sys.platform == "linux" else ["reference", "cpu"]
FLOAT32_BACKENDS = [f"{name}-float32" for name in _NAMES]
BFLOAT16_BACKENDS = [f"{name}-bfloat16" for name in _NAMES if name != "reference"]

# A test runs on FLOAT32_BACKENDS, unless it has one of these marks.
in_both_types = pytest.mark.parametrize("backend", FLOAT32_BACKENDS + BFLOAT16_BACKENDS, indirect=True)
needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton has only Linux builds")
seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def only_on(*names):
    return pytest.mark.parametrize("backend", names, indirect=True)


class HostReference:
    """Runs the reference on copies in host memory, so that it takes a test's tensors on any device."""

    pool_is_on_host = True

    def __init__(self):
        self._ops = load_backend("reference", 1)

    def __getattr__(self, name):
        def op(*args, **kwargs):
            device = torch.get_default_device()
            copies, named = tree_map_only(torch.Tensor, lambda x: x.to("cpu", copy=True), (args, kwargs))
            with torch.device("cpu"):
                result = getattr(self._ops, name)(*copies, **named)
            if name in ("rope", "write", "store"):  # these change their first argument
                for original, copy in zip(tree_leaves(args[0]), tree_leaves(copies[0]), strict=True):
                    original.copy_(copy)
            if name == "delta_rule":
                args[2].state.copy_(copies[2].state)
                args[2].folded.copy_(copies[2].folded)
            return tree_map_only(torch.Tensor, lambda x: x.to(device), result)

        return op


REFERENCE = HostReference()


@dataclass
class Backend:
    name: str
    dtype: str  # that it multiplies in
    ops: object
    twins: list  # instances that must give the same bits: on the CPU, one with a single thread

    def tiled(self, **changes):
        """Returns Triton's ops with other tiles, so that small inputs take the paths that large ones do."""
        ops = load_backend("triton", 1, TRITON_DEVICE, self.dtype)
        ops.launch.tiling = ops.launch.tiling._replace(**changes)
        return ops

    def as_multiplied(self, x, kind):
        """Rounds rows as this backend does for a matmul with that kind of weight."""
        if self.dtype == "float32" or kind == "float32":
            return x
        if self.name == "cpu" and kind != "bfloat16":
            return x
        return dequantize_fp8(*quantize_fp8(x)) if kind == "fp8" else x.bfloat16().float()

    def check(self, op, rows, atol=2e-5, expected=None):
        """`op(ops, slice)` must match the reference, and give a row the same bits in any batch."""
        whole = op(self.ops, slice(None))
        if expected is None:
            expected = op(REFERENCE, slice(None))
        torch.testing.assert_close(whole, expected, atol=atol, rtol=1e-5)
        for twin in self.twins:
            assert torch.equal(whole, op(twin, slice(None)))
        batches = {(rows - 1, rows), (max(0, rows - 3), rows)}
        if self.name != "triton":  # whose interpreter is slow
            batches |= {(0, 1), (rows // 2, rows // 2 + 1)}
        for start, stop in batches - {(0, rows)}:
            assert torch.equal(whole[start:stop], op(self.ops, slice(start, stop)))


@cache
def open_backend(name, dtype):
    if name == "triton":
        return Backend(name, dtype, load_backend(name, 1, TRITON_DEVICE, dtype), twins=[])
    twins = [load_backend(name, 1, "cpu", dtype)] if name == "cpu" else []
    return Backend(name, dtype, load_backend(name, 2, "cpu", dtype), twins)


def cases(*examples, bfloat16=(), drawn=()):
    """Runs `test(backend, *case)` for each example, or on a backend of that type for each in `bfloat16`.

    The CPU's kernels are fast enough to get more cases, which are drawn from those strategies.
    """

    def decorate(test):
        def run_case(backend, case):
            torch.manual_seed(sum(repr(case).encode()))
            try:
                test(backend, *case)
            except AssertionError as error:
                error.add_note(f"in the case {case}")
                raise

        def run(backend):
            for case in bfloat16 if backend.dtype == "bfloat16" else examples:
                run_case(backend, case)
            if backend.name == "cpu" and drawn:
                seeded(given(st.tuples(*drawn))(lambda case: run_case(backend, case)))()

        run.__doc__ = test.__doc__
        return run

    return decorate


def as_selection(ops, positions, rows, page_size):
    """Returns the positions in the form that this backend's `select` gives."""
    if ops.pool_is_on_host:
        return positions
    pages = rows.tables[rows.sequences[:, None], positions // page_size]
    return pages * page_size + positions % page_size
