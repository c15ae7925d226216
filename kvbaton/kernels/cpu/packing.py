"""Lays weights out in panels, as the matmuls read them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kvbaton.kernels.cpu.arena import Arena
from kvbaton.kernels.cpu.compiler import Compiler
from kvbaton.kernels.cpu.panels import PANEL, PLANES, SQUEEZED_ROW, PanelFormat
from kvbaton.kernels.cpu.squeeze import NOT_SQUEEZED, base_of, squeeze
from kvbaton.kernels.operands import Quantization, QuantizedWeight
from kvbaton.rounding import cdiv, round_up

# A panel's *span* is four int64s: its offset into each plane, its first input, its number of inputs,
# and its base if it is squeezed.
SPAN_OFFSET, SPAN_FIRST, SPAN_DEPTH, SPAN_BASE = range(4)
INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Packed(NamedTuple):
    """A packed matrix is a list of panels, each without its leading and trailing all-zero inputs."""

    format: PanelFormat
    data: Tensor  # [PLANES, elements]
    spans: Tensor  # int64 [stack, panels, 4]
    affine: Tensor  # float32 [stack, panels, n * PANEL]: scales, biases, and for FP8 each block's scales
    outputs: int


def _affine(
    stack: int, outputs: int, bias: Tensor | None, scales: Tensor | None, block_scales: Tensor | None
) -> Tensor:
    blocks = 0 if block_scales is None else block_scales.shape[-1]
    affine = torch.zeros(2 + blocks, stack, round_up(outputs, PANEL))
    affine[0, :, :outputs] = 1.0 if scales is None else scales
    affine[1, :, :outputs] = 0.0 if bias is None else bias
    if block_scales is not None:
        affine[2:, :, :outputs] = block_scales.reshape(stack, outputs, blocks).permute(2, 0, 1)
    return torch.cat(tuple(affine.view(len(affine), stack, -1, PANEL)), -1)


class Packer:
    """Packing launches no kernel, so it may run beside a step."""

    def __init__(self, arena: Arena, in_pairs: bool) -> None:
        self._in_pairs = in_pairs
        self._arena = arena
        self._squeeze = Compiler().function(squeeze, "void(int64, int64, int64, int64)")

    def pack(self, weight: Tensor | QuantizedWeight, bias: Tensor | None) -> Packed:
        if isinstance(weight, QuantizedWeight):
            return self._pack_quantized(weight, bias)
        if weight.dtype == torch.float32:
            return self._pack(PanelFormat.FLOAT32, weight, bias)
        assert weight.dtype == torch.bfloat16, f"a plain weight cannot be {weight.dtype}"
        if not self._in_pairs:
            return self._pack(PanelFormat.BFLOAT16, weight, bias)
        if weight.shape[-1] % 2:
            weight = pad(weight, (0, 1))
        return self._pack(PanelFormat.BFLOAT16_PAIRS, weight.contiguous().view(torch.uint32), bias)

    def _pack_quantized(self, weight: QuantizedWeight, bias: Tensor | None) -> Packed:
        match weight.quantization:
            case Quantization.INT8:
                return self._pack(PanelFormat.INT8, weight.values, bias, scales=weight.scales)
            case Quantization.FP8:
                return self._pack(PanelFormat.FP8, weight.values, bias, block_scales=weight.scales)
            case Quantization.MXFP4:
                assert bias is None
                return self._pack_mxfp4(weight.values, weight.scales)

    def _pack(
        self,
        format: PanelFormat,
        values: Tensor,
        bias: Tensor | None,
        scales: Tensor | None = None,
        block_scales: Tensor | None = None,
    ) -> Packed:
        outputs, inputs = values.shape[-2:]
        bits = values.view(INTEGERS_BY_SIZE[values.element_size()])  # numpy lacks the narrow floats
        if outputs % PANEL:
            bits = pad(bits, (0, 0, 0, -outputs % PANEL))
        planes, spans = self._interleave(format, bits.contiguous().numpy().reshape(-1, PANEL, inputs))
        spans = spans.view(-1, cdiv(outputs, PANEL), 4)
        affine = _affine(len(spans), outputs, bias, scales, block_scales)
        return Packed(format, planes.view(values.dtype), spans, affine, outputs)

    def _interleave(self, format: PanelFormat, panels: np.ndarray) -> tuple[Tensor, Tensor]:
        """Interleaves `[panels, PANEL, inputs]` over the planes. Returns the planes and the spans."""
        is_used = np.bitwise_or.reduce(panels, 1) != 0
        firsts = is_used.argmax(1)
        if format is PanelFormat.FP8:
            firsts = firsts // PLANES * PLANES  # so that each block of inputs starts in plane 0
        ends = panels.shape[2] - is_used[:, ::-1].argmax(1)
        depths = np.where(is_used.any(1), ends - firsts, 0)
        bases = np.full(len(panels), NOT_SQUEEZED)
        if format.may_be_squeezed:
            bases = np.array([base_of(panel) for panel in panels])
        row_lengths = np.where(bases == NOT_SQUEEZED, PANEL, SQUEEZED_ROW)
        sizes = (depths + PLANES - 1) // PLANES * row_lengths
        spans = np.stack([sizes.cumsum() - sizes, firsts, depths, bases], 1)

        planes = self._arena.zeros((PLANES, int(sizes.sum())), panels.dtype)
        columns: np.ndarray | slice = slice(None)
        if format is PanelFormat.BFLOAT16:  # word j gets columns j and j + PANEL / 2
            columns = np.arange(PANEL).reshape(2, -1).T.ravel()
        for panel, (offset, first, depth, base) in zip(panels, spans.tolist(), strict=True):
            rows = panel[columns, first : first + depth].T
            for number, plane in enumerate(planes[:, offset:]):
                own_rows = rows[number::PLANES]
                if base == NOT_SQUEEZED:
                    plane[: own_rows.size].reshape(own_rows.shape)[:] = own_rows
                else:
                    own_rows = np.ascontiguousarray(own_rows)
                    self._squeeze(plane.ctypes.data, own_rows.ctypes.data, own_rows.nbytes, base)
        return torch.from_numpy(planes), torch.from_numpy(spans)

    def _pack_mxfp4(self, pairs: Tensor, scales: Tensor) -> Packed:
        """A panel gets its rows of codes, and then a row of scale bytes for each block of inputs."""
        outputs = pairs.shape[-2]
        inputs = 2 * pairs.shape[-1]

        def by_panel(tensor: Tensor, dtype: torch.dtype) -> Tensor:
            padded = pad(tensor, (0, 0, 0, -outputs % PANEL)).view(dtype)
            panels = padded.reshape(-1, PANEL, padded.shape[-1]).mT
            return panels.reshape(len(panels), -1).view(torch.int32)

        code_words = by_panel(pairs, torch.int32)
        scale_words = by_panel(scales, torch.uint8)
        num_panels = len(code_words)
        panel_words = code_words.shape[1] + scale_words.shape[1]
        data = torch.from_numpy(self._arena.zeros((num_panels, panel_words), np.dtype(np.int32)))
        torch.cat([code_words, scale_words], 1, out=data)
        spans = torch.tensor([0, 0, inputs, NOT_SQUEEZED]).repeat(num_panels, 1)
        spans[:, SPAN_OFFSET] = torch.arange(num_panels) * panel_words
        spans = spans.view(-1, cdiv(outputs, PANEL), 4)
        affine = torch.cat([torch.ones(PANEL), torch.zeros(PANEL)]).expand(*spans.shape[:2], -1)
        return Packed(PanelFormat.MXFP4, data.view(1, -1), spans, affine, outputs)
