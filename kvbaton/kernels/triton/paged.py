"""The host's side of `index.py` and `attention.py`."""

from typing import Any

import torch
from torch import Tensor

from kvbaton.kernels.ops import FP8_BLOCK, Cache, Entries, Rotation, Rows, Scaled, Selection, Window
from kvbaton.kernels.triton import attention, index
from kvbaton.kernels.triton.common import tl
from kvbaton.kernels.triton.keys import Columns
from kvbaton.kernels.triton.launch import NUM_COUNTERS, Launcher, constants, quantized, rope_of, values_of, view
from kvbaton.kernels.triton.tiling import SCRATCH_BYTES, power_of_two
from kvbaton.rounding import cdiv, round_up

_MOST_SUMS = 32768  # that a program of attention keeps in registers
_ATTENTION_COLUMNS = 64  # in one product. Wider blocks of keys take more instructions to rearrange
_MOST_PROGRAMS = 65535  # in a grid's second dimension


def _columns(field: Tensor, least: int = 16, most: int = FP8_BLOCK) -> Columns:
    width = field.shape[2]
    readable = field.stride(1) if field.stride(1) == round_up(width, 16) else width
    return Columns(*constants(width, readable, min(most, power_of_two(width, least))))


def _cached(cache: tuple[Cache, Tensor]) -> attention.Cached:
    return attention.Cached(quantized(cache[0]), view(cache[1]))


class PagedOps:
    """With `narrow`, they run on tensor cores."""

    def __init__(self, launch: Launcher, narrow: bool) -> None:
        self._launch = launch
        self._narrow = narrow

    def _dot(self, cache: Cache, for_fp8: Any) -> Any:
        if not self._narrow or values_of(cache).dtype == torch.float32:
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
        (count, heads, _), tiling, field = query.shape, self._launch.tiling, values_of(keys)
        plan, warps = self._index_plan(keys, heads)
        programs = min(cdiv(rows.context, 2 * plan.KEYS.value), cdiv(tiling.index_programs, count))
        inputs = (query, weights, rope_of(rotation), quantized(keys), *rows[:3], count, first, k, field.shape[1])
        columns = _columns(field, least=32)
        self._launch(index.index_scores, (count, programs), scores, *inputs, columns, plan, num_warps=warps)

    def _index_plan(self, keys: Cache, heads: int) -> tuple[index.Plan, int]:
        """With its number of warps."""
        tiling, field, dot = self._launch.tiling, values_of(keys), self._dot(keys, for_fp8=tl.float8e4nv)
        shared_rows = 1 if dot == tl.float32 else tiling.index_rows
        num_keys = tiling.index_keys
        while num_keys > 16 and num_keys * field.shape[2] * field.itemsize > self._launch.card.shared_bytes // 3:
            num_keys //= 2
        plan = index.Plan(*constants(dot, heads, power_of_two(heads), shared_rows, num_keys, tiling.index_stages))
        return plan, tiling.index_warps if heads > 16 else 4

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
        launch, page_size = self._launch, values_of(keys).shape[1]
        tile = max(launch.tiling.top_k_tile, 4 * power_of_two(k, 1))
        fan_in = tile // power_of_two(k, 1)
        nodes = cdiv(rows.context, fan_in * k)
        width, contestants = round_up(rows.context, 16) + 16, nodes
        while contestants > 1:  # room for each round's winners
            width, contestants = width + round_up(contestants * k, 16), cdiv(contestants, fan_in)
        selected = launch.empty(len(query), k, dtype=torch.int32)
        step = max(1, min(SCRATCH_BYTES // (8 * width), NUM_COUNTERS // nodes) // 16) * 16  # so that all align alike
        for start in range(0, len(query), step):
            part = slice(start, start + step)
            some, count = rows.only(part), len(query[part])
            scores, numbers = launch.empty(count, width), launch.empty(count, width, dtype=torch.int32)
            self.score(scores, query[part], weights[part], keys, some, first, k, rotation)
            inputs = (scores, numbers, launch.counters(count * nodes), *some[:3], first, nodes)
            shape = (k, page_size, fan_in, tile)
            launch(index.top_k, (count, nodes), selected[part].flatten(), *inputs, *shape, num_warps=16)
        return Selection(selected)

    def _selection(self, selected: Tensor | None) -> tuple[Tensor, int]:
        """A width of 0 stands for no selection, so that the same code runs either way."""
        if selected is None:
            return self._launch.empty(1, dtype=torch.int32), 0
        return selected.flatten(), selected.shape[1]

    def attend(
        self,
        query: tuple[Tensor, Tensor],
        cache: tuple[Cache, Tensor],
        rows: Rows,
        first: int,
        selected: Tensor | None,
        scale: float,
        rotation: Rotation | None = None,
    ) -> Tensor:
        (count, heads, _), latents = query[1].shape, values_of(cache[0])
        out = self._launch.empty(count, heads, latents.shape[2])
        queries = (query[0] if query[0].shape[2] else None, query[1], rope_of(rotation))
        where = (_cached(cache), *rows[:3], *self._selection(selected), first)
        most_keys = rows.context if selected is None else selected.shape[1]
        self._fold(attention.attend, out, cache, most_keys, *queries, *where, scale, heads, latents.shape[1])
        return out

    def attend_window(
        self, query: Tensor, window: Window, entries: Entries | None, rows: Rows, sinks: Tensor, scale: float
    ) -> Tensor:
        (_, heads, width), (_, ring_slots, latent) = query.shape, values_of(window.ring[0]).shape
        out, history = self._launch.empty(*query.shape), entries.cache if entries else window.ring
        last, selected = (entries.last, entries.selected) if entries else (None, None)
        entry_slots, most_keys = history[1].shape[1], window.size
        if entries:
            most_keys += rows.context * entry_slots // window.page_size if selected is None else selected.shape[1]
        caches = map(_cached, (window.ring, window.fresh, history))
        where = (*caches, *rows[:3], window.starts, last, *self._selection(selected), sinks, window.first)
        paging = (window.size, window.page_size, ring_slots, entry_slots)
        arguments = (*query.split([latent, width - latent], 2), *where, scale, heads, *paging)
        self._fold(attention.attend_window, out, window.fresh, most_keys, *arguments)
        return out

    def _fold(self, kernel: Any, out: Tensor, cache: tuple[Cache, Tensor], most_keys: int, *arguments: Any) -> None:
        """Runs that kernel in the form that suits the batch."""
        launch, (count, heads, width) = self._launch, out.shape
        plan, warps = self._attention_plan(cache[0], heads, ropes_are_values=kernel is attention.attend_window)
        columns = [_columns(field, most=_ATTENTION_COLUMNS) for field in (values_of(cache[0]), cache[1])]
        tiles, programs = count * cdiv(heads, plan.HEADS.value), 1
        if tiles <= launch.tiling.most_split_rows:
            programs = min(cdiv(most_keys, plan.KEYS.value), max(1, SCRATCH_BYTES // 2 // out.nbytes), _MOST_PROGRAMS)
        lines = count * programs * heads if programs > 1 else 1
        num_used = launch.empty(count, dtype=torch.int32)
        softmaxes = attention.Softmaxes(launch.empty(lines * width), launch.empty(lines * 2), num_used)
        options = {"num_warps": warps, "maxnreg": launch.tiling.attention_registers}
        launch(kernel, (tiles, programs), out.flatten(), softmaxes, *arguments, *columns, plan, **options)
        if programs > 1:
            grid = (count * heads, cdiv(width, FP8_BLOCK))
            launch(attention.merge, grid, out.flatten(), softmaxes, programs, heads, width, FP8_BLOCK, num_warps=1)

    def _attention_plan(self, latents: Cache, heads: int, ropes_are_values: bool) -> tuple[attention.Plan, int]:
        """From the model's shape alone. float16 holds FP8 keys exactly, and takes a quarter of the instructions."""
        tiling, dot = self._launch.tiling, self._dot(latents, for_fp8=tl.float16)
        if dot == tl.float32:
            return attention.Plan(*constants(dot, dot, 16, 16, 1)), 8
        value_width = round_up(values_of(latents).shape[2], FP8_BLOCK)
        span, keys = min(tiling.attention_heads, power_of_two(heads)), tiling.attention_keys
        while span > 16 and span * value_width > _MOST_SUMS:
            span //= 2
        rope_dot, warps = (dot, tiling.window_warps) if ropes_are_values else (tl.bfloat16, tiling.attention_warps)
        return attention.Plan(*constants(dot, rope_dot, span, keys, tiling.attention_stages)), 8 if span > 16 else warps
