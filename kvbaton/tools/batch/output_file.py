"""Keeps a batch's results. The output file is the only record of progress, so a run can be killed at any moment."""

import codecs
import logging
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from kvbaton.refusals import InputError
from kvbaton.tools.batch.index import Place, RowIndex
from kvbaton.tools.batch.results import LINE_START, Result
from kvbaton.tools.batch.rows import ID_PREFIX

log = logging.getLogger(__name__)

_ADVICE = "name another --output-file, or delete this one to start afresh"


def _hidden_sibling(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Keeps other runs away from the file. The kernel releases the lock however this run ends."""
    lock = FileLock(_hidden_sibling(path, "lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another run is writing {path}") from None
    try:
        yield
    finally:
        lock.release()


def _is_torn(line: bytes) -> bool:
    """Says whether a line could be one of ours that a kill cut short, or that a power cut left as zeros."""
    written = line.rstrip(b"\0")
    return not line.endswith(b"\n") and LINE_START.startswith(written[: len(LINE_START)])


class OutputFile:
    """Takes results in the order in which they finish, from any thread, and sorts them at the end.

    `model` is the name that the results must have, so that one file never mixes two models.
    """

    def __init__(self, path: Path, index: RowIndex, model: str) -> None:
        self._path = path
        self._index = index
        self._model = model
        self._file = path.open("ab", buffering=0)
        self._write_lock = threading.Lock()
        self._write_error: OSError | None = None
        self._num_results = 0  # at the last reading, with those that no longer count
        self._fingerprints: set[str] = set()

    def close(self) -> None:
        with self._write_lock:
            self._file.close()

    def read(self) -> None:
        """Tells the index of the file's results, and repairs a torn last line. A foreign file is left as it is."""
        self._num_results = 0
        end = 0
        line = b"\n"
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                text = line.removeprefix(codecs.BOM_UTF8)  # an editor may have saved the file
                place = Place(start=end + len(line) - len(text), size=len(text))
                result = self._parse(text)
                if result:
                    self._count(result, place, number)
                elif _is_torn(text):
                    self._file.truncate(end)
                    return
                elif text.strip():
                    raise InputError(f"{self._path}, line {number}, is no result of `kvbaton run-batch`; {_ADVICE}")
                end += len(line)
        if not line.endswith(b"\n"):
            self._write(b"\n")

    def append(self, result: Result) -> None:
        line = result.as_line()
        with self._write_lock:
            self._write(line)
            self._note_fingerprint(result)

    def sync(self) -> None:
        """Makes the results so far outlast a power cut too."""
        with self._explaining_failure():
            os.fsync(self._file.fileno())

    def sort(self) -> None:
        """Replaces the file with one that has each row's result once, in the input's order. Call `read` first."""
        is_sorted = all(earlier < later for earlier, later in pairwise(self._index.places()))
        if is_sorted and self._num_results == self._index.tally().num_finished:
            return
        temporary = _hidden_sibling(self._path, "sorted")
        try:
            with self._explaining_failure(), self._path.open("rb") as source, temporary.open("wb") as target:
                shutil.copymode(self._path, temporary)
                for start, size in self._index.places():
                    target.write(os.pread(source.fileno(), size, start).strip() + b"\n")
                target.flush()
                os.fsync(target.fileno())
            temporary.replace(self._path)
        finally:
            temporary.unlink(missing_ok=True)

    @staticmethod
    def _parse(text: bytes) -> Result | None:
        with suppress(ValueError):
            result = msgspec.json.decode(text, type=Result)
            if result.id.startswith(ID_PREFIX):
                return result
        return None

    def _count(self, result: Result, place: Place, number: int) -> None:
        self._num_results += 1
        line = self._index.line_of(result.id)
        if result.error:
            if line == result.error.line:  # otherwise its row has been corrected, moved or removed
                self._index.add_result(line, place, has_failed=True)
            return
        where = f"{self._path}, line {number},"
        if line is None:
            raise InputError(
                f"{where} belongs to another input: it answers a row with the custom_id {result.custom_id!r:.80}, "
                f"which {self._index.path} lacks or has in another form; {_ADVICE}"
            )
        model = (result.response.body or {}).get("model", self._model)
        if model != self._model:
            raise InputError(
                f"{where} comes from the model {model!r}, and this run has {self._model!r}; {_ADVICE}; "
                "if it is the same model, give its old name to --served-model-name"
            )
        self._note_fingerprint(result)
        self._index.add_result(line, place, has_failed=False)

    def _note_fingerprint(self, result: Result) -> None:
        fingerprint = (result.response.body or {}).get("system_fingerprint")
        if not isinstance(fingerprint, str) or fingerprint in self._fingerprints or len(self._fingerprints) > 1:
            return
        self._fingerprints.add(fingerprint)
        if len(self._fingerprints) > 1:
            log.warning("the results come from different weights or arithmetic; each has its system_fingerprint")

    def _write(self, content: bytes) -> None:
        """Writes nothing after a failure, since only the last line may be torn."""
        with self._explaining_failure():
            if self._write_error:
                raise self._write_error
            try:
                while content:
                    content = content[self._file.write(content) :]
            except OSError as error:
                self._write_error = error
                raise

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"cannot write {self._path}: {error.strerror or error}; "
                "its results are kept, so put that right and run the command again"
            ) from None
