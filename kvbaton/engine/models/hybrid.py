"""What the families have in common whose layers are either KDA or MLA without rotation. Imports no torch."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

from kvbaton.engine.cache.layout import PageField
from kvbaton.engine.checkpoint import hub_config
from kvbaton.engine.checkpoint.tensor_spec import Split, TensorSpec
from kvbaton.engine.models.family import RowWidths, TensorSpecs
from kvbaton.engine.models.layer_kinds import read_optional_layer_kinds
from kvbaton.engine.models.layers import kda
from kvbaton.engine.models.mla_builder import MlaBuilder
from kvbaton.engine.models.mla_config import MlaConfig, projection
from kvbaton.kernels.operands import NormParams
from kvbaton.kernels.recurrence import TAPS, DeltaInputs, DeltaPages, DeltaWeights
from kvbaton.refusals import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.distributed.group import Shard
    from kvbaton.engine.models.layers.decoder import TokenMixer
    from kvbaton.engine.runner.columns import Column

_MAX_DRAFT_DEPTH = kda.LAG - 1
_RECURRENT_KIND = "linear_attention"
_FILTERED = ("q", "k", "v")
# transformers saves these keys of `linear_attn_config` at the top of a config too, or only there.
_FLAT_KEYS = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}
_LAYER_LISTS = ("kda_layers", "full_attn_layers")


@dataclass(frozen=True)
class KdaSettings:
    """The fields have the names that `linear_attn_config` gives them."""

    num_heads: int
    head_dim: int
    use_full_rank_gate: bool
    gate_lower_bound: float | None  # of the logarithm of a decay

    @classmethod
    def from_hub(cls, raw: dict[str, Any]) -> Self:
        flat = {key: raw[flat_key] for key, flat_key in _FLAT_KEYS.items() if flat_key in raw}
        given = {"use_full_rank_gate": False} | flat | _linear_attn_config(raw)
        try:
            hub_config.require_values(given, {"short_conv_kernel_size": TAPS})
            scalars = hub_config.read_scalars(cls, given, may_be_zero=())
            bound = given.get("gate_lower_bound")
            if bound is not None and not (type(bound) in (int, float) and -math.inf < bound < 0):
                raise InputError(f"gate_lower_bound is {bound!r}, which is not a negative number")
            for key in sorted(given.keys() - {*scalars, *_FLAT_KEYS, *_LAYER_LISTS, "gate_lower_bound"}):
                if given[key]:
                    raise InputError(f"{key} is {given[key]!r}, which is not supported")
        except InputError as error:
            raise InputError(f"linear_attn_config: {error}") from None
        return cls(gate_lower_bound=None if bound is None else float(bound), **scalars)

    @property
    def channels(self) -> int:
        return self.num_heads * self.head_dim


def _linear_attn_config(raw: dict[str, Any]) -> dict[str, Any]:
    settings = raw.get("linear_attn_config", {})
    if not isinstance(settings, dict):
        raise InputError(f"linear_attn_config is {settings!r}, which is not valid")
    return settings


class HybridBuilder(MlaBuilder):
    config: HybridConfig

    def attention(self, prefix: str, layer: int) -> TokenMixer:
        config = self.config
        weights = self.weights
        if not config.layer_is_recurrent(layer):
            return super().attention(prefix, layer)
        has_low_rank_gate = not config.kda.use_full_rank_gate
        down_modules = ["f_a_proj", "g_a_proj"] if has_low_rank_gate else ["f_a_proj"]
        return kda.KdaAttention(
            ops=weights.ops,
            rank=config.kda.head_dim,
            has_low_rank_gate=has_low_rank_gate,
            down=weights.linear(*(f"{prefix}.{module}" for module in down_modules)),
            out_norm=NormParams(weights.float32(f"{prefix}.o_norm.weight"), float(config.rms_norm_eps)),
            heads=weights.group.shard(partial(self._kda_heads, prefix, layer)),
        )

    def _kda_heads(self, prefix: str, layer: int, shard: Shard) -> kda.KdaHeads:
        settings = self.config.kda
        weights = self.weights
        heads = shard.part_of(settings.num_heads)
        channels = shard.part_of(settings.channels)

        def own_field(name: str) -> Tensor:
            return self.fields.of_shard(f"{layer}.{name}", shard.number)

        gate_module = "g_proj" if settings.use_full_rank_gate else "g_b_proj"
        return kda.KdaHeads(
            qkvb=weights.linear(*(f"{prefix}.{part}_proj" for part in (*_FILTERED, "b")), outputs=shard),
            forget_up=weights.linear(f"{prefix}.f_b_proj", outputs=shard),
            gate=weights.linear(f"{prefix}.{gate_module}", outputs=shard),
            weights=DeltaWeights(
                filter=weights.keep(f"{prefix} filter {shard}", partial(self._filter, prefix, channels)),
                forget_bias=weights.float32(f"{prefix}.dt_bias")[channels],
                rates=weights.keep(f"{prefix} rates {shard}", partial(self._rates, prefix, heads)),
                lower_bound=settings.gate_lower_bound,
            ),
            pages=DeltaPages(
                state=own_field("state"),
                folded=own_field("folded"),
                rings=DeltaInputs(own_field("qkvb"), own_field("forget")),
                page_size=self.fields.page_size,
            ),
            out=weights.linear(f"{prefix}.o_proj", inputs=shard),
        )

    def _filter(self, prefix: str, channels: slice) -> Tensor:
        """Returns `[taps, channels]`, with the queries' channels, the keys' and the values' side by side."""
        parts = [self.weights.read(f"{prefix}.{part}_conv1d.weight").reshape(-1, TAPS)[channels] for part in _FILTERED]
        joined = parts[0].new_empty(TAPS, len(parts), len(parts[0])).float()
        for number, part in enumerate(parts):
            joined[:, number] = part.T
        return joined.flatten(1)

    def _rates(self, prefix: str, heads: slice) -> Tensor:
        if self.config.has_folded_weights:
            return -self.weights.read(f"{prefix}.A").flatten()[heads].float()
        # In float64, the result rounds alike on every instruction set.
        return self.weights.read(f"{prefix}.A_log").flatten()[heads].double().exp().float()


@dataclass(frozen=True)
class HybridConfig(MlaConfig):
    """A family subclasses this, and says how its configs count layers."""

    kda: KdaSettings
    is_recurrent: tuple[bool, ...]  # for each layer but the MTP layer, which never is
    # A GGUF file has some weights multiplied out. In place of `A_log` it has `A`, which is `-exp(A_log)`.
    has_folded_weights: bool = field(default=False, kw_only=True)

    DEFAULT_PAGE_SIZE: ClassVar[int] = 4096
    MAX_DRAFT_DEPTH: ClassVar[int] = _MAX_DRAFT_DEPTH
    CAN_DRAFT_FOR_OTHERS: ClassVar[bool] = False
    ROTATES: ClassVar[bool] = False
    ATTENTION_KINDS: ClassVar[tuple[str, ...]] = (*MlaConfig.ATTENTION_KINDS, _RECURRENT_KIND)
    DEFAULTS: ClassVar[dict[str, Any]] = MlaConfig.DEFAULTS | {"has_folded_weights": False}
    ONLY_SUPPORTED: ClassVar[dict[str, Any]] = MlaConfig.ONLY_SUPPORTED | {"mla_use_nope": True}
    OTHER_KEYS: ClassVar[tuple[str, ...]] = (*MlaConfig.OTHER_KEYS, "linear_attn_config", *_FLAT_KEYS.values())
    BUILDER: ClassVar[type[MlaBuilder]] = HybridBuilder
    FIRST_LAYER_NUMBER: ClassVar[int] = 1  # in the lists of `linear_attn_config`

    @classmethod
    def read_layers(cls, raw: dict[str, Any], has_mtp: bool) -> dict[str, Any]:
        own = {"kda": KdaSettings.from_hub(raw), "is_recurrent": tuple(cls.recurrent_layers(raw))}
        return super().read_layers(raw, has_mtp) | own

    @classmethod
    def recurrent_layers(cls, raw: dict[str, Any]) -> list[bool]:
        """Reads `layer_types` if there is such a key, as transformers does, and otherwise `linear_attn_config`."""
        num_layers = raw["num_hidden_layers"]
        if kinds := read_optional_layer_kinds(raw, "layer_types", cls.ATTENTION_KINDS, num_layers):
            return [kind == _RECURRENT_KIND for kind in kinds]
        settings = _linear_attn_config(raw)
        full_layers = settings.get("full_attn_layers")
        if not isinstance(full_layers, list):
            raise InputError("layer_types and linear_attn_config's full_attn_layers are both missing")
        numbers = range(cls.FIRST_LAYER_NUMBER, cls.FIRST_LAYER_NUMBER + num_layers)
        flags = [number not in full_layers for number in numbers]
        kda_layers = settings.get("kda_layers")
        if kda_layers is not None and flags != [number in kda_layers for number in numbers]:
            raise InputError(f"kda_layers must have those of {numbers[0]} to {numbers[-1]} that full_attn_layers lacks")
        return flags

    def stored_as(self, tensor_names: Collection[str]) -> Self:
        names = (f"model.layers.{layer}.self_attn.A" for layer in range(self.num_hidden_layers))
        return replace(super().stored_as(tensor_names), has_folded_weights=any(name in tensor_names for name in names))

    def layer_is_recurrent(self, layer: int) -> bool:
        return layer < self.num_hidden_layers and self.is_recurrent[layer]

    def sharded_sizes(self) -> list[int]:
        return [*super().sharded_sizes(), self.kda.num_heads]

    @property
    def row_widths(self) -> RowWidths:
        """A KDA row has its five projections, the four vectors that are prepared from them, and its output."""
        widths = super().row_widths
        return widths._replace(attention=max(widths.attention, 10 * self.kda.channels), rotation=0)

    def fingerprint_values(self) -> dict[str, Any]:
        settings = self.kda
        return super().fingerprint_values() | {
            "is_recurrent": self.is_recurrent,
            "kda": [settings.num_heads, settings.head_dim, settings.use_full_rank_gate, settings.gate_lower_bound],
            "kda_lag": kda.LAG,
        }

    def batch_columns(self, page_size: int) -> Iterator[Column]:
        yield from kda.batch_columns()

    def page_fields(self, cache_dtype: str, page_size: int) -> Iterator[PageField]:
        if page_size < kda.RING_SLOTS:
            raise InputError(f"--page-size {page_size} is too small for this model; {kda.RING_SLOTS} or more work")
        return super().page_fields(cache_dtype, page_size)

    def layer_fields(self, layer: int, cache_dtype: str, page_size: int) -> Iterator[PageField]:
        if not self.layer_is_recurrent(layer):
            yield from super().layer_fields(layer, cache_dtype, page_size)
            return
        settings = self.kda
        ring = partial(PageField, is_ring=True, sharded=True)
        # A narrower state would round where a pass ends, so the bits would follow the path.
        yield ring(f"{layer}.state", "float32", 1, settings.channels * settings.head_dim)
        yield ring(f"{layer}.folded", "int32", 1, settings.num_heads)
        input_dtype = "float32" if cache_dtype == "float32" else "bfloat16"
        yield ring(f"{layer}.qkvb", input_dtype, kda.RING_SLOTS, 3 * settings.channels + settings.num_heads)
        yield ring(f"{layer}.forget", input_dtype, kda.RING_SLOTS, settings.channels)

    def attention_tensors(self, layer: int) -> TensorSpecs:
        if not self.layer_is_recurrent(layer):
            return super().attention_tensors(layer)
        hidden = self.hidden_size
        settings = self.kda
        channels = settings.channels
        down = TensorSpec((settings.head_dim, hidden), Split.REPLICATED)
        up = TensorSpec((channels, settings.head_dim), Split.OUTPUTS)
        tensors = {
            "b_proj.weight": TensorSpec((settings.num_heads, hidden), Split.OUTPUTS),
            "f_a_proj.weight": down,
            "f_b_proj.weight": up,
            "dt_bias": TensorSpec((channels,)),
            "A" if self.has_folded_weights else "A_log": self._rates_spec(),
            "o_norm.weight": TensorSpec((settings.head_dim,)),
            "o_proj.weight": projection(hidden, channels, Split.INPUTS),
        }
        filter_spec = TensorSpec((channels, 1, TAPS), other_shapes=((channels, TAPS), (1, channels, 1, TAPS)))
        for part in _FILTERED:
            tensors[f"{part}_proj.weight"] = projection(channels, hidden, Split.OUTPUTS)
            tensors[f"{part}_conv1d.weight"] = filter_spec
        if settings.use_full_rank_gate:
            return tensors | {"g_proj.weight": projection(channels, hidden, Split.OUTPUTS)}
        return tensors | {"g_a_proj.weight": down, "g_b_proj.weight": up}

    def _rates_spec(self) -> TensorSpec:
        """Kimi Linear's has four dimensions, and Kimi K3's has unused values up to the width of a head."""
        heads = self.kda.num_heads
        padded = (max(heads, self.kda.head_dim),)
        return TensorSpec((heads,), other_shapes=((1, 1, heads, 1), (heads, 1), padded))
