"""Sets up one rank: the model with its pool, a transport into the pool, and links to other ranks."""

import gc
from typing import TYPE_CHECKING

from kvbaton.engine.config import EngineConfig
from kvbaton.engine.hardware import num_cores
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.addresses import resolve, route_to
from kvbaton.server.protocol.messages import Peer
from kvbaton.server.protocol.timeouts import TRANSPORT_TIMEOUT_S
from kvbaton.server.worker.ranks import rendezvous
from kvbaton.server.worker.ranks.links import RankInfo, RankLinks
from kvbaton.server.worker.shared_cores import SharedCores
from kvbaton.text.tiktoken_vocabulary import with_tokenizer_json
from kvbaton.transport.acknowledged import AcknowledgedTransport
from kvbaton.transport.base import Transport
from kvbaton.transport.tcp import TcpTransport
from kvbaton.transport.ucx import UcxTransport

if TYPE_CHECKING:
    from kvbaton.engine.runner.runner import ModelRunner
    from kvbaton.server.worker.ranks.local import LocalRank


def advertised_host(options: ServerOptions) -> str:
    """Returns the host that peers dial. With a wildcard `--host`, it is the route to the bootstrap."""
    if options.advertise_host:
        return options.advertise_host
    return route_to(options.bootstrap or "") if resolve(options.host).is_unspecified else options.host


def load_runner(options: ServerOptions, config: EngineConfig, rank: int) -> "ModelRunner":
    import torch

    from kvbaton.engine.runner.runner import ModelRunner
    from kvbaton.engine.runner.warm_up import warm_up
    from kvbaton.engine.runner.weight_sets import return_freed_memory

    # torch's idle threads spin, so torch gets only this rank's own cores, and after loading only one.
    cores = SharedCores.inherited()
    torch.set_num_threads(len(cores.own) if cores else options.threads or num_cores())
    if options.device == "cuda" and torch.cuda.is_available():  # if not, the backend says why
        torch.cuda.set_device(rank % config.num_local_ranks)
    rendezvous.join(rank, options)
    runner = ModelRunner(config, with_tokenizer_json)
    torch.set_num_threads(1)
    warm_up(runner)
    gc.collect()
    # A full collection holds the GIL, so later ones must not walk all that was imported and compiled.
    gc.freeze()
    return_freed_memory()
    return runner


def open_transport(options: ServerOptions, runner: "ModelRunner") -> Transport:
    pool = runner.pool.memory
    if options.disaggregation_transfer_backend == "tcp":
        bind_host = str(resolve(options.host))
        return TcpTransport(pool, bind_host, advertised_host(options), TRANSPORT_TIMEOUT_S)
    if options.disaggregation_transfer_backend == "libfabric":
        return AcknowledgedTransport(pool, "LIBFABRIC", TRANSPORT_TIMEOUT_S)
    return UcxTransport(pool, loopback=resolve(options.host).is_loopback, timeout_s=TRANSPORT_TIMEOUT_S)


def start_rank(
    options: ServerOptions,
    config: EngineConfig,
    rank: int,
    own: Peer,
) -> tuple["LocalRank", RankLinks]:
    """Returns once every rank of the worker has got as far."""
    from kvbaton.server.worker.ranks.local import LocalRank

    runner = load_runner(options, config, rank)
    local = LocalRank(runner, open_transport(options, runner))
    info = RankInfo(own, local.transport.descriptor)
    host = rendezvous.own_address(options)
    links = RankLinks(runner.mesh, config.parallel_sizes, host, info, local.start)
    rendezvous.calm_gloo_threads()
    return local, links
