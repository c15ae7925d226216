"""Sends tasks between the ranks of a worker, and has the ranks watch each other."""

import asyncio
import logging
import os
import secrets
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from kvbaton.engine.distributed.parallel_sizes import ParallelSizes
from kvbaton.server.protocol.addresses import join_address, resolve
from kvbaton.server.protocol.channel import Channel
from kvbaton.server.protocol.clock import AwakeClock
from kvbaton.server.protocol.messages import Gone, Message, Peer
from kvbaton.server.protocol.rank_messages import Ping, RankReply, RankRequest, RankTask
from kvbaton.server.protocol.timeouts import RANK_DEAD_CONNECTION_S, RANK_STALL_S, RANK_TIMEOUT_S

if TYPE_CHECKING:
    from kvbaton.engine.distributed.mesh import Mesh

log = logging.getLogger(__name__)


class RankInfo(NamedTuple):
    peer: Peer  # as other workers know it. A follower has only an address
    descriptor: bytes  # of its transport


def abort_worker(reason: str) -> NoReturn:
    """Exits at once. Peers are told nothing, because another rank's writes may still be in flight."""
    log.error("%s, so this worker goes down", reason)
    os._exit(1)


def _watched_by(rank: int, parallel_sizes: ParallelSizes) -> list[int]:
    """Lists the ranks that this one pings, so that any rank's exit brings all down.

    Rank 0 watches all, another leader watches its group and rank 0, and a follower its leader.
    """
    leader, *followers = parallel_sizes.ranks_of(parallel_sizes.coordinates_of(rank).group)
    if rank == 0:
        return list(range(1, parallel_sizes.num_ranks))
    return [0, *followers] if rank == leader else [leader]


def _abort_if_failed(done: "Future[Any]") -> None:
    """Ends the worker if a task has failed whose sender awaits no reply, and so would never know."""
    error = done.exception()
    if error:
        log.error("a task from the leader failed", exc_info=error)
        abort_worker("this rank is out of step")


class RankLinks:
    """Connects this rank to the others. Any thread may call `ask`, and only the event loop the rest."""

    def __init__(
        self,
        mesh: "Mesh",
        parallel_sizes: ParallelSizes,
        host: str,
        own: RankInfo,
        start_task: Callable[[RankTask], "Future[Any]"],
    ) -> None:
        """Must be called on all the ranks at the same time.

        `host` is where the others reach this rank. `start_task` is given each task that arrives.
        """
        shared_secret = mesh.gather_from_all(secrets.token_hex())[0]
        secret = None if resolve(host).is_loopback else shared_secret
        self._channel = Channel("rank", secret, self._receive, RANK_DEAD_CONNECTION_S)
        port = self._channel.listen(host, 0) if parallel_sizes.num_ranks > 1 else 0
        self._peers = mesh.gather_from_all(Peer(self._channel.id, join_address(host, port)))
        self.ranks = mesh.gather_from_all(own)
        self._watched = _watched_by(mesh.rank, parallel_sizes)
        self._start_task = start_task
        self._loop = asyncio.get_running_loop()
        self._clock = AwakeClock()
        self._rank_by_id = {peer.id: number for number, peer in enumerate(self._peers)}
        self._num_sent: Counter[tuple[int, type]] = Counter()  # by rank and kind of message
        self._num_received: Counter[tuple[int, type]] = Counter()
        self._waiting: dict[tuple[int, int], Future[list[int]]] = {}  # by rank and request
        self._last_heard: dict[int, float] = {}  # it lacks a rank that is starting, which has no timeout
        self._rank_0_is_stalled = False

    @property
    def is_stalled(self) -> bool:
        """Says whether some rank is frozen or cut off, so that no step can end."""
        return self._rank_0_is_stalled or bool(self._silent_for(RANK_STALL_S))

    def tell(self, rank: int, task: RankTask) -> None:
        """Sends a task that gets no reply."""
        serial = self._next_serial(rank, RankRequest)
        self._channel.send(self._peers[rank], RankRequest(serial, task, wants_reply=False))

    def ask(self, rank: int, task: RankTask) -> "Future[list[int]]":
        """Sends a task, and returns its reply. Tasks arrive in the order of the calls.

        There is no timeout: a rank that stays silent ends the worker.
        """
        reply: Future[list[int]] = Future()

        def send() -> None:
            serial = self._next_serial(rank, RankRequest)
            self._waiting[rank, serial] = reply
            self._channel.send(self._peers[rank], RankRequest(serial, task))

        self._loop.call_soon_threadsafe(send)
        return reply

    def tick(self) -> None:
        for rank in self._silent_for(RANK_TIMEOUT_S):
            abort_worker(f"rank {rank} does not answer")
        for rank in self._watched:
            self.ask(rank, Ping(self.is_stalled))
        self._channel.tick()

    def _receive(self, sender: str, message: Message) -> None:
        rank = self._rank_by_id.get(sender)
        if rank is None or not isinstance(message, RankRequest | RankReply | Gone):
            return
        if isinstance(message, Gone):
            abort_worker(f"rank {rank} has gone")
        if message.serial != self._num_received[rank, type(message)]:
            abort_worker(f"a message from rank {rank} was lost")
        self._num_received[rank, type(message)] += 1
        self._last_heard[rank] = self._clock()
        match message:
            case RankRequest(serial, Ping(is_stalled)):
                if rank == 0:
                    self._rank_0_is_stalled = is_stalled
                self._reply(rank, serial, [], None)
            case RankRequest(serial, task, wants_reply):
                reply = partial(self._reply_from_any_thread, rank, serial)
                self._start_task(task).add_done_callback(reply if wants_reply else _abort_if_failed)
            case RankReply(_, request, numbers, None):
                self._waiting.pop((rank, request)).set_result(numbers)
            case RankReply(_, request, _, error):
                self._waiting.pop((rank, request)).set_exception(ConnectionError(error))

    def _silent_for(self, seconds: float) -> list[int]:
        now = self._clock()
        return [rank for rank in self._watched if now - self._last_heard.get(rank, now) > seconds]

    def _next_serial(self, rank: int, kind: type) -> int:
        self._num_sent[rank, kind] += 1
        return self._num_sent[rank, kind] - 1

    def _reply_from_any_thread(self, rank: int, request: int, done: "Future[Any]") -> None:
        error = done.exception()
        if error:
            self._loop.call_soon_threadsafe(self._reply, rank, request, [], str(error))
        else:
            self._loop.call_soon_threadsafe(self._reply, rank, request, done.result() or [], None)

    def _reply(self, rank: int, request: int, numbers: list[int], error: str | None) -> None:
        reply = RankReply(self._next_serial(rank, RankReply), request, numbers, error)
        self._channel.send(Peer(self._peers[rank].id), reply)  # on the asker's own connection
