"""Whole models on the Triton backend agree with transformers. `test_triton.py` has V4."""

import pytest
import torch

from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.kernels.backends import TRITON_DEVICE, needs_triton
from tests.support import tiny, tiny_dspark, tiny_v4
from tests.support.oracle import oracle, token_logprobs

pytestmark = needs_triton
FEW_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2}  # an expert group needs two
ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
# One layer with experts will do. Two variants have a dense layer before it, and one shares an indexer.
CHANGES = {
    "deepseek": ONE_LAYER,
    "glm": {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]},
    "plain": ONE_LAYER,
    "v2 lite": ONE_LAYER,
    "v3": ONE_LAYER,
    "kimi": ONE_LAYER,
    "glm flash": {"num_hidden_layers": 2},
}


@pytest.mark.parametrize("variant", CHANGES)
def test_logprobs_of_a_chunked_prompt_and_its_answer(tmp_path, monkeypatch, variant):
    monkeypatch.setenv("TRITON_INTERPRET", "1" if TRITON_DEVICE == "cpu" else "0")
    changes = FEW_EXPERTS | CHANGES[variant]
    if variant not in tiny.PLAIN_MLA:
        changes |= {"index_topk": 4}
    path = tiny.write_checkpoint(tmp_path, variant, **changes)
    engine = tiny.engine(
        path,
        kernel_backend="triton",
        device=TRITON_DEVICE,
        dtype="float32",
        page_size=4 if TRITON_DEVICE == "cpu" else 64,
        chunked_prefill_size=4,
        speculative_algorithm="none",
    )
    prompt = tiny.prompt(7)
    (answer,) = engine.generate([(prompt, SequenceParams(max_tokens=2, logprobs=0, prompt_logprobs=0))])
    expected = token_logprobs(oracle(path), prompt + answer.tokens)
    assert [logprob.value for logprob in answer.logprobs] == pytest.approx(expected, abs=1e-4)


def test_dsparks_drafts_agree_with_the_cpu_backends(tmp_path, monkeypatch):
    """A block attends as one row, through a page table of its own. Here its window lies in two pages."""
    monkeypatch.setenv("TRITON_INTERPRET", "1" if TRITON_DEVICE == "cpu" else "0")
    layers = {"num_hidden_layers": 1, "compress_ratios": [0, 0], "sliding_window": 3, "n_routed_experts": 4}
    keys = tiny_dspark.KEYS | {"dspark_block_size": 3, "dspark_target_layer_ids": [0], "num_experts_per_tok": 2}
    path = tiny_v4.write_checkpoint(tmp_path, **layers, **keys)

    def draft_logits(**options):
        engine = tiny.engine(path, page_size=4, speculative_num_steps="2", **options)
        seen = tiny_dspark.watch_draft_logits(engine, monkeypatch)
        engine.generate([(tiny.prompt(length), SequenceParams(max_tokens=3)) for length in (2, 6)])
        return torch.cat(seen).cpu()

    logits = draft_logits(kernel_backend="triton", device=TRITON_DEVICE)
    torch.testing.assert_close(logits, draft_logits(), atol=1e-4, rtol=0)
