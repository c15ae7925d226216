"""The model families that can be served, by the `model_type` in their configs."""

from collections.abc import Collection
from typing import Any

from kvbaton.engine.models.deepseek_v32 import DeepseekV32Config
from kvbaton.engine.models.family import ModelConfig
from kvbaton.engine.models.glm_moe_dsa import GlmMoeDsaConfig

FAMILIES: dict[str, type[ModelConfig]] = {
    "deepseek_v32": DeepseekV32Config,
    "glm_moe_dsa": GlmMoeDsaConfig,
}


def parse_config(raw: dict[str, Any], tensor_names: Collection[str] | None = None) -> ModelConfig:
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        hint = "; `kvbaton convert` rewrites Llama models" if model_type == "llama" else ""
        raise ValueError(f"model_type is {model_type!r}, not one of {', '.join(FAMILIES)}{hint}")
    return FAMILIES[model_type].from_hub(raw, tensor_names)
