"""`LLM` on many prompts: replies as they finish, interruptions, bad rows and priorities."""

import math
from itertools import count, islice

import numpy as np
import pytest

from kvbaton import LLM, SamplingParams
from kvbaton.engine.errors import ErrorKind, SequenceError
from tests.support import tiny

OPTIONS = {"page_size": 8, "max_total_tokens": 4096, "threads": 1, "speculative_num_steps": 1}
CHAT = [{"role": "user", "content": "hello"}]
TOO_LONG = "x" * 3000


@pytest.fixture(scope="module")
def llm(checkpoints):
    return LLM(checkpoints["deepseek"], max_running_requests=2, **OPTIONS)


def params(max_tokens=4, **more):
    return SamplingParams(max_tokens=max_tokens, seed=1, ignore_eos=True, logprobs=0, **more)


def outputs(replies):
    return [reply.outputs for reply in sorted(replies, key=lambda reply: reply.index)]


def after_each_step(llm, monkeypatch, change):
    step = llm._engine.step
    monkeypatch.setattr(llm._engine, "step", lambda: change(step()))


def test_replies_come_as_they_finish_with_the_bits_of_a_list(llm):
    each = [params(40), params(2, n=2), params(2)]
    replies = list(llm.iter_generate(["a", "b", "c"], each))
    assert [(reply.index, reply.prompt) for reply in replies] == [(1, "b"), (2, "c"), (0, "a")]
    assert outputs(replies) == outputs(llm.generate((text for text in "abc"), each))
    assert outputs(llm.iter_chat(iter([CHAT]), params())) == outputs(llm.chat(CHAT, params()))


def test_endless_prompts_are_read_as_needed_and_keep_the_batch_full(llm, monkeypatch):
    batch_sizes = []
    after_each_step(llm, monkeypatch, lambda outcome: batch_sizes.append(len(outcome.advanced)) or outcome)
    numbers = count()
    replies = llm.iter_generate(map(str, numbers), params())
    assert len(list(islice(replies, 10))) == 10
    assert next(numbers) <= 10 + 4 and set(batch_sizes) == {2}
    replies.close()
    llm.generate("a", params(1))
    assert not llm._engine.scheduler.running and not llm._engine.scheduler.waiting


def test_other_calls_and_their_interruptions_leave_an_iterators_replies_alone(llm, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    each = [params(2), params(30), params(30)]
    expected = outputs(llm.generate(list("abc"), each))
    replies = llm.iter_generate(list("abc"), each)
    first = next(replies)
    assert llm.score("a", "b")[0].logprobs
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_each_step(llm, patch, interrupt)
        llm.generate("d")
    assert outputs([first, *replies]) == expected


def test_an_update_gives_an_iterators_unfinished_prompts_to_the_new_weights(tmp_path):
    llm = LLM(tiny.write_checkpoint(tmp_path, "deepseek"), **OPTIONS)
    replies = llm.iter_generate(["a", "b"], [params(1), params(20)])
    assert next(replies).weight_version == "default"
    llm.update_weights(tiny.save_as_a_trainer(tmp_path, 1), "v1")
    (late,) = replies
    assert (late.weight_version, late.outputs) == ("v1", llm.generate("b", params(20))[0].outputs)


def test_an_interrupt_loses_no_finished_result(llm, monkeypatch):
    each = [params(60), params(1), params(1), params(60)]
    expected = llm.generate(list("abcd"), each)
    steps = count()

    def interrupt_the_tenth(outcome):
        if next(steps) == 10:
            raise KeyboardInterrupt
        return outcome

    after_each_step(llm, monkeypatch, interrupt_the_tenth)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        llm.generate(list("abcd"), each)
    assert llm.partial_results == expected[1:3] and "partial_results" in interrupt.value.__notes__[0]


def test_an_iterator_yields_what_has_finished_before_it_raises(llm):
    def prompts():
        yield TOO_LONG
        raise KeyboardInterrupt

    replies = llm.iter_generate(prompts())
    assert next(replies).error
    with pytest.raises(KeyboardInterrupt):
        next(replies)


def test_a_long_prompt_gets_an_error_of_its_own(llm, caplog):
    leaves_no_room = "x" * 2046
    good, *bad = llm.generate(["a", TOO_LONG, leaves_no_room], params())
    assert good == llm.generate("a", params())[0]
    for index, reply in enumerate(bad, 1):
        assert reply.error.startswith(f"prompt {index}: ") and reply.error in caplog.text
        assert [output.finish_reason for output in reply.outputs] == ["error"]
    chats = llm.chat([[{"role": "user", "content": TOO_LONG}], CHAT], params())
    assert [bool(reply.error) for reply in chats] == [True, False]
    scores = llm.score("a", [TOO_LONG, "b"])
    assert math.isnan(scores[0].total_logprob) and scores[1].total_logprob < 0
    with pytest.raises(ValueError, match="maximum context length"):
        llm.generate(TOO_LONG)


def test_an_iterator_gives_any_refused_prompt_an_error(llm):
    each = [params(structured_outputs={"regex": regex}) for regex in ("(", "ab")]
    bad, good = llm.iter_generate(["a", "a"], each)
    assert "structured_outputs.regex" in bad.error and good.outputs[0].text == "ab"


def test_a_prompt_that_fails_in_the_engine_fails_alone(llm, monkeypatch):
    def fail_b(outcome):
        for seq, result in outcome.advanced:
            if seq.prompt_length == 2:
                result.error = SequenceError(ErrorKind.NAN_LOGITS, "NaN")
        return outcome

    after_each_step(llm, monkeypatch, fail_b)
    assert [reply.error for reply in llm.generate(["bb", "a"], params(n=2))] == ["prompt 0: NaN", None]
    with pytest.raises(RuntimeError, match="NaN"):
        llm.generate("bb")


def test_a_conversation_is_scored_as_the_start_of_its_answer(llm):
    fields = {"chat_template_kwargs": {"enable_thinking": True}}
    for more in {}, fields:
        answer = llm.chat(CHAT, params(), **more)[0].outputs[0]
        scores = llm.score([CHAT, CHAT], [answer.token_ids, "no"], **more)
        assert scores[0].total_logprob == answer.cumulative_logprob
    assert len(llm.score(CHAT, ["yes", "no"])) == 2
    with pytest.raises(ValueError, match="no continuation"):
        llm.score(CHAT, [{"role": "assistant", "content": "yes"}])


def test_urgent_prompts_finish_first_with_the_same_bits(llm, monkeypatch):
    prompts = ["x" * length for length in range(1, 9)]
    expected = outputs(llm.generate(prompts, params()))
    lengths = []
    after_each_step(llm, monkeypatch, lambda it: lengths.extend(seq.prompt_length for seq, _ in it.advanced) or it)
    assert outputs(llm.generate(prompts, params(), priority=np.array([0] * 6 + [-1, -2]))) == expected
    assert list(dict.fromkeys(lengths))[:2] == [8, 7]
    replies = llm.iter_generate(prompts[:4], params(1), priority=[1, 1, 0, 0])
    assert {reply.index for reply in islice(replies, 2)} == {2, 3}
    replies.close()
    with pytest.raises(ValueError, match="2 priorities for 8 prompts"):
        llm.generate(prompts, priority=[0, 1])
