"""Times a whole layer of one rank, at real widths. Each collective is replaced by one copy."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.gpu.timing import DEVICE, Figures, microseconds_by_kernel, seconds
from gpu_checks.geometries import FP8_WEIGHTS, TINY, V32
from gpu_checks.rank import Rank
from kvbaton.engine.distributed.mesh import all_gather_single
from kvbaton.kernels.triton.backend import TritonOps
from kvbaton.kernels.triton.common import INTERPRETED
from kvbaton.kernels.triton.tiling import MatmulTile, Tiling

Shape = tuple[int, int, int]  # sequences, rows of each, context
TARGETS_US = {(1, 1, 8192): 250, (64, 1, 8192): 800, (1, 4096, 32768): 6000}  # on an H100
SHAPES = [(*batch, context) for context in (8192, 32768, 131072) for batch in ((1, 1), (64, 1), (64, 4), (1, 4096))]
TOY_SHAPES = [(2, 1, 12)]


class Layer:
    """An MoE layer of DeepSeek-V3.2. Its cache has random keys, and past 1M tokens sequences share pages."""

    def __init__(self, ops: TritonOps) -> None:
        self._ops = ops
        self._tiling = ops.launch.tiling
        model, ranks, tokens = (TINY, 2, 64) if INTERPRETED else (V32, 8, 1 << 20)
        model = model | {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_nextn_predict_layers": 0}
        flags: dict[str, Any] = {"device": DEVICE, "kernel_backend": "triton"}
        if ops.launch.card.has_fp8:
            model |= FP8_WEIGHTS
            flags["kv_cache_dtype"] = "fp8_e4m3"
        else:
            model |= {"quantization_config": None}
        self._rank = Rank(model, ops, ranks, tokens, **flags)
        for name, field in self._rank.pool.fields.items():
            field.copy_(torch.ones(()) if name.endswith("scale") else torch.randn(field.shape, device=field.device))

    def _pass(self, shape: Shape) -> Callable[[], Tensor]:
        torch.manual_seed(0)
        batch = self._rank.batch(*shape)
        _, rows_each, _ = shape
        if rows_each < 64:  # a decode batch runs in a graph, which is captured for the whole context
            context = 16 if INTERPRETED else self._rank.config.context_length
            batch = batch._replace(rows=batch.rows._replace(context=context))
        hidden = torch.randn(len(batch.tokens), self._rank.config.model.hidden_size).to(DEVICE, torch.bfloat16)
        return partial(self._rank.run_layer, 0, hidden, batch)

    def time(self, shape: Shape) -> Figures:
        run = self._pass(shape)
        assert run().isfinite().all()
        target = {"target on an H100, us": TARGETS_US[shape]} if shape in TARGETS_US else {}
        return {"us": seconds(run) * 1e6, **target, "us by kernel": microseconds_by_kernel(run)}

    def try_tiling(self, changes: dict[str, Any], keeps_bits: bool) -> Figures:
        """Times another tiling, and reports whether it gives the usual tiling's bits.

        With `keeps_bits` it must, as must every tiling that the batch's size can choose.
        """
        figures = Figures()
        for shape in TOY_SHAPES if INTERPRETED else TARGETS_US:
            run = self._pass(shape)
            usual = run()
            self._ops.launch.tiling = self._tiling._replace(**changes)
            try:
                result = run()
                taken = seconds(run)
            finally:
                self._ops.launch.tiling = self._tiling
            is_same = torch.equal(result, usual)
            digest = zlib.crc32(result.view(torch.uint8).cpu().numpy().data)
            assert is_same or not keeps_bits, f"the bits changed at {shape}"
            figures[str(shape)] = {"us": taken * 1e6, "same bits": is_same, "hash": f"{digest:08x}"}
        return figures


def other_tilings(usual: Tiling) -> Iterator[tuple[dict[str, Any], bool]]:
    """Yields changes to the usual tiling, each with whether the batch's size can choose it."""
    for tile in usual.matmul_tiles:
        yield {"matmul_tiles": (tile,) * 3}, True
    yield from (({"most_split_rows": rows}, True) for rows in (0, 128))
    yield from (({"index_programs": count}, True) for count in (256, 4096))
    small, _, large = usual.matmul_tiles
    yield {"matmul_tiles": (small._replace(stages=3), MatmulTile(32, 64, 4, 6), large._replace(stages=3))}, False
    yield {"matmul_tiles": (small._replace(stages=10), MatmulTile(64, 128, 8, 4), MatmulTile(64, 128, 4, 3))}, False
    others = {"index_rows": 1, "index_keys": 128, "attention_stages": 2, "attention_keys": 32}
    yield from (
        ({name: value}, False) for name, value in (others | {"attention_warps": 4, "top_k_tile": 16384}).items()
    )


def collectives_in_a_graph(folder: str) -> Figures:
    """Times collectives in a process group of one rank, which is all that one card can show."""
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", f"file://{folder}/store", rank=0, world_size=1)
    x = torch.arange(7168, device=DEVICE).bfloat16()
    gathered, exchanged = torch.zeros(2, *x.shape, dtype=x.dtype, device=DEVICE)

    def both() -> None:
        dist.all_to_all_single(exchanged, x, [len(x)], [len(x)])
        all_gather_single(gathered, exchanged)

    taken = seconds(both)
    assert torch.equal(gathered, x)
    return {"us": taken * 1e6}
