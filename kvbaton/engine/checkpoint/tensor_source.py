"""Where a checkpoint's tensors are read from. Imports no torch until a tensor is read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Protocol

from safetensors import safe_open

from kvbaton.engine.checkpoint.weight_files import Headers

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

Region = tuple[slice, ...]  # rows, then columns; a dimension that is left out is whole
ReadTensor = Callable[[str, Region], "Tensor"]  # returns a region of the named tensor, as it is stored
# A source that parses its own files returns arrays instead. numpy has no bfloat16, so uint16 stands for that.
ReadStored = Callable[[str, Region], "Tensor | ndarray"]

# Opening a file parses its whole header, but what has been read stays resident until the file is closed.
_REOPEN_BYTES = 16 << 20


class TensorSource(Protocol):
    """A container of named tensors, such as a folder of safetensors files."""

    @property
    def headers(self) -> Headers: ...

    def open(self) -> ReadStored:
        """Returns a function that reads tensors. That function keeps files open for as long as it lives."""


@dataclass(frozen=True)
class SafetensorsFiles:
    headers: Headers

    def open(self) -> ReadTensor:
        return _OpenSafetensors(self.headers).read


class _OpenSafetensors:
    """Keeps the file that was last read open."""

    def __init__(self, headers: Headers) -> None:
        self._headers = headers
        self._open = lru_cache(1)(lambda file: safe_open(file, "pt"))
        self._bytes_since_open = 0

    def read(self, name: str, region: Region) -> Tensor:
        if self._bytes_since_open > _REOPEN_BYTES:
            self._open.cache_clear()
            self._bytes_since_open = 0
        header = self._headers[name]
        file = self._open(header.file)
        stored = header.name_in_file
        tensor: Tensor = file.get_slice(stored)[region].contiguous() if region else file.get_tensor(stored)
        self._bytes_since_open += tensor.nbytes
        return tensor
