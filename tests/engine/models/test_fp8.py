"""FP8 checkpoints and the FP8 cache, on the CPU."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.kernels.quantization import FP8
from kvbaton.rounding import cdiv
from tests.support import tiny
from tests.support.deploy import body

# Wide enough for several blocks, with partial ones at every edge and in the middle of every joined matrix.
WIDE = {"hidden_size": 150, "q_lora_rank": 140, "kv_lora_rank": 135, "v_head_dim": 40, "moe_intermediate_size": 130}
SCORED = SequenceParams(max_tokens=3, temperature=1, logprobs=1, prompt_logprobs=1)


def in_blocks(weight):
    """e4m3 with a scale for each 128 x 128 block, and the float32 matrix that those stand for."""
    values, exact = torch.empty(weight.shape, dtype=FP8), torch.empty(weight.shape)
    scales = torch.empty([cdiv(size, 128) for size in weight.shape])
    for i in range(scales.shape[0]):
        for j in range(scales.shape[1]):
            block = slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128)
            scales[i, j] = weight[block].abs().max() / 448 * (1 + i + 2 * j)
            values[block] = (weight[block] / scales[i, j]).to(FP8)
            exact[block] = values[block].float() * scales[i, j]
    return values, scales, exact


def write_twins(root, skipped=("embed_tokens", "lm_head", "mlp.gate.", "weights_proj", "eh_proj"), **changes):
    narrow, wide = root / "narrow", root / "wide"
    tiny.write_checkpoint(wide, "deepseek", **WIDE | changes)
    shutil.copytree(wide, narrow)
    exact = {name: tensor.clone() for name, tensor in load_file(wide / "model.safetensors").items()}
    tensors = dict(exact)
    for name, weight in exact.items():
        if weight.ndim == 2 and not any(word in name for word in skipped):
            tensors[name], tensors[f"{name}_scale_inv"], exact[name] = in_blocks(weight)
    save_file(tensors, narrow / "model.safetensors")
    save_file(exact, wide / "model.safetensors", {"format": "pt"})
    return str(narrow), str(wide)


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    return write_twins(tmp_path_factory.mktemp("twins"))


def scored(engine):
    (answer,) = engine.generate([(tiny.prompt(14), SCORED)])
    return answer.tokens, answer.logprobs, answer.drafts


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_an_fp8_checkpoint_gives_the_bits_of_its_float32_twin(twins, backend):
    narrow, wide = (tiny.engine(path, kernel_backend=backend, speculative_num_steps="1") for path in twins)
    assert scored(narrow) == scored(wide)
    layer = narrow.runner.newest.model.layers[1]
    moe = layer.mlp.shards.shards[0].stack
    assert {tiny.packed_values(matrix).dtype for matrix in (layer.attention.down, moe.gate_up, moe.down)} == {FP8}
    assert narrow.runner.newest.fingerprint["weights"] != wide.runner.newest.fingerprint["weights"]


def test_shards_agree_with_the_whole_model_wherever_they_cut_the_blocks(tmp_path):
    """The dense layer is cut at a block's edge, and the shared expert inside a block."""
    narrow, _ = write_twins(tmp_path, intermediate_size=512, moe_intermediate_size=150)
    request = [(tiny.prompt(30), SequenceParams(0, prompt_logprobs=0))]
    whole, sharded = (tiny.engine(narrow, tp_slices=n).generate(request)[0] for n in (1, 2))
    assert [p.value for p in sharded.logprobs] == pytest.approx([p.value for p in whole.logprobs], abs=1e-4)


def test_each_tensor_goes_by_its_own_type(tmp_path):
    narrow, wide = write_twins(tmp_path, skipped=("up_proj", "indexer.wk"))
    assert scored(tiny.engine(narrow)) == scored(tiny.engine(wide))


@pytest.mark.parametrize(("scales", "message"), [(None, "lacks the tensor"), (torch.ones(3, 3), "blocks of 128 x 128")])
def test_missing_or_misshapen_scales_are_refused(twins, tmp_path, scales, message):
    shutil.copytree(twins[0], tmp_path, dirs_exist_ok=True)
    name = "model.layers.0.self_attn.o_proj.weight_scale_inv"
    tensors = load_file(f"{twins[0]}/model.safetensors") | {name: scales}
    save_file({key: value for key, value in tensors.items() if value is not None}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message) as error:
        tiny.engine(str(tmp_path))
    assert name in str(error.value)


def compressed_tensors(**changes):
    weights = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128], "symmetric": True}
    group = {"targets": ["Linear"], "weights": weights | {"dynamic": False, "group_size": None} | changes}
    settings = {"format": "float-quantized", "sparsity_config": {}, "transform_config": {}, "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}} | settings


def test_compressed_tensors_block_scales_are_read_under_their_own_name(twins, tmp_path):
    shutil.copytree(twins[0], tmp_path, dirs_exist_ok=True)
    tensors = load_file(f"{twins[0]}/model.safetensors")
    save_file({name.removesuffix("_inv"): tensor for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    path = tiny.edit_config(tmp_path, quantization_config=compressed_tensors())
    assert scored(tiny.engine(path)) == scored(tiny.engine(twins[1]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (compressed_tensors(strategy="channel", block_structure=None), "strategy is 'channel'"),
        (compressed_tensors(block_structure=[64, 64]), r"block_structure is \[64, 64\]"),
        (compressed_tensors(type="int"), "type is 'int'"),
        (compressed_tensors(type="int", num_bits=4) | {"format": "pack-quantized"}, "strategy is 'block'"),
        (compressed_tensors() | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config is set"),
        (compressed_tensors() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, r"weight_block_size is \[1, 32\]"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt is 'e5m2'"),
        ({"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ({"quant_algo": "INT4_AWQ"}, "INT4_AWQ"),
        ("fp8", "is malformed"),
    ],
)
def test_other_schemes_are_refused_by_name_before_any_weight_is_read(tmp_path, settings, message):
    path = tiny.edit_config(tmp_path, **tiny.BASE | tiny.VARIANTS["deepseek"], quantization_config=settings)
    with pytest.raises(ValueError, match=f"quantization_config.*{message}"):
        open_checkpoint(path, parse_config)


def test_dummy_weights_follow_the_quantization_config(tmp_path):
    raw = tiny.BASE | tiny.VARIANTS["deepseek"] | {"quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(raw))
    engine = tiny.engine(str(tmp_path), load_format="dummy")
    assert engine.runner.newest.model.layers[1].mlp.shards.shards[0].stack.down.data.dtype == FP8
    assert all(-20 < logprob.value < 0 for logprob in scored(engine)[1])


narrow_caches = pytest.mark.parametrize("cache_dtype", ["fp8_e4m3", "int8"])


@narrow_caches
def test_a_narrow_cache_stays_close(twins, cache_dtype):
    request = [(tiny.prompt(60), SequenceParams(max_tokens=0, prompt_logprobs=0))]
    (narrow,), (wide,) = (
        tiny.engine(twins[1], kv_cache_dtype=kind).generate(request) for kind in (cache_dtype, "auto")
    )
    errors = torch.tensor([abs(a.value - b.value) for a, b in zip(narrow.logprobs, wide.logprobs, strict=True)])
    assert 0 < errors.median() < 0.1


@narrow_caches
def test_a_narrow_cache_is_exact_across_chunks_batches_drafts_and_retraction(twins, cache_dtype):
    requests = [
        (tiny.prompt(20 + n), SequenceParams(max_tokens=40, temperature=1, seed=n, logprobs=1)) for n in range(4)
    ]
    plain = tiny.engine(twins[0], kv_cache_dtype=cache_dtype, speculative_algorithm="none", max_running_requests=1)
    pressed = tiny.engine(twins[0], kv_cache_dtype=cache_dtype, chunked_prefill_size=7, max_total_tokens=128)
    expected, answers = plain.generate(requests), pressed.generate(requests)
    assert [(a.tokens, a.logprobs) for a in answers] == [(a.tokens, a.logprobs) for a in expected]
    assert sum(a.counts.retractions for a in answers) > 0
    assert sum(a.counts.accepted_tokens for a in answers) > 0


@narrow_caches
def test_a_narrow_cache_is_exact_handed_off_retracted_and_from_the_store(deploy, references, tmp_path, cache_dtype):
    options = {"kv_cache_dtype": cache_dtype}
    reference, cluster = references(**options), deploy(max_total_tokens=160, hicache_storage=tmp_path, **options)
    cluster.decode.set(step_delay=0.01)
    replies = reference.check(cluster, [body(tiny.prompt(30, n), 80, temperature=0) for n in range(4)])
    assert all(reply["stats"]["transferred_tokens"] >= 29 for reply in replies)
    assert sum(reply["stats"]["retractions"] for reply in replies) > 0
    fresh = deploy(prefill=(), hicache_storage=tmp_path, **options)
    reference.check(fresh, [body(tiny.prompt(30, 0), 20)])
    assert fresh.metric("store_hits_total") == 3
    cluster.prefill.set(damage="target.0.latent_scale")  # this test can fail: the scales do not travel
    requests = [body(40)]
    assert "logprobs" in reference.differences(cluster, requests, cluster.together(requests))
