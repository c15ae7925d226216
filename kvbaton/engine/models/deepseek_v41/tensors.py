"""Lists the tensors of a DeepSeek-V4.1 checkpoint. Those of its vision tower are not read."""

from collections.abc import Iterator
from functools import partial

from kvbaton.engine.checkpoint.formats import FP8, FP8_ROWS
from kvbaton.engine.checkpoint.tensor_spec import Split, TensorSpec
from kvbaton.engine.models.deepseek_v4 import tensors as v4
from kvbaton.engine.models.deepseek_v4.settings import LayerSpec
from kvbaton.engine.models.deepseek_v41.engram_settings import EngramSettings
from kvbaton.engine.models.deepseek_v41.settings import JOINED_WEIGHTS, DeepseekV41Settings
from kvbaton.engine.models.family import TensorSpecs


def list_tensors(config: DeepseekV41Settings) -> Iterator[tuple[str, TensorSpec]]:
    yield from v4.list_tensors(config, partial(_history, config))
    if config.engram:
        for number in config.engram.hashes:
            for name, spec in _engram(config, config.engram, number).items():
                yield f"{config.layers[number].prefix}.{name}", spec._replace(layer=number)


def engram_weight_names(engram: EngramSettings) -> list[str]:
    """Returns the tensors whose product weighs the channels in a stream's match with its key."""
    return [JOINED_WEIGHTS] if engram.has_joined_weights else ["engram.q_weight", "engram.k_weight"]


def _history(config: DeepseekV41Settings, layer: LayerSpec) -> TensorSpecs:
    tensors = v4.index_query(config) if layer.has_indexer else {}
    if config.makes_entries(layer):
        projection = TensorSpec((config.head_dim, config.hidden_size), Split.REPLICATED)
        tensors |= {
            "compressor.wkv.weight": projection,
            "compressor.norm.weight": TensorSpec((config.head_dim,)),
            "indexer.wk.weight": TensorSpec((config.index_head_dim, config.head_dim), Split.REPLICATED),
            "indexer.k_norm.weight": TensorSpec((config.index_head_dim,)),
        }
        if layer.ratio > 1:
            tensors["compressor.wgate.weight"] = projection
    return tensors


def _engram(config: DeepseekV41Settings, engram: EngramSettings, number: int) -> TensorSpecs:
    table_shape = (engram.num_rows[number], engram.head_dim)
    rows_width = len(engram.hashes[number].primes) * engram.head_dim
    keys_and_value_width = (config.hc_mult + 1) * config.hidden_size
    return {
        "engram.embed.weight": TensorSpec(table_shape, Split.MAPPED, FP8_ROWS, copies=0),
        "engram.wkv.weight": TensorSpec((keys_and_value_width, rows_width), Split.REPLICATED, FP8),
    } | dict.fromkeys(engram_weight_names(engram), TensorSpec((config.hc_mult, config.hidden_size)))
