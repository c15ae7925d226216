"""DeepSeek-V2: plain MLA, with an older router that scores experts by softmax and has no bias."""

from dataclasses import dataclass
from typing import Any, ClassVar

from kvbaton.engine.models.mla_config import MlaConfig
from kvbaton.kernels.operands import Routing
from kvbaton.refusals import InputError


@dataclass(frozen=True)
class DeepseekV2Config(MlaConfig):
    DEFAULTS: ClassVar[dict[str, Any]] = MlaConfig.DEFAULTS | {
        "moe_intermediate_size": 1407,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": None,
        "n_group": None,
        "topk_group": None,
        "topk_method": "greedy",
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.0,
        "max_position_embeddings": 2048,
        "first_k_dense_replace": 0,
    }
    ONLY_SUPPORTED: ClassVar[dict[str, Any]] = {
        **{key: value for key, value in MlaConfig.ONLY_SUPPORTED.items() if key != "topk_method"},
        "scoring_func": "softmax",
        # DeepSeek's code, transformers and vLLM all disagree about what True would do.
        "norm_topk_prob": False,
    }
    ROUTER_HAS_BIAS: ClassVar[bool] = False

    @classmethod
    def with_defaults(cls, raw: dict[str, Any]) -> dict[str, Any]:
        raw = super().with_defaults(raw)
        method = raw["topk_method"]
        if method not in ("greedy", "group_limited_greedy"):
            raise InputError(f"topk_method is {method!r}, not one of greedy, group_limited_greedy")
        if method == "greedy":
            return raw | {"n_group": 1, "topk_group": 1}
        return raw

    @property
    def routing(self) -> Routing:
        return super().routing._replace(scoring="softmax", experts_per_group_score=1)
