"""Builds the full-size models on the meta device, and compiles for sm_90 every kernel that they launch. Needs no GPU.

python -m benchmarks.gpu.sm90 [--tp-slices N] [--json]
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.geometries import REAL, V4, Config, write_config
from kvbaton.engine.batch import Batch
from kvbaton.engine.cache.pool import PagePool
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.distributed.group import TensorParallelGroup
from kvbaton.engine.models.family import Model
from kvbaton.engine.models.loader import Region, WeightLoader, dummy_stored_tensor
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.models.rope import RotaryTables
from kvbaton.engine.options import EngineOptions
from kvbaton.kernels.ops import Draws, Rows
from kvbaton.kernels.quantization import FP4_PAIR, FP8
from kvbaton.kernels.triton.backend import TritonOps
from kvbaton.kernels.triton.common import View, triton
from kvbaton.rounding import cdiv

_CONTEXT = 8192


class Hopper:
    """As much of a driver as compiling takes, so that kernels are specialised just as a real launch would do it."""

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        return triton.backends.compiler.GPUTarget("cuda", 90, 32)


class CompilingOps(TritonOps):
    def __init__(self) -> None:
        super().__init__("meta", "bfloat16")
        self.compiled: dict[str, tuple[Any, str]] = {}

    def run(self, kernel: Any, grid: tuple[int, ...], arguments: list[Any], constants: dict[str, Any]) -> None:
        assert grid[0] > 0 and all(0 < size < 65536 for size in grid[1:]), f"CUDA refuses the grid {grid}"
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **constants)
        types = {str(arg.data.dtype) for arg in arguments[1:] if isinstance(arg, View)}
        kinds = {FP4_PAIR: "fp4", FP8: "fp8", torch.bfloat16: "bfloat16"}
        kind = next((name for dtype, name in kinds.items() if str(dtype) in types), "float32")
        self.compiled[compiled.hash] = compiled, kind


class MetaWeights(WeightLoader):
    """Has every tensor's shape and type, no values, and a record of what was asked for."""

    def __init__(self, engine_config: EngineConfig, ops: TritonOps) -> None:
        checkpoint = engine_config.checkpoints["target"]
        super().__init__(
            checkpoint, ops, engine_config.dtype, None, TensorParallelGroup(num_shards=engine_config.num_shards)
        )
        quantized = checkpoint.fp8_weights | checkpoint.fp4_weights
        self.unread = set(checkpoint.config.tensors) | {f"{name}_scale_inv" for name in quantized}
        self._alike: dict[Any, Tensor] = {}  # most are experts, and making even an empty one takes a while

    def read_raw(self, name: str, region: Region = ()) -> Tensor:
        self.unread.discard(name)
        if (kind := re.sub(r"experts\.\d+", "experts", name)) not in self._alike:
            with torch.device("meta"):
                self._alike[kind] = dummy_stored_tensor(self._checkpoint, name)
        return self._alike[kind][region]


def build(config: Config, cache_dtype: str, ops: TritonOps, slices: int = 1) -> tuple[Model, MetaWeights, PagePool]:
    with tempfile.TemporaryDirectory() as folder:
        path, page_size = write_config(config, Path(folder)), max(64, parse_config(config).DEFAULT_PAGE_SIZE)
        options = EngineOptions(
            path, load_format="dummy", kv_cache_dtype=cache_dtype, page_size=page_size, tp_slices=slices
        )
        engine_config = EngineConfig(options)
    weights, pool = MetaWeights(engine_config, ops), PagePool(engine_config.layout, 1024, ops)
    rotary = RotaryTables(_CONTEXT, _CONTEXT, ops.device)
    return engine_config.model.build(weights, pool.fields_of("target"), rotary), weights, pool


def _launch_everything(model: Model, pool: PagePool, ops: TritonOps, rows: int, context: int) -> None:
    assert model.mtp is not None
    column, tables = ops.empty(rows, dtype=torch.int32), ops.empty(rows, _CONTEXT // 64, dtype=torch.int32)
    batch = Batch(column, column, column, column, Rows(column, column, tables, context), defaultdict(lambda: column))
    hidden = model.mtp.forward(model.embed(batch), model.forward(batch), batch)
    logits = model.logits(hidden)
    ops.sample(logits, Draws(ops.empty(rows, 4), ops.empty(rows, 2, dtype=torch.int64)))
    ops.log_softmax(logits)
    ops.write(model.mtp.carry, column, hidden)
    ops.checksums(pool.data, column)


@cache
def _describe(compiled: Any, kind: str) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        wgmma = "wgmma.mma_async" in compiled.asm["ptx"]
        disassemble = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", file.name]
        code = subprocess.check_output(disassemble, text=True) if wgmma else ""
    figures = dict(re.findall(r"(REG|STACK):(\d+)", usage))
    return {
        "kernel": compiled.name,
        "operands": kind,
        "registers": int(figures["REG"]),
        "spilled": int(figures["STACK"]),
        "shared": compiled.metadata.shared,
        "wgmma": wgmma,
        "serialized": wgmma and code.count("WARPGROUP.DEPBAR") >= code.count("GMMA"),  # a wait after each one
    }


def compile_all(slices: int) -> list[dict[str, Any]]:
    """A line for each variant. A layer of each kind stands for the rest, which have the same shapes."""
    triton.runtime.driver.set_active(Hopper())
    lines = []
    shortened = {name: config | {"num_hidden_layers": 2, "first_k_dense_replace": 1} for name, config in REAL.items()}
    v4_layers = {"num_hidden_layers": 2, "compress_ratios": [4, 128, 0], "num_hash_layers": 1}
    for name, short in (shortened | {name: config | v4_layers for name, config in V4.items()}).items():
        ops = CompilingOps()
        for cache_dtype, weights in ("fp8_e4m3", {}), ("bfloat16", {"quantization_config": None}):
            model, _, pool = build(short | weights, cache_dtype, ops, slices)
            _launch_everything(model, pool, ops, 64, _CONTEXT)
            count = len(ops.compiled)
            for rows, context in (1, _CONTEXT), (333, 2 * _CONTEXT), (5, short["index_topk"]):
                _launch_everything(model, pool, ops, rows, context)
            assert len(ops.compiled) == count, "a kernel's code depends on the batch"
        lines += [{"model": name} | _describe(*variant) for variant in ops.compiled.values()]
    return lines


def table(lines: list[dict[str, Any]]) -> str:
    """The worst figures among each kernel's variants."""
    out = ["| Kernel | Operands | Variants | Registers | Spilled bytes | Shared KiB | wgmma |", "|---" * 7 + "|"]
    for key in sorted({(line["kernel"], line["operands"]) for line in lines}):
        same = [line for line in lines if (line["kernel"], line["operands"]) == key]
        registers, spilled, shared = (max(line[name] for line in same) for name in ("registers", "spilled", "shared"))
        cells = (*key, len(same), registers, spilled, cdiv(shared, 1024), "yes" * all(line["wgmma"] for line in same))
        out.append("| " + " | ".join(map(str, cells)) + " |")
    return "\n".join(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print every variant")
    parser.add_argument("--tp-slices", type=int, default=1, help="the shapes that tensor parallelism gives")
    args = parser.parse_args()
    print((json.dumps if args.json else table)(compile_all(args.tp_slices)))
