"""Writes and maps a file of packed weights. It knows nothing of any weight format.

    header    the magic, the version, the key, where the index starts, and a checksum of all the rest
    tensors   the memory of each tensor as it was packed, at a multiple of 64 bytes
    index     a pickle of the weights' read digests, and of each named value with its tensors' places

The mapping is read-only, so no process can change the weights of another.
"""

import io
import mmap
import os
import pickle
import struct
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import torch
import xxhash
from torch import Tensor

VERSION = 1
_MAGIC = b"kvbaton weights\n"
_HEADER = struct.Struct("<16sI32sQ16s")
_TENSORS_START = 4096
_ALIGNMENT = 64
_DIGESTED_AT_ONCE = 16 << 20
_MADV_POPULATE_READ = 22  # of Linux. Python has no name for it


class DamagedFileError(Exception):
    pass


class _Place(NamedTuple):
    offset: int
    num_bytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Index(NamedTuple):
    values: dict[str, bytes]  # pickles, by their names
    read_digests: list[int]


class _Mapping:
    """Maps a file. The mapping, and with it the file's lock, lasts until the last of its tensors is freed."""

    def __init__(self, file: BinaryIO) -> None:
        self._mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with suppress(AttributeError, OSError):  # decoding reads all the weights, and is faster on huge pages
            self._mapped.madvise(mmap.MADV_HUGEPAGE)
        with warnings.catch_warnings(action="ignore"):  # torch warns that it has no read-only tensors
            self._bytes = torch.frombuffer(self._mapped, dtype=torch.uint8)

    def populate(self, start: int, size: int) -> None:
        """Brings those bytes into the page cache and maps them, in huge pages if the file system has those."""
        before = start % mmap.PAGESIZE
        with suppress(OSError):  # an older kernel maps each page when it is first read
            self._mapped.madvise(_MADV_POPULATE_READ, start - before, before + size)

    def read(self, start: int, stop: int | None = None) -> bytes:
        return self._mapped[start:stop]

    def digest(self, start: int) -> bytes:
        """Digests the file from there on. It reads through the mapping, which copies nothing."""
        digest = xxhash.xxh3_128()
        for part in self._bytes[start:].split(_DIGESTED_AT_ONCE):
            digest.update(part.numpy().data)
        return digest.digest()

    def load(self, pickled: bytes) -> Any:
        return _Unpickler(pickled, self._bytes).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, file_bytes: Tensor) -> None:
        super().__init__(io.BytesIO(pickled))
        self._file_bytes = file_bytes

    def persistent_load(self, place: _Place) -> Tensor:
        memory = self._file_bytes[place.offset : place.offset + place.num_bytes]
        return memory.view(place.dtype).as_strided(place.shape, place.strides)


class _Pickler(pickle.Pickler):
    def __init__(self, output: BinaryIO, store: Callable[[Tensor], _Place]) -> None:
        super().__init__(output)
        self._store = store

    def persistent_id(self, value: Any) -> _Place | None:
        return self._store(value) if isinstance(value, Tensor) else None


class PackedReader:
    """Gives the values of a finished file."""

    def __init__(self, file: BinaryIO, key: str) -> None:
        """Reads the whole file to check it, which also spares the first requests their page faults.

        It reads only through the mapping. A plain read would start a read-ahead in small pages.
        """
        if os.fstat(file.fileno()).st_size < _TENSORS_START:
            raise DamagedFileError("it is cut short")
        self._mapping = _Mapping(file)
        header = self._mapping.read(0, _TENSORS_START)
        *_, index_start, _ = _HEADER.unpack_from(header)
        if header != _header(key, index_start, self._mapping.digest(_TENSORS_START)):
            raise DamagedFileError("its header or its checksum is wrong")
        self._index: _Index = pickle.loads(self._mapping.read(index_start))

    def keep(self, name: str, make: Callable[[], Any]) -> Any:
        return self._mapping.load(self._index.values[name])

    def finish(self, read_digests: list[int]) -> list[int]:
        """Returns the digests of the reads from which the file was packed."""
        return self._index.read_digests


class PackedWriter:
    """Writes each value as it is made, and returns it mapped. So only one value at a time is in private memory."""

    def __init__(self, file: BinaryIO, key: str, max_bytes: int, publish: Callable[[], None]) -> None:
        """The file is stretched to `max_bytes` with a hole, which takes no room, so that one mapping covers it."""
        self._file = file
        self._key = key
        self._max_bytes = max_bytes
        self._publish = publish
        self._values: dict[str, bytes] = {}
        self._content_digest = xxhash.xxh3_128()
        file.truncate(max_bytes)
        file.seek(_TENSORS_START)
        self._mapping = _Mapping(file)

    def keep(self, name: str, make: Callable[[], Any]) -> Any:
        if name not in self._values:
            pickled = io.BytesIO()
            _Pickler(pickled, self._store).dump(make())
            self._file.flush()
            self._values[name] = pickled.getvalue()
        return self._mapping.load(self._values[name])

    def finish(self, read_digests: list[int]) -> list[int]:
        index_start = self._append(pickle.dumps(_Index(self._values, read_digests)))
        self._file.truncate()
        self._file.seek(0)
        self._file.write(_header(self._key, index_start, self._content_digest.digest()))
        self._file.flush()
        self._publish()
        return read_digests

    def _store(self, tensor: Tensor) -> _Place:
        """Writes the memory that a tensor spans, and keeps its strides, which a kernel may depend on."""
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        memory = tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,)).view(torch.uint8)
        offset = self._append(memory.numpy().data)
        return _Place(offset, len(memory), tensor.dtype, tuple(tensor.shape), tensor.stride())

    def _append(self, content: bytes | memoryview) -> int:
        padding = bytes(-self._file.tell() % _ALIGNMENT)
        offset = self._file.tell() + len(padding)
        if offset + len(content) > self._max_bytes:
            raise OSError(f"they take over {self._max_bytes / 1e9:.3g} GB, which is far more than was expected")
        self._mapping.populate(offset, len(content))  # or else the writes would make small pages, which stay
        for part in (padding, content):
            self._file.write(part)
            self._content_digest.update(part)
        return offset


def _header(key: str, index_start: int, content_digest: bytes) -> bytes:
    checksum = xxhash.xxh3_128_digest(content_digest, seed=index_start)
    return _HEADER.pack(_MAGIC, VERSION, key.encode(), index_start, checksum).ljust(_TENSORS_START, b"\0")
