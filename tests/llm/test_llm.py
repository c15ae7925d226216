"""`from kvbaton import LLM`, against the HTTP server."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from kvbaton import LLM, SamplingParams
from tests.support import tiny
from tests.support.deploy import WORKER

CHAT = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def llm(checkpoints):
    return LLM(checkpoints["deepseek"], **WORKER)


def sampled_logprobs(output):
    return [row[token].logprob for row, token in zip(output.logprobs, output.token_ids, strict=True)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"n": 3, "temperature": 0.7, "top_p": 0.9, "max_tokens": 40, "logprobs_mode": "processed_logprobs"},
        {"stop": list("aeiou"), "max_tokens": 200, "ignore_eos": True},
        {"structured_outputs": {"regex": "[a-c]{5}"}},
    ],
)
def test_generate_has_the_servers_defaults_and_bits(llm, pair, settings):
    settings = settings | {"seed": 9, "logprobs": 2}
    prompts = ["Once upon a time", tiny.prompt(50)]
    for prompt, reply in zip(prompts, llm.generate(prompts, SamplingParams(**settings)), strict=True):
        served = pair.complete(settings | {"prompt": prompt, "return_token_ids": True})
        assert reply.system_fingerprint == served["system_fingerprint"]
        for ours, theirs in zip(reply.outputs, served["choices"], strict=True):
            assert (ours.text, ours.finish_reason) == (theirs["text"], theirs["finish_reason"])
            assert (reply.prompt_token_ids, ours.token_ids) == (theirs["prompt_token_ids"], theirs["token_ids"])
            assert sampled_logprobs(ours) == theirs["logprobs"]["token_logprobs"]


def test_chat_has_them_too(llm, pair, capsys):
    tools = [{"type": "function", "function": {"name": "now", "strict": True}}]
    for more in {}, {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}:
        (reply,) = llm.chat(CHAT, SamplingParams(seed=3, max_tokens=150), **more)
        served = pair.complete({"messages": CHAT, "seed": 3, "max_tokens": 150} | more, "/v1/chat/completions")
        message = served["choices"][0]["message"]
        assert reply.outputs[0].text == (message["content"] or "")
        assert reply.outputs[0].tool_calls == [call["function"] for call in message.get("tool_calls", [])]
    assert reply.outputs[0].tool_calls and "1/1" in capsys.readouterr().err


def test_scoring_gives_the_sampled_logprobs_and_computes_the_prompt_once(llm):
    prompt = tiny.prompt(1000)
    (reply,) = llm.generate(np.array(prompt), SamplingParams(n=4, seed=1, logprobs=0, cache_salt="another cache"))
    scores = llm.score(prompt, [output.token_ids for output in reply.outputs])
    assert [score.logprobs for score in scores] == [sampled_logprobs(output) for output in reply.outputs]
    assert sum(1000 - score.num_cached_tokens for score in scores) <= 1000 + 3 * 8
    (text,) = llm.score("one", " two")
    assert len(text.logprobs) == 4 and text.total_logprob < 0


@pytest.mark.parametrize("in_place", [False, True])
def test_an_update_gives_a_fresh_models_bits_and_keeps_the_drafts(tmp_path, in_place):
    def answer(llm):
        (reply,) = llm.generate([tiny.prompt(30)], SamplingParams(seed=1, logprobs=0, return_routed_experts=True))
        assert reply.outputs[0].routed_experts.shape == (29 + len(reply.outputs[0].token_ids), 3, 4)
        return reply.outputs[0].logprobs, reply.outputs[0].routed_experts.tolist()

    options = WORKER | {"enable_return_routed_experts": True}
    llm = LLM(tiny.write_checkpoint(tmp_path, "deepseek"), update_weights_in_place=in_place, **options)
    first = answer(llm)
    with pytest.raises(ValueError, match="neither a folder"):
        llm.update_weights(tmp_path / "missing")
    assert answer(llm) == first
    for seed in 1, 2:
        assert llm.update_weights(tiny.save_as_a_trainer(tmp_path, seed), f"v{seed}")
        assert answer(llm) == answer(LLM(tmp_path, **options)) != first
    assert llm.generate("a")[0].weight_version == "v2"
    assert llm.update_weights(tmp_path) is False


def test_an_update_may_follow_dummy_weights(checkpoints, tmp_path, llm):
    started = LLM(checkpoints["deepseek"], load_format="dummy", **WORKER)
    started.update_weights(tiny.save_as_a_trainer(tmp_path, 0))
    params = SamplingParams(seed=1, logprobs=1)
    assert started.generate("a", params)[0].outputs == llm.generate("a", params)[0].outputs


def test_mistakes_are_named(llm, checkpoints):
    with pytest.raises(ValueError, match="prompt 1: max_tokens: This model's maximum context"):
        llm.generate(["a", "b"], [SamplingParams(), SamplingParams(max_tokens=9999)])
    with pytest.raises(ValueError, match=r"structured_outputs\.regex"):
        llm.generate("a", SamplingParams(structured_outputs={"regex": "("}))
    for flags, cause in ({"page_sise": 4}, "did you mean --page-size"), ({"port": 1}, "port is for `kvbaton serve`"):
        with pytest.raises(ValueError, match=cause):
            LLM(checkpoints["deepseek"], **flags)


def test_a_seed_for_the_model_repeats_a_run_whose_requests_have_none(checkpoints):
    def run(seed):
        llm = LLM(checkpoints["deepseek"], seed=seed, **WORKER)
        replies = llm.generate(["a", "a"], SamplingParams(temperature=3)) + llm.chat(CHAT, SamplingParams(max_tokens=9))
        return [tuple(reply.outputs[0].token_ids) for reply in replies]

    first = run(0)
    assert run(0) == first and len({*first, *run(1)}) == 6


def test_each_output_has_the_seed_that_repeats_it(llm):
    *_, last = llm.generate("a", SamplingParams(n=3, temperature=3))[0].outputs
    assert llm.generate("a", SamplingParams(seed=last.seed, temperature=3))[0].outputs == [replace(last, index=0)]


def test_fields_are_honoured_or_refused_as_over_http(llm):
    with pytest.raises(ValueError, match=r"structured_outputs\.regexp"):
        llm.generate("a", SamplingParams(structured_outputs={"regexp": "a"}))
    with pytest.raises(ValueError, match="use_beam_search: is not supported"):
        llm.generate("a", replace(SamplingParams(use_beam_search=True), seed=1))
    with pytest.raises(ValueError, match="multi_modal_data: is not supported"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": "cat.png"}})
    with pytest.raises(ValueError, match="chat_template: is not supported"):
        llm.chat(CHAT, chat_template="{{ 1 }}")
    with pytest.raises(TypeError, match="temprature"):
        llm.generate("a", SamplingParams(temprature=0))
    params = SamplingParams(truncate_prompt_tokens=40, use_beam_search=False, detokenize=False)
    prompts = [{"prompt_token_ids": tiny.prompt(50), "cache_salt": salt} for salt in "aba"]
    replies = [llm.generate(prompt, params, lora_request=None)[0] for prompt in prompts]
    assert [reply.num_cached_tokens for reply in replies] == [0, 0, 32]
    assert replies[0].prompt_token_ids == tiny.prompt(50)[-40:]


def test_an_interrupt_leaves_it_usable(llm, monkeypatch):
    def interrupt(sequences):
        raise KeyboardInterrupt

    params = SamplingParams(seed=1)
    before = llm.generate("a", params)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._engine.runner, "step", interrupt)
        llm.generate(["b", "c"], params)
    assert llm.generate("a", params) == before


def test_importing_the_package_imports_nothing_heavy():
    code = "import kvbaton, json, sys; print(json.dumps(list(sys.modules)))"
    modules = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert not {"torch", "numpy", "pydantic"} & set(modules)
