"""Each run of `serve` has a private folder, for the bootstrap service's state and the copies of the weights.

A run that is killed cannot remove its folder. So each run holds a lock on a file there, which the kernel releases
however the run ends, and the next run removes the folders whose lock is free.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PREFIX = "kvbaton-serve-"
_LOCK_NAME = "lock"


@contextmanager
def run_folder(parent_name: str | None) -> Iterator[Path]:
    """Makes the folder inside `parent_name`, or else among the system's temporary files."""
    parent = Path(parent_name or tempfile.gettempdir()).expanduser()
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _remove_abandoned_folders(parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with FileLock(folder / "unlocked") as lock:
            # The file gets its name only once it is locked, or another run could take the folder for abandoned.
            Path(lock.lock_file).rename(folder / _LOCK_NAME)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned_folders(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # the folder's run is alive, or has just removed the folder
            is_ours = folder.lstat().st_uid == os.getuid()
            is_starting = not (folder / _LOCK_NAME).exists()
            if is_ours and not is_starting:
                with FileLock(folder / _LOCK_NAME, blocking=False):
                    shutil.rmtree(folder)
