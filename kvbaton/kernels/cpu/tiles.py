"""The one matrix product behind linear layers, index scoring and attention, and the gather that feeds it.

Each output is a single chain of fused multiply-adds in input order. The tile's shape only decides which chains
advance together, so it can follow the batch and the CPU without changing a bit.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.panels import HAS_AVX512, PANEL, Panel, for_each_line
from kvbaton.kernels.cpu.simd import FLOATS, I32, LANES, Pointer, helper

# As many accumulators as the register file holds.
TILE_ROWS, TILE_VECTORS = 12 if HAS_AVX512 else 6, PANEL // LANES


class Coming(NamedTuple):
    """Keys that will be needed soon. Each tile asks for one, a little with each input: a burst would stall its sums."""

    latents: Pointer
    latent_offsets: Pointer
    step: int  # elements of a latent for each input
    ropes: Pointer
    rope_offsets: Pointer
    rope_width: int
    keys: int
    asked: Pointer  # one counter


@helper
def next_key(coming: Coming) -> Pointer:
    """Asks for its RoPE part, which is short, and returns its latent."""
    key = coming.asked[0]
    if key >= coming.keys:
        return coming.latents
    coming.asked[0] = key + 1
    simd.prefetch(coming.ropes + coming.rope_offsets[key], coming.rope_width)
    return coming.latents + coming.latent_offsets[key]


def _emit_tile(builder: ir.IRBuilder, rows: int, kinds: Any, args: Any) -> None:
    c, c_stride, a, a_stride, b, b_stride, depth, _, accumulate, _, key, key_step, scales = args
    index, planar = depth.type, isinstance(kinds[9], types.Boolean)
    asking, scaled = (isinstance(kinds[i], types.CPointer) for i in (10, 12))
    panel = Panel(b, kinds[4].dtype, b_stride, planar, scales if scaled else None)
    cells = [(row, column) for row in range(rows) for column in range(TILE_VECTORS)]

    def output(row: int, column: int) -> ir.Value:
        offset = builder.add(builder.mul(c_stride, index(row)), index(column * LANES))
        return simd.lanes_at(builder, builder.gep(c, [offset]), FLOATS.element)

    sums = {cell: cgutils.alloca_once_value(builder, ir.Constant(FLOATS, None)) for cell in cells}
    with builder.if_then(accumulate):
        for cell in cells:
            builder.store(builder.load(output(*cell), align=4), sums[cell])
    with for_each_line(builder, panel, depth) as (number, columns):
        if asking:
            simd.emit_prefetch(builder, builder.gep(key, [builder.mul(number, key_step)]), 0, 2)
        for row in range(rows):
            offset = builder.add(builder.mul(a_stride, index(row)), number)
            scalar = simd.broadcast(builder, builder.load(builder.gep(a, [offset])))
            for column, value in enumerate(columns):
                total = sums[row, column]
                builder.store(simd.call(builder, "llvm.fma.v16f32", FLOATS, scalar, value, builder.load(total)), total)
    for cell in cells:
        builder.store(builder.load(sums[cell]), output(*cell), align=4)


@intrinsic
def _tile(typing: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        args, done = cgutils.unpack_tuple(builder, values[0]), builder.append_basic_block()
        switch = builder.switch(args[7], done)
        for count in range(1, TILE_ROWS + 1):
            block = builder.append_basic_block()
            switch.add_case(count, block)
            builder.position_at_end(block)
            _emit_tile(builder, count, arguments, args)
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(arguments), emit


@helper
def _tile_rows(rows: int) -> int:
    """The last two tiles share what is left, because a thin one waits on its own sums."""
    return rows if rows <= TILE_ROWS else min(TILE_ROWS, (rows + 1) >> 1)


@helper
def product(
    c: Pointer,
    c_stride: int,
    a: Pointer,
    a_stride: int,
    b: Pointer,
    b_stride: int,
    depth: int,
    rows: int,
    add: bool,
    coming: Coming | None = None,
    planar: bool | None = None,
    scales: Pointer | None = None,
) -> None:
    """`c[rows, PANEL] = a[rows, depth] @ b[depth, PANEL]`. With `add`, the chains continue from `c`.

    If `planar` is given at all, `b` is a panel of weights, and its stride is from one plane to the next.
    FP8 and MXFP4 weights need their `scales`, which are the same for every input.
    """
    while rows > 0:
        count = _tile_rows(rows)
        if coming is None:
            _tile((c, c_stride, a, a_stride, b, b_stride, depth, count, add, planar, None, 0, scales))
        else:
            key = next_key(coming)
            _tile((c, c_stride, a, a_stride, b, b_stride, depth, count, add, planar, key, coming.step, scales))
        c, a, rows = c + count * c_stride, a + count * a_stride, rows - count


@intrinsic
def widen_panel(typing: Any, out: Any, weights: Any, stride: Any, depth: Any, scales: Any) -> Any:
    """Scaled weights to float32, for rows that take several tiles and so would widen them several times."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        with for_each_line(builder, Panel(args[1], weights.dtype, args[2], True, args[4]), args[3]) as (
            number,
            columns,
        ):
            for column, value in enumerate(columns):
                offset = builder.add(builder.mul(number, number.type(PANEL)), number.type(column * LANES))
                builder.store(value, simd.lanes_at(builder, builder.gep(args[0], [offset]), FLOATS.element), align=4)

    return types.void(out, weights, types.int64, types.int64, scales), emit


@intrinsic
def _columns_per_block(typing: Any, source: Any) -> Any:
    return types.int64(source), lambda context, *_: context.get_constant(types.int64, 128 // source.dtype.bitwidth)


@intrinsic
def _transpose_block(typing: Any, out: Any, source: Any, offsets: Any) -> Any:
    """Take 16 bytes from each of 16 keys, and write one vector per column. Shuffles stay within 128 bits."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        def piece(key: int) -> ir.Value:
            start = builder.gep(args[1], [builder.load(builder.gep(args[2], [I32(key)]))])
            return builder.load(simd.lanes_at(builder, start, I32, 4), align=1)

        def join(a: ir.Value, b: ir.Value) -> ir.Value:
            return simd.shuffle(builder, a, b, list(range(2 * a.type.count)))

        def mix(a: ir.Value, b: ir.Value, pattern: tuple[int, ...]) -> ir.Value:
            return simd.shuffle(builder, a, b, [lane + pick for lane in range(0, LANES, 4) for pick in pattern])

        keys = [join(join(piece(i), piece(i + 4)), join(piece(i + 8), piece(i + 12))) for i in range(4)]
        columns = []
        for pattern in ((0, 16, 1, 17), (2, 18, 3, 19)):
            upper, lower = mix(keys[0], keys[1], pattern), mix(keys[2], keys[3], pattern)
            columns += [mix(upper, lower, (0, 1, 16, 17)), mix(upper, lower, (2, 3, 18, 19))]
        if source.dtype == types.uint16:  # each word holds two bfloat16 columns
            halves = [(builder.shl(word, simd.words(16)), builder.and_(word, simd.words(-65536))) for word in columns]
            columns = [half for pair in halves for half in pair]
        if source.dtype == types.uint8:
            codes = [builder.lshr(word, simd.words(shift)) for word in columns for shift in (0, 8, 16, 24)]
            columns = [builder.bitcast(simd.from_e4m3(builder, code), simd.WORDS) for code in codes]
        for number, column in enumerate(columns):
            builder.store(column, simd.lanes_at(builder, builder.gep(args[0], [I32(number * PANEL)]), I32), align=4)

    return types.void(out, source, offsets), emit


@helper
def gather_panel(out: Pointer, source: Pointer, offsets: Pointer, width: int) -> None:
    """`out[column, key] = source[offsets[key] + column]`, for PANEL keys."""
    step = _columns_per_block(source)
    if width < step:
        for key in range(PANEL):
            for column in range(width):
                out[column * PANEL + key] = simd.load_one(source + offsets[key] + column)
        return
    for key in range(0, PANEL, LANES):
        for start in range(0, width, step):
            column = min(start, width - step)  # the last block overlaps the one before
            _transpose_block(out + column * PANEL + key, source + column, offsets + key)
