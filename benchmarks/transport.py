"""Scattered pages from one process's pool to another's over UCX, against copying the same pages within a process."""

import multiprocessing
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection

import numpy as np

from benchmarks.servers import Peers, in_turn, report
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import EngineOptions
from kvbaton.server.protocol.timeouts import TRANSPORT_TIMEOUT_S
from kvbaton.server.worker.handoff.sender import MIN_WRITE_BYTES, next_write_bytes
from kvbaton.tools.convert import default_model
from kvbaton.transport.base import Range, page_checksums
from kvbaton.transport.ucx import UcxTransport

PAGES = 1024


def _receive(line: Connection, size: int) -> None:
    pool = np.ones((PAGES, size), np.uint8)
    transport = UcxTransport(pool, loopback=True, timeout_s=TRANSPORT_TIMEOUT_S)
    transport.expect_writes(True)
    line.send(transport.descriptor)
    while batch := line.recv():
        pages, expected = batch
        line.send(page_checksums(pool, pages, [b""] * len(pages)) == expected)
    transport.close()


def transport(peers: Peers) -> None:
    """As a hand-off does it: one write in flight, summed by the sender as it travels and by the receiver on arrival."""
    size = EngineConfig(EngineOptions(str(default_model.folder()))).layout.page_bytes
    line, theirs = multiprocessing.Pipe()
    receiver = multiprocessing.get_context("spawn").Process(target=_receive, args=(theirs, size), daemon=True)
    receiver.start()
    pool, local = np.random.default_rng(0).integers(0, 256, (PAGES, size), np.uint8), np.ones((PAGES, size), np.uint8)
    ucx, peer, summer = (
        UcxTransport(pool, loopback=True, timeout_s=TRANSPORT_TIMEOUT_S),
        line.recv(),
        ThreadPoolExecutor(1),
    )

    def memcpy(pairs: list[tuple[int, int]]) -> None:
        for source, target in pairs:
            local[target] = pool[source]

    def write(checked: bool, pairs: list[tuple[int, int]]) -> None:
        count, writes = MIN_WRITE_BYTES // size, 0
        while pairs:
            batch, pairs, began = pairs[:count], pairs[count:], time.perf_counter()
            written = ucx.write(peer, [Range(source * size, target * size, size) for source, target in batch])
            sums = checked and summer.submit(page_checksums, pool, [a for a, _ in batch], [b""] * len(batch))
            written.result()
            if sums:
                line.send(([target for _, target in batch], sums.result()))
            count, writes = next_write_bytes(len(batch) * size, time.perf_counter() - began) // size, writes + 1
        if checked and not all(line.recv() for _ in range(writes)):
            raise SystemExit("a page arrived damaged")

    def rate(move: "partial[None]") -> float:
        pairs = list(zip(*(random.sample(range(PAGES), PAGES) for _ in range(2)), strict=True))
        began = time.perf_counter()
        move(pairs)
        return pool.nbytes / (time.perf_counter() - began) / 1e9

    moves = {"memcpy": partial(memcpy), "ucx": partial(write, False), "with checksums": partial(write, True)}
    report("Pages moved", "GB/s", in_turn(rate, moves, 45), ("ucx", "memcpy"), ("with checksums", "memcpy"))
    line.send(None)
    receiver.join()
    ucx.close()
