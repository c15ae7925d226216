"""Checks and times the GPU path, and writes JSON. The exit status is 1 if a check fails; speed never fails one.

python -m gpu_checks.check [--parts engines layers] [--output FILE]
TRITON_INTERPRET=1 python -m gpu_checks.check    # the same code at toy shapes, whose times mean nothing
python -m gpu_checks.simulated gpu_checks.check  # at toy shapes too, but through the CUDA branches

Each part has a process of its own, since one bad access spoils a CUDA context, and is stopped before ten minutes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import layers
from benchmarks.gpu.kernels import check_kernel
from benchmarks.gpu.timing import DEVICE, Figures, ceilings, python_module
from gpu_checks.cases import Case, Sizes, cases
from gpu_checks.engines import Steps
from gpu_checks.families import FAMILIES
from gpu_checks.family_cases import REAL_WIDTHS, TOY_WIDTHS, family_cases
from gpu_checks.geometries import FP8_WEIGHTS, REAL, SLICE, TINY
from kvbaton.engine.checkpoint.formats import FP8
from kvbaton.engine.checkpoint.quantization_config import read_scheme
from kvbaton.engine.models.registry import parse_config
from kvbaton.kernels.triton.backend import TritonOps, open_launcher
from kvbaton.kernels.triton.common import INTERPRETED, triton

_PART_LIMIT_S = 570
_NOT_RUN = {"ok": None, "error": "NIXL is not installed"}
_RESULTS = {True: "ok", False: "FAILED", None: "not run"}
Checks = Iterator[tuple[str, Callable[[], Figures] | None]]  # None for one that needs NIXL, if that is missing


def _engines(ops: TritonOps, folder: Path) -> Checks:
    config = TINY if INTERPRETED else SLICE
    kinds = {"bfloat16": Steps(config, folder / "plain", DEVICE, "bfloat16")}
    if ops.launch.card.has_fp8:
        kinds["fp8"] = Steps(config | FP8_WEIGHTS, folder / "fp8", DEVICE, "fp8_e4m3")
    for kind, steps in list(kinds.items())[-1 if INTERPRETED else 0 :]:
        yield f"batches, chunks and drafts, {kind}", steps.invariance
        yield f"graph replay against eager, {kind}", steps.replay
        yield f"hand-off, {kind}", steps.hand_off
    if DEVICE == "cuda":
        yield "waits in a step", steps.waits
    yield "against transformers", kinds["bfloat16"].against_transformers
    yield "the last pages of a large pool", steps.last_pages


def _plain_steps(folder: Path) -> Steps:
    return Steps(TINY if INTERPRETED else SLICE, folder, DEVICE, "bfloat16")


def _update(ops: TritonOps, folder: Path) -> Checks:
    yield "a weight update, beside and in place", _plain_steps(folder).update


def _ucx(ops: TritonOps, folder: Path) -> Checks:
    if not find_spec("nixl"):
        yield "a hand-off over UCX", None
        return
    from gpu_checks import ucx

    yield "a hand-off over UCX", partial(ucx.hand_off, _plain_steps(folder))


def _families(ops: TritonOps, folder: Path) -> Checks:
    for number, (name, (for_gpu, for_interpreter)) in enumerate(FAMILIES.items()):
        config = for_interpreter if INTERPRETED else for_gpu
        if config and (ops.launch.card.has_fp8 or FP8 not in read_scheme(config).usual_formats):
            yield f"batches, chunks and drafts, {name}", Steps(config, folder / str(number), DEVICE, "auto").invariance


def _kernels(model: str, ranks: int, ops: TritonOps, folder: Path) -> Checks:
    sizes = Sizes(2, 3, (16,)) if INTERPRETED else Sizes(64, 4096, (32768, 8192, 131072)[: 3 if ranks > 1 else 1])
    config = parse_config(TINY if INTERPRETED else REAL[model])
    return _checks_of(cases(config, min(ranks, 2) if INTERPRETED else ranks, sizes, ops.launch.card.has_fp8), ops)


def _family_kernels(ops: TritonOps, folder: Path) -> Checks:
    return _checks_of(family_cases(TOY_WIDTHS if INTERPRETED else REAL_WIDTHS), ops)


def _checks_of(made: Iterator[Case], ops: TritonOps) -> Checks:
    limits = ceilings(ops.launch.card.has_fp8)
    yield "ceilings", lambda: dict(limits)
    while True:
        with ops.device:
            case = next(made, None)
        if case is None:
            return
        yield case.name, partial(check_kernel, case, ops, limits)


def _layers(ops: TritonOps, folder: Path) -> Checks:
    layer = layers.Layer(ops)
    for shape in layers.TOY_SHAPES if INTERPRETED else layers.SHAPES:
        yield "{} x {} rows at {}".format(*shape), partial(layer.time, shape)


def _sweep(ops: TritonOps, folder: Path) -> Checks:
    layer = layers.Layer(ops)
    for changes, keeps_bits in islice(layers.other_tilings(ops.launch.tiling), 0, None, 4 if INTERPRETED else 1):
        yield str(changes), partial(layer.try_tiling, changes, keeps_bits)


def _collectives(ops: TritonOps, folder: Path) -> Checks:
    yield "collectives in a graph", partial(layers.collectives_in_a_graph, str(folder))


PARTS: dict[str, Callable[[TritonOps, Path], Checks]] = {
    "engines": _engines,
    "update": _update,
    "ucx": _ucx,
    "kernels": partial(_kernels, "V3.2", 8),
    "layers": _layers,
    "whole-kernels": partial(_kernels, "V3.2", 1),  # with all 128 heads, as a data-parallel rank has
    "glm-kernels": partial(_kernels, "GLM-5", 8),
    "family-kernels": _family_kernels,
    "families": _families,
    "sweep": _sweep,
    "collectives": _collectives,
}


def _briefly(figures: Figures) -> Iterator[str]:
    for key, value in figures.items():
        if isinstance(value, int | float):
            yield f"{key} {value:.3g}"
        elif isinstance(value, str):
            yield f"{key} {value}"


def _run_part(part: str, log: Path) -> None:
    """A line for each check, as soon as it ends."""
    torch.manual_seed(0)
    ops = TritonOps(open_launcher(DEVICE), "bfloat16")
    for name, check in PARTS[part](ops, log.parent):
        try:
            line: dict[str, Any] = {"ok": True, "figures": check()} if check else _NOT_RUN
        except Exception as error:  # the other checks still have something to say
            traceback.print_exc()
            line = {"ok": False, "error": f"{error!r:.300}"}
        with log.open("a") as file:
            print(json.dumps({"check": name} | line), file=file)
        shown = line.get("error") or ", ".join(_briefly(line["figures"]))
        print(f"| {part} | {name} | {_RESULTS[line['ok']]} | {shown} |", flush=True)
    sys.stdout.flush()
    os._exit(0)  # NCCL's teardown can wait for ever on a graph that still exists


def _in_a_process(part: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        log, error = Path(folder) / "checks", None
        log.touch()
        try:
            command = [*python_module(__spec__.name), "--parts", part, "--log", str(log)]
            subprocess.run(command, check=True, timeout=_PART_LIMIT_S)
        except subprocess.SubprocessError as failure:
            error = str(failure)
            print(f"| {part} | the rest | FAILED | {error} |", flush=True)
        lines = [json.loads(line) for line in log.read_text().splitlines()]
    return [*lines, {"check": "the rest", "ok": False, "error": error}] if error else lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"), help="rewritten after each part")
    parser.add_argument("--log", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if DEVICE == "cuda" and not torch.cuda.is_available():
        print("gpu-check: torch sees no GPU. TRITON_INTERPRET=1 runs toy shapes on the CPU.", file=sys.stderr)
        return 2
    if args.log:
        _run_part(args.parts[0], args.log)
    card = "none: Triton's interpreter" if DEVICE == "cpu" else torch.cuda.get_device_name()
    report: dict[str, Any] = {"card": card, "torch": torch.__version__, "triton": triton.__version__, "parts": {}}
    print(f"{report}\n\n| Part | Check | Result | Figures |\n|---|---|---|---|", flush=True)
    for part in args.parts:
        began = time.monotonic()
        report["parts"][part] = {"checks": _in_a_process(part), "seconds": round(time.monotonic() - began)}
        args.output.write_text(json.dumps(report, indent=1))
    failures = sum(line["ok"] is False for part in report["parts"].values() for line in part["checks"])
    print(f"\n{failures} failed. The figures are in {args.output}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
