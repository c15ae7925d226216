"""Launches the ops that the models with recurrent layers add."""

import torch
from torch import Tensor

from kvbaton.kernels.operands import NormParams, Rows, Selection, SoftLimits, TokenGroups
from kvbaton.kernels.recurrence import DeltaInputs, DeltaPages, DeltaWeights, Spans
from kvbaton.kernels.triton import delta_rule, gates
from kvbaton.kernels.triton.groups import expand_groups
from kvbaton.kernels.triton.launch import Launcher
from kvbaton.kernels.triton.tiling import power_of_two, streaming
from kvbaton.rounding import cdiv

# One warp has so many value columns of a state, so its sums over the keys wait for no other warp.
_STATE_COLUMNS = 16


def situ(launch: Launcher, x: Tensor, limits: SoftLimits) -> Tensor:
    """Applies the activation of `Ops.mlp` to rows of `[gate, up]`."""
    rows = len(x)
    width = x.shape[1] // 2
    out = launch.empty(rows, width)
    grid, tile = streaming(rows, width)
    gate_limit, up_limit = map(float, limits)
    launch(gates.situ, grid, out=out, x=x, gate_limit=gate_limit, up_limit=up_limit, rows=rows, width=width, **tile)
    return out


class HybridOps:
    def __init__(self, launch: Launcher) -> None:
        self._launch = launch

    def delta_rule(
        self, inputs: DeltaInputs, weights: DeltaWeights, pages: DeltaPages, rows: Rows, spans: Spans
    ) -> Tensor:
        launch = self._launch
        count, channels = inputs.forget.shape
        heads = len(weights.rates)
        width = channels // heads
        max_spans = min(count, len(rows.tables))
        num_tokens = count + max_spans * pages.longest_lag
        out = launch.empty(count, heads, width)
        common = {
            "out": out,
            "prepared": launch.empty(num_tokens, heads, delta_rule.NUM_PARTS * width),
            "betas": launch.empty(num_tokens, heads),
            "lags": launch.empty(max_spans, heads, dtype=torch.int32),
            "folded": pages.folded,
            "sequences": rows.sequences,
            "tables": rows.tables,
            "first_rows": spans.first_rows,
            "starts": spans.starts,
            "save_positions": spans.save_positions,
            "rows": count,
            "PAGE": pages.page_size,
            "WIDTH": width,
            "num_warps": 1,
        }
        launch(
            delta_rule.prepare_tokens,
            (num_tokens, heads),
            qkvb=inputs.qkvb,
            forget=inputs.forget,
            filter=weights.filter,
            forget_bias=weights.forget_bias,
            rates=weights.rates,
            lower_bound=weights.lower_bound,
            qkvb_ring=pages.rings.qkvb,
            forget_ring=pages.rings.forget,
            positions=rows.positions,
            SLOTS=pages.rings.qkvb.shape[1],
            HEADS=heads,
            COLUMNS=power_of_two(width),
            **common,
        )
        launch(
            delta_rule.fold_tokens,
            (max_spans, heads, cdiv(width, _STATE_COLUMNS)),
            state=pages.state,
            stops=spans.stops,
            LAG=pages.longest_lag,
            KEYS=power_of_two(width),
            COLUMNS=_STATE_COLUMNS,
            **common,
        )
        return out

    def expand_groups(self, selected: Tensor, rows: Rows, groups: TokenGroups) -> Selection:
        count, k = selected.shape
        out = self._launch.empty(count, groups.selection_width(k), dtype=torch.int32)
        self._launch(
            expand_groups,
            (count,),
            out=out,
            selected=selected,
            positions=rows.positions,
            sequences=rows.sequences,
            tables=rows.tables,
            FIRST=groups.first,
            SIZE=groups.size,
            K=k,
            PAGE=groups.page_size,
            GROUP_TILE=power_of_two(k, 1),
            TOKEN_TILE=power_of_two(groups.size, 1),
        )
        return Selection(out)

    def gate_heads(self, x: Tensor, logits: Tensor, norm_params: NormParams | None) -> Tensor:
        rows, heads, width = x.shape
        out = self._launch.empty(rows, heads * width)
        grid, tile = streaming(rows * heads, width, whole=True)
        self._launch(
            gates.gate_heads,
            grid,
            out=out,
            x=x,
            logits=logits,
            weight=norm_params.weight if norm_params else None,
            eps=float(norm_params.eps) if norm_params else None,
            total_heads=rows * heads,
            HEADS=heads,
            WIDTH=width,
            **tile,
        )
        return out

    def blend(self, vectors: Tensor, query: Tensor, eps: float) -> Tensor:
        rows, count, width = vectors.shape
        out = self._launch.empty(rows, width)
        _, tile = streaming(rows, width, whole=True)
        self._launch(
            gates.blend,
            (rows,),
            out=out,
            vectors=vectors,
            query=query,
            eps=float(eps),
            count=count,
            WIDTH=width,
            COLUMNS=tile["COLUMNS"],
            num_warps=tile["num_warps"],
        )
        return out
