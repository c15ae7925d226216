"""This kernel turns a selection of groups into a selection of their tokens. A task is a row."""

from typing import NamedTuple

from kvbaton.kernels.cpu.arguments import ArrayArg, at
from kvbaton.kernels.cpu.simd import Pointer


class ExpandArgs(NamedTuple):
    out: ArrayArg
    selected: ArrayArg
    positions: Pointer
    first: int
    size: int


def expand_groups(arguments: Pointer, row: int, scratch: Pointer) -> None:
    args: ExpandArgs = arguments[0]
    out = at(args.out, row)
    selected = at(args.selected, row)
    size = args.size
    lead = -args.first % size
    stop = args.positions[row] + 1
    num_whole, num_left = divmod(stop - args.first, size)
    num_groups = min(num_whole, args.selected.width)
    for group in range(num_groups):
        for token in range(size):
            out[group * size + token] = selected[group] * size - lead + token
    for token in range(num_left):
        out[num_groups * size + token] = stop - num_left + token
