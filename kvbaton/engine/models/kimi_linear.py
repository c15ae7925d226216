"""Kimi Linear: KDA and MLA layers with DeepSeek-V3's experts, under other names. Imports no torch."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from kvbaton.engine.models.hybrid import HybridConfig
from kvbaton.engine.models.mlp_builder import MlpModules
from kvbaton.refusals import InputError

_MOE_MODULE = "block_sparse_moe"
# Kimi's name for each of these settings, and DeepSeek's.
_RENAMED_KEYS = {
    "model_max_length": "max_position_embeddings",
    "moe_renormalize": "norm_topk_prob",
    "num_expert_group": "n_group",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
}
# Kimi K3's text model calls itself a `kimi_linear` too. These values say that it lacks what K3 adds.
K3_FEATURES = {"attn_res_block_size": None, "routed_expert_hidden_size": None, "mla_use_output_gate": False}


@dataclass(frozen=True)
class KimiLinearConfig(HybridConfig):
    # transformers saves a dense MLP under the MoE block's name.
    dense_module: str = field(default="mlp", kw_only=True)

    DEFAULTS: ClassVar[dict[str, Any]] = HybridConfig.DEFAULTS | {
        "moe_intermediate_size": 1024,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.446,
        "q_lora_rank": 0,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 1048576,
        "first_k_dense_replace": 1,
    }
    ONLY_SUPPORTED: ClassVar[dict[str, Any]] = HybridConfig.ONLY_SUPPORTED | {
        **K3_FEATURES,
        "moe_router_activation_func": "sigmoid",
        "use_grouped_topk": True,
        "num_nextn_predict_layers": 0,
    }
    OTHER_KEYS: ClassVar[tuple[str, ...]] = (*HybridConfig.OTHER_KEYS, *_RENAMED_KEYS, "dsa_config")
    EXPERT_MODULES: ClassVar[MlpModules] = MlpModules(gate="w1", up="w3", down="w2")

    @classmethod
    def with_defaults(cls, raw: dict[str, Any]) -> dict[str, Any]:
        if raw.get("dsa_config"):
            raise InputError("dsa_config is set, and the sparse attention of Kimi K3.1 is not supported")
        renamed = {ours: raw[theirs] for theirs, ours in _RENAMED_KEYS.items() if raw.get(theirs) is not None}
        return super().with_defaults(raw | renamed)

    def stored_as(self, tensor_names: Collection[str]) -> Self:
        names = (f"model.layers.{layer}.{_MOE_MODULE}.up_proj.weight" for layer in range(self.num_hidden_layers))
        dense_module = _MOE_MODULE if any(name in tensor_names for name in names) else "mlp"
        return replace(super().stored_as(tensor_names), dense_module=dense_module)

    def mlp_module(self, layer: int) -> str:
        return _MOE_MODULE if self.has_experts[layer] else self.dense_module
