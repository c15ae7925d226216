"""The op set on CPUs: allocate each output, cut the work into tasks, launch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from kvbaton.kernels.cpu import attention, blocks, choose, compress, index, matmul, rowwise
from kvbaton.kernels.cpu.compiler import Kernel
from kvbaton.kernels.cpu.launch import Launcher
from kvbaton.kernels.cpu.matmul import ROW_BLOCK
from kvbaton.kernels.cpu.packing import PAIRS, Packed, Packer
from kvbaton.kernels.cpu.routing import SCRATCH_PER_EXPERT, route
from kvbaton.kernels.cpu.simd import LANES
from kvbaton.kernels.cpu.streams import collapse_streams, mix_streams
from kvbaton.kernels.cpu.window import attend_window, scratch_floats
from kvbaton.kernels.cpu.words import HAS_BFLOAT16_PAIRS
from kvbaton.kernels.ops import (
    FP8_BLOCK,
    SCORINGS,
    Cache,
    Entries,
    ExpertTable,
    NormParams,
    QuantizedWeight,
    Rotation,
    Routing,
    Rows,
    SamplingInputs,
    Scaled,
    Selection,
    Snapshots,
    Window,
)
from kvbaton.kernels.unfused import UnfusedOps
from kvbaton.rounding import cdiv, round_up

_TASKS_PER_THREAD = 24  # of a product, so that the threads end together
_ATTENTION_TASKS = 8  # per thread, before rows are grouped
_QUERIES_AT_ONCE = 144  # in a task of attention, so that they and their sums stay in the second-level cache
_SCORES = 1 << 20  # index scores held at once


def _norm_args(norming: NormParams) -> tuple[Tensor, Tensor, bool, float]:
    weight, eps, bias = norming
    return weight, weight if bias is None else bias, bias is not None, eps


class CpuOps(UnfusedOps):
    device = torch.device("cpu")

    def __init__(self, threads: int, products: str = "float32") -> None:
        in_pairs = products == "bfloat16"
        self._operand = torch.empty(0, dtype=getattr(torch, products))  # tells a kernel which type to multiply in
        self.numerics = "cpu-1"
        if in_pairs:
            self.numerics = "cpu-bfloat16-1" if HAS_BFLOAT16_PAIRS else "cpu-emulated-bfloat16-1"
        self._packer = Packer(in_pairs)
        self._launcher = Launcher(threads)
        self._launch, self.working_bytes = self._launcher.launch, self._launcher.working_bytes
        self.share_cores = self._launcher.share_cores
        # An array with no rows stands for an argument that is absent.
        self._no_floats, self._no_ints = torch.empty(0, 1), torch.empty(0, 1, dtype=torch.int32)

    def recorded_rows(self, rows: int) -> int:
        return rows

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return self._launcher.capture(function)

    def call(self, function: Callable[..., None], *tensors: Tensor) -> None:
        self._launcher.call(function, *tensors)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._launcher.empty(*shape, dtype=dtype)

    def _ints(self, *shape: int) -> Tensor:
        return self._launcher.empty(*shape, dtype=torch.int32)

    def _rowwise(self, kernel: Kernel, x: Tensor, *args: Tensor | float) -> None:
        self._launch(kernel, x.shape[0], x, *args)

    def pack(self, weight: Tensor | QuantizedWeight, bias: Tensor | None = None, scale: Tensor | None = None) -> Packed:
        if isinstance(weight, QuantizedWeight):
            weight, scale = weight.values, weight.scales
        return self._packer.pack(weight, bias, scale)

    def _multiply(
        self, kernel: Kernel, x: Tensor, matrix: Packed, residual: Tensor | None, parts: int, busy: int, *args: Tensor
    ) -> Tensor:
        """Cut the panels of each of `parts` products, `busy` of which have rows, so that every thread has work."""
        out = self.empty(*x.shape[:-1], matrix.outputs)
        if matrix.data.dtype == PAIRS:
            rounded = self.empty(*x.shape[:-1], round_up(x.shape[-1], LANES), dtype=torch.bfloat16)
            self._rowwise(rowwise.round_rows, rounded, x)
            x = rounded
        panels = matrix.spans.shape[1]
        per_task = cdiv(panels, cdiv(_TASKS_PER_THREAD * self._launcher.threads, busy))
        residual = self._no_floats if residual is None else residual
        tasks = parts * cdiv(panels, per_task)
        self._launch(kernel, tasks, out, x, residual, *matrix[:3], per_task, *args, scratch=matmul.SCRATCH)
        return out

    def linear(self, x: Tensor, matrix: Packed, residual: Tensor | None = None) -> Tensor:
        parts = cdiv(x.shape[0], ROW_BLOCK) * matrix.spans.shape[0]
        return self._multiply(matmul.linear, x, matrix, residual, parts, parts)

    def swiglu(self, x: Tensor, limit: float = math.inf) -> Tensor:
        out = self.empty(x.shape[0], x.shape[1] // 2)
        self._rowwise(rowwise.swiglu, out, x, float(limit))
        return out

    def route(
        self, logits: Tensor, bias: Tensor | None, routing: Routing, table: ExpertTable | None = None
    ) -> tuple[Tensor, Tensor]:
        (rows, experts), k = logits.shape, routing.experts_per_token
        chosen, weights = self._ints(rows, k), self.empty(rows, k)
        biases = self._no_floats if bias is None else bias[None]
        lookup = table or ExpertTable(self._no_ints.flatten(), self._no_ints)
        weighing = (SCORINGS.index(routing.scoring), routing.normalize, float(routing.scale))
        grouping = (routing.groups, routing.groups_per_token, routing.experts_per_group_score)
        inputs = (logits, biases, *lookup, *weighing, *grouping)
        self._launch(route, rows, chosen, weights, *inputs, scratch=SCRATCH_PER_EXPERT * experts)
        return chosen, weights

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
        chosen = chosen - first if first else chosen
        experts, pairs = down.spans.shape[0], chosen.numel()
        starts, sources, places = self._ints(experts + 1), self._ints(pairs), self._ints(*chosen.shape)
        self._launch(matmul.sort_by_expert, 1, starts, sources, places, chosen, experts)
        split = (None, experts, min(experts, pairs), starts)
        hidden = self._multiply(matmul.expert_linear, self.read(x[:, None], sources), gate_up, *split)
        results = self._multiply(matmul.expert_linear, self.swiglu(hidden, limit), down, *split)
        return self.add_experts(results, places, weights, residual)

    def add_experts(self, outputs: Tensor, places: Tensor, weights: Tensor, residual: Tensor) -> Tensor:
        out = self.empty(*residual.shape)
        self._launch(matmul.combine, len(out), out, outputs, places, weights, residual)
        return out

    def norm(
        self, x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        out = self.empty(*x.shape) if out is None else out
        self._rowwise(rowwise.norm, out, x, *_norm_args(NormParams(weight, eps, bias)))
        return out

    def rope(self, x: Tensor, positions: Tensor, table: Tensor, interleaved: bool, inverse: bool = False) -> None:
        self._rowwise(rowwise.rope, x, positions, table, interleaved, -1.0 if inverse else 1.0)

    def read(self, field: Tensor, slots: Tensor, out: Tensor | None = None) -> Tensor:
        out = self.empty(slots.shape[0], field.shape[2]) if out is None else out
        self._rowwise(rowwise.read, out, field, slots)
        return out

    def write(self, field: Tensor, slots: Tensor, x: Tensor) -> None:
        self.store(field, slots, x, None, None)

    def store(
        self, cache: Cache, slots: Tensor, x: Tensor, norming: NormParams | None, rotation: Rotation | None
    ) -> None:
        norm = _norm_args(norming or NormParams(self._no_floats.flatten(), 0.0))
        rotate = rotation or Rotation(slots, self._no_floats, False)
        self._rowwise(rowwise.write, x, slots, *self._parts(cache), norming is not None, *norm, *rotate)

    def _parts(self, cache: Cache) -> tuple[Tensor, Tensor]:
        return cache if isinstance(cache, Scaled) else (cache, self._no_floats)

    def select(
        self,
        query: Tensor,
        weights: Tensor,
        keys: Cache,
        rows: Rows,
        first: int,
        k: int,
        rotation: Rotation | None = None,
    ) -> Selection:
        """A few rows at a time, so that their scores stay in cache and a longer context takes no more memory."""
        self.rotate_query(query, rotation)
        count, heads, width = query.shape
        group, key_blocks = min(count, max(index.ROWS, _SCORES // rows.context)), cdiv(rows.context, index.KEYS)
        scores, selected, reach = self.empty(group, rows.context), self._ints(count, k), self.empty(group)
        longest = self.empty(group, key_blocks) if index.screens(heads) else self._no_floats
        scratch = index.scratch_floats(heads, width, rows.context)
        for start in range(0, count, group):
            part, size = slice(start, start + group), min(group, count - start)
            exact = coarse = (query[part], weights[part])
            if index.screens(heads):
                rounded = self.empty(size, heads, round_up(width, 2 * LANES), dtype=torch.int16)
                coarse = (rounded, self.empty(size, heads))
                self._launch(index.round_queries, size, *coarse, reach, *exact)
            where = (*self._parts(keys), rows.positions[part], rows.sequences[part], rows.tables, first)
            tasks = cdiv(size, index.ROWS) * key_blocks
            self._launch(index.index_scores, tasks, scores, longest, *coarse, *where, k, scratch=scratch)
            self._launch(index.top_k, size, selected[part], scores, longest, reach, *exact, *where, scratch=scratch)
        return Selection(selected)

    def _heads_per_task(self, rows: int, heads: int) -> int:
        """Whole vectors of them, and all if the rows alone keep the threads busy."""
        return min(heads, round_up(cdiv(heads, cdiv(self._launcher.threads, rows)), LANES))

    def attend(
        self,
        query: tuple[Tensor, Tensor],
        cache: tuple[Cache, Tensor],
        rows: Rows,
        first: int,
        selected: Tensor | None,
        scale: float,
        rotation: Rotation | None = None,
    ) -> Tensor:
        self.rotate_query(query[1], rotation)
        fields, threads = (*self._parts(cache[0]), cache[1]), self._launcher.threads
        (count, heads, rope), latent = query[1].shape, fields[0].shape[2]
        out, span = self.empty(count, heads, latent), self._heads_per_task(count, heads)
        group = max(1, min(_QUERIES_AT_ONCE // span, count // (_ATTENTION_TASKS * threads)))
        tasks, scratch = cdiv(count, group) * cdiv(heads, span), attention.scratch_floats(group, span, rope, latent)
        scores, phases = self._no_floats, [(attention.WHOLE, 1)]
        if (parts := threads // tasks) > 1:
            num_keys = rows.context if selected is None else selected.shape[1]
            scores = self.empty(tasks, cdiv(num_keys, blocks.KEYS), blocks.scores_floats(span))
            phases = [(attention.ONLY_SCORES, parts), (attention.ONLY_VALUES, min(parts, cdiv(latent, FP8_BLOCK)))]
        where = (*fields, *rows[:3], self._no_ints if selected is None else selected, first)
        for phase, parts in phases:
            inputs = (*query, scores, self._operand, *where, group, span, phase, parts, scale)
            self._launch(attention.attend, tasks * parts, out, *inputs, scratch=scratch)
        return out

    def attend_window(
        self, query: Tensor, window: Window, entries: Entries | None, rows: Rows, sinks: Tensor, scale: float
    ) -> Tensor:
        (count, heads, width), out = query.shape, self.empty(*query.shape)
        caches = (window.ring, window.fresh, entries.cache if entries else window.ring)
        fields = [field for latents, ropes in caches for field in (*self._parts(latents), ropes)]
        last = entries.last[None] if entries else self._no_ints
        selected = self._no_ints if entries is None or entries.selected is None else entries.selected
        span = self._heads_per_task(count, heads)
        tensors = (*fields, out, query, sinks, *rows[:3], window.starts, last, selected, self._operand)
        sizes = (window.size, window.first, window.page_size, span)
        tasks = count * cdiv(heads, span)
        self._launch(attend_window, tasks, *tensors, *sizes, scale, scratch=scratch_floats(span, width))
        return out

    def compress(self, x: Tensor, bias: Tensor, snapshots: Snapshots, positions: Tensor, starts: Tensor) -> Tensor:
        out = self.empty(len(x), bias.shape[1] // snapshots.overlap)
        states = self.empty(len(x), snapshots.field.shape[2])
        self._rowwise(compress.compress, out, states, x, bias, *snapshots, positions, starts)
        self.write(snapshots.field, snapshots.slots, states)
        return out

    def collapse_streams(self, streams: Tensor, logits: Tensor, eps: float) -> Tensor:
        rows, count, width = streams.shape
        out = self.empty(rows, width)
        self._launch(collapse_streams, rows, out, streams, logits, float(eps), scratch=count)
        return out

    def mix_streams(self, streams: Tensor, update: Tensor, logits: Tensor, iterations: int, eps: float) -> Tensor:
        out, inputs = self.empty(*streams.shape), (streams, update, logits, iterations, float(eps))
        self._launch(mix_streams, len(out), out, *inputs, scratch=logits.shape[1])
        return out

    def sample(self, logits: Tensor, draws: SamplingInputs) -> Tensor:
        out = self._ints(logits.shape[0])
        self._launch(choose.sample, logits.shape[0], out, logits, *draws, scratch=logits.shape[1])
        return out

    def finite_rows(self, logits: Tensor) -> Tensor:
        out = self._ints(logits.shape[0])
        self._launch(choose.finite_rows, logits.shape[0], out, logits)
        return out

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = self.empty(*logits.shape)
        self._launch(choose.log_softmax, logits.shape[0], out, logits)
        return out
