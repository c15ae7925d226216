"""What GLM-5.3-Flash has beyond the other families with recurrent layers: pooled index keys, and an MTP layer."""

import json
import math
import re
from unittest.mock import patch

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from gpu_checks.geometries import FP8_WEIGHTS, GLM53_FLASH, write_config
from kvbaton.cli.dry_run import config_without_weights
from kvbaton.engine.checkpoint.text_model import text_name
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.models.layers import pooled_indexer
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.sampling.sampler import Sampler
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.refusals import InputError
from kvbaton.server.options import ServerOptions
from tests.engine.models.deepseek_v4.test_paths import ALONE, full_pages, request, visible
from tests.engine.models.hybrid.test_checkpoints import scored
from tests.engine.models.test_fp8 import in_blocks
from tests.support import block_checkpoints as blocks
from tests.support import glm5_next_oracle, tiny, tiny_hybrid

VARIANT = "glm 5.3 flash"
PAGE = 16
GROUP = tiny_hybrid.GLM5_NEXT["index_kpool"]
TOPK = tiny_hybrid.GLM5_NEXT["index_topk"]


@pytest.fixture
def path(checkpoints):
    return checkpoints[VARIANT]


def steps_of(prompt, answer):
    """Yields the tokens before each step's drafts, the drafts, and how many of those were accepted."""
    done = 0
    for drafts in filter(None, answer.drafts):
        pairs = zip(drafts, answer.tokens[done:], strict=False)
        accepted = next((index for index, (draft, token) in enumerate(pairs) if draft != token), len(drafts))
        yield prompt + answer.tokens[:done], drafts, accepted
        done += accepted + 1


def check_draft_logits(path, length, max_tokens, **options):
    seen = []
    process = Sampler.process

    def record(sampler, logits, rows, drafting=False):
        if drafting:
            seen.append(logits.cpu().clone())
        return process(sampler, logits, rows, drafting=drafting)

    prompt = tiny.prompt(length)
    engine = tiny.engine(path, **options)
    with patch.object(Sampler, "process", record):
        (answer,) = engine.generate([(prompt, SequenceParams(max_tokens))])
    judge = glm5_next_oracle.Mtp(path)
    expected = torch.cat([judge.draft_logits(tokens, drafts) for tokens, drafts, _ in steps_of(prompt, answer)])
    torch.testing.assert_close(torch.cat(seen), expected, atol=1e-4, rtol=0)
    return answer.counts


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_logits_of_drafts_match_a_whole_sequence_run(path, backend):
    """The MTP layer's groups are slots 1 to 4, 5 to 8 and so on. A mistake would only lower the acceptance."""
    options = {"page_size": PAGE, "kernel_backend": backend, "speculative_num_steps": "3", "chunked_prefill_size": 7}
    counts = check_draft_logits(path, 2 * PAGE - 6, 14, **options)
    assert 0 < counts.accepted_tokens < counts.drafted_tokens


def test_rejected_drafts_never_enter_a_pooled_key(path):
    """local-inference-lab/vllm #622. Beyond `index_topk`, a wrong key changes which tokens are seen."""
    requests = [request(length, 2 * PAGE) for length in range(TOPK + GROUP, TOPK + 4 * GROUP)]
    plain, drafting = (tiny.engine(path, page_size=PAGE, speculative_num_steps=depth) for depth in ("0", "7"))
    expected, answers = plain.generate(requests), drafting.generate(requests)
    assert visible(answers) == visible(expected) and full_pages(drafting) == full_pages(plain)
    steps = [step for (prompt, _), answer in zip(requests, answers, strict=True) for step in steps_of(prompt, answer)]
    rejected_at = {(len(tokens) + accepted) % GROUP for tokens, drafts, accepted in steps if accepted < len(drafts)}
    assert rejected_at == set(range(GROUP))


def test_that_test_would_notice_too_few_snapshots(path, monkeypatch):
    monkeypatch.setattr(pooled_indexer, "SNAPSHOT_SLOTS", 7)
    with pytest.raises(AssertionError):
        test_rejected_drafts_never_enter_a_pooled_key(path)


@pytest.mark.parametrize("chunk", [1, 2, 3, 5])
def test_a_cut_inside_a_group_changes_no_byte_in_the_sequences_pages_or_outside(path, chunk):
    """vLLM #53906, #57317, #54359 never wrote the pool's tail, or wrote it elsewhere."""
    requests = [request(2 * PAGE + 3, 3)]
    whole = tiny.engine(path, page_size=PAGE, **ALONE)
    cut = tiny.deferring_engine(path, page_size=PAGE, chunked_prefill_size=chunk, rows_multiple=8)
    before = cut.runner.pool.data.clone()
    assert visible(cut.generate(requests)) == visible(whole.generate(requests))
    assert full_pages(cut) == full_pages(whole)
    assert torch.count_nonzero((cut.runner.pool.data != before).any(1)) == 3 + 1  # and the copy of the prompt's end


def test_a_checkpoint_that_transformers_saves_gives_the_same_bits_without_drafts(path, tmp_path):
    glm5_next_oracle.oracle(path).save_pretrained(tmp_path)
    (notice,) = EngineConfig(EngineOptions(str(tmp_path))).model.notices
    assert "no MTP layer" in notice and scored(str(tmp_path)) == scored(path)


def test_the_full_model_has_the_tensors_that_transformers_saves():
    text_config = GLM53_FLASH["text_config"] | {"n_routed_experts": 8, "num_nextn_predict_layers": 0}
    theirs = transformers.Glm5NextConfig(text_config=text_config)
    with torch.device("meta"):
        model = transformers.Glm5NextForConditionalGeneration(theirs)
    saved = revert_weight_conversion(model, model.state_dict())
    shapes = {text_name(name): tuple(tensor.shape) for name, tensor in saved.items() if ".visual." not in name}
    ours = parse_config(json.loads(theirs.to_json_string(use_diff=False)))
    assert (ours.tensor_shapes, ours.notices) == (shapes, ())
    assert ours == parse_config(GLM53_FLASH | {"text_config": text_config})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qk_rope_head_dim": 6}, "qk_rope_head_dim is 6"),
        ({"index_kpool": 5}, "index_kpool is 5, and must be above 1 and divide index_topk"),
        ({"index_kpool_always_select_tail": False}, "index_kpool_always_select_tail is False"),
        ({"indexer_types": ["full", "shared", "full"]}, "indexer_types has 'shared'"),
        ({"mhc": False}, "mhc is False"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_its_key(changes, message):
    with pytest.raises(InputError, match=message):
        parse_config(tiny_hybrid.VARIANTS[VARIANT].config(**changes))


def test_a_page_must_hold_whole_groups(path):
    with pytest.raises(InputError, match="--page-size 18 does not suit this model; multiples of 4 from 12 do"):
        EngineConfig(EngineOptions(path, page_size=18))


def as_fp8(weight):
    values, scales, exact = in_blocks(weight)
    return {"weight": values, "weight_scale_inv": scales}, exact


# The FP8 checkpoint leaves the recurrent layers and the indexer in bfloat16, and NVIDIA's all of the attention.
FP8_MODULES = r"(gate|up|down|q_a|q_b)_proj|kv_a_proj|[13]\.self_attn\.o_proj"
NVFP4_CONFIG = blocks.FORMATS["modelopt nvfp4"][1] | {"ignore": [f"{glm5_next_oracle.PREFIX}layers.*.self_attn*"]}


@pytest.mark.parametrize(
    ("store", "modules", "settings", "tolerance"),
    [
        (as_fp8, FP8_MODULES, FP8_WEIGHTS["quantization_config"], 1e-4),
        pytest.param(blocks.modelopt_nvfp4, "(gate|up|down)_proj", NVFP4_CONFIG, 0.02, marks=pytest.mark.slow),
    ],
    ids=["FP8", "NVFP4"],
)
def test_a_quantized_checkpoint_as_published(tmp_path, store, modules, settings, tolerance):
    """NVFP4's products round their activations too. A dry run expects the formats that the files have."""

    def write(name, twin, **changes):
        def edit(tensors):
            return blocks.quantize(tensors, store, re.compile(modules).search)[twin]

        sizes = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32}
        return tiny_hybrid.write_checkpoint(tmp_path / name, VARIANT, edit=edit, **sizes, **changes)

    narrow, wide = write("narrow", 0, quantization_config=settings), write("wide", 1)
    tokens, logprobs = scored(narrow)
    errors = torch.tensor(logprobs) - torch.tensor(glm5_next_oracle.token_logprobs(wide, tokens))
    assert errors.abs().median() < tolerance
    real, dummy = (
        EngineConfig(EngineOptions(narrow, load_format=each)).checkpoints["target"] for each in ("auto", "dummy")
    )
    assert all(real.formats[name] == dummy.formats[name] for name in real.formats if "kv_b_proj" not in name)


def test_a_dry_run_sizes_the_full_model(tmp_path):
    """Twelve layers have a latent of 512 and a quarter of an index key. A page adds 34 layers' states and rings."""
    config = config_without_weights(
        ServerOptions(write_config(GLM53_FLASH, tmp_path), device="cuda", device_memory=141)
    )
    state = 34 * 64 * (128 * 128 * 4 + 11 * (4 * 128 + 1) * 2 + 4)
    others = 12 * pooled_indexer.SNAPSHOT_SLOTS * 3 * 128 * 4 + 4096 * 4  # the snapshots, and the carry
    assert config.page_size == 4096
    assert config.layout.page_bytes == pytest.approx(4096 * 12 * (512 + 128 // 4) * 2 + state + others, rel=1e-4)
    assert sum(map(math.prod, config.model.tensor_shapes.values())) == pytest.approx(321e9, rel=0.005)
