"""One rank of a real model with no other rank and no checkpoint: on the meta device, or with weights made on a GPU."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpu_checks.geometries import Config, write_config
from kvbaton.engine.cache.pool import PagePool
from kvbaton.engine.checkpoint.loader import WeightLoader
from kvbaton.engine.checkpoint.reader import dummy_stored_tensor
from kvbaton.engine.checkpoint.tensor_source import Region
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.distributed.group import TensorParallelGroup
from kvbaton.engine.distributed.mesh import Axis
from kvbaton.engine.models.family import Activations
from kvbaton.engine.models.rope import RotaryTables
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.runner.batch import Batch, BatchRows, BatchRunner
from kvbaton.engine.runner.device import SampledTokens
from kvbaton.engine.runner.sequences import RunnerSequence
from kvbaton.kernels.quantization import FP8
from kvbaton.kernels.triton.backend import TritonOps
from kvbaton.rounding import cdiv


@dataclass(frozen=True)
class LoneAxis(Axis):
    """Every other rank sends what this one does. Each collective is one copy, so it counts as one op."""

    def all_gather(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else x[None].expand(self.size, *x.shape).contiguous().flatten(0, 1)

    def all_to_all(self, rows: Tensor, num_sent: list[int], num_received: list[int]) -> Tensor:
        return rows.contiguous().clone()


class MadeUpWeights(WeightLoader):
    """Has every tensor's shape and type, and a record of what was not asked for. A layer's experts are all the same."""

    def __init__(self, config: EngineConfig, ops: TritonOps, group: TensorParallelGroup) -> None:
        checkpoint = config.checkpoints["target"]
        super().__init__(checkpoint, ops, config.dtype, config.options.quantization, group)
        self.unread = {tensor for name in checkpoint.config.tensors for tensor in checkpoint.tensor_names(name)}
        self._alike: dict[str, Tensor] = {}

    def read_raw(self, name: str, region: Region = ()) -> Tensor:
        self.unread.discard(name)
        if (kind := re.sub(r"experts\.\d+", "experts", name)) not in self._alike:
            self._alike[kind] = self._make(name)
        return self._alike[kind][region]

    def _make(self, name: str) -> Tensor:
        with torch.device("meta"):
            like = dummy_stored_tensor(self._checkpoint, name)
        if self.ops.device.type == "meta":
            return like
        if like.dtype not in (FP8, torch.bfloat16):  # the small ones
            return dummy_stored_tensor(self._checkpoint, name)
        values = torch.randn(like.shape, device=self.ops.device) / like.shape[1] ** 0.5
        return (values * 256 if like.dtype == FP8 else values).to(like.dtype)  # their dummy scales are 1 / 256


class Rank:
    """The first of `num_ranks`. `flags` are the engine's."""

    def __init__(self, model: Config, ops: TritonOps, num_ranks: int, pool_tokens: int, **flags: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = write_config(model, Path(folder))
            options = EngineOptions(path, load_format="dummy", tp_slices=num_ranks, **flags)
            self.config = config = EngineConfig(options, check_gpus=False)
        self.ops = ops
        self.group = TensorParallelGroup(LoneAxis(0, num_ranks), num_ranks, ops)
        self.weights = MadeUpWeights(config, ops, self.group)
        self.pool = PagePool(config.layout, cdiv(pool_tokens, config.page_size), ops)
        rotary = RotaryTables(config.context_length, config.context_length, ops.device)
        self.model: Any = config.model.build(self.weights, self.pool.fields_of("target"), rotary)
        max_rows = config.chunk_size + options.max_running_requests
        self._batches = BatchRunner(
            ops,
            SampledTokens(config.model.vocab_size, 1, ops.device, on_device=True),
            max_rows=max_rows,
            max_captured_rows=max_rows,
            max_sequences=options.max_running_requests,
            context_length=config.context_length,
            page_size=config.page_size,
            extra_columns=config.batch_columns,
            smallest_context=config.model.dense_context or config.context_length,
            captures=False,
            lookups=self.model.lookups,
        )

    def batch(self, num_sequences: int, rows_each: int, context: int) -> Batch:
        """Their last rows. They have pages of their own for as long as the pool lasts, in shuffled order."""
        pages_each, pages = cdiv(context, self.config.page_size), torch.randperm(len(self.pool.data))
        tables = pages[torch.arange(num_sequences * pages_each) % len(pages)].view(num_sequences, -1).tolist()
        tokens = torch.randint(self.config.model.vocab_size, (num_sequences * rows_each,)).tolist()
        sequences = [RunnerSequence(slot, serial=0, pages=table) for slot, table in enumerate(tables)]
        starts, stops = [context - rows_each] * num_sequences, [context] * num_sequences
        return self._batches.lay_out(BatchRows(sequences, starts, stops, tokens))

    def run_layer(self, number: int, hidden: Tensor, batch: Batch) -> Tensor:
        return self.model.layers[number](Activations(hidden), batch).hidden

    def layer_input(self, batch: Batch) -> Tensor:
        """As the last layer gets it."""
        hidden = self.model.embed(batch)
        return hidden.float().repeat(1, self.config.model.hc_mult) if hasattr(self.config.model, "hc_mult") else hidden
