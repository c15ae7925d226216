"""Kernels that treat each row alone. A program takes ROWS rows, and COLUMNS is a power of two."""

from kvbaton.kernels.triton.common import BLOCK, Tile, View, fp8_scale, jit, mix, narrow, tl


@jit
def _affine(x: Tile, weight: Tile, bias: Tile, column: Tile, inside: Tile) -> Tile:
    x *= tl.load(weight + column, inside, 0.0)
    if bias is not None:
        x += tl.load(bias + column, inside, 0.0)
    return x


@jit(do_not_specialize=["rows"])
def store(
    out: View,
    scales: View,
    slots: Tile,
    x: View,
    weight: Tile,
    eps: Tile,
    bias: Tile,
    positions: Tile,
    table: View,
    rows: Tile,
    INTERLEAVED: tl.constexpr,
    GROUPS: tl.constexpr,
    PAIRS: tl.constexpr,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Norm, RoPE, FP8 scaling and the scatter to slots in one pass. Each is left out if its tensors are None.

    If `x` has three dimensions, each of a token's GROUPS counts as a row.
    """
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    live, source = row < rows, x.data + row // GROUPS * x.stride + row % GROUPS * x.group_stride
    value = tl.load(source + column, live & (column < WIDTH), 0.0)
    if weight is not None:
        mean = 0.0
        if bias is not None:
            mean = tl.sum(value, 1)[:, None] / WIDTH
            value = tl.where(column < WIDTH, value - mean, 0.0)
        gain = 1 / tl.sqrt_rn(tl.sum(value * value, 1)[:, None] / WIDTH + eps)
        value = _affine(value * gain, weight, bias, column, column < WIDTH)
    if table is not None:
        turned = column < 2 * PAIRS
        if INTERLEAVED:
            pair, second, partner = column // 2, column % 2 == 1, column ^ 1
        else:
            pair, second, partner = column % PAIRS, column >= PAIRS, (column + PAIRS) % (2 * PAIRS)
        other = tl.load(source + partner, live & turned, 0.0)
        if weight is not None:
            other = _affine((other - mean) * gain, weight, bias, partner, turned)
        angles = table.data + tl.load(positions + row, live, 0).to(tl.int64) * table.stride + pair
        cos, sin = tl.load(angles, live & turned, 1.0), tl.load(angles + PAIRS, live & turned, 0.0)
        value = value * cos + tl.where(second, other, -other) * sin
    slot = row if slots is None else tl.load(slots + row, live, -1).to(tl.int64)
    live &= slot >= 0
    page, offset = slot // PAGE, slot % PAGE
    if scales is not None:
        COUNT: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
        blocks, block = tl.reshape(value, (ROWS, COUNT, COLUMNS // COUNT)), tl.arange(0, COUNT)[None, :]
        scale, inverse = fp8_scale(tl.max(tl.abs(blocks), 2))
        places = scales.data + page * scales.stride + offset * scales.group_stride + block
        tl.store(places, scale, live & (block * BLOCK < WIDTH))
        value = tl.reshape(blocks * inverse[:, :, None], (ROWS, COLUMNS))
    target = out.data + page * out.stride + offset * out.group_stride + column
    tl.store(target, narrow(value, out.data.dtype.element_ty), live & (column < WIDTH))


@jit(do_not_specialize=["rows"])
def read(
    out: View,
    field: View,
    slots: Tile,
    rows: Tile,
    width: Tile,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    slot = tl.load(slots + row, row < rows, -1).to(tl.int64)
    live = (slot >= 0) & (column < width)
    value = tl.load(field.data + slot // PAGE * field.stride + slot % PAGE * field.group_stride + column, live)
    tl.store(out.data + row * out.stride + column, value.to(tl.float32), live)


@jit(do_not_specialize=["rows"])
def swiglu(out: View, x: View, rows: Tile, width: Tile, limit: Tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live, source = (row < rows) & (column < width), x.data + row * x.stride + column
    gate, up = tl.load(source, live, 0.0), tl.load(source + width, live, 0.0)
    if limit is not None:  # by comparisons, which keep NaN
        gate, up = tl.where(gate > limit, limit, gate), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    tl.store(out.data + row * out.stride + column, gate / (1 + tl.exp(tl.minimum(-gate, 87.0))) * up, live)


@jit(do_not_specialize=["rows"])
def rope(
    x: View,
    positions: Tile,
    table: View,
    rows: Tile,
    INTERLEAVED: tl.constexpr,
    INVERSE: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Here each head of a token counts as a row."""
    line = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    row, pair = line // HEADS, tl.arange(0, COLUMNS)[None, :]
    live = (line < rows) & (pair < PAIRS)
    angles = table.data + tl.load(positions + row, line < rows, 0).to(tl.int64) * table.stride + pair
    cos, sin = tl.load(angles, live, 0.0), tl.load(angles + PAIRS, live, 0.0)
    if INVERSE:
        sin = -sin
    first = x.data + row * x.stride + line % HEADS * x.group_stride + pair * (2 if INTERLEAVED else 1)
    second = first + (1 if INTERLEAVED else PAIRS)
    a, b = tl.load(first, live, 0.0), tl.load(second, live, 0.0)
    tl.debug_barrier()  # in place, and two threads may have been given the same element to load
    tl.store(first, a * cos - b * sin, live)
    tl.store(second, b * cos + a * sin, live)


@jit
def checksums(out: Tile, pool: View, pages: Tile, words: Tile, COLUMNS: tl.constexpr) -> None:
    """Integer sums come out the same in any order."""
    line, word = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    value = tl.load(pool.data + tl.load(pages + line).to(tl.int64) * pool.stride + word, word < words, 0)
    mixed = mix(value.to(tl.uint64, bitcast=True) ^ mix(word.to(tl.uint64))).to(tl.int64, bitcast=True)
    tl.atomic_add(out + line, tl.sum(tl.where(word < words, mixed, 0)), sem="relaxed")
