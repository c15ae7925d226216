"""Checks and times one op."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.timing import Figures, seconds
from gpu_checks.cases import Case, Weight
from kvbaton.kernels import load_backend
from kvbaton.kernels.block_weights import BlockWeight
from kvbaton.kernels.operands import Scaled
from kvbaton.kernels.ops import Ops
from kvbaton.kernels.triton.common import INTERPRETED

_COMPARED_ROWS = 2  # the reference is slow
_OTHER_BATCHES = (1, 3) if INTERPRETED else (1, 2, 16, 17, 33, 65, 300)  # so that every tile and form is used


def _placed(value: Any, ops: Ops) -> Any:
    if isinstance(value, Weight):
        return value.packed_by(ops)
    if isinstance(value, BlockWeight):
        return ops.pack(value)
    if isinstance(value, Scaled):
        return Scaled(*(_placed(part, ops) for part in value))
    return value.to(ops.device) if isinstance(value, Tensor) else value


def _error(ours: Tensor, expected: Tensor) -> float:
    if not ours.is_floating_point():
        return (ours != expected).float().mean().item()
    return ((ours - expected).norm() / expected.norm()).item()


def _bound(case: Case, ops: Ops) -> Callable[[Any], Callable[[], Tensor]]:
    shared = [_placed(value, ops) for value in case.shared]
    return lambda rows: partial(case.run, ops, *(_placed(x[rows], ops).clone() for x in case.batch), *shared)


def check_kernel(case: Case, ops: Ops, limits: dict[str, float]) -> Figures:
    """Its rows must keep their bits in other batches, at other places and beside other rows."""
    of_rows, count, figures = _bound(case, ops), len(case.batch[0]), Figures()
    run = of_rows(slice(None))
    whole = run()
    for rows in torch.randperm(count), *(torch.randint(count, (size,)) for size in _OTHER_BATCHES):
        assert torch.equal(of_rows(rows)(), whole[rows]), f"a row has other bits in a batch of {len(rows)}"
    last = slice(-_COMPARED_ROWS, None)
    figures["error"] = error = _error(whole[last].cpu(), _bound(case, load_backend("reference", 1))(last)())
    assert error <= case.tolerance, f"off by {error:.2g}, which is more than {case.tolerance}"
    taken, least = seconds(run), max(case.bytes / limits["copy"], case.flops / limits[case.unit])
    figures |= {"us": taken * 1e6, "GB/s": case.bytes / taken / 1e9, "share of the roofline": least / taken}
    return figures | ({"TFLOP/s": case.flops / taken / 1e12} if case.flops else {})
