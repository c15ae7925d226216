"""Loads and drops the model's weights. A runner has two sets of them while an update takes over."""

import ctypes
import logging
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from kvbaton.engine.cache.pool import PagePool
from kvbaton.engine.checkpoint.checkpoint import Checkpoint
from kvbaton.engine.checkpoint.digests import digest_share, weights_digest
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.distributed.group import TensorParallelGroup
from kvbaton.engine.distributed.mesh import Mesh
from kvbaton.engine.distributed.parallel_sizes import Stage
from kvbaton.engine.fingerprint import (
    Fingerprint,
    LoadedDigests,
    make_fingerprint,
    weights_id,
)
from kvbaton.engine.models.family import Model, ModelConfig
from kvbaton.engine.runner.batch import BatchRunner
from kvbaton.engine.runner.captured_stage import CapturedStage
from kvbaton.engine.runner.device import free_memory, refuse_if_no_room, use_device
from kvbaton.engine.runner.model_loader import LoadedModel, ModelLoader
from kvbaton.engine.sampling.sampler import Sampler
from kvbaton.engine.speculative.draft_state import DraftState
from kvbaton.engine.speculative.drafter import Drafter, DrafterTools, find_drafter
from kvbaton.kernels.ops import Ops

log = logging.getLogger(__name__)

_USABLE_SHARE = 0.8  # of free memory, for new weights. Loading and steps need some memory too


class WeightSet(NamedTuple):
    """Holds one set of weights with all that refers to them, so that dropping it frees them."""

    fingerprint: Fingerprint
    model: Model
    batch_runner: BatchRunner
    draft_state: DraftState
    drafter: Drafter | None  # None with speculation off, and before the last stage
    captured_stage: CapturedStage | None


def return_freed_memory() -> None:
    """Gives freed memory back to the system.

    It collects no garbage, since a full collection holds the GIL for so long that peers would miss
    this worker's heartbeats. So weights must be in no reference cycle when they are dropped.
    """
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim:  # without it, glibc would keep the memory
        malloc_trim(0)


class WeightSets:
    """Holds one rank's sets of weights by their ids, oldest first.

    The sets share one pool, in which their pages have different keys. Only the constructor needs
    the other ranks, so steps may run while another thread calls the methods.
    """

    def __init__(
        self,
        config: EngineConfig,
        *,
        mesh: Mesh,
        stage: Stage,
        ops: Ops,
        pool: PagePool,
        sampler: Sampler,
        context_length: int,
        max_decode_rows: int,
    ) -> None:
        """Loads the checkpoints that the flags name."""
        self._config = config
        self._mesh = mesh
        self._stage = stage
        self._ops = ops
        self._pool = pool
        self._sampler = sampler
        self._context_length = context_length
        self._max_decode_rows = max_decode_rows
        self._by_id: dict[bytes, WeightSet] = {}
        self._stage_buffers: dict[str, Tensor] = {}  # shared, so that an update can be captured before any step of it
        self._loader = ModelLoader(config, mesh=mesh, stage=stage, ops=ops, pool=pool, num_positions=context_length)

        if mesh.rank == 0:
            self._log_notices()
        owners = list(config.checkpoints) if stage.is_last else ["target"]
        loaded = {owner: self.load(config.checkpoints[owner], owner) for owner in owners}
        self.draft_model = loaded["draft"].model if "draft" in loaded else None
        digests = {owner: self._gather_digests(loaded.get(owner)) for owner in config.checkpoints}
        self.first_fingerprint = make_fingerprint(config, ops.numerics, digests)
        self.add(loaded["target"].model, digests["target"].weights)
        self._fallbacks_at_start = mesh.gather_from_all(self._loader.num_cache_fallbacks)  # by rank

    def __len__(self) -> int:
        return len(self._by_id)

    def __iter__(self) -> Iterator[bytes]:
        return iter(list(self._by_id))  # a copy, because another thread may add a set

    def __getitem__(self, id: bytes) -> WeightSet:
        return self._by_id[id]

    @property
    def newest_id(self) -> bytes:
        return list(self._by_id)[-1]

    @property
    def num_cache_fallbacks(self) -> int:
        """Counts private copies of the weights. Rank 0 counts all that the ranks started with, as some export none."""
        since_start = self._loader.num_cache_fallbacks - self._fallbacks_at_start[self._mesh.rank]
        return since_start + (sum(self._fallbacks_at_start) if self._mesh.rank == 0 else 0)

    def fingerprint_with(self, weights_digest: str) -> Fingerprint:
        return self.first_fingerprint | {"weights": weights_digest}

    def has_room_for(self, checkpoint: Checkpoint[ModelConfig], num_kept: int) -> bool:
        """Returns whether the checkpoint fits, once all but `num_kept` present sets are dropped."""
        config = self._config
        needed = config.bytes_of(checkpoint, self._stage)
        if num_kept and self._ops.pool_is_on_host:
            needed += self._pool.data.nbytes  # its untouched pages look free, and all may be so
        set_bytes = config.bytes_of(config.checkpoints["target"], self._stage)
        freed = max(0, len(self) - num_kept) * set_bytes
        free = free_memory(self._ops.device, config.num_local_ranks)
        if self._loader.maps_weights:  # mapped weights are in the page cache, and so look free too
            free = max(0, free - len(self) * set_bytes)
        return needed <= freed + _USABLE_SHARE * free

    def load(self, checkpoint: Checkpoint[ModelConfig], owner: str = "target") -> LoadedModel:
        """Builds this rank's share of a model. No step uses the model until it is given to `add`."""
        load = partial(self._loader.load, checkpoint, owner)
        loaded = refuse_if_no_room(f"loading the {owner} model", self._ops.device, load)
        return_freed_memory()
        return loaded

    def digest(self, checkpoint: Checkpoint[ModelConfig]) -> list[int]:
        """Returns the `read_digests` that `load` would, and makes its refusals, but keeps nothing."""
        group = TensorParallelGroup(self._mesh.tp, self._config.num_shards)
        return digest_share(checkpoint, group, self._stage, self._mesh.dp)

    def add(self, model: Model, weights_digest: str) -> WeightSet | None:
        """Makes a loaded model usable. It returns None if an equal set is here, since a step may be using that."""
        fingerprint = self.fingerprint_with(weights_digest)
        id = weights_id(fingerprint)
        if id in self._by_id:
            return None
        use_device(self._ops.device)
        batch_runner = self._make_batch_runner(model)
        sampled = self._sampler.sampled
        draft_state = DraftState(model, self.draft_model, batch_runner, sampled, self._config.page_size)
        self._by_id[id] = WeightSet(
            fingerprint=fingerprint,
            model=model,
            batch_runner=batch_runner,
            draft_state=draft_state,
            drafter=self._make_drafter(model, batch_runner),
            captured_stage=self._make_captured_stage(model, batch_runner),
        )
        return self._by_id[id]

    def drop(self, id: bytes) -> None:
        """Frees a set of weights, which no step may be using."""
        self._by_id.pop(id).batch_runner.close()
        self._loader.tidy_cache()
        return_freed_memory()

    def _log_notices(self) -> None:
        for owner, checkpoint in self._config.checkpoints.items():
            for notice in (*checkpoint.config.notices, *checkpoint.file_notices):
                log.warning("%s model: %s", owner, notice)

    def _gather_digests(self, loaded: LoadedModel | None) -> LoadedDigests:
        """Combines the digests of what all the ranks have read. Rank 0 has part of every model."""
        own = (loaded.rope_digest, loaded.read_digests) if loaded else ("", [])
        rope_digests, read_digests = zip(*self._mesh.gather_from_all(own), strict=True)
        return LoadedDigests(rope_digests[0], weights_digest(list(chain(*read_digests))))

    def _can_capture(self) -> bool:
        # The CPU's capture can hold an exchange between data-parallel groups, but no sum of shards.
        return self._ops.captures_collectives or self._config.num_shards == 1

    def _make_batch_runner(self, model: Model) -> BatchRunner:
        config = self._config
        max_rows = config.chunk_size + self._max_decode_rows
        dense_contexts = [each.config.dense_context for each in config.checkpoints.values()]
        return BatchRunner(
            self._ops,
            self._sampler.sampled,
            max_rows=max_rows,
            max_captured_rows=self._max_decode_rows if self._ops.defers_results else max_rows,
            max_sequences=config.options.max_running_requests,
            context_length=self._context_length,
            page_size=config.page_size,
            extra_columns=config.batch_columns,
            smallest_context=min(filter(None, dense_contexts), default=self._context_length),
            captures=self._can_capture(),
            lookups=model.lookups,
        )

    def _make_drafter(self, model: Model, batch_runner: BatchRunner) -> Drafter | None:
        drafter_class = find_drafter(self._config.speculative_algorithm)
        if drafter_class is None or not self._stage.is_last:
            return None
        tools = DrafterTools(
            model=model,
            draft_model=self.draft_model,
            batch_runner=batch_runner,
            sampler=self._sampler,
            max_sequences=self._config.options.max_running_requests,
            page_size=self._config.page_size,
        )
        return drafter_class(tools)

    def _make_captured_stage(self, model: Model, batch_runner: BatchRunner) -> CapturedStage | None:
        if self._mesh.pp.size == 1 or not self._ops.defers_results:
            return None
        if self._config.options.enable_return_routed_experts:
            return None  # the experts pass between stages in tensors that grow with each layer
        return CapturedStage(model, batch_runner, self._stage, self._stage_buffers)
