"""What a model family provides. The rest of the engine knows a model only through these types. Imports no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

from kvbaton.engine.checkpoint.tensor_spec import TensorSpec as TensorSpec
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
    from kvbaton.kernels.ops import Ops


@dataclass(frozen=True)
class ModelConfig(ABC):
    """A checkpoint's `config.json`, checked, and all that follows from it. Each family has a subclass."""

    model_type: str
    vocab_size: int
    num_hidden_layers: int  # without the MTP layer
    n_routed_experts: int
    max_position_embeddings: int
    dtype: str
    # What the checkpoint has and the model leaves unused, or the other way round. A worker logs these as it starts.
    notices: tuple[str, ...] = field(default=(), kw_only=True, compare=False)

    DEFAULT_PAGE_SIZE: ClassVar[int] = 16
    MAX_DRAFT_DEPTH: ClassVar[int] = MAX_DRAFT_DEPTH  # lower if rejected drafts could overwrite state that is needed

    @classmethod
    @abstractmethod
    def config_keys(cls) -> set[str]:
        """Returns the keys of `config.json` that `from_hub` reads or checks, or that cannot change an answer."""

    @classmethod
    @abstractmethod
    def from_hub(cls, raw: dict[str, Any], tensor_names: Collection[str] | None) -> Self:
        """Raises InputError, naming the key, for what cannot be served. Dummy weights have no `tensor_names`."""

    @property
    @abstractmethod
    def has_mtp(self) -> bool: ...

    @abstractmethod
    def without_mtp(self) -> Self: ...

    @property
    @abstractmethod
    def dense_context(self) -> int:
        """The longest context in which attention still reads every token, or 0 if no length changes how it attends."""

    @property
    @abstractmethod
    def routed_experts(self) -> RoutedExperts: ...

    @abstractmethod
    def sharded_sizes(self) -> list[int]:
        """The sizes that tensor parallelism divides. The number of shards must divide them all."""

    @abstractmethod
    def list_tensors(self) -> Iterator[tuple[str, TensorSpec]]:
        """Every tensor that the model reads, by its name in the checkpoint."""

    @abstractmethod
    def page_fields(self, cache_dtype: str, page_size: int) -> Iterator[PageField]:
        """All the state that outlives a step. The order is part of the stored format. May refuse the page size."""

    def batch_columns(self, page_size: int) -> Iterator[Column]:
        """Those that its layers look up in `batch.columns`."""
        return iter(())

    @abstractmethod
    def fingerprint_values(self) -> dict[str, Any]:
        """Every setting that affects the arithmetic, as JSON. Once released, its keys and values must not change."""

    @abstractmethod
    def build(self, weights: WeightLoader, fields: ModelFields, rotary: RotaryTables) -> Model: ...

    def embeds_on(self, stage: Stage) -> bool:
        """The MTP layer takes embeddings too."""
        return stage.is_first or (stage.is_last and self.has_mtp)

    @cached_property
    def tensors(self) -> dict[str, TensorSpec]:
        return dict(self.list_tensors())

    @property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}


class Activations(NamedTuple):
    """All that one layer passes to the next."""

    hidden: Tensor
    selected: Tensor | None = None  # the positions that the last indexer chose, for layers that have none
    experts: Tensor | None = None  # between stages: those of the layers so far, if pages keep them


class MtpLayer(Protocol):
    carry: Tensor  # the page field with the hidden state of each page's last committed token

    def forward(self, embedded: Tensor, previous_hidden: Tensor, batch: Batch) -> Tensor:
        """The hidden state that predicts the next token, from each token and the hidden state before it."""

    def run_idle_pass(self) -> None:
        """In place of `forward`, when only other data-parallel groups have rows."""


class Model(Protocol):
    """One pipeline stage of a loaded model, which is usually all of it. Only the last has `mtp`, and gives logits.

    With one shard, its passes may only call ops and take views, so that they can be recorded.
    """

    ops: Ops

    @property
    def mtp(self) -> MtpLayer | None: ...

    def embed(self, batch: Batch) -> Tensor: ...

    def forward_layers(self, activations: Activations, batch: Batch) -> Activations:
        """This stage's. Writes their page fields, and no others."""

    def forward(self, batch: Batch, received: Activations | None = None) -> Tensor:
        """To final hidden states, from the tokens or the stage before. Writes the MTP rows too, drafting or not."""

    def run_idle_pass(self) -> None:
        """In place of a pass, when only other data-parallel groups have rows: runs this rank's experts for them."""

    def logits(self, hidden: Tensor, draft: bool = False) -> Tensor:
        """Whole on every rank, so each samples the same tokens for itself. A draft's may cover only the first ids."""
