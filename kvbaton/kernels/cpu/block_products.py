"""Launches the integer products: rounds rows, and multiplies them by block-quantized weights."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.kernels.block_sizes import ROUNDING_BLOCK
from kvbaton.kernels.cpu import block_matmul
from kvbaton.kernels.cpu.block_layout import (
    LINE_BYTES,
    QUADS,
    RECORD_HALF_SUMS,
    RECORD_SCALE,
    RECORD_SUM,
    RECORD_WORDS,
    BlockLayout,
)
from kvbaton.kernels.cpu.block_matmul import FEW_ROWS, StackArg
from kvbaton.kernels.cpu.block_packing import PackedBlocks
from kvbaton.kernels.cpu.block_panel import PanelArgs, multiply_panel
from kvbaton.kernels.cpu.block_rounding import RoundArgs, round_blocks
from kvbaton.kernels.cpu.dot import InstructionSet
from kvbaton.kernels.cpu.launch import NO_FLOATS, NO_INTS, Launcher
from kvbaton.rounding import cdiv, round_up

_TASKS_PER_THREAD = 32  # of a product, so that the threads end together
# With few rows, a task has at least so many bytes of weights, or else taking it from another thread gains nothing.
_LEAST_TASK_BYTES = 64 << 10
# Each change between a gate and its up matrix slows the reading, so such a task has more, if enough tasks remain.
_GATE_TASK_BYTES = 384 << 10
_FEWEST_GATE_TASKS_PER_THREAD = 3
_BUSIEST_EXPERTS = 8  # the threads must end together even if so few experts get most of the rows


class Rounded(NamedTuple):
    """Holds rows that are rounded to int8."""

    records: Tensor  # int32 [heads * blocks, rows * RECORD_WORDS]
    shape: tuple[int, ...]  # of the rows as floats

    def flatten_heads(self) -> "Rounded":
        """Each head must be whole blocks."""
        rows, heads, width = self.shape
        return Rounded(self.records, (rows, heads * width))


def _unit_rows() -> Tensor:
    """Returns the records of an identity matrix of one block."""
    identity = torch.eye(ROUNDING_BLOCK, dtype=torch.int8)
    records = torch.empty(ROUNDING_BLOCK, RECORD_WORDS, dtype=torch.int32)
    records[:, :QUADS] = identity.view(torch.int32)
    records[:, RECORD_SCALE] = torch.tensor(1.0).view(torch.int32)
    records[:, RECORD_SUM] = -1
    records[:, RECORD_HALF_SUMS:] = -identity.unflatten(1, (2, -1)).sum(2)
    return records.flatten()


class BlockProducts:
    def __init__(self, launcher: Launcher, instruction_set: InstructionSet) -> None:
        self._launcher = launcher
        self._instruction_set = instruction_set
        self._unit_rows = _unit_rows()
        self._panel_kernel = cache(self._compile_panel_kernel)

    def _compile_panel_kernel(self, layout: BlockLayout) -> int:
        example = PanelArgs(
            layout=layout,
            instruction_set=self._instruction_set,
            codes=torch.empty(0, dtype=torch.int32),
            factors=torch.empty(0, dtype=torch.int8),
            blocks=0,
            first=0,
            end=0,
            records=torch.empty(0, dtype=torch.int32),
            records_stride=0,
            rows=0,
            next_codes=torch.empty(0, dtype=torch.int32),
            next_factors=torch.empty(0, dtype=torch.int8),
        )
        return self._launcher.address_of(multiply_panel, example)

    def _stack_arg(self, matrix: PackedBlocks) -> StackArg:
        return StackArg(
            multiply_panel=self._panel_kernel(matrix.layout),
            bits=matrix.layout.bits,
            blocks=cdiv(matrix.inputs, ROUNDING_BLOCK),
            codes=matrix.codes,
            factors=matrix.factors,
            extents=matrix.extents,
            affine=matrix.affine,
        )

    def _empty(self, shape: tuple[int, ...]) -> Rounded:
        rows, *heads, width = shape
        blocks = math.prod(heads) * cdiv(width, ROUNDING_BLOCK)
        return Rounded(self._launcher.empty(blocks, rows * RECORD_WORDS, dtype=torch.int32), shape)

    def round(self, x: Tensor, sources: Tensor | None = None) -> Rounded:
        """Rounds `[rows, width]` or `[rows, heads, width]`. `sources` picks the rows, as in `Ops.read`."""
        rows = (x if sources is None else sources).shape[0]
        out = self._empty((rows, *x.shape[1:]))
        args = RoundArgs(records=out.records, x=x, sources=NO_INTS if sources is None else sources[None])
        launch = self._launcher.launch_rows if sources is None else self._launcher.launch
        launch(round_blocks, rows, args)
        return out

    def multiply(
        self, out: Tensor, x: Rounded, matrix: PackedBlocks, residual: Tensor | None, expert_starts: Tensor | None
    ) -> None:
        """With `expert_starts`, the rows are sorted by expert, and `matrix` is a stack of experts."""
        self._launch_product(out, x, matrix, expert_starts, residual=residual)

    def multiply_and_round(
        self,
        x: Rounded,
        matrix: PackedBlocks,
        up: PackedBlocks | None = None,
        limit: float = math.inf,
        expert_starts: Tensor | None = None,
    ) -> Rounded:
        """Gives the bits of `multiply` and then `round`. With `up`, the `swiglu` of the two matrices is rounded."""
        out = self._empty((*x.shape[:-1], matrix.outputs))
        self._launch_product(out, x, matrix, expert_starts, up=up, limit=limit)
        return out

    def _count_shares(self, matrix: PackedBlocks, row_blocks: int, rows: int, is_gate: bool) -> int:
        """Returns into how many tasks the panels are cut for each block of rows."""
        threads = self._launcher.threads
        panels = matrix.extents.shape[1]
        tasks = _TASKS_PER_THREAD * threads
        if rows <= FEW_ROWS:
            num_bytes = row_blocks * panels * cdiv(matrix.inputs, ROUNDING_BLOCK) * matrix.layout.bits * LINE_BYTES
            most = cdiv(num_bytes, _LEAST_TASK_BYTES)
            if is_gate:
                most = max(cdiv(num_bytes, _GATE_TASK_BYTES), _FEWEST_GATE_TASKS_PER_THREAD * threads)
            tasks = min(tasks, round_up(most, threads))
        return min(panels, cdiv(tasks, row_blocks))

    def _launch_product(
        self,
        out: Tensor | Rounded,
        x: Rounded,
        matrix: PackedBlocks,
        expert_starts: Tensor | None,
        residual: Tensor | None = None,
        up: PackedBlocks | None = None,
        limit: float = math.inf,
    ) -> None:
        members = len(matrix.extents)
        rows = x.shape[0]
        if expert_starts is None:
            row_blocks = busy_blocks = members * cdiv(rows, block_matmul.ROW_BLOCK)
            own_rows = rows
        else:
            row_blocks = min(members, rows)
            busy_blocks = min(row_blocks, _BUSIEST_EXPERTS)
            own_rows = cdiv(rows, row_blocks)
        shares = self._count_shares(matrix, busy_blocks, own_rows, is_gate=up is not None)
        stack = self._stack_arg(matrix)
        args = block_matmul.ProductArgs(
            out=NO_FLOATS if isinstance(out, Rounded) else out,
            residual=NO_FLOATS if residual is None else residual,
            rounded_out=out.records if isinstance(out, Rounded) else NO_INTS,
            records=x.records,
            rows=rows,
            stack=stack,
            up=stack._replace(multiply_panel=0) if up is None else self._stack_arg(up),
            limit=float(limit),
            shares=shares,
            expert_starts=NO_INTS if expert_starts is None else expert_starts[None],
        )
        tasks = row_blocks * shares
        waits_on_weights = expert_starts is None and rows <= FEW_ROWS
        warmer = block_matmul.warm if waits_on_weights else None
        self._launcher.launch(block_matmul.product, tasks, args, block_matmul.SCRATCH, warmer)

    def look_up(self, matrix: PackedBlocks, ids: Tensor, out: Tensor | None = None) -> Tensor:
        out = self._launcher.empty(len(ids), matrix.inputs) if out is None else out
        args = block_matmul.LookUpArgs(out=out, ids=ids, unit_rows=self._unit_rows, stack=self._stack_arg(matrix))
        self._launcher.launch(block_matmul.look_up, len(ids), args, block_matmul.SCRATCH)
        return out
