"""Launches the ops that read the paged cache: selection and attention."""

import torch
from torch import Tensor

from kvbaton.kernels.cpu import attention, blocks, index, window
from kvbaton.kernels.cpu.launch import NO_FLOATS, NO_INTS, Launcher
from kvbaton.kernels.cpu.score_chunks import score_chunks
from kvbaton.kernels.cpu.simd import LANES
from kvbaton.kernels.operands import FP8_BLOCK, Cache, Candidates, Entries, Rows, Scaled, Selection, Window
from kvbaton.rounding import cdiv, round_up

_ATTENTION_TASKS = 8  # for each thread, before a task takes more than one row
_QUERIES_AT_ONCE = 144  # in a task of attention, so that they and their sums stay in the L2 cache


def values_and_scales(cache: Cache) -> tuple[Tensor, Tensor]:
    return cache if isinstance(cache, Scaled) else (cache, NO_FLOATS)


class PagedOps:
    """The queries have been rotated already. Attention multiplies in `dtype`."""

    def __init__(self, launcher: Launcher, dtype: torch.dtype) -> None:
        self._launcher = launcher
        self._operand = torch.empty(0, dtype=dtype)

    def select(self, query: Tensor, weights: Tensor, keys: Cache, rows: Rows, first: int, k: int) -> Selection:
        launcher = self._launcher
        count, heads, width = query.shape
        key_values, key_scales = values_and_scales(keys)
        selected = launcher.empty(count, k, dtype=torch.int32)
        for part, scores in score_chunks(launcher, count, rows.context):
            own_rows = rows.only(part)
            score_bounds = launcher.empty(len(scores))
            longest = NO_FLOATS
            scored = query[part], weights[part]
            if index.screens(heads):
                longest = launcher.empty(len(scores), cdiv(rows.context, index.KEYS))
                scored = self._round_queries(*scored, score_bounds)
            self.score(scores, *scored, keys, own_rows, first, k, longest=longest)
            args = index.TopKArgs(
                selected=selected[part],
                scores=scores,
                longest=longest,
                score_bounds=score_bounds,
                query=query[part],
                weights=weights[part],
                keys=key_values,
                scales=key_scales,
                positions=own_rows.positions,
                sequences=own_rows.sequences,
                tables=rows.tables,
                first=first,
            )
            launcher.launch(index.top_k, len(scores), args, index.scratch_floats(heads, width, rows.context))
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
        longest: Tensor = NO_FLOATS,
    ) -> None:
        """Fills a buffer from `score_chunks`, but for the rows that see at most `k` keys. `longest` makes it screen."""
        count, heads, _ = query.shape
        key_values, key_scales = values_and_scales(keys)
        args = index.ScoreArgs(
            scores=scores,
            longest=longest,
            query=query,
            weights=weights,
            keys=key_values,
            scales=key_scales,
            positions=rows.positions,
            sequences=rows.sequences,
            tables=rows.tables,
            first=first,
            k=k,
            candidates=among.blocks if among else NO_INTS,
            block_size=among.block_size if among else 1,
        )
        tasks = cdiv(count, index.ROWS) * cdiv(scores.shape[1], index.KEYS)
        self._launcher.launch(index.index_scores, tasks, args, index.scratch_floats(heads, key_values.shape[2], 0))

    def _round_queries(self, query: Tensor, weights: Tensor, score_bounds: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the query and the weights for screening."""
        count, heads, width = query.shape
        rounded = self._launcher.empty(count, heads, round_up(width, 2 * LANES), dtype=torch.int16)
        factors = self._launcher.empty(count, heads)
        args = index.RoundQueriesArgs(
            rounded=rounded, factors=factors, score_bounds=score_bounds, query=query, weights=weights
        )
        self._launcher.launch(index.round_queries, count, args)
        return rounded, factors

    def _heads_per_task(self, rows: int, heads: int) -> int:
        """A task gets whole vectors of heads, and all of them if the rows alone keep the threads busy."""
        tasks_per_row = cdiv(self._launcher.threads, rows)
        return min(heads, round_up(cdiv(heads, tasks_per_row), LANES))

    def attend(
        self,
        query: tuple[Tensor, Tensor],
        cache: tuple[Cache, Cache],
        rows: Rows,
        first: int,
        selected: Tensor | None,
        scale: float,
    ) -> Tensor:
        launcher = self._launcher
        q_latent, q_rope = query
        latent_cache, ropes = cache
        assert isinstance(ropes, Tensor), "only an integer cache scales its RoPE keys"
        latents, scales = values_and_scales(latent_cache)
        count, heads, rope_width = q_rope.shape
        latent_width = latents.shape[2]
        out = launcher.empty(count, heads, latent_width)

        heads_per_task = self._heads_per_task(count, heads)
        most_rows = _QUERIES_AT_ONCE // heads_per_task
        rows_per_task = max(1, min(most_rows, count // (_ATTENTION_TASKS * launcher.threads)))
        tasks = cdiv(count, rows_per_task) * cdiv(heads, heads_per_task)
        scratch = attention.scratch_floats(rows_per_task, heads_per_task, rope_width, latent_width)
        scores = NO_FLOATS
        parts_by_phase = {attention.WHOLE: 1}
        threads_per_task = launcher.threads // tasks
        if threads_per_task > 1:
            num_keys = rows.context if selected is None else selected.shape[1]
            scores = launcher.empty(tasks, cdiv(num_keys, blocks.KEYS), blocks.scores_floats(heads_per_task))
            parts_by_phase = {
                attention.ONLY_SCORES: threads_per_task,
                attention.ONLY_VALUES: min(threads_per_task, cdiv(latent_width, FP8_BLOCK)),
            }

        for phase, parts in parts_by_phase.items():
            args = attention.AttendArgs(
                out=out,
                q_latent=q_latent,
                q_rope=q_rope,
                scores=scores,
                operand=self._operand,
                latents=latents,
                scales=scales,
                ropes=ropes,
                positions=rows.positions,
                sequences=rows.sequences,
                tables=rows.tables,
                selected=NO_INTS if selected is None else selected,
                first=first,
                rows_per_task=rows_per_task,
                heads_per_task=heads_per_task,
                phase=phase,
                parts=parts,
                scale=scale,
            )
            launcher.launch(attention.attend, tasks * parts, args, scratch)
        return out

    def attend_window(
        self, query: Tensor, keys: Window, entries: Entries | None, rows: Rows, sinks: Tensor, scale: float
    ) -> Tensor:
        count, heads, width = query.shape
        out = self._launcher.empty(count, heads, width)
        ring_cache, ring_ropes = keys.ring
        fresh_cache, fresh_ropes = keys.fresh
        entry_cache, entry_ropes = entries.cache if entries else keys.ring  # a stand-in, for its types
        ring_latents, ring_scales = values_and_scales(ring_cache)
        fresh_latents, fresh_scales = values_and_scales(fresh_cache)
        entry_latents, entry_scales = values_and_scales(entry_cache)
        heads_per_task = self._heads_per_task(count, heads)
        args = window.WindowArgs(
            out=out,
            query=query,
            sinks=sinks,
            ring_latents=ring_latents,
            ring_scales=ring_scales,
            ring_ropes=ring_ropes,
            fresh_latents=fresh_latents,
            fresh_scales=fresh_scales,
            fresh_ropes=fresh_ropes,
            entry_latents=entry_latents,
            entry_scales=entry_scales,
            entry_ropes=entry_ropes,
            positions=rows.positions,
            sequences=rows.sequences,
            tables=rows.tables,
            starts=keys.starts,
            last_entries=entries.last[None] if entries else NO_INTS,
            selected=NO_INTS if entries is None or entries.selected is None else entries.selected,
            operand=self._operand,
            window_size=keys.size,
            first=keys.first,
            page_size=keys.page_size,
            heads_per_task=heads_per_task,
            scale=scale,
        )
        tasks = count * cdiv(heads, heads_per_task)
        self._launcher.launch(window.attend_window, tasks, args, window.scratch_floats(heads_per_task, width))
        return out
