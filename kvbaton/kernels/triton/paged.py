"""Launches the ops that read the paged cache, whose kernels are in `index.py` and the two of attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvbaton.kernels.operands import FP8_BLOCK, Cache, Entries, Rotation, Rows, Scaled, Selection, Window
from kvbaton.kernels.triton import attention, dense_attention, index
from kvbaton.kernels.triton.common import tl
from kvbaton.kernels.triton.keys import KeyColumns
from kvbaton.kernels.triton.launch import NUM_COUNTERS, Launcher, constants, rope_of, scaled_view, values_of, view
from kvbaton.kernels.triton.tiling import SCRATCH_BYTES, power_of_two
from kvbaton.rounding import cdiv, round_up

_MOST_SUMS = 32768  # that a program of attention keeps in registers
_ATTENTION_COLUMNS = 64  # in one matmul. Wider blocks of keys take more instructions to rearrange
_MOST_PROGRAMS = 65535  # in a grid's second dimension


def key_columns(field: Tensor, least: int = 16, most: int = FP8_BLOCK) -> KeyColumns:
    width = field.shape[2]
    is_padded = field.stride(1) == round_up(width, 16)
    readable = field.stride(1) if is_padded else width
    block = min(most, power_of_two(width, least))
    return KeyColumns(**constants(WIDTH=width, READABLE=readable, BLOCK=block))


def _key_cache(cache: tuple[Cache, Tensor]) -> attention.KeyCache:
    latents, ropes = cache
    return attention.KeyCache(latents=scaled_view(latents), ropes=view(ropes))


def _tournament_width(context: int, k: int, nodes: int, fan_in: int) -> int:
    """Returns the room that a row needs for its scores, and for the winners of each round of `top_k`."""
    width = round_up(context, 16) + 16
    while nodes > 1:
        width += round_up(nodes * k, 16)
        nodes = cdiv(nodes, fan_in)
    return width


class PagedOps:
    """Multiplies on tensor cores if `on_tensor_cores` is set, and otherwise in float32."""

    def __init__(self, launch: Launcher, on_tensor_cores: bool) -> None:
        self._launch = launch
        self._on_tensor_cores = on_tensor_cores

    def _dot_type(self, cache: Cache, for_fp8: Any) -> Any:
        if not self._on_tensor_cores or values_of(cache).dtype == torch.float32:
            return tl.float32
        return for_fp8 if isinstance(cache, Scaled) else tl.bfloat16

    def score(
        self,
        scores: Tensor,
        query: Tensor,
        weights: Tensor,
        keys: Cache,
        rows: Rows,
        first: int,
        k: int,
        rotation: Rotation | None = None,
    ) -> None:
        count, heads, _ = query.shape
        tiling = self._launch.tiling
        field = values_of(keys)
        plan = self.index_plan(keys, heads)
        programs = min(cdiv(rows.context, 2 * plan.KEYS.value), cdiv(tiling.index_programs, count))
        self._launch(
            index.index_scores,
            (count, programs),
            scores=scores,
            query=query,
            weights=weights,
            rope=rope_of(rotation),
            cache=scaled_view(keys),
            positions=rows.positions,
            sequences=rows.sequences,
            tables=rows.tables,
            rows=count,
            first=first,
            k=k,
            PAGE=field.shape[1],
            columns=key_columns(field, least=32),
            plan=plan,
            num_warps=self.index_warps(heads),
        )

    def index_warps(self, heads: int) -> int:
        return self._launch.tiling.index_warps if heads > 16 else 4

    def index_plan(self, keys: Cache, heads: int) -> index.IndexPlan:
        tiling = self._launch.tiling
        field = values_of(keys)
        dot = self._dot_type(keys, for_fp8=tl.float8e4nv)
        key_bytes = field.shape[2] * field.itemsize
        num_keys = tiling.index_keys
        while num_keys > 16 and num_keys * key_bytes > self._launch.card.shared_bytes // 3:
            num_keys //= 2
        return index.IndexPlan(
            **constants(
                DOT=dot,
                HEADS=heads,
                HEAD_TILE=power_of_two(heads),
                ROWS=1 if dot == tl.float32 else tiling.index_rows,
                KEYS=num_keys,
                STAGES=tiling.index_stages,
            )
        )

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
        def score(scores: Tensor, part: slice) -> None:
            self.score(scores, query[part], weights[part], keys, rows.only(part), first, k, rotation)

        return Selection(self.top_k(score, rows, first, k, page_size=values_of(keys).shape[1]))

    def top_k(
        self,
        score: Callable[[Tensor, slice], None],
        rows: Rows,
        first: int,
        k: int,
        page_size: int,
        scratch_per_row: int = 0,
    ) -> Tensor:
        """Returns the slots of each row's best `k` positions.

        `score` fills in the scores of a range of the rows, and may allocate `scratch_per_row` bytes for each.
        """
        launch = self._launch
        num_rows = len(rows.positions)
        tile = max(launch.tiling.top_k_tile, 4 * power_of_two(k, 1))
        fan_in = tile // power_of_two(k, 1)
        nodes = cdiv(rows.context, fan_in * k)
        width = _tournament_width(rows.context, k, nodes, fan_in)
        selected = launch.empty(num_rows, k, dtype=torch.int32)
        most_rows = min(SCRATCH_BYTES // (8 * width + scratch_per_row), NUM_COUNTERS // nodes)
        rows_at_once = max(1, most_rows // 16) * 16  # so that every slice is aligned alike
        for start in range(0, num_rows, rows_at_once):
            part = slice(start, start + rows_at_once)
            own_rows = rows.only(part)
            count = len(own_rows.positions)
            scores = launch.empty(count, width)
            indices = launch.empty(count, width, dtype=torch.int32)
            score(scores, part)
            launch(
                index.top_k,
                (count, nodes),
                selected=selected[part].flatten(),
                scores=scores,
                indices=indices,
                counters=launch.counters(count * nodes),
                positions=own_rows.positions,
                sequences=own_rows.sequences,
                tables=rows.tables,
                first=first,
                num_counters=nodes,
                page_size=page_size,
                K=k,
                FAN_IN=fan_in,
                TILE=tile,
                num_warps=16,
            )
        return selected

    def _selection(self, selected: Tensor | None) -> tuple[Tensor, int]:
        """Returns the slots and their number for each row.

        A number of 0 stands for no selection, so that the same machine code runs either way.
        """
        if selected is None:
            return self._launch.empty(1, dtype=torch.int32), 0
        return selected.flatten(), selected.shape[1]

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
        slots, k = self._selection(selected)
        keys = {"most_keys": k or rows.context, "first": first, "selected": slots, "k": k}
        return self._run_mla(attention.attend, query, cache, rows, rotation, scale=scale, **keys)

    def attend_to_all(
        self,
        query: tuple[Tensor, Tensor],
        cache: tuple[Cache, Cache],
        rows: Rows,
        first: int,
        scale: float,
        rotation: Rotation | None = None,
    ) -> Tensor:
        count, heads, _ = query[1].shape
        if 2 * heads > self._most_lines(cache[0]):  # a tile has no room for a second row
            return self.attend(query, cache, rows, first, None, scale, rotation)
        keys = {"most_keys": rows.context, "first": first, "rows": count}
        return self._run_mla(dense_attention.attend_to_all, query, cache, rows, rotation, scale=scale, **keys)

    def _run_mla(
        self,
        kernel: Any,
        query: tuple[Tensor, Tensor],
        cache: tuple[Cache, Cache],
        rows: Rows,
        rotation: Rotation | None,
        /,
        **arguments: Any,
    ) -> Tensor:
        q_latent, q_rope = query
        latents, ropes = cache
        assert isinstance(ropes, Tensor), "only an integer cache scales its RoPE keys"
        fields = latents, ropes
        count, heads, _ = q_rope.shape
        _, page_size, latent_width = values_of(latents).shape
        out = self._launch.empty(count, heads, latent_width)
        self._run_attention(
            kernel,
            out,
            fields,
            q_latent=q_latent if q_latent.shape[2] else None,
            q_rope=q_rope,
            rope=rope_of(rotation),
            cache=_key_cache(fields),
            positions=rows.positions,
            sequences=rows.sequences,
            tables=rows.tables,
            PAGE=page_size,
            **arguments,
        )
        return out

    def attend_window(
        self, query: Tensor, window: Window, entries: Entries | None, rows: Rows, sinks: Tensor, scale: float
    ) -> Tensor:
        ring_latents, ring_ropes = window.ring
        _, ring_slots, latent_width = values_of(ring_latents).shape
        q_latent, q_rope = query.split([latent_width, ring_ropes.shape[2]], 2)
        out = self._launch.empty(*query.shape)
        entry_cache = entries.cache if entries else window.ring  # a stand-in, for its types
        _, entry_ropes = entry_cache
        entry_slots = entry_ropes.shape[1]
        slots, k = self._selection(entries.selected if entries else None)
        most_keys = window.size
        if entries:
            most_keys += k or rows.context * entry_slots // window.page_size
        self._run_attention(
            attention.attend_window,
            out,
            window.fresh,
            most_keys=most_keys,
            q_latent=q_latent,
            q_rope=q_rope,
            ring=_key_cache(window.ring),
            fresh=_key_cache(window.fresh),
            entries=_key_cache(entry_cache),
            positions=rows.positions,
            sequences=rows.sequences,
            tables=rows.tables,
            starts=window.starts,
            last=entries.last if entries else None,
            selected=slots,
            k=k,
            sinks=sinks,
            first=window.first,
            scale=scale,
            WINDOW=window.size,
            PAGE=window.page_size,
            RING_SLOTS=ring_slots,
            ENTRY_SLOTS=entry_slots,
        )
        return out

    def _run_attention(
        self, kernel: Any, out: Tensor, fields: tuple[Cache, Tensor], *, most_keys: int, **arguments: Any
    ) -> None:
        """Runs a kernel in the form that suits the batch. `fields` gives the keys' types and widths."""
        launch = self._launch
        count, heads, width = out.shape
        latents, ropes = fields
        lines = self._most_lines(latents) if kernel is dense_attention.attend_to_all else heads
        plan, warps = self._attention_plan(latents, lines, ropes_are_values=kernel is attention.attend_window)
        tiles = count * cdiv(heads, plan.HEADS.value)
        programs = 1  # for each tile of heads
        if tiles <= launch.tiling.most_split_rows:
            segments = cdiv(most_keys, plan.KEYS.value)
            fitting = max(1, SCRATCH_BYTES // 2 // out.nbytes)
            programs = min(segments, fitting, _MOST_PROGRAMS)
        num_softmaxes = count * programs * heads if programs > 1 else 1
        softmaxes = attention.Softmaxes(
            num_used=launch.empty(count, dtype=torch.int32),
            mixed=launch.empty(num_softmaxes * width),
            totals=launch.empty(num_softmaxes * 2),
        )
        launch(
            kernel,
            (tiles, programs),
            out=out.flatten(),
            softmaxes=softmaxes,
            **arguments,
            heads=heads,
            latent_columns=key_columns(values_of(latents), most=_ATTENTION_COLUMNS),
            rope_columns=key_columns(ropes, most=_ATTENTION_COLUMNS),
            plan=plan,
            num_warps=warps,
            maxnreg=launch.tiling.attention_registers,
        )
        if programs > 1:
            launch(
                attention.merge,
                (count * heads, cdiv(width, FP8_BLOCK)),
                out=out.flatten(),
                softmaxes=softmaxes,
                programs=programs,
                heads=heads,
                WIDTH=width,
                COLUMNS=FP8_BLOCK,
                num_warps=1,
            )

    def _most_lines(self, latents: Cache) -> int:
        """Returns how many heads a program can attend with, of one row or of several."""
        if self._dot_type(latents, for_fp8=tl.float16) == tl.float32:
            return 16
        value_width = round_up(values_of(latents).shape[2], FP8_BLOCK)
        lines = self._launch.tiling.attention_heads
        while lines > 16 and lines * value_width > _MOST_SUMS:
            lines //= 2
        return lines

    def _attention_plan(
        self, latents: Cache, heads: int, ropes_are_values: bool
    ) -> tuple[attention.AttentionPlan, int]:
        """Returns a plan and its number of warps, which follow the model's shape alone."""
        tiling = self._launch.tiling
        # float16 holds FP8 keys exactly, and takes a quarter of the instructions.
        dot = self._dot_type(latents, for_fp8=tl.float16)
        if dot == tl.float32:
            return attention.AttentionPlan(**constants(DOT=dot, ROPE_DOT=dot, HEADS=16, KEYS=16, STAGES=1)), 8
        head_tile = min(self._most_lines(latents), power_of_two(heads))
        plan = attention.AttentionPlan(
            **constants(
                DOT=dot,
                ROPE_DOT=dot if ropes_are_values else tl.bfloat16,
                HEADS=head_tile,
                KEYS=tiling.attention_keys,
                STAGES=tiling.attention_stages,
            )
        )
        if head_tile > 16:
            return plan, 8
        return plan, tiling.window_warps if ropes_are_values else tiling.attention_warps
