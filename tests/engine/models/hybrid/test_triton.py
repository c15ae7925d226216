"""The families with recurrent layers on the Triton backend, which is interpreted where there is no GPU."""

import pytest
import torch

from tests.engine.models.hybrid.test_checkpoints import scored
from tests.engine.models.hybrid.test_glm5_next import check_draft_logits
from tests.kernels.backends import TRITON_DEVICE, needs_triton
from tests.support import tiny_hybrid

pytestmark = needs_triton
SLOW = pytest.mark.slow
KDA = {"head_dim": 16, "kda_layers": [1], "full_attn_layers": [2]}


@pytest.fixture
def on_triton(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1" if TRITON_DEVICE == "cpu" else "0")
    flags = {"kernel_backend": "triton", "device": TRITON_DEVICE, "speculative_algorithm": "none", "dtype": "float32"}
    return lambda path, length=4, **options: scored(path, length, 2, **flags | options)


def write_two_layers(folder, variant, **changes):
    linear_attn_config = tiny_hybrid.VARIANTS[variant].text_config["linear_attn_config"] | KDA
    small = {"num_hidden_layers": 2, "num_experts": 4, "num_experts_per_token": 2}
    return tiny_hybrid.write_checkpoint(folder, variant, linear_attn_config=linear_attn_config, **small, **changes)


@pytest.mark.parametrize(
    ("variant", "slices"),
    [("kimi k3", 1), pytest.param("kimi k3", 2, marks=SLOW), pytest.param("kimi linear", 1, marks=SLOW)],
)
def test_logprobs_of_a_chunked_prompt_and_its_answer(on_triton, tmp_path, variant, slices):
    path = write_two_layers(tmp_path, variant)
    tokens, logprobs = on_triton(path, chunked_prefill_size=3, tp_slices=slices)
    assert logprobs == pytest.approx(tiny_hybrid.VARIANTS[variant].token_logprobs(path, tokens), abs=1e-4)


@SLOW
@pytest.mark.parametrize("cache_dtype", ["bfloat16", "fp8_e4m3"])
@pytest.mark.parametrize(("variant", "rope_dim"), [("kimi k3", 6), ("kimi linear", 0)])
def test_narrow_types_stay_close_and_ignore_the_chunks(on_triton, tmp_path, variant, rope_dim, cache_dtype):
    """The prompt crosses a page's edge."""
    path = write_two_layers(tmp_path, variant, qk_rope_head_dim=rope_dim)
    options = {"dtype": "bfloat16", "kv_cache_dtype": cache_dtype, "tp_slices": 2, "page_size": 12}
    whole, chunked = (on_triton(path, 14, chunked_prefill_size=size, **options) for size in (64, 5))
    assert whole == chunked
    errors = torch.tensor(whole[1][:13]) - torch.tensor(scored(path, 14, 0)[1])
    assert errors.abs().median() < 0.1


def write_small_glm(folder):
    """A row selects one group of four, so a short prompt is sparse."""
    kinds = {"layer_types": ["linear_attention", "indexed_attention"], "index_topk": 4, "hc_sinkhorn_iters": 2}
    small = {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"], "n_routed_experts": 4}
    return tiny_hybrid.write_checkpoint(folder, "glm 5.3 flash", **small, **kinds)


@SLOW
def test_pooled_index_keys_and_the_drafts_of_the_mtp_layer(on_triton, tmp_path):
    """The MTP layer's third group ends in the second page."""
    path = write_small_glm(tmp_path)
    options = {"page_size": 12, "chunked_prefill_size": 7, "speculative_algorithm": "mtp", "speculative_num_steps": "2"}
    tokens, logprobs = on_triton(path, 14, **options)
    assert logprobs == pytest.approx(tiny_hybrid.VARIANTS["glm 5.3 flash"].token_logprobs(path, tokens), abs=1e-4)
    check_draft_logits(path, 14, 3, kernel_backend="triton", device=TRITON_DEVICE, dtype="float32", **options)
