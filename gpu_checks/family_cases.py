"""Makes a `Case` of each op that only Kimi K3, GLM-5.3-Flash or DeepSeek-V4.1 has, at about their widths."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpu_checks.cases import PAGE, Case, random_weight, slots_of
from kvbaton.kernels.operands import Candidates, NormParams, Rows, SoftLimits, TokenGroups
from kvbaton.kernels.recurrence import TAPS, DeltaInputs, DeltaPages, DeltaWeights, Spans

_RING_SLOTS = 8
_NUM_FOLDED = 8  # of the tokens before a row, which is at the position below
_POSITION = 10
_STREAMS = 4
_KEYS_IN_A_GROUP = 4  # and in a candidate block


class Widths(NamedTuple):
    rows: int
    hidden: int
    heads: int
    head_dim: int
    context: int
    num_kept: int  # candidate blocks, selected keys and selected groups


REAL_WIDTHS = Widths(rows=64, hidden=7168, heads=32, head_dim=128, context=32768, num_kept=512)
TOY_WIDTHS = Widths(rows=2, hidden=32, heads=2, head_dim=16, context=PAGE, num_kept=4)


def _one_row_each(positions: Tensor, tables: Tensor, context: int) -> Rows:
    return Rows(positions, torch.arange(len(tables), dtype=torch.int32, device=tables.device), tables, context)


def _gates(w: Widths) -> Iterator[Case]:
    def gate_heads(ops: Any, x: Tensor, logits: Tensor, weight: Tensor) -> Tensor:
        return ops.gate_heads(x, logits, NormParams(weight, 1e-6))

    def soft_mlp(ops: Any, x: Tensor, *matrices: Any) -> Tensor:
        return ops.mlp(x, *matrices, None, SoftLimits(gate=1.0, up=2.0))

    x = torch.randn(w.rows, w.heads, w.head_dim)
    batch = (x, torch.randn(w.rows, w.heads * w.head_dim))
    yield Case("gated norm of heads", gate_heads, batch, (torch.randn(w.head_dim),), 1e-5, 3 * x.nbytes)
    x = torch.randn(w.rows, _STREAMS, w.hidden)
    query = torch.randn(w.hidden) / w.hidden**0.5
    yield Case("blend of residuals", lambda ops, *args: ops.blend(*args, 1e-6), (x,), (query,), 1e-5, x.nbytes)
    streams = (x, torch.randn_like(x), torch.randn(w.rows, w.hidden))
    weight = torch.randn(_STREAMS, w.hidden)
    yield Case("Engram's gate", lambda ops, *args: ops.add_gated(*args, 1e-6), streams, (weight,), 1e-4, 3 * x.nbytes)
    inner = w.heads * w.head_dim
    pair = random_weight("bfloat16", 2 * inner, w.hidden), random_weight("bfloat16", w.hidden, inner)
    size = sum(matrix.values.nbytes for matrix in pair)
    yield Case("MLP with soft limits", soft_mlp, (x[:, 0].clone(),), pair, 0.02, size, w.rows * size)


def _recurrence(w: Widths) -> Case:
    """Each row decodes on a page of its own. It saves the state that it began with, so a run can be repeated."""

    def run(ops: Any, qkvb: Tensor, forget: Tensor, state: Tensor, *others: Tensor) -> Tensor:
        qkvb_ring, forget_ring, taps, forget_bias, rates = others
        numbers = torch.arange(len(qkvb), dtype=torch.int32, device=qkvb.device)
        positions = torch.full_like(numbers, _POSITION)
        folded = numbers.new_full((len(qkvb), 1, w.heads), _NUM_FOLDED)
        return ops.delta_rule(
            DeltaInputs(qkvb, forget),
            DeltaWeights(taps, forget_bias, rates, lower_bound=-5.0),
            DeltaPages(state, folded, DeltaInputs(qkvb_ring, forget_ring), PAGE),
            _one_row_each(positions, numbers[:, None], PAGE),
            Spans(numbers, positions, positions + 1, torch.full_like(numbers, _NUM_FOLDED)),
        )

    channels = w.heads * w.head_dim
    widths = (3 * channels + w.heads, channels)
    state = torch.randn(w.rows, 1, channels * w.head_dim)
    inputs = [torch.randn(w.rows, width) for width in widths]
    rings = [torch.randn(w.rows, _RING_SLOTS, width).bfloat16() for width in widths]
    weights = (torch.randn(TAPS, 3 * channels), torch.randn(channels), torch.rand(w.heads))
    return Case("KDA's recurrence", run, (*inputs, state, *rings), weights, 1e-4, 2 * state.nbytes)


def _selections(w: Widths) -> Iterator[Case]:
    """Index keys and queries are small whole numbers, so that scores are exact, and tie."""

    def among_candidates(ops: Any, query: Tensor, shares: Tensor, at: Tensor, tables: Tensor, keys: Tensor) -> Tensor:
        scoring = (query, shares, keys, _one_row_each(at, tables, w.context))
        blocks = ops.pick_blocks(*scoring, _KEYS_IN_A_GROUP, w.num_kept)
        selected = ops.select_among(*scoring, Candidates(blocks, _KEYS_IN_A_GROUP), w.num_kept)
        return slots_of(selected, tables) if ops.pool_is_on_host else selected

    def expand(ops: Any, numbers: Tensor, as_slots: Tensor, at: Tensor, tables: Tensor) -> Tensor:
        groups = TokenGroups(_KEYS_IN_A_GROUP, first=1, page_size=PAGE)
        selected = numbers if ops.pool_is_on_host else as_slots
        tokens = ops.expand_groups(selected, _one_row_each(at, tables, w.context), groups)
        tokens = tokens[:, : w.num_kept * _KEYS_IN_A_GROUP]
        return slots_of(tokens, tables) if ops.pool_is_on_host else tokens

    tables = torch.randperm(w.rows * w.context // PAGE).int().view(w.rows, -1)
    place = (w.context - 1 - torch.arange(w.rows).int() % 3, tables)
    keys = torch.randint(-3, 4, (tables.numel(), PAGE, w.head_dim)).bfloat16()
    query = torch.randint(-2, 3, (w.rows, w.heads, w.head_dim)).float()
    batch = (query, query[..., 0].contiguous(), *place)
    work = (keys.nbytes, 2 * w.context * query.numel())
    yield Case("selection among candidate blocks", among_candidates, batch, (keys,), 0, *work)
    num_groups = w.context // _KEYS_IN_A_GROUP
    numbers = 1 + torch.rand(w.rows, num_groups - 2).topk(w.num_kept).indices.sort().values.int()
    as_slots = slots_of(numbers * _KEYS_IN_A_GROUP, tables) // _KEYS_IN_A_GROUP
    size = numbers.nbytes * (1 + _KEYS_IN_A_GROUP)
    yield Case("the tokens of selected groups", expand, (numbers, as_slots, *place), (), 0, size)


def family_cases(widths: Widths) -> Iterator[Case]:
    yield from _gates(widths)
    yield _recurrence(widths)
    yield from _selections(widths)
