"""Keeps compiled code on disk.

Numba's own cache trusts its files, and will not read from a folder that it cannot write.
"""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

log = logging.getLogger(__name__)

_DIGEST_BYTES = 32


class DiskCache:
    """Each name has a file, with the SHA-256 of the code and then the code.

    Reading takes no lock, and writes nothing.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, name: str) -> bytes | None:
        """Returns the code, or None if its file is missing or damaged."""
        try:
            content = (self.folder / name).read_bytes()
        except FileNotFoundError:
            return None
        digest = content[:_DIGEST_BYTES]
        code = content[_DIGEST_BYTES:]
        return code if hashlib.sha256(code).digest() == digest else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Takes the lock for writing. Of processes that start together, only the first then
        compiles.
        """
        lock = FileLock(self.folder / "lock")
        with self._explaining_errors():
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def write(self, name: str, code: bytes) -> None:
        path = self.folder / name
        partial = self.folder / "partial"
        if path.exists():
            log.warning("%s was damaged, and has been compiled again", path)
        with self._explaining_errors():
            try:
                partial.write_bytes(hashlib.sha256(code).digest() + code)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = error.strerror or error
            raise OSError(
                f"cannot add to the kernel cache in {self.folder}: {reason}. XDG_CACHE_HOME can name another place"
            ) from error
