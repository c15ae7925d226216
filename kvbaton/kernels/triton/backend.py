"""The op set in Triton: allocate each output, pick tiles from the model's shape alone, launch.

Nothing that follows the batch is specialised on, so a row meets the same machine code whatever runs beside it.
"""

import math
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvbaton.kernels.ops import (
    FP8_BLOCK,
    Cache,
    Draws,
    Entries,
    ExpertTable,
    Norming,
    Rotation,
    Routing,
    Rows,
    Scaled,
    Snapshots,
    Window,
)
from kvbaton.kernels.quantization import FP4_PAIR, FP8
from kvbaton.kernels.triton import attention, choose, compress, matmul, rowwise
from kvbaton.kernels.triton.common import INTERPRETED, View, tl, triton
from kvbaton.kernels.triton.routing import route
from kvbaton.kernels.triton.streams import collapse_streams, mix_streams
from kvbaton.rounding import cdiv

_RECORDED_ROWS = 512
_TILE_VALUES = 2048  # of a kernel that only streams
_SHARED_BYTES = 216 << 10  # for attention's queries and keys, of an SM's 227 KiB
_SCORE_BYTES = 512 << 20  # a long prompt's index scores are taken a few rows at a time
_INDEX_SPAN = 1024


class Packed(NamedTuple):
    weight: Tensor  # [stack, outputs, inputs]
    blocks: Tensor | None  # FP8 and FP4: [stack, blocks, outputs]
    gains: Tensor | None  # int8: [stack, outputs]
    bias: Tensor | None

    @property
    def shape(self) -> tuple[int, int, int]:
        stack, outputs, columns = self.weight.shape
        return stack, outputs, 2 * columns if self.weight.dtype == FP4_PAIR else columns


def _tile(width: int, least: int = 16) -> int:
    return max(least, 1 << (width - 1).bit_length())


def _streaming(rows: int, width: int, whole: bool = False) -> tuple[tuple[int, int], dict[str, int]]:
    """A grid and a tile. A kernel that sums along rows needs them `whole`."""
    columns = _tile(width) if whole else min(_tile(width), _TILE_VALUES)
    height = max(1, _TILE_VALUES // columns)
    tile = {"ROWS": height, "COLUMNS": columns, "num_warps": 8 if columns > _TILE_VALUES else 4}
    return (cdiv(rows, height), cdiv(width, columns)), tile


def _attention_tile(heads: int, value: int, rest: int, dot: Any, many_keys: bool) -> tuple[int, int]:
    """Heads and keys in a tile. A key is `value` columns that are summed, and a `rest` that is only scored."""
    key_bytes = (_tile(value) + (_tile(rest) if rest else 0)) * dot.primitive_bitwidth // 8
    # With 64 keys, ptxas makes each tensor-core instruction wait for the one before, except in MLA with FP8 keys.
    span, keys = (min(64, _tile(heads)), 64 if many_keys else 32) if dot == tl.bfloat16 else (16, 16)
    while max(span, keys) > 16 and ((span + 2 * keys) * key_bytes > _SHARED_BYTES or span * _tile(value) > 32768):
        span, keys = max(16, span // 2), max(16, keys // 2)
    return span, keys


def _parts(cache: Any) -> tuple[Tensor, Tensor | None]:
    return cache if isinstance(cache, Scaled) else (cache, None)


def _argument(value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim > 1:
        return View(value, value.stride(0), value.stride(1) if value.ndim > 2 else 0)
    return value


class TritonOps:
    def __init__(self, device: str, dtype: str) -> None:
        self.device, self._narrow = torch.device(device), dtype == "bfloat16"
        hardware = "interpreter"
        if device == "cuda":
            if not torch.cuda.is_available():
                raise ValueError(f"--device cuda: torch {torch.__version__} cannot use this host's GPUs")
            major, minor = torch.cuda.get_device_capability()
            hardware = f"sm_{major}{minor}"
            if major not in (9, 10):  # the others lack FP8, or the shared memory
                raise ValueError(f"the Triton kernels need a GPU such as the H100 (sm_90), and this one is {hardware}")
        self.numerics = f"triton-1 ({triton.__version__}, {hardware})"
        self._graph_memory = torch.cuda.graph_pool_handle() if device == "cuda" else None
        # The interpreter keeps its state in globals, and checksums are taken on other threads.
        self._turn: AbstractContextManager[Any] = threading.Lock() if INTERPRETED else nullcontext()

    def run(self, kernel: Any, grid: tuple[int, ...], arguments: list[Any], constants: dict[str, Any]) -> None:
        with self._turn:
            kernel[grid](*arguments, **constants)

    def _launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        self.run(kernel, grid, [_argument(arg) for arg in args], constants | {"enable_fp_fusion": True})

    def recorded_rows(self, rows: int) -> int:
        step = 1 if rows <= 8 else 8 if rows <= 64 else 32
        return rows + -rows % step if rows <= _RECORDED_ROWS else 0

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """The first call is eager, which loads the kernels. Graphs share memory, so results are copied out."""
        if self._graph_memory is None:
            return function
        graph, results = torch.cuda.CUDAGraph(), list[Tensor]()

        def replay() -> Tensor:
            if results:
                graph.replay()
                return results[0].clone()
            eager = function()
            with torch.cuda.graph(graph, self._graph_memory, capture_error_mode="thread_local"):
                results.append(function())
            return eager

        return replay

    def call(self, function: Callable[..., None], *tensors: Tensor) -> None:
        function(*tensors)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def pack(self, weight: Tensor, bias: Tensor | None = None, scale: Tensor | None = None) -> Packed:
        def kept(tensor: Tensor) -> Tensor:
            return self.empty(*tensor.shape, dtype=tensor.dtype).copy_(tensor)

        if weight.ndim == 2:
            weight, scale = weight[None], None if scale is None else scale[None]
        blocks = kept(scale.mT) if scale is not None and weight.dtype in (FP8, FP4_PAIR) else None
        gains = kept(scale) if scale is not None and blocks is None else None
        return Packed(kept(weight), blocks, gains, None if bias is None else kept(bias))

    def _operands(self, x: Tensor, matrix: Packed) -> tuple[tuple[Tensor | None, ...], dict[str, int]]:
        """Rows in the type that this matrix multiplies in, their scales, and the matrix; and a tile for them."""
        if not self._narrow or matrix.weight.dtype == torch.float32:
            return (x, None, *matrix[:3]), {"ROWS": 16, "COLUMNS": 32, "DEPTH": 64, "num_stages": 3}
        (stack, outputs, inputs), fp8 = matrix.shape, matrix.weight.dtype == FP8
        rounded = self.empty(*x.shape, dtype=FP8 if fp8 else torch.bfloat16)
        scales = self.empty(*x.shape[:-1], cdiv(inputs, FP8_BLOCK)) if fp8 else None
        grid = (cdiv(len(x), 16), cdiv(inputs, FP8_BLOCK), x.shape[1] if x.ndim > 2 else 1)
        self._launch(matmul.quantize, grid, rounded, scales, x, len(x), inputs, ROWS=16)
        # One row must still spread over the SMs, since a sum is never split.
        columns = 128 if stack * outputs >= 16384 else 64 if stack * outputs >= 4096 else 32
        tile = {"ROWS": 64, "COLUMNS": columns, "DEPTH": FP8_BLOCK if fp8 else 64, "num_stages": 4}
        return (rounded, scales, *matrix[:3]), tile

    def linear(self, x: Tensor, matrix: Packed, residual: Tensor | None = None) -> Tensor:
        stack, outputs, inputs = matrix.shape
        out, (operands, tile) = self.empty(*x.shape[:-1], outputs), self._operands(x, matrix)
        grid = (cdiv(len(x), tile["ROWS"]), cdiv(outputs, tile["COLUMNS"]), stack)
        self._launch(matmul.linear, grid, out, *operands, matrix.bias, residual, len(x), outputs, inputs, **tile)
        return out

    def swiglu(self, x: Tensor, limit: float = math.inf) -> Tensor:
        out = self.empty(len(x), x.shape[1] // 2)
        grid, tile = _streaming(len(x), out.shape[1])
        self._launch(rowwise.swiglu, grid, out, x, *out.shape, float(limit) if limit < math.inf else None, **tile)
        return out

    def route(
        self, logits: Tensor, bias: Tensor | None, routing: Routing, table: ExpertTable | None = None
    ) -> tuple[Tensor, Tensor]:
        (rows, experts), k = logits.shape, routing.experts_per_token
        chosen, weights = self.empty(rows, k, dtype=torch.int32), self.empty(rows, k)
        height = max(4, 1024 // _tile(experts))
        inputs = (logits, bias, *(table or (None, None)), rows, float(routing.scale))
        leaders = min(routing.experts_per_group_score, experts // routing.groups)
        rule = (experts, *routing[:4], routing.scoring, leaders, height, _tile(experts))
        self._launch(route, (cdiv(rows, height),), chosen, weights, *inputs, *rule)
        return chosen, weights

    def _expert_linear(self, x: Tensor, matrix: Packed, order: Tensor, counts: Tensor) -> Tensor:
        (experts, outputs, inputs), pairs = matrix.shape, len(order)
        out, (operands, tile) = self.empty(pairs, outputs), self._operands(x, matrix)
        grid = (min(pairs, experts + pairs // tile["ROWS"]), cdiv(outputs, tile["COLUMNS"]))
        sizes = (experts, outputs, inputs, pairs // len(x), _tile(experts))
        self._launch(matmul.expert_linear, grid, out, *operands, order, counts, *sizes, **tile)
        return out

    def experts(
        self,
        x: Tensor,
        gate_up: Packed,
        down: Packed,
        chosen: Tensor,
        weights: Tensor,
        residual: Tensor,
        limit: float = math.inf,
    ) -> Tensor:
        order, counts = (self.empty(size, dtype=torch.int32) for size in (chosen.numel(), len(down.weight)))
        self._launch(matmul.sort_by_expert, (len(counts),), order, counts, chosen.flatten(), len(order), CHUNK=1024)
        hidden = self.swiglu(self._expert_linear(x, gate_up, order, counts), limit)
        return self._combine(self._expert_linear(hidden, down, order, counts), chosen, len(counts), weights, residual)

    def add_experts(self, outputs: Tensor, places: Tensor, weights: Tensor, residual: Tensor) -> Tensor:
        return self._combine(outputs[places.flatten().clamp(min=0)], places, len(outputs), weights, residual)

    def _combine(self, results: Tensor, chosen: Tensor, limit: int, weights: Tensor, residual: Tensor) -> Tensor:
        """`results` has a row for each choice. Those that are not from 0 up to `limit` are left out."""
        out, (grid, tile) = self.empty(*residual.shape), _streaming(*residual.shape)
        sizes = (*residual.shape, limit, chosen.shape[1])
        self._launch(matmul.combine, grid, out, results, chosen, weights, residual, *sizes, **tile)
        return out

    def store(
        self, cache: Cache, slots: Tensor | None, x: Tensor, norming: Norming | None, rotation: Rotation | None
    ) -> None:
        """Without slots, `cache` is a plain output of the shape of `x`."""
        groups, width = x.shape[1] if x.ndim > 2 else 1, x.shape[-1]
        (field, scales), (grid, tile) = _parts(cache), _streaming(len(x) * groups, width, whole=True)
        positions, table, interleaved = rotation or (None, None, False)
        shape = (0 if table is None else table.shape[1] // 2, groups if slots is None else field.shape[1], width)
        steps = (*(norming or (None, 0.0, None)), positions, table, len(x) * groups, interleaved, groups)
        self._launch(rowwise.store, grid, field, scales, slots, x, *steps, *shape, **tile)

    def norm(
        self, x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        out = self.empty(*x.shape) if out is None else out
        self.store(out, None, x, Norming(weight, eps, bias), None)
        return out

    def write(self, field: Tensor, slots: Tensor, x: Tensor) -> None:
        self.store(field, slots, x, None, None)

    def rope(self, x: Tensor, positions: Tensor, table: Tensor, interleaved: bool, inverse: bool = False) -> None:
        rows, heads, width = x.shape
        grid, tile = _streaming(rows * heads, width // 2, whole=True)
        shape = (rows * heads, interleaved, inverse, heads, width // 2)
        self._launch(rowwise.rope, grid, x, positions, table, *shape, **tile)

    def read(self, field: Tensor, slots: Tensor, out: Tensor | None = None) -> Tensor:
        out = self.empty(len(slots), field.shape[2]) if out is None else out
        grid, tile = _streaming(len(out), out.shape[1])
        self._launch(rowwise.read, grid, out, field, slots, *out.shape, field.shape[1], **tile)
        return out

    def _dot(self, field: Tensor) -> Any:
        return tl.bfloat16 if self._narrow and field.dtype != torch.float32 else tl.float32

    def index_scores(self, query: Tensor, weights: Tensor, keys: Cache, rows: Rows, first: int, k: int) -> Tensor:
        (count, heads, width), (field, scales) = query.shape, _parts(keys)
        scores, dot = self.empty(count, rows.context + -rows.context % 16), self._dot(field)
        shape = (heads, width, field.shape[1], dot, _tile(heads), min(FP8_BLOCK, _tile(width)), 64, _INDEX_SPAN)
        inputs = (query, weights, field, scales, *rows[:3], first, k)
        self._launch(attention.index_scores, (count, cdiv(rows.context, _INDEX_SPAN)), scores, *inputs, *shape)
        return scores

    def select(self, query: Tensor, weights: Tensor, keys: Cache, rows: Rows, first: int, k: int) -> Tensor:
        selected = self.empty(len(query), k, dtype=torch.int32)
        step = max(1, _SCORE_BYTES // (64 * rows.context)) * 16  # whole sixteens keep every slice aligned alike
        for start in range(0, len(query), step):
            part = slice(start, start + step)
            some = rows._replace(positions=rows.positions[part], sequences=rows.sequences[part])
            scores = self.index_scores(query[part], weights[part], keys, some, first, k)
            inputs = (scores, some.positions, first, k)
            self._launch(choose.top_k, (len(scores),), selected[part], *inputs, CHUNK=4096, num_warps=16)
        return selected

    def _selection(self, selected: Tensor | None) -> tuple[Tensor, int]:
        """A width of 0 stands for no selection, so that the same code runs either way."""
        return (self.empty(1, dtype=torch.int32), 0) if selected is None else (selected.flatten(), selected.shape[1])

    def attend(
        self,
        query: tuple[Tensor, Tensor],
        cache: tuple[Cache, Tensor],
        rows: Rows,
        first: int,
        selected: Tensor | None,
        scale: float,
    ) -> Tensor:
        (count, heads, rope), (latents, scales) = query[1].shape, _parts(cache[0])
        latent, dot = latents.shape[2], self._dot(latents)
        span, keys = _attention_tile(heads, latent, rope, dot, many_keys=scales is not None)
        out, selection = self.empty(count, heads, latent), self._selection(selected)
        inputs = (query[0] if query[0].shape[2] else None, query[1], latents, scales, cache[1], *rows[:3], *selection)
        shape = (
            heads,
            latent,
            rope,
            latents.shape[1],
            dot,
            span,
            min(FP8_BLOCK, _tile(latent)),
            min(FP8_BLOCK, _tile(rope)),
            keys,
        )
        grid = (count * cdiv(heads, span),)
        self._launch(attention.attend, grid, out, *inputs, first, scale, *shape, num_warps=8, num_stages=2)
        return out

    def attend_window(
        self, query: Tensor, window: Window, entries: Entries | None, rows: Rows, sinks: Tensor, scale: float
    ) -> Tensor:
        (count, heads, width), (latents, _) = query.shape, _parts(window.ring[0])
        latent, dot, out = latents.shape[2], self._dot(latents), self.empty(*query.shape)
        span, keys = _attention_tile(heads, width, 0, dot, many_keys=False)
        caches = (window.ring, window.fresh, entries.cache if entries else (None, None))
        fields = [field for latents, ropes in caches for field in (*_parts(latents), ropes)]
        visible = (entries.last, *self._selection(entries.selected)) if entries else (None, None, 0)
        inputs = (*query.split([latent, width - latent], 2), *fields, *rows[:3], window.starts, *visible, sinks)
        paging = (window.size, window.page_size, latents.shape[1], entries.cache[1].shape[1] if entries else 0)
        shape = (latent, width - latent, dot, span, min(FP8_BLOCK, _tile(width - latent)), keys)
        arguments = (out, *inputs, window.first, scale, heads, *paging, *shape)
        self._launch(attention.attend_window, (count * cdiv(heads, span),), *arguments, num_warps=8, num_stages=2)
        return out

    def compress(self, x: Tensor, bias: Tensor, snapshots: Snapshots, positions: Tensor, starts: Tensor) -> Tensor:
        width, (_, slots, state_width) = bias.shape[1] // snapshots.overlap, snapshots.field.shape
        out, states, columns = self.empty(len(x), width), self.empty(len(x), state_width), min(128, _tile(width))
        inputs = (x, bias, *snapshots, positions, starts, len(bias), slots, width, columns)
        self._launch(compress.compress, (len(x), cdiv(width, columns)), out, states, *inputs)
        self.write(snapshots.field, snapshots.slots, states)
        return out

    def collapse_streams(self, streams: Tensor, logits: Tensor, eps: float) -> Tensor:
        out = self.empty(len(streams), streams.shape[2])
        grid, tile = _streaming(len(out), out.shape[1])
        self._launch(collapse_streams, grid, out, streams, logits, float(eps), *streams.shape, **tile)
        return out

    def mix_streams(self, streams: Tensor, update: Tensor, logits: Tensor, iterations: int, eps: float) -> Tensor:
        out, (grid, tile) = self.empty(*streams.shape), _streaming(len(update), update.shape[1])
        self._launch(mix_streams, grid, out, streams, update, logits, iterations, float(eps), *streams.shape, **tile)
        return out

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        out = self.empty(len(logits), dtype=torch.int32)
        self._launch(choose.sample, (len(out),), out, logits, *draws, logits.shape[1], CHUNK=2048, num_warps=16)
        return out

    def finite_rows(self, logits: Tensor) -> Tensor:
        return logits.isfinite().all(1).int()

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = self.empty(*logits.shape)
        self._launch(choose.log_softmax, (len(out),), out, logits, logits.shape[1], CHUNK=4096, num_warps=16)
        return out

    def checksums(self, pool: Tensor, pages: Tensor) -> Tensor:
        words, out = pool.view(torch.int64), self.empty(len(pages), dtype=torch.int64).zero_()
        grid = (len(pages), cdiv(words.shape[1], _TILE_VALUES))
        self._launch(rowwise.checksums, grid, out, words, pages, words.shape[1], COLUMNS=_TILE_VALUES)
        return out
