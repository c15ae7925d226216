"""Computes logprobs on the device for many rows at once, so that they need no wait of their own."""

import math

import torch
from torch import Tensor

from kvbaton.engine.runner.device import download
from kvbaton.engine.scheduler.sequence import LogprobEntry

_MAX_INT32 = 0x7FFFFFFF


def _best_tokens(logprobs: Tensor, count: int) -> Tensor:
    """Returns each row's likeliest tokens. Ties go to the lower id, which `topk` does not promise.

    So `topk` gets int64 keys, with the value in the high half and the reversed id in the low half.
    """
    bits = logprobs.view(torch.int32)
    ordered_values = torch.where(bits < 0, -(bits & _MAX_INT32), bits)
    keys = ordered_values.long().bitwise_left_shift_(32)
    keys += _MAX_INT32 - torch.arange(logprobs.shape[1], device=logprobs.device)
    return keys.topk(count).indices


def _ranks(logprobs: Tensor, tokens: Tensor) -> Tensor:
    """Returns each token's rank in its row, counted from 1. Ties go to the lower id."""
    own = logprobs.gather(1, tokens)
    has_lower_id = torch.arange(logprobs.shape[1], device=logprobs.device) < tokens
    comes_before = torch.where(has_lower_id, logprobs >= own, logprobs > own)
    return 1 + comes_before.sum(1, dtype=torch.int32)


class DeviceLogprobs:
    """Downloads the logprob of each row's token, and those of the row's likeliest tokens."""

    def __init__(
        self,
        logprobs: Tensor,
        tokens: Tensor,
        num_alternatives: int,
        ranked: bool = False,
    ) -> None:
        ids = tokens.long()[:, None]
        self._ranks = download(_ranks(logprobs, ids)) if ranked else None
        if num_alternatives:
            alternatives = _best_tokens(logprobs, min(num_alternatives, logprobs.shape[1]))
            ids = torch.cat([ids, alternatives], 1)
        self._ids = download(ids)
        self._values = download(logprobs.gather(1, ids))

    def read(self, rows: slice, num_alternatives: int) -> list[LogprobEntry]:
        """Must come after the host's wait. It leaves out alternatives that cannot be sampled."""
        top_ids = self._ids.numpy()[rows, 1 : 1 + num_alternatives].tolist()
        values = self._values.numpy()[rows, : 1 + num_alternatives].tolist()
        ranks = [0] * len(values) if self._ranks is None else self._ranks.numpy()[rows].tolist()
        entries = []
        for ids, (own_value, *top_values), rank in zip(top_ids, values, ranks, strict=True):
            top = [(id, value) for id, value in zip(ids, top_values, strict=True) if value > -math.inf]
            entries.append(LogprobEntry(own_value, top, rank))
        return entries
