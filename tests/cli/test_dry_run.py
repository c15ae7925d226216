"""The shipped deployments, sized from the real models' configs."""

import re

import pytest
from transformers import DeepseekV32Config, GlmMoeDsaConfig

from gpu_checks.geometries import V4, write_config
from kvbaton.engine.models.registry import parse_config
from tests.support import ROOT
from tests.support.sizing import sizes

FP8 = {"num_nextn_predict_layers": 1, "quantization_config": {"quant_method": "fp8"}, "dtype": "bfloat16"}
CONFIGS = {
    "deepseek-v3.2": DeepseekV32Config().to_dict() | FP8,
    "glm-5": GlmMoeDsaConfig().to_dict() | FP8,
    "deepseek-v4-pro": V4["V4-Pro"],
}


def sizes_of(folder, name, file, *flags):
    model = write_config(CONFIGS[name], folder)
    return sizes(f"--config={ROOT}/configs/{name}-{file}.yaml", f"--model-path={model}", *flags)


@pytest.mark.parametrize(("name", "total"), [("deepseek-v3.2", 685), ("glm-5", 754)])
def test_the_tensor_parallel_deployments_fit(tmp_path, name, total):
    """`total` is the published number of parameters, in billions, with the MTP layer."""
    figures, raw = sizes_of(tmp_path, name, "8p8d"), CONFIGS[name]
    layers = raw["num_hidden_layers"] + 1
    assert total / 8 < figures["weights per rank"] < 1.1 * total / 8
    assert figures["bytes per token"] == layers * (656 + 132) + 4 * raw["hidden_size"] / 64
    assert figures["link speed"] == pytest.approx(figures["bytes per token"] * 8e4 / 1e9, abs=0.01)
    assert figures["pool capacity"] > raw["max_position_embeddings"]


@pytest.mark.parametrize("card", ["h100", "h200"])
@pytest.mark.parametrize("name", CONFIGS)
def test_each_worker_that_a_config_names_has_room_for_a_whole_context_in_each_group(tmp_path, name, card):
    text = (ROOT / "configs" / f"{name}-{card}.yaml").read_text()
    prefill, decode = (
        sizes_of(tmp_path, name, card, *flags.split()) for flags in re.findall(r"worker --config FILE (.*)", text)
    )
    context = parse_config(CONFIGS[name]).max_position_embeddings
    assert prefill["pool capacity"] >= context and decode["pool capacity"] / decode["ranks"] >= context


def test_data_parallel_attention_triples_the_pool_of_eight_h200s_and_hands_off_one_copy(tmp_path):
    tensor = sizes_of(tmp_path, "deepseek-v3.2", "8p8d")
    data = sizes_of(tmp_path, "deepseek-v3.2", "8p8d", "--dp-size=8", "--enable-dp-attention")
    assert data["ranks"] == tensor["ranks"] == 8
    assert data["pool capacity"] >= 3 * tensor["pool capacity"] > 3 * 595_000
    assert data["hand-off"] == data["bytes per token"] == tensor["hand-off"] / 8
