"""Settles what can be known of a host's workers before their weights are downloaded or loaded. Imports no torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from kvbaton.engine.checkpoint import hub
from kvbaton.engine.checkpoint.weight_cache.folder import CacheFolder
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.hardware import find_gpus, free_host_memory
from kvbaton.engine.options import EngineOptions

Options = TypeVar("Options", bound=EngineOptions)


def pin_revisions(options: Options) -> Options:
    """Names each hub model by its commit, so that every process that gets these options loads the same files."""
    model = options.model_path
    draft = options.speculative_draft_model_path
    return replace(
        options,
        model_path=model and hub.pin(model, options.revision),
        revision=None,
        speculative_draft_model_path=draft and hub.pin(draft),
    )


def check_before_download(workers: Sequence[EngineOptions]) -> None:
    """Refuses flags that do not suit the model, and weights that do not fit, from the configs alone.

    `workers` are those that will share this host. A folder needs no download, so it is left to the exact checks.
    """
    paths = {path for worker in workers for path in (worker.model_path, worker.speculative_draft_model_path)}
    if not any(hub.is_hub_id(path) for path in paths if path):
        return
    configs = [EngineConfig(replace(worker, load_format="dummy")) for worker in workers]
    if workers[0].device == "cuda":
        memory = max(gpu.memory for gpu in find_gpus().values())
    else:
        memory = host_memory_per_rank(configs, free_host_memory())
    for config in configs:
        config.check_weights_fit(memory)


def host_weight_bytes(workers: Sequence[EngineConfig]) -> int:
    """Returns the memory that the weights of a host's CPU workers take together.

    Workers whose ranks divide the model alike map the same files, if the weight cache has room for those.
    """
    by_division = {(config.parallel_sizes, config.num_shards): config for config in workers}
    shared_bytes = sum(map(_local_weight_bytes, by_division.values()))
    folder = CacheFolder.of(workers[0].options)
    if workers[0].backend == "cpu" and folder and folder.could_hold(shared_bytes):
        return shared_bytes
    return sum(map(_local_weight_bytes, workers))


def host_memory_per_rank(workers: Sequence[EngineConfig], free_bytes: int) -> int:
    """Returns the memory that each rank of a host's CPU workers may plan with, as if its weights were its own.

    A rank charges its weights to the share of this memory that it may use. What sharing saves is added to that share.
    """
    saved_bytes = sum(map(_local_weight_bytes, workers)) - host_weight_bytes(workers)
    largest_share = max(config.memory_share for config in workers)
    return int(free_bytes + saved_bytes / largest_share) // sum(config.num_local_ranks for config in workers)


def _local_weight_bytes(config: EngineConfig) -> int:
    mean_bytes = sum(map(config.stage_weight_bytes, config.stages)) // len(config.stages)
    return config.num_local_ranks * mean_bytes
