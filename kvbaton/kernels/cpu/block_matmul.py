"""These kernels round rows to int8, and multiply them by block-quantized weights.

Each is compiled once. It is given the address of the `multiply_panel` for its weight's type.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kvbaton.kernels.block_sizes import ROUNDING_BLOCK
from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.arguments import ArrayArg, at
from kvbaton.kernels.cpu.block_layout import (
    BLOCK_PANEL,
    EXTENT_END,
    EXTENT_FIRST,
    EXTENT_LINE,
    RECORD_HALF_SUMS,
    RECORD_SCALE,
    RECORD_SUM,
    RECORD_WORDS,
)
from kvbaton.kernels.cpu.block_panel import PREFETCH_BYTES, PanelArgs
from kvbaton.kernels.cpu.dot import I8
from kvbaton.kernels.cpu.rowwise import gated
from kvbaton.kernels.cpu.simd import I32, LANES, WORDS, Pointer, fma, helper, load, prefetch, splat, store, vector
from kvbaton.kernels.cpu.words import ROUNDER
from kvbaton.rounding import cdiv

ROW_BLOCK = 128  # rows whose sums stay in the L1 cache
SCRATCH = ROW_BLOCK * BLOCK_PANEL
_FLOAT = ir.FloatType()
_TINY = float(np.finfo(np.float32).tiny)


@intrinsic
def _store_record(typing: Any, record: Any, low: Any, high: Any) -> Any:
    """Rounds the two halves of a block as `round_to_int8` does."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        def put(word: int, value: ir.Value) -> None:
            builder.store(value, builder.bitcast(builder.gep(args[0], [I32(word)]), value.type.as_pointer()), align=4)

        # Compared as integers, a NaN is the largest magnitude of all, and so it reaches the scale.
        magnitudes = [builder.and_(builder.bitcast(half, WORDS), simd.words(0x7FFFFFFF)) for half in args[1:]]
        larger = simd.call(builder, "llvm.smax.v16i32", WORDS, *magnitudes)
        largest = simd.call(builder, "llvm.vector.reduce.smax.v16i32", I32, larger)
        scale = builder.fdiv(builder.bitcast(largest, _FLOAT), _FLOAT(127))
        divisor = builder.select(builder.fcmp_ordered(">", scale, _FLOAT(_TINY)), scale, _FLOAT(_TINY))
        inverse = simd.broadcast(builder, builder.fdiv(_FLOAT(1), divisor))
        put(RECORD_SCALE, scale)

        rounder = simd.floats(ROUNDER)
        negated_sums = []
        for number, half in enumerate(args[1:]):
            whole = builder.bitcast(builder.fadd(builder.fmul(half, inverse), rounder), WORDS)
            put(number * LANES // 4, builder.trunc(whole, ir.VectorType(I8, LANES)))
            negated = builder.sub(builder.bitcast(rounder, WORDS), whole)
            negated_sums.append(simd.call(builder, "llvm.vector.reduce.add.v16i32", I32, negated))
            put(RECORD_HALF_SUMS + number, negated_sums[-1])
        put(RECORD_SUM, builder.add(*negated_sums))

    return types.void(record, vector, vector), emit


class RoundArgs(NamedTuple):
    records: ArrayArg  # [heads * blocks, rows * RECORD_WORDS]
    x: ArrayArg
    width: int
    sources: ArrayArg  # one row, which says which row of `x` each one comes from, or -1. It may be absent
    is_gated: bool  # a row of `x` is `[gate, up]`, and what is rounded is its `swiglu`
    limit: float


def round_blocks(arguments: Pointer, row: int, scratch: Pointer) -> None:
    """A task is a row."""
    args: RoundArgs = arguments[0]
    source = np.int64(args.sources.data[row]) if args.sources.rows else row
    if source < 0:
        return
    record = args.records.data + row * RECORD_WORDS
    for head in range(args.x.groups):
        for first in range(0, args.width, ROUNDING_BLOCK):
            x = at(args.x, source, head) + first
            count = args.width - first
            low = load(x, count, 0.0)
            high = load(x + LANES, count - LANES, 0.0)
            if args.is_gated:
                low = gated(low, load(x + args.width, count, 0.0), args.limit)
                high = gated(high, load(x + args.width + LANES, count - LANES, 0.0), args.limit)
            _store_record(record, low, high)
            record = record + args.records.stride


@intrinsic
def _call_kernel(typing: Any, address: Any, arguments: Any, scratch: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        in_memory = cgutils.alloca_once_value(builder, values[1])
        kind = ir.FunctionType(ir.VoidType(), [in_memory.type, cgutils.intp_t, values[2].type])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), [in_memory, cgutils.intp_t(0), values[2]])

    return types.void(types.int64, arguments, scratch), emit


class ProductArgs(NamedTuple):
    out: ArrayArg
    records: ArrayArg
    residual: ArrayArg
    multiply_panel: int  # an address
    codes: Pointer  # this and the next three are those of a `PackedBlocks`
    factors: ArrayArg
    extents: ArrayArg
    affine: ArrayArg
    blocks: int
    panels_per_task: int
    expert_starts: ArrayArg  # one row, with each expert's first row and then the last one's end. It may be absent


@helper
def _clear(sums: Pointer, rows: int) -> None:
    for i in range(0, rows * BLOCK_PANEL, LANES):
        store(sums + i, LANES, splat(0.0))


@helper
def _busy_expert(starts: Pointer, experts: int, number: int) -> int:
    """Counts only the experts that have rows, and returns the one with that number, or -1."""
    for expert in range(experts):
        number -= starts[expert + 1] > starts[expert]
        if number < 0:
            return expert
    return -1


def product(arguments: Pointer, task: int, sums: Pointer) -> None:
    """A task is a range of panels, with either a block of rows of one head, or all the rows of one expert."""
    args: ProductArgs = arguments[0]
    out = args.out
    rest, panel_range = divmod(task, cdiv(args.extents.groups, args.panels_per_task))
    if args.expert_starts.rows:
        head = 0
        member = _busy_expert(args.expert_starts.data, args.extents.rows, rest)
        if member < 0:
            return
        first_row = np.int64(args.expert_starts.data[member])
        end_row = np.int64(args.expert_starts.data[member + 1])
    else:
        row_block, head = divmod(rest, out.groups)
        member = head
        first_row = row_block * ROW_BLOCK
        end_row = min(first_row + ROW_BLOCK, out.rows)
    first_panel = panel_range * args.panels_per_task
    end_panel = min(first_panel + args.panels_per_task, args.extents.groups)

    # Each panel fetches the start of the next, and nothing may have done so for the first.
    prefetch(args.codes + at(args.extents, member, first_panel)[EXTENT_LINE] * BLOCK_PANEL, PREFETCH_BYTES // 4)
    prefetch(at(args.factors, member, first_panel), args.factors.width)
    for start in range(first_row, end_row, ROW_BLOCK):
        rows = min(ROW_BLOCK, end_row - start)
        for panel in range(first_panel, end_panel):
            extent = at(args.extents, member, panel)
            affine = at(args.affine, member, panel)
            prefetch(affine, 4 * BLOCK_PANEL)
            panel_args = PanelArgs(
                layout=0,
                instruction_set=0,
                codes=args.codes + extent[EXTENT_LINE] * BLOCK_PANEL,
                factors=at(args.factors, member, panel),
                blocks=args.blocks,
                first=extent[EXTENT_FIRST],
                end=extent[EXTENT_END],
                records=at(args.records, head * args.blocks) + start * RECORD_WORDS,
                records_stride=args.records.stride,
                rows=rows,
            )
            _clear(sums, rows)
            _call_kernel(args.multiply_panel, panel_args, sums)
            for row in range(rows):
                for lane in range(0, BLOCK_PANEL, LANES):
                    column = panel * BLOCK_PANEL + lane
                    count = out.width - column
                    total = load(sums + row * BLOCK_PANEL + lane, LANES, 0.0)
                    value = fma(total, load(affine + lane, LANES, 0.0), load(affine + BLOCK_PANEL + lane, LANES, 0.0))
                    if args.residual.rows:
                        value = value + load(at(args.residual, start + row, head) + column, count, 0.0)
                    store(at(out, start + row, head) + column, count, value)


class LookUpArgs(NamedTuple):
    out: ArrayArg
    ids: Pointer
    unit_rows: Pointer  # the records of a block of the identity matrix
    multiply_panel: int
    bits: int
    codes: Pointer
    factors: ArrayArg
    extents: ArrayArg
    affine: ArrayArg


def look_up(arguments: Pointer, row: int, sums: Pointer) -> None:
    """Reads one output's weights, by multiplying each block by the identity. That needs no code for each type."""
    args: LookUpArgs = arguments[0]
    if args.ids[row] < 0:
        return
    panel, lane = divmod(np.int64(args.ids[row]), BLOCK_PANEL)
    extent = at(args.extents, 0, panel)
    scale = at(args.affine, 0, panel)[lane]
    blocks = cdiv(args.out.width, ROUNDING_BLOCK)
    for block in range(blocks):
        _clear(sums, ROUNDING_BLOCK)
        if extent[EXTENT_FIRST] <= block < extent[EXTENT_END]:
            panel_args = PanelArgs(
                layout=0,
                instruction_set=0,
                codes=args.codes + (extent[EXTENT_LINE] + (block - extent[EXTENT_FIRST]) * args.bits) * BLOCK_PANEL,
                factors=at(args.factors, 0, panel),
                blocks=blocks,
                first=block,
                end=block + 1,
                records=args.unit_rows,
                records_stride=0,
                rows=ROUNDING_BLOCK,
            )
            _call_kernel(args.multiply_panel, panel_args, sums)
        first = block * ROUNDING_BLOCK
        for i in range(min(ROUNDING_BLOCK, args.out.width - first)):
            at(args.out, row)[first + i] = sums[i * BLOCK_PANEL + lane] * scale
