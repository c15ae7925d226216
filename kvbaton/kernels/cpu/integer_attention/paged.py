"""Launches the ops that read or write an integer cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.kernels.cpu.integer_attention import attend, codes, index, softmax
from kvbaton.kernels.cpu.integer_attention.quads import QUAD
from kvbaton.kernels.cpu.integer_attention.tiles import STEP_BYTES
from kvbaton.kernels.cpu.launch import NO_FLOATS, NO_INTS, Launcher
from kvbaton.kernels.cpu.score_chunks import score_chunks
from kvbaton.kernels.cpu.simd import LANES
from kvbaton.kernels.integer_cache import largest_code
from kvbaton.kernels.operands import INTEGER_STRIP, Cache, Candidates, Entries, Rows, Scaled, Selection, Window
from kvbaton.rounding import cdiv, round_up

_MOST_QUADS = 16  # of heads in a task, so that their sums stay in the L2 cache
_FEWEST_QUADS = 4  # of heads, among which it pays to share the reading of a key
_TASKS_PER_THREAD = 4  # with fewer, the threads share each row's keys
_MOST_STATE_FLOATS = 1 << 23  # for that sharing
_SHARES_PER_THREAD = 16  # of keys, so that the threads end together


class _Query(NamedTuple):
    codes: Tensor
    factors: Tensor
    unrounded: Tensor


class _Keys(NamedTuple):
    """Says which keys in the pages each row sees, as `AttendArgs` does."""

    latents: Scaled
    ropes: Scaled
    first: int
    last: Tensor | None
    selected: Tensor | None


# These stand for absent arguments. They have the types of present ones, so one compiled kernel does for all.
_NO_LATENTS = Scaled(NO_INTS.to(torch.int8), NO_FLOATS)
_NO_ROPES = Scaled(NO_INTS.to(torch.int16), NO_FLOATS)


def _checked(cache: Cache) -> Scaled:
    """The kernels read and write a slot's padding too."""
    assert isinstance(cache, Scaled), "a layer's fields are all integers, or none is"
    values = cache.values
    assert values.stride(1) * values.itemsize >= round_up(values.shape[2] * values.itemsize, INTEGER_STRIP)
    return cache


class IntegerPagedOps:
    """The keys have been normed, and the keys and the queries have been rotated."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def write(self, cache: Cache, slots: Tensor, x: Tensor) -> None:
        field, scales = _checked(cache)
        width = field.shape[2]
        largest = largest_code(field.dtype, width)
        args = codes.WriteCodesArgs(x=x, slots=slots, field=field, scales=scales, largest=largest)
        self._launcher.launch_rows(codes.write_codes, len(x), args, codes.scratch_floats(width))

    def _round(self, query: Tensor, keys: Tensor, scale: float, weights: Tensor = NO_FLOATS) -> _Query:
        """Rounds a query as those keys were rounded."""
        count, heads, query_width = query.shape
        dtype, width = keys.dtype, keys.shape[-1]
        if not query_width:
            return _Query(NO_INTS.to(dtype), NO_FLOATS, NO_FLOATS)
        quads = cdiv(heads, QUAD)
        steps = cdiv(width * dtype.itemsize, STEP_BYTES)
        rounded = _Query(
            codes=self._launcher.empty(count, quads, steps * LANES).view(dtype),
            factors=self._launcher.empty(count, quads, LANES),
            unrounded=self._launcher.empty(count, quads, LANES) if query_width > width else NO_FLOATS,
        )
        args = codes.QueryCodesArgs(
            codes=rounded.codes,
            factors=rounded.factors,
            unrounded=rounded.unrounded,
            query=query,
            weights=weights,
            scale=float(scale),
            largest=largest_code(dtype, width),
        )
        self._launcher.launch_rows(codes.query_codes, count, args, codes.scratch_floats(width))
        return rounded

    def select(self, query: Tensor, weights: Tensor, keys: Cache, rows: Rows, first: int, k: int) -> Selection:
        selected = self._launcher.empty(len(query), k, dtype=torch.int32)
        for part, scores in score_chunks(self._launcher, len(query), rows.context):
            own_rows = rows.only(part)
            self.score(scores, query[part], weights[part], keys, own_rows, first, k)
            args = index.TopKArgs(selected=selected[part], scores=scores, positions=own_rows.positions, first=first)
            self._launcher.launch(index.top_k, len(scores), args)
        return Selection(selected)

    def score(
        self,
        scores: Tensor,
        query: Tensor,
        weights: Tensor,
        keys: Cache,
        rows: Rows,
        first: int,
        k: int,
        among: Candidates | None = None,
    ) -> None:
        """Fills a buffer from `score_chunks`, but for the rows that see at most `k` keys."""
        key_codes, key_scales = _checked(keys)
        rounded = self._round(query, key_codes, 1.0, weights)
        row_blocks = cdiv(len(query), index.ROWS)
        wanted_shares = cdiv(_SHARES_PER_THREAD * self._launcher.threads, row_blocks)
        args = index.ScoreArgs(
            scores=scores,
            query=rounded.codes,
            factors=rounded.factors,
            unrounded=rounded.unrounded,
            heads=query.shape[1],
            keys=key_codes,
            scales=key_scales,
            positions=rows.positions,
            sequences=rows.sequences,
            tables=rows.tables,
            first=first,
            k=k,
            shares=min(wanted_shares, cdiv(rows.context, index.PANEL_KEYS)),
            candidates=among.blocks if among else NO_INTS,
            block_size=among.block_size if among else 1,
        )
        scratch = index.scratch_floats(key_codes.shape[2])
        self._launcher.launch(index.index_scores, row_blocks * args.shares, args, scratch)

    def attend(
        self,
        query: tuple[Tensor, Tensor],
        cache: tuple[Cache, Cache],
        rows: Rows,
        first: int,
        selected: Tensor | None,
        scale: float,
    ) -> Tensor:
        latents, ropes = map(_checked, cache)
        keys = _Keys(latents, ropes, first, rows.positions, selected)
        return self._attend(query, keys, None, rows, NO_FLOATS, scale)

    def attend_window(
        self, query: Tensor, window: Window, entries: Entries | None, rows: Rows, sinks: Tensor, scale: float
    ) -> Tensor:
        """Each key is one vector of int8, so its RoPE part has a width of 0."""
        keys = _Keys(_NO_LATENTS, _NO_ROPES, first=0, last=None, selected=None)
        if entries:
            keys = keys._replace(latents=_checked(entries.cache[0]), last=entries.last, selected=entries.selected)
        return self._attend((query, query[..., :0]), keys, window, rows, sinks[None], scale)

    def _share_out(self, count: int, quads: int, segments: int, width: int) -> tuple[int, int]:
        """Returns the quads of heads in a task, and the segments of a row that tasks may share, or 1."""
        threads = self._launcher.threads
        tasks_per_row = cdiv(threads, count)
        parts = max(cdiv(quads, _MOST_QUADS), min(tasks_per_row, quads // _FEWEST_QUADS))
        is_few = threads > 1 and count * parts < _TASKS_PER_THREAD * threads
        fits = count * segments * quads * softmax.state_floats(width) <= _MOST_STATE_FLOATS
        if segments > 1 and is_few and fits:
            return cdiv(quads, parts), segments
        return cdiv(quads, max(parts, tasks_per_row)), 1

    def _attend(
        self, query: tuple[Tensor, Tensor], keys: _Keys, window: Window | None, rows: Rows, sinks: Tensor, scale: float
    ) -> Tensor:
        launcher = self._launcher
        ring = _checked(window.ring[0]) if window else _NO_LATENTS
        fresh = _checked(window.fresh[0]) if window else _NO_LATENTS
        latents = (ring if window else keys.latents).values
        q_latent = self._round(query[0], latents, scale)
        q_rope = self._round(query[1], keys.ropes.values, scale)
        count, heads, _ = query[0].shape
        width = latents.shape[2]
        quads = cdiv(heads, QUAD)
        segments = attend.count_segments(_most_keys(keys, window, rows))
        quads_per_task, segments = self._share_out(count, quads, segments, width)
        is_split = segments > 1
        args = attend.AttendArgs(
            out=launcher.empty(count, heads, width),
            states=launcher.empty(count * segments, quads, softmax.state_floats(width)) if is_split else NO_FLOATS,
            q_latent=q_latent.codes,
            q_latent_factors=q_latent.factors,
            q_rope=q_rope.codes,
            q_rope_factors=q_rope.factors,
            sinks=sinks,
            latents=keys.latents.values,
            latent_scales=keys.latents.scales,
            ropes=keys.ropes.values,
            rope_scales=keys.ropes.scales,
            first=keys.first,
            last=NO_INTS if keys.last is None else keys.last[None],
            selected=NO_INTS if keys.selected is None else keys.selected,
            ring=ring.values,
            ring_scales=ring.scales,
            fresh=fresh.values,
            fresh_scales=fresh.scales,
            starts=window.starts if window else rows.positions,
            window_size=window.size if window else 0,
            window_first=window.first if window else 0,
            page_size=window.page_size if window else 0,
            positions=rows.positions,
            sequences=rows.sequences,
            tables=rows.tables,
            quads_per_task=quads_per_task,
            phase=attend.SEGMENTS if is_split else attend.WHOLE,
            segments=segments,
            shares=min(segments, _SHARES_PER_THREAD * launcher.threads),
        )
        scratch = attend.scratch_floats(quads_per_task, width)
        launcher.launch(attend.attend, count * cdiv(quads, quads_per_task) * args.shares, args, scratch)
        if is_split:
            merging = args._replace(phase=attend.MERGE, quads_per_task=1, shares=1)
            launcher.launch(attend.attend, count * quads, merging, scratch)
        return args.out


def _most_keys(keys: _Keys, window: Window | None, rows: Rows) -> int:
    """Returns a bound on the keys of any row."""
    in_window = window.size if window else 0
    if keys.last is None:
        return in_window
    if keys.selected is not None:
        return in_window + keys.selected.shape[1]
    if window:  # a page has fewer entries than tokens
        return in_window + cdiv(rows.context * keys.latents.values.shape[1], window.page_size)
    return rows.context
