"""Names a file of packed weights after everything that decides its bytes, so that no file can be stale."""

import hashlib
import json
import logging
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import torch
import xxhash

from kvbaton.engine.checkpoint.checkpoint import Checkpoint, CheckpointConfig
from kvbaton.engine.checkpoint.file_stamps import has_settled, stamp_of
from kvbaton.engine.checkpoint.weight_cache.folder import CacheFolder, open_trusted
from kvbaton.engine.checkpoint.weight_cache.packed_file import VERSION

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[3]
_PACKING_CODE = ("engine/checkpoint", "engine/distributed", "engine/models", "kernels")
_SLOW_BYTES = 10**9  # a file of this size takes a noticeable time to digest
_DIGESTS_FILE = "kvbaton-digests-v1.json"
_MAX_REMEMBERED = 4096


def make_key(folder: CacheFolder, checkpoint: Checkpoint[CheckpointConfig], settings: object) -> str:
    """`settings` has the flags, the rank and the backend's layout, as plain data."""
    digests = _file_digests(folder, stamps_of(checkpoint))
    key = xxhash.xxh3_128(repr((VERSION, _code_digest(), settings, checkpoint.config)).encode())
    key.update(repr(checkpoint.must_be_finite).encode())  # a file must not spare an update that check
    for name, weight_format in checkpoint.formats.items():
        key.update(f"{name} {weight_format.name}\n".encode())
    for name, (file, *rest) in sorted(checkpoint.headers.items()):
        key.update(f"{name} {digests[file]} {rest}\n".encode())
    return key.hexdigest()


def stamps_of(checkpoint: Checkpoint[CheckpointConfig]) -> dict[Path, str]:
    """Returns for each weight file a text that is quick to get, and that changes when the file does."""
    return {file: stamp_of(file) for file in {header.file for header in checkpoint.headers.values()}}


def _file_digests(folder: CacheFolder, stamps: dict[Path, str]) -> dict[Path, str]:
    """Digests each file's content. It remembers the digests by their stamps, so that a restart reads no weights."""
    remembered = _read_digests(folder)
    digests = {}
    new = {}
    for path, stamp in stamps.items():
        if stamp in remembered:
            digests[path] = remembered[stamp]
            continue
        was_settled = has_settled(path)
        if path.stat().st_size > _SLOW_BYTES:
            log.info("reading %s once, to name its packed weights", path.name)
        with path.open("rb") as file:
            digests[path] = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
        if was_settled and stamp_of(path) == stamp:
            new[stamp] = digests[path]
    if new:
        _remember_digests(folder, new)
    return digests


def _read_digests(folder: CacheFolder) -> dict[str, str]:
    """Returns none if the file is missing or damaged. A damaged digest only makes a key that no file has."""
    try:
        with open_trusted(folder.path / _DIGESTS_FILE) as file:
            return dict(json.load(file))
    except (OSError, ValueError, TypeError):
        return {}


def _remember_digests(folder: CacheFolder, new: dict[str, str]) -> None:
    with suppress(OSError), folder.locked():  # a folder that cannot be written is reported when it is packed into
        latest = list((_read_digests(folder) | new).items())[-_MAX_REMEMBERED:]
        (folder.path / _DIGESTS_FILE).write_text(json.dumps(dict(latest)))


@cache
def _code_digest() -> str:
    """Is taken once, so that it describes the code that this process runs, even after an upgrade on disk."""
    digest = xxhash.xxh3_128(f"{torch.__version__} {np.__version__}".encode())
    for source in sorted(source for part in _PACKING_CODE for source in (_PACKAGE / part).rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()
