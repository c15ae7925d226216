"""Models are written against the `Ops` protocol alone, and `reference.py` defines each op's result.

Every backend keeps one contract: the bits of an output row depend on that row's inputs, and never
on the other rows, their number or the thread count. Activations are float32, and may be views whose
last dimension is contiguous.

`operands.py` has the types of their other arguments, and says what a *field* is.

This module imports no torch, so that a process that will never load a model can read its family.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from kvbaton.kernels.operands import (
    Cache,
    CacheWrite,
    Candidates,
    Entries,
    ExpertTable,
    Limit,
    Matrix,
    NormParams,
    QuantizedWeight,
    Rotation,
    Routing,
    Rows,
    SamplingInputs,
    Selection,
    Snapshots,
    TokenGroups,
    Window,
)

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from kvbaton.kernels.block_weights import BlockWeight
    from kvbaton.kernels.recurrence import DeltaInputs, DeltaPages, DeltaWeights, Spans


class Ops(Protocol):
    numerics: str  # changes whenever the bits of a result do, and is part of every page's key
    # Names what decides a packed matrix's bytes, apart from the code. It is None if they cannot be mapped from a file.
    packing: str | None
    device: torch.device  # where every tensor that an op takes must be, except those for `pack`
    # Results stay on the device, and reading one makes the host wait.
    defers_results: bool
    # Says whether a captured pass can contain torch's collectives.
    captures_collectives: bool
    # The host reads and writes pages in place. The backend is then a `HostOps`, and otherwise a `DeviceOps`.
    pool_is_on_host: bool

    def padded_batch_size(self, rows: int) -> int:
        """Returns the size to pad such a batch to for graph capture, or 0 if capture does not pay."""

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Returns a fast way to call `function` again, such as a CUDA graph.

        The function may only call ops and take views, on tensors whose addresses stay the same.
        """

    def empty(self, *shape: int, dtype: torch.dtype = ...) -> Tensor:
        """Allocates a tensor, which is float32 unless `dtype` is given."""

    def pack(self, weight: Tensor | QuantizedWeight | BlockWeight, bias: Tensor | None = None) -> Matrix:
        """Lays out a weight as this backend's matmuls read it.

        The weight is `[outputs, inputs]`, or a stack of such matrices, one for each head or expert.
        A plain tensor is float32 or bfloat16.

        On the host, a `BlockWeight` has *integer products*: its matmuls first round each row, as
        `round_to_int8` does. So has a `QuantizedWeight`, if the backend multiplies in int8. A GPU
        multiplies a `BlockWeight` as if it had been dequantized to `--dtype`.
        """

    def pack_pieces(
        self, pieces: Iterable[BlockWeight], members: int, outputs: int, bias: Tensor | None = None
    ) -> Matrix:
        """Packs a stack of `members` matrices of `outputs` outputs, and asks for one piece at a time.

        The pieces are matrices of one type, which fill the members in order. No piece lies in two
        members, and all but a member's last have a multiple of 32 outputs.
        """

    def join(self, matrices: Sequence[Matrix]) -> Matrix:
        """Puts packed matrices or stacks side by side, without copying them."""

    def look_up(self, matrix: Matrix, ids: Tensor, out: Tensor | None = None) -> Tensor:
        """Reads rows of a packed `BlockWeight`. A negative id leaves that row of `out` alone."""

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        """Multiplies `[rows, inputs]` by a matrix, or `[rows, heads, inputs]` by a stack, head by
        head.
        """

    def mlp(self, x: Tensor, gate_up: Matrix, down: Matrix, residual: Tensor | None, limit: Limit = math.inf) -> Tensor:
        """Applies `down` to `silu(min(gate, limit)) * clamp(up, -limit, limit)`.

        With `SoftLimits`, that is `soft(gate) * sigmoid(gate) * soft(up)`. `gate_up` gives
        `[gate, up]`, side by side.
        """

    def join_heads(self, x: Tensor, by_head: Matrix, joint: Matrix, residual: Tensor | None) -> Tensor:
        """Applies the stack `by_head`, and then the matrix `joint` to all the heads' results."""

    def route(
        self, logits: Tensor, bias: Tensor | None, routing: Routing, table: ExpertTable | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns each row's experts in ascending order, and their weights.

        The experts are the table's, or else the best by score plus bias. Ties go to the lower
        expert. The weights come from the scores without the bias.
        """

    def experts(
        self,
        x: Tensor,
        gate_up: Matrix,
        down: Matrix,
        chosen: Tensor,
        weights: Tensor,
        residual: Tensor,
        limit: Limit = math.inf,
        first: int = 0,
    ) -> Tensor:
        """Adds the weighted `mlp`s of each row's chosen experts to the residual.

        A CPU adds them in order, and a GPU as `expert_tree.py` says. The stacks begin at
        expert `first`. A chosen expert that they lack is skipped.
        """

    def norm(
        self, x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Takes the RMS norm of the last of two or three dimensions, or with a bias the layer norm."""

    def norm_for(self, x: Tensor, norm_params: NormParams, matrix: Matrix, stores: Sequence[CacheWrite] = ()) -> Tensor:
        """Norms rows that go on to `matrix`, and also does `stores`, which are of the same tokens.

        A GPU fuses all that with rounding the rows for the matmul, so the result must not be
        changed in place.
        """

    def rope(self, x: Tensor, positions: Tensor, table: Tensor, interleaved: bool, inverse: bool = False) -> None:
        """Rotates `[rows, heads, width]` in place. `table[position]` has the cosines, then the
        sines.
        """

    def read(self, field: Tensor, slots: Tensor, out: Tensor | None = None) -> Tensor:
        """Reads a row from each cache slot. A negative slot leaves that row of `out` alone."""

    def write(self, field: Tensor, slots: Tensor, x: Tensor) -> None:
        """Stores rows, rounded to the field's type. A negative slot is skipped."""

    def store(
        self, cache: Cache, slots: Tensor, x: Tensor, norm_params: NormParams | None, rotation: Rotation | None
    ) -> None:
        """Does `norm`, then `rope` on as many leading columns as the table has, then `write`.

        The op may overwrite `x`.
        """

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
        """Picks each row's `k` best keys among the positions from `first` to the row's own.

        A key's score is `sum(weights * relu(query . key))` over the heads. The keys come in order
        of position, and ties go to the earlier one. A row that sees fewer than `k` keys gets them
        all, and the rest of its result is unspecified.

        A `rotation` must be at the rows' positions. It is first applied to the query's leading
        columns, and may overwrite them.
        """

    def pick_blocks(
        self, query: Tensor, weights: Tensor, keys: Cache, rows: Rows, block_size: int, num_blocks: int
    ) -> Tensor:
        """Picks each row's candidate blocks, as int32 `[rows, num_blocks]`. A page has whole blocks.

        They are the block of the row's own position, and the earlier blocks whose best keys score highest, as in
        `select`. Ties go to the earlier block.
        """

    def select_among(
        self, query: Tensor, weights: Tensor, keys: Cache, rows: Rows, among: Candidates, k: int
    ) -> Selection:
        """Does `select` from position 0, but scores only the keys of each row's candidate blocks."""

    def expand_groups(self, selected: Tensor, rows: Rows, groups: TokenGroups) -> Selection:
        """Turns a selection of whole groups into one of their tokens, and then those of the row's unfinished group.

        The tokens come in order of position, and the rest of a row's result is unspecified.
        """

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
        """Computes absorbed MLA, and returns `[rows, heads, latent]`.

        A row sees all keys from `first` to its own position, or at most as many from its `Selection`.
        `query` and `cache` are (latent, RoPE) pairs. The latent query may have width 0. `rotation`
        is applied to the RoPE query, as in `select`.
        """

    def attend_to_all(
        self,
        query: tuple[Tensor, Tensor],
        cache: tuple[Cache, Cache],
        rows: Rows,
        first: int,
        scale: float,
        rotation: Rotation | None = None,
    ) -> Tensor:
        """Computes `attend` without a selection, for a layer that never has one.

        A GPU shares keys between such rows, so the bits need not be those of `attend`.
        """

    def attend_window(
        self, query: Tensor, window: Window, entries: Entries | None, rows: Rows, sinks: Tensor, scale: float
    ) -> Tensor:
        """Attends with one softmax over the window, the entries and each head's sink.

        A sink is an unscaled score with no value. A key is its latent and then its RoPE part, and
        is also the value. `query` and the result are `[rows, heads, width]`. Where a key is read
        from changes no bit.
        """

    def compress(self, x: Tensor, bias: Tensor, snapshots: Snapshots, positions: Tensor, starts: Tensor) -> Tensor:
        """Returns the entry that each row finishes, as `[rows, width]`.

        Tokens form groups of `ratio`, and a row that is not the last of its group gets zeros. A row
        of `x` is `[values, scores]`, each `overlap * width` wide, and `bias[position % ratio]` is
        added to the scores.

        For each channel, an entry is the softmax-weighted mean of the values of `overlap` groups.
        It takes the first `width` columns of the earliest group's tokens, and so on to the last
        columns of its own group's. Tokens are folded in one by one, with a float32 state, so going
        on from a snapshot changes no bit.
        """

    def delta_rule(
        self, inputs: DeltaInputs, weights: DeltaWeights, pages: DeltaPages, rows: Rows, spans: Spans
    ) -> Tensor:
        """Runs KDA's recurrence over each span, and returns `[rows, heads, head_dim]`. Padding gets zeros.

        A span goes on from the state in the page of the position before it, and first folds in the
        tokens that this state lacks, from the rings. Its own inputs are rounded as the rings round. The
        op writes `state` and `folded` at each save position, and leaves the rings to its caller.
        `reference_recurrence.py` has the arithmetic. No bit depends on where spans begin and end.
        """

    def gate_heads(self, x: Tensor, logits: Tensor, norm_params: NormParams | None) -> Tensor:
        """Multiplies `[rows, heads, width]` by `sigmoid(logits)`, after any RMS norm of each head.

        The logits and the result are `[rows, heads * width]`.
        """

    def blend(self, vectors: Tensor, query: Tensor, eps: float) -> Tensor:
        """Adds up the n vectors of `[rows, n, width]`, weighted by a softmax of `query . vector / rms(vector)`."""

    def collapse_streams(self, streams: Tensor, logits: Tensor, eps: float) -> Tensor:
        """Adds up the n streams of `[rows, n, width]`, each times `sigmoid(logit) + eps`."""

    def mix_streams(self, streams: Tensor, update: Tensor, logits: Tensor, iterations: int, eps: float) -> Tensor:
        """Returns n new streams, where n is a power of two.

        Stream j becomes `2 sigmoid(logits[j]) * update + sum(M[i, j] * streams[i])`. M comes from
        the other `n * n` logits by Sinkhorn's method: a softmax of each row plus `eps`, then
        `iterations` divisions by the column sums, with a division by the row sums between each two.
        Every sum has `eps` added.
        """

    def add_gated(self, streams: Tensor, keys: Tensor, value: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `value` to each stream of `[rows, n, width]`, by as much as that stream matches its own key.

        The match is `m = sum(stream * key * weight[n]) / sqrt(width)`, after an RMS norm of the stream and of the key.
        The stream gains `sigmoid(sqrt(max(|m|, LEAST_MATCH))) * value`, where the root has the sign of m.
        """

    def sample(self, logits: Tensor, draws: SamplingInputs) -> Tensor:
        """Returns `argmax(logits / T + gumbel(seed, position, token))` for each row.

        Top-k, top-p and min-p come first, and keep ties. A row with NaN or infinity still gets one
        of its tokens, since a draft is fed back before the host sees it.
        """

    def lowest_kept(self, logits: Tensor, filters: Tensor) -> Tensor:
        """Returns a threshold for each row: `sample` keeps just the logits at or above it.

        The threshold means nothing for a row whose temperature is 0.
        """

    def finite_rows(self, logits: Tensor) -> Tensor:
        """Returns an int32 for each row: 1 if it is free of NaN and infinities, or else 0."""

    def log_softmax(self, logits: Tensor) -> Tensor: ...


@runtime_checkable
class HostOps(Ops, Protocol):
    """Such a backend's tensors are on the host, so Python can exchange rows between its ops."""

    def call(self, function: Callable[..., None], *tensors: Tensor) -> None:
        """Runs a function that is no op, and that writes its results into those tensors. A capture can hold it."""

    def add_experts(self, outputs: Tensor, places: Tensor, weights: Tensor, residual: Tensor) -> Tensor:
        """Computes the weighted sum that `experts` ends with.

        `places` says which row of `outputs` each choice has, or is -1 for a choice that has none.
        """


@runtime_checkable
class DeviceOps(Ops, Protocol):
    """The host cannot read such a backend's pool in place. An op's result has the type of its
    residual.
    """

    # A scalar in `--dtype`. As a residual it adds nothing, and only gives the result that type.
    zero: Tensor

    def round_rows(self, x: Tensor, matrix: Matrix) -> Cache:
        """Returns rows as that matrix's matmul reads them, which is all that another rank needs of them."""

    def as_rows(self, rounded: Cache) -> Tensor:
        """Turns a result of `round_rows` into rows that only such a matmul can read."""

    def add_parts(self, parts: Tensor, residual: Tensor | None) -> Tensor:
        """Adds up `[parts, size]` as a binary tree of neighbours, and then adds the residual.

        Each sum is rounded to the type of the parts.
        """

    def checksums(self, pool: Tensor, pages: Tensor) -> Tensor:
        """Returns an int64 checksum for each of those pages of a `[pages, page_bytes]` pool."""
