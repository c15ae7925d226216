"""Reads and checks DeepSeek-V4.1's `config.json`, and works out which layer reads which other's state."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from kvbaton.engine.checkpoint import hub_config
from kvbaton.engine.models.deepseek_v4.settings import DeepseekV4Settings, LayerSpec
from kvbaton.engine.models.deepseek_v41 import engram_settings
from kvbaton.engine.models.deepseek_v41.engram_settings import EngramSettings, classify_tokens, read_engram
from kvbaton.engine.models.layer_kinds import read_integer, read_layer_kinds, read_layer_numbers
from kvbaton.refusals import InputError

JOINED_WEIGHTS = "engram.qk_weight"  # a GGUF file has this in place of `q_weight` and `k_weight`

_RATIOS = (0, 1, 2)
_ONLY_SUPPORTED = {"num_hash_layers": 0, "gate_temp": 1}
# These are V4.1-Flash's values, where V4's defaults differ.
_DEFAULTS = {
    "hidden_size": 5120,
    "num_hidden_layers": 40,
    "q_lora_rank": 1280,
    "index_n_heads": 32,
    "moe_intermediate_size": 2304,
    "n_routed_experts": 384,
    "rms_norm_eps": 1e-20,
    "num_hash_layers": 0,
    "num_nextn_predict_layers": 0,
}
_OWN_KEYS = (
    "kv_source_layer_ids",
    "index_source_layer_ids",
    "candidate_source_layer_id",
    "candidate_topk_blocks",
    "candidate_block_size",
    *engram_settings.CONFIG_KEYS,
)
_V4_ONLY_KEYS = ("compress_rates", "compress_rate_csa", "compress_rate_hca", "layer_types", "mlp_layer_types")


class CandidateSettings(NamedTuple):
    layer: int  # picks the blocks, among whose entries every later indexer selects
    num_blocks: int
    block_size: int  # in entries


@dataclass(frozen=True)
class DeepseekV41Settings(DeepseekV4Settings):
    """Only the *source* layers make entries, and a layer that `has_indexer` selects for those after it too."""

    kv_source_layer_ids: tuple[int, ...] = ()
    candidates: CandidateSettings | None = None
    engram: EngramSettings | None = None

    MARKOV_MODULES: ClassVar[tuple[str, str]] = ("embed", "head")
    TAPS_INPUTS: ClassVar[bool] = True
    HAS_HEAD_GATES: ClassVar[bool] = False

    @classmethod
    def config_keys(cls) -> set[str]:
        return super().config_keys().union(_OWN_KEYS, _ONLY_SUPPORTED).difference(_V4_ONLY_KEYS)

    @classmethod
    def from_hub(cls, raw: dict[str, Any], tensor_names: Collection[str] | None) -> Self:
        raw = _DEFAULTS | {key: value for key, value in raw.items() if value is not None and key not in _V4_ONLY_KEYS}
        hub_config.require_values(raw, _ONLY_SUPPORTED)
        if not isinstance(raw.get("compress_ratios"), list):
            raise InputError("compress_ratios is missing, or is no list")
        # V4 reads all that the two families share, as if every layer had only a window.
        shared = super().from_hub(raw | {"compress_ratios": [0] * len(raw["compress_ratios"])}, tensor_names)
        if shared.has_mtp:
            raise InputError("num_nextn_predict_layers is set without DSpark, and this family has no MTP layer")
        raw["vocab_size"] = shared.vocab_size
        ratios = read_layer_kinds(raw, "compress_ratios", _RATIOS, shared.num_hidden_layers)
        indexers = read_layer_numbers(raw, "index_source_layer_ids")
        layers = [
            shared.layers[number]._replace(ratio=int(ratio), has_indexer=number in indexers)
            for number, ratio in enumerate(ratios)
        ]
        config = replace(
            shared,
            layers=(*layers, *shared.draft_layers),
            kv_source_layer_ids=read_layer_numbers(raw, "kv_source_layer_ids"),
            candidates=_read_candidates(raw),
            engram=read_engram(raw),
        )
        config._check_sources()
        config._check_candidates()
        if "engram_token_classes" in raw:
            config = config._with_classes(raw["engram_token_classes"])
        return config.stored_as(tensor_names or ())

    def _check_sources(self) -> None:
        source_ratio = None
        for number, layer in enumerate(self.layers):
            is_source = number in self.kv_source_layer_ids
            if is_source and not layer.has_indexer:
                raise InputError(f"kv_source_layer_ids has layer {number}, which index_source_layer_ids lacks")
            if layer.has_indexer and not layer.ratio:
                raise InputError(f"index_source_layer_ids has layer {number}, for which compress_ratios has 0")
            source_ratio = layer.ratio if is_source else source_ratio
            if layer.ratio and layer.ratio != source_ratio:
                raise InputError(
                    f"compress_ratios has {layer.ratio} for layer {number}, "
                    "but not for the last of kv_source_layer_ids before it"
                )

    def _check_candidates(self) -> None:
        if not self.candidates:
            return
        number, num_blocks, block_size = self.candidates
        if not self.layers[number].has_indexer:
            raise InputError(f"candidate_source_layer_id is {number}, which index_source_layer_ids lacks")
        if any(layer.ratio not in (0, self.layers[number].ratio) for layer in self.layers[number:]):
            raise InputError("compress_ratios must not change after candidate_source_layer_id")
        fewest = (num_blocks - 1) * block_size + 1  # the newest block may have only one entry
        if fewest < self.index_topk:
            raise InputError(f"candidate_topk_blocks may leave only {fewest} entries, which is less than index_topk")

    def stored_as(self, tensor_names: Collection[str]) -> Self:
        if not self.engram:
            return self
        is_joined = f"layers.{min(self.engram.hashes)}.{JOINED_WEIGHTS}" in tensor_names
        return replace(self, engram=replace(self.engram, has_joined_weights=is_joined))

    def with_tokenizer(self, text_files: Callable[[], dict[str, bytes]]) -> Self:
        if not self.engram or self.engram.token_classes:
            return self
        tokenizer_json = text_files().get("tokenizer.json")
        if tokenizer_json is None:
            raise InputError("the checkpoint lacks tokenizer.json, from which Engram takes its classes of tokens")
        return self._with_classes(classify_tokens(tokenizer_json))

    def _with_classes(self, classes: list[int]) -> Self:
        if not self.engram:
            return self
        if not self.engram.pad_token_id < len(classes) <= self.vocab_size:
            raise InputError(
                f"the tokenizer has {len(classes)} tokens, which vocab_size or engram_pad_token_id rules out"
            )
        if set(classes) != set(range(self.engram.num_classes)):
            raise InputError(
                f"engram_compressed_vocab_size is {self.engram.num_classes}, "
                f"but the tokenizer has {len(set(classes))} classes of tokens"
            )
        return replace(self, engram=replace(self.engram, token_classes=np.array(classes, np.int32).tobytes()))

    def makes_entries(self, layer: LayerSpec) -> bool:
        return self.layers.index(layer) in self.kv_source_layer_ids

    def source_of(self, number: int) -> int:
        """Returns the layer whose entries a layer with a ratio reads."""
        return max(source for source in self.kv_source_layer_ids if source <= number)

    @property
    def stage_starts(self) -> list[int]:
        """A stage has only its own layers' page fields, so it cannot start between a source and its readers."""
        starts = set(range(self.num_hidden_layers))
        for number, layer in enumerate(self.layers):
            if layer.ratio:
                starts -= set(range(self.source_of(number) + 1, number + 1))
            if layer.has_indexer and self.candidates:
                starts -= set(range(self.candidates.layer + 1, number + 1))
        return sorted(starts)

    @property
    def dense_context(self) -> int:
        return self.index_topk * min((layer.ratio for layer in self.layers if layer.ratio), default=1)

    @property
    def sparsest_context(self) -> int:
        longest = super().dense_context
        if not self.candidates:
            return longest
        number, num_blocks, block_size = self.candidates
        return max(longest, num_blocks * block_size * self.layers[number].ratio)


def _read_candidates(raw: dict[str, Any]) -> CandidateSettings | None:
    if raw.get("candidate_source_layer_id", -1) == -1:
        return None
    return CandidateSettings(
        layer=read_integer(raw, "candidate_source_layer_id", 0, raw["num_hidden_layers"] - 1),
        num_blocks=read_integer(raw, "candidate_topk_blocks", 1, 2**13),
        block_size=read_integer(raw, "candidate_block_size", 1, 2**8),
    )
