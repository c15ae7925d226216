"""Linear layers and experts. A tile's shape follows the matrix alone, and each output is one pass over its inputs."""

from kvbaton.kernels.triton.common import BLOCK, FP4_BLOCK, Tile, View, fp8_scale, jit, narrow, operand, tl


@jit(do_not_specialize=["rows"])
def quantize(out: View, scales: View, x: View, rows: Tile, width: Tile, ROWS: tl.constexpr) -> None:
    """Activations for tensor cores: bfloat16, or e4m3 with a scale for each block of each row."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    block, head = tl.program_id(1), tl.program_id(2)
    column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = (row < rows) & (column < width)
    value = tl.load(x.data + row * x.stride + head * x.group_stride + column, live, 0.0)
    if scales is not None:
        scale, inverse = fp8_scale(tl.max(tl.abs(value), 1)[:, None])
        tl.store(scales.data + row * scales.stride + head * scales.group_stride + block, scale, row < rows)
        value *= inverse
    target = out.data + row * out.stride + head * out.group_stride + column
    tl.store(target, narrow(value, out.data.dtype.element_ty), live)


@jit
def _fp4_weights(lines: Tile, scales: Tile, scale_stride: Tile, start: Tile, inputs: Tile, DEPTH: tl.constexpr) -> Tile:
    """`[outputs, DEPTH]` from input `start` on. A code has one bit of mantissa, so bfloat16 holds them exactly."""
    byte = start // 2 + tl.arange(0, DEPTH // 2)[None, :]
    pairs = tl.load(lines[:, None] + byte, byte < inputs // 2, 0).to(tl.int32)
    codes = tl.interleave(pairs & 15, pairs >> 4)
    size = codes & 7
    bits = tl.where(size < 2, size * (126 << 23), (size << 22) + (126 << 23)) | ((codes & 8) << 28)
    block = start // FP4_BLOCK + tl.arange(0, DEPTH // FP4_BLOCK)[None, :]
    exponents = tl.load(scales[:, None] + block * scale_stride, block < inputs // FP4_BLOCK, 0).to(tl.int32)
    values = tl.reshape(bits.to(tl.float32, bitcast=True), (lines.shape[0], DEPTH // FP4_BLOCK, FP4_BLOCK))
    return tl.reshape(values * (exponents << 23).to(tl.float32, bitcast=True)[:, :, None], (lines.shape[0], DEPTH))


@jit
def _product(
    x: Tile,
    x_scales: Tile,
    weight: View,
    blocks: View,
    gains: View,
    member: Tile,
    column: Tile,
    inputs: Tile,
    DEPTH: tl.constexpr,
) -> Tile:
    """`x` and `x_scales` point at the starts of rows. FP8 and FP4 weights have `blocks` of scales, int8 `gains`."""
    lines, step = weight.data + member * weight.stride + column.to(tl.int64) * weight.group_stride, tl.arange(0, DEPTH)
    total = tl.full((x.shape[0], column.shape[0]), 0.0, tl.float32)
    FP4: tl.constexpr = weight.data.dtype.element_ty == tl.uint8
    for start in range(0, inputs, DEPTH):
        inside = start + step < inputs
        a = operand(tl.load(x[:, None] + (start + step)[None, :], inside[None, :], 0.0), x.dtype.element_ty)
        if FP4:
            exponents = blocks.data + member * blocks.stride + column
            b = tl.trans(
                operand(_fp4_weights(lines, exponents, blocks.group_stride, start, inputs, DEPTH), x.dtype.element_ty)
            )
        else:
            b = operand(tl.load(lines[None, :] + (start + step)[:, None], inside[:, None], 0.0), x.dtype.element_ty)
        if blocks is None or FP4:
            total = tl.dot(a, b, total, input_precision="ieee")
        else:  # tensor cores keep few bits of an FP8 sum, so each block's is moved to float32
            scale = tl.load(blocks.data + member * blocks.stride + start // BLOCK * blocks.group_stride + column)[
                None, :
            ]
            if x_scales is not None:
                scale *= tl.load(x_scales + start // BLOCK)[:, None]
            total += tl.dot(a, b, input_precision="ieee") * scale
    if gains is not None:
        total *= tl.load(gains.data + member * gains.stride + column)[None, :]
    return total


@jit(do_not_specialize=["rows"])
def linear(
    out: View,
    x: View,
    x_scales: View,
    weight: View,
    blocks: View,
    gains: View,
    bias: Tile,
    residual: View,
    rows: Tile,
    outputs: Tile,
    inputs: Tile,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Past the edges a tile repeats the last row or output, so that the loop needs no mask for them."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column, head = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(2).to(tl.int64)
    source, output = tl.minimum(row, rows - 1), tl.minimum(column, outputs - 1)
    scales = None if x_scales is None else x_scales.data + source * x_scales.stride + head * x_scales.group_stride
    starts = x.data + source * x.stride + head * x.group_stride
    total = _product(starts, scales, weight, blocks, gains, head, output, inputs, DEPTH)
    row, column = row[:, None], column[None, :]
    live = (row < rows) & (column < outputs)
    if bias is not None:
        total += tl.load(bias + output)[None, :]
    if residual is not None:
        total += tl.load(residual.data + row * residual.stride + head * residual.group_stride + column, live, 0.0)
    tl.store(out.data + row * out.stride + head * out.group_stride + column, total, live)


@jit(do_not_specialize=["pairs"])
def sort_by_expert(order: Tile, counts: Tile, chosen: Tile, pairs: Tile, CHUNK: tl.constexpr) -> None:
    """A counting sort of (row, choice) pairs, with a program for each expert. Other ranks' pairs are left out."""
    expert, lane = tl.program_id(0), tl.arange(0, CHUNK)
    first = 0
    for start in range(0, pairs, CHUNK):
        choice = tl.load(chosen + start + lane, start + lane < pairs, -1)
        first += tl.sum(((choice >= 0) & (choice < expert)).to(tl.int32))
    count = 0
    for start in range(0, pairs, CHUNK):
        mine = (tl.load(chosen + start + lane, start + lane < pairs, -1) == expert).to(tl.int32)
        tl.store(order + first + count + tl.cumsum(mine, 0) - 1, start + lane, mine > 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@jit(do_not_specialize=["share"])
def expert_linear(
    out: View,
    x: View,
    x_scales: View,
    weight: View,
    blocks: View,
    gains: View,
    order: Tile,
    counts: Tile,
    experts: Tile,
    outputs: Tile,
    inputs: Tile,
    share: Tile,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Pair p takes row `p // share` to row p. The host does not know the counts, so spare programs do nothing."""
    tile, every = tl.program_id(0), tl.arange(0, EXPERTS)
    sizes = tl.load(counts + every, every < experts, 0)
    tiles = (sizes + ROWS - 1) // ROWS
    passed = (tl.cumsum(tiles, 0) <= tile).to(tl.int32)
    expert = tl.sum(passed)
    if expert < experts:
        place, size = (tile - tl.sum(tiles * passed)) * ROWS + tl.arange(0, ROWS), tl.load(counts + expert)
        pair = tl.load(order + tl.sum(sizes * passed) + tl.minimum(place, size - 1)).to(tl.int64)
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        scales = None if x_scales is None else x_scales.data + pair // share * x_scales.stride
        starts, output = x.data + pair // share * x.stride, tl.minimum(column, outputs - 1)
        total = _product(starts, scales, weight, blocks, gains, expert.to(tl.int64), output, inputs, DEPTH)
        live = (place < size)[:, None] & (column < outputs)[None, :]
        tl.store(out.data + pair[:, None] * out.stride + column[None, :], total, live)


@jit(do_not_specialize=["rows"])
def combine(
    out: View,
    results: View,
    chosen: View,
    weights: View,
    residual: View,
    rows: Tile,
    width: Tile,
    experts: Tile,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (row < rows) & (column < width)
    total = tl.load(residual.data + row * residual.stride + column, live, 0.0)
    for choice in tl.static_range(CHOICES):
        expert = tl.load(chosen.data + row * chosen.stride + choice, row < rows, -1)
        ours = live & (expert >= 0) & (expert < experts)
        result = tl.load(results.data + (row * CHOICES + choice) * results.stride + column, ours, 0.0)
        total += result * tl.load(weights.data + row * weights.stride + choice, row < rows, 0.0)
    tl.store(out.data + row * out.stride + column, total, live)
