"""Keeps compiled code on disk. A file has the SHA-256 of the code, and then the code.

Numba's own cache trusts its files, and will not read from a folder that it cannot write.
"""

import hashlib
import logging
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

log = logging.getLogger(__name__)

_DIGEST_BYTES = 32


def read(path: Path) -> bytes | None:
    """Returns the code, or None if its file is missing or damaged. It takes no lock, and writes nothing."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    digest = content[:_DIGEST_BYTES]
    code = content[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def working_file(path: Path, suffix: str) -> Path:
    """Names a file's lock or its unfinished copy. Those lie apart, so the cache's folder lists only code."""
    return path.parent / "working" / f"{path.name.rpartition('-')[2]}.{suffix}"


def claim_missing(paths: Collection[Path]) -> Generator[Path, None, None]:
    """Yields each file that the caller must write, and holds that file's lock until the next is asked for.

    The first pass skips the files that other processes are working on, so processes that start
    together share the work. The second waits for those, and takes over any whose holder has died.
    Only one lock is held at a time, which rules out a deadlock.
    """
    for blocking in (False, True):
        for path in paths:
            if read(path) is not None:
                continue
            lock = FileLock(working_file(path, "lock"))
            with _explaining_errors(path.parent):
                Path(lock.lock_file).parent.mkdir(parents=True, exist_ok=True)
                try:
                    lock.acquire(blocking=blocking)
                except Timeout:
                    continue
            try:
                if read(path) is None:  # the last holder may have just written it
                    yield path
            finally:
                lock.release()


def write(path: Path, code: bytes) -> None:
    """Writes a file that the caller has claimed."""
    partial = working_file(path, "partial")
    if path.exists():
        log.warning("%s was damaged, and has been compiled again", path)
    with _explaining_errors(path.parent):
        try:
            partial.write_bytes(hashlib.sha256(code).digest() + code)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def _explaining_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise OSError(
            f"cannot add to the kernel cache in {folder}: {reason}. XDG_CACHE_HOME can name another place"
        ) from error
