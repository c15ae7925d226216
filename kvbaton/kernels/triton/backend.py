"""The op set in Triton: allocate each output, and launch.

A row's order of summation follows the model's shape alone. Only tiles and grids that cut no sum follow the batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvbaton.kernels.cards import CARDS, find_card
from kvbaton.kernels.ops import (
    FP8_BLOCK,
    Cache,
    CacheWrite,
    ExpertTable,
    NormParams,
    QuantizedWeight,
    Rotation,
    Routing,
    SamplingInputs,
    Scaled,
    Snapshots,
)
from kvbaton.kernels.triton import choose, compress, matmul, routing, rowwise
from kvbaton.kernels.triton.common import triton
from kvbaton.kernels.triton.launch import Launcher, constants, quantized, rope_of, values_of, view
from kvbaton.kernels.triton.paged import PagedOps
from kvbaton.kernels.triton.products import ExpertLists, Packed, Prerounded, Products
from kvbaton.kernels.triton.streams import collapse_streams, mix_streams
from kvbaton.kernels.triton.tiling import power_of_two, streaming
from kvbaton.refusals import InputError
from kvbaton.rounding import cdiv, round_up

_CHUNK = 2048


class _Routed(Tensor):
    """Choices, with the lists that `route` made of them. Any op on it gives a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    lists: tuple[Tensor, Tensor]


def open_launcher(device: str) -> Launcher:
    """For the calling thread's GPU. The interpreter cuts work up as an H100 does."""
    if device != "cuda":
        return Launcher(torch.device(device), CARDS[90])
    if not torch.cuda.is_available():
        raise InputError(f"--device cuda: torch {torch.__version__} cannot use this host's GPUs")
    major, minor = torch.cuda.get_device_capability()
    card = find_card(torch.cuda.get_device_name(), 10 * major + minor)
    return Launcher(torch.device("cuda", torch.cuda.current_device()), card)


def _addend(residual: Tensor | None) -> Tensor | None:
    return residual if residual is not None and residual.ndim else None


class TritonOps:
    defers_results = True
    records_collectives = True
    pool_is_on_host = False

    def __init__(self, launch: Launcher, dtype: str) -> None:
        self.launch, self.device = launch, launch.device
        hardware = "interpreter" if self.device.type == "cpu" else launch.card.target
        self.numerics = f"triton-2 ({triton.__version__}, {hardware})"
        self.zero = torch.zeros((), dtype=getattr(torch, dtype), device=self.device)
        self._products, self.paged = Products(launch, dtype == "bfloat16"), PagedOps(launch, dtype == "bfloat16")
        self.empty, self.capture = launch.empty, launch.capture
        self.attend_window = self.paged.attend_window
        self.select, self.attend = self.paged.select, self.paged.attend

    def recorded_rows(self, rows: int) -> int:
        """Padding is at most a quarter of a large batch."""
        return round_up(rows, 1 if rows <= 8 else max(8, power_of_two(rows) // 8))

    def call(self, function: Callable[..., None], *tensors: Tensor) -> None:
        function(*tensors)

    def pack(self, weight: Tensor | QuantizedWeight, bias: Tensor | None = None, scale: Tensor | None = None) -> Packed:
        if isinstance(weight, QuantizedWeight):
            weight, scale = weight.values, weight.scales
        return self._products.pack(weight, bias, scale)

    def _empty_sum(self, residual: Tensor | None, *shape: int) -> Tensor:
        return self.empty(*shape, dtype=torch.float32 if residual is None else residual.dtype)

    def _project(self, operand: Cache, matrix: Packed, residual: Tensor | None) -> Tensor:
        out = self._empty_sum(residual, *values_of(operand).shape[:-1], matrix.outputs)
        self._products.linear(out, operand, matrix, _addend(residual))
        return out

    def linear(self, x: Tensor, matrix: Packed, residual: Tensor | None = None) -> Tensor:
        return self._project(self._products.operand(x, matrix), matrix, residual)

    def mlp(self, x: Tensor, gate_up: Packed, down: Packed, residual: Tensor | None, limit: float = math.inf) -> Tensor:
        inner = self._products.empty_operand(down, len(x))
        self._products.linear(inner, self._products.operand(x, gate_up), gate_up, limit=limit)
        return self._project(inner, down, residual)

    def join_heads(self, x: Tensor, by_head: Packed, joint: Packed, residual: Tensor | None) -> Tensor:
        if by_head.outputs % FP8_BLOCK:  # a block of the second product's inputs would lie in two heads
            return self.linear(self.linear(x, by_head).flatten(1), joint, residual)
        inner, heads = self._products.empty_operand(joint, len(x)), (x.shape[1], -1)
        if isinstance(inner, Scaled):
            split: Cache = Scaled(inner.values.unflatten(1, heads), inner.scales.unflatten(1, heads))
        else:
            split = inner.unflatten(1, heads)
        self._products.linear(split, self._products.operand(x, by_head), by_head)
        return self._project(inner, joint, residual)

    def _empty_lists(self, experts: int, pairs: int) -> tuple[Tensor, Tensor]:
        return self.empty(experts * pairs, dtype=torch.int32), self.empty(power_of_two(experts), dtype=torch.int32)

    def route(
        self, logits: Tensor, bias: Tensor | None, rule: Routing, table: ExpertTable | None = None
    ) -> tuple[Tensor, Tensor]:
        (rows, experts), k = logits.shape, rule.experts_per_token
        chosen, weights = self.empty(rows, k, dtype=torch.int32), self.empty(rows, k)
        lists, columns = self._empty_lists(experts, rows * k), power_of_two(experts)
        height, leaders = max(4, 1024 // columns), min(rule.experts_per_group_score, experts // rule.groups)
        inputs = (self.launch.counters(1 + columns), logits, bias, *(table or (None, None)), rows, float(rule.scale))
        shape = (experts, *rule[:4], rule.scoring, leaders, height, columns)
        self.launch(routing.route, (cdiv(rows, height),), chosen, weights, *lists, *inputs, *shape)
        routed = chosen.as_subclass(_Routed)
        routed.lists = lists
        return routed, weights

    def _lists(self, chosen: Tensor, first: int, stop: int) -> ExpertLists:
        if isinstance(chosen, _Routed):
            return ExpertLists(*chosen.lists, first)
        pairs, size = chosen.numel(), power_of_two(stop)
        lists, inputs = self._empty_lists(stop, pairs), (self.launch.counters(1 + size), chosen.flatten(), pairs, stop)
        self.launch(routing.list_pairs, (cdiv(pairs, _CHUNK),), *lists, *inputs, size, _CHUNK)
        return ExpertLists(*lists, first)

    def experts(
        self,
        x: Tensor,
        gate_up: Packed,
        down: Packed,
        chosen: Tensor,
        weights: Tensor,
        residual: Tensor,
        limit: float = math.inf,
        first: int = 0,
    ) -> Tensor:
        products, pairs, stop = self._products, chosen.numel(), first + len(down.weight)
        lists, inner = self._lists(chosen, first, stop), products.empty_operand(down, pairs)
        products.expert_linear(inner, products.operand(x, gate_up), gate_up, lists, len(x), limit)
        results = self.empty(pairs, down.outputs, dtype=self.zero.dtype)
        products.expert_linear(results, inner, down, lists, len(x))
        return self._combine(results, chosen, range(first, stop), weights, residual)

    def add_experts(self, outputs: Tensor, places: Tensor, weights: Tensor, residual: Tensor) -> Tensor:
        return self._combine(outputs[places.flatten().clamp(min=0)], places, range(len(outputs)), weights, residual)

    def _combine(self, results: Tensor, chosen: Tensor, ours: range, weights: Tensor, residual: Tensor) -> Tensor:
        out = self._empty_sum(residual, len(chosen), results.shape[1])
        (grid, tile), sizes = streaming(*out.shape), (*out.shape, ours.start, ours.stop, chosen.shape[1])
        self.launch(matmul.combine, grid, out, results, chosen, weights, _addend(residual), *sizes, **tile)
        return out

    def add_parts(self, parts: Tensor, residual: Tensor | None) -> Tensor:
        (count, size), out = parts.shape, self.empty(parts.shape[1], dtype=parts.dtype)
        inputs = (parts.flatten(), residual, size, count, power_of_two(count, 1), _CHUNK)
        self.launch(rowwise.add_parts, (cdiv(size, _CHUNK),), out, *inputs)
        return out

    def _job(
        self,
        cache: Cache,
        slots: Tensor | None,
        x: Tensor,
        norming: NormParams | None,
        rotation: Rotation | None = None,
        copy: Cache | None = None,
    ) -> rowwise.Job:
        """Without slots, the cache is a plain output of the shape of `x`."""
        groups, width = x.shape[1] if x.ndim > 2 else 1, x.shape[-1]
        copy_width = 0 if copy is None else values_of(copy).shape[1]
        _, tile = streaming(len(x), max(width, copy_width), whole=True)
        page_size = groups if slots is None else values_of(cache).shape[1]
        weight, eps, bias = norming or (None, None, None)
        return rowwise.Job(
            quantized(cache),
            slots,
            None if copy is None else quantized(copy),
            view(x),
            weight,
            eps,
            bias,
            rotation and rotation.positions,
            rope_of(rotation),
            *constants(groups, page_size, width, copy_width, tile["ROWS"], tile["COLUMNS"]),
        )

    def _do(self, rows: int, *jobs: rowwise.Job) -> None:
        grid = (max(cdiv(rows * job.GROUPS.value, job.ROWS.value) for job in jobs), len(jobs))
        _, widest = streaming(rows, max(job.COLUMNS.value for job in jobs), whole=True)
        self.launch(rowwise.store, grid, jobs, rows, len(jobs), num_warps=widest["num_warps"])

    def store(
        self, cache: Cache, slots: Tensor, x: Tensor, norming: NormParams | None, rotation: Rotation | None
    ) -> None:
        self._do(len(x), self._job(cache, slots, x, norming, rotation))

    def write(self, field: Tensor, slots: Tensor, x: Tensor) -> None:
        self.store(field, slots, x, None, None)

    def norm(
        self, x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        out = self.empty(*x.shape) if out is None else out
        self._do(len(x), self._job(out, None, x, NormParams(weight, eps, bias)))
        return out

    def norm_for(self, x: Tensor, norming: NormParams, matrix: Packed, stores: Sequence[CacheWrite] = ()) -> Tensor:
        out, copy = self.empty(*x.shape), None
        if self._products.operand_type(matrix) != torch.float32:
            copy = self._products.empty_operand(matrix, len(x))
        self._do(len(x), self._job(out, None, x, norming, copy=copy), *(self._job(*store) for store in stores))
        return out if copy is None else Prerounded.of(out, copy)

    def rope(self, x: Tensor, positions: Tensor, table: Tensor, interleaved: bool, inverse: bool = False) -> None:
        rows, heads, width = x.shape
        grid, tile = streaming(rows * heads, width // 2, whole=True)
        shape = (rows * heads, interleaved, inverse, heads, width // 2)
        self.launch(rowwise.rope, grid, x, positions, table, *shape, **tile)

    def read(self, field: Tensor, slots: Tensor, out: Tensor | None = None) -> Tensor:
        out = self.empty(len(slots), field.shape[2]) if out is None else out
        grid, tile = streaming(len(out), out.shape[1])
        self.launch(rowwise.read, grid, out, field, slots, *out.shape, field.shape[1], **tile)
        return out

    def compress(self, x: Tensor, bias: Tensor, snapshots: Snapshots, positions: Tensor, starts: Tensor) -> Tensor:
        width, (_, slots, state_width) = bias.shape[1] // snapshots.overlap, snapshots.field.shape
        out, states, columns = self.empty(len(x), width), self.empty(len(x), state_width), min(128, power_of_two(width))
        inputs = (x, bias, *snapshots, positions, starts, len(bias), slots, width, columns)
        self.launch(compress.compress, (len(x), cdiv(width, columns)), out, states, *inputs, num_warps=1)
        self.write(snapshots.field, snapshots.slots, states)
        return out

    def collapse_streams(self, streams: Tensor, logits: Tensor, eps: float) -> Tensor:
        out = self.empty(len(streams), streams.shape[2])
        grid, tile = streaming(len(out), out.shape[1])
        self.launch(collapse_streams, grid, out, streams, logits, float(eps), *streams.shape, **tile)
        return out

    def mix_streams(self, streams: Tensor, update: Tensor, logits: Tensor, iterations: int, eps: float) -> Tensor:
        out, (grid, tile) = self.empty(*streams.shape), streaming(len(update), update.shape[1])
        self.launch(mix_streams, grid, out, streams, update, logits, iterations, float(eps), *streams.shape, **tile)
        return out

    def _logit_blocks(self, logits: Tensor) -> tuple[int, int]:
        size = min(self.launch.tiling.logits_block, power_of_two(logits.shape[1]))
        return size, cdiv(logits.shape[1], size)

    def _bounds(self, logits: Tensor, filters: Tensor) -> Tensor:
        (rows, count), (size, blocks) = logits.shape, self._logit_blocks(logits)
        bounds, shortlist = self.empty(2 * rows), min(size, self.launch.tiling.shortlist)
        scratch = choose.Blocks(self.empty(rows * blocks * shortlist), *(self.empty(rows * blocks) for _ in range(3)))
        inputs = (logits, filters, scratch, self.launch.counters(rows), count, size, shortlist, power_of_two(blocks, 1))
        self.launch(choose.find_bounds, (rows, blocks), bounds, *inputs, num_warps=8)
        return bounds

    def lowest_kept(self, logits: Tensor, filters: Tensor) -> Tensor:
        return self._bounds(logits, filters)[::2]

    def sample(self, logits: Tensor, draws: SamplingInputs) -> Tensor:
        (rows, count), (size, blocks) = logits.shape, self._logit_blocks(logits)
        out, records = self.empty(rows, dtype=torch.int32), self.empty(rows * blocks, dtype=torch.int64)
        inputs = (logits, *draws, self._bounds(logits, draws.filters), records, self.launch.counters(rows), count)
        self.launch(choose.race, (rows, blocks), out, *inputs, size, power_of_two(blocks, 1), num_warps=8)
        return out

    def finite_rows(self, logits: Tensor) -> Tensor:
        """In one pass over the logits: a sum keeps NaN and infinity, and 0 times either is NaN."""
        return (logits.sum(1) * 0 == 0).int()

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = self.empty(*logits.shape)
        self.launch(choose.log_softmax, (len(out),), out, logits, logits.shape[1], CHUNK=8192, num_warps=16)
        return out

    def checksums(self, pool: Tensor, pages: Tensor) -> Tensor:
        words, out = pool.view(torch.int64), self.empty(len(pages), dtype=torch.int64).zero_()
        grid = (len(pages), cdiv(words.shape[1], _CHUNK))
        self.launch(rowwise.checksums, grid, out, words, pages, words.shape[1], COLUMNS=_CHUNK)
        return out
