"""Logits that are not finite fail their own request, after the same tokens on every path, and no other."""

import shutil
from dataclasses import replace
from itertools import chain

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.engine.offline import Answer
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.engine.scheduler.step import NAN_LOGITS_ERROR
from tests.support import tiny

BAD = 260  # in no prompt that `tiny` makes
GREEDY = SequenceParams(max_tokens=12, logprobs=2)
SHUNS_BAD = replace(GREEDY, logit_bias=((BAD, -100.0),))
HEALTHY = [(tiny.prompt(9 + 7 * n), replace(SHUNS_BAD, temperature=n % 2, seed=n)) for n in range(3)]


def damaged(source, folder, token, value=torch.nan, tensor="model.embed_tokens.weight"):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(f"{source}/model.safetensors")
    tensors[tensor][token, 0] = value
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def generate_past_errors(engine, requests):
    """As a worker does, it ends only the sequence that fails. The error becomes its finish reason."""
    answers = {engine.add(prompt, params): Answer(0, None) for prompt, params in requests}
    while engine.scheduler.in_flight or not all(answer.finish_reason for answer in answers.values()):
        for seq, result in engine.step().advanced:
            answers[seq].extend(result)
            if result.error and not answers[seq].tokens:
                answers[seq].logprobs.clear()  # how much of the prompt was scored first depends on the chunks
            answers[seq].finish_reason = result.error or seq.finish_reason
            if answers[seq].finish_reason:
                engine.scheduler.remove(seq)
    return list(answers.values())


def visible(answer):
    return answer.tokens, answer.logprobs, answer.finish_reason


def always_draft(engine, guess):
    """`guess` gives the drafts that follow an answer of some length."""
    engine.runner.newest.drafter.draft = lambda parts: [
        guess(len(part.seq.tokens) - part.seq.prompt_length)[: part.num_drafts] for part in parts
    ]


@pytest.mark.parametrize(
    ("value", "make_engine", "options"),
    [
        (torch.nan, tiny.engine, {}),
        (torch.nan, tiny.deferring_engine, {"chunked_prefill_size": 5}),
        (torch.inf, tiny.engine, {"speculative_algorithm": "ngram"}),
        (torch.nan, tiny.engine, {"kernel_backend": "reference", "speculative_num_steps": "1"}),
    ],
    ids=["plain", "deferred", "ngram", "reference"],
)
def test_a_bad_embedding_fails_only_the_requests_that_meet_it(checkpoints, tmp_path, value, make_engine, options):
    expected = tiny.engine(checkpoints["deepseek"], **options).generate(HEALTHY)
    engine = make_engine(damaged(checkpoints["deepseek"], tmp_path, BAD, value), **options)
    doomed = [
        ([*tiny.prompt(20), BAD], GREEDY),
        ([1, BAD, 2, 3], replace(GREEDY, temperature=1, top_k=5, top_p=0.9, repetition_penalty=1.2, min_tokens=3)),
        ([1, 2, BAD, 3], SequenceParams(max_tokens=0, prompt_logprobs=0)),
    ]
    answers = generate_past_errors(engine, chain(*zip(doomed, HEALTHY, strict=True)))
    assert [visible(answer) for answer in answers[::2]] == [([], [], NAN_LOGITS_ERROR)] * 3
    assert [(visible(a), a.drafts) for a in answers[1::2]] == [(visible(a), a.drafts) for a in expected]
    assert engine.scheduler.allocator.num_held == 0


@pytest.mark.parametrize("value", [torch.inf, -torch.inf])
def test_one_infinite_logit_is_an_error(checkpoints, tmp_path, value):
    engine = tiny.engine(damaged(checkpoints["deepseek"], tmp_path, BAD, value, "lm_head.weight"))
    with pytest.raises(ValueError, match=NAN_LOGITS_ERROR.message):
        engine.generate([([1, 2], GREEDY)])


def test_a_rejected_draft_of_the_bad_token_fails_nothing(checkpoints, tmp_path):
    expected = tiny.engine(checkpoints["deepseek"]).generate(HEALTHY)
    engine = tiny.engine(damaged(checkpoints["deepseek"], tmp_path, BAD))
    always_draft(engine, lambda _: [BAD] * 3)
    assert list(map(visible, engine.generate(HEALTHY))) == list(map(visible, expected))


@pytest.mark.parametrize("make_engine", [tiny.engine, tiny.deferring_engine])
def test_an_accepted_draft_of_the_bad_token_leaves_the_same_tokens_and_carry(checkpoints, tmp_path, make_engine):
    request = (tiny.prompt(9), replace(GREEDY, temperature=2))
    (whole,) = tiny.engine(checkpoints["deepseek"]).generate([request])
    path = damaged(checkpoints["deepseek"], tmp_path, whole.tokens[1])
    carries = []
    for depth in (0, 3):
        engine = make_engine(path, speculative_algorithm="mtp" if depth else "none")
        if depth:
            always_draft(engine, lambda length: whole.tokens[length:])

        def watched(step, runner=engine.runner, collect=engine.runner.collect):
            output = collect(step)
            for part in step.parts:
                # The bad token is now pending, and a retraction would publish this page.
                if part.result.tokens and len(part.seq.tokens) == 11:
                    carries.append(runner.newest.model.mtp.carry[part.seq.pages[1]].clone())
            return output

        engine.runner.collect = watched
        (answer,) = generate_past_errors(engine, [request])
        assert visible(answer) == (whole.tokens[:2], whole.logprobs[:2], NAN_LOGITS_ERROR)
    assert torch.equal(*carries)
