"""GGUF files of the families with recurrent layers. `tests/llama_cpp/hybrids.py` checks the converter's own."""

import json
import re
import shutil
from pathlib import Path

import gguf
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.checkpoint.text_model import text_name
from kvbaton.engine.models.registry import parse_config
from tests.engine.models.hybrid.test_checkpoints import scored
from tests.support import tiny_gguf, tiny_hybrid

ARCHITECTURES = {"kimi linear": "kimi-linear", "kimi k3": "kimi-k3", "glm 5.3 flash": "glm5-next"}
# llama.cpp has one count of heads for both kinds of layer.
CHANGES = {"num_attention_heads": 2, "num_key_value_heads": 2, "hidden_size": 64}
# The `gguf` package has no names for what K3 adds.
K3_NAMES = {
    "self_attention_res": "attn_res_score",
    "mlp_res": "ffn_res_score",
    "output_attn_res": "output_res_score",
    "routed_expert_down_proj": "ffn_routed_down",
    "routed_expert_norm": "ffn_routed_norm",
    "routed_expert_up_proj": "ffn_routed_up",
}
K3_KEYS = {
    "attn_res.block_size": "attn_res_block_size",
    "expert_latent_length": "routed_expert_hidden_size",
    "activation.situ_beta": "activation_situ_beta",
    "activation.situ_linear_beta": "activation_situ_linear_beta",
}
GLM_KEYS = {
    "attention.indexer.kpool": "index_kpool",
    "hyper_connection.count": "hc_mult",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "hyper_connection.epsilon": "hc_eps",
    "swiglu_clamp_exp": "swiglu_limit",
}
EXPERT_NAMES = {"w1": "ffn_gate_exps", "w3": "ffn_up_exps", "w2": "ffn_down_exps"}


def their_name(name, config):
    layer = re.search(r"layers\.(\d+)\.|$", name)[1]
    module, parameter = name.split(".")[-2:]
    own = (K3_NAMES | EXPERT_NAMES).get(module)
    if parameter.startswith(("hc_", "index_kpool_")):
        own = parameter.replace("index_kpool_compress", "indexer_compressor")
    if module == "g_proj":
        own = "ssm_g" if config.is_recurrent[int(layer)] else "attn_gate"
    if own:
        return f"blk.{layer}.{own}.weight" if layer else f"{own}.weight"
    spelled = name.replace("correction_bias", "correction.bias").replace("dt_bias", "dt_proj.bias")
    architectures = (gguf.MODEL_ARCH.KIMI_LINEAR, gguf.MODEL_ARCH.GLM_DSA)
    maps = (gguf.get_tensor_name_map(each, len(config.has_experts)) for each in architectures)
    return next(filter(None, (names.get_name(spelled, (".weight", ".bias")) for names in maps)))


def convert(source, variant, kind):
    """Matrices whose rows are whole blocks get that type."""
    raw = json.loads(Path(source, "config.json").read_text())
    config = parse_config(raw)
    weights = {text_name(name): tensor for name, tensor in load_file(Path(source, "model.safetensors")).items()}
    for name in list(weights):
        if name.endswith("A_log"):
            weights[name] = -weights[name][: config.kda.num_heads].exp()
        elif "conv1d" in name:
            weights[name] = weights[name][None]
        elif name.endswith("_res_norm.weight"):
            weights[name.replace("_norm", "")] = weights.pop(name) * weights.pop(name.replace("_norm", "_proj"))[0]
    tensors = {}
    for name, tensor in tiny_gguf.as_converted(weights, config)[0].items():
        own_kind = kind if tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 and ".gate." not in name else Type.F32
        tensors[their_name(name, config)] = tiny_gguf.Stored(
            gguf.quantize(tensor.contiguous().numpy(), own_kind), own_kind
        )

    keys = {
        "attention.head_count_kv": [int(not each) for each in config.is_recurrent],
        "kda.head_dim": config.kda.head_dim,
        "kda.gate_lower_bound": config.kda.gate_lower_bound,
        "ssm.conv_kernel": 4,
    } | {theirs: getattr(config, ours, None) for theirs, ours in (K3_KEYS | GLM_KEYS).items()}
    architecture = ARCHITECTURES[variant]
    metadata = tiny_gguf.model_metadata(architecture, raw) | tiny_gguf.vocabulary_metadata("kimi-k2")
    metadata |= {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    metadata.pop("kimi-linear.expert_weights_norm", None)
    return tiny_gguf.Model(metadata, tensors)


@pytest.mark.parametrize("variant", ARCHITECTURES)
def test_an_unquantized_file_is_its_source(tmp_path, variant):
    source = tiny_hybrid.write_checkpoint(tmp_path / "source", variant, **CHANGES)
    path = convert(source, variant, Type.F32).write(tmp_path / "tiny.gguf")
    assert scored(path, max_tokens=0)[1] == pytest.approx(scored(source, max_tokens=0)[1], abs=1e-4)
    expected = open_checkpoint(source, parse_config).config.fingerprint_values()
    assert open_checkpoint(path, parse_config).config.fingerprint_values() == expected

    shutil.copy(Path(source, "config.json"), tmp_path)
    with_its_config = open_checkpoint(path, parse_config)
    assert with_its_config.config.fingerprint_values() == expected
    assert not any("is ignored" in notice for notice in with_its_config.file_notices)


@pytest.mark.parametrize(
    "variant", ["kimi k3", *(pytest.param(each, marks=pytest.mark.slow) for each in ("kimi linear", "glm 5.3 flash"))]
)
def test_a_quantized_file_stays_close_and_has_one_answer(tmp_path, variant):
    source = tiny_hybrid.write_checkpoint(tmp_path / "source", variant, **CHANGES)
    path = convert(source, variant, Type.Q8_0).write(tmp_path / "tiny.gguf")
    tokens, logprobs = scored(path)
    assert scored(path, chunked_prefill_size=3, threads=2) == (tokens, logprobs)
    expected = tiny_hybrid.VARIANTS[variant].token_logprobs(source, tokens)
    errors = sorted(abs(ours - theirs) for ours, theirs in zip(logprobs, expected, strict=True))
    assert 0 < errors[len(errors) // 2] < 0.05
