"""Every family refuses the keys that would change its arithmetic, and a quantization scheme is known from configs."""

import pytest
from transformers import AutoConfig

from kvbaton.engine.checkpoint.text_model import text_config
from kvbaton.engine.models.registry import FAMILIES, parse_config
from tests.support import tiny, tiny_hybrid, tiny_v4, tiny_v41
from tests.support.sizing import sizes

CONFIGS = {variant["model_type"]: tiny.BASE | variant for variant in tiny.VARIANTS.values()}
CONFIGS["deepseek_v4"] = tiny_v4.HUB
CONFIGS["deepseek_v41"] = tiny_v41.HUB
for hybrid in (text_config(variant.config()) for variant in tiny_hybrid.VARIANTS.values()):
    CONFIGS[hybrid["model_type"]] = hybrid
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
W4A8_EXPERTS = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"layers.0.ffn.experts": {"quant_algo": "W4A8"}}}


def with_rope(**settings):
    return {"rope_parameters": None, "rope_scaling": tiny.YARN | settings}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50.0"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30.0"),
        ({"use_qk_norm": True}, "use_qk_norm is True"),
        ({"residual_multiplier": 0.22}, "residual_multiplier is 0.22"),
        ({"is_causal": False}, "is_causal is False"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"topk_method": "sparsemixer"}, "topk_method is 'sparsemixer'"),
        (with_rope(llama_4_scaling_beta=0.1), "llama_4_scaling_beta is 0.1"),
        (with_rope(partial_rotary_factor=0.5), "partial_rotary_factor is 0.5"),
        (with_rope() | {"rope_parameters": {"rope_theta": 7.0}}, "rope_theta of 7.0 would be lost"),
    ],
)
def test_every_family_refuses_a_key_that_would_change_its_arithmetic(family, changes, message):
    with pytest.raises(ValueError, match=message):
        parse_config(CONFIGS[family] | changes)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_neutral_values_and_logs_only_an_unknown_key(family):
    neutral = CONFIGS[family] | {"attn_logit_softcapping": None, "use_qk_norm": False, "residual_multiplier": 1.0}
    assert parse_config(neutral).notices == ()
    (notice,) = parse_config(neutral | {"made_by_some_tool": True}).notices
    assert "['made_by_some_tool']" in notice


def test_every_key_that_transformers_saves_for_v4_is_known(tmp_path):
    saved = AutoConfig.from_pretrained(tiny.edit_config(tmp_path, **tiny_v4.HUB)).to_dict()
    assert parse_config(saved).notices == ()


@pytest.mark.parametrize(
    ("settings", "modelopt", "message"),
    [
        (None, {"quant_algo": "NVFP4", "group_size": 32}, r"hf_quant_config\.json: group_size is 32"),
        (None, {"quant_algo": "FP8"}, r"hf_quant_config\.json: quant_algo is 'FP8'"),
        (BLOCK_FP8, W4A8_EXPERTS, r"hf_quant_config\.json: quant_algo is 'W4A8'"),
        (None, "NVFP4", r"hf_quant_config\.json is malformed"),
        (BLOCK_FP8 | {"moe_quant_algo": "W4A8"}, None, "quantization_config: moe_quant_algo is 'W4A8'"),
        (BLOCK_FP8 | W4A8_EXPERTS, None, "quantization_config: quant_algo is 'W4A8'"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, None, "weight_block_size is missing"),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, None, "weight_block_size is missing"),
    ],
)
def test_a_dry_run_refuses_a_quantization_scheme_from_the_configs(tmp_path, settings, modelopt, message):
    tiny.edit_config(tmp_path, **tiny_v4.HUB, quantization_config=BLOCK_FP8)
    assert sizes(str(tmp_path))["ranks"] == 1
    tiny.edit_config(tmp_path, quantization_config=settings)
    if modelopt:
        tiny.edit_config(tmp_path, "hf_quant_config.json", quantization=modelopt)
    with pytest.raises(ValueError, match=message):
        sizes(str(tmp_path))
