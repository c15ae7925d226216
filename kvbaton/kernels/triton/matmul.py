"""These kernels compute linear layers and experts.

An output's order of summation follows its matrix's shape alone. A matrix with too few outputs to
fill the card has its inputs cut into parts, whatever the batch. The last program of an *output
group* adds the parts in order, then does any SwiGLU, and rounds for the next matmul. Tiles may
follow the batch, since they cut no sum.

The weights are the matmul's left side, where tensor cores take 64 rows, so that a small batch is
padded only to 16.
"""

from typing import NamedTuple

from kvbaton.kernels.triton.blocks import BlockCodes, dequantize
from kvbaton.kernels.triton.common import (
    BLOCK,
    ScaledView,
    Tile,
    View,
    is_last,
    jit,
    load_others,
    opaque,
    operand,
    rounded,
    store_quantized,
    tl,
)

_FINISHED_ROWS = tl.constexpr(16)  # an output group's last program finishes so many rows at a time


class Matrix(NamedTuple):
    """The inputs are padded with zeros to whole steps, as the rows are, so the main loop needs no
    mask.
    """

    elements: View  # [stack, outputs, inputs], or a block weight's lowest plane
    blocks: BlockCodes | None
    block_scales: View  # FP8: [stack, steps, outputs]
    output_scales: View  # [stack, outputs]
    bias: Tile


class Epilogue(NamedTuple):
    """Says what is done with the sums, and where they go."""

    out: ScaledView
    residual: View
    width: Tile  # with SwiGLU, half of the matrix's outputs
    padded_width: Tile  # the columns past `width` get zeros
    limit: Tile  # of SwiGLU, or None
    partials: Tile  # float32 [rows, stack, parts, outputs], or None if each program finishes its own tile
    counters: Tile


class MatmulPlan(NamedTuple):
    DOT: tl.constexpr
    DEPTH: tl.constexpr  # inputs in a step
    GATED: tl.constexpr  # whether SwiGLU follows
    GROUP: tl.constexpr  # outputs in an output group
    OUTPUTS: tl.constexpr  # in a tile
    ROWS: tl.constexpr
    STAGES: tl.constexpr
    CAPABILITY: tl.constexpr  # the card's. From 90 on, matmuls are asynchronous


@jit(do_not_specialize=["rows"])
def round_rows(
    out: ScaledView, x: View, up: View, limit: Tile, rows: Tile, width: Tile, padded_width: Tile, ROWS: tl.constexpr
) -> None:
    """Rounds rows for a matmul, if the kernel that produced them did not. With `up`, it does SwiGLU first."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    first = tl.program_id(1) * BLOCK
    head = tl.program_id(2)
    column = first + tl.arange(0, BLOCK)[None, :]
    live = (row < rows) & (column < width)
    value = tl.load(_starts(x, row, head) + column, live, 0.0).to(tl.float32)
    if up is not None:
        value = _swiglu(value, tl.load(_starts(up, row, head) + column, live, 0.0), limit)
    scales = None if out.scales is None else _starts(out.scales, row, head)
    store_quantized(_starts(out.elements, row, head), scales, value, row < rows, first, padded_width)


@jit
def _starts(x: View, row: Tile, head: Tile) -> Tile:
    return x.data + row * x.stride + head * x.group_stride


@jit
def _add_split_dot(a: Tile, b: Tile, total: Tile) -> Tile:
    """Multiplies float32 on tensor cores. Each side becomes two bfloat16 terms, which keep 16 bits."""
    a_high = rounded(a, tl.bfloat16)
    b_high = rounded(b, tl.bfloat16)
    total = tl.dot(rounded(a - a_high.to(tl.float32), tl.bfloat16), b_high, total, input_precision="ieee")
    total = tl.dot(a_high, rounded(b - b_high.to(tl.float32), tl.bfloat16), total, input_precision="ieee")
    return tl.dot(a_high, b_high, total, input_precision="ieee")


@jit
def _main_loop(
    x: Tile, x_scales: Tile, weights: Matrix, member: Tile, output: Tile, first: Tile, stop: Tile, plan: MatmulPlan
) -> Tile:
    """Returns `[outputs, rows]`, summed over the steps from `first` up to `stop`.

    `x` and `x_scales` point at the starts of the rows.
    """
    STORED: tl.constexpr = weights.elements.data.dtype.element_ty
    IN_BLOCKS: tl.constexpr = STORED == tl.int32  # Triton 3.6 cannot compare `weights.blocks` with None
    in_step = tl.arange(0, plan.DEPTH)
    weight_pointers = _starts(weights.elements, member, output.to(tl.int64))[:, None] + in_step[None, :]
    inputs = x[None, :] + in_step[:, None]
    total = tl.full((plan.OUTPUTS, plan.ROWS), 0.0, tl.float32)
    if plan.CAPABILITY == 90:  # if the loop might not run, Triton 3.6's ptxas waits after each dot
        tl.assume(first < stop)
    # Unlike the launch option, `num_stages` here prefetches the scales too. Hoisted values would spill.
    for step in tl.range(first, stop, num_stages=plan.STAGES, disable_licm=True):
        if IN_BLOCKS:
            a = dequantize(weights.elements, weights.blocks, member, output, step, plan.DOT)
        else:
            a = tl.load(weight_pointers + step * plan.DEPTH)
        b = tl.load(inputs + step * plan.DEPTH)
        if weights.block_scales is not None:
            scale = tl.load(_starts(weights.block_scales, member, step) + output)
        if STORED == tl.float32 and plan.DOT == tl.bfloat16:
            total = _add_split_dot(a, b, total)
        elif IN_BLOCKS or STORED == tl.int8:
            if STORED == tl.int8:  # for sm_100, Triton cannot pipeline past `opaque`, and does not need it
                a = operand(opaque(a) if plan.CAPABILITY < 100 else a, plan.DOT)
            if plan.CAPABILITY == 90:
                # With the left side in registers, ptxas would wait after each dot into `total`.
                total += opaque(tl.dot(a, rounded(b, plan.DOT), input_precision="ieee"))
            else:
                total = tl.dot(a, rounded(b, plan.DOT), total, input_precision="ieee")
        elif weights.block_scales is None:
            total = tl.dot(operand(a, plan.DOT), rounded(b, plan.DOT), total, input_precision="ieee")
        else:  # tensor cores keep few bits of an FP8 sum, so each block's is moved to float32
            block = tl.dot(operand(a, plan.DOT), operand(b, plan.DOT), input_precision="ieee")
            if x_scales is not None:
                block *= tl.load(x_scales + step)[None, :]
            # `opaque` forces the sum here and now, which frees the block's registers.
            total = opaque(tl.fma(block, scale[:, None], total))
    if weights.output_scales is not None:
        total *= tl.load(_starts(weights.output_scales, member, 0) + output)[:, None]
    if weights.bias is not None:
        total += tl.load(weights.bias + output, first == 0, 0.0)[:, None]
    return total


@jit
def _write_out(epilogue: Epilogue, value: Tile, row: Tile, head: Tile, live: Tile, first: Tile) -> None:
    column = first + tl.arange(0, value.shape[1])[None, :]
    if epilogue.residual is not None:
        residual = tl.load(_starts(epilogue.residual, row, head) + column, live & (column < epilogue.width), 0.0)
        value += residual.to(tl.float32)
    scales = None if epilogue.out.scales is None else _starts(epilogue.out.scales, row, head)
    store_quantized(_starts(epilogue.out.elements, row, head), scales, value, live, first, epilogue.padded_width)


@jit
def _add_parts(places: Tile, live: Tile, stride: Tile, parts: Tile) -> Tile:
    total = load_others(places, live, 0.0)
    for part in tl.range(1, parts, loop_unroll_factor=4):
        total += load_others(places + part * stride, live, 0.0)
    return total


@jit
def _swiglu(gate: Tile, up: Tile, limit: Tile) -> Tile:
    if limit is not None:  # by comparisons, which keep NaN
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return gate / (1 + tl.exp(tl.minimum(-gate, 87.0))) * up


@jit
def _rows_at(order: Tile, place: Tile, count: Tile) -> Tile:
    """Returns the rows at those places of `order`. Past the end, a tile repeats the last row."""
    place = tl.minimum(place, count - 1)
    return (place if order is None else tl.load(order + place)).to(tl.int64)


@jit
def _programs_per_group(parts: Tile, plan: MatmulPlan) -> Tile:
    return parts * (plan.GROUP // plan.OUTPUTS * (2 if plan.GATED else 1))


@jit
def _multiply(
    epilogue: Epilogue,
    x: ScaledView,
    weights: Matrix,
    member: Tile,
    order: Tile,
    begin: Tile,
    count: Tile,
    pairs_per_row: Tile,
    steps: Tile,
    parts: Tile,
    plan: MatmulPlan,
) -> None:
    """Computes one part of one tile, whose rows are at the places from `begin` on, of `count` in
    all.

    Row r reads row `r // pairs_per_row` of `x`.
    """
    per_group = _programs_per_group(parts, plan)
    group = tl.program_id(1)
    head = tl.program_id(2)
    tile = tl.program_id(0) % per_group // parts
    part = tl.program_id(0) % parts
    TILES: tl.constexpr = plan.GROUP // plan.OUTPUTS
    first = group * plan.GROUP + tile % TILES * plan.OUTPUTS
    half = tile // TILES * epilogue.width
    row = _rows_at(order, begin + tl.arange(0, plan.ROWS), count)
    output = half + tl.minimum(first + tl.arange(0, plan.OUTPUTS), epilogue.width - 1)
    inputs = _starts(x.elements, row // pairs_per_row, head)
    scales = None if x.scales is None else _starts(x.scales, row // pairs_per_row, head)
    first_step = part * steps // parts
    stop_step = (part + 1) * steps // parts
    total = _main_loop(inputs, scales, weights, member, output, first_step, stop_step, plan)

    # These are worked out anew, so that the main loop keeps no registers for what follows.
    begin = opaque(begin)
    first = opaque(first // 16) * 16
    place = begin + tl.arange(0, plan.ROWS)[:, None]
    column = first + tl.arange(0, plan.OUTPUTS)
    total = tl.trans(total)
    row = _rows_at(order, place, count)
    live = place < count
    if epilogue.partials is None:
        _write_out(epilogue, total, row, head, live, first)
    else:
        outputs = epilogue.width * (2 if plan.GATED else 1)
        partials = epilogue.partials + head * parts * outputs
        stride = tl.num_programs(2) * parts * outputs
        targets = partials + row * stride + (part * outputs + half + column)[None, :]
        tl.store(targets, total, live & (column < epilogue.width)[None, :])
        number = (tl.program_id(0) // per_group * tl.num_programs(1) + group) * tl.num_programs(2) + head
        if is_last(epilogue.counters + number, per_group):
            columns = group * plan.GROUP + tl.arange(0, plan.GROUP)[None, :]
            for start in range(begin, tl.minimum(begin + plan.ROWS, count), _FINISHED_ROWS):
                places = start + tl.arange(0, _FINISHED_ROWS)[:, None]
                rows = _rows_at(order, places, count)
                inside = (places < count) & (columns < epilogue.width)
                value = _add_parts(partials + rows * stride + columns, inside, outputs, parts)
                if plan.GATED:
                    up = _add_parts(partials + rows * stride + epilogue.width + columns, inside, outputs, parts)
                    value = _swiglu(value, up, epilogue.limit)
                _write_out(epilogue, value, rows, head, places < count, group * plan.GROUP)


@jit(do_not_specialize=["rows", "steps", "parts"])
def linear(
    epilogue: Epilogue, x: ScaledView, weights: Matrix, rows: Tile, steps: Tile, parts: Tile, plan: MatmulPlan
) -> None:
    """The grid is (tiles of rows x the programs of a group, groups, the stack)."""
    begin = tl.program_id(0) // _programs_per_group(parts, plan) * plan.ROWS
    member = tl.program_id(2).to(tl.int64)
    _multiply(epilogue, x, weights, member, None, begin, rows, 1, steps, parts, plan)


@jit(do_not_specialize=["first", "experts", "pairs_per_row", "steps", "capacity"])
def expert_linear(
    epilogue: Epilogue,
    x: ScaledView,
    weights: Matrix,
    order: Tile,
    counts: Tile,
    capacity: Tile,
    first: Tile,
    experts: Tile,
    pairs_per_row: Tile,
    steps: Tile,
    EXPERTS: tl.constexpr,
    plan: MatmulPlan,
) -> None:
    """A row is a (token, choice) pair.

    The host does not know the experts' counts, so it launches spare programs, which do nothing.
    """
    tile = tl.program_id(0) // _programs_per_group(1, plan)
    every = tl.arange(0, EXPERTS)
    tiles = (tl.load(counts + first + every, every < experts, 0) + plan.ROWS - 1) // plan.ROWS
    passed = (tl.cumsum(tiles, 0) <= tile).to(tl.int32)
    expert = tl.sum(passed).to(tl.int64)
    if expert < experts:
        begin = (tile - tl.sum(tiles * passed)) * plan.ROWS
        count = tl.load(counts + first + expert)
        own_order = order + (first + expert) * capacity
        _multiply(epilogue, x, weights, expert, own_order, begin, count, pairs_per_row, steps, 1, plan)
