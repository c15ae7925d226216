"""The one matrix product behind linear layers, index scoring and attention, and the gather that feeds it.

Each output is a single chain of fused multiply-adds in input order. The tile's shape only decides which chains
advance together, so it can follow the batch and the CPU without changing a bit.
"""

from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from kvbaton.kernels.cpu import simd
from kvbaton.kernels.cpu.simd import FLOATS, I32, LANES, Pointer, helper

_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
# As many accumulators as the register file holds.
TILE_ROWS, TILE_VECTORS = (12, 2) if "+avx512f" in _FEATURES else (6, 1)
PANEL = TILE_VECTORS * LANES
# Weights are dealt out to this many planes, input by input. Several streams draw more from memory than one does.
PLANES = 4
_PREFETCH_BYTES = 1024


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


def _load_line(builder: ir.IRBuilder, line: ir.Value, dtype: types.Type, element: ir.Type) -> list[ir.Value]:
    """In bfloat16, word j holds columns j and j + PANEL / 2, so that one instruction widens either."""
    if dtype != types.uint16:
        places = [simd.lanes_at(builder, builder.gep(line, [I32(i)]), element) for i in range(0, PANEL, LANES)]
        return [simd.widen(builder, builder.load(place, align=1), dtype) for place in places]
    pairs = builder.load(simd.lanes_at(builder, line, I32, PANEL // 2), align=1)
    low = builder.shl(pairs, ir.Constant(pairs.type, [16] * (PANEL // 2)))
    high = builder.and_(pairs, ir.Constant(pairs.type, [-65536] * (PANEL // 2)))
    halves = [simd.shuffle(builder, low, high, list(range(i, i + LANES))) for i in range(0, PANEL, LANES)]
    return [builder.bitcast(half, FLOATS) for half in halves]


def _emit_tile(context: Any, builder: ir.IRBuilder, rows: int, kinds: Any, args: Any) -> None:
    c, c_stride, a, a_stride, b, b_stride, depth, _, accumulate, _, key, key_step = args
    index, dtype = depth.type, kinds[4].dtype
    planar, asking = isinstance(kinds[9], types.Boolean), isinstance(kinds[10], types.CPointer)
    cells = [(row, column) for row in range(rows) for column in range(TILE_VECTORS)]

    def output(row: int, column: int) -> ir.Value:
        offset = builder.add(builder.mul(c_stride, index(row)), index(column * LANES))
        return simd.lanes_at(builder, builder.gep(c, [offset]), FLOATS.element)

    sums = {cell: cgutils.alloca_once_value(builder, ir.Constant(FLOATS, None)) for cell in cells}
    with builder.if_then(accumulate):
        for cell in cells:
            builder.store(builder.load(output(*cell), align=4), sums[cell])
    place, back = (
        cgutils.alloca_once_value(builder, b),
        builder.sub(index(PANEL), builder.mul(b_stride, index(PLANES - 1))),
    )
    with cgutils.for_range(builder, depth) as loop:
        line, step = builder.load(place), b_stride
        if planar:
            simd.emit_prefetch(builder, line, _PREFETCH_BYTES, 3)
            last = builder.icmp_signed("==", builder.urem(loop.index, index(PLANES)), index(PLANES - 1))
            step = builder.select(last, back, b_stride)
        builder.store(builder.gep(line, [step]), place)
        if asking:
            simd.emit_prefetch(builder, builder.gep(key, [builder.mul(loop.index, key_step)]), 0, 2)
        columns = _load_line(builder, line, dtype, context.get_data_type(dtype))
        for row in range(rows):
            offset = builder.add(builder.mul(a_stride, index(row)), loop.index)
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
            _emit_tile(context, builder, count, arguments, args)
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
) -> None:
    """`c[rows, PANEL] = a[rows, depth] @ b[depth, PANEL]`. With `add`, the chains continue from `c`.

    If `planar` is given at all, `b` is a panel of weights, and its stride is from one plane to the next.
    """
    while rows > 0:
        count = _tile_rows(rows)
        if coming is None:
            _tile((c, c_stride, a, a_stride, b, b_stride, depth, count, add, planar, None, 0))
        else:
            _tile((c, c_stride, a, a_stride, b, b_stride, depth, count, add, planar, next_key(coming), coming.step))
        c, a, rows = c + count * c_stride, a + count * a_stride, rows - count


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
