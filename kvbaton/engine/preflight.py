"""Settles what can be known of a hub's model before its weights are downloaded. Imports no torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from kvbaton.engine.checkpoint import hub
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
        memory = free_host_memory() // sum(config.num_local_ranks for config in configs)
    for config in configs:
        config.check_weights_fit(memory)
