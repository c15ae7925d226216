"""Names a file of packed weights after everything that decides its bytes, so that no file can be stale."""

import hashlib
import json
import logging
import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import torch
import xxhash

from kvbaton.engine.checkpoint.checkpoint import Checkpoint, CheckpointConfig
from kvbaton.engine.checkpoint.weight_cache.folder import CacheFolder, open_trusted
from kvbaton.engine.checkpoint.weight_cache.packed_file import VERSION

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[3]
_PACKING_CODE = ("engine/checkpoint", "engine/distributed", "engine/models", "kernels")
_SLOW_BYTES = 10**9  # a file of this size takes a noticeable time to digest
_DIGESTS_FILE = "kvbaton-digests-v1.json"
_MAX_REMEMBERED = 4096
_COARSEST_TICK_NS = 2 * 10**9  # of a file system's clock. A write within the same tick may leave the times as they are
_NUM_SAMPLES = 16
_SAMPLE_BYTES = 1024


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
    return {file: _stamp(file) for file in {header.file for header in checkpoint.headers.values()}}


def _stamp(path: Path) -> str:
    """No program can set a file's change time. The samples are for images that give all their files one time."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        offsets = [status.st_size * number // _NUM_SAMPLES for number in range(_NUM_SAMPLES)]
        samples = b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, offset) for offset in offsets)
    identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return xxhash.xxh3_128_hexdigest(repr(identity).encode() + samples)


def _file_digests(folder: CacheFolder, stamps: dict[Path, str]) -> dict[Path, str]:
    """Digests each file's content. It remembers the digests by their stamps, so that a restart reads no weights."""
    remembered = _read_digests(folder)
    digests = {}
    new = {}
    for path, stamp in stamps.items():
        if stamp in remembered:
            digests[path] = remembered[stamp]
            continue
        status = path.stat()
        has_settled = time.time_ns() - status.st_ctime_ns > _COARSEST_TICK_NS
        if status.st_size > _SLOW_BYTES:
            log.info("reading %s once, to name its packed weights", path.name)
        with path.open("rb") as file:
            digests[path] = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
        if has_settled and _stamp(path) == stamp:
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
