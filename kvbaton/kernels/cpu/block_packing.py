"""Lays block-quantized weights out as `block_layout.py` describes."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvbaton.kernels.block_sizes import ROUNDING_BLOCK
from kvbaton.kernels.block_weights import BlockWeight, Factor
from kvbaton.kernels.cpu.arena import Arena
from kvbaton.kernels.cpu.block_layout import BLOCK_PANEL, QUADS, BlockLayout, FactorType, Plane
from kvbaton.kernels.cpu.packing import INTEGERS_BY_SIZE
from kvbaton.rounding import cdiv, round_up

_CHUNK_WEIGHTS = 1 << 19  # are packed at a time, so that the steps between stay in the L2 cache


class PackedBlocks(NamedTuple):
    layout: BlockLayout
    codes: Tensor  # int32 [lines * BLOCK_PANEL]
    factors: Tensor  # int8 [stack, panels, bytes]
    extents: Tensor  # int64 [stack, panels, 3]
    affine: Tensor  # float32 [stack, panels, 2 * BLOCK_PANEL]: each output's scale, and then each one's bias
    outputs: int
    inputs: int

    def cut_outputs(self, start: int, stop: int) -> "PackedBlocks":
        """Returns a view of those outputs, which must be whole panels."""
        panels = slice(start // BLOCK_PANEL, stop // BLOCK_PANEL)
        return self._replace(
            factors=self.factors[:, panels],
            extents=self.extents[:, panels],
            affine=self.affine[:, panels],
            outputs=stop - start,
        )


def _level_unit(weight: BlockWeight) -> float:
    """Returns the number of which every level is a whole multiple. FP4's levels include halves."""
    return 1.0 if all(level == int(level) for level in weight.table) else 0.5


def _types_of(*factors: Factor | None) -> tuple[FactorType, ...]:
    return tuple(
        FactorType(str(factor.values.dtype).removeprefix("torch."), factor.values.element_size(), factor.span)
        for factor in factors
        if factor
    )


def layout_of(weight: BlockWeight) -> BlockLayout:
    zero = weight.zero
    unit = _level_unit(weight)
    levels = [int(level / unit) for level in weight.table]
    if levels:  # the dot instructions take unsigned bytes, and a power of two is the cheapest to take off again
        zero = 1 << max(0, -min(levels) - 1).bit_length()
    return BlockLayout(
        bits=weight.bits,
        zero=zero,
        table=tuple(level + zero for level in levels),
        scales=_types_of(*weight.scales),
        offsets=_types_of(*weight.offsets),
        zero_points=_types_of(weight.zero_points),
    )


def _by_panel(values: Tensor, columns: int, fill: int = 0) -> np.ndarray:
    """Returns the bits of `[outputs, at most columns]`, padded to `[panels, BLOCK_PANEL, columns]`."""
    bits = values.view(INTEGERS_BY_SIZE[values.element_size()]).numpy()  # numpy lacks the narrow floats
    padding = ((0, -len(bits) % BLOCK_PANEL), (0, columns - bits.shape[1]))
    if any(after for _, after in padding):
        bits = np.pad(bits, padding, constant_values=np.array(fill).astype(bits.dtype))
    return np.ascontiguousarray(bits).reshape(-1, BLOCK_PANEL, columns)


def _fill_plane(lines: np.ndarray, quads: np.ndarray, plane: Plane, bits: int) -> None:
    """Takes `[blocks, QUADS, BLOCK_PANEL]`, and fills the plane's part of `[blocks, bits, BLOCK_PANEL]`."""
    if plane.width < bits:
        quads = (quads >> plane.first_bit) & (0x01010101 * (2**plane.width - 1))
    own = lines[:, plane.first_bit : plane.first_bit + plane.width]
    own[:] = quads[:, : plane.width]
    for first in range(plane.width, QUADS, plane.width):
        own |= quads[:, first : first + plane.width] << first


class _Builder:
    """Fills a `PackedBlocks` with whole panels, from the first to the last."""

    def __init__(self, arena: Arena, example: BlockWeight, members: int, outputs: int) -> None:
        self._layout = layout_of(example)
        self._members = members
        self._outputs = outputs
        self._inputs = example.shape[-1]
        self._padded_inputs = round_up(self._inputs, ROUNDING_BLOCK)
        panels = members * cdiv(outputs, BLOCK_PANEL)
        blocks = panels * self._padded_inputs // ROUNDING_BLOCK
        output_bytes = sum(cdiv(self._padded_inputs, kind.span) * kind.itemsize for kind in self._layout.factors)
        self._codes = arena.zeros((blocks, self._layout.bits, BLOCK_PANEL), np.dtype(np.uint32))
        self._factors = arena.zeros((panels, BLOCK_PANEL * output_bytes), np.dtype(np.int8))
        self._extents = np.zeros((panels, 3), np.int64)
        self._affine = torch.zeros(panels, 2, BLOCK_PANEL)
        self._num_panels = 0
        self._num_blocks = 0

    def add(self, chunk: BlockWeight) -> None:
        assert layout_of(chunk) == self._layout, "the pieces of a matrix differ in type"
        panels = slice(self._num_panels, self._num_panels + cdiv(chunk.shape[0], BLOCK_PANEL))
        self._add_codes(chunk, panels)
        self._add_factors(chunk, panels)
        scales = torch.full((chunk.shape[0], 1), _level_unit(chunk))
        if chunk.output_scales is not None:
            scales *= chunk.output_scales
        if chunk.output_divisors is not None:
            scales /= chunk.output_divisors
        self._affine[panels, 0] = torch.from_numpy(_by_panel(scales, 1)[..., 0].view(np.float32))
        self._num_panels = panels.stop

    def _add_codes(self, chunk: BlockWeight, panels: slice) -> None:
        bits = self._layout.bits
        words = _by_panel(chunk.codes, self._padded_inputs, fill=chunk.zero).view(np.uint32)
        quads = np.ascontiguousarray(words.transpose(0, 2, 1)).reshape(len(words), -1, QUADS, BLOCK_PANEL)
        firsts, ends = self._used_blocks(quads)
        counts = ends - firsts
        starts = self._num_blocks + counts.cumsum() - counts
        self._extents[panels] = np.stack([starts * bits, firsts, ends], 1)

        kept = quads.reshape(-1, QUADS, BLOCK_PANEL)
        if counts.sum() < len(kept):
            kept = np.concatenate([panel[first:end] for panel, first, end in zip(quads, firsts, ends, strict=True)])
        lines = self._codes[self._num_blocks : self._num_blocks + len(kept)]
        for plane in self._layout.planes:
            _fill_plane(lines, kept, plane, bits)
        self._num_blocks += len(kept)

    def _used_blocks(self, quads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each panel's first and end block, without its leading and trailing zeros.

        Converted models have many zeros. They are not looked for in weights with factors, which would stay.
        """
        panels, blocks = quads.shape[:2]
        if self._layout.factors or self._layout.table:
            return np.zeros(panels, np.int64), np.full(panels, blocks)
        is_used = (quads != 0x01010101 * self._layout.zero).any((2, 3))
        ends = np.where(is_used.any(1), blocks - is_used[:, ::-1].argmax(1), 0)
        return is_used.argmax(1), ends

    def _add_factors(self, chunk: BlockWeight, panels: slice) -> None:
        start = 0
        for factor in filter(None, (*chunk.scales, *chunk.offsets, chunk.zero_points)):
            values = _by_panel(factor.values, cdiv(self._padded_inputs, factor.span))
            rows = np.ascontiguousarray(values.transpose(0, 2, 1)).reshape(len(values), -1).view(np.int8)
            self._factors[panels, start : start + rows.shape[1]] = rows
            start += rows.shape[1]

    def finish(self, bias: Tensor | None) -> PackedBlocks:
        assert self._num_panels == len(self._extents), "the pieces do not fill the matrix"
        by_member = (self._members, self._num_panels // self._members)
        affine = self._affine.view(*by_member, 2 * BLOCK_PANEL)
        if bias is not None:
            affine[..., BLOCK_PANEL:] = torch.from_numpy(_by_panel(bias.float()[:, None], 1)[..., 0].view(np.float32))
        if (affine == affine[0, 0]).all():  # most types have no scale or bias for each output, and need not read one
            affine = affine[0, 0].clone().expand_as(affine)
        return PackedBlocks(
            layout=self._layout,
            codes=torch.from_numpy(self._codes[: self._num_blocks].view(np.int32).ravel()),
            factors=torch.from_numpy(self._factors).unflatten(0, by_member),
            extents=torch.from_numpy(self._extents).unflatten(0, by_member),
            affine=affine,
            outputs=self._outputs,
            inputs=self._inputs,
        )


def _chunks(piece: BlockWeight) -> Iterator[BlockWeight]:
    outputs, inputs = piece.shape
    step = round_up(cdiv(_CHUNK_WEIGHTS, inputs), BLOCK_PANEL)
    for start in range(0, outputs, step):
        yield piece.cut_outputs(slice(start, start + step))


def pack_pieces(
    arena: Arena, pieces: Iterable[BlockWeight], members: int, outputs: int, bias: Tensor | None
) -> PackedBlocks:
    """Implements `Ops.pack_pieces`."""
    builder = None
    for chunk in chain.from_iterable(map(_chunks, pieces)):
        builder = builder or _Builder(arena, chunk, members, outputs)
        builder.add(chunk)
    assert builder is not None
    return builder.finish(bias)
