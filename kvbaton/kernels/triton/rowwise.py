"""These kernels treat each row alone. A program takes ROWS rows, and COLUMNS is a power of two."""

from typing import NamedTuple

from kvbaton.kernels.triton.common import (
    Rope,
    ScaledView,
    Tile,
    View,
    jit,
    mix,
    narrow,
    rope_partners,
    rotate,
    store_quantized,
    tl,
)


class StoreJob(NamedTuple):
    """A job does a norm, RoPE, FP8 scaling and the scatter to cache slots, in one pass.

    A stage is left out if its tensors are None. If `x` has three dimensions, each of a token's
    GROUPS counts as a row.
    """

    out: ScaledView
    slots: Tile
    copy: ScaledView | None  # gets the result too, rounded for a matmul
    x: View
    weight: Tile
    eps: Tile
    bias: Tile
    positions: Tile
    rope: Rope | None
    GROUPS: tl.constexpr
    PAGE: tl.constexpr
    WIDTH: tl.constexpr
    COPY_WIDTH: tl.constexpr
    ROWS: tl.constexpr
    COLUMNS: tl.constexpr


@jit
def _affine(x: Tile, job: StoreJob, column: Tile, inside: Tile) -> Tile:
    x *= tl.load(job.weight + column, inside, 0.0)
    if job.bias is not None:
        x += tl.load(job.bias + column, inside, 0.0)
    return x


@jit
def _store_rows(out: ScaledView, page: Tile, offset: Tile, value: Tile, live: Tile, WIDTH: tl.constexpr) -> None:
    values = out.elements.data + page * out.elements.stride + offset * out.elements.group_stride
    scales = None
    if out.scales is not None:
        scales = out.scales.data + page * out.scales.stride + offset * out.scales.group_stride
    store_quantized(values, scales, value, live, 0, WIDTH)


@jit
def _run_job(job: StoreJob, rows: Tile) -> None:
    row = (tl.program_id(0).to(tl.int64) * job.ROWS + tl.arange(0, job.ROWS))[:, None]
    column = tl.arange(0, job.COLUMNS)[None, :]
    live = row < rows * job.GROUPS
    inside = column < job.WIDTH
    source = job.x.data + row // job.GROUPS * job.x.stride + row % job.GROUPS * job.x.group_stride
    value = tl.load(source + column, live & inside, 0.0).to(tl.float32)
    if job.weight is not None:
        mean = 0.0
        if job.bias is not None:
            mean = tl.sum(value, 1)[:, None] / job.WIDTH
            value = tl.where(inside, value - mean, 0.0)
        inverse_rms = 1 / tl.sqrt_rn(tl.sum(value * value, 1)[:, None] / job.WIDTH + job.eps)
        value = _affine(value * inverse_rms, job, column, inside)
    if job.rope is not None:
        is_rotated, partner, _ = rope_partners(job.rope, column)
        partners = tl.load(source + partner, live & is_rotated, 0.0)
        if job.weight is not None:
            partners = _affine((partners - mean) * inverse_rms, job, partner, is_rotated)
        value = rotate(job.rope, value, partners, column, tl.load(job.positions + row, live, 0))
    # Triton 3.6 cannot pass a tuple that contains None to any builtin, not even `is` or `len`.
    if job.COPY_WIDTH > 0:
        _store_rows(job.copy, row, 0, value, live, job.COPY_WIDTH)
    slot = row if job.slots is None else tl.load(job.slots + row, live, -1).to(tl.int64)
    _store_rows(job.out, slot // job.PAGE, slot % job.PAGE, value, live & (slot >= 0), job.WIDTH)


@jit(do_not_specialize=["rows"])
def store(jobs: Tile, rows: Tile, NUM_JOBS: tl.constexpr) -> None:
    """Runs a tuple of jobs on the same tokens. The grid's second dimension says which job a program
    has.
    """
    for number in tl.static_range(NUM_JOBS):
        if (tl.program_id(1) == number) & (tl.program_id(0) * jobs[number].ROWS < rows * jobs[number].GROUPS):
            _run_job(jobs[number], rows)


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


@jit
def _subtree(places: Tile, stride: Tile, live: Tile, COUNT: tl.constexpr, SIZE: tl.constexpr) -> Tile:
    """Adds up COUNT parts, as a tree that has room for SIZE."""
    HALF: tl.constexpr = SIZE // 2
    if COUNT == 1:
        total = tl.load(places, live, 0.0).to(tl.float32)
    elif COUNT <= HALF:
        total = _subtree(places, stride, live, COUNT, HALF)
    else:
        right = _subtree(places + HALF * stride, stride, live, COUNT - HALF, HALF)
        total = narrow(_subtree(places, stride, live, HALF, HALF) + right, places.dtype.element_ty).to(tl.float32)
    return total


@jit
def add_parts(
    out: Tile, parts: Tile, residual: Tile, size: Tile, COUNT: tl.constexpr, TREE: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    total = _subtree(parts + column, size.to(tl.int64), column < size, COUNT, TREE)
    if residual is not None:
        total += tl.load(residual + column, column < size, 0.0).to(tl.float32)
    tl.store(out + column, narrow(total, out.dtype.element_ty), column < size)


@jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["positions"])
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
    flat_head = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    row = flat_head // HEADS
    pair = tl.arange(0, COLUMNS)[None, :]
    live = (flat_head < rows) & (pair < PAIRS)
    angles = table.data + tl.load(positions + row, flat_head < rows, 0).to(tl.int64) * table.stride + pair
    cos = tl.load(angles, live, 0.0)
    sin = tl.load(angles + PAIRS, live, 0.0)
    if INVERSE:
        sin = -sin
    first = x.data + row * x.stride + flat_head % HEADS * x.group_stride + pair * (2 if INTERLEAVED else 1)
    second = first + (1 if INTERLEAVED else PAIRS)
    a = tl.load(first, live, 0.0)
    b = tl.load(second, live, 0.0)
    tl.debug_barrier()  # in place, and two threads may have been given the same element to load
    tl.store(first, a * cos - b * sin, live)
    tl.store(second, b * cos + a * sin, live)


@jit
def checksums(out: Tile, pool: View, pages: Tile, words: Tile, COLUMNS: tl.constexpr) -> None:
    """Integer sums come out the same in any order."""
    number = tl.program_id(0)
    word = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    value = tl.load(pool.data + tl.load(pages + number).to(tl.int64) * pool.stride + word, word < words, 0)
    mixed = mix(value.to(tl.uint64, bitcast=True) ^ mix(word.to(tl.uint64))).to(tl.int64, bitcast=True)
    tl.atomic_add(out + number, tl.sum(tl.where(word < words, mixed, 0)), sem="relaxed")
