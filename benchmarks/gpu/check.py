"""Checks and times the GPU path, and prints one table. The exit status is 1 if a check fails; speed never fails one.

python -m benchmarks.gpu.check
TRITON_INTERPRET=1 python -m benchmarks.gpu.check    # the same code at toy shapes, whose times mean nothing
"""

import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.cases import Case, Weight, cases
from benchmarks.gpu.engines import Steps
from benchmarks.gpu.geometries import FP8_WEIGHTS, REAL, SLICE, TINY
from kvbaton.engine.models.registry import parse_config
from kvbaton.kernels import load_backend
from kvbaton.kernels.ops import Ops, Scaled
from kvbaton.kernels.quantization import FP8
from kvbaton.kernels.triton.common import INTERPRETED, triton

_COMPARED_ROWS = 2  # the reference is slow
_TARGETS = {"sparse attention": "250 TFLOP/s at 128 heads", "index scoring": "60%"}


def seconds(function: Callable[[], object]) -> float:
    """On a GPU, the median replay of a graph, with the L2 cache flushed in between."""
    began = time.perf_counter()
    function()
    if INTERPRETED:
        return time.perf_counter() - began
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return float(triton.testing.do_bench(graph.replay, return_mode="median")) / 1000


def ceilings(device: str) -> dict[str, float]:
    """Bytes a second of a copy, read and written; FLOP/s of torch's own products."""
    side = 64 if INTERPRETED else 8192
    source, target = torch.zeros(2, 4 * side, side, device=device)
    x, one = torch.randn(side, side, device=device).bfloat16(), torch.ones((), device=device)
    small = x.to(FP8)
    return {
        "copy": 2 * source.nbytes / seconds(lambda: target.copy_(source)),
        "bfloat16": 2 * side**3 / seconds(lambda: x @ x.T),
        "fp8": 2 * side**3 / seconds(lambda: torch._scaled_mm(small, small.T, one, one, out_dtype=torch.bfloat16)),
    }


def _placed(value: Any, ops: Ops) -> Any:
    if isinstance(value, Weight):
        return ops.pack(_placed(value.values, ops), None, _placed(value.scales, ops))
    if isinstance(value, Scaled):
        return Scaled(*(_placed(part, ops) for part in value))
    return value.to(ops.device, copy=True) if isinstance(value, Tensor) else value


def _error(ours: Tensor, expected: Tensor) -> float:
    if not ours.is_floating_point():
        return (ours != expected).float().mean().item()
    return ((ours - expected).norm() / expected.norm()).item()


def check_kernel(case: Case, ops: Ops, limits: dict[str, float]) -> str:
    def bound(ops: Ops, rows: slice) -> Callable[[], Tensor]:
        return partial(
            case.run, ops, *(_placed(value, ops) for value in (*(x[rows] for x in case.batch), *case.shared))
        )

    run, last = bound(ops, slice(None)), slice(-_COMPARED_ROWS, None)
    whole, notes = run(), []
    assert torch.equal(whole[-1:], bound(ops, slice(-1, None))()), "a row has other bits when it is alone"
    if case.tolerance is not None:
        error = _error(whole[last].cpu(), bound(load_backend("reference", 1), last)())
        assert error <= case.tolerance, f"off by {error:.2g}, which is more than {case.tolerance}"
        notes.append(f"off by {error:.1g}")
    taken, least = seconds(run), max(case.bytes / limits["copy"], case.flops / limits[case.unit])
    notes += [f"{taken * 1e6:.1f} us", f"{case.bytes / taken / 1e9:.0f} GB/s"]
    notes += [f"{case.flops / taken / 1e12:.0f} TFLOP/s"] if case.flops else []
    target = _TARGETS.get(case.name.split(",")[0])
    return ", ".join([*notes, f"{least / taken:.0%} of its roofline"]) + (f" (target {target})" if target else "")


def checks(ops: Ops, limits: dict[str, float], folder: Path) -> Iterator[tuple[str, str, Callable[[], str]]]:
    device = ops.device.type
    sizes = (2, 3, 16) if INTERPRETED else (64, 2048, 8192)  # rows in decode and in prefill, and the context
    for model, config in ({"toy": TINY} if INTERPRETED else REAL).items():
        made = cases(parse_config(config), *sizes)
        while True:
            with ops.device:
                case = next(made, None)
            if case is None:
                break
            yield model, case.name, partial(check_kernel, case, ops, limits)
    model, config = ("toy", TINY) if INTERPRETED else ("slice", SLICE)
    plain = Steps(config, folder / "plain", device, "bfloat16")
    fp8 = Steps(config | FP8_WEIGHTS, folder / "fp8", device, "fp8_e4m3")
    for kind, steps in {"fp8": fp8}.items() if INTERPRETED else {"bfloat16": plain, "fp8": fp8}.items():
        yield model, f"batches, chunks and drafts, {kind}", steps.invariance
        yield model, f"graph replay against eager, {kind}", steps.replay
        yield model, f"hand-off, {kind}", steps.hand_off
    if not INTERPRETED:
        yield model, "waits in a step", fp8.waits
    yield model, f"transformers, after {plain.length} tokens", plain.against_transformers


def main() -> int:
    if not (INTERPRETED or torch.cuda.is_available()):
        print("gpu-check: torch sees no GPU. TRITON_INTERPRET=1 runs toy shapes on the CPU.", file=sys.stderr)
        return 2
    torch.manual_seed(0)
    began, failures = time.monotonic(), 0
    ops = load_backend("triton", 1, "cpu" if INTERPRETED else "cuda", "bfloat16")
    limits = ceilings(ops.device.type)
    print(f"{'No GPU' if INTERPRETED else torch.cuda.get_device_name()}, torch {torch.__version__}, {ops.numerics}")
    rates = f"{limits['bfloat16'] / 1e12:.0f} TFLOP/s in bfloat16, {limits['fp8'] / 1e12:.0f} in FP8"
    print(f"Ceilings: copy {limits['copy'] / 1e9:.0f} GB/s, {rates}\n")
    print("| Model | Check | StepResult | Figures |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for model, name, check in checks(ops, limits, Path(folder)):
            try:
                result = f"ok | {check()}"
            except Exception as error:  # the other checks still have something to say
                traceback.print_exc()
                result, failures = f"FAILED | {error!r:.150}", failures + 1
            print(f"| {model} | {name} | {result} |", flush=True)
    print(f"\n{failures} failed, in {time.monotonic() - began:.0f} s")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
