"""Parses and checks the header of one GGUF file, which has its metadata and says where its tensors are.

Every process of a deployment reads the header, and most of it is the vocabulary. So arrays stay as bytes until they
are asked for. No count in the file is trusted: each is checked against a limit before any work depends on it.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kvbaton.engine.checkpoint.gguf.ggml_types import GGML_TYPES, QUANTIZED_TYPES, unsupported_type_name
from kvbaton.refusals import InputError
from kvbaton.rounding import round_up

MAX_HEADER_BYTES = 64 << 20  # a vocabulary of 155,000 tokens takes under 10 MiB
_MAX_ENTRIES = 1 << 16  # of the metadata, and of the list of tensors
_MAX_STRINGS = 1 << 21  # in all the arrays together
_MAX_DIMENSIONS = 4
_MAX_NAME_BYTES = 1024
_DEFAULT_ALIGNMENT = 32

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)  # version 3 only allowed big-endian files
# `struct`'s code for each type of number, by its id in the file.
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")  # comes before each string


@dataclass(frozen=True, repr=False)
class Strings:
    """An array of strings, as the file has it."""

    content: bytes
    count: int

    def __repr__(self) -> str:
        return f"a list of {self.count} strings"

    def decode(self) -> list[str]:
        """Raises UnicodeDecodeError for a string that is not UTF-8."""
        content = self.content
        read_length = _LENGTH.unpack_from
        strings = []
        stop = 0
        for _ in range(self.count):
            start = stop + 8
            stop = start + read_length(content, stop)[0]
            strings.append(content[start:stop].decode())
        return strings


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    type_id: int
    offset: int  # from the start of the file


class Header(NamedTuple):
    metadata: dict[str, Any]  # each value is a number, a string, a numpy array or `Strings`
    tensors: dict[str, TensorInfo]


class _Cursor:
    """Reads a file's first bytes in order, and takes no more chunks than it needs."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._buffer = bytearray()
        self._strings_left = _MAX_STRINGS
        self.position = 0

    def _fill(self, stop: int) -> None:
        if stop > MAX_HEADER_BYTES:
            raise InputError(f"its header is damaged, or has more than {MAX_HEADER_BYTES >> 20} MiB")
        while len(self._buffer) < stop:
            chunk = next(self._chunks, None)
            if chunk is None:
                raise InputError(f"it is cut short: it ends inside its header, at byte {len(self._buffer):,}")
            self._buffer += chunk

    def take(self, num_bytes: int) -> bytes:
        start = self.position
        self.position += num_bytes
        self._fill(self.position)
        return bytes(self._buffer[start : self.position])

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, code: str, limit: int, what: str) -> int:
        count: int = self.number(code)
        if count > limit:
            raise InputError(f"its header is damaged: it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def name(self) -> str:
        name = self.take(self.count("Q", _MAX_NAME_BYTES, "bytes in a name")).decode(errors="replace")
        if not name.isprintable():
            raise InputError(f"its header is damaged: it has the name {name!r}")
        return name

    def strings(self) -> Strings:
        count = self.count("Q", self._strings_left, "strings")
        self._strings_left -= count
        buffer = self._buffer
        read_length = _LENGTH.unpack_from
        stop = self.position
        for _ in range(count):
            if stop + 8 > len(buffer):
                self._fill(stop + 8)
            stop += 8 + read_length(buffer, stop)[0]
        return Strings(self.take(stop - self.position), count)


def read_header(chunks: Iterator[bytes]) -> Header:
    """Parses a file's header from its successive chunks. An error's message calls the file "it"."""
    cursor = _Cursor(chunks)
    if cursor.take(len(_MAGIC)) != _MAGIC:
        raise InputError("it is not a GGUF file; for any other checkpoint, name its folder")
    version = cursor.number("I")
    if version not in _VERSIONS:
        kind = "big-endian" if version >> 24 in _VERSIONS else f"of GGUF version {version}"
        raise InputError(f"it is {kind}, and only little-endian files of versions 2 and 3 are supported")
    num_tensors = cursor.count("Q", _MAX_ENTRIES, "tensors")
    num_keys = cursor.count("Q", _MAX_ENTRIES, "keys")

    metadata: dict[str, Any] = {}
    for _ in range(num_keys):
        key = cursor.name()
        _add_once(metadata, key, _read_value(cursor, key))
    tensors: dict[str, TensorInfo] = {}
    for _ in range(num_tensors):
        name = cursor.name()
        _add_once(tensors, name, _read_tensor_info(cursor, name))
    return Header(metadata, _place_after_header(tensors, metadata, header_bytes=cursor.position))


def _add_once(entries: dict[str, Any], name: str, value: Any) -> None:
    if name in entries:
        raise InputError(f"its header has {name} twice")
    entries[name] = value


def _read_value(cursor: _Cursor, key: str) -> Any:
    kind = cursor.number("I")
    if kind == _STRING:
        return cursor.take(cursor.number("Q")).decode(errors="replace")
    is_array = kind == _ARRAY
    if is_array:
        kind = cursor.number("I")
        if kind == _STRING:
            return cursor.strings()
    if kind not in _NUMBER_CODES:
        raise InputError(f"its header is damaged: {key} has a value of type {kind}")
    dtype = np.dtype(f"<{_NUMBER_CODES[kind]}")
    count = cursor.number("Q") if is_array else 1
    numbers = np.frombuffer(cursor.take(count * dtype.itemsize), dtype)
    return numbers if is_array else as_written(numbers[0])


def as_written(number: np.generic) -> Any:
    """Returns a float32 as the shortest decimal that rounds to it, which is what the model's own config had."""
    return float(str(number)) if isinstance(number, np.float32) else number.item()


def _read_tensor_info(cursor: _Cursor, name: str) -> TensorInfo:
    num_dimensions = cursor.count("I", _MAX_DIMENSIONS, f"dimensions for {name}")
    sizes = [cursor.number("Q") for _ in range(num_dimensions)]
    if not sizes or not all(sizes):
        raise InputError(f"its tensor {name} is empty")
    return TensorInfo(shape=tuple(reversed(sizes)), type_id=cursor.number("I"), offset=cursor.number("Q"))


def _place_after_header(
    tensors: dict[str, TensorInfo], metadata: dict[str, Any], header_bytes: int
) -> dict[str, TensorInfo]:
    """Makes the offsets count from the start of the file. In the file, they count from the aligned header's end."""
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise InputError("general.alignment is not a power of two")
    for name, info in tensors.items():
        if info.offset % alignment:
            raise InputError(f"its tensor {name} is not aligned to {alignment} bytes")
    data_start = round_up(header_bytes, alignment)
    return {name: info._replace(offset=data_start + info.offset) for name, info in tensors.items()}


def check_tensors(tensors: dict[str, TensorInfo], file_bytes: int) -> None:
    """Refuses a tensor whose type is not supported, or that overlaps another, or that the file does not hold."""
    unsupported = {info.type_id: name for name, info in tensors.items() if info.type_id not in GGML_TYPES}
    if unsupported:
        found = [f"{unsupported_type_name(type_id)} (such as {name})" for type_id, name in unsupported.items()]
        supported = ", ".join(ggml_type.name for ggml_type in QUANTIZED_TYPES)
        raise InputError(
            f"it has tensors of {', '.join(found[:8])}, which are not supported; "
            f"choose a file that is quantized to any mix of {supported}"
        )
    end = 0
    for name, info in sorted(tensors.items(), key=lambda item: item[1].offset):
        ggml_type = GGML_TYPES[info.type_id]
        if info.shape[-1] % ggml_type.block_size:
            raise InputError(f"{name} has rows of {info.shape[-1]}, which are not whole blocks of {ggml_type.name}")
        if info.offset < end:
            raise InputError(f"its tensor {name} overlaps the one before")
        end = info.offset + ggml_type.bytes_of(math.prod(info.shape))
    if end > file_bytes:
        raise InputError(f"it is cut short: it has {file_bytes:,} bytes, and its tensors end at byte {end:,}")
