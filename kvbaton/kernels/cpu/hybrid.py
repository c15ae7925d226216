"""Launches the ops that the models with recurrent layers add."""

import torch
from torch import Tensor

from kvbaton.kernels.cpu import delta_rule, gates
from kvbaton.kernels.cpu.groups import ExpandArgs, expand_groups
from kvbaton.kernels.cpu.launch import NO_FLOATS, Launcher
from kvbaton.kernels.operands import NormParams, Rows, Selection, TokenGroups
from kvbaton.kernels.recurrence import DeltaInputs, DeltaPages, DeltaWeights, Spans


class HybridOps:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def delta_rule(
        self, inputs: DeltaInputs, weights: DeltaWeights, pages: DeltaPages, rows: Rows, spans: Spans
    ) -> Tensor:
        count, channels = inputs.forget.shape
        heads = len(weights.rates)
        head_dim = channels // heads
        max_spans = min(count, len(rows.tables))
        args = delta_rule.DeltaArgs(
            out=self._launcher.empty(count, heads, head_dim),
            qkvb=inputs.qkvb,
            forget=inputs.forget,
            filter=weights.filter,
            forget_bias=weights.forget_bias,
            rates=weights.rates,
            is_bounded=weights.lower_bound is not None,
            lower_bound=float(weights.lower_bound or 0),
            state=pages.state,
            folded=pages.folded,
            qkvb_ring=pages.rings.qkvb,
            forget_ring=pages.rings.forget,
            page_size=pages.page_size,
            sequences=rows.sequences,
            tables=rows.tables,
            first_rows=spans.first_rows,
            starts=spans.starts,
            stops=spans.stops,
            save_positions=spans.save_positions,
            max_spans=max_spans,
        )
        self._launcher.launch(delta_rule.delta_rule, heads * max_spans, args, delta_rule.scratch_floats(head_dim))
        out: Tensor = args.out
        return out

    def expand_groups(self, selected: Tensor, rows: Rows, groups: TokenGroups) -> Selection:
        count, k = selected.shape
        out = self._launcher.empty(count, groups.selection_width(k), dtype=torch.int32)
        args = ExpandArgs(out=out, selected=selected, positions=rows.positions, first=groups.first, size=groups.size)
        self._launcher.launch(expand_groups, count, args)
        return Selection(out)

    def gate_heads(self, x: Tensor, logits: Tensor, norm_params: NormParams | None) -> Tensor:
        out = self._launcher.empty(*logits.shape)
        args = gates.GateArgs(
            out=out,
            x=x,
            logits=logits,
            has_norm=norm_params is not None,
            weight=norm_params.weight if norm_params else NO_FLOATS.flatten(),
            eps=float(norm_params.eps) if norm_params else 0.0,
        )
        self._launcher.launch(gates.gate_heads, len(out), args)
        return out

    def blend(self, vectors: Tensor, query: Tensor, eps: float) -> Tensor:
        rows, count, width = vectors.shape
        out = self._launcher.empty(rows, width)
        args = gates.BlendArgs(out=out, vectors=vectors, query=query, eps=float(eps))
        self._launcher.launch(gates.blend, rows, args, scratch=count)
        return out
