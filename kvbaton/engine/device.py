"""How a step's numbers reach the device and come back, so that the host waits only once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: type = np.int32) -> Tensor:
    """Never waits. The source is a pinned copy, which torch keeps aside until the device has read it."""
    tensor = torch.from_numpy(np.array(values, dtype, order="C"))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Mirror:
    """Integers that the host writes and kernels read, at an address that stays put. On a CPU the two are one."""

    def __init__(self, lines: int, width: int, device: torch.device) -> None:
        self.host = np.zeros((lines, width), np.int32)
        self.tensor = torch.from_numpy(self.host).to(device)

    def send(self, lines: int, width: int) -> None:
        if not self.tensor.is_cpu:
            self.tensor[:lines, :width] = upload(self.host[:lines, :width], self.tensor.device)


class Drawn:
    """The tokens sampled so far in a step.

    If `lazy`, they stay on the device, and the host plans with stand-ins for them: ids past the vocabulary.
    """

    def __init__(self, vocabulary: int, capacity: int, device: torch.device, lazy: bool) -> None:
        self.lazy = lazy
        self._table = torch.arange(vocabulary + capacity, dtype=torch.int32, device=device)
        self._vocabulary = self._end = vocabulary
        self._seen: list[int] = []

    def clear(self) -> None:
        self._end, self._seen = self._vocabulary, []

    def add(self, tokens: Tensor) -> list[int]:
        if not self.lazy:
            return tokens.tolist()
        start, self._end = self._end, self._end + len(tokens)
        self._table[start : self._end] = tokens
        return list(range(start, self._end))

    def array(self, values: Any) -> Any:
        """Integers where the tokens are: a tensor, or else a numpy array, whose arithmetic starts much faster."""
        return upload(values, self._table.device) if self.lazy else np.array(values, np.int32)

    def resolve(self, tokens: Any) -> None:
        """Replace the stand-ins in such an array."""
        if self._end > self._vocabulary:
            tokens[:] = self._table[tokens]

    def wait(self) -> None:
        """Returns once the device has done all that it was given: the copy is never empty, and comes last."""
        if self.lazy:
            self._seen = self._table[self._vocabulary - 1 : self._end].tolist()[1:]

    def on_host(self, tokens: list[int]) -> list[int]:
        """Waits, if one of them was drawn since the last wait."""
        if max(tokens, default=0) >= self._vocabulary + len(self._seen):
            self.wait()
        return [token if token < self._vocabulary else self._seen[token - self._vocabulary] for token in tokens]
