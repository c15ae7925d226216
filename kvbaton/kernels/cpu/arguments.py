"""Says how a kernel sees its arguments.

A kernel is `kernel(arguments, task, scratch)`, and `arguments[0]` is a named tuple of its own. The
host fills that tuple by name, and the kernel reads it by name:

    The host gives                      The kernel sees
    a tensor of one dimension           a `Pointer`
    a tensor of two or three            an `Array`. One with no rows stands for an absent tensor
    an int, a bool or a float           an int64 or a float64
    an enum's member, or a `Constant`   a `ConstantType`, which selects code at compile time
    a named tuple of those              a tuple of the same class

A kernel is compiled once for each combination of those types. Nothing checks an index's bounds.
"""

from enum import Enum
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from kvbaton.kernels.cpu.simd import Pointer, helper

ArrayArg = Any  # a tensor on the host, and an `Array` in the kernel

_ELEMENTS = {
    torch.float32: types.float32,
    torch.bfloat16: types.uint16,
    torch.float8_e4m3fn: types.uint8,
    torch.int8: types.int8,
    torch.int16: types.int16,
    torch.int32: types.int32,
    torch.uint32: types.uint32,
    torch.int64: types.int64,
}


class Array(NamedTuple):
    """A kernel sees a `[rows, width]` or `[rows, groups, width]` tensor in this form.

    `groups` is the middle dimension, whatever it counts: heads, streams, or the slots of a page.
    """

    data: Pointer
    rows: int
    groups: int
    width: int
    stride: int
    group_stride: int


@helper
def at(array: Array, row: int, group: int = 0) -> Pointer:
    return array.data + (row * array.stride + group * array.group_stride)


class Constant:
    """Marks a class of hashable values that select code. A value's text must say all that is in it."""


class ConstantType(types.Type):
    """Each `Constant` and each member of an enum has such a type to itself, so the compiler knows it."""

    def __init__(self, member: Enum | Constant) -> None:
        self.member = member
        super().__init__(str(member))


@register_model(ConstantType)
class _ConstantModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: ConstantType) -> None:
        super().__init__(manager, numba_type, ir.IntType(64))  # a word that is never read


def numba_type(kind: Any) -> types.Type:
    """Returns the type of an argument of this kind.

    A kind is a number's Python type, an enum's member, a `Constant`, a tensor's (dtype, has rows), or a named
    tuple's (class, kinds).
    """
    if kind is float:
        return types.float64
    if kind in (int, bool):
        return types.int64
    if isinstance(kind, Enum | Constant):
        return ConstantType(kind)
    if isinstance(kind[0], type):
        tuple_class, kinds = kind
        return types.NamedTuple(list(map(numba_type, kinds)), tuple_class)
    dtype, has_rows = kind
    pointer = types.CPointer(_ELEMENTS[dtype])
    if not has_rows:
        return pointer
    return types.NamedTuple([pointer, *[types.int64] * 5], Array)
