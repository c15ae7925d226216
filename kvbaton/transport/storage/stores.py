"""Implements the stores that workers share: a folder, Redis or Valkey.

A store has one object for each page, and every failure is an OSError.
"""

import os
import re
import struct
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from kvbaton.refusals import InputError
from kvbaton.transport.base import Buffer, checksum, join_buffers

FORMAT = 1
_MAGIC = b"kvbaton\0"
_HEADER = struct.Struct("<8sIxxxxQQ")  # magic, format, the page's size, its checksum under its key
_OUR_FILES = re.compile(r"[0-9a-f]{40}(\.[0-9a-f]{32}\.partial)?")
_ABANDONED_AFTER_S = 600.0


def encode_object(key: bytes, page: Buffer) -> Buffer:
    return join_buffers([_HEADER.pack(_MAGIC, FORMAT, len(page), checksum(page, key)), page])


def decode_object(key: bytes, stored: Buffer, page_bytes: int) -> memoryview | None:
    """Returns the page, or None if the object is truncated, corrupt, or another key's."""
    page = memoryview(stored)[_HEADER.size :]
    if len(page) != page_bytes:
        return None
    if _HEADER.unpack_from(stored) != (_MAGIC, FORMAT, page_bytes, checksum(page, key)):
        return None
    return page


class Store(Protocol):
    """Several threads call a store at once.

    A store may lose or damage objects, since each object is checked when it is read.
    """

    def get(self, key: bytes) -> Buffer | None: ...

    def put(self, key: bytes, value: Buffer) -> None: ...


class FolderStore:
    """Workers share the folder without locks.

    Each writer trims the folder to 3/4 of the limit after adding 1/16 of the limit.

    Pages reveal prompts, so the folders that the store creates are private. The owner can share the
    store with a group by opening the versioned folder to that group: what is added below gets that
    folder's rights for its owner and its group.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder / f"v{FORMAT}"
        self._limit = limit
        self._make_folder()
        self._added = limit  # so that the first write trims

    def _make_folder(self) -> None:
        for folder in (self._folder.parent, self._folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)

    def _path(self, key: bytes) -> Path:
        return self._folder / key.hex()[:2] / key.hex()

    def get(self, key: bytes) -> bytes | None:
        try:
            value = self._path(key).read_bytes()
        except FileNotFoundError:
            return None
        with suppress(OSError):
            os.utime(self._path(key))
        return value

    def put(self, key: bytes, value: Buffer) -> None:
        if len(value) > self._limit // 4:
            raise OSError("a page is more than a quarter of the store's size limit")
        self._added += len(value)
        if self._added > self._limit // 16:
            self._trim()
            self._added = len(value)
        path = self._path(key)
        partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        self._make_folder()  # someone may have emptied the store by removing it
        mode = self._folder.stat().st_mode & 0o770
        try:
            path.parent.mkdir(mode, exist_ok=True)
            partial.touch(mode & 0o660)
            partial.write_bytes(value)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _trim(self) -> None:
        files = []
        for path in self._folder.glob("??/*"):
            with suppress(FileNotFoundError):  # another writer is trimming too
                if _OUR_FILES.fullmatch(path.name):
                    status = path.stat()
                    files.append((status.st_mtime, status.st_size, path))
        total = 0
        for last_used, size, path in sorted(files, reverse=True):
            total += size
            if path.suffix == ".partial":  # another writer's file, and that writer may have died
                unwanted = last_used < time.time() - _ABANDONED_AFTER_S
            else:
                unwanted = total > self._limit * 3 // 4
            if unwanted:
                path.unlink(missing_ok=True)


def open_store(url: str, limit: int, page_bytes: int, ttl_s: int) -> Store:
    """A folder is bounded by `limit`, in bytes.

    Redis drops the pages that are unused for `ttl_s`.
    """
    scheme, has_scheme, rest = url.partition("://")
    if not has_scheme or scheme == "file":
        return FolderStore(Path(rest if has_scheme else url).expanduser(), limit)
    if scheme not in ("redis", "rediss", "valkey", "valkeys"):
        raise InputError(f"--hicache-storage takes a folder or a redis:// URL, not {scheme}://")
    from kvbaton.transport.storage.redis_store import RedisStore  # importing the client is slow

    redis_url = f"{scheme.replace('valkey', 'redis')}://{rest}"
    try:
        return RedisStore(redis_url, f"kvbaton:v{FORMAT}:", page_bytes, ttl_s)
    except ValueError as error:
        raise InputError(f"--hicache-storage is not a valid URL: {error}") from None
