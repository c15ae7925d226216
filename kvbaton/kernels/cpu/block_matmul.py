"""These kernels multiply rounded rows by block-quantized weights.

Each is compiled once. It is given the address of the `multiply_panel` for its weight's type.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kvbaton.kernels.block_sizes import ROUNDING_BLOCK
from kvbaton.kernels.cpu.arguments import ArrayArg, at
from kvbaton.kernels.cpu.block_layout import BLOCK_PANEL, EXTENT_END, EXTENT_FIRST, EXTENT_LINE, RECORD_WORDS
from kvbaton.kernels.cpu.block_panel import PREFETCH_BYTES, PanelArgs
from kvbaton.kernels.cpu.block_rounding import store_record
from kvbaton.kernels.cpu.program import WARMING_STEPS, prefetch_to_write
from kvbaton.kernels.cpu.rowwise import gated
from kvbaton.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    as_int64,
    fma,
    helper,
    load,
    prefetch,
    splat,
    store,
)
from kvbaton.rounding import cdiv

ROW_BLOCK = 128  # rows whose sums stay in the L1 cache
FEW_ROWS = 8  # take too little time to hide the wait for their own records and outputs
_WARMED_BLOCKS = 2  # in each step of `warm`, after which the thread looks whether it can go on
_BLOCKS_FOR_OUTPUTS = 2  # take as long as a panel's own start and end
_SUMS = ROW_BLOCK * BLOCK_PANEL
SCRATCH = 2 * _SUMS + 2  # for a gate and an up matrix, and an int64


class StackArg(NamedTuple):
    """Describes a `PackedBlocks` to a kernel."""

    multiply_panel: int  # an address, or 0 for an absent stack
    bits: int
    blocks: int
    codes: Pointer
    factors: ArrayArg
    extents: ArrayArg
    affine: ArrayArg


@intrinsic
def _call_kernel(typing: Any, address: Any, arguments: Any, scratch: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        in_memory = cgutils.alloca_once_value(builder, values[1])
        kind = ir.FunctionType(ir.VoidType(), [in_memory.type, cgutils.intp_t, values[2].type])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), [in_memory, cgutils.intp_t(0), values[2]])

    return types.void(types.int64, arguments, scratch), emit


@helper
def _start_of(stack: StackArg, member: int, panel: int) -> tuple[Pointer, Pointer]:
    """Returns where a panel's codes and its factors start."""
    codes = stack.codes + at(stack.extents, member, panel)[EXTENT_LINE] * BLOCK_PANEL
    return codes, at(stack.factors, member, panel)


@helper
def _end_of(stack: StackArg, member: int, panel: int) -> tuple[Pointer, Pointer]:
    """Returns where they end, which is the start of the next panel if there is one."""
    extent = at(stack.extents, member, panel)
    line = extent[EXTENT_LINE] + (extent[EXTENT_END] - extent[EXTENT_FIRST]) * stack.bits
    return stack.codes + line * BLOCK_PANEL, at(stack.factors, member, panel + 1)


@helper
def _sum_panel(
    sums: Pointer,
    stack: StackArg,
    member: int,
    panel: int,
    blocks: range,
    records: Pointer,
    stride: int,
    rows: int,
    next_start: tuple[Pointer, Pointer],
) -> None:
    """Computes `sums[rows, BLOCK_PANEL]` over those blocks of one panel. `stride` is that of the records' blocks."""
    for i in range(0, rows * BLOCK_PANEL, LANES):
        store(sums + i, LANES, splat(0.0))
    extent = at(stack.extents, member, panel)
    prefetch(at(stack.extents, member, panel + 2), 1)
    prefetch(at(stack.affine, member, panel), 2 * BLOCK_PANEL)
    first = max(blocks.start, extent[EXTENT_FIRST])
    line = extent[EXTENT_LINE] + (first - extent[EXTENT_FIRST]) * stack.bits
    panel_args = PanelArgs(
        layout=0,
        instruction_set=0,
        codes=stack.codes + line * BLOCK_PANEL,
        factors=at(stack.factors, member, panel),
        blocks=stack.blocks,
        first=first,
        end=min(blocks.stop, extent[EXTENT_END]),
        records=records,
        records_stride=stride,
        rows=rows,
        next_codes=next_start[0],
        next_factors=next_start[1],
    )
    _call_kernel(stack.multiply_panel, panel_args, sums)


@helper
def _scaled(sums: Pointer, affine: Pointer) -> tuple[Vector, Vector]:
    """Applies the outputs' own scales and biases to the two halves of one row's sums."""
    biases = affine + BLOCK_PANEL
    low = fma(load(sums, LANES, 0.0), load(affine, LANES, 0.0), load(biases, LANES, 0.0))
    high = fma(load(sums + LANES, LANES, 0.0), load(affine + LANES, LANES, 0.0), load(biases + LANES, LANES, 0.0))
    return low, high


@helper
def _prefetch_start(stack: StackArg, member: int, panel: int) -> None:
    codes, factors = _start_of(stack, member, panel)
    prefetch(codes, PREFETCH_BYTES // 4)
    prefetch(factors, stack.factors.width)


@helper
def _first_panel(extents: ArrayArg, bits: int, member: int, share: int, shares: int) -> int:
    """Cuts the panels into shares of equal work, which differ in length if zeros have been left out."""
    first_line = at(extents, member, 0)[EXTENT_LINE]
    last = at(extents, member, extents.groups - 1)
    for_outputs = _BLOCKS_FOR_OUTPUTS * bits
    end_line = last[EXTENT_LINE] + (last[EXTENT_END] - last[EXTENT_FIRST]) * bits
    start = first_line + (end_line - first_line + extents.groups * for_outputs) * share // shares
    panel = cdiv(extents.groups * share, shares)
    while panel > 0 and at(extents, member, panel - 1)[EXTENT_LINE] + (panel - 1) * for_outputs >= start:
        panel -= 1
    while panel < extents.groups and at(extents, member, panel)[EXTENT_LINE] + panel * for_outputs < start:
        panel += 1
    return panel


@helper
def _busy_expert(starts: Pointer, experts: int, number: int) -> int:
    """Counts only the experts that have rows, and returns the one with that number, or -1."""
    for expert in range(experts):
        number -= starts[expert + 1] > starts[expert]
        if number < 0:
            return expert
    return -1


class ProductArgs(NamedTuple):
    out: ArrayArg  # absent if there is `rounded_out`
    residual: ArrayArg
    rounded_out: ArrayArg  # records, for the next product. A panel of outputs is a block of its inputs
    records: ArrayArg
    rows: int
    stack: StackArg
    up: StackArg  # if present, `stack` is a gate, and `rounded_out` gets the `swiglu` of the two
    limit: float
    shares: int  # into which the panels are cut, for a task each
    expert_starts: ArrayArg  # one row, with each expert's first row and then the last one's end. It may be absent


@helper
def _prefetch_outputs(arguments: Pointer, head: int, panel: int, rows: range) -> None:
    """Another core may have these lines, and a thread cannot take its next task until its stores are done."""
    args: ProductArgs = arguments[0]
    for row in rows:
        if args.rounded_out.rows:
            prefetch_to_write(at(args.rounded_out, head * args.stack.extents.groups + panel) + row * RECORD_WORDS)
        else:
            out = at(args.out, row, head) + panel * BLOCK_PANEL
            prefetch_to_write(out)
            prefetch_to_write(out + LANES)
        if args.residual.rows:
            prefetch(at(args.residual, row, head) + panel * BLOCK_PANEL, BLOCK_PANEL)


@helper
def _write_outputs(arguments: Pointer, member: int, head: int, panel: int, rows: range, sums: Pointer) -> None:
    args: ProductArgs = arguments[0]
    affine = at(args.stack.affine, member, panel)
    up_affine = at(args.up.affine, member, panel)
    column = panel * BLOCK_PANEL
    count = args.out.width - column
    for row in rows:
        low, high = _scaled(sums, affine)
        if args.up.multiply_panel:
            up_low, up_high = _scaled(sums + _SUMS, up_affine)
            low = gated(low, up_low, args.limit)
            high = gated(high, up_high, args.limit)
        if args.residual.rows:
            residual = at(args.residual, row, head) + column
            low = low + load(residual, count, 0.0)
            high = high + load(residual + LANES, count - LANES, 0.0)
        if args.rounded_out.rows:
            block = head * args.stack.extents.groups + panel
            store_record(at(args.rounded_out, block) + row * RECORD_WORDS, low, high)
        else:
            out = at(args.out, row, head) + column
            store(out, count, low)
            store(out + LANES, count - LANES, high)
        sums = sums + BLOCK_PANEL


@helper
def _multiply_run(arguments: Pointer, member: int, head: int, panels: range, rows: range, sums: Pointer) -> None:
    """Takes all these panels of a gate before those of its up matrix, since a long stream is read faster."""
    args: ProductArgs = arguments[0]
    stride = args.records.stride
    records = args.records.data + head * args.stack.blocks * stride + rows.start * RECORD_WORDS
    size = len(rows) * BLOCK_PANEL
    has_up = args.up.multiply_panel != 0
    for is_up in range(1 + has_up):
        stack = args.up if is_up else args.stack
        for panel in panels:
            next_start = _end_of(stack, member, panel)
            if has_up and panel == panels.stop - 1:
                next_start = _end_of(args.stack, member, panel) if is_up else _start_of(args.up, member, panels.start)
            if len(rows) <= FEW_ROWS and is_up == has_up:
                _prefetch_outputs(arguments, head, panel, rows)
            own_sums = sums + is_up * _SUMS + (panel - panels.start) * size
            _sum_panel(own_sums, stack, member, panel, range(stack.blocks), records, stride, len(rows), next_start)
    for panel in panels:
        _write_outputs(arguments, member, head, panel, rows, sums + (panel - panels.start) * size)


def product(arguments: Pointer, task: int, sums: Pointer) -> None:
    """A task is a share of the panels, with either a block of rows of one head, or all the rows of one expert."""
    args: ProductArgs = arguments[0]
    stack = args.stack
    members = stack.extents.rows
    rest, share = divmod(task, args.shares)
    if args.expert_starts.rows:
        head: Any = np.int64(0)  # with any other type, Numba would compile the helpers twice
        member = _busy_expert(args.expert_starts.data, members, rest)
        if member < 0:
            return
        first_row: Any = np.int64(args.expert_starts.data[member])
        end_row: Any = np.int64(args.expert_starts.data[member + 1])
    else:
        row_block, head = divmod(rest, members)
        member = head
        first_row = row_block * ROW_BLOCK
        end_row = min(first_row + ROW_BLOCK, args.rows)
    first_panel = _first_panel(stack.extents, stack.bits, member, share, args.shares)
    end_panel = _first_panel(stack.extents, stack.bits, member, share + 1, args.shares)
    if first_panel == end_panel:
        return
    stride = args.records.stride
    records = args.records.data + head * stack.blocks * stride

    # Each panel fetches the start of the next, so a task that follows its thread's last one finds that done.
    last_task = as_int64(sums + 2 * _SUMS)
    if first_panel == 0 or last_task[0] != task - 1:
        _prefetch_start(stack, member, first_panel)
        if end_row - first_row <= FEW_ROWS:
            for block in range(stack.blocks):
                prefetch(records + block * stride + first_row * RECORD_WORDS, (end_row - first_row) * RECORD_WORDS)
    last_task[0] = task

    run = max(1, ROW_BLOCK // (end_row - first_row)) if args.up.multiply_panel else 1  # panels whose sums fit
    for panel in range(first_panel, end_panel, run):
        for start in range(first_row, end_row, ROW_BLOCK):
            rows = range(start, min(start + ROW_BLOCK, end_row))
            _multiply_run(arguments, member, head, range(panel, min(panel + run, end_panel)), rows, sums)


@helper
def _prefetch_part(stack: StackArg, member: int, panel: int, part: int, parts: int) -> None:
    codes, factors = _start_of(stack, member, panel)
    extent = at(stack.extents, member, panel)
    first = part * _WARMED_BLOCKS
    blocks = min(_WARMED_BLOCKS, extent[EXTENT_END] - extent[EXTENT_FIRST] - first)
    prefetch(codes + first * stack.bits * BLOCK_PANEL, blocks * stack.bits * BLOCK_PANEL)
    share = cdiv(stack.factors.width, parts)
    prefetch(factors + part * share, share)


def warm(arguments: Pointer, number: int, scratch: Pointer) -> None:
    """Is the warmer of a `product` without experts. It fetches the weights in the order in which they will be read."""
    args: ProductArgs = arguments[0]
    stack = args.stack
    panels = stack.extents.groups
    task, step = divmod(number, WARMING_STEPS)
    first_member, share = divmod(task, args.shares)
    if first_member >= stack.extents.rows:
        return  # the thread has no task of its own
    first_panel = _first_panel(stack.extents, stack.bits, first_member, share, args.shares)
    parts = cdiv(stack.blocks, _WARMED_BLOCKS)
    later, part = divmod(step, parts)
    member, panel = divmod(first_member * panels + first_panel + later, panels)
    if member < stack.extents.rows:
        _prefetch_part(stack, member, panel, part, parts)
        if args.up.multiply_panel:
            _prefetch_part(args.up, member, panel, part, parts)


class LookUpArgs(NamedTuple):
    out: ArrayArg
    ids: Pointer
    unit_rows: Pointer  # the records of a block of the identity matrix
    stack: StackArg


def look_up(arguments: Pointer, row: int, sums: Pointer) -> None:
    """Reads one output's weights, by multiplying each block by the identity. That needs no code for each type."""
    args: LookUpArgs = arguments[0]
    if args.ids[row] < 0:
        return
    panel, lane = divmod(np.int64(args.ids[row]), BLOCK_PANEL)
    scale = at(args.stack.affine, 0, panel)[lane]
    _prefetch_start(args.stack, 0, panel)
    start = _start_of(args.stack, 0, panel)
    for block in range(args.stack.blocks):
        _sum_panel(sums, args.stack, 0, panel, range(block, block + 1), args.unit_rows, 0, ROUNDING_BLOCK, start)
        first = block * ROUNDING_BLOCK
        for i in range(min(ROUNDING_BLOCK, args.out.width - first)):
            at(args.out, row)[first + i] = sums[i * BLOCK_PANEL + lane] * scale
