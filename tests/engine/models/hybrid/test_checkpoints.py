"""The families with recurrent layers against their judges, and their configs, spellings and refusals."""

import json
import math
from dataclasses import fields, replace

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from gpu_checks import geometries
from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.refusals import InputError
from tests.support import ROOT, tiny, tiny_hybrid
from tests.support.oracle import oracle
from tests.support.sizing import sizes

every_family = pytest.mark.parametrize("variant", tiny_hybrid.VARIANTS)
KDA = tiny_hybrid.KIMI_LINEAR["linear_attn_config"]


def scored(path, length=40, max_tokens=10, **options):
    """Returns a prompt with its answer, and the logprob of each token but the first."""
    prompt = tiny.prompt(length)
    params = SequenceParams(max_tokens, temperature=1, logprobs=0, prompt_logprobs=0)
    (answer,) = tiny.engine(path, **{"page_size": 16} | options).generate([(prompt, params)])
    return prompt + answer.tokens, [logprob.value for logprob in answer.logprobs]


@pytest.mark.parametrize(
    "options",
    [{"kernel_backend": "cpu"}, {"kernel_backend": "reference"}, {"tp_slices": 2}],
    ids=["cpu", "reference", "two slices"],
)
@every_family
def test_logprobs_match_the_judges(checkpoints, variant, options):
    tokens, logprobs = scored(checkpoints[variant], chunked_prefill_size=23, **options)
    expected = tiny_hybrid.VARIANTS[variant].token_logprobs(checkpoints[variant], tokens)
    assert logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("cache_dtype", ["bfloat16", "fp8_e4m3", "int8"])
@every_family
def test_a_narrow_cache_stays_close(checkpoints, variant, cache_dtype):
    narrow, wide = (scored(checkpoints[variant], 60, 0, kv_cache_dtype=each)[1] for each in (cache_dtype, "float32"))
    assert 0 < (torch.tensor(narrow) - torch.tensor(wide)).abs().median() < 0.03


@pytest.mark.parametrize("cache_dtype", ["float32", "fp8_e4m3", "int8"])
def test_mla_with_no_rope_channels(tmp_path, cache_dtype):
    """Its twin has such channels, and they are all zero."""
    heads, nope, rope = (tiny.BASE[key] for key in ("num_attention_heads", "qk_nope_head_dim", "qk_rope_head_dim"))
    query, down = (f"model.layers.1.self_attn.{module}.weight" for module in ("q_proj", "kv_a_proj_with_mqa"))
    saved = {}

    def add_zero_channels(_):
        by_head = saved[query].unflatten(0, (heads, nope)) * ((nope + rope) / nope) ** 0.5
        padded = {query: by_head, down: saved[down]}
        return saved | {name: torch.nn.functional.pad(x, (0, 0, 0, rope)).flatten(0, -2) for name, x in padded.items()}

    path = tiny_hybrid.write_checkpoint(
        tmp_path / "none", "kimi linear", edit=lambda tensors: saved.update(tensors) or tensors, qk_rope_head_dim=0
    )
    twin = tiny_hybrid.write_checkpoint(tmp_path / "zeros", "kimi linear", edit=add_zero_channels)
    ours, theirs = (scored(each, 40, 0, kv_cache_dtype=cache_dtype)[1] for each in (path, twin))
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_a_checkpoint_that_transformers_saves_gives_the_same_bits(checkpoints, tmp_path):
    """It has other keys in its config, and names the dense MLP as it names an MoE block."""
    oracle(checkpoints["kimi linear"]).save_pretrained(tmp_path)
    assert EngineConfig(EngineOptions(str(tmp_path))).model.notices == ()
    assert scored(str(tmp_path)) == scored(checkpoints["kimi linear"])


def test_the_full_kimi_linear_has_the_tensors_that_transformers_saves():
    theirs = transformers.KimiLinearConfig(num_local_experts=4, num_experts_per_tok=2)
    with torch.device("meta"):
        model = transformers.KimiLinearForCausalLM(theirs)
    saved = {name: tuple(tensor.shape) for name, tensor in revert_weight_conversion(model, model.state_dict()).items()}
    ours = parse_config(json.loads(theirs.to_json_string(use_diff=False)), saved.keys()).tensors
    assert saved.keys() == ours.keys()
    assert [name for name, spec in ours.items() if saved[name] not in (spec.shape, *spec.other_shapes)] == []


def test_mxfp4_experts_are_read_as_compressed_tensors_reads_them(tmp_path):
    plain, path = tiny_hybrid.write_mxfp4_twins(
        lambda name, **more: tiny_hybrid.write_checkpoint(
            tmp_path / name, "kimi k3", routed_expert_hidden_size=64, **more
        )
    )
    tokens, logprobs = scored(path)
    assert logprobs == pytest.approx(tiny_hybrid.VARIANTS["kimi k3"].token_logprobs(plain, tokens), abs=1e-4)
    real, dummy = (open_checkpoint(path, parse_config, dummy) for dummy in (False, True))
    assert real.formats == dummy.formats and {each.name for each in real.formats.values()} == {"float", "MXFP4"}


@every_family
def test_every_setting_is_in_the_fingerprint(variant):
    config = parse_config(tiny_hybrid.VARIANTS[variant].config())
    follow_from_tensor_names = ("notices", "split_kv_up_layers", "has_folded_weights", "dense_module")
    for holder in (lambda config: config, lambda config: config.kda):
        for field in fields(holder(config)):
            if field.name not in ("kda", *follow_from_tensor_names):
                changed = replace(config, kda=replace(config.kda))
                object.__setattr__(holder(changed), field.name, 12345)
                assert changed.fingerprint_values() != config.fingerprint_values(), field.name


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("kimi k3", {"dsa_config": {"index_topk": 2048}}, "dsa_config is set"),
        ("kimi k3", {"latent_moe_use_norm": False}, "latent_moe_use_norm is False"),
        ("kimi k3", {"attn_res_block_size": None}, "attn_res_block_size is missing"),
        ("kimi linear", {"attn_res_block_size": 12}, "attn_res_block_size is 12"),
        ("kimi linear", {"mla_use_nope": False}, "mla_use_nope is False"),
        ("kimi linear", {"num_nextn_predict_layers": 1}, "num_nextn_predict_layers is 1"),
        ("kimi linear", {"linear_attn_config": None}, "linear_attn_config: num_heads is missing"),
        ("kimi linear", {"linear_attn_config": [1]}, r"linear_attn_config is \[1\]"),
        ("kimi linear", {"linear_attn_config": KDA | {"short_conv_kernel_size": 3}}, "short_conv_kernel_size is 3"),
        ("kimi linear", {"linear_attn_config": KDA | {"gate_lower_bound": 5}}, "gate_lower_bound is 5"),
        ("kimi linear", {"linear_attn_config": KDA | {"allow_neg_eigval": True}}, "allow_neg_eigval is True"),
        ("kimi linear", {"linear_attn_config": KDA | {"kda_layers": [0, 2]}}, "kda_layers must have those of 1 to 3"),
        ("kimi linear", {"linear_attn_config": KDA | {"full_attn_layers": None}}, "full_attn_layers are both missing"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_its_key(variant, changes, message):
    with pytest.raises(InputError, match=message):
        parse_config(tiny_hybrid.VARIANTS[variant].config(**changes))


@every_family
def test_what_the_state_cannot_support_is_refused_at_start(checkpoints, variant):
    path = checkpoints[variant]
    with pytest.raises(InputError, match=r"--page-size 8 .* this model; (11 or more work|multiples of 4 from 12 do)"):
        EngineConfig(EngineOptions(path, page_size=8))
    with pytest.raises(InputError, match="--speculative-num-steps 8 is past this model's limit of 7"):
        EngineConfig(EngineOptions(path, speculative_algorithm="ngram", speculative_num_steps="8"))
    with pytest.raises(InputError, match=r"cannot take back a rejected draft; use .* ngram"):
        EngineConfig(EngineOptions(checkpoints["small"], speculative_draft_model_path=path))
    with pytest.raises(InputError, match=r"--tp-size 4 does not divide this model; these do: 1, 2$"):
        EngineConfig(EngineOptions(path, tp_size=4))


@every_family
def test_each_rank_holds_only_its_own_heads_state(checkpoints, variant):
    whole, halves = (EngineConfig(EngineOptions(checkpoints[variant], tp_slices=2, tp_size=size)) for size in (1, 2))
    assert whole.layout.offsets == halves.layout.offsets
    states = {field.name: offset for field, offset in halves.layout.offsets.items() if ".state." in field.name}
    for rank in range(2):
        held = halves.layout.bytes_of(halves.stages[0], rank)
        assert {name[-1] for name, offset in states.items() if offset in held} == {str(rank)}


@pytest.mark.parametrize(
    ("raw", "billions", "token_bytes"),
    [(geometries.KIMI_LINEAR, 49, 20_068), pytest.param(geometries.KIMI_K3, 2779, 89_769, marks=pytest.mark.slow)],
    ids=["Kimi Linear", "Kimi K3"],
)
def test_a_dry_run_gives_the_full_model_the_bytes_a_token_that_the_manual_has(tmp_path, raw, billions, token_bytes):
    figures = sizes(geometries.write_config(raw, tmp_path), "--device-memory=4000")
    assert figures["bytes per token"] == token_bytes
    assert f"| {token_bytes:,} |" in (ROOT / "docs/reference/models.md").read_text()
    assert round(sum(map(math.prod, parse_config(raw).tensor_shapes.values())) / 1e9) == billions
