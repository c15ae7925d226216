"""Divides one host's cores, memory and GPUs among the workers of `kvbaton serve`."""

import math
import os
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple

from kvbaton.cli.child import ChildProcess
from kvbaton.cli.one_host_transport import with_one_host_transport
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.hardware import find_gpus, free_host_memory, num_cores
from kvbaton.engine.preflight import host_memory_per_rank
from kvbaton.refusals import InputError
from kvbaton.server.options import ServerOptions
from kvbaton.server.worker import shared_cores
from kvbaton.transport.ucx import ONE_HOST_ENVIRONMENT

_TWO_COPIES_SHARE = 0.9  # of a rank's memory


class RankShare(NamedTuple):
    gpu: str | None
    memory: int


def share_devices(device: str, num_ranks: int) -> list[RankShare]:
    """Assigns GPUs to ranks round-robin. If there are too few, the ranks on one GPU share its memory."""
    if device == "cpu":
        return [RankShare(None, free_host_memory() // num_ranks)] * num_ranks
    gpus = find_gpus()
    assigned = list(islice(cycle(gpus), num_ranks))
    return [RankShare(gpu, gpus[gpu].memory // assigned.count(gpu)) for gpu in assigned]


def count_ranks(options: ServerOptions) -> int:
    """Counts the ranks of all the workers."""
    return sum(options.for_role(role).parallel_sizes.num_ranks for role in options.worker_roles)


def memory_per_rank(options: ServerOptions) -> int:
    """Returns the bytes that every rank can count on."""
    return min(share.memory for share in share_devices(options.device, count_ranks(options)))


def memory_to_plan_with(configs: list[EngineConfig], rank_bytes: int) -> int:
    """Adds to a rank's memory what the workers save by sharing weights. `configs` has one entry for each worker."""
    if configs[0].options.device != "cpu":
        return rank_bytes
    return host_memory_per_rank(configs, rank_bytes * sum(config.num_local_ranks for config in configs))


def with_common_tp_slices(options: ServerOptions) -> ServerOptions:
    """Cuts the model alike for both roles, so that their pages have the same bits."""
    tp_sizes = (options.for_role(role).parallel_sizes.tp for role in options.worker_roles)
    return replace(options, tp_slices=options.tp_slices or math.lcm(*tp_sizes))


def plan_workers(options: ServerOptions) -> list[ChildProcess]:
    """Returns the workers, which are not started yet. Decode workers come first, and get any cores left over."""
    options = with_common_tp_slices(with_one_host_transport(options))
    roles = options.worker_roles
    sizes = {role: options.for_role(role).parallel_sizes for role in roles}

    total_ranks = count_ranks(options)
    shares = share_devices(options.device, total_ranks)
    configs = {role: EngineConfig(options.for_role(role)) for role in sizes}
    memory = memory_to_plan_with([configs[role] for role in roles], memory_per_rank(options))
    num_pages = {role: config.num_pool_pages(memory) for role, config in configs.items()}
    # Workers load an update at the same moment, so none can tell alone whether the memory that it sees is its own.
    fits_twice = all(_weights_fit_twice(config, num_pages[role], memory) for role, config in configs.items())

    cores_per_rank, spare_cores = divmod(num_cores(), total_ranks)
    workers = []
    first_rank = 0
    for role in roles:
        end_rank = first_rank + sizes[role].num_ranks
        cores = cores_per_rank + 1 if end_rank <= spare_cores else cores_per_rank
        worker_options = replace(
            options.for_role(role),
            threads=options.threads or max(1, cores),
            max_total_tokens=num_pages[role] * configs[role].page_size,
            mem_fraction_static=None,
            update_weights_in_place=options.update_weights_in_place or not fits_twice,
        )
        environment = _worker_environment(shares[first_rank:end_rank])
        workers.append(ChildProcess(f"{role} worker", "worker", worker_options, environment))
        first_rank = end_rank

    has_kernel_threads = all(config.backend == "cpu" for config in configs.values())
    has_several_single_ranks = len(workers) > 1 and len(workers) == total_ranks
    if has_kernel_threads and not options.threads and has_several_single_ranks and total_ranks <= num_cores():
        _lend_idle_cores(workers)
    return workers


def _weights_fit_twice(config: EngineConfig, num_pages: int, memory: int) -> bool:
    """Says whether each stage's ranks have room for an update beside the current weights and the pool."""
    for stage in config.stages:
        pool_bytes = num_pages * len(config.layout.bytes_of(stage))
        if 2 * config.stage_weight_bytes(stage) + pool_bytes >= _TWO_COPIES_SHARE * memory:
            return False
    return True


def _worker_environment(shares: list[RankShare]) -> dict[str, str]:
    """`shares` has one entry for each of the worker's ranks."""
    gpus = [share.gpu for share in shares if share.gpu]
    num_distinct = len(set(gpus))
    if num_distinct < len(gpus):
        raise InputError(f"a worker of {len(shares)} ranks needs {len(shares)} GPUs, and this host has {num_distinct}")
    environment = {name: value for name, value in ONE_HOST_ENVIRONMENT.items() if name not in os.environ}
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return environment


def _lend_idle_cores(workers: list[ChildProcess]) -> None:
    """Gives each worker a thread for every core. A worker owns as many cores as it had threads, and borrows others."""
    busy_flags = shared_cores.new_busy_flags(num_cores())
    first_core = 0
    for worker in workers:
        own_cores = range(first_core, first_core + (worker.options.threads or 1))
        worker.environment |= shared_cores.environment_for(busy_flags, own_cores)
        worker.inherited_file = busy_flags
        worker.options = replace(worker.options, threads=num_cores())
        first_core = own_cores.stop
