"""Moves a step's numbers to the device and back, so that the host waits only once."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.hardware import free_host_memory
from kvbaton.refusals import NoRoomError
from kvbaton.rounding import round_up

log = logging.getLogger(__name__)

T = TypeVar("T")

_LEAST_FREE_SHARE = 0.9  # of a GPU that no other process uses


def upload(values: Any, device: torch.device, dtype: type = np.int32) -> Tensor:
    """Copies without waiting. torch keeps the pinned source aside until the device has read it."""
    tensor = torch.from_numpy(np.array(values, dtype, order="C"))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(tensor: Tensor) -> Tensor:
    """Copies without waiting, so the result may be read only after the host has waited."""
    return tensor.to("cpu", non_blocking=True)


def use_device(device: torch.device) -> None:
    """Selects this thread's GPU. A rank sees all the GPUs of its host, because NCCL needs that."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def free_memory(device: torch.device, num_local_ranks: int) -> int:
    """Returns the bytes that one rank could still allocate. CPU ranks share their host's memory."""
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        # The driver counts torch's cache as used, though torch gives it to the next allocation.
        return free_bytes + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free_host_memory() // num_local_ranks


def refuse_if_no_room(doing: str, device: torch.device, allocate: Callable[[], T]) -> T:
    """Calls `allocate`, and turns a GPU's lack of memory into a refusal that says what to change."""
    if device.type != "cuda":
        return allocate()
    free_bytes = free_memory(device, num_local_ranks=1)
    with suppress(torch.OutOfMemoryError):  # as the refusal's context, it would keep all that was allocated
        return allocate()
    raise NoRoomError(
        f"{device} ran out of memory while {doing}, for which it had {free_bytes / 1e9:.3g} GB free; "
        "lower --mem-fraction-static or --max-total-tokens, divide the model among more GPUs, "
        "or stop whatever else is using this one"
    )


def warn_if_gpu_is_taken(device: torch.device) -> None:
    """A pool that is sized from the free memory would otherwise be small without a word."""
    if device.type != "cuda":
        return
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    if free_bytes < _LEAST_FREE_SHARE * total_bytes:
        log.warning(
            "only %.3g of the %.3g GB of %s are free, so the pool is smaller. If a worker has died on this GPU, "
            "the host's other workers may keep its memory mapped until they restart",
            free_bytes / 1e9,
            total_bytes / 1e9,
            device,
        )


class InputBuffer:
    """Holds integers that the host writes and kernels read, at a fixed address.

    On a CPU, `host` and `tensor` are the same memory.
    """

    def __init__(self, height: int, width: int, device: torch.device) -> None:
        # Rows are aligned alike whatever the flags, or some flags would compile a kernel to other code.
        self.host = np.zeros((height, round_up(width, 16)), np.int32)
        self.tensor = torch.from_numpy(self.host).to(device)

    def upload(self, height: int, width: int) -> None:
        """Copies `host[:height, :width]` to the device."""
        if not self.tensor.is_cpu:
            self.tensor[:height, :width] = upload(self.host[:height, :width], self.tensor.device)

    def write(self, row: int, start: int, values: list[int]) -> None:
        """Sets part of a row, on the host and on the device."""
        columns = slice(start, start + len(values))
        self.host[row, columns] = values
        if not self.tensor.is_cpu:
            self.tensor[row, columns] = upload(self.host[row, columns], self.tensor.device)


class _Download(NamedTuple):
    tokens: Tensor
    done: "torch.cuda.Event | None"  # None where a CPU stands in for the device


class SampledTokens:
    """Holds the tokens sampled so far in a step, drafts included.

    Reading a token from a GPU would make the host wait. So with `on_device`, the host gets a
    *placeholder* for each token: an id past the vocabulary, which goes into later batches as if it
    were the token. A table on the device maps every real id to itself, and every placeholder to its
    token. With a vocabulary of 100:

        add(tensor([7, 42]))          returns [100, 101]
        resolve(tensor([5, 101]))     makes it [5, 42], on the device
        to_host([100, 101])           waits, and returns [7, 42]

    Without `on_device` there are no placeholders, and `add` returns the tokens themselves. Flags
    may be added too, so that they come back with the same wait.
    """

    def __init__(
        self,
        vocab_size: int,
        capacity: int,
        device: torch.device,
        on_device: bool,
    ) -> None:
        self.on_device = on_device
        self._table = torch.arange(vocab_size + capacity, dtype=torch.int32, device=device)
        self._vocab_size = vocab_size
        self._next_placeholder = vocab_size
        self._on_host: list[int] = []  # the placeholders' tokens, as of the last wait
        self._download: _Download | None = None

    def clear(self) -> None:
        self._next_placeholder = self._vocab_size
        self._on_host = []
        self._download = None

    def add(self, tokens: Tensor) -> list[int]:
        if not self.on_device:
            return tokens.tolist()
        start = self._next_placeholder
        self._next_placeholder += tokens.shape[0]
        self._table[start : self._next_placeholder] = tokens
        return list(range(start, self._next_placeholder))

    def array(self, values: Any) -> Any:
        """Puts integers where the tokens are: in a tensor, or else in a much cheaper numpy array."""
        return upload(values, self._table.device) if self.on_device else np.array(values, np.int32)

    def resolve(self, tokens: Any, count: int | None = None) -> None:
        """Replaces the placeholders in a result of `array`, or in its first `count` entries."""
        if self._next_placeholder > self._vocab_size:
            tokens = tokens[:count]
            tokens.copy_(self._table.index_select(0, tokens))

    def tensor(self, tokens: list[int]) -> Tensor:
        """Returns the real tokens, on the device."""
        array = self.array(tokens)
        self.resolve(array)
        return torch.as_tensor(array)

    def send_to_host(self) -> None:
        """Starts a download, so that `to_host` need not wait for whatever is launched next."""
        if self.on_device:
            tokens = download(self._table[self._vocab_size : self._next_placeholder])
            done = torch.cuda.current_stream().record_event() if self._table.is_cuda else None
            self._download = _Download(tokens, done)

    def wait(self) -> None:
        """Returns once the device has done all that it was given."""
        self.send_to_host()
        self._finish_download()

    def _finish_download(self) -> None:
        if self._download is None:
            return
        if self._download.done:
            self._download.done.synchronize()
        self._on_host = self._download.tokens.tolist()
        self._download = None

    def to_host(self, tokens: list[int]) -> list[int]:
        """Returns the real tokens. It waits if one of them was sampled since the last wait."""
        if not (self.on_device and tokens):
            return list(tokens)
        first = self._vocab_size
        num_needed = max(tokens) - first + 1
        if num_needed > len(self._on_host):
            self._finish_download()
        if num_needed > len(self._on_host):
            self.wait()
        on_host = self._on_host
        return [token if token < first else on_host[token - first] for token in tokens]
