"""This kernel runs KDA's recurrence. A task is one head of one span.

The task copies the head's state into scratch, as *strips* of 32 value columns. Those are independent,
and one fits in the L1 cache. It then prepares a *run* of tokens, and takes each strip through the
whole run. A token reads and writes a strip once, because that sweep also sums what the next token
recalls from it. Every sum goes through the key channels in order, however the tokens are cut into runs.
"""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from kvbaton.kernels.cpu.arguments import Array, ArrayArg, at
from kvbaton.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    copy,
    exp,
    fma,
    helper,
    lane_sum,
    like,
    load,
    load_one,
    maximum,
    sigmoid,
    splat,
    store,
)
from kvbaton.kernels.recurrence import LENGTH_EPS, TAPS
from kvbaton.rounding import round_up

_STRIP = 2 * LANES
_RUN = 32  # tokens, at most
_HISTORY = TAPS - 1
# A prepared token has these parts in scratch. A raw one has the logits of the decay and of beta, and no last part.
_NUM_PARTS = 6
_QUERY, _KEY, _VALUE, _DECAY, _BETA, _DECAYED_KEY = range(_NUM_PARTS)


class DeltaArgs(NamedTuple):
    out: ArrayArg
    qkvb: ArrayArg
    forget: ArrayArg
    filter: ArrayArg
    forget_bias: Pointer
    rates: Pointer
    is_bounded: bool
    lower_bound: float
    state: ArrayArg
    folded: ArrayArg
    qkvb_ring: ArrayArg
    forget_ring: ArrayArg
    page_size: int
    sequences: Pointer
    tables: ArrayArg
    first_rows: Pointer
    starts: Pointer
    stops: Pointer
    save_positions: Pointer
    max_spans: int


class _Task(NamedTuple):
    head: int
    first_row: int
    start: int
    table: Pointer
    width: int  # of a head
    padded_width: int  # in scratch


@register_jitable
def _token_floats(padded_width: int) -> int:
    """The extra cache line spreads the tokens over the cache's sets."""
    return _NUM_PARTS * padded_width + LANES


def scratch_floats(head_dim: int) -> int:
    padded_width = round_up(head_dim, _STRIP)
    return head_dim * padded_width + (2 * _RUN + _HISTORY) * _token_floats(padded_width)


@helper
def _clear(out: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store(out + i, count - i, splat(0.0))


@helper
def _load_state(strips: Pointer, matrix: Pointer, width: int, padded_width: int) -> None:
    for key in range(width):
        for column in range(0, padded_width, LANES):
            place = strips + (column // _STRIP * width + key) * _STRIP + column % _STRIP
            store(place, LANES, load(matrix + key * width + column, width - column, 0.0))


@helper
def _save_state(matrix: Pointer, strips: Pointer, width: int) -> None:
    for key in range(width):
        for column in range(0, width, LANES):
            place = strips + (column // _STRIP * width + key) * _STRIP + column % _STRIP
            store(matrix + key * width + column, width - column, load(place, LANES, 0.0))


@helper
def _copy_head(out: Pointer, qkvb: Pointer, forget: Pointer, task: _Task, heads: int) -> None:
    width = task.width
    for part in range(_VALUE + 1):
        copy(out + part * task.padded_width, qkvb + (part * heads + task.head) * width, width)
    copy(out + _DECAY * task.padded_width, forget + task.head * width, width)
    copy(out + _BETA * task.padded_width, qkvb + 3 * heads * width + task.head, np.int64(1))


@helper
def _gather(raw: Pointer, args: DeltaArgs, task: _Task, first: int, end: int) -> None:
    """Copies the head's inputs at those positions. `raw` has the rings' type, so that rounds this pass's rows."""
    heads = args.out.groups
    for position in range(first, end):
        token = raw + (position - first) * _token_floats(task.padded_width)
        if position >= task.start:
            row = task.first_row + position - task.start
            _copy_head(token, at(args.qkvb, row), at(args.forget, row), task, heads)
        elif position >= 0:
            page = task.table[position // args.page_size]
            slot = position % args.page_size % args.qkvb_ring.groups
            _copy_head(token, at(args.qkvb_ring, page, slot), at(args.forget_ring, page, slot), task, heads)
        else:
            _clear(token, _token_floats(task.padded_width))


@helper
def _filter(out: Pointer, oldest: Pointer, taps: Array, first_channel: int, task: _Task) -> float:
    """Filters one part of a token, applies SiLU, and returns the sum of the squares."""
    squares = splat(0.0)
    for i in range(0, task.padded_width, LANES):
        count = task.width - i
        total = splat(0.0)
        for tap in range(TAPS):
            x = load(oldest + tap * _token_floats(task.padded_width) + i, count, 0.0)
            total = fma(x, load(at(taps, tap) + first_channel + i, count, 0.0), total)
        total = total / (1.0 + exp(0.0 - total))
        store(out + i, LANES, total)
        squares = fma(total, total, squares)
    return lane_sum(squares)


@helper
def _softplus(x: Vector) -> Vector:
    """Takes log(1 + e) as the series of 2 atanh(e / (2 + e)), since a C library's bits differ between hosts."""
    e = exp(0.0 - maximum(x, 0.0 - x))
    t = e / (2.0 + e)
    square = t * t
    series = fma(fma(fma(square, 1 / 15, 1 / 13), square, 1 / 11), square, 1 / 9)
    series = fma(fma(fma(fma(series, square, 1 / 7), square, 1 / 5), square, 1 / 3), square, 1.0)
    return fma(t + t, series, maximum(0.0, x))


@helper
def _prepare(token: Pointer, oldest: Pointer, args: DeltaArgs, task: _Task) -> None:
    """Does all of a token's work that needs no state. `oldest` is the first raw token that its filter sees."""
    width = task.width
    part = task.padded_width
    own = oldest + _HISTORY * _token_floats(part)
    channel = task.head * width
    channels = args.out.groups * width
    query_squares = _filter(token + _QUERY * part, oldest + _QUERY * part, args.filter, channel, task)
    key_squares = _filter(token + _KEY * part, oldest + _KEY * part, args.filter, channels + channel, task)
    _filter(token + _VALUE * part, oldest + _VALUE * part, args.filter, 2 * channels + channel, task)
    query_scale = 1 / np.sqrt((query_squares + LENGTH_EPS) * width)
    key_scale = 1 / np.sqrt(key_squares + LENGTH_EPS)
    rate = args.rates[task.head]
    for i in range(0, width, LANES):
        z = load(own + _DECAY * part + i, width - i, 0.0) + load(args.forget_bias + channel + i, width - i, 0.0)
        decay = exp(sigmoid(z * rate) * args.lower_bound if args.is_bounded else _softplus(z) * -rate)
        key = load(token + _KEY * part + i, LANES, 0.0) * key_scale
        store(token + _QUERY * part + i, LANES, load(token + _QUERY * part + i, LANES, 0.0) * query_scale)
        store(token + _KEY * part + i, LANES, key)
        store(token + _DECAY * part + i, LANES, decay)
        store(token + _DECAYED_KEY * part + i, LANES, decay * key)
    store(token + _BETA * part, LANES, sigmoid(splat(load_one(own + _BETA * part))))


@helper
def _run_strip(out: Array, strips: Pointer, tokens: Pointer, task: _Task, column: int, first: int, end: int) -> None:
    """Folds the prepared tokens of those positions into one strip, and writes their outputs' columns."""
    width = task.width
    part = task.padded_width
    strip = strips + column * width
    recalled_low = recalled_high = splat(0.0)
    for key in range(width):
        weight = tokens[_DECAYED_KEY * part + key]
        recalled_low = fma(load(strip + key * _STRIP, LANES, 0.0), weight, recalled_low)
        recalled_high = fma(load(strip + key * _STRIP + LANES, LANES, 0.0), weight, recalled_high)

    for position in range(first, end):
        token = tokens + (position - first) * _token_floats(part)
        following = token + _token_floats(part) if position + 1 < end else token
        queries = token + _QUERY * part
        keys = token + _KEY * part
        decays = token + _DECAY * part
        next_weights = following + _DECAYED_KEY * part
        values = token + _VALUE * part + column
        update_low = (load(values, LANES, 0.0) - recalled_low) * token[_BETA * part]
        update_high = (load(values + LANES, LANES, 0.0) - recalled_high) * token[_BETA * part]
        out_low = out_high = recalled_low = recalled_high = splat(0.0)
        for key in range(width):
            place = strip + key * _STRIP
            query, own_key, decay, weight = queries[key], keys[key], decays[key], next_weights[key]
            low = fma(update_low, own_key, load(place, LANES, 0.0) * decay)
            high = fma(update_high, own_key, load(place + LANES, LANES, 0.0) * decay)
            store(place, LANES, low)
            store(place + LANES, LANES, high)
            out_low = fma(low, query, out_low)
            out_high = fma(high, query, out_high)
            recalled_low = fma(low, weight, recalled_low)
            recalled_high = fma(high, weight, recalled_high)
        if position >= task.start:
            result = at(out, task.first_row + position - task.start, task.head) + column
            store(result, width - column, out_low)
            store(result + LANES, width - column - LANES, out_high)


@helper
def _resume(strips: Pointer, args: DeltaArgs, task: _Task) -> int:
    """Loads the state that the span goes on from, and returns the first position that it lacks."""
    if task.start == 0:
        _clear(strips, task.width * task.padded_width)
        return 0
    index = (task.start - 1) // args.page_size
    page = task.table[index]
    _load_state(strips, at(args.state, page) + task.head * task.width * task.width, task.width, task.padded_width)
    lag = task.start - index * args.page_size - at(args.folded, page)[task.head]
    # A warm-up runs on pages that nothing has written.
    return task.start - min(max(lag, 0), args.qkvb_ring.groups - _HISTORY, task.start)


@helper
def _clear_padding(args: DeltaArgs, head: int) -> None:
    row = args.out.rows - 1
    while row >= 0 and args.save_positions[row] < 0:
        _clear(at(args.out, row, head), args.out.width)
        row -= 1


def delta_rule(arguments: Pointer, number: int, scratch: Pointer) -> None:
    args: DeltaArgs = arguments[0]
    head, span = divmod(number, args.max_spans)
    if span == 0:
        _clear_padding(args, head)
    first_row = args.first_rows[span]
    if first_row < 0:
        return
    width = args.out.width
    start = args.starts[first_row]
    stop = np.int64(args.stops[first_row])
    task = _Task(head, first_row, start, at(args.tables, args.sequences[first_row]), width, round_up(width, _STRIP))
    stride = _token_floats(task.padded_width)
    strips = scratch
    tokens = strips + width * task.padded_width
    raw = like(args.qkvb_ring.data, tokens + _RUN * stride)

    position = _resume(strips, args, task)
    while position < stop:
        index, offset = divmod(position, args.page_size)
        end = min(stop, position + _RUN, position - offset + args.page_size)
        save_position = np.int64(args.save_positions[first_row + max(position - start, 0)])
        if position == save_position:
            _save_state(at(args.state, task.table[index]) + head * width * width, strips, width)
            at(args.folded, task.table[index])[head] = offset
        elif position < save_position:
            end = min(end, save_position)
        _gather(raw, args, task, position - _HISTORY, end)
        for i in range(end - position):
            _prepare(tokens + i * stride, raw + i * stride, args, task)
        for column in range(0, width, _STRIP):
            _run_strip(args.out, strips, tokens, task, column, position, end)
        position = end
