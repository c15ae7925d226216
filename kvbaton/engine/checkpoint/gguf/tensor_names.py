"""Gives the hub's name for each of llama.cpp's, in the MLA families and in DeepSeek-V4."""

from typing import NamedTuple

EMBEDDING = "token_embd.weight"
OUTPUT_HEAD = "output.weight"
ROUTER = "ffn_gate_inp.weight"
ROUTER_BIAS = "exp_probs_b.bias"
MTP_MARK = ".nextn."  # is in the name of each tensor that only an MTP layer has
MTP_PROJECTION = "nextn.eh_proj.weight"
ENGRAM_TABLES = "per_layer_token_embd.weight"  # has the tables of all the layers
FUSED_EXPERTS = "ffn_gate_up_exps.weight"  # each expert has its gate's outputs, and then its up projection's
STACKED_BY_HEAD = ("attn_k_b.weight", "attn_v_b.weight")
# The MTP layer's copies of the embedding and the head, and the router's bias for image tokens.
UNUSED_IN_A_LAYER = ("nextn.embed_tokens.weight", "nextn.shared_head_head.weight", "exp_probs_b_vl.bias")
# These scales are for activations and the cache, which are not quantized by them here.
UNUSED_SUFFIXES = (".input_scale", ".k_scale", ".v_scale")


class TensorNames(NamedTuple):
    """A layer's tensors are named without the layer's prefix, which in a GGUF file is `blk.N.`."""

    top: dict[str, str]
    layer: dict[str, str]
    experts: dict[str, str]  # each is a stack in the file. The hub's name has `{}` for an expert's number
    layer_prefix: str  # has `{}` for the layer's number
    mtp_prefix: str
    # These have a place in the MTP layer, if they come from the file that has only that layer.
    top_of_mtp_file: tuple[str, ...] = ()
    # The hub's names for the halves of `MTP_PROJECTION`'s inputs, if it has them apart.
    mtp_projection_halves: tuple[str, ...] = ()


def weight_names(modules: dict[str, str]) -> dict[str, str]:
    return {f"{theirs}.weight": f"{ours}.weight" for theirs, ours in modules.items()}


MLA_NAMES = TensorNames(
    top=weight_names({"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}),
    layer=weight_names(
        {
            "attn_norm": "input_layernorm",
            "attn_q": "self_attn.q_proj",
            "attn_q_a": "self_attn.q_a_proj",
            "attn_q_a_norm": "self_attn.q_a_layernorm",
            "attn_q_b": "self_attn.q_b_proj",
            "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
            "attn_kv_a_norm": "self_attn.kv_a_layernorm",
            "attn_kv_b": "self_attn.kv_b_proj",
            "attn_k_b": "self_attn.k_b_proj",
            "attn_v_b": "self_attn.v_b_proj",
            "attn_output": "self_attn.o_proj",
            "indexer.attn_q_b": "self_attn.indexer.wq_b",
            "indexer.attn_k": "self_attn.indexer.wk",
            "indexer.k_norm": "self_attn.indexer.k_norm",
            "indexer.proj": "self_attn.indexer.weights_proj",
            "ffn_norm": "post_attention_layernorm",
            "ffn_gate": "mlp.gate_proj",
            "ffn_up": "mlp.up_proj",
            "ffn_down": "mlp.down_proj",
            "ffn_gate_inp": "mlp.gate",
            "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
            "ffn_up_shexp": "mlp.shared_experts.up_proj",
            "ffn_down_shexp": "mlp.shared_experts.down_proj",
            "nextn.eh_proj": "eh_proj",
            "nextn.enorm": "enorm",
            "nextn.hnorm": "hnorm",
            "nextn.shared_head_norm": "shared_head.norm",
        }
    )
    | {"indexer.k_norm.bias": "self_attn.indexer.k_norm.bias", ROUTER_BIAS: "mlp.gate.e_score_correction_bias"},
    experts=weight_names(
        {
            "ffn_gate_exps": "mlp.experts.{}.gate_proj",
            "ffn_up_exps": "mlp.experts.{}.up_proj",
            "ffn_down_exps": "mlp.experts.{}.down_proj",
        }
    ),
    layer_prefix="model.layers.{}.",
    mtp_prefix="model.layers.{}.",
)


def stream_gate_names(theirs: str, ours: str) -> dict[str, str]:
    return {f"{theirs}_{part}.weight": f"{ours}_{part}" for part in ("fn", "base", "scale")}


def _compressor(theirs: str, ours: str) -> dict[str, str]:
    modules = {f"{theirs}_kv": f"{ours}.wkv", f"{theirs}_gate": f"{ours}.wgate", f"{theirs}_norm": f"{ours}.norm"}
    return weight_names(modules) | {f"{theirs}_ape.weight": f"{ours}.ape"}


_V4_HEAD_GATES = stream_gate_names("output_hc", "hc_head")

V4_NAMES = TensorNames(
    top=weight_names({"token_embd": "embed", "output_norm": "norm", "output": "head"}) | _V4_HEAD_GATES,
    layer=weight_names(
        {
            "attn_norm": "attn_norm",
            "attn_q_a": "attn.wq_a",
            "attn_q_a_norm": "attn.q_norm",
            "attn_q_b": "attn.wq_b",
            "attn_kv": "attn.wkv",
            "attn_kv_a_norm": "attn.kv_norm",
            "attn_output_a": "attn.wo_a",
            "attn_output_b": "attn.wo_b",
            "indexer.attn_q_b": "attn.indexer.wq_b",
            "indexer.proj": "attn.indexer.weights_proj",
            "ffn_norm": "ffn_norm",
            "ffn_gate_inp": "ffn.gate",
            "ffn_gate_shexp": "ffn.shared_experts.w1",
            "ffn_up_shexp": "ffn.shared_experts.w3",
            "ffn_down_shexp": "ffn.shared_experts.w2",
            "nextn.enorm": "enorm",
            "nextn.hnorm": "hnorm",
            "nextn.shared_head_norm": "norm",
        }
    )
    | _compressor("attn_compressor", "attn.compressor")
    | _compressor("indexer_compressor", "attn.indexer.compressor")
    | stream_gate_names("hc_attn", "hc_attn")
    | stream_gate_names("hc_ffn", "hc_ffn")
    | {
        "attn_sinks.weight": "attn.attn_sink",
        "ffn_gate_tid2eid.weight": "ffn.gate.tid2eid",
        ROUTER_BIAS: "ffn.gate.bias",
    },
    experts=weight_names(
        {"ffn_gate_exps": "ffn.experts.{}.w1", "ffn_up_exps": "ffn.experts.{}.w3", "ffn_down_exps": "ffn.experts.{}.w2"}
    ),
    layer_prefix="layers.{}.",
    mtp_prefix="mtp.0.",
    top_of_mtp_file=tuple(_V4_HEAD_GATES),
    mtp_projection_halves=("e_proj.weight", "h_proj.weight"),
)
V41_NAMES = V4_NAMES._replace(
    layer=V4_NAMES.layer
    | weight_names(
        {"indexer.attn_k": "attn.indexer.wk", "indexer.k_norm": "attn.indexer.k_norm", "engram_kv": "engram.wkv"}
    )
    | {"engram_gate.weight": "engram.qk_weight"}
)
