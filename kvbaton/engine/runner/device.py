"""How a step's numbers reach the device and come back, so that the host waits only once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvbaton.rounding import round_up


def upload(values: Any, device: torch.device, dtype: type = np.int32) -> Tensor:
    """Never waits. The source is a pinned copy, which torch keeps aside until the device has read it."""
    tensor = torch.from_numpy(np.array(values, dtype, order="C"))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(tensor: Tensor) -> Tensor:
    """Never waits, so the result may be read only after a wait."""
    return tensor.to("cpu", non_blocking=True)


def use_device(device: torch.device) -> None:
    """A rank sees all the GPUs of its host, which NCCL needs. So each of its threads must say which is its own."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


class InputBuffer:
    """Integers that the host writes and kernels read, at a fixed address. On a CPU, `host` and `tensor` are one."""

    def __init__(self, height: int, width: int, device: torch.device) -> None:
        # Rows are aligned alike whatever the flags, or a kernel would be compiled to other code for some.
        self.host = np.zeros((height, round_up(width, 16)), np.int32)
        self.tensor = torch.from_numpy(self.host).to(device)

    def upload(self, height: int, width: int) -> None:
        """Copy that corner to the device."""
        if not self.tensor.is_cpu:
            self.tensor[:height, :width] = upload(self.host[:height, :width], self.tensor.device)

    def write(self, row: int, start: int, values: list[int]) -> None:
        """Set part of a row, on the host and on the device."""
        part = row, slice(start, start + len(values))
        self.host[part] = values
        if not self.tensor.is_cpu:
            self.tensor[part] = upload(self.host[part], self.tensor.device)


class SampledTokens:
    """The tokens sampled so far in a step, drafts included.

    Reading a token from a GPU would make the host wait. So with `on_device`, the host gets a *placeholder* for each
    one: an id past the vocabulary, which it puts into later batches as if it were the token. A table on the device
    maps every real id to itself, and every placeholder to its token. With a vocabulary of 100:

        add(tensor([7, 42]))          returns [100, 101]
        resolve(tensor([5, 101]))     makes it [5, 42], on the device
        to_host([100, 101])           waits, and returns [7, 42]

    Without `on_device` there are no placeholders, and `add` returns the tokens themselves. Flags may be added too,
    so that they come back with the same wait.
    """

    def __init__(self, vocab_size: int, capacity: int, device: torch.device, on_device: bool) -> None:
        self.on_device = on_device
        self._table = torch.arange(vocab_size + capacity, dtype=torch.int32, device=device)
        self._vocab_size = vocab_size
        self._next_placeholder = vocab_size
        self._on_host: list[int] = []  # the placeholders' tokens, as of the last wait
        self._on_its_way: tuple[Tensor, torch.cuda.Event | None] | None = None

    def clear(self) -> None:
        self._next_placeholder = self._vocab_size
        self._on_host = []
        self._on_its_way = None

    def add(self, tokens: Tensor) -> list[int]:
        if not self.on_device:
            return tokens.tolist()
        start = self._next_placeholder
        self._next_placeholder += len(tokens)
        self._table[start : self._next_placeholder] = tokens
        return list(range(start, self._next_placeholder))

    def array(self, values: Any) -> Any:
        """Integers where the tokens are: a tensor, or else a numpy array, whose arithmetic starts much faster."""
        return upload(values, self._table.device) if self.on_device else np.array(values, np.int32)

    def resolve(self, tokens: Any, count: int | None = None) -> None:
        """Replace the placeholders in such an array, or in its start."""
        if self._next_placeholder > self._vocab_size:
            tokens = tokens[:count]
            tokens.copy_(self._table.index_select(0, tokens))

    def tensor(self, tokens: list[int]) -> Tensor:
        """The tokens themselves, on the device."""
        array = self.array(tokens)
        self.resolve(array)
        return torch.as_tensor(array)

    def send_to_host(self) -> None:
        """So that `to_host` waits only for the tokens so far, and not for whatever is launched next."""
        if self.on_device:
            tokens = download(self._table[self._vocab_size : self._next_placeholder])
            self._on_its_way = tokens, torch.cuda.current_stream().record_event() if self._table.is_cuda else None

    def wait(self) -> None:
        """Returns once the device has done all that it was given."""
        self.send_to_host()
        self._receive()

    def _receive(self) -> None:
        if self._on_its_way:
            (tokens, event), self._on_its_way = self._on_its_way, None
            if event:
                event.synchronize()
            self._on_host = tokens.tolist()

    def to_host(self, tokens: list[int]) -> list[int]:
        """Waits if one of them was sampled since the last wait."""
        first = self._vocab_size
        if tokens and (last := max(tokens) - first) >= len(self._on_host):
            self._receive()
            if last >= len(self._on_host):
                self.wait()
        return [token if token < first else self._on_host[token - first] for token in tokens]
