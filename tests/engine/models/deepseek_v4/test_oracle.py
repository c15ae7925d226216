"""DeepSeek-V4 against transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.support import tiny, tiny_v4
from tests.support.oracle import oracle

SCORED = SequenceParams(max_tokens=12, temperature=1, logprobs=5, prompt_logprobs=5)


def assert_matches(path, length, **options):
    prompt = tiny.prompt(length)
    (answer,) = tiny.engine(path, **options).generate([(prompt, SCORED)])
    tokens = torch.tensor(prompt + answer.tokens)
    expected = oracle(path)(tokens[None, :-1]).logits[0].log_softmax(-1)
    values = torch.tensor([logprob.value for logprob in answer.logprobs])
    torch.testing.assert_close(values, expected.gather(1, tokens[1:, None])[:, 0], atol=1e-4, rtol=0)
    tops = torch.tensor([[value for _, value in logprob.top] for logprob in answer.logprobs])
    torch.testing.assert_close(tops, expected.topk(5).values, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("variant", "length", "options"),
    [
        ("v4", 380, {"page_size": None, "chunked_prefill_size": 150}),
        ("v4", 380, {"page_size": 128, "tp_slices": 2}),
        ("v4 short", 70, {"page_size": 32, "chunked_prefill_size": 33, "kernel_backend": "reference"}),
    ],
    ids=str,
)
def test_logprobs_match(checkpoints, variant, length, options):
    assert_matches(checkpoints[variant], length, **options)


def test_logprobs_match_at_the_real_attention_widths(tmp_path):
    widths = {"head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "index_n_heads": 64, "index_topk": 40}
    path = tiny_v4.write_checkpoint(tmp_path, num_hidden_layers=2, compress_ratios=[128, 4, 0], **widths)
    assert_matches(path, 270, page_size=256)


def test_both_spellings_of_a_config_give_one_fingerprint_and_answer(checkpoints, tmp_path):
    shutil.copytree(checkpoints["v4 short"], tmp_path, dirs_exist_ok=True)
    saved = AutoConfig.from_pretrained(tmp_path).to_dict()
    assert {
        "layer_types",
        "mlp_layer_types",
        "partial_rotary_factor",
    } <= saved.keys() and "compress_ratios" not in saved
    del saved["qk_rope_head_dim"], saved["compress_rope_theta"]
    (tmp_path / "config.json").write_text(json.dumps(saved))
    hub, theirs = (tiny.engine(path, page_size=32) for path in (checkpoints["v4 short"], str(tmp_path)))
    assert hub.runner.newest.fingerprint == theirs.runner.newest.fingerprint
    (first,), (second,) = (engine.generate([(tiny.prompt(40), SCORED)]) for engine in (hub, theirs))
    assert (first.tokens, first.logprobs, first.drafts) == (second.tokens, second.logprobs, second.drafts)


class AssembledMtp:
    """transformers has no MTP for this family. So a second, one-layer model gets those weights, and its input."""

    def __init__(self, path, folder):
        self.tensors = load_file(Path(path, "model.safetensors"))
        renamed = {name: self.tensors[name] for name in ("embed.weight", "head.weight")}
        for name, tensor in self.tensors.items():
            if (short := name.removeprefix("mtp.0.")) != name:
                renamed[short if short.startswith(("hc_head", "norm.")) else f"layers.0.{short}"] = tensor
        save_file(renamed, folder / "model.safetensors", {"format": "pt"})
        shutil.copy(Path(path, "config.json"), folder)
        tiny.edit_config(folder, num_hidden_layers=1, compress_ratios=[0], num_hash_layers=0)
        self.target, self.drafter, self.streams = oracle(path), oracle(folder), None
        self.drafter.model.layers[0].register_forward_pre_hook(lambda _, args: (self.inputs, *args[1:]))
        for model in self.target, self.drafter:
            model.model.layers[-1].register_forward_hook(lambda _, args, out: setattr(self, "streams", out))

    def project(self, x, norm, projection):
        normed = torch.nn.functional.rms_norm(x, x.shape[-1:], self.tensors[f"mtp.0.{norm}.weight"], 1e-6)
        return normed @ self.tensors[f"mtp.0.{projection}.weight"].T

    def logits(self, tokens, depth):
        """Of each greedy draft."""
        self.target(torch.tensor([tokens[:-1]]))
        streams, tokens, logits = self.streams, list(tokens), []
        for _ in range(depth):
            ids = torch.tensor([tokens[1:]])
            embedded = self.project(self.tensors["embed.weight"][ids], "enorm", "e_proj")
            self.inputs = self.project(streams, "hnorm", "h_proj") + embedded[:, :, None]
            logits.append(self.drafter(ids).logits[0, -1])
            streams = torch.cat([streams, self.streams[:, -1:]], 1)
            tokens.append(logits[-1].argmax().item())
        return torch.stack(logits)


@pytest.mark.parametrize(("variant", "length", "page_size"), [("v4 short", 5, 16), ("v4", 250, 256)])
def test_drafts_and_their_logits_match_the_assembled_mtp(
    checkpoints, tmp_path, monkeypatch, variant, length, page_size
):
    mtp, tokens = AssembledMtp(checkpoints[variant], tmp_path), tiny.prompt(length)
    engine, drafted = tiny.engine(checkpoints[variant], page_size=page_size), []
    run = engine.runner.newest.batch_runner.run

    def watched(forward, rows):
        result = run(forward, rows)
        drafted.extend(result if forward != engine.runner.newest.model.forward else [])
        return result

    monkeypatch.setattr(engine.runner.newest.batch_runner, "run", watched)
    (answer,) = engine.generate([(tokens, SequenceParams(max_tokens=20))])
    assert 0 < answer.counts.accepted_tokens < answer.counts.drafted_tokens
    done = 0
    for drafts in filter(None, answer.drafts):
        expected = mtp.logits(tokens + answer.tokens[:done], len(drafts))
        torch.testing.assert_close(torch.stack([drafted.pop(0) for _ in drafts]), expected, atol=1e-4, rtol=0)
        assert drafts == expected.argmax(1).tolist()
        while drafts and drafts.pop(0) == answer.tokens[done]:
            done += 1
        done += 1


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16"},
        {"quantization": "int8"},
        *({"kv_cache_dtype": kind} for kind in ("bfloat16", "fp8_e4m3", "int8")),
    ],
    ids=str,
)
def test_narrow_storage_stays_close(checkpoints, options):
    request = [(tiny.prompt(60), SequenceParams(max_tokens=0, prompt_logprobs=0))]
    engines = (tiny.engine(checkpoints["v4 short"], page_size=32, **flags) for flags in (options, {}))
    (narrow,), (wide,) = (engine.generate(request) for engine in engines)
    errors = torch.tensor([abs(a.value - b.value) for a, b in zip(narrow.logprobs, wide.logprobs, strict=True)])
    assert 0 < errors.median() < 0.1
