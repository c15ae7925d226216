"""Packed weights, linear layers and experts."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from numba.extending import overload
from torch import Tensor

from kvbaton.kernels.cpu.compiler import Array, at
from kvbaton.kernels.cpu.panels import FP4_PER_WORD, PANEL, PLANES
from kvbaton.kernels.cpu.simd import LANES, Pointer, fma, helper, load, store
from kvbaton.kernels.cpu.tiles import TILE_ROWS, product, widen_panel
from kvbaton.kernels.ops import FP4_BLOCK, FP8_BLOCK
from kvbaton.kernels.quantization import FP8
from kvbaton.rounding import cdiv

ROW_BLOCK = 8 * TILE_ROWS  # rows that stay in the L2 cache while panels stream past
SCRATCH = (ROW_BLOCK + FP8_BLOCK) * PANEL


class Packed(NamedTuple):
    """Panels of PANEL outputs, each stored `[inputs, PANEL]` without its leading and trailing all-zero inputs."""

    data: Tensor  # [PLANES, elements]
    spans: Tensor  # int64 [stack, panels, 3]: offset into each plane, first input, number of inputs
    affine: Tensor  # float32 [stack, panels, n * PANEL]: scales, biases, then for FP8 the scales of each block
    outputs: int


def pack(weight: Tensor, bias: Tensor | None, scale: Tensor | None) -> Packed:
    outputs, inputs = weight.shape[-2:]
    padding = -outputs % PANEL
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[weight.element_size()]
    padded = torch.nn.functional.pad(weight.view(bits), (0, 0, 0, padding)) if padding else weight.view(bits)
    panels = padded.contiguous().numpy().reshape(-1, PANEL, inputs)
    used = np.bitwise_or.reduce(panels, 1) != 0
    firsts = used.argmax(1) // PLANES * PLANES if weight.dtype == FP8 else used.argmax(1)  # blocks start in plane 0
    counts = np.where(used.any(1), inputs - used[:, ::-1].argmax(1) - firsts, 0)
    sizes = np.array([cdiv(count, PLANES) * PANEL for count in counts.tolist()])
    offsets = sizes.cumsum() - sizes
    data = torch.zeros(PLANES, int(sizes.sum()), dtype=bits)
    planes = data.numpy()
    columns = np.arange(PANEL).reshape(2, -1).T.ravel() if weight.dtype == torch.bfloat16 else slice(None)
    for panel, offset, first, count in zip(panels, offsets, firsts, counts, strict=True):
        lines = panel[columns, first : first + count].T
        for number, plane in enumerate(planes):
            dealt = lines[number::PLANES]
            plane[offset : offset + dealt.size].reshape(dealt.shape)[:] = dealt
    stack = len(panels) * PANEL // (outputs + padding)
    blocks = cdiv(inputs, FP8_BLOCK) if weight.dtype == FP8 else 0
    affine = torch.zeros(2 + blocks, stack, outputs + padding)
    affine[0, :, :outputs] = 1.0 if scale is None or blocks else scale
    if scale is not None and blocks:
        affine[2:, :, :outputs] = scale.reshape(stack, outputs, blocks).permute(2, 0, 1)
    affine[1, :, :outputs] = 0.0 if bias is None else bias
    return Packed(
        data.view(weight.dtype),
        torch.from_numpy(np.stack([offsets, firsts, counts], 1)).view(stack, -1, 3),
        torch.cat(tuple(affine.view(len(affine), stack, -1, PANEL)), -1),
        outputs,
    )


def pack_fp4(weight: Tensor, scale: Tensor) -> Packed:
    """In one plane of int32. A panel is its lines of codes, and then a line of scale bytes for each block."""
    outputs, inputs = weight.shape[-2], 2 * weight.shape[-1]

    def by_panel(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        padded = torch.nn.functional.pad(tensor, (0, 0, 0, -outputs % PANEL)).view(dtype)
        return padded.reshape(-1, PANEL, padded.shape[-1]).mT.reshape(-1, PANEL * padded.shape[-1]).view(torch.int32)

    data = torch.cat([by_panel(weight, torch.int32), by_panel(scale, torch.uint8)], 1)
    spans = torch.tensor([0, 0, inputs]).repeat(len(data), 1)
    spans[:, 0] = torch.arange(len(data)) * data.shape[1]
    spans = spans.view(-1, cdiv(outputs, PANEL), 3)
    affine = torch.cat([torch.ones(PANEL), torch.zeros(PANEL)]).expand(*spans.shape[:2], -1)
    return Packed(data.view(1, -1), spans, affine, outputs)


def _plain_panel(
    sums: Pointer, x: Pointer, stride: int, data: Array, span: Pointer, scales: Pointer, rows: int
) -> None:
    product(sums, PANEL, x + span[1], stride, data.data + span[0], data.stride, span[2], rows, False, None, True)


def _fp8_panel(sums: Pointer, x: Pointer, stride: int, data: Array, span: Pointer, scales: Pointer, rows: int) -> None:
    wide, first, end = sums + ROW_BLOCK * PANEL, span[1], span[1] + span[2]
    for block in range(first // FP8_BLOCK, max(first, end - 1) // FP8_BLOCK + 1):
        start, stop = max(first, block * FP8_BLOCK), min(end, block * FP8_BLOCK + FP8_BLOCK)
        lines, scale = data.data + span[0] + (start - first) // PLANES * PANEL, scales + block * PANEL
        depth, goes_on = stop - start, start > first
        if rows <= TILE_ROWS:
            product(sums, PANEL, x + start, stride, lines, data.stride, depth, rows, goes_on, None, True, scale)
        else:
            widen_panel(wide, lines, data.stride, depth, scale)
            product(sums, PANEL, x + start, stride, wide, PANEL, depth, rows, goes_on)


def _fp4_panel(sums: Pointer, x: Pointer, stride: int, data: Array, span: Pointer, scales: Pointer, rows: int) -> None:
    wide, codes, inputs = sums + ROW_BLOCK * PANEL, data.data + span[0], span[2]
    for start in range(0, inputs, FP8_BLOCK):  # as many as `wide` has room for
        stop = min(inputs, start + FP8_BLOCK)
        for block in range(start, stop, FP4_BLOCK):
            lines = codes + block // FP4_PER_WORD * PANEL
            scale = codes + inputs // FP4_PER_WORD * PANEL + block // FP4_BLOCK * PANEL // 4
            if rows <= TILE_ROWS:
                product(sums, PANEL, x + block, stride, lines, 0, FP4_BLOCK, rows, block > 0, None, True, scale)
            else:
                widen_panel(wide + (block - start) * PANEL, lines, 0, FP4_BLOCK, scale)
        if rows > TILE_ROWS:
            product(sums, PANEL, x + start, stride, wide, PANEL, stop - start, rows, start > 0)


def _panel(sums: Pointer, x: Pointer, stride: int, data: Array, span: Pointer, scales: Pointer, rows: int) -> None:
    """`sums[rows, PANEL] = x @ panel`. Kernels get one of the three above, by the weights' type."""
    raise NotImplementedError


@overload(_panel, jit_options={"error_model": "numpy"}, strict=False)
def _choose_panel(sums: Any, x: Any, stride: Any, data: Any, span: Any, scales: Any, rows: Any) -> Any:
    return {types.uint8: _fp8_panel, types.int32: _fp4_panel}.get(data[0].dtype, _plain_panel)


@helper
def _multiply(
    out: Array, x: Array, residual: Array, matrix: tuple[Array, Array, Array], which: tuple[int, ...], sums: Pointer
) -> None:
    """Some rows of one group of `x`, times some panels of one matrix of the stack."""
    data, spans, affine = matrix
    member, group, first_row, last_row, first_panel, last_panel = which
    for start in range(first_row, last_row, ROW_BLOCK):
        rows = min(ROW_BLOCK, last_row - start)
        for panel in range(first_panel, min(last_panel, spans.groups)):
            span, scales = at(spans, member, panel), at(affine, member, panel)
            _panel(sums, at(x, start, group), x.stride, data, span, scales + 2 * PANEL, rows)
            for lane in range(0, PANEL, LANES):
                column = panel * PANEL + lane
                count = out.width - column
                scale, bias = load(scales + lane, LANES, 0.0), load(scales + PANEL + lane, LANES, 0.0)
                for row in range(rows):
                    value = fma(load(sums + row * PANEL + lane, LANES, 0.0), scale, bias)
                    if residual.rows:
                        value = value + load(at(residual, start + row, group) + column, count, 0.0)
                    store(at(out, start + row, group) + column, count, value)


def linear(args: Pointer, task: int, scratch: Pointer) -> None:
    out, x, residual, data, spans, affine, panels = args[0]
    rest, block = divmod(task, cdiv(spans.groups, panels))
    row_block, head = divmod(rest, x.groups)
    start = row_block * ROW_BLOCK
    which = (head, head, start, min(start + ROW_BLOCK, x.rows), block * panels, (block + 1) * panels)
    _multiply(out, x, residual, (data, spans, affine), which, scratch)


def expert_linear(args: Pointer, task: int, scratch: Pointer) -> None:
    """Rows `starts[e]..starts[e + 1]` go through expert e."""
    out, x, residual, data, spans, affine, panels, starts = args[0]
    expert, block = divmod(task, cdiv(spans.groups, panels))
    which = (
        expert,
        np.int64(0),
        np.int64(starts[expert]),
        np.int64(starts[expert + 1]),
        block * panels,
        (block + 1) * panels,
    )
    _multiply(out, x, residual, (data, spans, affine), which, scratch)


def sort_by_expert(args: Pointer, task: int, scratch: Pointer) -> None:
    """A counting sort of (row, choice) pairs: `sources` names each sorted row, and `places` is the way back."""
    starts, sources, places, chosen, experts = args[0]
    for expert in range(experts + 1):
        starts[expert] = 0
    for row in range(chosen.rows):
        for choice in range(chosen.width):
            sources[row * chosen.width + choice] = at(places, row)[choice] = -1
            if 0 <= at(chosen, row)[choice] < experts:
                starts[at(chosen, row)[choice]] += 1
    for expert in range(experts):
        starts[expert + 1] += starts[expert]
    for row in range(chosen.rows):
        for choice in range(chosen.width):
            expert = at(chosen, row)[choice]
            if 0 <= expert < experts:
                starts[expert] -= 1
                sources[starts[expert]] = row
                at(places, row)[choice] = starts[expert]


def combine(args: Pointer, row: int, scratch: Pointer) -> None:
    out, results, places, weights, residual = args[0]
    for i in range(0, out.width, LANES):
        count = out.width - i
        total = load(at(residual, row) + i, count, 0.0)
        for choice in range(places.width):
            if at(places, row)[choice] >= 0:
                total = fma(load(at(results, at(places, row)[choice]) + i, count, 0.0), at(weights, row)[choice], total)
        store(at(out, row) + i, count, total)
