"""DeepSeek-V4's weights as they are published, and what is refused."""

import re
from dataclasses import fields, replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from gpu_checks.geometries import V4, write_config
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.kernels.quantization import FP8
from tests.support import ROOT, tiny, tiny_v4
from tests.support.sizing import sizes

SCORED = SequenceParams(max_tokens=4, temperature=1, logprobs=1, prompt_logprobs=1)
# Several blocks, with partial ones of FP8. A group's rows of `wo_a` end inside a block.
WIDE = tiny_v4.SHORT | {"hidden_size": 160, "moe_intermediate_size": 64, "q_lora_rank": 140, "o_lora_rank": 70}
WIDE |= {"num_hidden_layers": 2, "compress_ratios": [4, 128, 0], "num_hash_layers": 1}
E8M0 = torch.float8_e8m0fnu


def quantized(tensors):
    """As published, and in float32 with the same values. transformers widens the MXFP4."""
    narrow, wide, generator = dict(tensors), dict(tensors), torch.Generator().manual_seed(0)
    for name, weight in tensors.items():
        scale_name = name.replace(".weight", ".scale")
        if ".experts." in name:
            pairs = torch.randint(256, (len(weight), weight.shape[1] // 32, 16), generator=generator).byte()
            exponents = torch.randint(119, 123, pairs.shape[:2], generator=generator).byte()
            narrow[name], narrow[scale_name] = pairs.flatten(1).view(torch.int8), exponents.view(E8M0)
            wide[name] = convert_moe_packed_tensors(pairs[None], exponents[None])[0].T.float().contiguous()
        elif re.search(r"(attn\.w[a-z_]+|indexer\.wq_b|shared_experts\.w\d|[eh]_proj)\.weight", name):
            scales = 2.0 ** torch.randint(-7, -4, [-(-size // 128) for size in weight.shape], generator=generator)
            each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
            narrow[name], narrow[scale_name] = (weight / each).to(FP8), scales.to(E8M0)
            wide[name] = narrow[name].float() * each
    return narrow, wide


def scored(engine):
    (answer,) = engine.generate([(tiny.prompt(20), SCORED)])
    return answer.tokens, answer.logprobs, answer.drafts


@pytest.mark.parametrize("options", [{}, {"tp_slices": 2}, {"kernel_backend": "reference"}], ids=str)
def test_fp8_and_fp4_stay_narrow_and_give_the_bits_of_their_float32_twin(tmp_path, options):
    paths = (tiny_v4.write_checkpoint(tmp_path / str(n), lambda t, n=n: quantized(t)[n], **WIDE) for n in (0, 1))
    narrow, wide = (tiny.engine(path, page_size=16, speculative_num_steps="1", **options) for path in paths)
    assert scored(narrow) == scored(wide)
    for layer in narrow.runner.newest.model.layers[0], narrow.runner.newest.model.mtp.layer:
        for matrix in layer.attention.down, layer.attention.heads.shards[0].out_down:
            assert tiny.packed_values(matrix).dtype == FP8
        experts = [tiny.packed_values(shard.stack.gate_up) for shard in layer.mlp.shards.shards]
        assert sum(values.nbytes for values in experts) <= 8 * 2 * 64 * 160 * 17 / 32


def test_an_expert_that_is_wider_than_the_others_widens_its_stack(tmp_path):
    def mixed(tensors):
        narrow, wide = quantized(tensors)
        return narrow | {"layers.1.ffn.experts.3.w1.weight": wide["layers.1.ffn.experts.3.w1.weight"]}

    edits = {"mixed": mixed, "wide": lambda tensors: quantized(tensors)[1]}
    paths = [tiny_v4.write_checkpoint(tmp_path / name, edit, **WIDE) for name, edit in edits.items()]
    assert scored(tiny.engine(paths[0], page_size=16)) == scored(tiny.engine(paths[1], page_size=16))


def test_dummy_weights_follow_the_config(tmp_path):
    raw = tiny_v4.HUB | WIDE | {"expert_dtype": "fp4", "quantization_config": {"quant_method": "fp8"}}
    engine = tiny.engine(write_config(raw, tmp_path), load_format="dummy", page_size=16)
    assert engine.runner.newest.model.layers[0].mlp.shards.shards[0].stack.down.data.dtype == torch.int32
    assert all(-20 < logprob.value < 0 for logprob in scored(engine)[1])


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("layers.0.attn.indexer.compressor.ape", None, "lacks the tensor {}"),
        ("mtp.0.enorm.weight", None, "lacks the tensor {}"),
        ("layers.1.attn.compressor.ape", torch.zeros(4, 32), r"{} is \[4, 32\], but its config says \[16, 32\]"),
        ("layers.0.ffn.gate.tid2eid", torch.zeros(263, 3), "{} is stored as F32"),
        ("layers.0.ffn.gate.tid2eid", torch.full((263, 3), 8), "{} has a value outside 0 to 7"),
        ("layers.0.ffn.gate.tid2eid", torch.full((263, 3), -1), "{} has a value outside 0 to 7"),
        ("layers.0.ffn.experts.2.w2.scale", None, "the scales of layers.0.ffn.experts.2.w2.weight"),
        ("layers.0.ffn.experts.2.w2.scale", torch.ones(160, 4).to(E8M0), "{} is .* blocks of 1 x 32"),
        ("layers.0.ffn.experts.2.w2.weight", torch.zeros(160, 64, dtype=torch.int8), "{} is .* MXFP4"),
        ("layers.0.attn.wq_a.scale", torch.ones(1, 1).to(E8M0), "{} is .* blocks of 128 x 128"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_refused_by_name(tmp_path, name, tensor, message):
    def edit(tensors):
        return {key: value for key, value in (quantized(tensors)[0] | {name: tensor}).items() if value is not None}

    with pytest.raises(ValueError, match=message.format(name)):
        tiny.engine(tiny_v4.write_checkpoint(tmp_path, edit, **WIDE), page_size=16)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"page_size": 16}, "--page-size 16 is not a multiple of 128"),
        ({}, {"page_size": 2000}, "--page-size 2000 is not a multiple of 128"),
        ({}, {"speculative_num_steps": "7"}, "--speculative-num-steps 7 is past this model's limit of 6"),
        ({}, {"tp_size": 4}, "--tp-size 4 does not divide this model; these do: 1, 2"),
        ({"compress_ratios": [0, 4]}, {}, "compress_ratios must cover every layer"),
        ({"compress_ratios": [0, 2, 2, 2]}, {}, "compress_ratios has 2"),
        ({"compress_ratios": None}, {}, "compress_ratios is missing"),
        ({"compress_rates": {"heavily_compressed_attention": 0}}, {}, "compress_rates is"),
        ({"scoring_func": "sigmoid"}, {}, "scoring_func is 'sigmoid'"),
        ({"hc_mult": 2}, {}, "hc_mult is 2"),
        ({"o_groups": 3}, {}, "o_groups must divide"),
        ({"swiglu_limit": "10"}, {}, "swiglu_limit is '10'"),
        ({"head_dim": "32", "qk_rope_head_dim": None}, {}, "head_dim is '32'"),
        ({"rope_scaling": {"type": "yarn"}}, {}, "yarn RoPE needs factor"),
    ],
)
def test_a_config_or_a_flag_that_cannot_be_served_is_refused_by_name(tmp_path, changes, options, message):
    with pytest.raises(ValueError, match=message):
        EngineConfig(EngineOptions(write_config(tiny_v4.HUB | changes, tmp_path), load_format="dummy", **options))


def test_a_draft_model_of_this_family_brings_its_limits(checkpoints):
    both = {"model_path": checkpoints["glm"], "speculative_draft_model_path": checkpoints["v4"]}
    assert EngineConfig(EngineOptions(**both)).page_size == 2048
    with pytest.raises(ValueError, match="limit of 6"):
        EngineConfig(EngineOptions(**both, speculative_num_steps="7"))


def test_every_setting_is_in_the_fingerprint():
    config = parse_config(tiny_v4.HUB)
    # RoPE is there by its frequencies.
    for name in {field.name for field in fields(config)} - {"notices", "window_rope", "compress_rope", "dspark"}:
        changed = replace(config)
        object.__setattr__(changed, name, config.layers[1:] if name == "layers" else 12345)
        assert changed.fingerprint_values() != config.fingerprint_values(), name


@pytest.mark.parametrize(("name", "billions"), [("V4-Flash", 284), ("V4-Pro", 1573)])
def test_the_published_models_have_the_tensors_that_transformers_saves(name, billions):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**V4[name] | {"quantization_config": None}))
    hub_names = [
        (r"^model\.", ""),
        ("embed_tokens", "embed"),
        (r"hc_head\.hc", "hc_head"),
        (r"attn\.norm", "attn.kv_norm"),
    ]
    theirs = {}
    for saved, tensor in revert_weight_conversion(model, model.state_dict()).items():
        for old, new in hub_names:  # the few that it does not spell as the hub does
            saved = re.sub(old, new, saved)
        theirs[saved] = tuple(tensor.shape)
    assert parse_config(V4[name]).without_mtp().tensor_shapes == theirs
    assert round(model.num_parameters() / 1e9) == billions


def dry_run_figures(folder, name, *flags):
    return sizes(f"--model-path={write_config(V4[name], folder)}", *flags)


def test_flash_takes_what_its_design_says(tmp_path):
    figures = dry_run_figures(tmp_path, "V4-Flash", "--device-memory=512")
    assert figures["bytes per token"] == 11644 and 155 < figures["weights per rank"] < 165
    assert figures["pool capacity"] >= 1 << 20


@pytest.mark.parametrize(
    ("name", "file", "token_bytes"),
    [("V4-Flash", "deepseek-v4-flash-4p4d", 7395), ("V4-Pro", "deepseek-v4-pro-8p8d", 10611)],
)
def test_the_shipped_deployments_fit(tmp_path, name, file, token_bytes):
    figures = dry_run_figures(tmp_path, name, f"--config={ROOT}/configs/{file}.yaml")
    assert figures["bytes per token"] == token_bytes and figures["pool capacity"] >= 1 << 20


def test_the_default_pool_has_room_for_every_running_request(checkpoints):
    config = EngineConfig(EngineOptions(checkpoints["v4"]))
    assert (config.page_size, config.num_pool_pages(1 << 32)) == (2048, 2 * 64)
