"""The op set. The model is written against this protocol alone, and `reference.py` defines each result.

Every backend keeps one contract: the bits of an output row depend on that row's inputs, and never on the other
rows, their number or the thread count. Activations are float32, and may be views whose last dimension is
contiguous. A *field* is a `[pages, slots, width]` view of the pool, addressed by `page * slots + offset`.

Imports no torch, so that a model family can be read by a process that will never load one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, NewType, Protocol, TypeAlias, runtime_checkable

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Matrix = Any  # whatever the backend's `pack` returns
FP8_BLOCK = 128  # adjacent FP8 values that share a scale, in pages and checkpoints; a row's last block may be shorter
FP4_BLOCK = 32  # the same for MXFP4 weights, whose rows are whole blocks
SCORINGS = ("sigmoid", "softmax", "sqrtsoftplus")


# The keys that `Ops.select` chose, as int32 `[rows, k]`. A backend whose pool is on the host lists their positions,
# and any other their slots. So a selection means something only to the attention ops of the backend that made it.
Selection = NewType("Selection", "Tensor")


class Quantization(Enum):
    """The quantized forms in which `Ops.pack` takes a weight."""

    INT8 = auto()  # int8 values, and a float32 scale for each output
    FP8 = auto()  # e4m3 values, and a float32 scale for each FP8_BLOCK inputs of each output
    MXFP4 = auto()  # uint8 values with two inputs in each, and an E8M0 byte for each FP4_BLOCK inputs of each output


class QuantizedWeight(NamedTuple):
    quantization: Quantization
    values: Tensor
    scales: Tensor


class Scaled(NamedTuple):
    """An FP8 field. What it holds is each value times its block's scale."""

    values: Tensor
    scales: Tensor  # float32 [pages, slots, blocks]


Cache: TypeAlias = "Tensor | Scaled"


class NormParams(NamedTuple):
    weight: Tensor
    eps: float
    bias: Tensor | None = None


class Rotation(NamedTuple):
    positions: Tensor
    table: Tensor
    interleaved: bool


class CacheWrite(NamedTuple):
    """The arguments of `Ops.store`."""

    cache: Cache
    slots: Tensor
    x: Tensor
    norming: NormParams | None
    rotation: Rotation | None


class Rows(NamedTuple):
    """Where the rows of a ragged batch stand. A sequence's rows are adjacent and in position order."""

    positions: Tensor  # int32 [rows]
    sequences: Tensor  # int32 [rows]: which line of `tables`
    tables: Tensor  # int32 [sequences, pages]
    context: int  # every position is below this

    def only(self, part: slice) -> Rows:
        return self._replace(positions=self.positions[part], sequences=self.sequences[part])


class Window(NamedTuple):
    """The latest `size` keys of each row. Keys are (latent, RoPE) pairs of fields, all of the same types."""

    ring: tuple[Cache, Tensor]  # earlier steps' keys. Position p is in slot `p % page_size % slots` of its page
    fresh: tuple[Cache, Tensor]  # this step's keys, with a page of one slot for each row
    starts: Tensor  # int32 [rows]: the position of the sequence's first row in this step
    size: int
    first: int  # the first position that has a key
    page_size: int


class Entries(NamedTuple):
    """Keys that each stand for a group of tokens. They are numbered, and paged, as positions are."""

    cache: tuple[Cache, Tensor]
    last: Tensor  # int32 [rows]: the last one that the row may see, or -1
    selected: Tensor | None  # from `select`. None: all of them


class Snapshots(NamedTuple):
    """A compressor's state after some token: for each unfinished entry, its highest score, total and weighted sum."""

    field: Tensor  # float32 [pages, slots, overlap * 3 * width]
    previous_slots: Tensor  # int32 [rows]: the state before the sequence's first row in this step
    slots: Tensor  # int32 [rows]: where the state after the row goes, if anywhere
    overlap: int  # how many groups an entry pools, which is how many are unfinished


class Routing(NamedTuple):
    experts_per_token: int
    groups: int
    groups_per_token: int
    normalize: bool
    scale: float
    scoring: str = "sigmoid"  # one of SCORINGS: how a row's logits become its experts' scores
    experts_per_group_score: int = 2  # a group is ranked by the sum of this many of its best experts


class ExpertTable(NamedTuple):
    """Experts that follow from the token alone."""

    tokens: Tensor  # int32 [rows]
    experts: Tensor  # int32 [vocabulary, experts_per_token], each line in ascending order


class SamplingInputs(NamedTuple):
    """How to sample each row."""

    filters: Tensor  # float32 [rows, 4]: temperature (0 is greedy), top-k (0 is off), top-p, min-p
    counters: Tensor  # int64 [rows, 2]: seed, position of the token being drawn


class Ops(Protocol):
    numerics: str  # changes whenever the bits of a result do; part of every page's name
    device: torch.device  # where every tensor that an op takes must be, except those for `pack`
    # Results stay on the device, and reading one makes the host wait. So the host should plan ahead without them.
    defers_results: bool
    # True: `capture` records torch's collectives, but not a `call`. False: it records a `call`, but no collective.
    records_collectives: bool
    pool_is_on_host: bool  # the host reads and writes pages in place. If not, the backend is a `DeviceOps`

    def recorded_rows(self, rows: int) -> int:
        """The size, at least `rows`, at which such a batch is worth capturing; 0 if it is not."""

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A fast way to call `function` again. It may only call ops and take views, on tensors that stay put."""

    def call(self, function: Callable[..., None], *tensors: Tensor) -> None:
        """For work that is no op, and writes its results into those tensors. A `DeviceOps` cannot capture it."""

    def empty(self, *shape: int, dtype: torch.dtype = ...) -> Tensor:
        """float32, unless `dtype` is given."""

    def pack(self, weight: Tensor | QuantizedWeight, bias: Tensor | None = None, scale: Tensor | None = None) -> Matrix:
        """Prepare `[outputs, inputs]`, or a stack of them (heads, experts).

        int8 weights have a `scale` for each output, and FP8 weights one for each block of each output's inputs.
        uint8 weights are MXFP4, two inputs a byte, and their `scale` is an E8M0 byte for each block.
        """

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        """`[rows, inputs]` times a matrix, or `[rows, heads, inputs]` times a stack, head by head."""

    def mlp(self, x: Tensor, gate_up: Matrix, down: Matrix, residual: Tensor | None, limit: float = math.inf) -> Tensor:
        """`down` of `silu(min(gate, limit)) * clamp(up, -limit, limit)`, where `gate_up` gives `[gate, up]`."""

    def join_heads(self, x: Tensor, by_head: Matrix, joint: Matrix, residual: Tensor | None) -> Tensor:
        """`linear` with a stack, and then with one matrix on all the heads' results."""

    def route(
        self, logits: Tensor, bias: Tensor | None, routing: Routing, table: ExpertTable | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each row's experts in ascending order, and their weights, which come from their scores without the bias.

        They are the table's, or else the best by score plus bias. Ties go to the lower expert.
        """

    def experts(
        self,
        x: Tensor,
        gate_up: Matrix,
        down: Matrix,
        chosen: Tensor,
        weights: Tensor,
        residual: Tensor,
        limit: float = math.inf,
        first: int = 0,
    ) -> Tensor:
        """Add each row's chosen `mlp`s to the residual, in order. The stack has only those from `first` on."""

    def add_experts(self, outputs: Tensor, places: Tensor, weights: Tensor, residual: Tensor) -> Tensor:
        """The sum that `experts` ends with. `places` says which row of `outputs` each choice has; -1 is none."""

    def norm(
        self, x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """RMS norm of the last of two or three dimensions; with a bias, layer norm."""

    def norm_for(self, x: Tensor, norming: NormParams, matrix: Matrix, stores: Sequence[CacheWrite] = ()) -> Tensor:
        """`norm` of rows that go on to that matrix and must not be changed, and those stores of the same tokens."""

    def rope(self, x: Tensor, positions: Tensor, table: Tensor, interleaved: bool, inverse: bool = False) -> None:
        """Rotate `[rows, heads, width]` in place. `table[position]` is the cosines, then the sines."""

    def read(self, field: Tensor, slots: Tensor, out: Tensor | None = None) -> Tensor:
        """One row per slot. A negative slot leaves that row of `out` alone."""

    def write(self, field: Tensor, slots: Tensor, x: Tensor) -> None:
        """Store rows, rounded to the field's type. A negative slot is skipped."""

    def store(
        self, cache: Cache, slots: Tensor, x: Tensor, norming: NormParams | None, rotation: Rotation | None
    ) -> None:
        """`norm`, then `rope` on as many leading columns as the table has, then `write`. May overwrite `x`."""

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
        """The `k` positions in `first..position` with the highest `sum(weights * relu(query . key))` over heads.

        They come in ascending order, and ties go to the earlier position. A row that sees fewer than `k` keys
        gets them all, and the rest of its line is unspecified. A `DeviceOps` gives their slots in place of them.
        A `rotation` is at the rows' positions, is first applied to the query's leading columns, and may overwrite them.
        """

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
        """Absorbed MLA over the selected positions, or over all of `first..position`: `[rows, heads, latent]`.

        `query` and `cache` are (latent, RoPE) pairs. The latent query may have width 0. `rotation` is for the other,
        as in `select`.
        """

    def attend_window(
        self, query: Tensor, window: Window, entries: Entries | None, rows: Rows, sinks: Tensor, scale: float
    ) -> Tensor:
        """One softmax over the window, the entries and each head's sink, which is an unscaled score with no value.

        A key is its latent and then its RoPE part, and is also the value. `query` and the result are
        `[rows, heads, width]`. Where a key is read from changes no bit.
        """

    def compress(self, x: Tensor, bias: Tensor, snapshots: Snapshots, positions: Tensor, starts: Tensor) -> Tensor:
        """The entry that each row finishes, `[rows, width]`, or zeros if it is not the last of its group.

        A row of `x` is `[values, scores]`, each `overlap * width` wide, and `bias[position % ratio]` is added to the
        scores. An entry is, for each channel, the softmax-weighted mean of the values of `overlap` groups: the first
        `width` columns of the earliest group's tokens, and so on to the last columns of its own. Tokens are folded in
        one by one, with a float32 state, so going on from a snapshot changes no bit.
        """

    def collapse_streams(self, streams: Tensor, logits: Tensor, eps: float) -> Tensor:
        """`[rows, n, width]` to `[rows, width]`: the sum of the streams, each times `sigmoid(logit) + eps`."""

    def mix_streams(self, streams: Tensor, update: Tensor, logits: Tensor, iterations: int, eps: float) -> Tensor:
        """New streams: `2 sigmoid(logits[j]) * update + sum(M[i, j] * streams[i])`, where n is a power of two.

        M is the other `n * n` logits: a softmax of each row plus `eps`, then `iterations` divisions by its column
        sums, with one by its row sums between each two (Sinkhorn). Every sum has `eps` added.
        """

    def sample(self, logits: Tensor, draws: SamplingInputs) -> Tensor:
        """`argmax(logits / T + gumbel(seed, position, token))` after top-k, top-p and min-p, which keep ties.

        A row with NaN or infinity still gets one of its tokens, since a draft is fed back before the host sees it.
        """

    def lowest_kept(self, logits: Tensor, filters: Tensor) -> Tensor:
        """For each row whose temperature is above 0, a number that just those logits reach which `sample` keeps."""

    def finite_rows(self, logits: Tensor) -> Tensor:
        """An int32 for each row: 1 if it is free of NaN and infinities, or else 0."""

    def log_softmax(self, logits: Tensor) -> Tensor: ...


@runtime_checkable
class DeviceOps(Ops, Protocol):
    """A backend whose pool the host does not read in place. A result has the type of its residual."""

    zero: Tensor  # a scalar in `--dtype`. As a residual it adds nothing, and only gives the result that type

    def add_parts(self, parts: Tensor, residual: Tensor | None) -> Tensor:
        """`[parts, size]`, added as a binary tree of neighbours, and then the residual. Each sum has their type."""

    def checksums(self, pool: Tensor, pages: Tensor) -> Tensor:
        """An int64 for each of these rows of `[pages, page_bytes]`."""
