"""Reads a checkpoint's weights, whatever their format and source, and digests each read."""

import math
import zlib

import torch
from torch import Tensor

from kvbaton.engine.cache.keys import digest
from kvbaton.engine.checkpoint.checkpoint import Checkpoint, CheckpointConfig
from kvbaton.engine.checkpoint.format_readers import FORMAT_READERS
from kvbaton.engine.checkpoint.formats import SCALE_SUFFIX
from kvbaton.engine.checkpoint.tensor_source import Region
from kvbaton.kernels.ops import QuantizedWeight
from kvbaton.kernels.quantization import FP8
from kvbaton.refusals import InputError


class WeightReader:
    """Reads regions of weights to the host. What it returns may map a file, so callers keep only copies."""

    def __init__(self, checkpoint: Checkpoint[CheckpointConfig]) -> None:
        self._checkpoint = checkpoint
        self._specs = checkpoint.config.tensors
        self._read_from_source = checkpoint.source.open()
        self.read_digests: list[int] = []  # one for each read, of its tensor's name, region and bytes

    def read_stored(self, name: str, region: Region = ()) -> Tensor | QuantizedWeight:
        """Returns a region of a weight, which is still quantized if the checkpoint has it so."""
        format_reader = FORMAT_READERS[self._checkpoint.formats[name]]
        return format_reader.read(self.read_raw, self._checkpoint.tensor_names(name), self._specs[name], region)

    def read_raw(self, name: str, region: Region = ()) -> Tensor:
        """Returns a region of one stored tensor, which may hold a weight's values or its scales."""
        if name in self._checkpoint.source.headers:
            tensor = self._read_from_source(name, region)
            if self._checkpoint.must_be_finite and not _is_finite(tensor):
                raise InputError(f"{name} has NaN or infinity in it")
        else:
            tensor = dummy_stored_tensor(self._checkpoint, name)[region].contiguous()
        self.read_digests.append(_read_digest(name, region, tensor))
        return tensor


def dummy_stored_tensor(checkpoint: Checkpoint[CheckpointConfig], name: str) -> Tensor:
    """Makes a weight's values or its scales, in the form in which the checkpoint would store them."""
    weight = name.removesuffix(SCALE_SUFFIX)
    format_reader = FORMAT_READERS[checkpoint.formats[weight]]
    return format_reader.dummy(checkpoint.tensor_names(weight), checkpoint.config.tensors[weight], name)


def _read_digest(name: str, region: Region, tensor: Tensor) -> int:
    """Digests one read. The spelling is a stored format, since every page's key depends on it."""
    bounds = [(part.start, part.stop) for part in region]
    checksum = zlib.crc32(tensor.view(torch.uint8).numpy().data) if tensor.numel() else 0
    hashed = digest(repr((name, bounds, checksum)).encode(), size=8)
    return int.from_bytes(hashed, "little", signed=True)


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    if tensor.itemsize == 1:
        # Neither 8-bit float has an infinity, and a NaN has every bit set, apart from e4m3's sign.
        nan = 0x7F if tensor.dtype == FP8 else 0xFF
        return int((tensor.view(torch.uint8) & nan).max()) != nan
    return all(math.isfinite(extreme) for extreme in tensor.aminmax())  # a NaN makes both extremes NaN
