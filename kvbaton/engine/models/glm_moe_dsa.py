"""GLM-5. Its tensors, page fields and forward pass are DeepSeek-V3.2's, but layers may share an indexer."""

from dataclasses import dataclass
from typing import Any, ClassVar

from kvbaton.engine.models.deepseek_v32 import DeepseekV32Config


@dataclass(frozen=True)
class GlmMoeDsaConfig(DeepseekV32Config):
    INDEXER_ROPE_INTERLEAVED: ClassVar[bool] = True
    DEFAULTS: ClassVar[dict[str, Any]] = DeepseekV32Config.DEFAULTS | {
        "n_group": 1,
        "topk_group": 1,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 202752,
    }

    @classmethod
    def read_indexers(cls, raw: dict[str, Any]) -> list[bool]:
        """A layer that has none attends to the positions that the last indexer chose."""
        num_layers = raw["num_hidden_layers"]
        if kinds := raw.get("indexer_types") or raw.get("index_topk_pattern"):
            has_indexer = [kind in ("full", "F") for kind in kinds[:num_layers]]
        else:
            every = max(raw.get("index_topk_freq", 1), 1)
            offset = raw.get("index_skip_topk_offset", 2)
            has_indexer = [max(layer - offset + 1, 0) % every == 0 for layer in range(num_layers)]
        if len(has_indexer) < num_layers or not has_indexer[0]:
            raise ValueError("indexer_types must cover every layer, and the first be `full`")
        return has_indexer
