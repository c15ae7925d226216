"""One-sided UCX writes, through NIXL. One thread owns the agent: posting can block for a whole copy."""

import logging
import os
import queue
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kvbaton.transport import ucx_log
from kvbaton.transport.base import Range, Region

log = logging.getLogger(__name__)

# Between polls that found nothing to do. Each takes a core from a step, so they thin out as a wait goes on.
_MIN_POLL_INTERVAL_S, _MAX_POLL_INTERVAL_S, _POLL_SHARE_OF_WAIT = 0.001, 0.005, 0.03
_BUSY_POLL_S = 0.0001  # a poll that takes this long was moving data
_FORGET_PEER_AFTER_S = 300.0


class _Descriptor(msgspec.Struct, array_like=True):
    agent: str
    metadata: bytes
    address: int
    gpu: int | None = None


class _Posted(NamedTuple):
    peer: str
    handle: Any
    done: "Future[None]"
    num_bytes: int
    began: float


def _memory_type(gpu: int | None) -> str:
    return "DRAM" if gpu is None else "VRAM"


class UcxTransport:
    def __init__(self, region: Region, loopback: bool, timeout_s: float) -> None:
        os.environ.setdefault("UCX_TCP_USER_TIMEOUT", f"{timeout_s:g}s")  # a dead link becomes an error
        os.environ.setdefault("UCX_MM_ERROR_HANDLING", "y")  # or same-host traffic goes over TCP
        os.environ.setdefault("UCX_CMA_SEG_SIZE", "8m")  # on one host, a page is one system call
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")  # its exceptions have only a code; the reason is in its log
        if loopback:
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        ucx_log.capture()
        try:
            from nixl import nixl_agent, nixl_agent_config
        except ImportError as error:
            raise ValueError(f"UCX needs nixl ({error}); or use --disaggregation-transfer-backend tcp") from None
        name = uuid.uuid4().hex  # a name that was used before is refused
        self._region = region
        address, gpu = (region.ctypes.data, None) if isinstance(region, np.ndarray) else (region.address, region.gpu)
        try:
            self._agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=False))  # that thread never sleeps
            self._agent.register_memory([(address, region.nbytes, gpu or 0, "")], _memory_type(gpu))
        except Exception as error:
            hint = "or use --disaggregation-transfer-backend tcp"
            raise ValueError(f"UCX cannot register the pool as {_memory_type(gpu)} ({error}); {hint}") from None
        finally:
            ucx_log.relay()
        self._own = _Descriptor(name, self._agent.get_agent_metadata(), address, gpu)
        self.descriptor = msgspec.msgpack.encode(self._own)
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._posted: list[_Posted] = []
        self._peers: dict[str, float] = {}  # when each was last written to
        self._num_writes: Counter[str] = Counter()  # that have ended, by peer
        self._expecting = self._closed = False
        self._thread = threading.Thread(target=self._run, name="ucx", daemon=True)
        self._thread.start()

    def write(self, peer: bytes, ranges: list[Range]) -> "Future[None]":
        done: Future[None] = Future()
        self._jobs.put(partial(self._post, peer, ranges, done))
        return done

    def expect_writes(self, expected: bool) -> None:
        if expected != self._expecting:
            self._expecting = expected
            self._jobs.put(None)  # wakes the thread

    def ping(self) -> "Future[None]":
        done: Future[None] = Future()
        if self._thread.is_alive():
            self._jobs.put(ucx_log.relay)
            self._jobs.put(partial(done.set_result, None))
        else:
            done.set_exception(RuntimeError("the UCX thread has ended"))
        return done

    def close(self) -> None:
        self._closed = True
        self._jobs.put(None)
        self._thread.join(1)

    def _run(self) -> None:
        """UCX moves nothing unless both sides poll."""
        if self._own.gpu is not None:
            self._region[0]  # any copy gives this thread the CUDA context, which UCX expects to find
        busy, last_active = False, time.monotonic()
        while not self._closed:
            must_poll, waited = self._posted or self._expecting, time.monotonic() - last_active
            interval = min(max(waited * _POLL_SHARE_OF_WAIT, _MIN_POLL_INTERVAL_S), _MAX_POLL_INTERVAL_S)
            with suppress(queue.Empty):
                if job := self._jobs.get(block=not busy, timeout=interval if must_poll else None):
                    job()
            began = time.thread_time()
            self._agent.get_new_notifs()
            self._posted = [posted for posted in self._posted if not self._finished(posted)]
            busy = time.thread_time() - began > _BUSY_POLL_S
            if busy or self._posted or not must_poll:
                last_active = time.monotonic()

    def _pieces(self, side: _Descriptor, pieces: list[tuple[int, int]]) -> Any:
        places = [(side.address + offset, size, side.gpu or 0) for offset, size in pieces]
        return self._agent.get_xfer_descs(places, _memory_type(side.gpu))

    def _post(self, descriptor: bytes, ranges: list[Range], done: "Future[None]") -> None:
        agent, now, name = self._agent, time.monotonic(), ""
        try:
            peer = msgspec.msgpack.decode(descriptor, type=_Descriptor)
            name = peer.agent
            if name not in self._peers:
                for stale in [other for other, used in self._peers.items() if now - used > _FORGET_PEER_AFTER_S]:
                    self._forget(stale)
                agent.add_remote_agent(peer.metadata)
            self._peers[name] = now
            sources = self._pieces(self._own, [(r.source, r.size) for r in ranges])
            targets = self._pieces(peer, [(r.target, r.size) for r in ranges])
            handle = agent.initialize_xfer("WRITE", sources, targets, name)
            agent.transfer(handle)
            self._posted.append(_Posted(name, handle, done, sum(r.size for r in ranges), now))
        except Exception as error:  # NIXL's errors have no common base
            self._forget(name)
            done.set_exception(ConnectionError(f"UCX: {error}"))

    def _finished(self, posted: _Posted) -> bool:
        try:
            state = self._agent.check_xfer_state(posted.handle)
        except Exception as error:
            state = str(error)
        if state == "PROC":
            return False
        with suppress(Exception):
            posted.handle.release()
        if state == "DONE":
            self._report_rate(posted)
            posted.done.set_result(None)
        else:
            self._forget(posted.peer)
            posted.done.set_exception(ConnectionError(f"UCX: {state}"))
        return True

    def _report_rate(self, posted: _Posted) -> None:
        """Once for each peer, since UCX takes a slow way without failing. The first write also had to connect."""
        self._num_writes[posted.peer] += 1
        if self._num_writes[posted.peer] == 2:
            rate = posted.num_bytes / (time.monotonic() - posted.began)
            log.info("UCX wrote %.3g MB to a new peer at %.3g GB/s", posted.num_bytes / 1e6, rate / 1e9)

    def _forget(self, peer: str) -> None:
        """The next write connects afresh."""
        del self._num_writes[peer]
        if self._peers.pop(peer, None) is not None:
            with suppress(Exception):  # NIXL drops a disconnected peer by itself
                self._agent.remove_remote_agent(peer)
