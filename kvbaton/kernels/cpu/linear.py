"""Packs weights, and launches the matmuls of linear layers, MLPs and experts, in floats or in integers."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor

from kvbaton.kernels.block_weights import BlockWeight
from kvbaton.kernels.cpu import gates, matmul, rowwise
from kvbaton.kernels.cpu.arena import Arena
from kvbaton.kernels.cpu.block_layout import BLOCK_PANEL
from kvbaton.kernels.cpu.block_packing import PackedBlocks, pack_pieces
from kvbaton.kernels.cpu.block_products import BlockProducts, Rounded
from kvbaton.kernels.cpu.dot import runnable_instruction_sets
from kvbaton.kernels.cpu.launch import NO_FLOATS, NO_INTS, Launcher
from kvbaton.kernels.cpu.packing import Packed, Packer
from kvbaton.kernels.cpu.panels import PanelFormat
from kvbaton.kernels.cpu.simd import LANES
from kvbaton.kernels.integer_products import cut_into_pieces
from kvbaton.kernels.operands import Joined, Limit, QuantizedWeight, SoftLimits, parts_of
from kvbaton.rounding import cdiv, round_up

_TASKS_PER_THREAD = 24  # of a matmul, so that the threads end together

CpuMatrix = Packed | PackedBlocks | Joined


def _takes_rounded_rows(matrix: CpuMatrix) -> bool:
    return all(isinstance(part, PackedBlocks) for part in parts_of(matrix))


def _gate_and_up(matrix: CpuMatrix) -> tuple[PackedBlocks, ...] | None:
    """Returns the two halves of a matrix, if they have integer products and share no panel."""
    if not _takes_rounded_rows(matrix):
        return None
    parts = parts_of(matrix)
    if len(parts) == 1 and parts[0].outputs % (2 * BLOCK_PANEL) == 0:
        half = parts[0].outputs // 2
        return parts[0].cut_outputs(0, half), parts[0].cut_outputs(half, 2 * half)
    return parts if len(parts) == 2 and parts[0].outputs == parts[1].outputs else None


def _stack_size(matrix: CpuMatrix) -> int:
    return len(parts_of(matrix)[0].affine)


class LinearOps:
    def __init__(self, launcher: Launcher, dtype: str) -> None:
        self._launcher = launcher
        self._in_integers = dtype == "int8"
        self._arena = Arena()
        self._packer = Packer(self._arena, in_pairs=dtype == "bfloat16")
        self._blocks = BlockProducts(launcher, runnable_instruction_sets()[0])
        self.look_up = self._blocks.look_up

    def pack(self, weight: Tensor | QuantizedWeight | BlockWeight, bias: Tensor | None) -> Packed | PackedBlocks:
        if isinstance(weight, Tensor) or (isinstance(weight, QuantizedWeight) and not self._in_integers):
            return self._packer.pack(weight, bias)
        return self.pack_pieces(*cut_into_pieces(weight), bias)

    def pack_pieces(
        self, pieces: Iterable[BlockWeight], members: int, outputs: int, bias: Tensor | None
    ) -> PackedBlocks:
        return pack_pieces(self._arena, pieces, members, outputs, bias)

    def multiply(
        self, x: Tensor | Rounded, matrix: CpuMatrix, residual: Tensor | None = None, starts: Tensor | None = None
    ) -> Tensor:
        """With `starts`, the rows are sorted by expert, and it has each expert's first row and the last one's end."""
        parts = parts_of(matrix)
        out = self._launcher.empty(*x.shape[:-1], sum(part.outputs for part in parts))
        rounded = None
        first = 0
        for part in parts:
            columns = slice(first, first + part.outputs)
            own_out = out if len(parts) == 1 else out[..., columns]
            own_residual = residual if residual is None or len(parts) == 1 else residual[..., columns]
            if isinstance(part, PackedBlocks):
                rounded = rounded or self._rounded(x)
                self._blocks.multiply(own_out, rounded, part, own_residual, starts)
            else:
                self._multiply_floats(own_out, cast(Tensor, x), part, own_residual, starts)
            first = columns.stop
        return out

    def _multiply_floats(
        self, out: Tensor, x: Tensor, matrix: Packed, residual: Tensor | None, starts: Tensor | None
    ) -> None:
        """Cuts the panels so that every thread has work, even if only some experts have rows."""
        *rows, inputs = x.shape
        if matrix.format is PanelFormat.BFLOAT16_PAIRS:
            rounded = self._launcher.empty(*rows, round_up(inputs, LANES), dtype=torch.bfloat16)
            self._launcher.launch(rowwise.round_rows, rows[0], rowwise.RoundArgs(out=rounded, x=x))
            x = rounded
        members, panels = matrix.spans.shape[:2]
        if starts is None:
            kernel = matmul.linear
            row_blocks = busy_blocks = cdiv(rows[0], matmul.ROW_BLOCK) * members
        else:
            kernel = matmul.expert_linear
            row_blocks = members
            busy_blocks = min(members, rows[0])
        tasks_per_block = cdiv(_TASKS_PER_THREAD * self._launcher.threads, busy_blocks)
        panels_per_task = cdiv(panels, tasks_per_block)
        args = matmul.MatmulArgs(
            out=out,
            x=x,
            residual=NO_FLOATS if residual is None else residual,
            format=matrix.format,
            data=matrix.data,
            spans=matrix.spans,
            affine=matrix.affine,
            panels_per_task=panels_per_task,
            expert_starts=NO_INTS.flatten() if starts is None else starts,
        )
        self._launcher.launch(kernel, row_blocks * cdiv(panels, panels_per_task), args, matmul.SCRATCH)

    def swiglu(self, x: Tensor, limit: Limit) -> Tensor:
        rows, width = x.shape
        out = self._launcher.empty(rows, width // 2)
        if isinstance(limit, SoftLimits):
            args = gates.SituArgs(out=out, x=x, gate_limit=float(limit.gate), up_limit=float(limit.up))
            self._launcher.launch(gates.situ, rows, args)
        else:
            self._launcher.launch(rowwise.swiglu, rows, rowwise.SwigluArgs(out=out, x=x, limit=float(limit)))
        return out

    def mlp(
        self,
        x: Tensor | Rounded,
        gate_up: CpuMatrix,
        down: CpuMatrix,
        residual: Tensor | None,
        limit: Limit,
        starts: Tensor | None = None,
    ) -> Tensor:
        halves = _gate_and_up(gate_up)
        hidden: Tensor | Rounded
        if halves and _takes_rounded_rows(down) and not isinstance(limit, SoftLimits):
            gate, up = halves
            hidden = self._blocks.multiply_and_round(self._rounded(x), gate, up, limit, starts)
        else:
            hidden = self.swiglu(self.multiply(x, gate_up, None, starts), limit)
        return self.multiply(hidden, down, residual, starts)

    def join_heads(self, x: Tensor, by_head: CpuMatrix, joint: CpuMatrix, residual: Tensor | None) -> Tensor:
        if isinstance(by_head, PackedBlocks) and by_head.outputs % BLOCK_PANEL == 0 and _takes_rounded_rows(joint):
            heads = self._blocks.multiply_and_round(self._blocks.round(x), by_head)
            return self.multiply(heads.flatten_heads(), joint, residual)
        return self.multiply(self.multiply(x, by_head).flatten(1), joint, residual)

    def _rounded(self, x: Tensor | Rounded) -> Rounded:
        return x if isinstance(x, Rounded) else self._blocks.round(x)

    def expert_outputs(
        self, x: Tensor, gate_up: CpuMatrix, down: CpuMatrix, chosen: Tensor, limit: Limit
    ) -> tuple[Tensor, Tensor]:
        """Returns the chosen experts' outputs and their places, as `HostOps.add_experts` takes them."""
        experts = _stack_size(down)
        empty = self._launcher.empty
        starts = empty(experts + 1, dtype=torch.int32)
        sources = empty(chosen.numel(), dtype=torch.int32)
        places = empty(*chosen.shape, dtype=torch.int32)
        args = matmul.SortArgs(starts=starts, sources=sources, places=places, chosen=chosen, experts=experts)
        self._launcher.launch(matmul.sort_by_expert, 1, args)
        if _takes_rounded_rows(gate_up):
            return self.mlp(self._blocks.round(x, sources), gate_up, down, None, limit, starts), places
        rows = empty(len(sources), x.shape[1])
        self._launcher.launch(rowwise.read, len(rows), rowwise.ReadArgs(out=rows, field=x[:, None], slots=sources))
        return self.mlp(rows, gate_up, down, None, limit, starts), places
