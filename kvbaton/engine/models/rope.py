"""Rotation tables for default, YaRN and longrope RoPE."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.models.hub_config import ModelConfig


def _mscale(factor: float, weight: float = 1.0) -> float:
    return 0.1 * weight * math.log(factor) + 1.0 if factor > 1 else 1.0


def _yarn(rope: dict[str, Any], periods: Tensor) -> tuple[Tensor, float]:
    """Slow pairs are stretched by `factor`, fast pairs are kept, and those between are blended."""
    pairs, factor = len(periods), rope["factor"]

    def pair_turning(times: float) -> float:
        return pairs * math.log(rope["original_max_position_embeddings"] / (times * math.tau), rope["rope_theta"])

    low, high = pair_turning(rope.get("beta_fast") or 32), pair_turning(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    kept = 1 - ((torch.arange(pairs) - low) / (high - low or 0.001)).clamp(0, 1)
    gain = _mscale(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = _mscale(factor, rope["mscale"]) / _mscale(factor, rope["mscale_all_dim"])
    return 1 / (factor * periods) * (1 - kept) + 1 / periods * kept, gain


def _longrope(rope: dict[str, Any], periods: Tensor, context: int, limit: int) -> tuple[Tensor, float]:
    """The served context picks the factors. Picking by a sequence's length would make a page depend on its future."""
    original = rope["original_max_position_embeddings"]
    factors = torch.tensor(rope["long_factor" if context > original else "short_factor"], dtype=torch.float32)
    if factors.shape != periods.shape:
        raise ValueError(f"longrope needs {len(periods)} factors, and the config has {len(factors)}")
    factor = rope.get("factor") or limit / original
    return 1 / (factors * periods), math.sqrt(1 + math.log(factor, original)) if factor > 1 else 1.0


def frequencies(config: ModelConfig, context: int) -> tuple[Tensor, float]:
    """Radians per position for each pair, and the gain on cosine and sine. float32, as the models were trained."""
    rope, width = config.rope, config.qk_rope_head_dim
    periods = rope["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    if rope["rope_type"] == "default":
        return 1 / periods, 1.0
    yarn = rope["rope_type"] == "yarn"
    speeds, gain = _yarn(rope, periods) if yarn else _longrope(rope, periods, context, config.max_position_embeddings)
    return speeds, rope.get("attention_factor") or gain


def rotation_table(speeds: Tensor, gain: float, positions: int) -> Tensor:
    """In numpy. torch sends `cos` to MKL, whose first call from two threads at once can lose half the digits."""
    angles = (np.arange(positions, dtype=np.float32)[:, None] * speeds.numpy()).astype(np.float64)
    return torch.from_numpy((np.concatenate([np.cos(angles), np.sin(angles)], 1) * gain).astype(np.float32))


def softmax_scale(config: ModelConfig) -> float:
    rope, scale = config.rope, (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= _mscale(rope["factor"], rope["mscale_all_dim"]) ** 2
    return float(scale)
