"""Builds one rank's share of a model. On a CPU, its weights are mapped from the weight cache if they can be."""

import logging
from functools import partial
from typing import NamedTuple

from kvbaton.engine.cache.pool import PagePool
from kvbaton.engine.checkpoint.checkpoint import Checkpoint
from kvbaton.engine.checkpoint.loader import Keep, WeightLoader, keep_in_memory
from kvbaton.engine.checkpoint.weight_cache.folder import CacheFolder
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.distributed.group import TensorParallelGroup
from kvbaton.engine.distributed.mesh import Mesh
from kvbaton.engine.distributed.parallel_sizes import Stage
from kvbaton.engine.fingerprint import json_digest
from kvbaton.engine.models.family import Model, ModelConfig
from kvbaton.engine.models.rope import RotaryTables
from kvbaton.engine.runner.device import use_device
from kvbaton.kernels.ops import DeviceOps, Ops

log = logging.getLogger(__name__)


class LoadedModel(NamedTuple):
    model: Model
    rope_digest: str
    read_digests: list[int]  # of what this rank has read


class ModelLoader:
    """Loads the served model, an update of it, or a draft model. An `owner` is "target" or "draft"."""

    def __init__(
        self, config: EngineConfig, *, mesh: Mesh, stage: Stage, ops: Ops, pool: PagePool, num_positions: int
    ) -> None:
        self._config = config
        self._mesh = mesh
        self._stage = stage
        self._ops = ops
        self._pool = pool
        self._num_positions = num_positions
        self._cache_folder = CacheFolder.of(config.options) if ops.packing else None
        self.num_cache_fallbacks = 0
        self.maps_weights = False  # whether the last model that was loaded is mapped

    def load(self, checkpoint: Checkpoint[ModelConfig], owner: str) -> LoadedModel:
        use_device(self._ops.device)
        if self._cache_folder:
            try:
                loaded = self._build_shared(self._cache_folder, checkpoint, owner)
            except OSError as error:  # if it is the checkpoint that cannot be read, the next attempt says so
                log.warning(
                    "this process keeps a private copy of the weights, because the cache in %s cannot have them: %s. "
                    "--weight-cache-dir can name another place",
                    self._cache_folder.path,
                    error,
                )
                self.num_cache_fallbacks += 1
            else:
                self.maps_weights = True
                return loaded
        loaded = self._build(checkpoint, owner, keep_in_memory)
        self.maps_weights = False
        return loaded

    def tidy_cache(self) -> None:
        """Removes the files of updates that no process uses any more."""
        if self._cache_folder:
            self._cache_folder.tidy()

    def _build_shared(self, folder: CacheFolder, checkpoint: Checkpoint[ModelConfig], owner: str) -> LoadedModel:
        from kvbaton.engine.checkpoint.weight_cache.sharing import shared_weights  # a GPU need not have xxhash

        config = self._config
        settings: list[object] = [self._ops.packing, self._ops.numerics, config.dtype, config.options.quantization]
        num_bytes = config.stage_weight_bytes(self._stage) - config.bytes_of(config.checkpoints["target"], self._stage)
        if owner == "target":
            places = [(axis.rank, axis.size) for axis in (self._mesh.tp, self._mesh.dp)]
            settings += [config.num_shards, self._stage, places]
            num_bytes = config.bytes_of(checkpoint, self._stage)
        with shared_weights(folder, checkpoint, settings, num_bytes) as file:
            loaded = self._build(checkpoint, owner, file.keep)
            return loaded._replace(read_digests=file.finish(loaded.read_digests))

    def _build(self, checkpoint: Checkpoint[ModelConfig], owner: str, keep: Keep) -> LoadedModel:
        config = self._config
        ops = self._ops
        make_loader = partial(
            WeightLoader,
            checkpoint,
            ops,
            config.dtype,
            config.options.quantization,
            keep=keep,
            has_integer_products=config.matmul_dtype == "int8",
        )
        if owner == "target":
            device_ops = ops if isinstance(ops, DeviceOps) else None
            group = TensorParallelGroup(self._mesh.tp, config.num_shards, device_ops)
            weights = make_loader(group, self._stage, self._mesh.dp)
        else:  # every rank of the last stage has all of a draft model
            weights = make_loader(TensorParallelGroup())
        rotary = RotaryTables(config.context_length, self._num_positions, ops.device)
        model = checkpoint.config.build(weights, self._pool.fields_of(owner), rotary)
        return LoadedModel(model, json_digest(rotary.frequencies), weights.read_digests)
