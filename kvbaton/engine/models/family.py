"""What a model family provides. The rest of the engine knows a model only through these types.

Imports no torch, so that the launcher can refuse a bad checkpoint at once.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

from kvbaton.engine.checkpoint.tensor_spec import TensorSpec
from kvbaton.engine.options import MAX_DRAFT_DEPTH

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.cache.layout import PageField
    from kvbaton.engine.cache.pool import ModelFields
    from kvbaton.engine.checkpoint.loader import WeightLoader
    from kvbaton.engine.distributed.parallel_sizes import Stage
    from kvbaton.engine.models.rope import RotaryTables
    from kvbaton.engine.models.routed_experts import RoutedExperts
    from kvbaton.engine.runner.batch import Batch
    from kvbaton.engine.runner.columns import Column
    from kvbaton.engine.runner.lookups import TokenLookup
    from kvbaton.kernels.operands import Rows
    from kvbaton.kernels.ops import Ops

TensorSpecs = dict[str, TensorSpec]


class RowWidths(NamedTuple):
    """Counts the float32 values that one row has at the widest places of a step, before any sharding."""

    hidden: int  # what goes into an expert
    residual: int  # what passes from layer to layer
    attention: int  # all that the heads hold at once: their queries, in every form, and their outputs
    expert: int  # the gate's and up's outputs of one expert
    rotation: int  # a position's row in all the rotation tables
    looked_up: int = 0  # the results of all the model's `TokenLookup`s


@dataclass(frozen=True)
class ModelConfig(ABC):
    """Holds a checked `config.json`, and all that follows from it. Each family has a subclass."""

    model_type: str
    vocab_size: int
    num_hidden_layers: int  # without the draft layers
    n_routed_experts: int
    max_position_embeddings: int
    dtype: str
    # A worker logs these as it starts. They say what the checkpoint has and the model leaves
    # unused, or what the config promises and the checkpoint lacks.
    notices: tuple[str, ...] = field(default=(), kw_only=True, compare=False)

    DEFAULT_PAGE_SIZE: ClassVar[int] = 16
    # A family lowers this if more rejected drafts could overwrite state that is still needed.
    MAX_DRAFT_DEPTH: ClassVar[int] = MAX_DRAFT_DEPTH
    # A standalone draft model runs each draft in a pass of its own, which a recurrent layer takes as committed.
    CAN_DRAFT_FOR_OTHERS: ClassVar[bool] = True

    @classmethod
    @abstractmethod
    def config_keys(cls) -> set[str]:
        """Returns the config keys that `from_hub` reads, and those that cannot change an answer."""

    @classmethod
    @abstractmethod
    def from_hub(cls, raw: dict[str, Any], tensor_names: Collection[str] | None) -> Self:
        """Reads `config.json`. Raises InputError, naming the key, for what cannot be served.

        `tensor_names` is None before the weights are fetched, and with dummy weights.
        """

    @property
    @abstractmethod
    def has_mtp(self) -> bool: ...

    @abstractmethod
    def without_mtp(self) -> Self:
        """Returns the config without its draft layers. DSpark's count too: checkpoints call them `mtp` as well."""

    @property
    def drafter(self) -> str | None:
        """Names the `--speculative-algorithm` that drafts with the checkpoint's own layers, if it has any."""
        return "mtp" if self.has_mtp else None

    @property
    def num_draft_layers(self) -> int:
        return int(self.has_mtp)

    @property
    def draft_block_size(self) -> int | None:
        """Returns the most drafts that those layers give in a step, or None if they can go on and on."""
        return None

    @property
    def fewest_experts(self) -> int:
        """Counts the routed experts of the MoE layer that has fewest, which may be a draft layer."""
        return self.n_routed_experts

    def stored_as(self, tensor_names: Collection[str]) -> Self:
        """Returns the config of the same model, for a checkpoint that may divide its weights into other tensors."""
        return self

    def with_tokenizer(self, text_files: Callable[[], dict[str, bytes]]) -> Self:
        """Returns the config with whatever the arithmetic takes from the tokenizer. Dummy weights do without."""
        return self

    @property
    def stage_starts(self) -> list[int]:
        """Lists the layers at which a pipeline stage may start."""
        return list(range(self.num_hidden_layers))

    @property
    @abstractmethod
    def dense_context(self) -> int:
        """Returns the longest context in which attention reads every key. 0 means any context."""

    @property
    def tokens_per_index_key(self) -> int:
        """Tells `--dry-run` how many keys an indexer scores at most."""
        return 1

    @property
    def sparsest_context(self) -> int:
        """Returns the context past which every kind of selection runs."""
        return self.dense_context

    @property
    @abstractmethod
    def routed_experts(self) -> RoutedExperts: ...

    @property
    @abstractmethod
    def row_widths(self) -> RowWidths:
        """Returns the widths from which `--dry-run` estimates a step's memory on a GPU."""

    def residual_width(self, num_layers: int) -> int:
        """Returns `row_widths.residual` after so many layers. It differs only for a residual that grows."""
        return self.row_widths.residual

    @abstractmethod
    def sharded_sizes(self) -> list[int]:
        """Returns the sizes that tensor parallelism splits, which the shard count must divide."""

    @abstractmethod
    def list_tensors(self) -> Iterator[tuple[str, TensorSpec]]:
        """Yields every tensor that the model reads, with its name in the checkpoint."""

    @abstractmethod
    def page_fields(self, cache_dtype: str, page_size: int) -> Iterator[PageField]:
        """Yields all the state that outlives a step, in an order that is part of the stored format.

        Raises InputError for a page size that the family cannot use.
        """

    def batch_columns(self, page_size: int) -> Iterator[Column]:
        """Yields the columns that the model's layers look up in `batch.columns`."""
        return iter(())

    @abstractmethod
    def fingerprint_values(self) -> dict[str, Any]:
        """Returns every setting that affects the arithmetic, as JSON.

        Stored pages are found by these keys and values, so they must not change once released.
        """

    @abstractmethod
    def build(self, weights: WeightLoader, fields: ModelFields, rotary: RotaryTables) -> Model:
        """Loads this rank's share of the model, which is usually a `CausalLM`."""

    def embeds_on(self, stage: Stage) -> bool:
        """Tells whether a pipeline stage needs the embedding, which draft layers also take."""
        return stage.is_first or (stage.is_last and self.drafter is not None)

    @cached_property
    def tensors(self) -> TensorSpecs:
        return dict(self.list_tensors())

    @property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}


class Activations(NamedTuple):
    """All that passes from layer to layer, and from one pipeline stage to the next.

    Each field has a row for each token. Use the fields by name: a block replaces those that it
    computes, and passes on the others untouched.
    """

    hidden: Tensor
    selected: Tensor | None = None  # the last indexer's `ops.Selection`, for layers without one
    experts: Tensor | None = None  # the earlier stages' routed experts, if pages keep those
    taps: Tensor | None = None  # what DSpark reads of the layers so far, side by side
    candidates: Tensor | None = None  # the blocks among whose keys the later indexers select
    read_logits: Tensor | None = None  # with which the next block collapses the streams, if those weights lag

    def with_hidden(self, hidden: Tensor) -> Activations:
        return self._replace(hidden=hidden)


class DraftStateWriter(Protocol):
    """Writes the page fields that a drafter reads, from the target model's true hidden states.

    The checkpoint decides whether a model has one, and no flag does. So pages have the same bytes
    with speculation on or off, and any worker can use any other worker's pages.
    """

    def observe(self, embedded: Tensor, hidden: Tensor, batch: Batch) -> None:
        """Writes the state of every row of a pass. `Model.forward` calls this before it returns."""

    def commit(self, pages: Tensor, hidden: Tensor) -> None:
        """Writes the state that depends on which drafts were accepted, after sampling.

        `pages[i]` is the page whose last committed token is row i of `hidden`, or -1.
        """


class MtpLayer(Protocol):
    """What a drafter needs in order to propose tokens with a model's MTP layer."""

    carry: Tensor  # the page field with the hidden state of each page's last committed token

    def forward(self, embedded: Tensor, previous_hidden: Tensor, batch: Batch) -> Tensor:
        """Returns each token's hidden state, given the hidden state of the token before."""

    def run_idle_pass(self) -> None:
        """Takes the place of `forward` when only other data-parallel groups have rows."""


class BlockWindows(NamedTuple):
    """Says where each block's keys are, so that `Ops.attend_window` can take a block as one row.

    That row has the heads of all the block's rows. Its window is the stored keys, and its entries
    are the block's own keys. Both are found through one page table, so each block has a short table
    of its own: first the block's number, which is the page of its entries, and then the pages that
    its window touches. Positions count from the start of that table.
    """

    rows: Rows  # one for each block, at the position of the last stored key
    starts: Tensor  # one past that position
    last_entries: Tensor  # the block size less one


class DsparkLayers(Protocol):
    """What a drafter needs in order to propose a block of tokens with a model's DSpark layers."""

    block_size: int
    noise_token_id: int
    window_size: int

    def forward(self, batch: Batch, windows: BlockWindows) -> Tensor:
        """Returns the head's input for each row of the blocks: `[rows, hidden]`."""

    def run_idle_pass(self) -> None:
        """Takes the place of `forward` when only other data-parallel groups have blocks."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Row i of a block predicts the token i + 1 places after the pending one."""

    def add_markov_bias(self, logits: Tensor, previous_tokens: Tensor) -> Tensor:
        """Tells each row which token was drafted before it, which the pass could not know."""


class Model(Protocol):
    """One pipeline stage of a loaded model, which is usually the whole model.

    Only the last stage has `mtp`, `dspark` and `draft_state`, and gives logits. With one tensor-parallel
    shard, a pass may only call ops and take views, so that it can be captured and replayed.
    """

    ops: Ops
    lookups: Sequence[TokenLookup]  # those of this stage's layers

    @property
    def mtp(self) -> MtpLayer | None: ...

    @property
    def dspark(self) -> DsparkLayers | None: ...

    @property
    def draft_state(self) -> DraftStateWriter | None: ...

    def embed(self, batch: Batch) -> Tensor: ...

    def forward_layers(self, activations: Activations, batch: Batch) -> Activations:
        """Runs this stage's layers, which write their own page fields and no others."""

    def forward(self, batch: Batch, received: Activations | None = None) -> Tensor:
        """Returns final hidden states, from the tokens or from what the stage before has sent.

        It also lets `draft_state` or `dspark` observe the pass, so that no caller can leave their state stale.
        """

    def run_idle_pass(self) -> None:
        """Runs this rank's experts for the other data-parallel groups, when its own has no rows."""

    def logits(self, hidden: Tensor, draft: bool = False) -> Tensor:
        """Returns all the logits on every rank, so that each rank samples the same tokens itself.

        A draft's logits may cover only the first token ids.
        """
