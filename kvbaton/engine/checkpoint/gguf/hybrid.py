"""Translates llama.cpp's tensor names and keys for the models with recurrent layers."""

from typing import Any

from kvbaton.engine.checkpoint.gguf.metadata import Metadata
from kvbaton.engine.checkpoint.gguf.tensor_names import MLA_NAMES, ROUTER_BIAS, stream_gate_names, weight_names

# The file's `ssm_a` is `-exp(A_log)`, so it has a name that no checkpoint of the hub has.
KDA_NAMES = {"ssm_a": "self_attn.A", "ssm_dt.bias": "self_attn.dt_bias"} | weight_names(
    {
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "ssm_conv1d_q": "self_attn.q_conv1d",
        "ssm_conv1d_k": "self_attn.k_conv1d",
        "ssm_conv1d_v": "self_attn.v_conv1d",
        "ssm_f_a": "self_attn.f_a_proj",
        "ssm_f_b": "self_attn.f_b_proj",
        "ssm_beta": "self_attn.b_proj",
        "ssm_g_a": "self_attn.g_a_proj",
        "ssm_g_b": "self_attn.g_b_proj",
        "ssm_norm": "self_attn.o_norm",
    }
)
_KIMI_MOE_NAMES = {ROUTER_BIAS: "block_sparse_moe.gate.e_score_correction_bias"} | weight_names(
    {
        "ffn_gate_inp": "block_sparse_moe.gate",
        "ffn_gate_shexp": "block_sparse_moe.shared_experts.gate_proj",
        "ffn_up_shexp": "block_sparse_moe.shared_experts.up_proj",
        "ffn_down_shexp": "block_sparse_moe.shared_experts.down_proj",
    }
)
KIMI_LINEAR_NAMES = MLA_NAMES._replace(
    layer=MLA_NAMES.layer | KDA_NAMES | _KIMI_MOE_NAMES,
    experts=weight_names(
        {
            "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
            "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
            "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
        }
    ),
)
# Each `res_score` is the product of the hub's `res_norm` and `res_proj`.
_K3_LAYER_NAMES = weight_names(
    {
        "ssm_g": "self_attn.g_proj",
        "attn_gate": "self_attn.g_proj",
        "attn_res_score": "self_attention_res_score",
        "ffn_res_score": "mlp_res_score",
        "ffn_routed_down": "block_sparse_moe.routed_expert_down_proj",
        "ffn_routed_norm": "block_sparse_moe.routed_expert_norm",
        "ffn_routed_up": "block_sparse_moe.routed_expert_up_proj",
    }
)
KIMI_K3_NAMES = KIMI_LINEAR_NAMES._replace(
    top=MLA_NAMES.top | weight_names({"output_res_score": "model.output_attn_res_score"}),
    layer=KIMI_LINEAR_NAMES.layer | _K3_LAYER_NAMES,
)
GLM5_NEXT_NAMES = MLA_NAMES._replace(
    layer=MLA_NAMES.layer
    | KDA_NAMES
    | stream_gate_names("hc_attn", "hc_attn")
    | stream_gate_names("hc_ffn", "hc_ffn")
    | {
        f"indexer_compressor_{part}.weight": f"self_attn.indexer.index_kpool_compress_{part}"
        for part in ("ape", "gate")
    }
)


def read_kda(keys: Metadata, num_layers: int, **more: Any) -> dict[str, Any]:
    """Returns the config's keys for the recurrent layers, which are those with no heads of keys and values."""
    settings = {
        "num_heads": keys.get("attention.head_count", int),
        "head_dim": keys.get("kda.head_dim", int),
        "short_conv_kernel_size": keys.get("ssm.conv_kernel", int),
    }
    bound = {"gate_lower_bound": keys.get("kda.gate_lower_bound", float)} if "kda.gate_lower_bound" in keys else {}
    kv_heads = keys.for_each_layer("attention.head_count_kv", num_layers)
    return {
        "linear_attn_config": settings | bound | more,
        "layer_types": ["full_attention" if count else "linear_attention" for count in kv_heads],
    }


def read_kimi_linear(keys: Metadata, num_layers: int) -> dict[str, Any]:
    """The converter drops `moe_renormalize`, and llama.cpp always normalizes."""
    return read_kda(keys, num_layers) | {"norm_topk_prob": True}


def read_kimi_k3(keys: Metadata, num_layers: int) -> dict[str, Any]:
    return read_kda(keys, num_layers, use_full_rank_gate=True) | {
        "attn_res_block_size": keys.get("attn_res.block_size", int),
        "routed_expert_hidden_size": keys.get("expert_latent_length", int),
        "activation_situ_beta": keys.get("activation.situ_beta", float),
        "activation_situ_linear_beta": keys.get("activation.situ_linear_beta", float),
    }
