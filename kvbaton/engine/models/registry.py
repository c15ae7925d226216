"""The model families that can be served, by the `model_type` in their configs."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from kvbaton.engine.checkpoint import hub_config
from kvbaton.engine.checkpoint.text_model import text_config
from kvbaton.engine.models.deepseek_v2 import DeepseekV2Config
from kvbaton.engine.models.deepseek_v4 import DeepseekV4Config
from kvbaton.engine.models.deepseek_v32 import DeepseekV32Config
from kvbaton.engine.models.deepseek_v41 import DeepseekV41Config
from kvbaton.engine.models.family import ModelConfig
from kvbaton.engine.models.glm4_moe_lite import Glm4MoeLiteConfig
from kvbaton.engine.models.glm5_next import Glm5NextConfig
from kvbaton.engine.models.glm_moe_dsa import GlmMoeDsaConfig
from kvbaton.engine.models.kimi_k3 import KimiK3Config
from kvbaton.engine.models.kimi_linear import KimiLinearConfig
from kvbaton.engine.models.mla_config import MlaConfig
from kvbaton.refusals import InputError

FAMILIES: dict[str, type[ModelConfig]] = {
    "deepseek_v2": DeepseekV2Config,
    "deepseek_v3": MlaConfig,
    "deepseek_v32": DeepseekV32Config,
    "deepseek_v4": DeepseekV4Config,
    "deepseek_v41": DeepseekV41Config,
    "glm4_moe_lite": Glm4MoeLiteConfig,
    "glm5_next": Glm5NextConfig,
    "glm_moe_dsa": GlmMoeDsaConfig,
    "kimi_k2": MlaConfig,
    "kimi_k3": KimiK3Config,
    "kimi_linear": KimiLinearConfig,
}
# A multimodal model is served as its text model.
_TEXT_MODELS = {"deepseek_v41_text": "deepseek_v41", "kimi_k25": "kimi_k2"}


def parse_config(raw: dict[str, Any], tensor_names: Collection[str] | None = None) -> ModelConfig:
    """Reads a `config.json` with its family's class.

    The keys that the family does not read are checked here, so that no family can skip that check.
    """
    raw = text_config(raw)
    model_type = raw.get("model_type")
    if isinstance(model_type, str) and model_type in _TEXT_MODELS:
        model_type = _TEXT_MODELS[model_type]
        raw = raw | {"model_type": model_type}
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        hint = "; `kvbaton convert` rewrites Llama models" if model_type == "llama" else ""
        raise InputError(f"model_type is {model_type!r}, not one of {', '.join([*FAMILIES, *_TEXT_MODELS])}{hint}")
    family = FAMILIES[model_type]
    notices = hub_config.check_other_keys(raw, family.config_keys())
    hub_config.check_rope_spellings(raw)
    config = family.from_hub(raw, tensor_names)
    return replace(config, notices=(*notices, *config.notices))


def parse_without_draft_layers(raw: dict[str, Any], tensor_names: Collection[str] | None = None) -> ModelConfig:
    """Reads a `config.json` for `--no-draft-layers`. What it says of those layers is then not even checked."""
    return parse_config(text_config(raw) | {"num_nextn_predict_layers": 0}, tensor_names).without_mtp()
