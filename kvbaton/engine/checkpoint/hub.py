"""Finds a model's files, in a folder or on the hub.

A model is named by a folder, by `owner/name`, or by `owner/name@revision`. A branch can move between two fetches, so
whoever fetches more than once first calls `pin`, which replaces the revision with a commit.
"""

import errno
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from kvbaton.paths import require_disk_space
from kvbaton.refusals import InputError

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(@\S+)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_MIN_BYTES_FOR_A_BAR = 50_000_000  # weights get a progress bar, and a config or a tokenizer gets none
_OTHER_CACHE = "set HF_HUB_CACHE to another folder"


class _HiddenBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def is_hub_id(model: str) -> bool:
    """Tells whether `model` names a repository on the hub. A local path that is spelled the same wins."""
    return not Path(model).expanduser().exists() and bool(_HUB_ID.fullmatch(model))


def pin(model: str, revision: str | None = None) -> str:
    """Returns a folder as it is, and a hub id as `owner/name@commit`."""
    if not is_hub_id(model):
        if not Path(model).expanduser().is_dir():
            raise InputError(f"{model} is neither a folder nor a hub id (owner/name)")
        if revision:
            raise InputError(f"--revision is for a hub id, and {model} is a folder")
        return model
    from huggingface_hub import snapshot_download

    repository, _, own_revision = model.partition("@")
    if own_revision and revision:
        raise InputError(f"{model} names a revision, and so does --revision; give only one")
    revision = revision or own_revision or "main"
    if not _COMMIT.fullmatch(revision):
        with _explaining_errors(model):
            folder = snapshot_download(
                repository, revision=revision, allow_patterns=["config.json"], tqdm_class=_HiddenBar
            )
        revision = Path(folder).name  # the hub's cache names each snapshot after its commit
    return f"{repository}@{revision}"


def fetch(model: str, *patterns: str, ignore: Sequence[str] = ()) -> Path:
    """Returns the model's folder. For a hub id, it first downloads the files that match the patterns."""
    model = pin(model)
    if not is_hub_id(model):
        return Path(model).expanduser()
    from huggingface_hub import constants, snapshot_download

    repository, _, commit = model.partition("@")
    selection: dict[str, Any] = {"revision": commit, "allow_patterns": list(patterns), "ignore_patterns": list(ignore)}
    with _explaining_errors(model):
        num_bytes = _bytes_to_download(repository, selection)
    require_disk_space(Path(constants.HF_HUB_CACHE), num_bytes, f"downloading {repository}", _OTHER_CACHE)
    bar = _HiddenBar if num_bytes < _MIN_BYTES_FOR_A_BAR else None
    with _explaining_errors(model):
        folder: str = snapshot_download(repository, **selection, tqdm_class=bar)
    return Path(folder)


def _bytes_to_download(repository: str, selection: dict[str, Any]) -> int:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import DryRunError

    try:
        files = snapshot_download(repository, **selection, dry_run=True, tqdm_class=_HiddenBar)
    except DryRunError:  # the hub is out of reach, so only what is in the cache can be served
        return 0
    return sum(file.file_size or 0 for file in files if file.will_download)


@contextmanager
def _explaining_errors(model: str) -> Iterator[None]:
    from huggingface_hub import constants

    try:
        yield
    except Exception as error:  # the hub's client has no common base for its errors
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise InputError(
                f"cannot download {model}, because the disk of {constants.HF_HUB_CACHE} is full; "
                f"make room there, or {_OTHER_CACHE}"
            ) from None
        raise InputError(f"{model} is not a folder, and the hub did not serve it: {error}") from None
