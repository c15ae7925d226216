"""Lists and loads the tensors that DSpark has besides its decoder layers and its final norm."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from kvbaton.engine.checkpoint.formats import FP8
from kvbaton.engine.checkpoint.tensor_spec import Split, TensorSpec
from kvbaton.engine.models.layers.dspark import Dspark, TappedResidual
from kvbaton.engine.models.layers.hyper_connections import StreamMean
from kvbaton.engine.models.layers.windowed_attention import WindowedAttention

if TYPE_CHECKING:
    from kvbaton.engine.checkpoint.loader import WeightLoader
    from kvbaton.engine.models.deepseek_v4.settings import DeepseekV4Settings
    from kvbaton.engine.models.family import TensorSpecs
    from kvbaton.engine.models.layers.decoder import DecoderLayer, FinalNorm
    from kvbaton.engine.models.layers.norm import RMSNorm
    from kvbaton.engine.models.layers.vocabulary import Embedding, OutputHead
    from kvbaton.kernels.ops import Ops


class _Builder(Protocol):
    """The family's builder, which loads DSpark's layers as it loads its own."""

    @property
    def config(self) -> DeepseekV4Settings: ...

    @property
    def weights(self) -> WeightLoader: ...

    def decoder_layer(self, number: int) -> DecoderLayer: ...

    def final_norm(self, prefix: str) -> FinalNorm: ...

    def norm(self, module: str) -> RMSNorm: ...


def dspark_tensors(config: DeepseekV4Settings) -> TensorSpecs:
    """Leaves out the confidence head, which is not used: the depth of a draft follows measured acceptance."""
    assert config.dspark
    first = config.draft_layers[0].prefix
    taps_width = len(config.dspark.target_layer_ids) * config.hidden_size
    markov_shape = (config.vocab_size, config.dspark.markov_rank)
    markov_embedding, markov_head = _markov_modules(config)
    return {
        f"{first}.main_proj.weight": TensorSpec((config.hidden_size, taps_width), Split.REPLICATED, FP8),
        f"{first}.main_norm.weight": TensorSpec((config.hidden_size,)),
        f"{markov_embedding}.weight": TensorSpec(markov_shape, widened=True),
        f"{markov_head}.weight": TensorSpec(markov_shape, Split.REPLICATED),
    }


def _markov_modules(config: DeepseekV4Settings) -> list[str]:
    return [f"{config.draft_layers[-1].prefix}.markov_head.{module}" for module in config.MARKOV_MODULES]


def with_tap(layer: DecoderLayer, number: int, config: DeepseekV4Settings, ops: Ops) -> DecoderLayer:
    """Returns one of the target model's layers, with a tap if DSpark reads that layer."""
    if not config.dspark or number not in config.dspark.target_layer_ids:
        return layer
    mean = StreamMean(ops, config.hc_mult)
    residual = layer.attention_residual if config.TAPS_INPUTS else layer.mlp_residual
    tapped = TappedResidual(ops=ops, residual=residual, taps_input=config.TAPS_INPUTS, mean=mean)
    return replace(layer, attention_residual=tapped) if config.TAPS_INPUTS else replace(layer, mlp_residual=tapped)


def load_dspark(builder: _Builder, embedding: Embedding, head: OutputHead) -> Dspark:
    config = builder.config
    weights = builder.weights
    assert config.dspark
    prefixes = [layer.prefix for layer in config.draft_layers]
    markov_embedding, markov_head = _markov_modules(config)
    table = weights.keep(
        markov_embedding, lambda: weights.read(f"{markov_embedding}.weight").to(weights.dtype, copy=True)
    )
    return Dspark(
        ops=weights.ops,
        block_size=config.dspark.block_size,
        noise_token_id=config.dspark.noise_token_id,
        window_size=config.sliding_window,
        tap_projection=weights.linear(f"{prefixes[0]}.main_proj"),
        tap_norm=builder.norm(f"{prefixes[0]}.main_norm"),
        key_projection=weights.linear(*(f"{prefix}.attn.wkv" for prefix in prefixes)),
        embedding=embedding,
        layers=[
            _draft_layer(builder, number, config.dspark.block_size)
            for number in range(config.num_hidden_layers, len(config.layers))
        ],
        final_norm=builder.final_norm(f"{prefixes[-1]}."),
        head=head,
        markov_embedding=table[:, None],
        markov_head=weights.linear(markov_head),
    )


def _draft_layer(builder: _Builder, number: int, block_size: int) -> DecoderLayer:
    layer = builder.decoder_layer(number)
    assert isinstance(layer.attention, WindowedAttention)
    for heads in layer.attention.heads.shards:
        heads.sinks = heads.sinks.repeat(block_size)
    return layer
