"""GLM-4.7-Flash: plain MLA, with defaults of its own."""

from dataclasses import dataclass
from typing import Any, ClassVar

from kvbaton.engine.models.mla_config import MlaConfig


@dataclass(frozen=True)
class Glm4MoeLiteConfig(MlaConfig):
    DEFAULTS: ClassVar[dict[str, Any]] = MlaConfig.DEFAULTS | {
        "moe_intermediate_size": 1536,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 202752,
        "first_k_dense_replace": 1,
    }
    # vLLM and SGLang do this too, though transformers does not.
    LATENT_NORMS_TAKE_RMS_NORM_EPS: ClassVar[bool] = True
