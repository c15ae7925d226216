"""Finds a model's files, in a folder or on the hub.

A model is named by a folder, a GGUF file, or `owner/name:tag@revision`, whose tag and revision are optional. The tag
picks one of a repository's GGUF files. A branch can move between two fetches, so whoever fetches more than once first
calls `pin`, which replaces the revision with a commit.
"""

import errno
import logging
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

from tqdm import tqdm

from kvbaton.paths import require_disk_space
from kvbaton.refusals import InputError

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(:(?P<tag>[\w./-]+))?(@(?P<revision>\S+))?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_MIN_BYTES_FOR_A_BAR = 50_000_000  # weights get a progress bar, and a config or a tokenizer gets none
_CHUNK_BYTES = 256 << 10
_TIMEOUT_S = 30  # for each read of a header from the hub
_OTHER_CACHE = "set HF_HUB_CACHE to another folder"


class _HiddenBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


class HubId(NamedTuple):
    repository: str
    tag: str | None
    revision: str | None

    @classmethod
    def parse(cls, model: str) -> Self:
        match = _HUB_ID.fullmatch(model)
        assert match, f"{model} is not a hub id"
        return cls(**match.groupdict())


def is_hub_id(model: str) -> bool:
    """Tells whether `model` names a repository on the hub. A local path that is spelled the same wins."""
    is_missing_file = model.endswith(".gguf") and ":" not in model  # such as `models/typo.gguf`
    return not Path(model).expanduser().exists() and not is_missing_file and bool(_HUB_ID.fullmatch(model))


def pin(model: str, revision: str | None = None) -> str:
    """Returns a folder or a file as it is, and a hub id with a commit as its revision."""
    if not is_hub_id(model):
        path = Path(model).expanduser()
        if not path.is_dir() and not path.is_file():
            raise InputError(f"{model} is neither a folder nor a hub id (owner/name) nor a GGUF file")
        if revision:
            raise InputError(f"--revision is for a hub id, and {model} is on the disk")
        return model
    hub_id = HubId.parse(model)
    if hub_id.revision and revision:
        raise InputError(f"{model} names a revision, and so does --revision; give only one")
    revision = revision or hub_id.revision or "main"
    if not _COMMIT.fullmatch(revision):
        with _explaining_errors(model):
            revision = _find_commit(hub_id, revision)
    return f"{model.partition('@')[0]}@{revision}"


def _find_commit(hub_id: HubId, revision: str) -> str:
    """Asks for a snapshot, because the cache then remembers the commit for a later start offline."""
    from huggingface_hub import snapshot_download

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    client_log = logging.getLogger(snapshot_download.__module__)
    client_log.addFilter(is_error)  # it would warn that a repository of GGUF files has no config.json
    try:
        patterns = [] if hub_id.tag else ["config.json"]
        folder = snapshot_download(hub_id.repository, revision=revision, allow_patterns=patterns, tqdm_class=_HiddenBar)
    finally:
        client_log.removeFilter(is_error)
    return Path(folder).name  # the hub's cache names each snapshot after its commit


def folder_of(model: str) -> Path:
    """Returns where `fetch` puts the files of a pinned hub id, or the folder that `model` is."""
    if not is_hub_id(model):
        return Path(model).expanduser()
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    hub_id = HubId.parse(model)
    repository_folder = repo_folder_name(repo_id=hub_id.repository, repo_type="model")
    return Path(constants.HF_HUB_CACHE, repository_folder, "snapshots", str(hub_id.revision))


def list_files(model: str) -> dict[str, int]:
    """Returns the size of each file of a pinned hub id. If the hub is out of reach, only cached files count."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    hub_id = HubId.parse(model)
    folder = folder_of(model)
    with _explaining_errors(model):
        try:
            entries = HfApi().list_repo_tree(hub_id.repository, revision=hub_id.revision, recursive=True)
            return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
        except Exception:  # the hub's client has no common base for its errors
            if not folder.is_dir():
                raise
    return {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}


def read_start(model: str, name: str, max_bytes: int) -> Generator[bytes, None, None]:
    """Yields a file's first chunks, for as long as the caller asks. A file that is not cached stays on the hub."""
    file = folder_of(model) / name
    if file.is_file() or not is_hub_id(model):
        with file.open("rb") as opened:
            while chunk := opened.read(_CHUNK_BYTES):
                yield chunk
        return
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

    hub_id = HubId.parse(model)
    url = hf_hub_url(hub_id.repository, name, revision=hub_id.revision)
    headers = build_hf_headers() | {"Range": f"bytes=0-{max_bytes - 1}"}
    with _explaining_errors(model), http_stream_backoff("GET", url, headers=headers, timeout=_TIMEOUT_S) as response:
        hf_raise_for_status(response)
        yield from response.iter_bytes(_CHUNK_BYTES)


def fetch(model: str, *patterns: str, ignore: Sequence[str] = ()) -> Path:
    """Returns the model's folder. For a hub id, it first downloads the files that match the patterns."""
    model = pin(model)
    if not is_hub_id(model):
        return Path(model).expanduser()
    from huggingface_hub import constants, snapshot_download

    repository, _, commit = HubId.parse(model)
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
