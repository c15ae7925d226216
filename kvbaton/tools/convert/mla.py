"""Writes one attention layer as the tensors of MLA and its indexer, as `docs/guides/convert.md` explains."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.tools.convert.llama import Llama, Tensors

_LARGE_CONSTANT = 2.0**14  # a channel this large fixes an RMS norm's divisor, which makes the norm linear
_INDEX_KEY_SCALE = 2.0**-24  # keys this small leave only epsilon in the index norm's divisor, which makes it linear too
_INDEX_NORM_DIVISOR = 1e-3  # the root of that epsilon
_MARGIN = 6.0  # a key counts for a head if it would get more than e^-6 of that head's attention
# One more index head is faint, and so far above zero that ReLU leaves it alone. It breaks the other heads' ties.
_TIE_WEIGHT = 0.02
_TIE_OFFSET = 20.0


class Factors(NamedTuple):
    """Attention whose keys have a rotated part shared by all heads, and a part that comes from the latent."""

    q_rope: Tensor  # complex [heads, pairs, width]
    k_rope: Tensor  # complex [pairs, width]
    q_nope: Tensor  # [heads, nope, width]
    latent: Tensor  # [rank, width]
    k_up: Tensor  # [heads, nope, rank]
    v_up: Tensor  # [heads, head_dim, rank]
    # These two give the indexer the logits of the part without RoPE, at a lower rank.
    index_query: Tensor  # [heads, index, width]
    index_key: Tensor  # [index, width]


def lossless(llama: Llama, layer: Tensors) -> Factors:
    """Puts all KV heads' keys side by side, and likewise their values. A query is zero outside its own KV head."""
    q = llama.complex_projection(layer, "q_proj")
    k = llama.complex_projection(layer, "k_proj")
    values = layer["self_attn.v_proj.weight"].float()
    num_kv_heads = len(k)
    heads_per_kv_head = len(q) // num_kv_heads
    is_own_kv_head = torch.eye(num_kv_heads).repeat_interleave(heads_per_kv_head, 0).bool()
    q_rope = torch.where(is_own_kv_head[:, :, None, None], q[:, None], 0).flatten(1, 2)
    v_up = torch.eye(len(values)).unflatten(0, (num_kv_heads, -1)).repeat_interleave(heads_per_kv_head, 0)
    no_queries = q.real[:, :0]  # every channel has RoPE, so the parts without it have a size of 0
    return Factors(
        q_rope=q_rope,
        k_rope=k.flatten(0, 1),
        q_nope=no_queries,
        latent=values,
        k_up=v_up[:, :0],
        v_up=v_up,
        index_query=no_queries,
        index_key=values[:0],
    )


def _as_interleaved(pairs: Tensor) -> Tensor:
    """Turns complex rows into real ones, with each imaginary part after its real part."""
    return torch.stack([pairs.real, pairs.imag], -2).flatten(-3, -2)


def as_halves(pairs: Tensor) -> Tensor:
    """Turns complex rows into real ones: all the real parts, and then all the imaginary parts."""
    return torch.cat([pairs.real, pairs.imag], -2)


def _with_linear_norm(projection: str, norm: str, weight: Tensor, factor: float, unnormed: Tensor) -> Tensors:
    """Returns a projection that has one constant channel more, and a norm that then multiplies the rest by `factor`.

    The rows of `unnormed` follow the constant channel, and do not go through the norm.
    """
    rank = len(weight)
    bias = torch.zeros(rank + 1 + len(unnormed))
    bias[rank] = _LARGE_CONSTANT
    norm_weight = torch.full((rank + 1,), factor * _LARGE_CONSTANT / (rank + 1) ** 0.5)
    norm_weight[rank] = 0
    return {
        f"{projection}.weight": torch.cat([weight, torch.zeros_like(weight[:1]), unnormed]),
        f"{projection}.bias": bias,
        f"{norm}.weight": norm_weight,
    }


def _with_zero_column(weight: Tensor) -> Tensor:
    """Adds an input for the constant channel."""
    return torch.nn.functional.pad(weight, (0, 1))


def _indexer_tensors(factors: Factors, regression: Tensor, head_dim: int) -> Tensors:
    """Makes an indexer whose heads are the layer's own logits less their log-sum-exp, and one more that breaks ties."""
    log_sum_exps = regression[:-1].double()
    one = regression[-1:].double()
    queries = torch.cat([as_halves(factors.q_rope), factors.index_query], 1).double()
    offsets = (_MARGIN * one - log_sum_exps) * head_dim**0.5
    queries = torch.cat([queries, _TIE_WEIGHT * queries.mean(0, keepdim=True)])
    offsets = torch.cat([offsets, _TIE_OFFSET * one])
    queries_and_offsets = torch.cat([queries, offsets[:, None]], 1)

    # A key's last channel cancels the mean that the layer norm would subtract. The norm's weight and bias then make
    # that channel 1, which the query's offset multiplies.
    keys = torch.cat([as_halves(factors.k_rope), factors.index_key]).double()
    keys = torch.cat([keys, -keys.sum(0, keepdim=True)])
    norm_weight = torch.full((len(keys),), _INDEX_NORM_DIVISOR / _INDEX_KEY_SCALE)
    norm_weight[-1] = 0
    norm_bias = torch.zeros(len(keys))
    norm_bias[-1] = 1
    return {
        "indexer.wq_b.weight": _with_zero_column(queries_and_offsets.flatten(0, 1)),
        "indexer.wk.weight": keys * _INDEX_KEY_SCALE,
        "indexer.k_norm.weight": norm_weight,
        "indexer.k_norm.bias": norm_bias,
        "indexer.weights_proj.weight": one.repeat(len(queries), 1),
    }


def attention_tensors(factors: Factors, regression: Tensor | None, dtype: torch.dtype) -> Tensors:
    """Returns the layer's attention tensors. Without a `regression` there is no indexer.

    A lossless layer's matrices are exact in `dtype`. Vectors stay float32, because they hold irrational scales.
    """
    queries = torch.cat([factors.q_nope, _as_interleaved(factors.q_rope)], 1)
    _, mla_head_dim, width = queries.shape
    head_dim = factors.v_up.shape[1]
    query_factor = (mla_head_dim / head_dim) ** 0.5  # MLA divides logits by the root of its own, larger, head size
    rope_keys = _as_interleaved(factors.k_rope)
    kv_up = torch.cat([factors.k_up, factors.v_up], 1)
    tensors = {
        **_with_linear_norm("q_a_proj", "q_a_layernorm", torch.eye(width), query_factor, torch.zeros(0, width)),
        **_with_linear_norm("kv_a_proj_with_mqa", "kv_a_layernorm", factors.latent, 1.0, rope_keys),
        "q_b_proj.weight": _with_zero_column(queries.flatten(0, 1)),
        "kv_b_proj.weight": _with_zero_column(kv_up.flatten(0, 1)),
        "o_proj.bias": torch.zeros(width),
    }
    if regression is not None:
        tensors |= _indexer_tensors(factors, regression, head_dim)
    return {f"self_attn.{name}": tensor.to(dtype) if tensor.ndim > 1 else tensor for name, tensor in tensors.items()}
