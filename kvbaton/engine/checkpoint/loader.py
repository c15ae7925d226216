"""Reads this rank's share of a checkpoint one tensor at a time, and packs it for a backend."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvbaton.engine.checkpoint.checkpoint import Checkpoint, CheckpointConfig
from kvbaton.engine.checkpoint.format_readers import dequantize
from kvbaton.engine.checkpoint.reader import WeightReader
from kvbaton.engine.checkpoint.tensor_source import Region
from kvbaton.engine.distributed.group import WHOLE, Shard, TensorParallelGroup
from kvbaton.engine.distributed.mesh import Axis
from kvbaton.engine.distributed.parallel_sizes import Stage
from kvbaton.kernels.ops import Matrix, Ops, Quantization, QuantizedWeight
from kvbaton.kernels.quantization import quantize_int8


class WeightLoader(WeightReader):
    """Gives a model family the weights that it asks for, by the checkpoint's names, on the backend's device.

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
    ) -> None:
        """By default there is one pipeline stage, and one data-parallel group."""
        super().__init__(checkpoint)
        self.ops = ops
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.group = group
        self.stage = stage or Stage(range(checkpoint.config.num_hidden_layers), is_last=True)
        self.data_parallel = data_parallel or Axis()
        self._int8 = quantization == "int8"
        if self.data_parallel.size > 1:
            checkpoint.check_experts_stored_alike()

    def linear(self, *modules: str, outputs: Shard = WHOLE, inputs: Shard = WHOLE) -> Matrix:
        """Returns one matrix for modules that take the same input. Their outputs come side by side."""
        bias = None
        if any(f"{module}.bias" in self._specs for module in modules):
            bias = torch.cat([self._bias(module, outputs) for module in modules])
        if inputs.number > 0:  # the outputs of such shards are added up, and the bias must count once
            bias = None
        return self._pack_stack(list(modules), num_matrices=1, bias=bias, outputs=outputs, inputs=inputs)

    def grouped(self, module: str, num_groups: int, outputs: Shard) -> Matrix:
        """Returns a stack of matrices that the checkpoint has as one, with their outputs one after another."""
        return self._pack_stack([module], num_matrices=num_groups, outputs=outputs)

    def experts(self, prefix: str, experts: slice, *modules: str) -> Matrix:
        """Returns a stack that has, for each of these experts, the matrix that `linear` would make of its modules."""
        numbers = range(experts.start, experts.stop)
        all_modules = [f"{prefix}.{number}.{module}" for number in numbers for module in modules]
        return self._pack_stack(all_modules, num_matrices=len(numbers))

    def ids(self, name: str) -> Tensor:
        """Returns a table of ids as int32."""
        return self.read(name).to(torch.int32, copy=True)

    def float32(self, name: str) -> Tensor:
        return self.read(name).to(torch.float32, copy=True)

    def read(self, name: str, region: Region = ()) -> Tensor:
        """Returns a region of a weight, dequantized. The result may map the file, so keep only copies of it."""
        device = self.ops.device
        stored = self.read_stored(name, region)
        if not isinstance(stored, QuantizedWeight):
            return stored.to(device)
        on_device = stored._replace(values=stored.values.to(device), scales=stored.scales.to(device))
        first_column = region[1].start if len(region) > 1 else 0
        return dequantize(on_device, first_column)

    def pack(self, weight: Tensor, bias: Tensor | None = None, force_int8: bool = False) -> Matrix:
        """Packs an unquantized weight in `--dtype`, or as `--quantization` says."""
        if self._int8 or force_int8:
            values, scales = quantize_int8(weight)
            return self.ops.pack(QuantizedWeight(Quantization.INT8, values, scales), bias)
        return self.ops.pack(weight.to(self.dtype), bias)

    def _bias(self, module: str, outputs: Shard) -> Tensor:
        """Returns zeros for a module that has no bias."""
        if f"{module}.bias" in self._specs:
            bias = self.float32(f"{module}.bias")
        else:
            num_outputs = self._specs[f"{module}.weight"].shape[0]
            bias = torch.zeros(num_outputs, device=self.ops.device)
        return bias[outputs.part_of(len(bias))]

    def _pack_stack(
        self,
        modules: list[str],
        num_matrices: int,
        bias: Tensor | None = None,
        outputs: Shard = WHOLE,
        inputs: Shard = WHOLE,
    ) -> Matrix:
        """Joins the modules' weights by their outputs, and cuts the result into a stack of equal matrices."""
        names = [f"{module}.weight" for module in modules]
        columns = inputs.part_of(self._specs[names[0]].shape[1])
        rows = {name: outputs.part_of(self._specs[name].shape[0]) for name in names}
        stack_shape = (num_matrices, -1)
        if not self._stays_quantized(names, columns.start):
            weight = torch.cat([self.read(name, (rows[name], columns)) for name in names])
            return self.pack(weight.unflatten(0, stack_shape), bias)

        parts = (self._read_quantized(name, (rows[name], columns)) for name in names)
        num_rows = sum(part.stop - part.start for part in rows.values())
        joined = _join_rows(parts, num_rows, self.ops.device)
        values = joined.values.unflatten(0, stack_shape)
        scales = joined.scales.unflatten(0, stack_shape)
        return self.ops.pack(QuantizedWeight(joined.quantization, values, scales), bias)

    def _stays_quantized(self, names: list[str], first_column: int) -> bool:
        """Tells whether these weights, from that column on, can be packed together as they are stored."""
        weight_format, *other_formats = {self._checkpoint.formats[name] for name in names}
        if other_formats or not weight_format.block_size:
            return False
        if self._int8 and not weight_format.stays_with_int8:
            return False
        return first_column % weight_format.block_size == 0

    def _read_quantized(self, name: str, region: Region) -> QuantizedWeight:
        stored = self.read_stored(name, region)
        assert isinstance(stored, QuantizedWeight)
        return stored


def _join_rows(parts: Iterator[QuantizedWeight], num_rows: int, device: torch.device) -> QuantizedWeight:
    """Copies each part before it asks for the next, because a part keeps its file's mapped pages resident."""
    joined = None
    start = 0
    for part in parts:
        if joined is None:
            values = part.values.new_empty(num_rows, part.values.shape[1], device=device)
            scales = part.scales.new_empty(num_rows, part.scales.shape[1], device=device)
            joined = QuantizedWeight(part.quantization, values, scales)
        stop = start + len(part.values)
        joined.values[start:stop] = part.values
        joined.scales[start:stop] = part.scales
        start = stop
    assert joined is not None
    return joined
