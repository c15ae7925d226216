"""Makes one-sided writes through NIXL, on UCX or libfabric.

One thread owns the NIXL agent, because posting a write can block for as long as the copy takes.
"""

import itertools
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kvbaton.refusals import InputError
from kvbaton.transport.base import Range, Region

# The thread sleeps between polls that found nothing to do. Each poll takes a core from a step, so
# the sleeps grow as a wait goes on.
_MIN_POLL_INTERVAL_S = 0.001
_MAX_POLL_INTERVAL_S = 0.005
_POLL_SHARE_OF_WAIT = 0.03
_BUSY_POLL_S = 0.0001  # a poll that takes this long was moving data
_FORGET_PEER_AFTER_S = 300.0
_HINT = "or use --disaggregation-transfer-backend tcp"
_REMEDIES = {  # for a backend that does not start
    "UCX": "check UCX_TLS and UCX_NET_DEVICES",
    "LIBFABRIC": "install libfabric 1.21 or later, hwloc 2, and CUDA's runtime and driver",
}


class Descriptor(msgspec.Struct, array_like=True):
    agent: str
    metadata: bytes
    address: int
    gpu: int | None
    boot_id: str  # equal for the processes of one machine, even in different containers


@dataclass
class _KnownPeer:
    last_used: float
    has_failed: bool = False
    route: str = ""  # known once a write has landed


class PostedWrite(NamedTuple):
    serial: int
    peer: Descriptor
    handle: Any
    done: "Future[None]"


def _memory_type(gpu: int | None) -> str:
    return "DRAM" if gpu is None else "VRAM"


def _poll_interval(waited_s: float) -> float:
    at_least_min = max(waited_s * _POLL_SHARE_OF_WAIT, _MIN_POLL_INTERVAL_S)
    return min(at_least_min, _MAX_POLL_INTERVAL_S)


def _start_agent(name: str, backend: str) -> Any:
    # NIXL's exceptions have only a code, and the reason is in its log. NIXL also warns there of
    # devices left unused.
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    try:
        from nixl import nixl_agent, nixl_agent_config
    except ImportError as error:
        raise InputError(f"{backend} needs nixl ({error}); {_HINT}") from None
    try:
        # NIXL's own progress thread never sleeps.
        agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=False, backends=[]))
        agent.create_backend(backend)
    except Exception as error:  # NIXL's errors have no common base
        advice = f"{_REMEDIES[backend]}, {_HINT}"
        raise InputError(f"NIXL cannot start its {backend} backend ({error}); {advice}") from None
    return agent


class NixlTransport:
    """`backend` is NIXL's name for the plugin: "UCX" or "LIBFABRIC"."""

    def __init__(self, region: Region, backend: str) -> None:
        name = uuid.uuid4().hex  # a name that was used before is refused
        self._region = region
        self._backend = backend
        self._agent = _start_agent(name, backend)
        if isinstance(region, np.ndarray):
            address = region.ctypes.data
            gpu = None
        else:
            address = region.address
            gpu = region.gpu
        try:
            self._agent.register_memory([(address, region.nbytes, gpu or 0, "")], _memory_type(gpu))
        except Exception as error:
            problem = f"{backend} cannot register the pool as {_memory_type(gpu)} ({error})"
            raise InputError(f"{problem}; {_HINT}") from None
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        self._own = Descriptor(name, self._agent.get_agent_metadata(), address, gpu, boot_id)
        self.descriptor = msgspec.msgpack.encode(self._own)
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._posted: list[PostedWrite] = []
        self._serials = itertools.count()
        # NIXL has been told of these peers. The keys are their agents' names.
        self._peers: dict[str, _KnownPeer] = {}
        self._expects_writes = False
        self._closed = False
        self._thread = threading.Thread(target=self._run, name=backend.lower(), daemon=True)
        self._thread.start()

    def write(self, peer: bytes, ranges: list[Range]) -> "Future[None]":
        done: Future[None] = Future()
        self._jobs.put(partial(self._post, peer, ranges, done))
        return done

    def route_to(self, peer: bytes) -> str:
        known = self._peers.get(msgspec.msgpack.decode(peer, type=Descriptor).agent)
        return known.route if known else ""

    def expect_writes(self, expected: bool) -> None:
        if expected != self._expects_writes:
            self._expects_writes = expected
            self._jobs.put(None)  # wakes the thread

    def ping(self) -> "Future[None]":
        done: Future[None] = Future()
        if self._thread.is_alive():
            self._jobs.put(partial(done.set_result, None))
        else:
            done.set_exception(RuntimeError(f"the {self._backend} thread has ended"))
        return done

    def close(self) -> None:
        self._closed = True
        self._jobs.put(None)
        self._thread.join(1)

    def _find_route(self, peer: Descriptor) -> str:
        """Names the way that the first write to this peer has just taken.

        NIXL itself tells only the backend.
        """
        return self._backend.lower()

    def _notification_for(self, serial: int) -> bytes:
        """Returns what the peer is told once that write has landed. By default that is nothing."""
        return b""

    def _make_progress(self) -> None:
        self._agent.get_new_notifs()

    def _state_of(self, posted: PostedWrite) -> str:
        """Returns "PROC" while the write is in flight, and then "DONE" or why it failed."""
        try:
            return str(self._agent.check_xfer_state(posted.handle))
        except Exception as error:
            return str(error)

    def _run(self) -> None:
        """Runs jobs and polls NIXL. No bytes move unless both the writer and the target poll."""
        if self._own.gpu is not None:
            # Any copy gives this thread the CUDA context, which the backend expects to find.
            self._region[0]
        busy = False
        last_active = time.monotonic()
        while not self._closed:
            must_poll = self._posted or self._expects_writes
            interval = _poll_interval(waited_s=time.monotonic() - last_active)
            with suppress(queue.Empty):
                job = self._jobs.get(block=not busy, timeout=interval if must_poll else None)
                if job:
                    job()
            began = time.thread_time()
            self._make_progress()
            self._posted = [posted for posted in self._posted if not self._finished(posted)]
            busy = time.thread_time() - began > _BUSY_POLL_S
            if busy or self._posted or not must_poll:
                last_active = time.monotonic()

    def _pieces(self, side: Descriptor, pieces: list[tuple[int, int]]) -> Any:
        places = [(side.address + offset, size, side.gpu or 0) for offset, size in pieces]
        return self._agent.get_xfer_descs(places, _memory_type(side.gpu))

    def _post(self, descriptor: bytes, ranges: list[Range], done: "Future[None]") -> None:
        name = ""
        try:
            peer = msgspec.msgpack.decode(descriptor, type=Descriptor)
            name = peer.agent
            self._connect(peer)
            sources = self._pieces(self._own, [(r.source, r.size) for r in ranges])
            targets = self._pieces(peer, [(r.target, r.size) for r in ranges])
            serial = next(self._serials)
            notification = self._notification_for(serial)
            handle = self._agent.initialize_xfer("WRITE", sources, targets, name, notification)
            self._agent.transfer(handle)
            self._posted.append(PostedWrite(serial, peer, handle, done))
        except Exception as error:
            self._fail(name, done, str(error))

    def _connect(self, peer: Descriptor) -> None:
        """Tells NIXL of a new peer.

        After a failure, this connects afresh as soon as no other write to that peer is in flight.
        """
        now = time.monotonic()
        known = self._peers.get(peer.agent)
        if known:
            known.last_used = now
        if known is None or known.has_failed:
            self._forget_unused_peers(now)
        if peer.agent not in self._peers:
            self._agent.add_remote_agent(peer.metadata)
            self._peers[peer.agent] = _KnownPeer(last_used=now)

    def _forget_unused_peers(self, now: float) -> None:
        """A peer with a write in flight is kept, however old that write is.

        NIXL would report the write as failed without stopping it, and its source pages would then
        be reused.
        """
        in_flight = {posted.peer.agent for posted in self._posted}
        for name, peer in list(self._peers.items()):
            is_unused = now - peer.last_used > _FORGET_PEER_AFTER_S
            if name not in in_flight and (peer.has_failed or is_unused):
                del self._peers[name]
                with suppress(Exception):  # NIXL drops a disconnected peer by itself
                    self._agent.remove_remote_agent(name)

    def _finished(self, posted: PostedWrite) -> bool:
        state = self._state_of(posted)
        if state == "PROC":
            return False
        with suppress(Exception):
            posted.handle.release()
        if state == "DONE":
            peer = self._peers[posted.peer.agent]
            peer.route = peer.route or self._find_route(posted.peer)
            posted.done.set_result(None)
        else:
            self._fail(posted.peer.agent, posted.done, state)
        return True

    def _fail(self, name: str, done: "Future[None]", reason: str) -> None:
        if name in self._peers:
            self._peers[name].has_failed = True
        done.set_exception(ConnectionError(f"{self._backend}: {reason}"))
