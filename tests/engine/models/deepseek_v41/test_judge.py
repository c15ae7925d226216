"""DeepSeek-V4.1 against the plain whole-sequence reference."""

import json
from pathlib import Path

import pytest
import torch

from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.kernels.backends import TRITON_DEVICE, needs_triton
from tests.support import tiny, tiny_v41
from tests.support.plain_v41 import PlainV41

SLOW = pytest.mark.slow


def errors_of(path, length, plain=None, max_tokens=8, **options):
    """Returns the errors of the five highest logprobs at each position of a prompt and its answer."""
    prompt = tiny.prompt(length)
    params = SequenceParams(max_tokens, temperature=1, logprobs=5, prompt_logprobs=5)
    (answer,) = tiny.engine(path, **options).generate([(prompt, params)])
    expected = (plain or PlainV41(path)).logits(prompt + answer.tokens[:-1]).log_softmax(1)
    return torch.tensor(
        [
            [abs(value - row[token].item()) for token, value in logprob.top]
            for logprob, row in zip(answer.logprobs, expected, strict=True)
        ]
    )


@pytest.mark.parametrize(
    ("length", "options"),
    [
        (150, {"page_size": None, "chunked_prefill_size": 37}),
        (70, {"page_size": 8, "tp_slices": 2}),
        (30, {"page_size": 16, "chunked_prefill_size": 11, "kernel_backend": "reference", "max_tokens": 2}),
    ],
    ids=str,
)
def test_logprobs_match(checkpoints, length, options):
    assert errors_of(checkpoints["v41"], length, **options).max() < 1e-4


@pytest.mark.parametrize(
    "changes",
    [
        tiny_v41.FEW_BLOCKS,
        tiny_v41.ONE_SOURCE,
        {"candidate_source_layer_id": -1, "engram_layer_ids": []},
        {"engram_max_ngram_size": 3, "engram_n_heads": 3, "engram_pad_token_id": 40},
        pytest.param(
            {"head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "sliding_window": 128, "index_topk": 40}
            | {"index_n_heads": 32, "candidate_topk_blocks": 12, "candidate_block_size": 8},
            marks=SLOW,
        ),
    ],
    ids=["few blocks", "one source", "neither candidates nor Engram", "other n-grams", "real widths"],
)
def test_its_counts_come_from_the_config(tmp_path, changes):
    length = 270 if "head_dim" in changes else 60
    assert errors_of(tiny_v41.write_checkpoint(tmp_path, **changes), length, page_size=32).max() < 1e-4


@pytest.mark.parametrize(
    "mistake",
    [{"candidate_topk_blocks": 6}, {"index_source_layer_ids": [1, 3]}, {"engram_pad_token_id": 3}, {"index_topk": 5}],
    ids=str,
)
def test_the_comparison_would_notice(checkpoints, mistake):
    plain = PlainV41(checkpoints["v41"])
    plain.config |= mistake
    assert errors_of(checkpoints["v41"], 60, plain, max_tokens=1, page_size=32).max() > 1e-3


@needs_triton
def test_the_triton_backend_matches(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1" if TRITON_DEVICE == "cpu" else "0")
    small = {"n_routed_experts": 2, "num_experts_per_tok": 1, "hc_sinkhorn_iters": 2}
    path = tiny_v41.write_checkpoint(tmp_path, **tiny_v41.ONE_SOURCE, **small)
    options = {"kernel_backend": "triton", "device": TRITON_DEVICE, "speculative_algorithm": "none"}
    assert errors_of(path, 9, max_tokens=1, page_size=4, **options).max() < 1e-4


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Gives a checkpoint in the published formats, and a reference with the values that those stand for."""
    exact = {}

    def quantize(tensors):
        stored, values = tiny_v41.quantized(tensors)
        exact.update(values)
        return stored | {"vision.patch_embed.weight": torch.zeros(2), "layers.0.ffn.gate.bias_vl": torch.ones(8)}

    path = tiny_v41.write_checkpoint(tmp_path_factory.mktemp("published"), quantize, **tiny_v41.QUANTIZED)
    plain = PlainV41(path, exact)
    outer = {key: plain.config[key] for key in ("model_type", "quantization_config", "eos_token_id")}
    inner = {key: value for key, value in plain.config.items() if key not in outer}
    wrapped = outer | {"text_config": inner | {"model_type": "deepseek_v41_text"}, "vision_config": {"hidden_size": 8}}
    Path(path, "config.json").write_text(json.dumps(wrapped))
    return path, plain


@pytest.mark.parametrize("tp_slices", [1, 2])
def test_the_published_formats_lose_nothing(published, tp_slices):
    """Two slices cut `wo_b` in the middle of a block."""
    path, plain = published
    assert errors_of(path, 50, plain, page_size=32, tp_slices=tp_slices).max() < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"cpu_products": "int8"},
        {"dtype": "bfloat16"},
        pytest.param({"kv_cache_dtype": "fp8_e4m3"}, marks=SLOW),
        pytest.param({"quantization": "int8"}, marks=SLOW),
        pytest.param({"cpu_products": "int8", "kernel_backend": "reference", "tp_slices": 2}, marks=SLOW),
    ],
    ids=str,
)
def test_narrow_arithmetic_stays_close(published, options):
    path, plain = published
    assert 1e-4 < errors_of(path, 50, plain, page_size=32, **options).median() < 0.1
