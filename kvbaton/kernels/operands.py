"""Defines what the ops of `ops.py` take besides plain tensors.

A *field* is a `[pages, slots, width]` view of the page pool. A token's cache slot in a field is
`page * slots + offset`.

This module imports no torch, so that a process that will never load a model can read its family.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, NewType, TypeAlias

from kvbaton.rounding import round_up

if TYPE_CHECKING:
    from torch import Tensor

Matrix = Any  # whatever the backend's `pack` returns
# So many adjacent values share a scale, in pages and in checkpoints.
FP8_BLOCK = 128  # a row's last block may be shorter
FP4_BLOCK = 32  # the rows of an MXFP4 weight are whole blocks
INTEGER_STRIP = 64  # channels of an integer cache that are mixed together. A slot is padded to so many bytes
LEAST_MATCH = 1e-6  # in `Ops.add_gated`
SCORINGS = ("sigmoid", "softmax", "sqrtsoftplus")


# A selection lists the keys that `Ops.select` chose, as int32 `[rows, k]`. A backend whose pool is
# on the host lists their positions, and any other backend lists their cache slots. So a selection
# means something only to the attention ops of the backend that made it.
Selection = NewType("Selection", "Tensor")


class Quantization(Enum):
    """Names the quantized forms in which `Ops.pack` takes a weight."""

    INT8 = auto()  # int8 values, and a float32 scale for each output
    FP8 = auto()  # e4m3 values, and a float32 scale for each FP8_BLOCK inputs of each output
    MXFP4 = auto()  # two inputs in each uint8, and an E8M0 scale for each FP4_BLOCK inputs of each output


class QuantizedWeight(NamedTuple):
    quantization: Quantization
    values: Tensor
    scales: Tensor


class Joined(NamedTuple):
    """Stands for packed matrices of any types, which take the same inputs and give their outputs side by side."""

    parts: tuple[Matrix, ...]


def parts_of(matrix: Matrix) -> tuple[Matrix, ...]:
    return matrix.parts if isinstance(matrix, Joined) else (matrix,)


class Scaled(NamedTuple):
    """An FP8 field stands for each of its values times the scale of the value's block.

    `integer_cache.py` says what an int8 or int16 field stands for, and what the ops that read one round.
    """

    values: Tensor
    scales: Tensor  # float32 [pages, slots, blocks]


Cache: TypeAlias = "Tensor | Scaled"


class NormParams(NamedTuple):
    weight: Tensor
    eps: float
    bias: Tensor | None = None  # makes it a layer norm, and not an RMS norm


class SoftLimits(NamedTuple):
    """Each bounds a value x smoothly, as `limit * tanh(x / limit)`."""

    gate: float
    up: float


Limit: TypeAlias = float | SoftLimits  # of an MLP's activation


class Rotation(NamedTuple):
    positions: Tensor
    table: Tensor  # [positions, width]: the cosines, then the sines
    interleaved: bool  # whether RoPE pairs adjacent channels, or the two halves


class CacheWrite(NamedTuple):
    """Holds the arguments of one call of `Ops.store`."""

    cache: Cache
    slots: Tensor
    x: Tensor
    norm_params: NormParams | None
    rotation: Rotation | None


class Rows(NamedTuple):
    """Says where each row of a ragged batch stands. A sequence's rows are adjacent and in order."""

    positions: Tensor  # int32 [rows]
    sequences: Tensor  # int32 [rows]: the sequence's row of `tables`
    tables: Tensor  # int32 [sequences, pages]: the page tables
    context: int  # every position is below this

    def only(self, part: slice) -> Rows:
        return self._replace(positions=self.positions[part], sequences=self.sequences[part])


class Window(NamedTuple):
    """Each row sees its latest `size` keys. Keys are (latent, RoPE) pairs of fields, of the same
    types.
    """

    # The keys of earlier steps. Position p is in slot `p % page_size % slots` of its page.
    ring: tuple[Cache, Tensor]
    fresh: tuple[Cache, Tensor]  # this step's keys, with a page of one slot for each row
    starts: Tensor  # int32 [rows]: the position of the sequence's first row in this step
    size: int
    first: int  # the first position that has a key
    page_size: int


class Entries(NamedTuple):
    """An entry is a key that stands for a group of tokens. Entries are numbered and paged as
    positions are.
    """

    cache: tuple[Cache, Tensor]
    last: Tensor  # int32 [rows]: the last entry that the row may see, or -1
    selected: Tensor | None  # a `Selection`, or None to see every entry


class Candidates(NamedTuple):
    """Lists the blocks of adjacent keys among which each row may select."""

    blocks: Tensor  # from `Ops.pick_blocks`. Like a `Selection`, it means something only to the backend that made it
    block_size: int

    @property
    def num_keys(self) -> int:
        return self.blocks.shape[1] * self.block_size

    def only(self, part: slice) -> Candidates:
        return self._replace(blocks=self.blocks[part])


class Snapshots(NamedTuple):
    """A snapshot is a compressor's state after some token.

    For each unfinished entry, it has the highest score, the total weight and the weighted sum.
    """

    field: Tensor  # float32 [pages, slots, overlap * 3 * width]
    previous_slots: Tensor  # int32 [rows]: the state before the sequence's first row in this step
    slots: Tensor  # int32 [rows]: where the state after the row goes, if anywhere
    overlap: int  # how many token groups an entry pools, and so how many entries are unfinished


class TokenGroups(NamedTuple):
    """Divides the positions from `first` on into groups of `size`, which divides the page size.

    A group's number is the position of its last token over `size`, rounded down. Its key is paged by that number.
    """

    size: int
    first: int  # 0 or 1
    page_size: int

    @property
    def lead(self) -> int:
        """Counts the tokens of group n that come before position `n * size`."""
        return -self.first % self.size

    def selection_width(self, num_groups: int) -> int:
        """Has room for an unfinished group too. A GPU would compile other code for a width that 16 does not divide."""
        return round_up((num_groups + 1) * self.size - 1, 16)


class Routing(NamedTuple):
    experts_per_token: int
    groups: int  # of experts
    groups_per_token: int
    normalize: bool
    scale: float
    scoring: str = "sigmoid"  # one of SCORINGS: how a row's logits become its experts' scores
    experts_per_group_score: int = 2  # a group's score is the sum of so many of its best experts'


class ExpertTable(NamedTuple):
    """Lists the experts of a layer in which they follow from the token alone."""

    tokens: Tensor  # int32 [rows]
    experts: Tensor  # int32 [vocabulary, experts_per_token], each row in ascending order


class SamplingInputs(NamedTuple):
    """Says how to sample each row."""

    filters: Tensor  # float32 [rows, 4]: temperature (0 is greedy), top-k (0 is off), top-p, min-p
    counters: Tensor  # int64 [rows, 2]: seed, position of the token being drawn
