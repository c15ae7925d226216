"""What a model family says about each of its tensors. Imports no torch."""

from enum import Enum, auto
from typing import NamedTuple

from kvbaton.engine.checkpoint.formats import FLOAT, WeightFormat


class Split(Enum):
    """How a tensor is divided among tensor-parallel shards, which also says which `WeightLoader` call reads it.

    The weights' digest covers the regions that are read. So a released tensor must keep its `Split`, or the pages that
    users have stored are no longer found.
    """

    WHOLE = auto()  # not divided, and read by `float32` or `ids`: a norm, a bias, a router or a table
    REPLICATED = auto()  # not divided, and read by `linear` or `experts`
    OUTPUTS = auto()  # column-parallel, read by `linear` or `grouped` with `outputs=shard`
    INPUTS = auto()  # row-parallel, read by `linear` with `inputs=shard`
    ROWS = auto()  # divided by rows, and read by `embedding`, `output_head` or `keys_and_values`
    MAPPED = auto()  # not divided and not loaded: `map_table` looks its rows up in the checkpoint's file


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    split: Split = Split.WHOLE
    # The tensor's format in the family's quantized checkpoints, which dummy weights and `--dry-run` assume. In a real
    # checkpoint any matrix may be float or FP8, or have a `BlockFormat`, but it may be MXFP4 only if this says so.
    quantized_as: WeightFormat = FLOAT
    widened: bool = False  # it is dequantized to `--dtype` as it is loaded
    ids_below: int = 0  # if not 0, the tensor holds integers from 0 up to this limit
    copies: float = 1  # how many times it is in memory
    layer: int | None = None  # decides its pipeline stage. None is the last stage
    is_embedding: bool = False  # the first stage has it, and so does the last one if there is an MTP layer
    expert: int | None = None  # the number of the routed expert that it belongs to. Only one rank has that expert
    draft_rows: int = 0  # if not 0, this many first rows are read again, as the drafts' output head
    other_shapes: tuple[tuple[int, ...], ...] = ()  # that some checkpoints give it, if it is read whole

    @property
    def is_expert(self) -> bool:
        return self.expert is not None

    @property
    def sharded(self) -> bool:
        """Tells whether each tensor-parallel rank has only its share of the tensor, or of the layer's experts."""
        return self.is_expert or self.split not in (Split.WHOLE, Split.REPLICATED, Split.MAPPED)
