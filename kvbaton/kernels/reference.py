"""Defines every op, in plain torch.

torch picks its summation order by shape, so each op takes one row at a time, in float64. That is
slow, and exact.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvbaton.kernels import integer_cache, reference_recurrence
from kvbaton.kernels.block_weights import BlockWeight
from kvbaton.kernels.integer_cache import is_integer, rounded_query, rounded_weights
from kvbaton.kernels.integer_products import cut_into_pieces, rounded_rows
from kvbaton.kernels.operands import (
    LEAST_MATCH,
    Cache,
    Candidates,
    Entries,
    ExpertTable,
    Joined,
    Limit,
    NormParams,
    Quantization,
    QuantizedWeight,
    Rotation,
    Routing,
    Rows,
    SamplingInputs,
    Scaled,
    Selection,
    Snapshots,
    SoftLimits,
    TokenGroups,
    Window,
    parts_of,
)
from kvbaton.kernels.quantization import dequantize_fp4, dequantize_fp8, quantize_fp8
from kvbaton.kernels.recurrence import DeltaInputs, DeltaPages, DeltaWeights, Spans
from kvbaton.kernels.unfused import UnfusedOps


class Dense(NamedTuple):
    """The reference keeps a weight as it was given, and widens it for each use. A `BlockWeight` is kept in float32."""

    values: Tensor  # [stack, outputs, inputs]
    bias: Tensor  # float64 [outputs]
    quantization: Quantization | None = None
    scales: Tensor | None = None
    rounds_rows: bool = False  # it has integer products

    def widened(self, member: int | slice) -> Tensor:
        """Returns those matrices of the stack in float64."""
        values = self.values[member]
        if self.scales is None:
            return values.double()
        scales = self.scales[member]
        if self.quantization is Quantization.MXFP4:
            return dequantize_fp4(values, scales).double()
        if self.quantization is Quantization.FP8:
            return dequantize_fp8(values, scales).double()
        return values.double() * scales[..., None]


def _product(matrix: Dense | Joined, member: int | slice, rows: Tensor) -> Tensor:
    """Multiplies each row by those matrices of the stack, in float64."""
    results = []
    for part in parts_of(matrix):
        weight = part.widened(member)
        inputs = map(rounded_rows if part.rounds_rows else Tensor.double, rows)
        results.append(torch.stack([(weight @ row[..., None])[..., 0] + part.bias for row in inputs]))
    return torch.cat(results, -1)


def _mix(x: np.ndarray) -> np.ndarray:
    """Applies SplitMix64's hash."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def gumbel(seed: int, position: int, tokens: int) -> Tensor:
    """Returns each token's noise. The top 32 bits of a hash of (seed, position, token) are its
    uniform.
    """
    stream = _mix(_mix(np.array([seed], np.int64).view(np.uint64)) + np.uint64(position))
    bits = _mix(stream + np.arange(tokens, dtype=np.uint64)) >> np.uint64(32)
    uniform = (bits + 0.5) / 2**32
    return torch.from_numpy(-np.log(-np.log(uniform)))


def _best(scores: Tensor, k: int) -> Tensor:
    """Returns the indices of the `k` highest scores, in ascending order. Ties go to the lower index."""
    return scores.sort(descending=True, stable=True).indices[:k].sort().values


def _expert_scores(logits: Tensor, scoring: str) -> Tensor:
    if scoring == "sqrtsoftplus":
        return torch.from_numpy(np.sqrt(np.logaddexp(0, logits.numpy())))
    return logits.softmax(0) if scoring == "softmax" else logits.sigmoid()


def _best_experts(scores: Tensor, routing: Routing) -> Tensor:
    by_group = scores.view(routing.groups, -1)
    leaders = by_group.topk(min(routing.experts_per_group_score, by_group.shape[1])).values
    groups = _best(leaders.sum(-1), routing.groups_per_token)
    allowed = torch.full_like(by_group, -torch.inf)
    allowed[groups] = by_group[groups]
    return _best(allowed.flatten(), routing.experts_per_token)


def checksums(pool: Tensor, pages: Tensor) -> Tensor:
    """Defines `DeviceOps.checksums`: the wrapping sum of a page's 64-bit words, each mixed with its
    place.
    """
    words = pool[pages].numpy().view(np.uint64)
    places = np.arange(words.shape[1], dtype=np.uint64)
    return torch.from_numpy(_mix(words ^ _mix(places)).sum(1).view(np.int64))


def _widened(field: Cache, pages: Tensor, slots: Tensor) -> Tensor:
    if isinstance(field, Scaled):
        dequantize = integer_cache.dequantize if is_integer(field) else dequantize_fp8
        return dequantize(*(_widened(part, pages, slots) for part in field)).double()
    return field[pages, slots].double()


def _gather(field: Cache, rows: Rows, row: int, positions: Tensor) -> Tensor:
    table = rows.tables[rows.sequences[row]]
    page_size = (field.values if isinstance(field, Scaled) else field).shape[1]
    return _widened(field, table[positions // page_size], positions % page_size)


def _index_scores(query: Tensor, weights: Tensor, keys: Cache, rows: Rows, row: int, positions: Tensor) -> Tensor:
    visible = _gather(keys, rows, row, positions)
    return (weights[row].double() @ (rounded_query(query[row], keys) @ visible.T).relu()).float()


def _window_keys(window: Window, rows: Rows, row: int) -> Tensor:
    position = int(rows.positions[row])
    start = int(window.starts[row])
    visible = torch.arange(max(window.first, position + 1 - window.size), position + 1)
    old = visible[visible < start]
    new = visible[visible >= start]
    pages = rows.tables[rows.sequences[row], old // window.page_size]
    slots = old % window.page_size % window.ring[1].shape[1]
    from_ring = torch.cat([_widened(field, pages, slots) for field in window.ring], 1)
    from_step = torch.cat([_widened(field, row - position + new, 0 * new) for field in window.fresh], 1)
    return torch.cat([from_ring, from_step])


def _keys_of_row(window: Window, entries: Entries | None, rows: Rows, row: int) -> Tensor:
    keys = _window_keys(window, rows, row)
    if entries is None:
        return keys
    visible = torch.arange(int(entries.last[row]) + 1)
    if entries.selected is not None:
        visible = entries.selected[row, : len(visible)]
    return torch.cat([keys, torch.cat([_gather(field, rows, row, visible) for field in entries.cache], 1)])


def _scales_of(cache: tuple[Cache, Tensor]) -> tuple[Tensor, Tensor]:
    """Returns a cache whose latents are the scales of this one's."""
    latents, ropes = cache
    assert isinstance(latents, Scaled)
    return latents.scales, ropes


def _fold(state: np.ndarray, values: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Folds one more token into a running softmax."""
    top, total, weighted = state.astype(np.float64)
    higher = np.maximum(top, scores)
    decay = np.exp(top - higher)
    share = np.exp(scores - higher)
    total = total * decay + share
    weighted = weighted * decay + values * share
    return np.stack([higher, total, weighted]).astype(np.float32)


def _sample(logits: Tensor, filters: list[float], counters: list[int]) -> Tensor:
    temperature, top_k, top_p, min_p = filters
    seed, position = counters
    if not (temperature > 0 and logits.max().isfinite()):
        return logits.argmax()
    ranked = logits.sort(descending=True).values
    k = min(int(top_k) or len(logits), len(logits))
    ranked = ranked[ranked >= ranked[k - 1]]
    weights = torch.from_numpy(np.exp(((ranked - ranked[0]) / temperature).numpy()))
    weight_before = weights.cumsum(0) - weights
    within_top_p = (weight_before < top_p * weights.sum()) | (top_p >= 1)
    kept = ranked[within_top_p & (weights >= min_p)]
    noisy = (logits - ranked[0]) / temperature + gumbel(seed, position, len(logits))
    return noisy.masked_fill(logits < kept[-1], -torch.inf).argmax()


class ReferenceOps(UnfusedOps):
    device = torch.device("cpu")
    packing = None

    def __init__(self, in_integers: bool = False) -> None:
        """With `in_integers`, every quantized weight has integer products."""
        self._in_integers = in_integers
        self.numerics = "reference-int8-1" if in_integers else "reference-1"

    def padded_batch_size(self, rows: int) -> int:
        return 0

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return function

    def call(self, function: Callable[..., None], *tensors: Tensor) -> None:
        function(*tensors)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def pack(self, weight: Tensor | QuantizedWeight | BlockWeight, bias: Tensor | None = None) -> Dense:
        if isinstance(weight, BlockWeight) or (isinstance(weight, QuantizedWeight) and self._in_integers):
            return self.pack_pieces(*cut_into_pieces(weight), bias)
        values = weight.values if isinstance(weight, QuantizedWeight) else weight
        bias = torch.zeros(values.shape[-2]) if bias is None else bias
        is_stack = values.ndim > 2
        dense = Dense((values if is_stack else values[None]).clone(), bias.double())
        if not isinstance(weight, QuantizedWeight):
            return dense
        scales = weight.scales if is_stack else weight.scales[None]
        return dense._replace(quantization=weight.quantization, scales=scales)

    def pack_pieces(
        self, pieces: Iterable[BlockWeight], members: int, outputs: int, bias: Tensor | None = None
    ) -> Dense:
        values = torch.cat([piece.dequantize() for piece in pieces]).unflatten(0, (members, outputs))
        return self.pack(values, bias)._replace(rounds_rows=True)

    def look_up(self, matrix: Dense, ids: Tensor, out: Tensor | None = None) -> Tensor:
        return self.read(matrix.values[0, :, None], ids, out)

    def linear(self, x: Tensor, matrix: Dense | Joined, residual: Tensor | None = None) -> Tensor:
        out = _product(matrix, slice(None), x).reshape(*x.shape[:-1], -1).float()
        return out if residual is None else out + residual

    def swiglu(self, x: Tensor, limit: Limit = math.inf) -> Tensor:
        gates, ups = x.double().chunk(2, -1)
        if isinstance(limit, SoftLimits):
            soft = [np.tanh(each.numpy() / bound) * bound for each, bound in zip((gates, ups), limit, strict=True)]
            return torch.stack([gate.sigmoid() for gate in gates]).mul(torch.from_numpy(soft[0] * soft[1])).float()
        gates = gates.clamp(max=limit)
        ups = ups.clamp(-limit, limit)
        return torch.stack([gate * gate.sigmoid() for gate in gates]).mul(ups).float()

    def route(
        self, logits: Tensor, bias: Tensor | None, routing: Routing, table: ExpertTable | None = None
    ) -> tuple[Tensor, Tensor]:
        chosen = []
        weights = []
        for index, row in enumerate(logits):
            scores = _expert_scores(row.double(), routing.scoring)
            if table:
                chosen.append(table.experts[table.tokens[index]])
            else:
                chosen.append(_best_experts(scores if bias is None else scores + bias, routing))
            picked = scores[chosen[-1]]
            total = picked.sum() + 1e-20 if routing.normalize else 1
            weights.append(picked / total * routing.scale)
        return torch.stack(chosen).int(), torch.stack(weights).float()

    def experts(
        self,
        x: Tensor,
        gate_up: Dense | Joined,
        down: Dense,
        chosen: Tensor,
        weights: Tensor,
        residual: Tensor,
        limit: Limit = math.inf,
        first: int = 0,
    ) -> Tensor:
        chosen = chosen - first if first else chosen
        out = residual.double()
        for row in range(len(x)):
            for expert, weight in zip(chosen[row].tolist(), weights[row], strict=True):
                if not 0 <= expert < len(down.values):
                    continue
                hidden = self.swiglu(_product(gate_up, expert, x[row, None]), limit)
                out[row] += weight * _product(down, expert, hidden)[0]
        return out.float()

    def add_experts(self, outputs: Tensor, places: Tensor, weights: Tensor, residual: Tensor) -> Tensor:
        out = residual.double()
        for row, choice in (places >= 0).nonzero().tolist():
            out[row] += weights[row, choice] * outputs[places[row, choice]].double()
        return out.float()

    def norm(
        self, x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        out = torch.empty(x.shape) if out is None else out
        for index, row in enumerate(x.double()):
            centred = row if bias is None else row - row.mean(-1, keepdim=True)
            inverse_rms = (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
            out[index] = centred * inverse_rms * weight + (0 if bias is None else bias)
        return out

    def rope(self, x: Tensor, positions: Tensor, table: Tensor, interleaved: bool, inverse: bool = False) -> None:
        cos, sin = table[positions, None].chunk(2, -1)
        sin = -sin if inverse else sin
        a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin

    def read(self, field: Tensor, slots: Tensor, out: Tensor | None = None) -> Tensor:
        out = torch.empty(len(slots), field.shape[2]) if out is None else out
        used = slots[slots >= 0]
        out[slots >= 0] = field[used // field.shape[1], used % field.shape[1]].float()
        return out

    def write(self, field: Tensor, slots: Tensor, x: Tensor) -> None:
        used = slots[slots >= 0]
        field[used // field.shape[1], used % field.shape[1]] = x[slots >= 0].to(field.dtype)

    def store(
        self, cache: Cache, slots: Tensor, x: Tensor, norm_params: NormParams | None, rotation: Rotation | None
    ) -> None:
        if norm_params:
            x = self.norm(x, norm_params.weight, norm_params.eps, norm_params.bias)
        self.rotate_query(x[:, None], rotation)
        if isinstance(cache, Scaled):
            values, scales = integer_cache.quantize(x, cache.values) if is_integer(cache) else quantize_fp8(x)
            self.write(cache.values, slots, values.float())
            self.write(cache.scales, slots, scales)
        else:
            self.write(cache, slots, x.float())

    def select(
        self,
        query: Tensor,
        weights: Tensor,
        keys: Cache,
        rows: Rows,
        first: int,
        k: int,
        rotation: Rotation | None = None,
    ) -> Selection:
        self.rotate_query(query, rotation)
        out = torch.zeros(len(query), k, dtype=torch.int32)
        for row, position in enumerate(rows.positions.tolist()):
            scores = _index_scores(query, weights, keys, rows, row, torch.arange(first, position + 1))
            out[row, : min(k, len(scores))] = first + _best(scores, k)
        return Selection(out)

    def pick_blocks(
        self, query: Tensor, weights: Tensor, keys: Cache, rows: Rows, block_size: int, num_blocks: int
    ) -> Tensor:
        out = torch.zeros(len(query), num_blocks, dtype=torch.int32)
        for row, position in enumerate(rows.positions.tolist()):
            newest = max(0, position // block_size)
            scores = _index_scores(query, weights, keys, rows, row, torch.arange(newest * block_size))
            earlier = _best(scores.view(newest, block_size).amax(1), num_blocks - 1).tolist()
            out[row, : len(earlier) + 1] = torch.tensor([*earlier, newest])
        return out

    def select_among(
        self, query: Tensor, weights: Tensor, keys: Cache, rows: Rows, among: Candidates, k: int
    ) -> Selection:
        size = among.block_size
        out = torch.zeros(len(query), k, dtype=torch.int32)
        for row, position in enumerate(rows.positions.tolist()):
            blocks = among.blocks[row, : position // size + 1]
            positions = (blocks[:, None] * size + torch.arange(size)).flatten()
            visible = positions[positions <= position]
            scores = _index_scores(query, weights, keys, rows, row, visible)
            out[row, : min(k, len(scores))] = visible[_best(scores, k)]
        return Selection(out)

    def expand_groups(self, selected: Tensor, rows: Rows, groups: TokenGroups) -> Selection:
        out = torch.zeros(len(selected), groups.selection_width(selected.shape[1]), dtype=torch.int32)
        for row, position in enumerate(rows.positions.tolist()):
            num_whole, num_left = divmod(position + 1 - groups.first, groups.size)
            starts = selected[row, :num_whole, None] * groups.size - groups.lead
            tail = torch.arange(position + 1 - num_left, position + 1)
            tokens = torch.cat([(starts + torch.arange(groups.size)).flatten(), tail])
            out[row, : len(tokens)] = tokens
        return Selection(out)

    def attend(
        self,
        query: tuple[Tensor, Tensor],
        cache: tuple[Cache, Cache],
        rows: Rows,
        first: int,
        selected: Tensor | None,
        scale: float,
        rotation: Rotation | None = None,
    ) -> Tensor:
        q_latent, q_rope = query
        latents, ropes = cache
        self.rotate_query(q_rope, rotation)
        out = []
        for row, position in enumerate(rows.positions.tolist()):
            visible = torch.arange(first, position + 1)
            if selected is not None:
                visible = selected[row, : len(visible)]
            latent, rope = (_gather(field, rows, row, visible) for field in cache)
            latent_scores = rounded_query(q_latent[row], latents) @ latent.T[: q_latent.shape[2]]
            scores = latent_scores + rounded_query(q_rope[row], ropes) @ rope.T
            weights = (scores * scale).softmax(-1)
            if isinstance(latents, Scaled) and is_integer(latents):
                weights = rounded_weights(weights, _gather(latents.scales, rows, row, visible)[:, 0])
            out.append(weights @ latent)
        return torch.stack(out).float()

    def attend_window(
        self, query: Tensor, window: Window, entries: Entries | None, rows: Rows, sinks: Tensor, scale: float
    ) -> Tensor:
        out = []
        for row in range(len(query)):
            keys = _keys_of_row(window, entries, rows, row)
            scores = torch.cat([rounded_query(query[row], window.ring[0]) @ keys.T * scale, sinks[:, None]], 1)
            weights = scores.softmax(-1)[:, :-1]
            if is_integer(window.ring[0]):
                window_scales = window._replace(ring=_scales_of(window.ring), fresh=_scales_of(window.fresh))
                entry_scales = entries._replace(cache=_scales_of(entries.cache)) if entries else None
                weights = rounded_weights(weights, _keys_of_row(window_scales, entry_scales, rows, row)[:, 0])
            out.append(weights @ keys)
        return torch.stack(out).float()

    def compress(self, x: Tensor, bias: Tensor, snapshots: Snapshots, positions: Tensor, starts: Tensor) -> Tensor:
        ratio = len(bias)
        overlap = snapshots.overlap
        out = torch.zeros(len(x), bias.shape[1] // overlap)
        states = torch.empty(len(x), snapshots.field.shape[2])
        before = self.read(snapshots.field, snapshots.previous_slots)
        empty = np.array([-np.inf, 0, 0], np.float32)[:, None].repeat(out.shape[1], 1)
        unfinished: list[np.ndarray] = []  # the earliest entry first
        for row, (position, start) in enumerate(zip(positions.tolist(), starts.tolist(), strict=True)):
            if position == start:
                unfinished = list(before[row].view(overlap, 3, -1).numpy()) if start else [empty] * overlap
            if position % ratio == 0:
                unfinished = [*unfinished[1:], empty]
            values, scores = x[row].view(2, overlap, -1)
            scores = scores + bias[position % ratio].view(overlap, -1)
            unfinished = list(map(_fold, unfinished, values.numpy()[::-1], scores.numpy()[::-1]))
            states[row] = torch.from_numpy(np.stack(unfinished)).flatten()
            if (position + 1) % ratio == 0:
                out[row] = torch.from_numpy(unfinished[0][2] / unfinished[0][1])
        self.write(snapshots.field, snapshots.slots, states)
        return out

    def delta_rule(
        self, inputs: DeltaInputs, weights: DeltaWeights, pages: DeltaPages, rows: Rows, spans: Spans
    ) -> Tensor:
        return reference_recurrence.delta_rule(inputs, weights, pages, rows, spans)

    def gate_heads(self, x: Tensor, logits: Tensor, norm_params: NormParams | None) -> Tensor:
        if norm_params:
            x = self.norm(x, norm_params.weight, norm_params.eps)
        return torch.stack([row.double().sigmoid() for row in logits]).mul(x.flatten(1)).float()

    def blend(self, vectors: Tensor, query: Tensor, eps: float) -> Tensor:
        out = []
        for row in vectors.double():
            scores = row @ query.double() * (row.square().mean(1) + eps).rsqrt()
            out.append(scores.softmax(0) @ row)
        return torch.stack(out).float()

    def collapse_streams(self, streams: Tensor, logits: Tensor, eps: float) -> Tensor:
        pairs = zip(logits.double(), streams.double(), strict=True)
        return torch.stack([(gates.sigmoid() + eps) @ row for gates, row in pairs]).float()

    def mix_streams(self, streams: Tensor, update: Tensor, logits: Tensor, iterations: int, eps: float) -> Tensor:
        out = []
        count = streams.shape[1]
        for row, added, gates in zip(streams.double(), update.double(), logits.double(), strict=True):
            mix = gates[count:].view(count, count).softmax(1).numpy() + eps
            for iteration in range(iterations):
                if iteration:
                    mix /= mix.sum(1, keepdims=True) + eps
                mix /= mix.sum(0) + eps
            out.append(2 * gates[:count, None].sigmoid() * added + torch.from_numpy(mix).T @ row)
        return torch.stack(out).float()

    def add_gated(self, streams: Tensor, keys: Tensor, value: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = []
        for row, row_keys, added in zip(streams.double(), keys.double(), value.double(), strict=True):
            mean_squares = (row.square().mean(1) + eps) * (row_keys.square().mean(1) + eps)
            match = (row * row_keys * weight).sum(1) / (mean_squares * row.shape[1]).sqrt()
            root = match.abs().clamp(min=LEAST_MATCH).sqrt()
            out.append(row + torch.where(match < 0, -root, root).sigmoid()[:, None] * added)
        return torch.stack(out).float()

    def sample(self, logits: Tensor, draws: SamplingInputs) -> Tensor:
        rows = zip(logits.double(), draws.filters.tolist(), draws.counters.tolist(), strict=True)
        return torch.stack([_sample(row, filters, counters) for row, filters, counters in rows]).int()

    def finite_rows(self, logits: Tensor) -> Tensor:
        return logits.isfinite().all(1).int()

    def log_softmax(self, logits: Tensor) -> Tensor:
        return torch.stack([row.double().log_softmax(0) for row in logits]).float()
