"""Starts the ranks of one worker on this host, unless torchrun has."""

import logging
import os
import threading
from dataclasses import replace

from kvbaton.cli.child import EXIT_NO_ROOM, REFUSALS, ChildProcess, refusal_status
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.hardware import find_gpus, num_cores
from kvbaton.refusals import InputError
from kvbaton.rounding import divisors
from kvbaton.server.options import ServerOptions
from kvbaton.server.worker.ranks import rendezvous

log = logging.getLogger(__name__)

_RANK_VARIABLE = "KVBATON_RANK"  # set in a rank that another process has started
_SIZE_FLAGS = "--tp-size, --dp-size and --pp-size"
_TORCHRUN_VARIABLES = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}


def adopt_torchrun(options: ServerOptions) -> ServerOptions:
    """Under torchrun, its environment says how many ranks there are and which this is."""
    env = os.environ
    if _RANK_VARIABLE in env or not _TORCHRUN_VARIABLES.issubset(env):
        return options
    world_size = int(env["WORLD_SIZE"])
    if options.tp_size == 1:  # tensor parallelism takes the ranks that the other sizes leave
        dp_size = 1 if options.enable_dp_attention else options.dp_size
        options = replace(options, tp_size=max(1, world_size // (dp_size * options.pp_size)))
    num_ranks = options.parallel_sizes.num_ranks
    if num_ranks != world_size:
        raise InputError(f"{_SIZE_FLAGS} make {num_ranks} ranks, but WORLD_SIZE is {world_size}")
    env[_RANK_VARIABLE] = env["RANK"]
    env[rendezvous.URL_VARIABLE] = "env://"
    return replace(
        options,
        nnodes=world_size // int(env.get("LOCAL_WORLD_SIZE", 1)),
        dist_init_addr=f"{env['MASTER_ADDR']}:{env['MASTER_PORT']}",
    )


def start_ranks(options: ServerOptions) -> tuple[int, ServerOptions]:
    """Returns this process's rank, and its options. The first rank on each host starts the others there."""
    num_ranks = options.parallel_sizes.num_ranks
    ranks_per_host, uneven = divmod(num_ranks, options.nnodes)
    if uneven:
        valid = ", ".join(map(str, divisors(num_ranks)))
        raise InputError(f"--nnodes must divide the {num_ranks} ranks that {_SIZE_FLAGS} make; these do: {valid}")
    if options.node_rank >= options.nnodes:
        raise InputError("--node-rank must be below --nnodes")
    if options.nnodes > 1 and not options.dist_init_addr:
        raise InputError("--nnodes needs --dist-init-addr, where node 0 listens for the others")
    if num_ranks == 1:
        return 0, options
    options = replace(options, threads=options.threads or max(1, num_cores() // ranks_per_host))
    if _RANK_VARIABLE in os.environ:
        rank = int(os.environ[_RANK_VARIABLE])
    else:
        rank = options.node_rank * ranks_per_host
        _start_others(options, range(rank + 1, rank + ranks_per_host))
    if options.device == "cuda":
        _check_num_gpus(ranks_per_host)
    return rank, options


def _start_others(options: ServerOptions, ranks: range) -> None:
    EngineConfig(options, check_gpus=False)  # so that a mistake is reported only once
    os.environ[rendezvous.URL_VARIABLE] = rendezvous.new_url(options)
    for rank in ranks:
        child = ChildProcess(f"rank {rank}", "worker", options, {_RANK_VARIABLE: str(rank)})
        child.start()
        threading.Thread(target=_exit_with, args=(child,), name="rank-watch", daemon=True).start()


def _exit_with(child: ChildProcess) -> None:
    assert child.process is not None
    status = child.process.wait()
    if status in REFUSALS:
        os._exit(refusal_status(status == EXIT_NO_ROOM))
    log.error("%s exited with status %d, so this worker goes down", child.name, status)
    os._exit(1)


def _check_num_gpus(ranks_per_host: int) -> None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = len(visible.split(",") if visible else find_gpus())
    if count < ranks_per_host:
        raise InputError(f"{ranks_per_host} ranks on this host need {ranks_per_host} GPUs, and {count} are visible")
