"""DSpark's own rules. `deepseek_v4/test_paths.py` sends it down every path, with the other V4 checkpoints."""

import json
from pathlib import Path

import pytest
import torch

from gpu_checks.geometries import write_config
from kvbaton import LLM, SamplingParams
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.engine.test_weight_updates import update
from tests.support import tiny, tiny_dspark, tiny_v4
from tests.support.deploy import WORKER
from tests.support.plain_dspark import PlainDsparkV4, PlainDsparkV41

DSPARK = tiny_v4.VARIANTS["v4 dspark"]
# The drafter's window is 11 tokens, and its ring 19. Pages have 8, 16 or 64 tokens.
EDGES = [2, *range(8, 14), *range(16, 22), *range(31, 35)]


def make_engine(path, **options):
    return tiny.engine(path, **{"page_size": 16, "speculative_num_steps": "5"} | options)


def first_draft_logits(engine, prompt, monkeypatch, max_tokens=6):
    """Returns the logits of the first step's drafts."""
    with monkeypatch.context() as patch:
        seen = tiny_dspark.watch_draft_logits(engine, patch)
        (answer,) = engine.generate([(prompt, SequenceParams(max_tokens))])
    return torch.cat(seen[: len(answer.drafts[0])])


def outcome(engine):
    (answer,) = engine.generate([(tiny.prompt(30), SequenceParams(20, temperature=1, logprobs=1))])
    return answer.tokens, answer.logprobs, answer.drafts


def without(tensors, prefix):
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}


@pytest.mark.parametrize(
    ("variant", "reference", "options"),
    [
        ("v4 dspark", PlainDsparkV4, {"page_size": 8}),
        ("v41 dspark", PlainDsparkV41, {"page_size": 4}),
        ("v41 dspark", PlainDsparkV41, {"tp_slices": 2, "kernel_backend": "reference"}),
    ],
)
def test_every_steps_draft_logits_match_the_plain_reference(checkpoints, monkeypatch, variant, reference, options):
    """The contexts run from one token to past the window and the ring, so later steps read what drafts have passed."""
    plain, engine = reference(checkpoints[variant]), make_engine(checkpoints[variant], **options)
    seen, prompt = tiny_dspark.watch_draft_logits(engine, monkeypatch), tiny.prompt(2)
    (answer,) = engine.generate([(prompt, SequenceParams(max_tokens=30))])
    assert 0 < answer.counts.accepted_tokens < answer.counts.drafted_tokens
    num_done = 0
    for drafts in filter(None, answer.drafts):
        expected = plain.draft_logits(prompt + answer.tokens[:num_done])[: len(drafts)]
        torch.testing.assert_close(torch.cat([seen.pop(0) for _ in drafts]).double(), expected, atol=1e-4, rtol=0)
        assert drafts == expected.argmax(1).tolist()
        while drafts and drafts.pop(0) == answer.tokens[num_done]:
            num_done += 1
        num_done += 1
    assert not seen


@pytest.mark.parametrize(("variant", "cache_dtype"), [("v4 dspark", "int8"), ("v41 dspark", "float32")])
def test_the_bits_of_a_drafts_logits_depend_only_on_the_tokens(checkpoints, monkeypatch, variant, cache_dtype):
    """Equal drafts could hide a small error. The depth, the chunks, the page size and a prefix hit all differ here."""
    path = checkpoints[variant]
    deep = make_engine(path, kv_cache_dtype=cache_dtype, page_size=64)
    shallow = make_engine(
        path, kv_cache_dtype=cache_dtype, speculative_num_steps="2", page_size=8, chunked_prefill_size=3
    )
    for prompt in map(tiny.prompt, EDGES):
        expected = first_draft_logits(deep, prompt, monkeypatch)
        assert len(expected) == 5 and expected.isfinite().all()
        for _ in ("cold", "warm"):
            assert torch.equal(first_draft_logits(shallow, prompt, monkeypatch), expected[:2])


def test_a_block_may_pass_the_last_page_and_the_context(checkpoints, monkeypatch):
    """The pool has two pages, and the block's last three rows lie past them."""
    prompt = tiny.prompt(30)
    tight = make_engine(checkpoints["v4 dspark"], max_total_tokens=32)
    expected = first_draft_logits(make_engine(checkpoints["v4 dspark"]), prompt, monkeypatch)
    assert torch.equal(first_draft_logits(tight, prompt, monkeypatch, max_tokens=2), expected[:1])


def test_drafting_writes_no_byte_of_any_page(checkpoints, monkeypatch):
    engine = make_engine(checkpoints["v4 dspark"])
    drafter, pool, changed = engine.runner.newest.drafter, engine.runner.pool.data, []
    draft = drafter.draft

    def checked(parts):
        before = pool.clone()
        drafts = draft(parts)
        changed.append(not torch.equal(pool, before))
        return drafts

    monkeypatch.setattr(drafter, "draft", checked)
    engine.generate([(tiny.prompt(length), SequenceParams(8)) for length in EDGES])
    assert changed and not any(changed)


def test_auto_takes_dspark_and_does_not_take_it_for_mtp(checkpoints):
    """vLLM #52165. Its layers have the MTP layer's prefix and most of its tensors, and the config claims one."""
    for load_format in "auto", "dummy":
        config = EngineConfig(EngineOptions(checkpoints["v4 dspark"], load_format=load_format))
        assert (config.speculative_algorithm, config.max_drafts, config.model.has_mtp) == ("dspark", 5, False)


@pytest.mark.parametrize(
    ("variant", "options", "message"),
    [
        ("v4 dspark", {"speculative_algorithm": "mtp"}, "has no MTP layer; its own drafter is dspark"),
        ("v4", {"speculative_algorithm": "dspark"}, "has no DSpark layers; its own drafter is mtp"),
        ("v4 dspark", {"speculative_algorithm": "dspark", "no_draft_layers": True}, "--no-draft-layers leaves out"),
        ("v4 dspark", {"speculative_num_steps": "6"}, "--speculative-num-steps 6 is past the dspark_block_size of 5"),
        ("v4 dspark", {"speculative_num_steps": "7", "speculative_algorithm": "ngram"}, "this model's limit of 6"),
    ],
)
def test_flags_that_do_not_suit_the_drafter_are_refused(checkpoints, variant, options, message):
    with pytest.raises(ValueError, match=message):
        EngineConfig(EngineOptions(checkpoints[variant], **options))


def test_ranks_must_suit_the_draft_layers_fewer_experts_too(checkpoints):
    with pytest.raises(ValueError, match="--dp-size 7 leaves a rank without experts; at this --tp-size, 1 to 6 work"):
        EngineConfig(EngineOptions(checkpoints["v41 dspark"], dp_size=7))
    assert EngineConfig(EngineOptions(checkpoints["v41 dspark"], dp_size=7, no_draft_layers=True))


def test_a_block_may_be_longer_than_the_rings_can_verify(tmp_path):
    options = {"model_path": write_config(tiny_v4.HUB | DSPARK | {"dspark_block_size": 8}, tmp_path)}
    assert EngineConfig(EngineOptions(**options, load_format="dummy")).max_drafts == 6
    with pytest.raises(ValueError, match="7 is past this model's limit of 6"):
        EngineConfig(EngineOptions(**options, load_format="dummy", speculative_num_steps="7"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dspark_block_size": 0}, "dspark_block_size is 0"),
        ({"dspark_markov_rank": None}, "dspark_markov_rank is missing"),
        ({"dspark_noise_token_id": tiny.VOCABULARY}, "dspark_noise_token_id is 263, .* from 0 to 262"),
        ({"dspark_target_layer_ids": [1, 4]}, r"dspark_target_layer_ids is \[1, 4\], .* layers below 4"),
        ({"dspark_target_layer_ids": [2, 1]}, "ascending order"),
        ({"dspark_target_layer_ids": "1"}, "dspark_target_layer_ids is '1'"),
        ({"dspark_num_experts_per_tok": 9}, "dspark_num_experts_per_tok is 9"),
    ],
)
def test_a_bad_key_is_refused_by_name_unless_the_layers_are_left_out(tmp_path, changes, message):
    options = {"model_path": write_config(tiny_v4.HUB | DSPARK | changes, tmp_path), "load_format": "dummy"}
    with pytest.raises(ValueError, match=f"{message}.*--no-draft-layers"):
        EngineConfig(EngineOptions(**options))
    assert EngineConfig(EngineOptions(**options, no_draft_layers=True)).model.drafter is None


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("mtp.0.main_proj.weight", None, "lacks the tensor {}"),
        ("mtp.0.main_proj.weight", torch.zeros(52, 104), r"{} is \[52, 104\], but its config says \[52, 156\]"),
        ("mtp.1.attn.wkv.weight", None, "lacks the tensor {}"),
        ("mtp.2.hc_head_fn", None, "lacks the tensor {}"),
        ("mtp.2.markov_head.markov_w2.weight", torch.zeros(56, 263), r"{} is \[56, 263\]"),
    ],
)
def test_a_bad_tensor_is_refused_by_name_unless_the_layers_are_left_out(tmp_path, name, tensor, message):
    def edit(tensors):
        return without(tensors, name) | ({} if tensor is None else {name: tensor})

    path = tiny_v4.write_checkpoint(tmp_path, edit, **DSPARK)
    with pytest.raises(ValueError, match=message.format(name)):
        EngineConfig(EngineOptions(path))
    assert EngineConfig(EngineOptions(path, no_draft_layers=True)).speculative_algorithm == "none"


def test_layers_that_the_config_does_not_describe_are_left_out_with_a_notice(tmp_path):
    path = tiny_v4.write_checkpoint(tmp_path, **DSPARK)
    raw = json.loads(Path(path, "config.json").read_text())
    model = EngineConfig(EngineOptions(write_config(without(raw, "dspark_"), tmp_path))).model
    assert model.drafter is None and "no dspark_ keys" in model.notices[0]


def test_other_taps_give_other_pages_and_so_another_fingerprint(checkpoints, tmp_path):
    """The tensors are the same."""
    other = tiny_v4.write_checkpoint(tmp_path, **DSPARK | {"dspark_target_layer_ids": [0, 2, 3]})
    ours, theirs = (make_engine(path).runner.first_fingerprint for path in (checkpoints["v4 dspark"], other))
    assert [key for key in ours if ours[key] != theirs[key]] == ["config"]


@pytest.mark.parametrize("in_place", [False, True])
def test_an_update_keeps_the_old_draft_layers_unless_it_brings_its_own(checkpoints, tmp_path, in_place):
    def with_new_layer(tensors):
        return tensors | {"layers.3.attn.wo_b.weight": -tensors["layers.3.attn.wo_b.weight"]}

    def with_new_taps(tensors):
        return tensors | {"mtp.0.main_proj.weight": -tensors["mtp.0.main_proj.weight"]}

    engine = make_engine(checkpoints["v4 dspark"])
    before = outcome(engine)
    saved = tiny_v4.write_checkpoint(tmp_path / "saved", lambda each: without(with_new_layer(each), "mtp."), **DSPARK)
    whole = make_engine(tiny_v4.write_checkpoint(tmp_path / "whole", with_new_layer, **DSPARK))
    assert update(engine, saved, in_place)
    assert outcome(engine) == outcome(whole) != before
    assert engine.runner.newest.fingerprint == whole.runner.newest.fingerprint

    assert update(engine, tiny_v4.write_checkpoint(tmp_path / "drafter", with_new_taps, **DSPARK), in_place)
    after = outcome(engine)
    assert after[:2] == before[:2] and after[2] != before[2]


def test_llm_keeps_drafting_after_a_trainer_has_saved_over_its_checkpoint(tmp_path):
    """The trainer's files have no draft layers, so `LLM` falls back on its own copy of them."""

    def trained(tensors):
        return without(tensors, "mtp.") | {"norm.weight": 2 * tensors["norm.weight"]}

    def answer(llm):
        (reply,) = llm.generate([tiny.prompt(30)], SamplingParams(seed=1, logprobs=0))
        return reply.outputs

    llm = LLM(tiny_v4.write_checkpoint(tmp_path, **DSPARK), **WORKER)
    before = answer(llm)
    assert llm.update_weights(tiny_v4.write_checkpoint(tmp_path, trained, **DSPARK))
    assert answer(llm) == answer(LLM(tmp_path, no_draft_layers=True, **WORKER)) != before
    assert outcome(llm._engine)[2][0]
