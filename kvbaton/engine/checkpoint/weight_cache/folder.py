"""Decides which files the weight cache keeps, and who may write or remove one. Imports no torch.

A process holds a shared `flock` on each file that it writes or maps. The kernel releases that lock however the process
ends. So a file is *idle* just when an exclusive lock can be had on it, and only an idle file is ever evicted.
"""

import fcntl
import logging
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from kvbaton.engine.options import EngineOptions
from kvbaton.paths import nearest_existing, weight_cache_folder

log = logging.getLogger(__name__)

KEPT = ".weights"  # stays until its room is needed
UPDATE = ".update"  # goes as soon as it is idle, since a trainer sends a new one every few minutes
PARTIAL = ".partial"  # is being written. An idle one was left by a process that was killed

_DEFAULT_LIMIT_BYTES = 100 * 10**9
_DEFAULT_SHARE = 0.25  # of the room on the disk, if that is less
_RESERVE_BYTES = 5 * 10**9  # of the disk, which the cache never takes
_RESERVE_SHARE = 0.1  # of the room on a small disk
_BLOCK_BYTES = 512  # the unit of `st_blocks`
_POLL_S = 0.05
_TOUCH_INTERVAL_S = 1
_FROZEN_S = 60  # a process that keeps the folder locked, or leaves its partial file untouched, for so long is frozen


class Claim(NamedTuple):
    """An open file of the cache, with its shared lock. If it is PARTIAL, the holder must write it."""

    path: Path
    file: BinaryIO

    def is_in_place(self) -> bool:
        """Tells whether the path still names this file. Once a file is deleted, another process may make a new one."""
        try:
            return os.path.samestat(self.path.stat(), os.fstat(self.file.fileno()))
        except FileNotFoundError:
            return False


class _Entry(NamedTuple):
    path: Path
    num_bytes: int
    last_used: float
    is_idle: bool


class CacheFolder:
    """Every method raises OSError if the folder cannot do what is asked, with a message for the user."""

    def __init__(self, path: Path, limit_bytes: int | None = None) -> None:
        """Without a limit, the files that are in use may take whatever room the disk has."""
        self.path = path
        self._limit_bytes = limit_bytes

    @classmethod
    def of(cls, options: EngineOptions) -> Self | None:
        """Returns the folder that the flags name, or None if they turn the cache off."""
        gigabytes = options.weight_cache_size
        if gigabytes == 0:
            return None
        path = Path(options.weight_cache_dir or weight_cache_folder()).expanduser()
        return cls(path, None if gigabytes is None else int(gigabytes * 1e9))

    def could_hold(self, num_bytes: int) -> bool:
        """Tells whether files of that size would have room, if they were the only ones. It changes nothing."""
        try:
            return self._is_writable() and num_bytes <= min(self._room_on_disk(), self._limit_bytes or num_bytes)
        except OSError:
            return False

    def claim(self, name: str, num_bytes: int) -> Claim:
        """Opens the file of that name. If there is none, it waits for its packer, or makes the caller its packer."""
        finished = self.path / name
        partial = finished.with_suffix(PARTIAL)
        last_touched = None
        deadline = 0.0
        while True:
            with self.locked():
                claim = self._open(finished) if finished.exists() else None
                self._remove_leftovers()
                if claim:
                    return claim
                if not self._is_writable():
                    raise PermissionError("the folder is read-only")
                if not partial.exists():
                    return self._create(partial, num_bytes)
                touched = partial.stat().st_mtime_ns
            if last_touched is None:
                log.info("waiting for another process, which is packing the same weights")
            if touched != last_touched:
                last_touched = touched
                deadline = time.monotonic() + _FROZEN_S
            if time.monotonic() > deadline:
                raise TimeoutError(f"the process that packs {partial.name} is frozen")
            time.sleep(_POLL_S)

    def publish(self, claim: Claim, name: str) -> None:
        """Gives a file that has been written its name, under which others then find it."""
        with self.locked():
            if not claim.is_in_place():
                raise OSError(f"{claim.path.name} was deleted while it was being written")
            claim.path.rename(self.path / name)

    def remove(self, claim: Claim) -> None:
        """Removes a file that is bad, unless another process has replaced it. Whoever maps it keeps the mapping."""
        with self.locked():
            if claim.is_in_place():
                claim.path.unlink(missing_ok=True)

    def tidy(self) -> None:
        """Removes the files that are of no further use. It never fails, since a later call can do the same."""
        with suppress(OSError), self.locked():
            self._remove_leftovers()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lets one process at a time open, create or remove files. It works in a read-only folder too."""
        folder = os.open(self.path, os.O_RDONLY)
        try:
            deadline = time.monotonic() + _FROZEN_S
            while not _try_lock(folder):
                if time.monotonic() > deadline:
                    raise TimeoutError("another process keeps the folder locked")
                time.sleep(_POLL_S / 10)
            yield
        finally:
            fcntl.flock(folder, fcntl.LOCK_UN)  # closing would not unlock it if this process had forked meanwhile
            os.close(folder)

    def _open(self, path: Path) -> Claim:
        file = open_trusted(path)
        fcntl.flock(file, fcntl.LOCK_SH)
        with suppress(OSError):  # a read-only cache can still be used
            os.utime(path)
        return Claim(path, file)

    def _create(self, path: Path, num_bytes: int) -> Claim:
        self._make_room(num_bytes)
        file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+b")
        try:
            fcntl.flock(file, fcntl.LOCK_SH)
            if sys.platform == "linux":
                os.posix_fallocate(file.fileno(), 0, num_bytes)  # so that packers who start together count each other
        except OSError:
            file.close()
            path.unlink()
            raise
        return Claim(path, file)

    def _make_room(self, num_bytes: int) -> None:
        """Evicts the idle files that were used longest ago. It evicts none if that could not make enough room."""
        entries = self._entries()
        idle = sorted((entry for entry in entries if entry.is_idle), key=lambda entry: entry.last_used)
        total_bytes = sum(entry.num_bytes for entry in entries)
        busy_bytes = total_bytes - sum(entry.num_bytes for entry in idle)
        room = self._room_on_disk()
        for allowed, bound in ((room, "the disk can spare"), (self._limit_bytes, "--weight-cache-size leaves")):
            if allowed is not None and busy_bytes + num_bytes > allowed:
                left = max(0, allowed - busy_bytes)
                raise OSError(f"they need {num_bytes / 1e9:.3g} GB, and {bound} {left / 1e9:.3g} GB")

        limit = self._limit_bytes or int(min(_DEFAULT_LIMIT_BYTES, _DEFAULT_SHARE * room))
        excess = total_bytes + num_bytes - min(limit, room)
        for entry in idle:
            if excess <= 0:
                break
            log.info("evicting %s (%.3g GB) from the weight cache", entry.path.name, entry.num_bytes / 1e9)
            entry.path.unlink(missing_ok=True)
            excess -= entry.num_bytes

    def _remove_leftovers(self) -> None:
        for path in self._files(UPDATE, PARTIAL):
            if _is_idle(path):
                with suppress(OSError):
                    path.unlink()

    def _entries(self) -> list[_Entry]:
        entries = []
        for path in self._files(KEPT, UPDATE, PARTIAL):
            status = path.stat()
            entries.append(_Entry(path, status.st_blocks * _BLOCK_BYTES, status.st_mtime, _is_idle(path)))
        return entries

    def _files(self, *suffixes: str) -> list[Path]:
        """Leaves out whatever else the user keeps in the folder."""
        return [path for suffix in suffixes for path in self.path.glob(f"kvbaton-*{suffix}")]

    def _room_on_disk(self) -> int:
        """Returns the bytes that the cache's files may take in all, which leaves some of the disk free."""
        own_bytes = sum(path.stat().st_blocks * _BLOCK_BYTES for path in self._files(KEPT, UPDATE, PARTIAL))
        room = own_bytes + shutil.disk_usage(nearest_existing(self.path)).free
        return room - int(min(_RESERVE_BYTES, _RESERVE_SHARE * room))

    def _is_writable(self) -> bool:
        existing = nearest_existing(self.path)
        return existing.is_dir() and os.access(existing, os.W_OK)


def file_name(key: str, is_update: bool) -> str:
    return f"kvbaton-{key}{UPDATE if is_update else KEPT}"


def open_trusted(path: Path) -> BinaryIO:
    """Refuses another user's file, which could hold any weights, and any code in its pickles."""
    file = path.open("rb")
    if os.fstat(file.fileno()).st_uid not in (os.geteuid(), 0):
        file.close()
        raise PermissionError(f"{path.name} belongs to another user")
    return file


@contextmanager
def keeping_alive(claim: Claim) -> Iterator[None]:
    """Touches a partial file again and again, so that those who wait can tell a slow packer from a frozen one."""
    is_over = threading.Event()

    def touch() -> None:
        while not is_over.wait(_TOUCH_INTERVAL_S):
            with suppress(OSError):
                os.utime(claim.file.fileno())

    thread = threading.Thread(target=touch, name="packer", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _is_idle(path: Path) -> bool:
    try:
        with path.open("r+b") as file:  # NFS gives an exclusive lock only to a writer
            return _try_lock(file.fileno())
    except OSError:  # then this process could not remove it either
        return False


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
