"""Tiny random checkpoints of the families with recurrent layers, under their publishers' names.

Each of `VARIANTS` gets the tests of `tests/engine/models/hybrid/` and `tests/server/test_hybrid.py`. They have the
embedding and the head of `tiny`'s "small", whose drafts they therefore often accept.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from kvbaton.engine.models.registry import parse_config
from tests.support import tiny

_SHARED_KEYS = """vocab_size hidden_size num_attention_heads num_key_value_heads kv_lora_rank qk_nope_head_dim
    qk_rope_head_dim v_head_dim first_k_dense_replace intermediate_size moe_intermediate_size eos_token_id dtype"""
_KDA = {"num_heads": 2, "head_dim": 20, "short_conv_kernel_size": 4, "kda_layers": [1, 3], "full_attn_layers": [2]}
KIMI_LINEAR = {key: tiny.BASE[key] for key in _SHARED_KEYS.split()} | {
    "model_type": "kimi_linear",
    "num_hidden_layers": 3,
    "linear_attn_config": _KDA,
    "q_lora_rank": None,
    "mla_use_nope": True,
    "num_experts": 12,
    "num_experts_per_token": 4,
    "num_shared_experts": 1,
    "num_expert_group": 1,
    "topk_group": 1,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "routed_scaling_factor": 2.446,
    "rms_norm_eps": 1e-5,
    "model_max_length": 16384,
    "bos_token_id": 256,
    "pad_token_id": 256,
}
KIMI_K3 = KIMI_LINEAR | {
    "linear_attn_config": _KDA | {"gate_lower_bound": -5.0, "use_full_rank_gate": True},
    "q_lora_rank": 27,
    "num_shared_experts": 2,
    "moe_intermediate_size": 32,
    "hidden_act": "situ",
    "activation_situ_beta": 1.0,  # low enough to matter
    "activation_situ_linear_beta": 2.0,
    "attn_res_block_size": 2,
    "routed_expert_hidden_size": 32,
    "latent_moe_use_norm": True,
    "mla_use_output_gate": True,
}
_GLM_KEYS = """q_lora_rank index_n_heads index_head_dim index_topk n_routed_experts num_experts_per_tok
    max_position_embeddings num_nextn_predict_layers"""
GLM5_NEXT = {key: tiny.BASE[key] for key in f"{_SHARED_KEYS} {_GLM_KEYS}".split()} | {
    "model_type": "glm5_next_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "deepseek_sparse_attention", "linear_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "linear_attn_config": _KDA | {"gate_lower_bound": -5.0, "kda_layers": [0, 2], "full_attn_layers": [1]},
    "qk_rope_head_dim": 0,
    "index_kpool": 4,
    "swiglu_limit": 1.0,  # low enough to matter
    "pad_token_id": 256,
}
_GLM_VISION = {"depth": 1, "num_heads": 2} | dict.fromkeys(
    ("hidden_size", "intermediate_size", "out_hidden_size", "projection_intermediate_size"), 8
)
MXFP4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "config_groups": {"all": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 4, "group_size": 32}}},
    "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*", "re:.*lm_head.*"],
}


def _transformers_logprobs(path, tokens):
    from tests.support.oracle import oracle, token_logprobs

    return token_logprobs(oracle(path), tokens)


def _k3_logprobs(path, tokens):
    from tests.support.plain_kimi_k3 import token_logprobs

    return token_logprobs(path, tokens)


def _glm_logprobs(path, tokens):
    from tests.support.glm5_next_oracle import token_logprobs

    return token_logprobs(path, tokens)


class Variant(NamedTuple):
    text_config: dict
    token_logprobs: Callable = _transformers_logprobs  # the judge: takes a checkpoint's path, and the tokens
    wrapper: dict | None = None  # the outer config of a multimodal checkpoint
    name_in_file: Callable = lambda name: name
    rates_shape: Callable = lambda kda: (kda.num_heads,)  # of `A_log`

    def config(self, **changes):
        text_config = self.text_config | changes
        return self.wrapper | {"text_config": text_config} if self.wrapper else text_config


VARIANTS = {
    "kimi linear": Variant(KIMI_LINEAR, rates_shape=lambda kda: (1, 1, kda.num_heads, 1)),
    "kimi k3": Variant(
        KIMI_K3,
        token_logprobs=_k3_logprobs,
        wrapper={"model_type": "kimi_k3", "architectures": ["KimiK3ForConditionalGeneration"]},
        name_in_file=lambda name: f"language_model.{name}",
        rates_shape=lambda kda: (kda.head_dim,),
    ),
    "glm 5.3 flash": Variant(
        GLM5_NEXT,
        token_logprobs=_glm_logprobs,
        wrapper={
            "model_type": "glm5_next",
            "architectures": ["Glm5NextForConditionalGeneration"],
            "vision_config": _GLM_VISION,
        },
        name_in_file=lambda name: name.replace("model.", "model.language_model."),
    ),
}


def random_tensor(name, shape, seed):
    """Some channels of a state forget within a token, and others last for hundreds."""
    tensor = tiny.random_tensor(name, shape, seed)
    if name.endswith("A_log"):
        return tensor / tensor.abs().max()
    if name.endswith("dt_bias"):
        return 20 * tensor - 4
    if name.endswith(("_base", "_scale", "_ape")):  # the streams' gates and the indexer's pool
        return tensor / tensor.std()
    if name.endswith("w2.weight"):  # as small as a `down_proj`
        return tensor / 20
    if "routed_expert_" in name and len(shape) == 2:  # the way in is a `down_proj`, and the way out an `up_proj`
        return tensor * (20 if "down_proj" in name else 0.05)
    return tensor


def write_checkpoint(folder, variant, seed=0, edit=lambda tensors: tensors, **changes):
    """`edit` takes the tensors under the text model's own names, and returns those to save."""
    folder.mkdir(parents=True, exist_ok=True)
    own = VARIANTS[variant]
    raw = own.config(**changes)
    (folder / "config.json").write_text(json.dumps(raw))
    config = parse_config(raw)
    tensors = {
        name: random_tensor(name, own.rates_shape(config.kda) if name.endswith("A_log") else shape, seed)
        for name, shape in config.tensor_shapes.items()
    }
    stored = {own.name_in_file(name): tensor for name, tensor in edit(tensors).items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    tiny.write_tokenizer(folder)
    return str(folder)


def write_mxfp4_twins(write):
    """Returns two checkpoints of K3. The second has random MXFP4 experts, and the first has them unpacked.

    `write(name, **changes)` writes one. compressed-tensors does the unpacking.
    """
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    packed = {}

    def unpack_experts(tensors):
        generator = torch.Generator().manual_seed(0)
        for name in [name for name in tensors if ".experts." in name]:
            outputs, inputs = tensors[name].shape
            pairs = torch.randint(256, (outputs, inputs // 2), generator=generator, dtype=torch.uint8)
            exponents = torch.randint(121, 124, (outputs, inputs // 32), generator=generator, dtype=torch.uint8)
            packed.update({f"{name}_packed": pairs, f"{name}_scale": exponents})
            values = unpack_fp4_from_uint8(pairs, outputs, inputs, torch.float32)
            tensors[name] = values * (2.0 ** (exponents - 127.0)).repeat_interleave(32, 1)
        return tensors

    def pack_experts(tensors):
        return {name: tensor for name, tensor in tensors.items() if ".experts." not in name} | packed

    return write("plain", edit=unpack_experts), write("packed", edit=pack_experts, quantization_config=MXFP4_EXPERTS)


def drafter(variant, checkpoints):
    """Returns the flags with which a variant drafts: none if it has an MTP layer."""
    has_mtp = parse_config(VARIANTS[variant].config()).has_mtp
    return {} if has_mtp else {"speculative_draft_model_path": checkpoints["small"]}
