"""Implements the ops in Triton. Each allocates its output, and launches.

A row's order of summation follows the model's shape alone. Only the tiles and grids that cut no sum
follow the batch.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from kvbaton.kernels.block_weights import BlockWeight
from kvbaton.kernels.cards import CARDS, Card, find_card
from kvbaton.kernels.operands import (
    FP8_BLOCK,
    Cache,
    CacheWrite,
    Limit,
    NormParams,
    QuantizedWeight,
    Rotation,
    Scaled,
    Snapshots,
    SoftLimits,
)
from kvbaton.kernels.triton import compress, rowwise
from kvbaton.kernels.triton.candidates import CandidateOps
from kvbaton.kernels.triton.common import triton
from kvbaton.kernels.triton.engram import add_gated
from kvbaton.kernels.triton.experts import ExpertOps
from kvbaton.kernels.triton.hybrid import HybridOps, situ
from kvbaton.kernels.triton.launch import Launcher, addend, constants, rope_of, scaled_view, values_of, view
from kvbaton.kernels.triton.linear import AnyPacked, LinearOps, Packed, Prerounded, SideBySide
from kvbaton.kernels.triton.logits import LogitOps
from kvbaton.kernels.triton.paged import PagedOps
from kvbaton.kernels.triton.streams import collapse_streams, mix_streams
from kvbaton.kernels.triton.tiling import power_of_two, streaming
from kvbaton.refusals import InputError
from kvbaton.rounding import cdiv, round_up

_FLAT_COLUMNS = 2048  # in a program of `add_parts` or `checksums`


def open_launcher(device: str) -> Launcher:
    """Returns a launcher for the calling thread's GPU. The interpreter cuts work up as an H100 does."""
    if device != "cuda":
        return Launcher(torch.device(device), CARDS[90])
    if not torch.cuda.is_available():
        raise InputError(f"--device cuda: torch {torch.__version__} cannot use this host's GPUs")
    major, minor = torch.cuda.get_device_capability()
    card = find_card(torch.cuda.get_device_name(), 10 * major + minor)
    return Launcher(torch.device("cuda", torch.cuda.current_device()), card)


def _store_job(
    out: Cache,
    slots: Tensor | None,
    x: Tensor,
    norm: NormParams | None,
    rotation: Rotation | None = None,
    copy: Cache | None = None,
) -> rowwise.StoreJob:
    """Without `slots`, `out` is no field of the pool, but a plain tensor of the shape of `x`."""
    heads = x.shape[1] if x.ndim > 2 else 1
    width = x.shape[-1]
    copy_width = 0 if copy is None else values_of(copy).shape[1]
    _, tile = streaming(len(x), max(width, copy_width), whole=True)
    return rowwise.StoreJob(
        out=scaled_view(out),
        slots=slots,
        copy=None if copy is None else scaled_view(copy),
        x=view(x),
        weight=norm.weight if norm else None,
        eps=norm.eps if norm else None,
        bias=norm.bias if norm else None,
        positions=rotation.positions if rotation else None,
        rope=rope_of(rotation),
        **constants(
            GROUPS=heads,
            PAGE=heads if slots is None else values_of(out).shape[1],
            WIDTH=width,
            COPY_WIDTH=copy_width,
            ROWS=tile["ROWS"],
            COLUMNS=tile["COLUMNS"],
        ),
    )


def _machine_code_for(card: Card) -> str:
    """Names the target and the assembler, since `TRITON_PTXAS_PATH` can change the code of any kernel."""
    ptxas = triton.backends.nvidia.compiler.get_ptxas(card.capability)
    return f"{card.target}, ptxas {ptxas.version}"


class TritonOps:
    defers_results = True
    captures_collectives = True
    pool_is_on_host = False
    packing: str | None = None

    def __init__(self, launch: Launcher, dtype: str) -> None:
        self.launch = launch
        self.device = launch.device
        hardware = "interpreter" if self.device.type == "cpu" else _machine_code_for(launch.card)
        self.numerics = f"triton-3 ({triton.__version__}, {hardware})"
        self.zero = torch.zeros((), dtype=getattr(torch, dtype), device=self.device)
        self.empty = launch.empty
        self.capture = launch.capture
        on_tensor_cores = dtype == "bfloat16"
        self._linear = LinearOps(launch, on_tensor_cores)

        self.paged = PagedOps(launch, on_tensor_cores)
        self.select = self.paged.select
        self.attend = self.paged.attend
        self.attend_to_all = self.paged.attend_to_all
        self.attend_window = self.paged.attend_window

        candidate_ops = CandidateOps(launch, self.paged)
        self.pick_blocks = candidate_ops.pick_blocks
        self.select_among = candidate_ops.select_among

        expert_ops = ExpertOps(launch, self._linear, self.zero.dtype)
        self.route = expert_ops.route
        self.experts = expert_ops.experts

        hybrid_ops = HybridOps(launch)
        self.delta_rule = hybrid_ops.delta_rule
        self.expand_groups = hybrid_ops.expand_groups
        self.gate_heads = hybrid_ops.gate_heads
        self.blend = hybrid_ops.blend

        logit_ops = LogitOps(launch)
        self.sample = logit_ops.sample
        self.lowest_kept = logit_ops.lowest_kept
        self.finite_rows = logit_ops.finite_rows
        self.log_softmax = logit_ops.log_softmax

    def padded_batch_size(self, rows: int) -> int:
        """Padding is at most a quarter of a large batch."""
        if rows <= 8:
            return rows
        return round_up(rows, max(8, power_of_two(rows) // 8))

    def pack(self, weight: Tensor | QuantizedWeight | BlockWeight, bias: Tensor | None = None) -> Packed:
        return self._linear.pack(weight, bias)

    def pack_pieces(
        self, pieces: Iterable[BlockWeight], members: int, outputs: int, bias: Tensor | None = None
    ) -> Packed:
        return self._linear.pack_pieces(pieces, members, outputs, bias)

    def join(self, matrices: Sequence[Packed]) -> AnyPacked:
        return SideBySide(tuple(matrices)) if len(matrices) > 1 else matrices[0]

    def look_up(self, matrix: Packed, ids: Tensor, out: Tensor | None = None) -> Tensor:
        return self._linear.look_up(matrix, ids, out)

    def round_rows(self, x: Tensor, matrix: AnyPacked) -> Cache:
        return self._linear.rounded(x, matrix)

    def as_rows(self, rounded: Cache) -> Tensor:
        return Prerounded.of(values_of(rounded), rounded)

    def _project(self, operand: Cache, matrix: AnyPacked, residual: Tensor | None) -> Tensor:
        out = self.launch.empty_sum(residual, *values_of(operand).shape[:-1], matrix.outputs)
        self._linear.linear(out, operand, matrix, addend(residual))
        return out

    def linear(self, x: Tensor, matrix: AnyPacked, residual: Tensor | None = None) -> Tensor:
        return self._project(self._linear.operand(x, matrix), matrix, residual)

    def mlp(
        self, x: Tensor, gate_up: AnyPacked, down: Packed, residual: Tensor | None, limit: Limit = math.inf
    ) -> Tensor:
        if isinstance(limit, SoftLimits):
            return self.linear(situ(self.launch, self.linear(x, gate_up), limit), down, residual)
        hidden = self._linear.empty_operand(down, len(x))
        self._linear.linear(hidden, self._linear.operand(x, gate_up), gate_up, limit=limit)
        return self._project(hidden, down, residual)

    def join_heads(self, x: Tensor, by_head: Packed, joint: Packed, residual: Tensor | None) -> Tensor:
        if by_head.outputs % FP8_BLOCK:  # a block of the second matmul's inputs would lie in two heads
            return self.linear(self.linear(x, by_head).flatten(1), joint, residual)
        joined = self._linear.empty_operand(joint, len(x))
        heads = (x.shape[1], -1)
        if isinstance(joined, Scaled):
            split: Cache = Scaled(joined.values.unflatten(1, heads), joined.scales.unflatten(1, heads))
        else:
            split = joined.unflatten(1, heads)
        self._linear.linear(split, self._linear.operand(x, by_head), by_head)
        return self._project(joined, joint, residual)

    def add_parts(self, parts: Tensor, residual: Tensor | None) -> Tensor:
        count, size = parts.shape
        out = self.empty(size, dtype=parts.dtype)
        self.launch(
            rowwise.add_parts,
            (cdiv(size, _FLAT_COLUMNS),),
            out=out,
            parts=parts.flatten(),
            residual=residual,
            size=size,
            COUNT=count,
            TREE=power_of_two(count, 1),
            COLUMNS=_FLAT_COLUMNS,
        )
        return out

    def _run_jobs(self, rows: int, *jobs: rowwise.StoreJob) -> None:
        programs = max(cdiv(rows * job.GROUPS.value, job.ROWS.value) for job in jobs)
        _, widest = streaming(rows, max(job.COLUMNS.value for job in jobs), whole=True)
        self.launch(
            rowwise.store,
            (programs, len(jobs)),
            jobs=jobs,
            rows=rows,
            NUM_JOBS=len(jobs),
            num_warps=widest["num_warps"],
        )

    def store(
        self, cache: Cache, slots: Tensor, x: Tensor, norm_params: NormParams | None, rotation: Rotation | None
    ) -> None:
        self._run_jobs(len(x), _store_job(cache, slots, x, norm_params, rotation))

    def write(self, field: Tensor, slots: Tensor, x: Tensor) -> None:
        self.store(field, slots, x, None, None)

    def norm(
        self, x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        out = self.empty(*x.shape) if out is None else out
        self._run_jobs(len(x), _store_job(out, None, x, NormParams(weight, eps, bias)))
        return out

    def norm_for(
        self, x: Tensor, norm_params: NormParams, matrix: AnyPacked, stores: Sequence[CacheWrite] = ()
    ) -> Tensor:
        out = self.empty(*x.shape)
        copy = None
        if self._linear.operand_type(matrix) != torch.float32:
            copy = self._linear.empty_operand(matrix, len(x))
        jobs = [_store_job(each.cache, each.slots, each.x, each.norm_params, each.rotation) for each in stores]
        self._run_jobs(len(x), _store_job(out, None, x, norm_params, copy=copy), *jobs)
        return out if copy is None else Prerounded.of(out, copy)

    def rope(self, x: Tensor, positions: Tensor, table: Tensor, interleaved: bool, inverse: bool = False) -> None:
        rows, heads, width = x.shape
        grid, tile = streaming(rows * heads, width // 2, whole=True)
        self.launch(
            rowwise.rope,
            grid,
            x=x,
            positions=positions,
            table=table,
            rows=rows * heads,
            INTERLEAVED=interleaved,
            INVERSE=inverse,
            HEADS=heads,
            PAIRS=width // 2,
            **tile,
        )

    def read(self, field: Tensor, slots: Tensor, out: Tensor | None = None) -> Tensor:
        out = self.empty(len(slots), field.shape[2]) if out is None else out
        rows, width = out.shape
        grid, tile = streaming(rows, width)
        self.launch(
            rowwise.read,
            grid,
            out=out,
            field=field,
            slots=slots,
            rows=rows,
            width=width,
            PAGE=field.shape[1],
            **tile,
        )
        return out

    def compress(self, x: Tensor, bias: Tensor, snapshots: Snapshots, positions: Tensor, starts: Tensor) -> Tensor:
        width = bias.shape[1] // snapshots.overlap
        _, slots_per_page, state_width = snapshots.field.shape
        out = self.empty(len(x), width)
        states = self.empty(len(x), state_width)
        columns = min(128, power_of_two(width))
        self.launch(
            compress.compress,
            (len(x), cdiv(width, columns)),
            out=out,
            states=states,
            x=x,
            bias=bias,
            snapshots=snapshots.field,
            previous_slots=snapshots.previous_slots,
            slots=snapshots.slots,
            OVERLAP=snapshots.overlap,
            positions=positions,
            starts=starts,
            RATIO=len(bias),
            SLOTS=slots_per_page,
            WIDTH=width,
            COLUMNS=columns,
            num_warps=1,
        )
        self.write(snapshots.field, snapshots.slots, states)
        return out

    def collapse_streams(self, streams: Tensor, logits: Tensor, eps: float) -> Tensor:
        rows, count, width = streams.shape
        out = self.empty(rows, width)
        grid, tile = streaming(rows, width)
        self.launch(
            collapse_streams,
            grid,
            out=out,
            streams=streams,
            logits=logits,
            eps=float(eps),
            rows=rows,
            STREAMS=count,
            width=width,
            **tile,
        )
        return out

    def mix_streams(self, streams: Tensor, update: Tensor, logits: Tensor, iterations: int, eps: float) -> Tensor:
        rows, count, width = streams.shape
        out = self.empty(rows, count, width)
        grid, tile = streaming(rows, width)
        self.launch(
            mix_streams,
            grid,
            out=out,
            streams=streams,
            update=update,
            logits=logits,
            iterations=iterations,
            eps=float(eps),
            rows=rows,
            STREAMS=count,
            width=width,
            **tile,
        )
        return out

    def add_gated(self, streams: Tensor, keys: Tensor, value: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows, count, width = streams.shape
        out = self.empty(rows, count, width)
        _, tile = streaming(rows, width, whole=True)
        self.launch(
            add_gated,
            (rows, count),
            out=out,
            streams=streams,
            keys=keys,
            value=value,
            weight=weight,
            eps=float(eps),
            WIDTH=width,
            COLUMNS=tile["COLUMNS"],
            num_warps=tile["num_warps"],
        )
        return out

    def checksums(self, pool: Tensor, pages: Tensor) -> Tensor:
        words = pool.view(torch.int64)
        out = self.empty(len(pages), dtype=torch.int64).zero_()
        self.launch(
            rowwise.checksums,
            (len(pages), cdiv(words.shape[1], _FLAT_COLUMNS)),
            out=out,
            pool=words,
            pages=pages,
            words=words.shape[1],
            COLUMNS=_FLAT_COLUMNS,
        )
        return out
