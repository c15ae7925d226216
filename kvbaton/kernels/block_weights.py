"""Describes a block-quantized weight in one form, which every file format decodes into and a backend packs.

    weight = scale * (level - zero_point) - offset

A weight's *level* is the small number that its code stands for. Its scale and its offset are each a product of
*factors*, and a factor has one value for each output and each span of adjacent inputs. For example:

    Q4_K        4 bits; scales (float16 for each 256, uint8 for each 32); offsets of the same kinds
    Q6_K        6 bits, less 32; scales (float16 for each 256, int8 for each 16)
    AWQ         4 bits; scales (float16 for each 128); zero points (uint8 for each 128)
    NVFP4       4 bits, through a table; scales (e4m3 for each 16); a scale or a divisor for each output
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.kernels.block_sizes import LEAST_SPAN, ROUNDING_BLOCK
from kvbaton.rounding import cdiv

E8M0 = torch.float8_e8m0fnu


class Factor(NamedTuple):
    """Gives each `span` adjacent inputs of an output one value. A row's last span may be shorter."""

    # [..., outputs, cdiv(inputs, span)] of float32, float16, bfloat16, int8, uint8, e4m3 or E8M0
    values: Tensor
    span: int  # LEAST_SPAN, or a multiple of ROUNDING_BLOCK

    def for_each(self, span: int, count: int) -> Tensor:
        """Returns the values of the first `count` spans of a length that divides this factor's."""
        return self.values[..., torch.arange(count) * span // self.span]

    def cut(self, start: int, stop: int) -> Factor:
        """Keeps those inputs. If they start inside a span, the values are repeated over shorter spans."""
        span = math.gcd(self.span, start)
        if span % ROUNDING_BLOCK:
            span = LEAST_SPAN
        values = self.for_each(span, cdiv(stop, span))
        return Factor(values[..., start // span :], span)


@dataclass(frozen=True, kw_only=True)
class BlockWeight:
    """A matrix of `[outputs, inputs]`, or a stack of such matrices. Its tensors are on the host."""

    codes: Tensor  # uint8 [..., outputs, inputs], each below 2 ** bits
    bits: int  # 2, 3, 4, 5, 6 or 8
    zero: int = 0  # without a table, a level is its code less this
    table: tuple[float, ...] = ()  # the levels of 4-bit codes: integers within a byte, or FP4's values
    scales: tuple[Factor, ...] = ()
    offsets: tuple[Factor, ...] = ()  # with none, the offset is 0
    zero_points: Factor | None = None  # for a weight that has no offsets
    # Each is float32 [..., outputs, 1]. They multiply and divide the scale of a weight that has no offsets.
    output_scales: Tensor | None = None
    output_divisors: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dequantize(self) -> Tensor:
        """Returns the weight in float32, rounded at the same steps as the formats' own libraries round it."""
        table = torch.tensor(self.table, dtype=torch.float32)
        levels = table[self.codes.int()] if self.table else self.codes.float() - self.zero
        if self.zero_points:
            levels -= self._for_each_input(self._product((self.zero_points,)))
        scales = self._product(self.scales)
        if self.output_scales is not None:
            scales = scales * self.output_scales
        if self.output_divisors is not None:
            scales = scales / self.output_divisors
        levels *= self._for_each_input(scales)
        if self.offsets:
            levels -= self._for_each_input(self._product(self.offsets))
        return levels

    def _product(self, factors: tuple[Factor, ...]) -> Tensor:
        """Returns a float32 for each LEAST_SPAN inputs."""
        count = cdiv(self.shape[-1], LEAST_SPAN)
        product = torch.ones(count)
        for factor in factors:
            product = product * factor.for_each(LEAST_SPAN, count).float()
        return product

    def _for_each_input(self, values: Tensor) -> Tensor:
        return values.repeat_interleave(LEAST_SPAN, -1)[..., : self.shape[-1]]

    def cut_outputs(self, outputs: slice | Tensor) -> BlockWeight:
        """Keeps a range of outputs, or those that a tensor lists."""
        return self._map_tensors(lambda tensor: tensor[..., outputs, :])

    def cut_inputs(self, inputs: slice) -> BlockWeight:
        """Keeps a range of inputs, which must start at a multiple of LEAST_SPAN."""
        start, stop, _ = inputs.indices(self.shape[-1])
        assert start % LEAST_SPAN == 0, f"a block-quantized weight cannot be cut at input {start}"
        cut = self._map_factors(lambda factor: factor.cut(start, stop))
        return replace(cut, codes=self.codes[..., start:stop])

    def as_stack(self, count: int) -> BlockWeight:
        """Cuts a matrix by its outputs into a stack of `count` equal ones."""
        return self._map_tensors(lambda tensor: tensor.unflatten(0, (count, -1)))

    def members(self) -> list[BlockWeight]:
        """Returns the matrices of a stack. A matrix is its own only member."""
        if self.codes.ndim == 2:
            return [self]
        return [self._member(number) for number in range(len(self.codes))]

    def _member(self, number: int) -> BlockWeight:
        return self._map_tensors(lambda tensor: tensor[number])

    def _map_factors(self, change: Callable[[Factor], Factor]) -> BlockWeight:
        return replace(
            self,
            scales=tuple(map(change, self.scales)),
            offsets=tuple(map(change, self.offsets)),
            zero_points=change(self.zero_points) if self.zero_points else None,
        )

    def _map_tensors(self, change: Callable[[Tensor], Tensor]) -> BlockWeight:
        return replace(
            self._map_factors(lambda factor: Factor(change(factor.values), factor.span)),
            codes=change(self.codes),
            output_scales=None if self.output_scales is None else change(self.output_scales),
            output_divisors=None if self.output_divisors is None else change(self.output_divisors),
        )


def byte_codes(levels: Tensor) -> Tensor:
    """Returns the codes of int8 levels, for a weight of 8 bits whose `zero` is 128."""
    return levels.view(torch.uint8) ^ 128
