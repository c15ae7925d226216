"""Lays weights out as the products read them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvbaton.kernels.cpu.arena import Arena
from kvbaton.kernels.cpu.compiler import Compiler
from kvbaton.kernels.cpu.panels import PANEL, PLANES, SQUEEZED_LINE, SQUEEZES
from kvbaton.kernels.cpu.squeeze import NOT_SQUEEZED, base_of, squeeze
from kvbaton.kernels.ops import FP8_BLOCK
from kvbaton.kernels.quantization import FP4_PAIR, FP8
from kvbaton.rounding import cdiv

PAIRS = torch.uint32  # bfloat16 weights, two inputs to a word


class Packed(NamedTuple):
    """Panels of PANEL outputs, each stored `[inputs, PANEL]` without its leading and trailing all-zero inputs."""

    data: Tensor  # [PLANES, elements]
    spans: Tensor  # int64 [stack, panels, 4]: offset into each plane, first line, number of lines, base if squeezed
    affine: Tensor  # float32 [stack, panels, n * PANEL]: scales, biases, then for FP8 the scales of each block
    outputs: int


def _affine(weight: Tensor, stack: int, bias: Tensor | None, scale: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape[-2:]
    blocks = cdiv(inputs, FP8_BLOCK) if weight.dtype == FP8 else 0
    affine = torch.zeros(2 + blocks, stack, outputs + -outputs % PANEL)
    affine[0, :, :outputs] = 1.0 if scale is None or blocks else scale
    if scale is not None and blocks:
        affine[2:, :, :outputs] = scale.reshape(stack, outputs, blocks).permute(2, 0, 1)
    affine[1, :, :outputs] = 0.0 if bias is None else bias
    return torch.cat(tuple(affine.view(len(affine), stack, -1, PANEL)), -1)


class Packer:
    """It launches no kernel, so it may run beside a step."""

    def __init__(self, in_pairs: bool) -> None:
        self._in_pairs = in_pairs
        self._arena = Arena()
        self._squeeze = Compiler().function(squeeze, "void(int64, int64, int64, int64)")

    def pack(self, weight: Tensor, bias: Tensor | None = None, scale: Tensor | None = None) -> Packed:
        if weight.dtype == FP4_PAIR:
            assert scale is not None and bias is None
            return self._pack_fp4(weight, scale)
        if self._in_pairs and weight.dtype == torch.bfloat16:
            weight = torch.nn.functional.pad(weight, (0, 1)) if weight.shape[-1] % 2 else weight
            weight = weight.contiguous().view(PAIRS)
        outputs, inputs = weight.shape[-2:]
        padding = -outputs % PANEL
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[weight.element_size()]
        padded = torch.nn.functional.pad(weight.view(bits), (0, 0, 0, padding)) if padding else weight.view(bits)
        planes, spans = self._deal(padded.contiguous().numpy().reshape(-1, PANEL, inputs), weight.dtype)
        spans = spans.view(-1, cdiv(outputs, PANEL), 4)
        return Packed(planes.view(weight.dtype), spans, _affine(weight, len(spans), bias, scale), outputs)

    def _deal(self, panels: np.ndarray, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """`[panels, PANEL, inputs]` to planes, and each panel's span."""
        used = np.bitwise_or.reduce(panels, 1) != 0
        firsts = used.argmax(1) // PLANES * PLANES if dtype == FP8 else used.argmax(1)  # blocks start in plane 0
        counts = np.where(used.any(1), panels.shape[2] - used[:, ::-1].argmax(1) - firsts, 0)
        squeezes = SQUEEZES and dtype in (torch.bfloat16, PAIRS)
        bases = np.array([base_of(panel) if squeezes else NOT_SQUEEZED for panel in panels])
        sizes = (counts + PLANES - 1) // PLANES * np.where(bases == NOT_SQUEEZED, PANEL, SQUEEZED_LINE)
        spans = np.stack([sizes.cumsum() - sizes, firsts, counts, bases], 1)
        planes = self._arena.zeros((PLANES, int(sizes.sum())), panels.dtype)
        columns = np.arange(PANEL).reshape(2, -1).T.ravel() if dtype == torch.bfloat16 else slice(None)
        for panel, (offset, first, count, base) in zip(panels, spans.tolist(), strict=True):
            lines = panel[columns, first : first + count].T
            for number, plane in enumerate(planes[:, offset:]):
                dealt = lines[number::PLANES]
                if base == NOT_SQUEEZED:
                    plane[: dealt.size].reshape(dealt.shape)[:] = dealt
                else:
                    dealt = np.ascontiguousarray(dealt)
                    self._squeeze(plane.ctypes.data, dealt.ctypes.data, dealt.nbytes, base)
        return torch.from_numpy(planes), torch.from_numpy(spans)

    def _pack_fp4(self, weight: Tensor, scale: Tensor) -> Packed:
        """In one plane of int32. A panel is its lines of codes, and then a line of scale bytes for each block."""
        outputs, inputs = weight.shape[-2], 2 * weight.shape[-1]

        def by_panel(tensor: Tensor, dtype: torch.dtype) -> Tensor:
            padded = torch.nn.functional.pad(tensor, (0, 0, 0, -outputs % PANEL)).view(dtype)
            panels = padded.reshape(-1, PANEL, padded.shape[-1]).mT
            return panels.reshape(len(panels), -1).view(torch.int32)

        codes, scales = by_panel(weight, torch.int32), by_panel(scale, torch.uint8)
        data = torch.from_numpy(self._arena.zeros((len(codes), codes.shape[1] + scales.shape[1]), np.dtype(np.int32)))
        torch.cat([codes, scales], 1, out=data)
        spans = torch.tensor([0, 0, inputs, NOT_SQUEEZED]).repeat(len(data), 1)
        spans[:, 0] = torch.arange(len(data)) * data.shape[1]
        spans = spans.view(-1, cdiv(outputs, PANEL), 4)
        affine = torch.cat([torch.ones(PANEL), torch.zeros(PANEL)]).expand(*spans.shape[:2], -1)
        return Packed(data.view(1, -1), spans, affine, outputs)
