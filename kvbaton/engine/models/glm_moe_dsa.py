"""GLM-5. Its tensors, page fields and forward pass are DeepSeek-V3.2's."""

from dataclasses import dataclass
from typing import Any, ClassVar

from kvbaton.engine.models.deepseek_v32 import DeepseekV32Config


@dataclass(frozen=True)
class GlmMoeDsaConfig(DeepseekV32Config):
    DEFAULTS: ClassVar[dict[str, Any]] = DeepseekV32Config.DEFAULTS | {
        "n_group": 1,
        "topk_group": 1,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 202752,
        "indexer_rope_interleave": True,
    }
    # vLLM and SGLang do this too, though transformers does not.
    LATENT_NORMS_TAKE_RMS_NORM_EPS: ClassVar[bool] = True
