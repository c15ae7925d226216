"""Reads a checkpoint's weights, whatever their format and source, and digests each read."""

import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.cache.keys import digest
from kvbaton.engine.checkpoint import block_decoders, block_formats
from kvbaton.engine.checkpoint.checkpoint import Checkpoint, CheckpointConfig
from kvbaton.engine.checkpoint.format_readers import FORMAT_READERS, dummy_block_weight, is_finite
from kvbaton.engine.checkpoint.formats import SCALE_SUFFIX, BlockFormat, Shape
from kvbaton.engine.checkpoint.gguf.blocks import decode_gguf
from kvbaton.engine.checkpoint.gguf.formats import GgufFormat
from kvbaton.engine.checkpoint.mapped_table import MappedTable, MappedTensor, Table, dummy_table
from kvbaton.engine.checkpoint.tensor_source import Region
from kvbaton.engine.checkpoint.tensor_spec import Split
from kvbaton.kernels.block_sizes import INTEGER_PRODUCTS, ROUNDING_BLOCK
from kvbaton.kernels.block_weights import BlockWeight
from kvbaton.kernels.operands import QuantizedWeight
from kvbaton.refusals import InputError
from kvbaton.rounding import round_up

# Takes a weight's format, the whole of each tensor that stores it, its shape, and the rows to return.
Decode = Callable[[Any, Sequence[Tensor], Shape, slice], BlockWeight]

_BLOCK_DECODERS: dict[type[BlockFormat], Decode] = {
    block_formats.PackQuantized: block_decoders.decode_pack_quantized,
    block_formats.Awq: block_decoders.decode_awq,
    block_formats.Gptq: block_decoders.decode_gptq,
    block_formats.GptqV2: block_decoders.decode_gptq,
    block_formats.Nvfp4: block_decoders.decode_nvfp4,
    GgufFormat: decode_gguf,
}
_NUMBER = re.compile(r"\.\d+(?=\.)")  # of a layer or an expert, in a tensor's name
_PIECE_WEIGHTS = 1 << 21  # a decoded weight takes a byte or more, so a matrix is decoded in pieces of about this size


class WeightReader:
    """Reads regions of weights to the host. What it returns may map a file, so callers keep only copies."""

    def __init__(self, checkpoint: Checkpoint[CheckpointConfig]) -> None:
        self._checkpoint = checkpoint
        self._specs = checkpoint.config.tensors
        self._read_from_source = checkpoint.source.open()
        self.read_digests: list[int] = []  # one for each read, of its tensor's name, region and bytes
        self._repeated_dummies: dict[tuple[object, ...], Tensor] = {}
        self._repeated_dummy_blocks: dict[tuple[str, Shape, int], BlockWeight] = {}

    def is_in_blocks(self, name: str) -> bool:
        return isinstance(self._checkpoint.formats[name], BlockFormat)

    def read_blocks(self, name: str, rows: slice, rows_each: int | None = None) -> Iterator[BlockWeight]:
        """Yields those rows of a weight that has a `BlockFormat`, in the pieces that `Ops.pack_pieces` takes.

        With `rows_each`, the rows are a stack of matrices of that height.
        """
        decode = self._open_blocks(name)
        _, num_columns = self._specs[name].shape
        piece_rows = round_up(max(1, _PIECE_WEIGHTS // num_columns), ROUNDING_BLOCK)
        matrices = _cut(rows, rows_each) if rows_each else [rows]
        for part in (part for matrix in matrices for part in _cut(matrix, piece_rows)):
            try:
                piece = decode(part)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
            if self._checkpoint.must_be_finite and not _has_finite_factors(piece):
                raise InputError(f"{name} has NaN or infinity in its scales")
            yield piece

    def _open_blocks(self, name: str) -> Callable[[slice], BlockWeight]:
        """Digests the whole weight, so that the digest depends neither on the shards nor on the pieces.

        The digest names the products too, since such a weight has integer ones whatever the backend's `numerics` are.
        """
        weight_format = self._checkpoint.formats[name]
        assert isinstance(weight_format, BlockFormat)
        shape = self._specs[name].shape
        self.read_digests.append(_as_integer(repr((name, weight_format.name, INTEGER_PRODUCTS))))
        if name not in self._checkpoint.source.headers:
            return self._dummy_blocks(name, weight_format.bits).cut_outputs
        stored = [self.read_raw(each) for each in self._checkpoint.tensor_names(name)]
        return partial(_BLOCK_DECODERS[type(weight_format)], weight_format, stored, shape)

    def map_table(self, name: str) -> Table:
        """Opens a weight whose `Split` is MAPPED, and digests the whole of it."""
        checkpoint = self._checkpoint
        self.read_digests.append(_as_integer(repr((name, checkpoint.formats[name].name))))
        if name not in checkpoint.headers:
            return dummy_table(name, self._specs[name].shape)
        tensors = {each: MappedTensor(each, checkpoint.headers[each]) for each in checkpoint.tensor_names(name)}
        for each, tensor in tensors.items():
            survey = tensor.survey()
            if checkpoint.must_be_finite and not survey.is_finite:
                raise InputError(f"{each} has NaN or infinity in it")
            self.read_digests.append(_as_integer(repr((each, survey.checksum))))
        return MappedTable(checkpoint.formats[name], list(tensors.values()))

    def read_stored(
        self, name: str, region: Region = (), device: torch.device | None = None
    ) -> Tensor | QuantizedWeight:
        """Returns a region of a weight that has no `BlockFormat`. It is still quantized if kernels take its format."""

        def read_tensor(stored: str, part: Region) -> Tensor:
            return self.read_raw(stored, part).to(device)

        format_reader = FORMAT_READERS[self._checkpoint.formats[name]]
        return format_reader.read(read_tensor, self._checkpoint.tensor_names(name), self._specs[name], region)

    def read_raw(self, name: str, region: Region = ()) -> Tensor:
        """Returns a region of one stored tensor, which may hold a weight's values or its scales."""
        if name in self._checkpoint.source.headers:
            tensor = as_tensor(self._read_from_source(name, region))
            if self._checkpoint.must_be_finite and not is_finite(tensor):
                raise InputError(f"{name} has NaN or infinity in it")
        else:
            tensor = self._dummy(name)[region].contiguous()
        self.read_digests.append(_read_digest(name, region, tensor))
        return tensor

    def _repeats_dummy(self, weight: str) -> bool:
        spec = self._specs[weight]
        return self._checkpoint.repeats_dummies and spec.layer is not None and spec.split is not Split.WHOLE

    def _dummy_blocks(self, name: str, bits: int) -> BlockWeight:
        shape = self._specs[name].shape
        if not self._repeats_dummy(name):
            return dummy_block_weight(name, shape, bits)
        kind = (_NUMBER.sub("", name), shape, bits)
        if kind not in self._repeated_dummy_blocks:
            self._repeated_dummy_blocks[kind] = dummy_block_weight(*kind)
        return self._repeated_dummy_blocks[kind]

    def _dummy(self, name: str) -> Tensor:
        """A repeated matrix is seeded by its name without the numbers, so it is the same on every rank."""
        checkpoint = self._checkpoint
        weight = name.removesuffix(SCALE_SUFFIX)
        spec = self._specs[weight]
        if not self._repeats_dummy(weight):
            return dummy_stored_tensor(checkpoint, name)
        stem = _NUMBER.sub("", name)
        weight_format = checkpoint.formats[weight]
        kind = (stem, spec.shape, weight_format)
        if kind not in self._repeated_dummies:
            stems = [_NUMBER.sub("", each) for each in checkpoint.tensor_names(weight)]
            self._repeated_dummies[kind] = FORMAT_READERS[weight_format].dummy(stems, spec, stem)
        return self._repeated_dummies[kind]


def as_tensor(stored: Tensor | np.ndarray) -> Tensor:
    if isinstance(stored, Tensor):
        return stored
    tensor = torch.from_numpy(stored)
    return tensor.view(torch.bfloat16) if stored.dtype == np.uint16 else tensor


def dummy_stored_tensor(checkpoint: Checkpoint[CheckpointConfig], name: str) -> Tensor:
    """Makes a weight's values or its scales, in the form in which the checkpoint would store them."""
    weight = name.removesuffix(SCALE_SUFFIX)
    format_reader = FORMAT_READERS[checkpoint.formats[weight]]
    return format_reader.dummy(checkpoint.tensor_names(weight), checkpoint.config.tensors[weight], name)


def _cut(rows: slice, size: int) -> list[slice]:
    return [slice(start, min(start + size, rows.stop)) for start in range(rows.start, rows.stop, size)]


def _read_digest(name: str, region: Region, tensor: Tensor) -> int:
    """Digests one read. The spelling is a stored format, since every page's key depends on it."""
    bounds = [(part.start, part.stop) for part in region]
    checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data) if tensor.numel() else 0
    return _as_integer(repr((name, bounds, checksum)))


def _as_integer(description: str) -> int:
    return int.from_bytes(digest(description.encode(), size=8), "little", signed=True)


def _has_finite_factors(weight: BlockWeight) -> bool:
    factors = [factor.values for factor in (*weight.scales, *weight.offsets)]
    if weight.output_scales is not None:
        factors.append(weight.output_scales)
    if weight.output_divisors is not None:
        factors.append(1 / weight.output_divisors)
    return all(map(is_finite, factors))
