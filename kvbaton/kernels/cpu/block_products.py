"""Launches the integer products: rounds rows, and multiplies them by block-quantized weights."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.kernels.block_sizes import ROUNDING_BLOCK
from kvbaton.kernels.cpu import block_matmul
from kvbaton.kernels.cpu.block_layout import (
    QUADS,
    RECORD_HALF_SUMS,
    RECORD_SCALE,
    RECORD_SUM,
    RECORD_WORDS,
    BlockLayout,
)
from kvbaton.kernels.cpu.block_packing import PackedBlocks
from kvbaton.kernels.cpu.block_panel import PanelArgs, multiply_panel
from kvbaton.kernels.cpu.dot import InstructionSet
from kvbaton.kernels.cpu.launch import NO_FLOATS, NO_INTS, Launcher
from kvbaton.rounding import cdiv

_TASKS_PER_THREAD = 32  # of a product, so that the threads end together


class Rounded(NamedTuple):
    """Holds rows that are rounded to int8."""

    records: Tensor  # int32 [heads * blocks, rows * RECORD_WORDS]
    shape: tuple[int, ...]  # of the rows as floats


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
        )
        return self._launcher.address_of(multiply_panel, example)

    def round(self, x: Tensor, sources: Tensor | None = None, swiglu_limit: float | None = None) -> Rounded:
        """Rounds `[rows, width]` or `[rows, heads, width]`.

        `sources` picks the rows, as in `Ops.read`. With `swiglu_limit`, it rounds the `swiglu` of the rows.
        """
        rows = len(x if sources is None else sources)
        heads = x.shape[1] if x.ndim == 3 else 1
        width = x.shape[-1] if swiglu_limit is None else x.shape[-1] // 2
        records = self._launcher.empty(heads * cdiv(width, ROUNDING_BLOCK), rows * RECORD_WORDS, dtype=torch.int32)
        args = block_matmul.RoundArgs(
            records=records,
            x=x,
            width=width,
            sources=NO_INTS if sources is None else sources[None],
            is_gated=swiglu_limit is not None,
            limit=float(swiglu_limit or 0),
        )
        self._launcher.launch(block_matmul.round_blocks, rows, args)
        return Rounded(records, (rows, *x.shape[1:-1], width))

    def multiply(
        self, out: Tensor, x: Rounded, matrix: PackedBlocks, residual: Tensor | None, expert_starts: Tensor | None
    ) -> None:
        """With `expert_starts`, the rows are sorted by expert, and `matrix` is a stack of experts."""
        members, panels = matrix.extents.shape[:2]
        rows = x.shape[0]
        row_blocks = members * cdiv(rows, block_matmul.ROW_BLOCK) if expert_starts is None else min(members, rows)
        tasks_per_block = cdiv(_TASKS_PER_THREAD * self._launcher.threads, row_blocks)
        panels_per_task = cdiv(panels, tasks_per_block)
        args = block_matmul.ProductArgs(
            out=out,
            records=x.records,
            residual=NO_FLOATS if residual is None else residual,
            multiply_panel=self._panel_kernel(matrix.layout),
            codes=matrix.codes,
            factors=matrix.factors,
            extents=matrix.extents,
            affine=matrix.affine,
            blocks=cdiv(matrix.inputs, ROUNDING_BLOCK),
            panels_per_task=panels_per_task,
            expert_starts=NO_INTS if expert_starts is None else expert_starts[None],
        )
        tasks = row_blocks * cdiv(panels, panels_per_task)
        self._launcher.launch(block_matmul.product, tasks, args, block_matmul.SCRATCH)

    def look_up(self, matrix: PackedBlocks, ids: Tensor, out: Tensor | None = None) -> Tensor:
        out = self._launcher.empty(len(ids), matrix.inputs) if out is None else out
        args = block_matmul.LookUpArgs(
            out=out,
            ids=ids,
            unit_rows=self._unit_rows,
            multiply_panel=self._panel_kernel(matrix.layout),
            bits=matrix.layout.bits,
            codes=matrix.codes,
            factors=matrix.factors,
            extents=matrix.extents,
            affine=matrix.affine,
        )
        self._launcher.launch(block_matmul.look_up, len(ids), args, block_matmul.SCRATCH)
        return out
