"""Whole models on the Triton backend. `test_triton.py` runs this with TRITON_INTERPRET=1, and serves GLM-5 and V4."""

import pytest

from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.support import tiny
from tests.support.oracle import oracle, token_logprobs


@pytest.mark.parametrize("variant", ["deepseek", "plain", "v2 lite", "v3", "kimi", "glm flash"])
def test_logprobs_of_a_chunked_prompt_and_its_answer(tmp_path, variant):
    path = tiny.write_checkpoint(tmp_path, variant, num_hidden_layers=2, n_routed_experts=8, num_experts_per_tok=2)
    engine = tiny.engine(path, kernel_backend="triton", chunked_prefill_size=9, speculative_algorithm="none")
    prompt = tiny.prompt(14)  # past `index_topk`
    (answer,) = engine.generate([(prompt, SequenceParams(max_tokens=2, logprobs=0, prompt_logprobs=0))])
    expected = token_logprobs(oracle(path), prompt + answer.tokens)
    assert [logprob.value for logprob in answer.logprobs] == pytest.approx(expected, abs=1e-4)
