"""A GGUF file of each family against the safetensors checkpoint that has its dequantized weights."""

import json
from pathlib import Path

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.checkpoint.loader import WeightLoader
from kvbaton.engine.distributed.group import TensorParallelGroup
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.kernels.reference import ReferenceOps
from tests.kernels.backends import needs_triton
from tests.support import tiny, tiny_gguf

SLOW = pytest.mark.slow
SCORED = [(tiny.prompt(150), SequenceParams(max_tokens=0, prompt_logprobs=0))]


def dequantized_weights(checkpoint):
    """Returns the weights under the names and in the shapes of a safetensors checkpoint."""
    loader = WeightLoader(checkpoint, ReferenceOps(), "float32", None, TensorParallelGroup())
    weights = {name: loader.read(name) for name in checkpoint.config.tensors}
    for name in [name for name in weights if "k_b_proj" in name]:
        by_head = (checkpoint.config.num_attention_heads, -1)
        keys, values = (weights.pop(each).unflatten(0, by_head) for each in (name, name.replace("k_b", "v_b")))
        weights[name.replace("k_b", "kv_b")] = torch.cat([keys.mT, values], dim=1).flatten(0, 1)
    return weights


def assert_same_model(path, folder):
    ours, source = (open_checkpoint(each, parse_config) for each in (path, folder))
    assert ours.config.fingerprint_values() | {"dtype": "float32"} == source.config.fingerprint_values()
    assert (ours.eos_token_ids, ours.config.notices) == ((tiny.EOS,), ())
    found, expected = dequantized_weights(ours), load_file(Path(folder, "model.safetensors"))
    assert found.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(found[name].float(), expected[name].float())] == []


def logprobs(path, scored=SCORED, **options):
    engine = tiny.engine(path, dtype="float32", page_size=128, **options)
    return torch.tensor([logprob.value for logprob in engine.generate(scored)[0].logprobs])


@pytest.mark.parametrize("variant", tiny_gguf.FAMILIES)
def test_its_config_and_weights_are_the_sources(converted, variant):
    model, path = converted(variant)
    assert {stored.type for stored in model.tensors.values()} >= set(tiny_gguf.QUANTIZED)
    assert_same_model(path, model.dequantized)


@pytest.mark.parametrize(
    "variant", ["v4", *(pytest.param(each, marks=SLOW) for each in ("v2 lite", "glm flash", "glm"))]
)
def test_its_logprobs_differ_only_by_the_rounding_of_activations(converted, variant):
    model, path = converted(variant)
    errors = (logprobs(path) - logprobs(model.dequantized)).abs()
    assert 0 < errors.median() < 0.05


@needs_triton
@pytest.mark.parametrize("variant", ["glm flash", pytest.param("v4", marks=SLOW)])
def test_the_triton_backend_multiplies_its_dequantized_weights(converted, monkeypatch, variant):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    model, path = converted(variant)
    scored = [(tiny.prompt(4), SCORED[0][1])]
    ours = logprobs(path, scored, kernel_backend="triton", speculative_algorithm="none")
    torch.testing.assert_close(ours, logprobs(model.dequantized, scored, kernel_backend="reference"), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{"legacy": True}, {"fused": True}, {"fused": True, "types": [Type.NVFP4]}, {"types": [Type.F16, Type.BF16]}],
    ids=str,
)
def test_each_layout_that_converters_have_written_is_read(tmp_path, options):
    model = tiny_gguf.convert(tmp_path / "source", "v3", num_hidden_layers=2, **options)
    assert_same_model(model.write(tmp_path / "tiny.gguf"), model.dequantized)


def test_a_file_without_a_head_has_a_tied_one(tmp_path):
    model = tiny_gguf.convert(tmp_path / "source", "kimi", num_hidden_layers=2, tie_word_embeddings=True)
    path = model.write(tmp_path / "tiny.gguf")
    assert_same_model(path, model.dequantized)


@pytest.mark.parametrize("variant", ["deepseek", pytest.param("v4", marks=SLOW)])
def test_an_unquantized_file_gives_the_sources_bits(tmp_path, variant):
    model = tiny_gguf.convert(tmp_path / "source", variant, types=[Type.F32])
    request = [(tiny.prompt(140), SequenceParams(max_tokens=20, logprobs=3, prompt_logprobs=3))]
    paths = (model.write(tmp_path / "tiny.gguf"), model.dequantized)
    (ours,), (source,) = (tiny.engine(path, page_size=128).generate(request) for path in paths)
    assert (ours.tokens, ours.logprobs, ours.drafts) == (source.tokens, source.logprobs, source.drafts)
    assert ours.counts.accepted_tokens > 0


def test_v4s_mtp_layer_comes_from_the_file_beside_it_that_suits_it(editable, tmp_path):
    model = editable("v4")
    path = model.write(tmp_path / "tiny-Q8_0.gguf")
    (tmp_path / "mtp-tiny-Q8_0.gguf").rename(tmp_path / "mtp-other-name.gguf")
    editable("glm").write(tmp_path / "mtp-tiny-Q8_1.gguf")
    (tmp_path / "mtp-tiny-Q8_2.gguf").write_bytes(b"GGUF")
    checkpoint = open_checkpoint(path, parse_config)
    assert checkpoint.config.has_mtp
    another_model, cut, taken = checkpoint.file_notices
    assert "for another model" in another_model and "cut short" in cut and "from mtp-other-name.gguf" in taken

    (tmp_path / "mtp-other-name.gguf").unlink()
    assert not open_checkpoint(path, parse_config).config.has_mtp


def test_a_promised_mtp_layer_that_is_not_there_costs_no_other_layer(editable, tmp_path):
    model = editable("v4")
    model.mtp_tensors = {}
    for num_blocks in 4, 5:
        model.metadata |= {"deepseek4.block_count": num_blocks, "deepseek4.nextn_predict_layers": 1}
        config = open_checkpoint(model.write(tmp_path / "tiny.gguf"), parse_config).config
        assert (config.num_hidden_layers, config.has_mtp) == (4, False)


def test_glms_mtp_layer_may_be_in_a_file_of_its_own_too(editable, tmp_path):
    model = editable()
    model.mtp_tensors = {name: model.tensors.pop(name) for name in list(model.tensors) if name.startswith("blk.3.")}
    model.metadata["deepseek2.block_count"] = 3
    del model.metadata["deepseek2.nextn_predict_layers"]
    assert_same_model(model.write(tmp_path / "tiny.gguf"), model.dequantized)


@pytest.mark.parametrize(
    ("variant", "sizes", "lacking", "expected"),
    [
        ("v3", {"num_hidden_layers": 61, "n_routed_experts": 256}, "expert_group", {"n_group": 8, "topk_group": 4}),
        ("v2", {"num_hidden_layers": 60, "n_routed_experts": 160}, "expert_group", {"n_group": 8, "topk_group": 3}),
        ("v3", {}, "expert_group", {"n_group": 1, "topk_group": 1}),
        ("kimi", {"n_routed_experts": 384}, "yarn_beta", {"beta_fast": 1, "beta_slow": 1}),
        (
            "glm",
            {"num_hidden_layers": 11, "indexer_types": ["full"] * 11, "max_position_embeddings": 1 << 20},
            "indexer.types",
            {"has_indexer": tuple(layer in (0, 1, 2, 6, 10, 11) for layer in range(12))},
        ),
        ("glm", {"indexer_types": ["full"] * 3}, "indexer.types", {"has_indexer": (True,) * 4}),
    ],
    ids=["V3", "V2", "an unknown model", "Kimi K2", "GLM-5.2", "GLM-5"],
)
def test_what_an_old_file_lacks_is_assumed_for_the_published_models(tmp_path, variant, sizes, lacking, expected):
    metadata = tiny_gguf.metadata_of(variant, **sizes)
    old = {key: value for key, value in metadata.items() if lacking not in key}
    assert old != metadata
    container = tiny_gguf.open_skeleton(tmp_path / "old.gguf", old, has_router_bias=variant != "v2")
    config = parse_config(container.raw_config)
    values = config.fingerprint_values() | config.rope
    assert {key: values[key] for key in expected} == expected
    _, notices = container.fetch_tensors(config)
    is_published = "n_routed_experts" in sizes or "max_position_embeddings" in sizes
    assert ["are assumed" in notice for notice in notices] == [True] * is_published


def test_a_config_beside_the_file_overrides_it_unless_it_is_another_models(editable, tmp_path):
    model = editable("v3")
    path = model.write(tmp_path / "tiny.gguf")
    source = json.loads(Path(model.dequantized, "config.json").read_text())
    del source["rope_scaling"]
    changes = {"n_group": 2, "rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}
    stale = {"quantization_config": {"quant_method": "bitsandbytes"}, "dtype": "float16"}
    for beside in changes, source | changes | stale, {"model_type": "kimi_k25", "text_config": source | changes}:
        (tmp_path / "config.json").write_text(json.dumps(beside))
        checkpoint = open_checkpoint(path, parse_config)
        config = checkpoint.config
        assert (config.n_group, config.dtype) == (2, "bfloat16")
        assert (config.rope["rope_type"], config.rope["rope_theta"]) == ("default", 5.0)
        assert "overrides the GGUF file's n_group" in checkpoint.file_notices[0]

    (tmp_path / "config.json").write_text(json.dumps(source | changes | {"hidden_size": 64}))
    checkpoint = open_checkpoint(path, parse_config)
    assert checkpoint.config.n_group == 4 and "is ignored, because its hidden_size is 64" in checkpoint.file_notices[0]
