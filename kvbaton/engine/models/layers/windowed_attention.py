"""DeepSeek-V4's attention, over a sliding window and over a compressed history.

Each page has a ring buffer of its own for the window, and another for the compressors' snapshots.
So a sequence can go on from any page, and nothing is freed or rolled back. The rings have more
spare slots than a step has drafts. A rejected draft therefore spoils only slots that are too old to
matter, or that are rewritten before they are read.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from kvbaton.engine.models.layers.compressed_keys import store_keys
from kvbaton.engine.runner import columns
from kvbaton.kernels.operands import Cache, Entries, Matrix, Scaled, Window
from kvbaton.kernels.ops import Ops

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.distributed.group import Sharded
    from kvbaton.engine.models.family import Activations
    from kvbaton.engine.models.layers.compressed_keys import (
        KeyCache,
        TrailingRope,
    )
    from kvbaton.engine.models.layers.norm import FusedRMSNorm, RMSNorm
    from kvbaton.engine.runner.batch import Batch


class History(Protocol):
    """What a layer sees beyond its window."""

    def __call__(self, x: Activations, q_lora: Tensor, batch: Batch) -> tuple[Entries, Activations]:
        """Writes any entries of these rows. Returns those that each row sees, and `x` with what later layers need."""


@dataclass(kw_only=True)
class GroupedHeads:
    """One tensor-parallel shard of a layer's heads. Each group of heads has its own `out_down`."""

    num_head_groups: int
    q_up: Matrix
    sinks: Tensor
    out_down: Matrix  # for each group of heads, from their outputs to a low rank
    out_up: Matrix


@dataclass(kw_only=True)
class WindowedAttention:
    """All heads share one key for each token. The key is also the value, and every rank has it."""

    ops: Ops
    q_lora_rank: int
    head_dim: int
    down: Matrix  # gives the low-rank query and the key, side by side
    q_norm: FusedRMSNorm
    key_norm: RMSNorm
    head_norm: RMSNorm | None
    rope: TrailingRope
    heads: Sharded[GroupedHeads]
    history: History | None
    ring: KeyCache
    window_size: int
    page_size: int
    first_position: int  # the first position that has a key

    @property
    def input_matrix(self) -> Matrix:
        return self.down

    def __call__(self, x: Activations, batch: Batch, residual: Tensor | None) -> Activations:
        q_lora, keys = self.project(x.hidden, batch)  # [rows, q_lora_rank], [rows, head_dim]
        entries, x = self.history(x, q_lora, batch) if self.history else (None, x)
        window = self._window(keys, batch)

        def attend(query: Tensor, sinks: Tensor, scale: float) -> Tensor:
            return self.ops.attend_window(query, window, entries, batch.rows, sinks, scale)

        output = self.run_heads(q_lora, attend, batch, residual)
        # The ring is written last: a long chunk's last keys replace keys that its first rows need.
        self.write_ring(keys, batch)
        return x.with_hidden(output)

    def run_heads(
        self,
        q_lora: Tensor,
        attend: Callable[[Tensor, Tensor, float], Tensor],
        batch: Batch,
        residual: Tensor | None,
    ) -> Tensor:
        """`attend` takes a shard's queries, their sinks and the scale of their scores."""
        ops = self.ops
        positions = batch.rows.positions

        def run_shard(heads: GroupedHeads, residual: Tensor | None) -> Tensor:
            query = ops.linear(q_lora, heads.q_up).unflatten(1, (-1, self.head_dim))
            query = self.rope(self.head_norm(query) if self.head_norm else query, positions)  # [rows, heads, head_dim]
            attended = attend(query, heads.sinks, self.head_dim**-0.5)
            # The values were rotated too, so rotating back leaves only their distance from the row.
            attended = self.rope(attended, positions, inverse=True)
            by_group = attended.flatten(1).unflatten(1, (heads.num_head_groups, -1))
            return ops.join_heads(
                by_group,
                heads.out_down,
                heads.out_up,
                residual,
            )  # [rows, hidden]

        return self.heads.sum(run_shard, residual)

    def write_cache(self, x: Tensor, batch: Batch) -> None:
        assert self.history is None, "only an MTP layer is asked, and that has only a window"
        keys = self.ops.linear(x, self.down)[:, self.q_lora_rank :]
        self.write_ring(self.finish_keys(keys, batch), batch)

    def project(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the normed low-rank queries, and the finished keys."""
        q_lora, keys = self.ops.linear(x, self.down).split([self.q_lora_rank, self.head_dim], 1)
        keys = self.finish_keys(keys, batch)
        return self.q_norm(q_lora), keys

    def finish_keys(self, projected: Tensor, batch: Batch) -> Tensor:
        return self.rope(self.key_norm(projected), batch.rows.positions)

    def write_ring(self, keys: Tensor, batch: Batch) -> None:
        _, rope_ring = self.ring
        ring_slots = batch.columns[columns.RingSlots(rope_ring.shape[1])]
        store_keys(self.ops, self.ring, ring_slots, keys)

    def _window(self, keys: Tensor, batch: Batch) -> Window:
        return Window(
            ring=self.ring,
            fresh=self.as_stored(keys, batch),
            starts=batch.columns[columns.SpanStarts()],
            size=self.window_size,
            first=self.first_position,
            page_size=self.page_size,
        )

    def as_stored(self, keys: Tensor, batch: Batch) -> KeyCache:
        """Rounds keys as the ring will, so that a key is the same in every step that reads it."""

        def empty_like(field: Tensor) -> Tensor:
            """Its slots are padded as the field's are, since a kernel steps through both alike."""
            return self.ops.empty(len(keys), 1, field.stride(1), dtype=field.dtype)[..., : field.shape[2]]

        latent_ring, rope_ring = self.ring
        latents: Cache
        if isinstance(latent_ring, Scaled):
            latents = Scaled(empty_like(latent_ring.values), empty_like(latent_ring.scales))
        else:
            latents = empty_like(latent_ring)
        stored = (latents, empty_like(rope_ring))
        store_keys(self.ops, stored, batch.columns[columns.RowNumbers()], keys)
        return stored
