"""Finds kvbaton's cache folder, and checks that a disk has room for a file."""

import os
import shutil
from pathlib import Path

from kvbaton.refusals import InputError


def cache_folder() -> Path:
    """Returns the folder of the converted default model and the compiled kernels."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvbaton"


def weight_cache_folder() -> Path:
    """Returns where packed weights are kept, unless `--weight-cache-dir` names another place."""
    return Path(os.environ.get("KVBATON_WEIGHT_CACHE_DIR") or cache_folder() / "weights")


def nearest_existing(path: Path) -> Path:
    """Returns the path, or else the closest of its parents that exists."""
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def require_disk_space(folder: Path, num_bytes: int, purpose: str, other_folder: str) -> None:
    """Refuses work that would fill the disk. The folder need not exist yet.

    `other_folder` tells the user how to choose another place, as in "set HF_HUB_CACHE to another folder".
    """
    free = shutil.disk_usage(nearest_existing(folder)).free
    if free < num_bytes:
        raise InputError(
            f"{purpose} needs {num_bytes / 1e6:,.1f} MB of disk space in {folder}, and {free / 1e6:,.1f} MB are free; "
            f"make room there, or {other_folder}"
        )
