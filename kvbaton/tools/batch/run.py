"""Runs a batch: finds the rows that have no result yet, and keeps a server busy with them."""

import logging
import sqlite3
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from kvbaton.refusals import InputError
from kvbaton.tools.batch.index import RowIndex, Tally
from kvbaton.tools.batch.output_file import OutputFile, lock_output
from kvbaton.tools.batch.results import Failure, result_of_bad_row, result_of_reply
from kvbaton.tools.batch.rows import Row
from kvbaton.tools.clients.client import Client, RawReply

log = logging.getLogger(__name__)

MAX_OUTAGE_S = 1800.0  # long enough for a worker to restart with a large model
RETRY_AFTER_S = 1.0

_UPKEEP_INTERVAL_S = 1.0
_PROGRESS_INTERVAL_S = {True: 0.1, False: 10.0}  # on a terminal, and in a log
_MAX_SHOWN_FAILURES = 10
_QUEUE_FULL = 429
_UNAVAILABLE = (408, 502, 503, 504)
_NOT_ALLOWED = (401, 403)  # no row is at fault, so these end the run


class Server(NamedTuple):
    client: Client
    max_concurrency: int
    keep_alive: Callable[[], None] = lambda: None  # is called about once a second


def check_files(input_name: str, output_name: str) -> None:
    """Refuses what cannot be read twice or resumed, before any time is spent on a model."""
    for name in input_name, output_name:
        path = Path(name).expanduser()
        if "://" in name or (path.exists() and not path.is_file()):
            raise InputError(f"{name} must be a file on disk, since a run reads it more than once")
    Path(input_name).expanduser().open("rb").close()
    folder = Path(output_name).expanduser().resolve().parent
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder} for the output file")


def run_batch(
    input_path: Path,
    output_path: Path,
    model: str,
    start_server: Callable[[], AbstractContextManager[Server]],
) -> Tally:
    """Gives each row a result, or raises. `start_server` is called only if a row needs it."""
    output_path = output_path.resolve()  # so that a link shares its target's lock, and is not replaced
    try:
        with (
            lock_output(output_path),
            closing(RowIndex(input_path)) as index,
            closing(OutputFile(output_path, index, model)) as output,
        ):
            output.read()
            before = index.tally()
            if before.num_finished:
                log.info("%d of %d rows have a result already", before.num_finished, before.num_rows)
            if before.num_finished < before.num_rows:
                with start_server() if before.num_to_send else nullcontext() as server:
                    _run_rows(index, output, server)
                output.read()
            output.sort()
            after = index.tally()
    except KeyboardInterrupt:
        log.warning("%s keeps the finished rows; run the same command again for the others", output_path)
        raise
    except sqlite3.OperationalError as error:
        raise OSError(f"cannot keep the rows' index among the temporary files (see TMPDIR): {error}") from None
    if after.num_finished < after.num_rows:
        raise InputError(f"{input_path} or {output_path} has changed during the run; run the command again")
    return after


def _run_rows(index: RowIndex, output: OutputFile, server: Server | None) -> None:
    tally = index.tally()
    interval = _PROGRESS_INTERVAL_S[sys.stderr.isatty()]
    with (
        tqdm(total=tally.num_rows, initial=tally.num_finished, unit="row", mininterval=interval) as progress,
        closing(_Sender(output, server, progress)) as sender,
    ):
        for row in index.unfinished_rows():
            sender.submit(row)
        sender.wait_until_below(1)
    output.sync()


class _Sender:
    """Has a thread for each row in flight. That thread writes the row's result the moment it comes."""

    def __init__(self, output: OutputFile, server: Server | None, progress: tqdm) -> None:
        self._output = output
        self._server = server
        self._progress = progress
        self._max_in_flight = server.max_concurrency if server else 1
        self._threads = ThreadPoolExecutor(self._max_in_flight, "row")
        self._in_flight: set[Future[Failure | None]] = set()
        self._is_closed = threading.Event()
        self._next_upkeep = 0.0
        self._num_failed = 0

    def submit(self, row: Row) -> None:
        self.wait_until_below(self._max_in_flight)
        self._in_flight.add(self._threads.submit(self._run_row, row))

    def wait_until_below(self, num_rows: int) -> None:
        while len(self._in_flight) >= num_rows:
            done, self._in_flight = wait(self._in_flight, _UPKEEP_INTERVAL_S, FIRST_COMPLETED)
            for future in done:
                self._report(future.result())
            if time.monotonic() >= self._next_upkeep:
                self._output.sync()
                if self._server:
                    self._server.keep_alive()
                self._next_upkeep = time.monotonic() + _UPKEEP_INTERVAL_S

    def close(self) -> None:
        self._is_closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _report(self, failure: Failure | None) -> None:
        if failure:
            self._num_failed += 1
            self._progress.set_postfix(failed=self._num_failed, refresh=False)
            if self._num_failed <= _MAX_SHOWN_FAILURES:
                tqdm.write(ascii(failure.message)[1:-1], file=sys.stderr)  # it may quote the row
        self._progress.update()

    def _run_row(self, row: Row) -> Failure | None:
        result = result_of_bad_row(row) if row.problem else result_of_reply(row, self._post(row))
        self._output.append(result)
        return result.error

    def _post(self, row: Row) -> RawReply:
        """Tries until the server answers or refuses the row itself. A full queue or an outage is no result."""
        assert self._server is not None
        client = self._server.client
        outage_s = 0.0
        while True:
            try:
                reply = client.post(row.url, row.body)
            except OSError as error:
                trouble = str(error)
            else:
                trouble = f"{client.url} answered {reply.status}"
                if reply.status in _NOT_ALLOWED:
                    raise OSError(f"{trouble}; check --api-key")
                if reply.status == _QUEUE_FULL:
                    outage_s = 0.0
                elif reply.status not in _UNAVAILABLE:
                    return reply
            if outage_s >= MAX_OUTAGE_S or self._is_closed.wait(RETRY_AFTER_S):
                raise OSError(f"line {row.line} found no server for {outage_s:g} s ({trouble}); run the command again")
            outage_s += RETRY_AFTER_S
