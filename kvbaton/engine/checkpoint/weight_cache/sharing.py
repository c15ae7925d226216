"""Maps a rank's file of packed weights, or has the rank pack it if no process has."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from kvbaton.engine.checkpoint.checkpoint import Checkpoint, CheckpointConfig
from kvbaton.engine.checkpoint.weight_cache.folder import PARTIAL, CacheFolder, file_name, keeping_alive
from kvbaton.engine.checkpoint.weight_cache.keys import make_key, stamps_of
from kvbaton.engine.checkpoint.weight_cache.packed_file import DamagedFileError, PackedReader, PackedWriter

log = logging.getLogger(__name__)

# Padding and float32 routers make a file a little larger than the estimate, or for a tiny model much larger.
_MAX_GROWTH = 4
_MAX_EXTRA_BYTES = 1 << 30


@contextmanager
def shared_weights(
    folder: CacheFolder, checkpoint: Checkpoint[CheckpointConfig], settings: object, num_bytes: int
) -> Iterator[PackedReader | PackedWriter]:
    """Yields a file whose `keep` a `WeightLoader` takes. The caller builds its model, and then calls `finish`.

    `settings` is as `make_key` takes it, and `num_bytes` estimates the weights' size. It raises OSError if the cache
    cannot have the file.
    """
    folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    stamps = stamps_of(checkpoint)
    key = make_key(folder, checkpoint, settings)
    is_update = checkpoint.must_be_finite
    name = file_name(key, is_update)

    while (claim := folder.claim(name, num_bytes)).path.suffix != PARTIAL:
        with claim.file:
            try:
                reader = PackedReader(claim.file, key)
            except DamagedFileError as error:
                log.warning("%s is damaged (%s), and is packed again", claim.path, error)
                folder.remove(claim)
                continue
        log.info("mapped the packed weights in %s", claim.path)
        yield reader
        return

    def publish() -> None:
        if stamps_of(checkpoint) != stamps or make_key(folder, checkpoint, settings) != key:
            raise OSError("the checkpoint's files changed while they were being read")
        # If the disk failed a write later, pages that had been evicted would come back as zeros.
        if not is_update:  # an update is gone before long, and a trainer should not wait for the disk
            os.fsync(claim.file.fileno())
        folder.publish(claim, name)

    log.info("packing about %.3g GB of weights into %s", num_bytes / 1e9, folder.path / name)
    with claim.file, keeping_alive(claim):
        try:
            yield PackedWriter(claim.file, key, _MAX_GROWTH * num_bytes + _MAX_EXTRA_BYTES, publish)
        except BaseException:
            folder.remove(claim)
            raise
