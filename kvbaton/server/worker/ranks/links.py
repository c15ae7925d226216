"""Requests between the ranks of a worker, and the watch that they keep on each other."""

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
from kvbaton.server.protocol.rank_messages import Order, Ping, RankReply, RankRequest
from kvbaton.server.protocol.timeouts import RANK_DEAD_CONNECTION_S, RANK_STALL_S, RANK_TIMEOUT_S

if TYPE_CHECKING:
    from kvbaton.engine.distributed.mesh import Mesh

log = logging.getLogger(__name__)


class RankInfo(NamedTuple):
    peer: Peer  # as other workers know it. A follower has only an address
    descriptor: bytes  # of its transport


def abort_worker(reason: str) -> NoReturn:
    """Exit at once. Peers are told nothing, because another rank's writes may still be in flight."""
    log.error("%s, so this worker goes down", reason)
    os._exit(1)


def _watched_by(rank: int, parallel_sizes: ParallelSizes) -> list[int]:
    """Rank 0 watches all, a leader its group and rank 0, and a follower its leader. So one exit brings all down."""
    leader, *followers = parallel_sizes.ranks_of(parallel_sizes.place_of(rank).group)
    if rank == 0:
        return list(range(1, parallel_sizes.num_ranks))
    return [0, *followers] if rank == leader else [leader]


class RankLinks:
    """`ask` may be called from any thread, and the rest from the event loop.

    `carry_out` is given each order that arrives. It returns a future if the order has a reply.
    """

    def __init__(
        self,
        mesh: "Mesh",
        parallel_sizes: ParallelSizes,
        host: str,
        own: RankInfo,
        carry_out: Callable[[Order], "Future[Any] | None"],
    ) -> None:
        """All the ranks must make theirs at the same time. `host` is where the others reach this one."""
        rank = mesh.rank
        secret = mesh.gather_from_all(secrets.token_hex())[0]
        self._channel = Channel(
            "rank", None if resolve(host).is_loopback else secret, self._receive, RANK_DEAD_CONNECTION_S
        )
        port = self._channel.listen(host, 0) if parallel_sizes.num_ranks > 1 else 0
        self._peers = mesh.gather_from_all(Peer(self._channel.id, join_address(host, port)))
        self.ranks = mesh.gather_from_all(own)
        self._rank = rank
        self._watched = _watched_by(rank, parallel_sizes)
        self._carry_out = carry_out
        self._loop = asyncio.get_running_loop()
        self._clock = AwakeClock()
        self._rank_by_id = {peer.id: number for number, peer in enumerate(self._peers)}
        self._num_sent: Counter[tuple[int, type]] = Counter()  # by rank and kind of message
        self._num_received: Counter[tuple[int, type]] = Counter()
        self._waiting: dict[tuple[int, int], Future[list[int]]] = {}  # by rank and request
        self._last_heard: dict[int, float] = {}  # a rank that is still starting is not here, and has no timeout
        self._rank_0_is_stalled = False

    @property
    def is_stalled(self) -> bool:
        """Some rank is frozen or cut off, so no step can end."""
        return self._rank_0_is_stalled or bool(self._silent_for(RANK_STALL_S))

    def tell(self, rank: int, order: Order) -> int:
        """For an order that has no reply. Returns its serial."""
        serial = self._next_serial(rank, RankRequest)
        self._channel.send(self._peers[rank], RankRequest(serial, order))
        return serial

    def ask(self, rank: int, order: Order) -> "Future[list[int]]":
        """Orders arrive in the order of the calls. There is no timeout: a rank that stays silent ends the worker."""
        reply: Future[list[int]] = Future()

        def send() -> None:
            self._waiting[rank, self.tell(rank, order)] = reply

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
            case RankRequest(serial, order):
                if future := self._carry_out(order):
                    future.add_done_callback(partial(self._reply_from_any_thread, rank, serial))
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
        outcome = ([], str(error)) if error else (done.result() or [], None)
        self._loop.call_soon_threadsafe(self._reply, rank, request, *outcome)

    def _reply(self, rank: int, request: int, numbers: list[int], error: str | None) -> None:
        reply = RankReply(self._next_serial(rank, RankReply), request, numbers, error)
        self._channel.send(Peer(self._peers[rank].id), reply)  # on the asker's own connection
