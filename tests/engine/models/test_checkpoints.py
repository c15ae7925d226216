"""Checkpoints as they are published: every key and file that bears on the answer is honoured, or refused by name."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as v32

from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.fingerprint import json_digest
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.support import tiny
from tests.support.oracle import oracle, token_logprobs

TOKENS = tiny.prompt(50)
MTP = "model.layers.3."


def scored(path):
    (answer,) = tiny.engine(path).generate([(TOKENS, SequenceParams(0, prompt_logprobs=0))])
    return [logprob.value for logprob in answer.logprobs]


def answer_of(path):
    (answer,) = tiny.engine(str(path)).generate([(TOKENS, SequenceParams(20, logprobs=1))])
    return answer.logprobs, answer.drafts


def parsed(variant, **changes):
    return parse_config(tiny.BASE | tiny.VARIANTS[variant] | changes)


@pytest.mark.parametrize(
    ("variant", "follows"), [("glm", True), ("glm flash", True), ("deepseek", False), ("kimi", False)]
)
def test_only_glms_latent_norms_take_the_configs_epsilon(tmp_path, variant, follows):
    """An epsilon this large moves every logprob. The index key's norm keeps transformers' in every family."""
    path = tiny.write_checkpoint(tmp_path, variant, rms_norm_eps=0.5)
    model, ours = oracle(path), scored(path)
    assert (ours == pytest.approx(token_logprobs(model, TOKENS), abs=1e-4)) != follows
    for layer in model.model.layers:
        layer.self_attn.q_a_layernorm.variance_epsilon = layer.self_attn.kv_a_layernorm.variance_epsilon = 0.5
    assert (ours == pytest.approx(token_logprobs(model, TOKENS), abs=1e-4)) == follows


@pytest.mark.parametrize(
    "changes",
    [{"indexer_rope_interleave": True}, {"index_topk_pattern": "FSF", "indexer_rope_interleave": True}],
    ids=str,
)
def test_a_deepseek_v32_with_glms_indexer_keys_computes_as_glm_does(tmp_path, changes):
    """transformers reads these keys only for GLM, so that is the oracle."""
    path = tiny.write_checkpoint(tmp_path, "deepseek", rms_norm_eps=1e-6, **changes)
    ours = scored(path)
    as_glm = oracle(tiny.edit_config(path, model_type="glm_moe_dsa"))
    assert ours == pytest.approx(token_logprobs(as_glm, TOKENS), abs=1e-4)
    assert ours == scored(path)


def test_glm_with_deepseeks_indexer_rope_computes_as_deepseek_does(tmp_path):
    path = tiny.write_checkpoint(tmp_path, "glm", rms_norm_eps=1e-6, indexer_types=None, indexer_rope_interleave=False)
    ours = scored(path)
    as_deepseek = oracle(tiny.edit_config(path, model_type="deepseek_v32"))
    assert ours == pytest.approx(token_logprobs(as_deepseek, TOKENS), abs=1e-4)


def test_rope_interleave_is_honoured_beside_an_indexer(tmp_path, monkeypatch):
    path = tiny.write_checkpoint(tmp_path, "deepseek", rope_interleave=False)
    monkeypatch.setattr(v32, "apply_rotary_pos_emb_interleave", v32.apply_rotary_pos_emb)
    assert scored(path) == pytest.approx(token_logprobs(oracle(path), TOKENS), abs=1e-4)


@pytest.mark.parametrize(
    ("variant", "changes", "released", "still_right"),
    [
        ("glm", {}, "af899e246312a1cc", False),
        ("glm", {"rms_norm_eps": 1e-6}, "ceeca8e8ff62ef4e", True),
        ("glm", {"rms_norm_eps": 1e-6, "indexer_rope_interleave": False}, "ceeca8e8ff62ef4e", False),
        ("deepseek", {"rms_norm_eps": 1e-5}, "acbc9bb414c25290", True),
        ("deepseek", {"rope_interleave": False}, "82dec977fbca5c8a", False),
        ("deepseek", {"index_topk_freq": 2}, "82dec977fbca5c8a", False),
        (
            "deepseek",
            {"index_topk_freq": 1, "sliding_window": None, "partial_rotary_factor": 1.0},
            "82dec977fbca5c8a",
            True,
        ),
    ],
)
def test_a_config_keeps_its_released_digest_unless_that_release_ran_it_wrongly(variant, changes, released, still_right):
    """`released` is what e9b7f7f's code gives for that config."""
    assert (json_digest(parsed(variant, **changes).fingerprint_values()) == released) == still_right


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen3_moe"}, "model_type is 'qwen3_moe', not one of"),
        ({"index_topk": 12}, "index_topk is 12, which is not supported for deepseek_v3"),
        ({"sliding_window": 128}, "sliding_window is 128"),
        ({"swiglu_limit": 10.0}, "swiglu_limit is 10.0"),
        ({"is_causal": False}, "is_causal is False"),
        ({"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_scaling": tiny.YARN | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"rope_scaling": tiny.YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta is 0.1"),
        ({"rope_scaling": tiny.YARN | {"mscale": 0.7, "mscale_all_dim": 0}}, "mscale without mscale_all_dim"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}, "rope_theta of 1000000.0 would be lost"),
        ({"layer_types": ["full_attention", "sliding_attention"] * 2}, "layer_types has 'sliding_attention'"),
        ({"mlp_layer_types": ["dense", "hash_moe", "sparse"]}, "mlp_layer_types has 'hash_moe'"),
        ({"mlp_layer_types": ["dense"]}, "mlp_layer_types must cover every layer"),
        ({"num_nextn_predict_layers": -1}, "num_nextn_predict_layers is -1"),
        ({"rope_interleave": "false"}, "rope_interleave is 'false'"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        parsed("v3", **changes)


@pytest.mark.parametrize(
    "changes", [{"topk_method": "noaux_tc"}, {"scoring_func": "sigmoid"}, {"norm_topk_prob": True}]
)
def test_a_deepseek_v2_with_a_later_router_is_refused_by_name(changes):
    with pytest.raises(ValueError, match=f"{min(changes)} is "):
        parsed("v2", **changes)


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_only_an_unknown_key_is_logged(variant):
    assert parsed(variant).notices == ()
    (notice,) = parsed(variant, made_by_some_tool=True).notices
    assert "'made_by_some_tool'" in notice


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"config": {"eos_token_id": None}}, (257,)),
        ({"config": {"eos_token_id": 5}, "generation_config": {"eos_token_id": [6, 7]}}, (6, 7, 5, 257)),
        ({"config": {"eos_token_id": [5, 9999]}, "generation_config": {"eos_token_id": None}}, (5, 257)),
        ({"tokenizer_config": {"eos_token": {"__type": "AddedToken", "content": "<|start|>"}}}, (257, 256)),
        ({"special_tokens_map": {"eos_token": "!"}}, (257, 0)),
        ({"tokenizer_config": {"eos_token": "<|not a token|>"}}, (257,)),
    ],
)
def test_every_file_that_names_an_eos_counts(tmp_path, files, expected):
    path = tiny.write_checkpoint(tmp_path, "small")
    for name, changes in files.items():
        tiny.edit_config(path, f"{name}.json", **changes)
    assert open_checkpoint(path, parse_config).eos_token_ids == expected


def test_an_eos_that_is_no_id_is_refused(tmp_path):
    path = tiny.edit_config(tiny.write_checkpoint(tmp_path, "small"), "generation_config.json", eos_token_id="</s>")
    with pytest.raises(ValueError, match=r"eos_token_id in generation_config\.json is '</s>'"):
        open_checkpoint(path, parse_config)


def test_an_answer_stops_at_the_tokenizers_eos_with_or_without_a_grammar(deploy, tmp_path):
    cluster = deploy(prefill=(), model_path=tiny.write_checkpoint(tmp_path, "small", eos_token_id=256))
    request = {"prompt": "Hi", "logit_bias": {str(tiny.EOS): 100}, "max_tokens": 9, "return_token_ids": True}
    constant = {"type": "json_schema", "json_schema": {"schema": {"const": 1}}}
    for more, length in ({}, 1), ({"response_format": constant}, 2):
        (choice,) = cluster.complete(request | more)["choices"]
        assert (choice["finish_reason"], choice["token_ids"][length - 1 :]) == ("stop", [tiny.EOS])


@pytest.fixture
def mtp_apart(checkpoints, tmp_path):
    """As quantizers write it: the MTP layer is copied into a file of its own, which the index does not list."""
    shutil.copytree(checkpoints["deepseek"], tmp_path, dirs_exist_ok=True)
    tensors = load_file(Path(checkpoints["deepseek"], "model.safetensors"))
    rest = {name: tensor for name, tensor in tensors.items() if not name.startswith(MTP)}
    save_file(rest, tmp_path / "model.safetensors")
    stale = {"model.norm.weight": tensors["model.norm.weight"] * 2}
    save_file({name: tensors[name] for name in tensors.keys() - rest.keys()} | stale, tmp_path / "mtp.safetensors")
    index = {"weight_map": dict.fromkeys(rest, "model.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    return tmp_path


def test_an_mtp_layer_beside_the_index_is_loaded_and_the_index_wins(mtp_apart, checkpoints, caplog):
    (mtp_apart / "cut short.safetensors").write_bytes(b"\xff" * 20)
    assert answer_of(mtp_apart) == answer_of(checkpoints["deepseek"])
    assert "mtp.safetensors is not in the index" in caplog.text
    assert "cut short.safetensors is damaged" in caplog.text


def test_two_such_files_are_refused_and_none_is_logged(mtp_apart, caplog):
    shutil.copy(mtp_apart / "mtp.safetensors", mtp_apart / "mtp-old.safetensors")
    with pytest.raises(ValueError, match=r"is in both .*mtp-old\.safetensors and .*mtp\.safetensors"):
        open_checkpoint(str(mtp_apart), parse_config)
    for file in mtp_apart.glob("mtp*"):
        file.unlink()
    assert not any(answer_of(mtp_apart)[1])
    assert "no file has model.layers.3.*, so there is no MTP layer" in caplog.text


def test_of_two_mtp_layers_the_first_drafts(checkpoints, tmp_path, caplog):
    shutil.copytree(checkpoints["deepseek"], tmp_path, dirs_exist_ok=True)
    tensors = load_file(Path(checkpoints["deepseek"], "model.safetensors"))
    second = {name.replace(MTP, "model.layers.4."): -tensor for name, tensor in tensors.items() if MTP in name}
    save_file(tensors | second, tmp_path / "model.safetensors")
    tiny.edit_config(tmp_path, num_nextn_predict_layers=2, num_mtp_layers=2, mtp_mlp_layer_types=["sparse", "dense"])
    assert answer_of(tmp_path) == answer_of(checkpoints["deepseek"])
    assert "num_nextn_predict_layers is 2, and only the first MTP layer is used" in caplog.text


@pytest.mark.parametrize("variant", tiny.PLAIN_MLA)
def test_each_missing_or_misshapen_tensor_is_refused_by_name(checkpoints, tmp_path, variant):
    shutil.copytree(checkpoints[variant], tmp_path, dirs_exist_ok=True)
    tensors = load_file(Path(checkpoints[variant], "model.safetensors"))
    for name in [name for name in tensors if name.startswith(("model.layers.1.self_attn", "model.layers.1.mlp.gate"))]:
        without = {other: tensor for other, tensor in tensors.items() if other != name}
        for damaged, message in (
            (without, f"lacks the tensor {name}"),
            (without | {name: tensors[name][1:]}, f"{name} is"),
        ):
            save_file(damaged, tmp_path / "model.safetensors")
            with pytest.raises(ValueError, match=message):
                open_checkpoint(str(tmp_path), parse_config)
