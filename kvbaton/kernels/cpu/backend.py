"""Implements the ops on CPUs. Each allocates its output, cuts the work into tasks, and launches."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from kvbaton.kernels.block_sizes import INTEGER_PRODUCTS
from kvbaton.kernels.block_weights import BlockWeight
from kvbaton.kernels.cpu import choose, compress, matmul, rowwise
from kvbaton.kernels.cpu.block_packing import PackedBlocks
from kvbaton.kernels.cpu.candidate_ops import CandidateOps
from kvbaton.kernels.cpu.engram import AddGatedArgs, add_gated
from kvbaton.kernels.cpu.hybrid import HybridOps
from kvbaton.kernels.cpu.integer_attention.paged import IntegerPagedOps
from kvbaton.kernels.cpu.launch import NO_FLOATS, NO_INTS, Launcher
from kvbaton.kernels.cpu.linear import CpuMatrix, LinearOps
from kvbaton.kernels.cpu.paged import PagedOps, values_and_scales
from kvbaton.kernels.cpu.panels import PANEL, PLANES, SQUEEZES
from kvbaton.kernels.cpu.routing import SCRATCH_PER_EXPERT, RouteArgs, route
from kvbaton.kernels.cpu.streams import CollapseArgs, MixArgs, collapse_streams, mix_streams
from kvbaton.kernels.cpu.words import HAS_BFLOAT16_PAIRS
from kvbaton.kernels.integer_cache import is_integer
from kvbaton.kernels.operands import (
    SCORINGS,
    Cache,
    Candidates,
    Entries,
    ExpertTable,
    Limit,
    NormParams,
    QuantizedWeight,
    Rotation,
    Routing,
    Rows,
    SamplingInputs,
    Selection,
    Snapshots,
    TokenGroups,
    Window,
)
from kvbaton.kernels.recurrence import DeltaInputs, DeltaPages, DeltaWeights, Spans
from kvbaton.kernels.unfused import UnfusedOps

_NUMERICS = {
    "float32": "cpu-1",
    "bfloat16": "cpu-bfloat16-1" if HAS_BFLOAT16_PAIRS else "cpu-emulated-bfloat16-1",
    "int8": f"cpu-{INTEGER_PRODUCTS}",
}
# These stand for absent arguments, and are never read.
_NO_INT_VECTOR = NO_INTS.flatten()
_NO_NORM = NormParams(NO_FLOATS.flatten(), eps=0.0)


class CpuOps(UnfusedOps):
    device = torch.device("cpu")

    def __init__(self, threads: int, dtype: str = "float32") -> None:
        """`dtype` is the type that matmuls and attention multiply in."""
        self.numerics = _NUMERICS[dtype]
        self.packing: str | None = f"{dtype}, panels of {PANEL} in {PLANES} planes, squeezed: {SQUEEZES}"
        self._launcher = Launcher(threads)
        self._launch = self._launcher.launch
        self._launch_rows = self._launcher.launch_rows
        self._linear = LinearOps(self._launcher, dtype)
        self._paged = PagedOps(self._launcher, torch.bfloat16 if dtype == "bfloat16" else torch.float32)
        self._integer_paged = IntegerPagedOps(self._launcher)
        self._hybrid = HybridOps(self._launcher)
        self.working_bytes = self._launcher.working_bytes
        self.share_cores = self._launcher.share_cores

    def padded_batch_size(self, rows: int) -> int:
        return rows

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return self._launcher.capture(function)

    def call(self, function: Callable[..., None], *tensors: Tensor) -> None:
        self._launcher.call(function, *tensors)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._launcher.empty(*shape, dtype=dtype)

    def _ints(self, *shape: int) -> Tensor:
        return self._launcher.empty(*shape, dtype=torch.int32)

    def pack(self, weight: Tensor | QuantizedWeight | BlockWeight, bias: Tensor | None = None) -> CpuMatrix:
        return self._linear.pack(weight, bias)

    def pack_pieces(
        self, pieces: Iterable[BlockWeight], members: int, outputs: int, bias: Tensor | None = None
    ) -> PackedBlocks:
        return self._linear.pack_pieces(pieces, members, outputs, bias)

    def look_up(self, matrix: PackedBlocks, ids: Tensor, out: Tensor | None = None) -> Tensor:
        return self._linear.look_up(matrix, ids, out)

    def linear(self, x: Tensor, matrix: CpuMatrix, residual: Tensor | None = None) -> Tensor:
        return self._linear.multiply(x, matrix, residual)

    def swiglu(self, x: Tensor, limit: Limit = math.inf) -> Tensor:
        return self._linear.swiglu(x, limit)

    def mlp(
        self, x: Tensor, gate_up: CpuMatrix, down: CpuMatrix, residual: Tensor | None, limit: Limit = math.inf
    ) -> Tensor:
        return self._linear.mlp(x, gate_up, down, residual, limit)

    def join_heads(self, x: Tensor, by_head: CpuMatrix, joint: CpuMatrix, residual: Tensor | None) -> Tensor:
        return self._linear.join_heads(x, by_head, joint, residual)

    def route(
        self, logits: Tensor, bias: Tensor | None, routing: Routing, table: ExpertTable | None = None
    ) -> tuple[Tensor, Tensor]:
        rows, experts = logits.shape
        chosen = self._ints(rows, routing.experts_per_token)
        weights = self.empty(rows, routing.experts_per_token)
        args = RouteArgs(
            chosen=chosen,
            weights=weights,
            logits=logits,
            bias=NO_FLOATS if bias is None else bias[None],
            tokens=table.tokens if table else _NO_INT_VECTOR,
            table=table.experts if table else NO_INTS,
            scoring=SCORINGS.index(routing.scoring),
            normalize=routing.normalize,
            scale=float(routing.scale),
            groups=routing.groups,
            groups_per_token=routing.groups_per_token,
            experts_per_group_score=routing.experts_per_group_score,
        )
        self._launch_rows(route, rows, args, SCRATCH_PER_EXPERT * experts)
        return chosen, weights

    def experts(
        self,
        x: Tensor,
        gate_up: CpuMatrix,
        down: CpuMatrix,
        chosen: Tensor,
        weights: Tensor,
        residual: Tensor,
        limit: Limit = math.inf,
        first: int = 0,
    ) -> Tensor:
        if first:
            chosen = chosen - first
        results, places = self._linear.expert_outputs(x, gate_up, down, chosen, limit)
        return self.add_experts(results, places, weights, residual)

    def add_experts(self, outputs: Tensor, places: Tensor, weights: Tensor, residual: Tensor) -> Tensor:
        out = self.empty(*residual.shape)
        args = matmul.CombineArgs(out=out, results=outputs, places=places, weights=weights, residual=residual)
        self._launch_rows(matmul.combine, out.shape[0], args)
        return out

    def norm(
        self, x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        out = self.empty(*x.shape) if out is None else out
        args = rowwise.NormArgs(
            out=out,
            x=x,
            weight=weight,
            bias=weight if bias is None else bias,
            has_bias=bias is not None,
            eps=eps,
        )
        self._launch_rows(rowwise.norm, out.shape[0], args)
        return out

    def rope(self, x: Tensor, positions: Tensor, table: Tensor, interleaved: bool, inverse: bool = False) -> None:
        args = rowwise.RopeArgs(
            x=x,
            positions=positions,
            table=table,
            interleaved=interleaved,
            direction=-1.0 if inverse else 1.0,
        )
        self._launch_rows(rowwise.rope, x.shape[0], args)

    def read(self, field: Tensor, slots: Tensor, out: Tensor | None = None) -> Tensor:
        out = self.empty(slots.shape[0], field.shape[2]) if out is None else out
        self._launch(rowwise.read, out.shape[0], rowwise.ReadArgs(out=out, field=field, slots=slots))
        return out

    def write(self, field: Tensor, slots: Tensor, x: Tensor) -> None:
        self.store(field, slots, x, None, None)

    def store(
        self, cache: Cache, slots: Tensor, x: Tensor, norm_params: NormParams | None, rotation: Rotation | None
    ) -> None:
        if is_integer(cache):
            if norm_params:
                self.norm(x, norm_params.weight, norm_params.eps, norm_params.bias, out=x)
            self.rotate_query(x[:, None], rotation)
            self._integer_paged.write(cache, slots, x)
            return
        field, scales = values_and_scales(cache)
        norm = norm_params or _NO_NORM
        rotation = rotation or Rotation(positions=slots, table=NO_FLOATS, interleaved=False)
        args = rowwise.WriteArgs(
            x=x,
            slots=slots,
            field=field,
            scales=scales,
            has_norm=norm_params is not None,
            weight=norm.weight,
            bias=norm.weight if norm.bias is None else norm.bias,
            has_bias=norm.bias is not None,
            eps=norm.eps,
            positions=rotation.positions,
            table=rotation.table,
            interleaved=rotation.interleaved,
        )
        self._launch_rows(rowwise.write, x.shape[0], args)

    def _paged_for(self, cache: Cache) -> PagedOps | IntegerPagedOps:
        return self._integer_paged if is_integer(cache) else self._paged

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
        self.rotate_query(query, rotation)
        return self._paged_for(keys).select(query, weights, keys, rows, first, k)

    def pick_blocks(
        self, query: Tensor, weights: Tensor, keys: Cache, rows: Rows, block_size: int, num_blocks: int
    ) -> Tensor:
        candidate_ops = CandidateOps(self._launcher, self._paged_for(keys))
        return candidate_ops.pick_blocks(query, weights, keys, rows, block_size, num_blocks)

    def select_among(
        self, query: Tensor, weights: Tensor, keys: Cache, rows: Rows, among: Candidates, k: int
    ) -> Selection:
        return CandidateOps(self._launcher, self._paged_for(keys)).select_among(query, weights, keys, rows, among, k)

    def expand_groups(self, selected: Tensor, rows: Rows, groups: TokenGroups) -> Selection:
        return self._hybrid.expand_groups(selected, rows, groups)

    def attend(
        self,
        query: tuple[Tensor, Tensor],
        cache: tuple[Cache, Cache],
        rows: Rows,
        first: int,
        selected: Tensor | None,
        scale: float,
        rotation: Rotation | None = None,
    ) -> Tensor:
        _, q_rope = query
        self.rotate_query(q_rope, rotation)
        return self._paged_for(cache[0]).attend(query, cache, rows, first, selected, scale)

    def attend_window(
        self, query: Tensor, window: Window, entries: Entries | None, rows: Rows, sinks: Tensor, scale: float
    ) -> Tensor:
        return self._paged_for(window.ring[0]).attend_window(query, window, entries, rows, sinks, scale)

    def compress(self, x: Tensor, bias: Tensor, snapshots: Snapshots, positions: Tensor, starts: Tensor) -> Tensor:
        rows = x.shape[0]
        out = self.empty(rows, bias.shape[1] // snapshots.overlap)
        states = self.empty(rows, snapshots.field.shape[2])
        args = compress.CompressArgs(
            out=out,
            states=states,
            x=x,
            bias=bias,
            snapshots=snapshots.field,
            previous_slots=snapshots.previous_slots,
            slots=snapshots.slots,
            overlap=snapshots.overlap,
            positions=positions,
            starts=starts,
        )
        self._launch(compress.compress, rows, args)
        self.write(snapshots.field, snapshots.slots, states)
        return out

    def delta_rule(
        self, inputs: DeltaInputs, weights: DeltaWeights, pages: DeltaPages, rows: Rows, spans: Spans
    ) -> Tensor:
        return self._hybrid.delta_rule(inputs, weights, pages, rows, spans)

    def gate_heads(self, x: Tensor, logits: Tensor, norm_params: NormParams | None) -> Tensor:
        return self._hybrid.gate_heads(x, logits, norm_params)

    def blend(self, vectors: Tensor, query: Tensor, eps: float) -> Tensor:
        return self._hybrid.blend(vectors, query, eps)

    def collapse_streams(self, streams: Tensor, logits: Tensor, eps: float) -> Tensor:
        rows, count, width = streams.shape
        out = self.empty(rows, width)
        args = CollapseArgs(out=out, streams=streams, logits=logits, eps=float(eps))
        self._launch_rows(collapse_streams, rows, args, scratch=count)
        return out

    def mix_streams(self, streams: Tensor, update: Tensor, logits: Tensor, iterations: int, eps: float) -> Tensor:
        out = self.empty(*streams.shape)
        args = MixArgs(
            out=out,
            streams=streams,
            update=update,
            logits=logits,
            iterations=iterations,
            eps=float(eps),
        )
        self._launch_rows(mix_streams, out.shape[0], args, scratch=logits.shape[1])
        return out

    def add_gated(self, streams: Tensor, keys: Tensor, value: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self.empty(*streams.shape)
        args = AddGatedArgs(out=out, streams=streams, keys=keys, value=value, weight=weight, eps=float(eps))
        self._launch(add_gated, out.shape[0], args)
        return out

    def sample(self, logits: Tensor, draws: SamplingInputs) -> Tensor:
        rows, vocab_size = logits.shape
        out = self._ints(rows)
        args = choose.SampleArgs(out=out, logits=logits, filters=draws.filters, counters=draws.counters)
        self._launch(choose.sample, rows, args, scratch=vocab_size)
        return out

    def finite_rows(self, logits: Tensor) -> Tensor:
        rows = logits.shape[0]
        out = self._ints(rows)
        self._launch(choose.finite_rows, rows, choose.FiniteRowsArgs(out=out, logits=logits))
        return out

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = self.empty(*logits.shape)
        self._launch(choose.log_softmax, out.shape[0], choose.LogSoftmaxArgs(out=out, logits=logits))
        return out
