"""Defines `Ops.delta_rule`. A token is computed in float64, and the state is then rounded as a page would round it."""

import numpy as np
import torch
from torch import Tensor

from kvbaton.kernels.operands import Rows
from kvbaton.kernels.recurrence import LENGTH_EPS, TAPS, DeltaInputs, DeltaPages, DeltaWeights, Spans


def delta_rule(inputs: DeltaInputs, weights: DeltaWeights, pages: DeltaPages, rows: Rows, spans: Spans) -> Tensor:
    heads = len(weights.rates)
    out = torch.zeros(len(inputs.forget), heads, inputs.forget.shape[1] // heads)
    for first_row in spans.first_rows[spans.first_rows >= 0].tolist():
        start = int(spans.starts[first_row])
        own = slice(first_row, first_row + int(spans.stops[first_row]) - start)
        table = rows.tables[rows.sequences[first_row]].tolist()
        own_inputs = DeltaInputs(inputs.qkvb[own], inputs.forget[own])
        _run_span(out[own], own_inputs, weights, pages, table, start, spans.save_positions[own].tolist())
    return out


def _run_span(
    out: Tensor,
    inputs: DeltaInputs,
    weights: DeltaWeights,
    pages: DeltaPages,
    table: list[int],
    start: int,
    save_positions: list[int],
) -> None:
    num_rows, heads, head_dim = out.shape
    page_size = pages.page_size

    def as_stored(fresh: Tensor, ring: Tensor, position: int) -> np.ndarray:
        if position < 0:
            return np.zeros(fresh.shape[1])
        if position >= start:
            return fresh[position - start].to(ring.dtype).double().numpy()
        return ring[table[position // page_size], position % page_size % ring.shape[1]].double().numpy()

    state = torch.zeros(heads, head_dim, head_dim)
    resumed_at = 0
    if start:
        index = (start - 1) // page_size
        state = pages.state[table[index], 0].view_as(state).clone()
        lag = start - index * page_size - int(pages.folded[table[index], 0, 0])
        resumed_at = start - min(max(lag, 0), pages.longest_lag, start)
    for position in range(resumed_at, start + num_rows):
        if position == save_positions[max(position - start, 0)]:
            pages.state[table[position // page_size], 0] = state.flatten()
            pages.folded[table[position // page_size], 0] = position % page_size
        recent = [as_stored(inputs.qkvb, pages.rings.qkvb, position - back) for back in reversed(range(TAPS))]
        forget = as_stored(inputs.forget, pages.rings.forget, position)
        with np.errstate(over="ignore", invalid="ignore"):
            new_state, output = _fold_token(state.double().numpy(), np.stack(recent), forget, weights)
        state = torch.from_numpy(new_state).float()
        if position >= start:
            out[position - start] = torch.from_numpy(output)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    result: np.ndarray = 1 / (1 + np.exp(-x))
    return result


def _fold_token(
    state: np.ndarray, recent: np.ndarray, forget: np.ndarray, weights: DeltaWeights
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the state after a token, and the token's output. `recent` has the `qkvb` rows that the filter sees."""
    heads, head_dim, _ = state.shape
    filtered = (recent[:, :-heads] * weights.filter.numpy()).sum(0)
    query, key, value = (filtered * _sigmoid(filtered)).reshape(3, heads, head_dim)
    query = query / np.sqrt((query * query).sum(1, keepdims=True) + LENGTH_EPS) * head_dim**-0.5
    key = key / np.sqrt((key * key).sum(1, keepdims=True) + LENGTH_EPS)
    beta = _sigmoid(recent[-1, -heads:, None])

    z = (forget + weights.forget_bias.numpy()).reshape(heads, head_dim)
    rates = weights.rates.numpy()[:, None]
    if weights.lower_bound is None:
        decay = np.exp(-rates * np.logaddexp(0, z))
    else:
        decay = np.exp(weights.lower_bound * _sigmoid(rates * z))

    state = state * decay[:, :, None]
    update = beta * (value - (state * key[:, :, None]).sum(1))
    state = state + key[:, :, None] * update[:, None, :]
    return state, (state * query[:, :, None]).sum(1)
