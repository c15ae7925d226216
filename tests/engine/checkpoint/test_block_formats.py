"""compressed-tensors' integers, AWQ, GPTQ and NVFP4: their values, their refusals, and models served in them."""

import pytest
import torch
from safetensors.torch import load_file

from kvbaton import LLM, SamplingParams
from kvbaton.engine.checkpoint import reader
from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.checkpoint.loader import WeightLoader
from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.checkpoint.updates import open_update
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.distributed.group import TensorParallelGroup
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.kernels.reference import ReferenceOps
from tests.engine.checkpoint.test_digests import assert_same_digests
from tests.kernels.backends import needs_triton
from tests.support import block_checkpoints as blocks
from tests.support import tiny, tiny_v4
from tests.support.block_checkpoints import AWQ_CONFIG, FORMATS, GPTQ_CONFIG, compressed_config
from tests.support.deploy import WORKER
from tests.support.oracle import oracle, token_logprobs
from tests.support.sizing import sizes

PROMPT = tiny.prompt(24)
MODULE = "model.layers.0.self_attn.o_proj"


def prompt_logprobs(path, prompt=PROMPT, **options):
    engine = tiny.engine(path, speculative_algorithm="none", **options)
    (answer,) = engine.generate([(prompt, SequenceParams(max_tokens=0, prompt_logprobs=0))])
    return torch.tensor([entry.value for entry in answer.logprobs])


def assert_near(logprobs, expected):
    """Rounding the activations costs about 0.01. A token whose experts it changes costs more, hence the median."""
    expected = torch.as_tensor(expected)
    assert (logprobs - expected).abs().median() < 0.05 < expected.std() / 10


def loader_of(path):
    return WeightLoader(open_checkpoint(path, parse_config), ReferenceOps(), "float32", None, TensorParallelGroup())


@pytest.mark.parametrize("name", FORMATS)
def test_every_value_equals_the_librarys_in_any_region(tmp_path, monkeypatch, name):
    monkeypatch.setattr(reader, "_PIECE_WEIGHTS", 1)  # pieces of 32 rows
    narrow, wide = blocks.write_twins(tmp_path, name)
    loader = loader_of(narrow)
    quantized = {
        name: exact for name, exact in load_file(f"{wide}/model.safetensors").items() if loader.is_in_blocks(name)
    }
    assert len(quantized) > 40
    for weight, exact in quantized.items():
        assert torch.equal(loader.read(weight).view(torch.int32), exact.view(torch.int32)), weight
        region = slice(3, len(exact) - 5), slice(7, 50)
        assert torch.equal(loader.read(weight, region), exact[region]), weight


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_a_sharded_model_agrees_with_transformers(tmp_path, name, backend):
    narrow, wide = blocks.write_twins(tmp_path, name, **tiny.NO_MTP)
    assert_near(prompt_logprobs(narrow, kernel_backend=backend, tp_slices=2), token_logprobs(oracle(wide), PROMPT))


def test_a_quantized_embedding_and_an_uneven_head_are_sharded(tmp_path):
    changes = {"vocab_size": tiny.VOCABULARY, "tie_word_embeddings": True, **tiny.NO_MTP}
    narrow, wide = blocks.write_twins(tmp_path, "int4", is_quantized=lambda name: "embed" in name, **changes)
    whole, sharded = (prompt_logprobs(narrow, kernel_backend="reference", tp_slices=n) for n in (1, 2))
    assert whole.tolist() == pytest.approx(token_logprobs(oracle(wide), PROMPT), rel=0.02, abs=0.05)
    assert sharded.tolist() == pytest.approx(whole.tolist(), abs=0.02)


@pytest.mark.parametrize("prefix", ["language_model.model.", "language_model."])
def test_kimi_k25_is_served_as_its_text_model(tmp_path, prefix):
    narrow, wide = blocks.write_twins(tmp_path, "int4", "kimi", is_quantized=lambda name: ".experts." in name)
    blocks.wrap_as_kimi_k25(narrow, prefix)
    assert_near(prompt_logprobs(narrow), token_logprobs(oracle(wide), PROMPT))
    checkpoint = open_checkpoint(narrow, parse_config)
    assert (checkpoint.config.model_type, checkpoint.config.notices) == ("kimi_k2", ())
    assert tiny.EOS in checkpoint.eos_token_ids


def test_nvidias_v4_has_nvfp4_experts_and_says_so_only_in_its_own_file(tmp_path):
    def twins(tensors):
        return blocks.quantize(tensors, blocks.modelopt_nvfp4, lambda name: ".experts." in name and "mtp" not in name)

    changes = tiny_v4.ONE_LAYER | {"hidden_size": 64, "moe_intermediate_size": 32, "num_hash_layers": 1}
    narrow, wide = (tiny_v4.write_checkpoint(tmp_path / str(n), lambda t, n=n: twins(t)[n], **changes) for n in (0, 1))
    layers = {f"layers.0.ffn.experts.{n}.w{m}": {"quant_algo": "NVFP4"} for n in range(8) for m in (1, 2, 3)}
    tiny.edit_config(narrow, "hf_quant_config.json", quantization={"quant_algo": None, "quantized_layers": layers})
    assert open_checkpoint(narrow, parse_config, dummy=True).formats == open_checkpoint(narrow, parse_config).formats
    assert_near(*(prompt_logprobs(path, kernel_backend="reference", page_size=128) for path in (narrow, wide)))


def test_the_digest_covers_what_only_the_config_tells(tmp_path):
    narrow, _ = blocks.write_twins(tmp_path, "gptq")
    assert_same_digests(narrow, dp=2)
    first = loader_of(narrow)
    second = loader_of(tiny.edit_config(narrow, quantization_config=FORMATS["gptq v2"][1]))
    assert not torch.equal(first.read(f"{MODULE}.weight"), second.read(f"{MODULE}.weight"))
    assert first.read_digests != second.read_digests


def test_an_update_may_change_the_format_and_is_refused_for_a_nan_scale(tmp_path):
    served, _ = blocks.write_twins(tmp_path / "served", "awq")
    update, _ = blocks.write_twins(tmp_path / "update", "nvfp4", seed=1)
    engine = tiny.engine(served, kernel_backend="reference")
    checkpoint = engine.runner.config.checkpoints["target"]
    assert engine.update_weights(open_update(checkpoint, WeightSource(update))[0], in_place=True)
    assert engine.runner.newest.fingerprint == tiny.engine(update, kernel_backend="reference").runner.first_fingerprint

    blocks.edit_tensors(update, lambda tensors: tensors | {f"{MODULE}.weight_global_scale": torch.zeros(1)})
    with pytest.raises(ValueError, match=f"{MODULE}.weight has NaN or infinity"):
        engine.update_weights(open_update(checkpoint, WeightSource(update))[0], in_place=True)


def test_llm_keeps_a_packed_mtp_layer_when_a_trainer_overwrites_its_folder(tmp_path):
    def answer(llm):
        (reply,) = llm.generate([PROMPT], SamplingParams(seed=1, logprobs=0), use_tqdm=False)
        return reply.outputs[0].logprobs

    served, _ = blocks.write_twins(tmp_path, "awq")
    llm = LLM(served, kernel_backend="reference", **WORKER)
    tiny.write_checkpoint(tmp_path / "narrow", "v3", seed=1, **blocks.SIZES | tiny.NO_MTP)
    assert llm.update_weights(served)
    assert answer(llm) == answer(LLM(served, kernel_backend="reference", cpu_products="int8", **WORKER))


@pytest.mark.parametrize(
    ("suffix", "tensor", "message"),
    [
        ("g_idx", torch.arange(64, dtype=torch.int32) % 2, f"{MODULE}.weight: its g_idx reorders"),
        ("qzeros", None, f"lacks the tensor {MODULE}.qzeros"),
        ("scales", None, f"lacks the matrix {MODULE}.scales"),
        ("scales", torch.ones(5, 64), "its 5 scales a row fit no supported group size"),
        ("qweight", torch.zeros(6, 64, dtype=torch.int32), r"is \[6, 64\], but its config and GPTQ int4"),
        ("weight", torch.ones(64, 64), "has both"),
    ],
)
def test_a_bad_module_is_refused_by_name(tmp_path, suffix, tensor, message):
    narrow, _ = blocks.write_twins(tmp_path, "gptq", is_quantized=lambda name: MODULE in name)
    changed = {f"{MODULE}.{suffix}": tensor}
    blocks.edit_tensors(narrow, lambda tensors: {n: t for n, t in (tensors | changed).items() if t is not None})
    with pytest.raises(ValueError, match=message):
        loader_of(narrow).read(f"{MODULE}.weight")


def with_weights(**changes):
    settings = compressed_config()
    settings["config_groups"]["group_0"]["weights"] |= changes
    return settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (with_weights(num_bits=3), "num_bits is 3"),
        (with_weights(group_size=24), "group_size is 24"),
        (with_weights(actorder="group"), "actorder is 'group'"),
        (with_weights(strategy="tensor"), "strategy is 'tensor'"),
        (compressed_config("marlin-24"), "format is 'marlin-24'"),
        (compressed_config("mxfp8-quantized"), "format is 'mxfp8-quantized'"),
        (compressed_config("mxfp4-pack-quantized"), "type is 'int'"),
        (compressed_config() | {"ignore": ["re:("]}, "pattern of modules is not valid"),
        (AWQ_CONFIG | {"version": "gemv"}, "version is 'gemv'"),
        (AWQ_CONFIG | {"zero_point": False}, "zero_point is False"),
        (GPTQ_CONFIG | {"desc_act": True}, "desc_act is true"),
        (GPTQ_CONFIG | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ_CONFIG | {"dynamic": {"+:.*down_proj": {"bits": 2}}}, "bits is 2"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "group_size is 32"),
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
    ],
)
def test_other_variants_are_refused_by_name_from_the_config_alone(tmp_path, settings, message):
    path = tiny.edit_config(tmp_path, **tiny.BASE | tiny.VARIANTS["v3"], quantization_config=settings)
    with pytest.raises(ValueError, match=f"quantization_config: .*{message}"):
        open_checkpoint(path, parse_config)


@needs_triton
@pytest.mark.parametrize(
    "name", [name if name == "awq" else pytest.param(name, marks=pytest.mark.slow) for name in FORMATS]
)
def test_a_sharded_model_on_the_triton_backend_agrees_with_transformers(tmp_path, monkeypatch, name):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    one_layer = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_experts_per_tok": 2, **tiny.NO_MTP}
    narrow, wide = blocks.write_twins(tmp_path, name, **one_layer)
    logprobs = prompt_logprobs(narrow, PROMPT[:4], kernel_backend="triton", dtype="float32", tp_slices=2)
    assert logprobs.tolist() == pytest.approx(token_logprobs(oracle(wide), PROMPT[:4]), abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        compressed_config() | {"ignore": ["lm_head", "re:.*self_attn.*"]},
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.layers.*.self_attn*"]},
        AWQ_CONFIG | {"modules_to_not_convert": ["self_attn"]},
        GPTQ_CONFIG | {"dynamic": {"-:.*self_attn": {}}},
    ],
    ids=lambda settings: settings["quant_method"],
)
def test_a_dry_run_and_dummy_weights_follow_the_list_of_skipped_modules(tmp_path, settings):
    raw = tiny.BASE | tiny.VARIANTS["v3"] | blocks.SIZES | {"dtype": "float16", "quantization_config": settings}
    path = tiny.edit_config(tmp_path, **raw)
    assert prompt_logprobs(path, load_format="dummy", kernel_backend="reference").isfinite().all()

    tiny.edit_config(path, hidden_size=8192, intermediate_size=65536, v_head_dim=8192, q_lora_rank=8192)
    config = EngineConfig(EngineOptions(path, load_format="dummy"))
    assert config.dtype == "bfloat16"
    counts = {name: torch.Size(shape).numel() / 1e9 for name, shape in config.model.tensor_shapes.items()}
    in_mlps = sum(count for name, count in counts.items() if ".mlp." in name)
    others = 2 * (sum(counts.values()) - in_mlps)
    assert 0.5 * in_mlps < sizes(path, "--device-memory=100")["weights per rank"] - others < 0.58 * in_mlps
