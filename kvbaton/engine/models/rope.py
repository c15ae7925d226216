"""Rotation tables for default, YaRN and longrope RoPE."""

import math

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.checkpoint.hub_config import RopeSettings, yarn_mscale
from kvbaton.engine.options import MAX_DRAFT_DEPTH
from kvbaton.refusals import InputError


class RotaryTables:
    """Makes a model's RoPE tables, and keeps their frequencies for the fingerprint.

    `context_length` is the length that is served. `num_positions` is less if the pool cannot hold a
    whole context. A table goes on a little further, since a drafter's block may pass the last position.
    """

    def __init__(self, context_length: int, num_positions: int, device: torch.device) -> None:
        self._context_length = context_length
        self._num_positions = num_positions + MAX_DRAFT_DEPTH
        self._device = device
        self.frequencies: list[object] = []

    def table(self, rope: RopeSettings, width: int, max_position_embeddings: int) -> Tensor:
        """Returns `[positions, width]`: the cosine for each pair of channels, then each sine."""
        # The frequencies are float32, as they were when the models were trained.
        periods = rope["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
        if rope["rope_type"] == "yarn":
            inv_freq, mscale = _yarn(rope, periods)
        elif rope["rope_type"] == "longrope":
            inv_freq, mscale = _longrope(
                rope,
                periods,
                self._context_length,
                max_position_embeddings,
            )
        else:
            inv_freq = 1 / periods
            mscale = 1.0
        self.frequencies += [inv_freq.tolist(), mscale]

        # numpy computes the table, because torch sends `cos` to MKL, whose first call from two
        # threads at once can lose half the digits.
        positions = np.arange(self._num_positions, dtype=np.float32)
        angles = (positions[:, None] * inv_freq.numpy()).astype(np.float64)
        table = np.concatenate([np.cos(angles), np.sin(angles)], 1) * mscale
        return torch.from_numpy(table.astype(np.float32)).to(self._device)


def _yarn(rope: RopeSettings, periods: Tensor) -> tuple[Tensor, float]:
    """Returns YaRN's frequencies, and the factor by which it scales the table.

    Slow pairs are stretched by `factor`, fast pairs are kept, and the pairs between are blended.
    """
    num_pairs = len(periods)
    factor = rope["factor"]
    original_length = rope["original_max_position_embeddings"]

    def pair_that_turns(times: float) -> float:
        return num_pairs * math.log(original_length / (times * math.tau), rope["rope_theta"])

    low = pair_that_turns(rope.get("beta_fast") or 32)
    high = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * num_pairs - 1)
    kept = 1 - ((torch.arange(num_pairs) - low) / (high - low or 0.001)).clamp(0, 1)
    inv_freq = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept
    mscale = yarn_mscale(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        mscale = yarn_mscale(factor, rope["mscale"]) / yarn_mscale(factor, rope["mscale_all_dim"])
    return inv_freq, rope.get("attention_factor") or mscale


def _longrope(
    rope: RopeSettings,
    periods: Tensor,
    context_length: int,
    max_length: int,
) -> tuple[Tensor, float]:
    """Returns LongRoPE's frequencies, and the factor by which it scales the table.

    The served context picks the long or the short factors. Picking by a sequence's own length, as
    transformers does, would make a page depend on later tokens.
    """
    original_length = rope["original_max_position_embeddings"]
    key = "long_factor" if context_length > original_length else "short_factor"
    factors = torch.tensor(rope[key], dtype=torch.float32)
    if factors.shape != periods.shape:
        raise InputError(
            f"longrope needs {len(periods)} factors, and the config has {len(factors)}",
        )
    stretch = rope.get("factor") or max_length / original_length
    mscale = math.sqrt(1 + math.log(stretch, original_length)) if stretch > 1 else 1.0
    return 1 / (factors * periods), rope.get("attention_factor") or mscale
