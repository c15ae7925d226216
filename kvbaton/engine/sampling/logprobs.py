"""Logprobs, worked out on the device for many rows at once, so that they come back with the step's one wait."""

import math

import torch
from torch import Tensor

from kvbaton.engine.runner.device import download
from kvbaton.engine.scheduler.sequence import LogprobEntry

_LAST_ID = 0x7FFFFFFF


def _best_tokens(logprobs: Tensor, count: int) -> Tensor:
    """Ties go to the lower id, which `topk` alone does not promise. So it gets integers: the value, and then the id."""
    bits = logprobs.view(torch.int32)
    keys = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).long().bitwise_left_shift_(32)
    keys += _LAST_ID - torch.arange(logprobs.shape[1], device=logprobs.device)
    return keys.topk(count).indices


def _ranks(logprobs: Tensor, tokens: Tensor) -> Tensor:
    """From 1. Ties go to the lower id."""
    own, is_earlier = logprobs.gather(1, tokens), torch.arange(logprobs.shape[1], device=logprobs.device) < tokens
    return 1 + torch.where(is_earlier, logprobs >= own, logprobs > own).sum(1, dtype=torch.int32)


class DeviceLogprobs:
    """Of each row's token, and of the most likely ones. `read` it once the host has waited for the device."""

    def __init__(self, logprobs: Tensor, tokens: Tensor, num_alternatives: int, ranked: bool = False) -> None:
        ids = tokens.long()[:, None]
        self._ranks = download(_ranks(logprobs, ids)) if ranked else None
        if num_alternatives:
            ids = torch.cat([ids, _best_tokens(logprobs, min(num_alternatives, logprobs.shape[1]))], 1)
        self._ids, self._values = download(ids), download(logprobs.gather(1, ids))

    def read(self, rows: slice, num_alternatives: int) -> list[LogprobEntry]:
        """Alternatives that cannot be sampled are left out."""
        ids, values = (table.numpy()[rows, : 1 + num_alternatives].tolist() for table in (self._ids, self._values))
        ranks = [0] * len(ids) if self._ranks is None else self._ranks.numpy()[rows].tolist()
        return [
            LogprobEntry(own, [pair for pair in zip(tokens[1:], others, strict=True) if pair[1] > -math.inf], rank)
            for tokens, (own, *others), rank in zip(ids, values, ranks, strict=True)
        ]
