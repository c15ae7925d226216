"""The engine against transformers, on contexts past `index_topk`."""

import pytest
import torch
from transformers.modeling_layers import MtpModel

from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.support import tiny
from tests.support.oracle import oracle


def oracle_drafts(model, mtp, tokens, depth):
    """transformers' MTP layer, fed its own output to go deeper."""
    hidden, tokens = model.model(torch.tensor([tokens[:-1]])).last_hidden_state, list(tokens)
    for _ in range(depth):
        ids, positions = torch.tensor([tokens[1:]]), torch.arange(1, len(tokens))[None]
        last = mtp.forward_layer(0, hidden, positions, None, input_ids=ids)[:, -1:]
        hidden = torch.cat([hidden, last], 1)
        tokens.append(model.lm_head(last).argmax().item())
    return tokens[-depth:]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_logprobs_match_transformers(checkpoints, variant, backend):
    prompt = tiny.prompt(70)
    params = SequenceParams(max_tokens=20, temperature=1, logprobs=5, prompt_logprobs=5)
    engine = tiny.engine(checkpoints[variant], kernel_backend=backend, chunked_prefill_size=33)
    (answer,) = engine.generate([(prompt, params)])
    tokens = torch.tensor(prompt + answer.tokens)
    expected = oracle(checkpoints[variant])(tokens[None, :-1]).logits[0].log_softmax(-1)
    values = torch.tensor([logprob.value for logprob in answer.logprobs])
    torch.testing.assert_close(values, expected.gather(1, tokens[1:, None])[:, 0], atol=1e-4, rtol=0)
    tops = torch.tensor([[value for _, value in logprob.top] for logprob in answer.logprobs])
    torch.testing.assert_close(tops, expected.topk(5).values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", ["deepseek", "glm", "v3", "v3, no query rank", "glm flash"])
def test_drafts_match_transformers_mtp(checkpoints, variant):
    model = oracle(checkpoints[variant])
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3\..*"]  # it looks for layer 61 or 78
    mtp = MtpModel.from_pretrained(model).requires_grad_(False)
    if variant == "glm":
        mtp.layers[0].mtp_block.register_forward_hook(lambda module, args, output: output[0])
    tokens = tiny.prompt(30)
    (answer,) = tiny.engine(checkpoints[variant]).generate([(tokens, SequenceParams(max_tokens=40))])
    assert 0 < answer.counts.accepted_tokens < answer.counts.drafted_tokens
    done = 0
    for drafts in filter(None, answer.drafts):
        assert drafts == oracle_drafts(model, mtp, tokens + answer.tokens[:done], len(drafts))
        while drafts and drafts.pop(0) == answer.tokens[done]:
            done += 1
        done += 1


def test_a_checkpoint_saved_by_transformers_runs_without_its_mtp_layer(checkpoints, tmp_path):
    oracle(checkpoints["deepseek"]).save_pretrained(tmp_path)
    request = [(tiny.prompt(30), SequenceParams(logprobs=1))]
    (saved,), (whole,) = (tiny.engine(path).generate(request) for path in (str(tmp_path), checkpoints["deepseek"]))
    assert saved.logprobs == whole.logprobs
    assert saved.counts.drafted_tokens == 0


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"kv_cache_dtype": "bfloat16"}, {"quantization": "int8"}])
def test_narrow_storage_stays_close(checkpoints, options):
    request = [(tiny.prompt(60), SequenceParams(max_tokens=0, prompt_logprobs=0))]
    (narrow,), (wide,) = (tiny.engine(checkpoints["glm"], **flags).generate(request) for flags in (options, {}))
    errors = torch.tensor([abs(a.value - b.value) for a, b in zip(narrow.logprobs, wide.logprobs, strict=True)])
    assert 0 < errors.median() < 0.1
