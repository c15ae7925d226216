"""The tensors of hyper-connections' gates, which DeepSeek-V4 and GLM-5.3-Flash store alike. Imports no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from kvbaton.engine.checkpoint.tensor_spec import TensorSpec
from kvbaton.engine.models.layers.hyper_connections import StreamGates
from kvbaton.engine.models.layers.norm import RMSNorm

if TYPE_CHECKING:
    from kvbaton.engine.checkpoint.loader import WeightLoader
    from kvbaton.engine.models.family import TensorSpecs
    from kvbaton.kernels.operands import Matrix


class StreamSettings(Protocol):
    @property
    def hidden_size(self) -> int: ...

    @property
    def rms_norm_eps(self) -> float: ...

    @property
    def hc_mult(self) -> int: ...

    @property
    def hc_sinkhorn_iters(self) -> int: ...

    @property
    def hc_eps(self) -> float: ...


def gate_tensors(config: StreamSettings, prefix: str, num_gates: int, num_scales: int) -> TensorSpecs:
    return {
        f"{prefix}_fn": TensorSpec((num_gates, config.hc_mult * config.hidden_size)),
        f"{prefix}_base": TensorSpec((num_gates,)),
        f"{prefix}_scale": TensorSpec((num_scales,)),
    }


def block_gate_tensors(config: StreamSettings) -> TensorSpecs:
    """Returns the gates of a layer's two blocks: to read each stream, to write each, and to mix each pair."""
    num_gates = (2 + config.hc_mult) * config.hc_mult
    return gate_tensors(config, "hc_attn", num_gates, 3) | gate_tensors(config, "hc_ffn", num_gates, 3)


class GatesLoader:
    def __init__(self, config: StreamSettings, weights: WeightLoader) -> None:
        self._config = config
        self._weights = weights
        ones = weights.ops.empty(config.hc_mult * config.hidden_size).fill_(1)
        self._norm = RMSNorm(weights.ops, ones, float(config.rms_norm_eps))

    def load(self, prefix: str) -> StreamGates:
        weights = self._weights
        num_streams = self._config.hc_mult

        def pack() -> Matrix:
            weight = weights.read(f"{prefix}_fn").float().clone()
            bias = weights.read(f"{prefix}_base").float().clone()
            scales = weights.read(f"{prefix}_scale").float()
            # Each kind of gate has a scale, which is folded into its rows of the weight. The kinds are
            # for reading, for writing and for mixing the streams. A final norm has only the first kind.
            rows_by_kind = weight.tensor_split([num_streams, 2 * num_streams])
            for rows, scale in zip(rows_by_kind, scales, strict=False):
                rows.mul_(scale)
            return weights.ops.pack(weight, bias)

        return StreamGates(
            ops=weights.ops,
            num_streams=num_streams,
            norm=self._norm,
            projection=weights.keep(prefix, pack),
            sinkhorn_iterations=self._config.hc_sinkhorn_iters,
            eps=self._config.hc_eps,
        )
