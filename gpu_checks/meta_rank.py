"""Runs the engine's own `ModelRunner` as one rank of a GPU worker, on the meta device and with no other rank."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from gpu_checks.allocator import CachingAllocator
from gpu_checks.meta_memory import META, MetaMemory
from gpu_checks.tracing import MetaOps
from kvbaton.engine.checkpoint import loader
from kvbaton.engine.checkpoint.block_formats import Nvfp4
from kvbaton.engine.checkpoint.formats import SCALE_SUFFIX
from kvbaton.engine.checkpoint.reader import dummy_stored_tensor
from kvbaton.engine.checkpoint.tensor_source import Region
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.distributed.mesh import Axis, Mesh
from kvbaton.engine.distributed.parallel_sizes import ParallelSizes
from kvbaton.engine.distributed.pipeline import StageRing, _Send
from kvbaton.engine.models.rope import RotaryTables
from kvbaton.engine.runner import model_loader, runner
from kvbaton.kernels.block_weights import BlockWeight
from kvbaton.kernels.cards import CARDS
from kvbaton.kernels.triton.launch import Launcher

_GPUS_PER_HOST = 8
_COPIED_PARTS = 4  # of a stack. Each part's memory is freed before the next but one is read


class _EchoAxis(Axis):
    """Every other rank sends what this one does. A collective allocates what the real one would."""

    def all_gather(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else torch.cat([x.contiguous()] * self.size)

    def all_gather_ints(self, values: list[int]) -> list[list[int]]:
        return [values] * self.size

    def all_to_all(self, rows: Tensor, num_sent: list[int], num_received: list[int]) -> Tensor:
        received = rows.new_empty(sum(num_received), *rows.shape[1:])
        rows.contiguous()
        return received


class EchoMesh(Mesh):
    def gather_from_all(self, value: Any) -> list[Any]:
        return [value]


class _Done:
    def wait(self) -> None:
        pass

    replay = wait


@dataclass
class Headers:
    """What a stage is told of each batch's activations, and what it tells the next stage."""

    received: deque[Tensor] | None  # None for the first stage, which gets no activations
    sent: list[Tensor]


class _RecordedRing(StageRing):
    def __init__(self, stages: Axis, device: torch.device, headers: Headers) -> None:
        super().__init__(stages, device)
        self._headers = headers

    def _send(self, tensor: Tensor) -> None:
        self._sends.append(_Send(_Done(), tensor))
        if tensor.is_cpu:
            self._headers.sent.append(tensor)

    def _receive(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            return tensor
        return tensor.zero_() if self._headers.received is None else self._headers.received.popleft()


class _SilentLauncher(Launcher):
    def __init__(self) -> None:
        super().__init__(META, CARDS[90])
        self._graph_memory = (0, 1)  # so that it captures

    def __call__(self, kernel: Any, grid: tuple[int, ...], **named: Any) -> None:
        pass


class _UnreadWeights(loader.WeightLoader):
    """Reads host tensors that nothing has written to, and which so take no memory."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._stored: dict[Any, Tensor] = {}

    def read_raw(self, name: str, region: Region = ()) -> Tensor:
        weight = name.removesuffix(SCALE_SUFFIX)
        spec = self._specs[weight]
        if spec.ids_below:  # the loader checks their range
            return super().read_raw(name, region)
        kind = (spec.shape, self._checkpoint.formats[weight], name == weight)
        if kind not in self._stored:
            with torch.utils._python_dispatch._disable_current_modes(), META:
                like = dummy_stored_tensor(self._checkpoint, name)
            self._stored[kind] = torch.empty(like.shape, dtype=like.dtype)
        return self._stored[kind][region]

    def _dummy_blocks(self, name: str, bits: int) -> BlockWeight:
        """A dummy's codes and factors are as large as int4's or NVFP4's, but it lacks NVFP4's scale of each output."""
        weight = super()._dummy_blocks(name, bits)
        if isinstance(self._checkpoint.formats[name], Nvfp4):
            return replace(weight, output_scales=torch.ones(weight.shape[0], 1))
        return weight


class _EmptyTables(RotaryTables):
    def table(self, *arguments: Any) -> Tensor:
        row = RotaryTables(self._context_length, 1, torch.device("cpu")).table(*arguments)
        return row.new_empty(self._num_positions, row.shape[1], device=self._device)


@contextmanager
def unread_weights() -> Iterator[None]:
    """Inside the block, a model is loaded quickly, with weights and rotation tables that have no values."""
    stack_rows = loader._stack_rows
    with (
        mock.patch.multiple(model_loader, WeightLoader=_UnreadWeights, RotaryTables=_EmptyTables),
        mock.patch.object(loader, "_stack_rows", lambda parts, *rest: stack_rows(islice(parts, _COPIED_PARTS), *rest)),
    ):
        yield


def _echo_groups(sizes: ParallelSizes) -> Axis:
    per_host = _GPUS_PER_HOST // sizes.tp
    if not 1 < per_host < sizes.dp:
        return _EchoAxis(0, sizes.dp)
    return _EchoAxis(0, sizes.dp, by_host=(_EchoAxis(0, per_host), _EchoAxis(0, sizes.dp // per_host)))


@contextmanager
def meta_rank(
    config: EngineConfig, stage: int, free_bytes: int, allocator: CachingAllocator, headers: Headers
) -> Iterator[runner.ModelRunner]:
    """Loads the first rank of a stage, on a card with `free_bytes`. Its steps must run inside the block."""
    sizes = config.parallel_sizes
    stages_from_last = sizes.pp - 1 - stage
    mesh = EchoMesh(
        rank=stages_from_last * sizes.dp * sizes.tp,
        pp=_EchoAxis(stages_from_last, sizes.pp),
        dp=_echo_groups(sizes),
        tp=_EchoAxis(0, sizes.tp),
    )
    patches = [
        mock.patch.multiple(
            runner,
            make_mesh=lambda **_: mesh,
            load_backend=lambda *_: MetaOps(_SilentLauncher(), config.matmul_dtype),
            free_memory=lambda *_: free_bytes,
            StageRing=lambda stages, device: _RecordedRing(stages, device, headers),
        ),
        unread_weights(),
        mock.patch.multiple(
            torch.cuda,
            CUDAGraph=_Done,
            graph=lambda *_, **__: allocator.capturing(),
            empty_cache=allocator.empty_cache,
        ),
    ]
    with ExitStack() as stack:
        for context in (*patches, MetaMemory(allocator)):
            stack.enter_context(context)
        yield runner.ModelRunner(config)
