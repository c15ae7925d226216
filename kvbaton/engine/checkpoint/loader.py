"""Reads this rank's share of a checkpoint one tensor at a time, and packs it for a backend."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from itertools import chain
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from kvbaton.engine.checkpoint.checkpoint import Checkpoint, CheckpointConfig
from kvbaton.engine.checkpoint.format_readers import dequantize, rows_and_columns
from kvbaton.engine.checkpoint.formats import FP8_32, MXFP4, Shape, WeightFormat
from kvbaton.engine.checkpoint.reader import WeightReader
from kvbaton.engine.checkpoint.tensor_source import Region
from kvbaton.engine.distributed.group import WHOLE, Shard, TensorParallelGroup
from kvbaton.engine.distributed.mesh import Axis
from kvbaton.engine.distributed.parallel_sizes import Stage
from kvbaton.kernels.block_weights import BlockWeight
from kvbaton.kernels.integer_products import as_block_weight, round_into_pieces
from kvbaton.kernels.operands import Matrix, Quantization, QuantizedWeight
from kvbaton.kernels.ops import Ops
from kvbaton.kernels.quantization import quantize_int8
from kvbaton.rounding import cdiv

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")
# Takes a name for some packed weights and a function that makes them, and returns them as they will be kept.
Keep = Callable[[str, Callable[[], Any]], Any]

_PROGRESS_INTERVAL_S = 5


def keep_in_memory(name: str, make: Callable[[], Result]) -> Result:
    return make()


def _kept(
    method: Callable[Concatenate["WeightLoader", Arguments], Result],
) -> Callable[Concatenate["WeightLoader", Arguments], Result]:
    """Passes a method's result through `WeightLoader.keep`, under the name of the call."""

    @wraps(method)
    def call(self: "WeightLoader", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        kept: Result = self.keep(f"{method.__name__} {args} {kwargs}", lambda: method(self, *args, **kwargs))
        return kept

    return call


class WeightLoader(WeightReader):
    """Gives a model family the weights that it asks for, by the checkpoint's names, on the backend's device.

    Everything that it returns has passed through `keep`. So it may come from the weight cache without a read of the
    checkpoint, and **must not be written to**. A family that derives a weight calls `read` inside `keep`.

    The weights' digest covers the name, region and bytes of each read. So a released family must go on reading the
    same regions, in any order and any number of times, or its stored pages are no longer found. Each tensor's `Split`
    must say which regions those are.
    """

    def __init__(
        self,
        checkpoint: Checkpoint[CheckpointConfig],
        ops: Ops,
        dtype: str,
        quantization: str | None,
        group: TensorParallelGroup,
        stage: Stage | None = None,
        data_parallel: Axis | None = None,
        keep: Keep = keep_in_memory,
        has_integer_products: bool = False,
    ) -> None:
        """By default there is one pipeline stage, and one data-parallel group."""
        super().__init__(checkpoint)
        self.ops = ops
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.group = group
        self.stage = stage or Stage(range(checkpoint.config.num_hidden_layers), is_last=True)
        self.data_parallel = data_parallel or Axis()
        self.keep = keep
        self._int8 = quantization == "int8"
        self._has_integer_products = has_integer_products
        if self.data_parallel.size > 1:
            checkpoint.check_experts_stored_alike()

    def layers_with_progress(self) -> Iterator[int]:
        """Yields this stage's layers. If going through them takes long, it logs how far it has got."""
        level = logging.INFO if log.hasHandlers() else logging.WARNING  # all that a script without logging shows
        layers = self.stage.layers
        began = last_logged = time.monotonic()
        for num_done, layer in enumerate(layers, 1):
            yield layer
            now = time.monotonic()
            if now - last_logged >= _PROGRESS_INTERVAL_S:
                log.log(level, "packed %d of %d layers in %.0f s", num_done, len(layers), now - began)
                last_logged = now

    def shape_of(self, name: str) -> Shape:
        return self._specs[name].shape

    @_kept
    def linear(self, *modules: str, outputs: Shard = WHOLE, inputs: Shard = WHOLE) -> Matrix:
        """Returns one matrix for modules that take the same input. Their outputs come side by side."""
        matrices = []
        for together in self._packed_together(modules, prefixes=[""]):
            bias = None
            if any(f"{module}.bias" in self._specs for module in together):
                bias = torch.cat([self._bias(module, outputs) for module in together])
            if inputs.number > 0:  # the outputs of such shards are added up, and the bias must count once
                bias = None
            matrices.append(self._pack_stack(together, num_matrices=1, bias=bias, outputs=outputs, inputs=inputs))
        return self._side_by_side(matrices)

    @_kept
    def grouped(self, module: str, num_groups: int, outputs: Shard) -> Matrix:
        """Returns a stack of matrices that the checkpoint has as one, with their outputs one after another."""
        return self._pack_stack([module], num_matrices=num_groups, outputs=outputs)

    @_kept
    def experts(self, prefix: str, experts: slice, *modules: str) -> Matrix:
        """Returns a stack that has, for each of these experts, the matrix that `linear` would make of its modules."""
        prefixes = [f"{prefix}.{number}." for number in range(experts.start, experts.stop)]
        stacks = []
        for together in self._packed_together(modules, prefixes):
            all_modules = [each + module for each in prefixes for module in together]
            stacks.append(self._pack_stack(all_modules, num_matrices=len(prefixes)))
        return self._side_by_side(stacks)

    @_kept
    def keys_and_values(self, module: str, num_heads: int, key_dim: int, shard: Shard) -> tuple[Matrix | None, Matrix]:
        """Returns MLA's two stacks for a shard's heads: from a query to the latent, and from the latent to a value.

        Heads cut across blocks of scales, and the first stack is transposed, so the module is dequantized.
        """
        name = f"{module}.weight"
        own_rows = shard.part_of(self.shape_of(name)[0])
        by_head = self.read(name, (own_rows,)).unflatten(0, (num_heads, -1))  # [heads, key + value, latent]
        k_up = self.ops.pack(self._narrow(by_head[:, :key_dim].mT, self._int8)) if key_dim else None
        return k_up, self.ops.pack(self._narrow(by_head[:, key_dim:], self._int8))

    @_kept
    def embedding(self, name: str, shard: Shard) -> Tensor | Matrix:
        """Returns a shard's rows: packed for `ops.look_up` if they are in blocks, and else as `ops.read` takes them."""
        rows = shard.part_of(self.shape_of(name)[0])
        if self.is_in_blocks(name):
            return self.ops.pack_pieces(self.read_blocks(name, rows), 1, rows.stop - rows.start)
        table = self.read(name, (rows,)).to(self.dtype, copy=True)
        return table[:, None]  # a page field with one slot a page

    @_kept
    def output_head(self, name: str, num_ids: int, shard: Shard, force_int8: bool) -> Matrix:
        """Returns a shard of the first `num_ids` rows. The last is padded, so that all give as many logits."""
        rows = shard.part_of(num_ids)
        shard_size = cdiv(num_ids, shard.num_shards)
        padding = shard_size - (rows.stop - rows.start)
        if self.is_in_blocks(name):
            return self.ops.pack_pieces(_pad_rows(self.read_blocks(name, rows), rows, padding), 1, shard_size)
        weight = self.read(name, (rows,))
        if padding:
            weight = torch.cat([weight, weight.new_zeros(padding, weight.shape[1])])
        return self.ops.pack(self._narrow(weight, self._int8 or force_int8))

    @_kept
    def float32_linear(self, module: str) -> Matrix:
        """Returns a matrix in float32, whatever `--dtype` and `--quantization` are."""
        return self.ops.pack(self.read(f"{module}.weight").to(torch.float32, copy=True))

    @_kept
    def ids(self, name: str) -> Tensor:
        """Returns a table of ids as int32."""
        return self.read(name).to(torch.int32, copy=True)

    @_kept
    def float32(self, name: str) -> Tensor:
        return self.read(name).to(torch.float32, copy=True)

    def read(self, name: str, region: Region = ()) -> Tensor:
        """Returns a region of a weight, dequantized. The result may map the file, so keep only copies of it."""
        device = self.ops.device
        if self.is_in_blocks(name):
            rows, columns = rows_and_columns(region, self.shape_of(name))
            pieces = [piece.dequantize()[:, columns] for piece in self.read_blocks(name, rows)]
            return torch.cat(pieces).to(device)
        # A weight is widened on the device. Ids are checked on the host, which would otherwise wait for the device.
        stored = self.read_stored(name, region, None if self._specs[name].ids_below else device)
        if not isinstance(stored, QuantizedWeight):
            return stored.to(device)
        first_column = region[1].start if len(region) > 1 else 0
        return dequantize(stored, first_column)

    def _weight_of(self, module: str) -> str:
        """A few matrices are parameters of no module, and have no suffix."""
        return module if module in self._specs else f"{module}.weight"

    def _narrow(self, weight: Tensor, int8: bool) -> Tensor | QuantizedWeight:
        """Rounds an unquantized weight to int8, or else to `--dtype`."""
        if int8:
            return QuantizedWeight(Quantization.INT8, *quantize_int8(weight))
        return weight.to(self.dtype)

    def _bias(self, module: str, outputs: Shard) -> Tensor:
        """Returns zeros for a module that has no bias."""
        if f"{module}.bias" in self._specs:
            bias = self.read(f"{module}.bias").float()
        else:
            num_outputs = self.shape_of(self._weight_of(module))[0]
            bias = torch.zeros(num_outputs, device=self.ops.device)
        return bias[outputs.part_of(len(bias))]

    def _packed_together(self, modules: Iterable[str], prefixes: list[str]) -> list[list[str]]:
        """Divides modules into matrices. If any is in blocks, each is packed alone, since their formats may differ.

        A GPU saves launches with one matrix, so there modules stay together if they have one format.
        """
        names = [self._weight_of(prefix + module) for prefix in prefixes for module in modules]
        have_one_format = len({self._checkpoint.formats[name] for name in names}) == 1
        if not any(map(self.is_in_blocks, names)) or (have_one_format and not self.ops.pool_is_on_host):
            return [list(modules)]
        return [[module] for module in modules]

    def _side_by_side(self, matrices: list[Matrix]) -> Matrix:
        return self.ops.join(matrices) if len(matrices) > 1 else matrices[0]

    def _pack_stack(
        self,
        modules: list[str],
        num_matrices: int,
        bias: Tensor | None = None,
        outputs: Shard = WHOLE,
        inputs: Shard = WHOLE,
    ) -> Matrix:
        """Joins the modules' weights by their outputs, and cuts the result into a stack of equal matrices."""
        names = [self._weight_of(module) for module in modules]
        columns = inputs.part_of(self.shape_of(names[0])[1])
        rows = {name: outputs.part_of(self.shape_of(name)[0]) for name in names}
        num_rows = sum(part.stop - part.start for part in rows.values())
        stays_quantized = self._stays_quantized(names, columns.start)
        if stays_quantized and self.is_in_blocks(names[0]):
            rows_each = num_rows // num_matrices
            pieces = chain.from_iterable(self.read_blocks(name, rows[name], rows_each) for name in names)
            return self.ops.pack_pieces((piece.cut_inputs(columns) for piece in pieces), num_matrices, rows_each, bias)

        def read_mxfp4(name: str) -> BlockWeight:
            stored = self.read_stored(name, (rows[name], columns), self.ops.device)
            assert isinstance(stored, QuantizedWeight)
            return as_block_weight(stored)

        if stays_quantized and self._checkpoint.formats[names[0]] is MXFP4 and not self.ops.pool_is_on_host:
            # A GPU lays these out anew, and has no room for a stack in both layouts.
            return self.ops.pack_pieces(map(read_mxfp4, names), num_matrices, num_rows // num_matrices, bias)

        if self._has_integer_products and not self._int8 and self._formats_of(names) == {FP8_32}:
            widened = torch.cat([self.read(name, (rows[name], columns)) for name in names])
            return self.ops.pack_pieces(*round_into_pieces(widened.unflatten(0, (num_matrices, -1))), bias)

        def read_part(name: str) -> Tensor | QuantizedWeight:
            region = (rows[name], columns)
            if stays_quantized:
                return self.read_stored(name, region)
            return self._narrow(self.read(name, region), self._int8)

        stack = _stack_rows(map(read_part, names), (num_matrices, num_rows // num_matrices), self.ops.device)
        return self.ops.pack(stack, bias)

    def _formats_of(self, names: list[str]) -> set[WeightFormat]:
        return {self._checkpoint.formats[name] for name in names}

    def _stays_quantized(self, names: list[str], first_column: int) -> bool:
        """Tells whether these weights, from that column on, can be packed together as they are stored."""
        weight_format, *other_formats = self._formats_of(names)
        if other_formats or not weight_format.block_size:
            return False
        if self._int8 and not weight_format.stays_with_int8:
            return False
        return first_column % weight_format.block_size == 0


def _stack_rows(
    parts: Iterator[Tensor | QuantizedWeight], shape: tuple[int, int], device: torch.device
) -> Tensor | QuantizedWeight:
    """Fills a stack of `[matrices, rows]` with parts of one kind.

    It copies each part before it asks for the next, because a part keeps its file's mapped pages resident.
    """
    stacks: list[Tensor] = []
    start = 0
    for part in parts:
        tensors = [part.values, part.scales] if isinstance(part, QuantizedWeight) else [part]
        if not stacks:
            stacks = [tensor.new_empty(*shape, *tensor.shape[1:], device=device) for tensor in tensors]
        stop = start + len(tensors[0])
        for stack, tensor in zip(stacks, tensors, strict=True):
            stack.flatten(0, 1)[start:stop] = tensor
        start = stop
    return QuantizedWeight(part.quantization, *stacks) if isinstance(part, QuantizedWeight) else stacks[0]


def _pad_rows(pieces: Iterator[BlockWeight], rows: slice, padding: int) -> Iterator[BlockWeight]:
    """Lengthens the last piece of those rows by repeating its last row."""
    remaining = rows.stop - rows.start
    for piece in pieces:
        num_rows = piece.shape[0]
        remaining -= num_rows
        if padding and not remaining:
            yield piece.cut_outputs(torch.arange(num_rows + padding).clamp(max=num_rows - 1))
        else:
            yield piece
