"""Looks up rows of a table that stays in the checkpoint's file, because it is too large to be loaded.

The file is mapped, so the system's page cache has the only copy in memory, for all the processes of a host.
"""

import json
import logging
import math
import mmap
import os
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from kvbaton.engine.cache.keys import digest
from kvbaton.engine.checkpoint.file_stamps import has_settled, stamp_of
from kvbaton.engine.checkpoint.format_readers import is_finite
from kvbaton.engine.checkpoint.formats import FP8_ROWS, Shape, WeightFormat
from kvbaton.engine.checkpoint.gguf.blocks import decode_gguf
from kvbaton.engine.checkpoint.gguf.formats import GGUF_FORMATS, GgufFormat
from kvbaton.engine.checkpoint.weight_files import TensorHeader, offset_in_file
from kvbaton.engine.runner.device import upload
from kvbaton.kernels.block_weights import E8M0
from kvbaton.kernels.quantization import FP8
from kvbaton.paths import cache_folder

log = logging.getLogger(__name__)

# Takes the numbers of some rows and a device, and returns those rows there in float32.
Table = Callable[[np.ndarray, torch.device], Tensor]

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F8_E4M3": FP8, "F8_E8M0": E8M0}
_DUMMY_ROWS = 1021
_BYTES_AT_ONCE = 16 << 20
_SLOW_BYTES = 10**9  # so many take a noticeable time to read


class Survey(NamedTuple):
    """Holds what only a read of a whole tensor can tell."""

    checksum: int
    is_finite: bool


class MappedTensor:
    """One stored tensor of a table: its values, or its scales."""

    def __init__(self, name: str, header: TensorHeader) -> None:
        self._name = name
        self._path = header.file
        self._offset = offset_in_file(header)
        self._dtype = _DTYPES.get(header.dtype, torch.uint8)
        num_rows, width = header.shape
        blocks = GGUF_FORMATS.get(header.dtype)
        shape = (num_rows, blocks.type.bytes_of(width) if blocks else width * self._dtype.itemsize)
        self._descriptor = os.open(header.file, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._version = self._read_version()
        mapping = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        mapping.madvise(mmap.MADV_RANDOM)  # or each missing row would bring its neighbours from the disk
        self._rows = np.frombuffer(mapping, np.uint8, math.prod(shape), self._offset).reshape(shape)

    def gather(self, ids: np.ndarray, device: torch.device) -> Tensor:
        """Returns those rows as they are stored. The file may be removed or replaced, but not written to."""
        if self._read_version() != self._version:
            raise OSError(f"{self._path} has been written to, and {self._name} is read from it while serving")
        return upload(self._rows.take(ids, axis=0), device, np.uint8).view(self._dtype)

    def survey(self) -> Survey:
        """Reads the tensor only if no process of this user has since the file last changed."""
        place = (stamp_of(self._path), self._offset, self._rows.size, str(self._dtype))
        record = cache_folder() / "tables" / digest(repr(place).encode()).hex()
        if not has_settled(self._path):
            return self._read_whole()
        with ExitStack() as stack:
            with suppress(OSError, ValueError, TypeError):  # the record may be missing or damaged
                record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                stack.enter_context(FileLock(record.with_suffix(".lock")))  # the other ranks wait for the first
                return Survey(*json.loads(record.read_bytes()))
            survey = self._read_whole()
            try:
                record.write_text(json.dumps(survey))
            except OSError as error:
                log.warning("%s will be read again at the next start: %s", self._name, error)
            return survey

    def _read_whole(self) -> Survey:
        if self._rows.size > _SLOW_BYTES:
            log.info("reading the %.3g GB of %s once, for the weights' digest", self._rows.size / 1e9, self._name)
        checksum = 0
        are_finite = True
        for piece in self._pieces():
            checksum = zlib.crc32(piece, checksum)
            are_finite = are_finite and is_finite(torch.frombuffer(piece, dtype=self._dtype))
        return Survey(checksum, are_finite)

    def _pieces(self) -> Iterator[bytearray]:
        """Reads past the mapping, through which the system would not read ahead."""
        for start in range(0, self._rows.size, _BYTES_AT_ONCE):
            piece = bytearray(min(_BYTES_AT_ONCE, self._rows.size - start))
            os.preadv(self._descriptor, [piece], self._offset + start)
            yield piece

    def _read_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


@dataclass
class MappedTable:
    """The `Table` of a real checkpoint. Rows travel to the device as they are stored, and are widened there."""

    format: WeightFormat
    tensors: list[MappedTensor]

    def __call__(self, ids: np.ndarray, device: torch.device) -> Tensor:
        stored = [tensor.gather(ids, device) for tensor in self.tensors]
        if isinstance(self.format, GgufFormat):
            return decode_gguf(self.format, stored, (), slice(None)).dequantize()
        if self.format is FP8_ROWS:
            values, scales = stored
            return values.float().unflatten(1, (scales.shape[1], -1)).mul_(scales.float()[..., None]).flatten(1)
        return stored[0].float()


def dummy_table(name: str, shape: Shape) -> Table:
    """Repeats a few random rows, so that a table of any size takes no memory."""
    rows = np.random.default_rng(zlib.crc32(name.encode())).standard_normal((_DUMMY_ROWS, shape[1]), np.float32)
    return lambda ids, device: upload(rows[ids % _DUMMY_ROWS], device, np.float32)
