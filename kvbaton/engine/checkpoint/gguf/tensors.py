"""Presents a GGUF file's tensors as the hub has them: under its names, with a matrix for each expert."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvbaton.engine.checkpoint.gguf import tensor_names
from kvbaton.engine.checkpoint.gguf.formats import GLOBAL_SCALE_SUFFIX
from kvbaton.engine.checkpoint.gguf.ggml_types import GGML_TYPES, GgmlType
from kvbaton.engine.checkpoint.gguf.header import TensorInfo
from kvbaton.engine.checkpoint.gguf.tensor_names import TensorNames
from kvbaton.engine.checkpoint.tensor_source import ReadStored, Region
from kvbaton.engine.checkpoint.weight_files import Headers, TensorHeader
from kvbaton.refusals import InputError

_LAYER_TENSOR = re.compile(r"blk\.(?P<layer>0|[1-9]\d{0,5})\.(?P<name>.+)", re.ASCII)
_NUMPY_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16, "I32": np.int32}


class Stored(NamedTuple):
    """Says where a tensor is, or a part of one. A row runs along the last dimension."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    type: GgmlType
    row_stride: int  # in bytes, from one row to the next

    @classmethod
    def of(cls, file: Path, info: TensorInfo) -> Stored:
        ggml_type = GGML_TYPES[info.type_id]
        return cls(file, info.offset, info.shape, ggml_type, ggml_type.bytes_of(info.shape[-1]))

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1])

    def as_matrix(self) -> Stored:
        return self._replace(shape=(self.num_rows, self.shape[-1]))

    def split_rows(self, count: int) -> list[Stored]:
        rows = self.num_rows // count
        part = self._replace(shape=(rows, self.shape[-1]))
        return [part._replace(offset=self.offset + number * rows * self.row_stride) for number in range(count)]

    def split_columns(self, count: int) -> list[Stored]:
        width = self.shape[-1] // count
        part = self._replace(shape=(*self.shape[:-1], width))
        return [part._replace(offset=self.offset + number * self.type.bytes_of(width)) for number in range(count)]


@dataclass(frozen=True)
class GgufTensors:
    """The `TensorSource` of a GGUF model. A quantized matrix is read as bytes, with a row for each output."""

    stored: dict[str, Stored]  # by the hub's names

    @cached_property
    def headers(self) -> Headers:
        return {
            name: TensorHeader(each.file, each.shape, each.type.name, offset=each.offset)
            for name, each in self.stored.items()
        }

    def open(self) -> ReadStored:
        return self._read

    def _read(self, name: str, region: Region) -> np.ndarray:
        stored = self.stored[name]
        is_matrix = len(stored.shape) == 2
        rows = range(stored.num_rows)
        if is_matrix and region:  # the other rows stay on the disk
            rows = rows[region[0]]
            region = (slice(None), *region[1:])
        array = _read_rows(stored, rows)
        if not stored.type.bits:
            array = array.view(_NUMPY_DTYPES[stored.type.name])
        if not is_matrix:
            array = array.reshape(*stored.shape[:-1], -1)
        return np.ascontiguousarray(array[region])


def _read_rows(stored: Stored, rows: range) -> np.ndarray:
    """Copies the bytes. If they were mapped, a file that is overwritten meanwhile would kill the process."""
    row_bytes = stored.type.bytes_of(stored.shape[-1])
    content = np.empty((len(rows), stored.row_stride), np.uint8)
    with stored.file.open("rb") as file:
        file.seek(stored.offset + rows.start * stored.row_stride)
        num_read = file.readinto(content.reshape(-1).data)
    if num_read < content.size - stored.row_stride + row_bytes:
        raise InputError(f"{stored.file} has been cut short since its header was read")
    return np.ascontiguousarray(content[:, :row_bytes])


@dataclass(frozen=True, kw_only=True)
class Renamer:
    """Translates the tensors of one model."""

    names: TensorNames
    num_layers: int  # without the MTP layers
    num_blocks: int  # with them
    num_experts: int
    table_rows: dict[int, int] = field(default_factory=dict)  # of each layer's part of ENGRAM_TABLES

    def rename(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        """Refuses a tensor that it does not know, since a model that has one computes something else."""
        renamed: dict[str, Stored] = {}
        for name, stored in tensors.items():
            if name.endswith(".scale"):
                found = self._rename_global_scale(name, stored, tensors)
            else:
                found = self._rename_one(name, stored)
            for hub_name, part in found:
                if renamed.setdefault(hub_name, part) is not part:
                    raise InputError(f"its tensor {name} repeats another")
        return renamed

    def rename_mtp_file(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        """Takes the MTP layer from a file of its own, and leaves that file's copies of the embedding and the head."""
        layer = {name: stored for name, stored in tensors.items() if name.startswith(f"blk.{self.num_layers}.")}
        prefix = self.names.mtp_prefix.format(self.num_layers)
        top = {prefix + self.names.top[name]: tensors[name] for name in self.names.top_of_mtp_file if name in tensors}
        return self.rename(layer) | top

    def _rename_one(self, name: str, stored: Stored) -> Iterator[tuple[str, Stored]]:
        if name in self.names.top:
            yield self.names.top[name], stored
            return
        if name == tensor_names.ENGRAM_TABLES and self.table_rows:
            yield from self._split_tables(stored)
            return
        if name.endswith(tensor_names.UNUSED_SUFFIXES):
            return
        match = _LAYER_TENSOR.fullmatch(name)
        if not match:
            raise _unknown(name)
        layer = int(match["layer"])
        if layer >= self.num_blocks:
            raise InputError(f"it has the tensor {name}, but only {self.num_blocks} blocks")
        if layer < self.num_layers and tensor_names.MTP_MARK in name:
            raise InputError(f"it has the tensor {name}, but its first {self.num_layers} blocks are no MTP layers")
        if layer > self.num_layers or match["name"] in tensor_names.UNUSED_IN_A_LAYER:
            return  # only the first MTP layer is used
        prefix = self.names.mtp_prefix if layer == self.num_layers else self.names.layer_prefix
        for hub_name, part in self._rename_in_layer(name, match["name"], stored):
            yield prefix.format(layer) + hub_name, part

    def _rename_in_layer(self, full_name: str, name: str, stored: Stored) -> Iterator[tuple[str, Stored]]:
        names = self.names
        if name in names.layer:
            yield names.layer[name], stored.as_matrix() if name in tensor_names.STACKED_BY_HEAD else stored
        elif name in names.experts:
            yield from self._split_experts(full_name, stored, [names.experts[name]])
        elif name == tensor_names.FUSED_EXPERTS:
            halves = [names.experts["ffn_gate_exps.weight"], names.experts["ffn_up_exps.weight"]]
            yield from self._split_experts(full_name, stored, halves)
        elif name == tensor_names.MTP_PROJECTION:
            if stored.shape[-1] % (2 * stored.type.block_size):
                raise InputError(f"the halves of {full_name} are not whole blocks of {stored.type.name}")
            yield from zip(names.mtp_projection_halves, stored.split_columns(2), strict=True)
        else:
            raise _unknown(full_name)

    def _split_tables(self, tables: Stored) -> Iterator[tuple[str, Stored]]:
        num_needed = sum(self.table_rows.values())
        if tables.num_rows < num_needed:
            raise InputError(
                f"{tensor_names.ENGRAM_TABLES} has {tables.num_rows:,} rows, and its heads need {num_needed:,}"
            )
        offset = tables.offset
        for layer, num_rows in self.table_rows.items():
            table = tables._replace(offset=offset, shape=(num_rows, tables.shape[-1]))
            yield f"{self.names.layer_prefix.format(layer)}engram.embed.weight", table
            offset += num_rows * tables.row_stride

    def _split_experts(self, name: str, stack: Stored, modules: list[str]) -> Iterator[tuple[str, Stored]]:
        num_matrices = self.num_experts * len(modules)
        if math.prod(stack.shape[:-2]) != self.num_experts or stack.num_rows % num_matrices:
            raise InputError(f"{name} is {list(stack.shape)}, which is not a stack of {self.num_experts} experts")
        hub_names = [module.format(expert) for expert in range(self.num_experts) for module in modules]
        return zip(hub_names, stack.split_rows(num_matrices), strict=True)

    def _rename_global_scale(
        self, name: str, scales: Stored, tensors: dict[str, Stored]
    ) -> Iterator[tuple[str, Stored]]:
        """Beside an NVFP4 matrix, llama.cpp keeps the scale of the whole matrix, or one for each expert."""
        weight_name = name.removesuffix("scale") + "weight"
        weight = tensors.get(weight_name)
        if weight is None or not weight.type.bits:
            raise _unknown(name)
        matrices = [hub_name for hub_name, _ in self._rename_one(weight_name, weight)]
        count = math.prod(weight.shape[:-2])
        if scales.type.name != "F32" or scales.shape != (count,) or len(matrices) % count:
            raise InputError(f"{name} is not one float32 for each matrix of {weight_name}")
        each_scale = scales.split_columns(count)
        for number, hub_name in enumerate(matrices):
            yield hub_name + GLOBAL_SCALE_SUFFIX, each_scale[number * count // len(matrices)]


def _unknown(name: str) -> InputError:
    return InputError(f"it has the tensor {name}, which is no part of a model that can be served")
