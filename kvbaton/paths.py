"""Finds kvbaton's cache folder, and checks that a disk has room for a file."""

import os
import shutil
from pathlib import Path

from kvbaton.refusals import InputError


def cache_folder() -> Path:
    """Returns the folder of the converted default model and the compiled kernels."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvbaton"


def require_disk_space(folder: Path, num_bytes: int, purpose: str, other_folder: str) -> None:
    """Refuses work that would fill the disk. The folder need not exist yet.

    `other_folder` tells the user how to choose another place, as in "set HF_HUB_CACHE to another folder".
    """
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if free < num_bytes:
        raise InputError(
            f"{purpose} needs {num_bytes / 1e6:,.1f} MB of disk space in {folder}, and {free / 1e6:,.1f} MB are free; "
            f"make room there, or {other_folder}"
        )
