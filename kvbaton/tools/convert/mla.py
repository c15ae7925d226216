"""Writes one attention layer as the tensors of MLA and its indexer, as `docs/guides/convert.md` explains."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.tools.convert.llama import Llama, Tensors

_CONSTANT = 2.0**14  # a channel this large fixes an RMS norm's divisor, which makes the norm linear
_SHRINK = 2.0**-24  # keys this small leave only epsilon in the index norm's divisor, likewise
_MARGIN = 6.0  # a key counts for a head if it would get more than e^-6 of that head's attention
_TIE_WEIGHT, _TIE_OFFSET = 0.02, 20.0


class Factors(NamedTuple):
    """Attention whose keys have a rotated part shared by all heads, and a part that comes from the latent."""

    q_rope: Tensor  # complex [heads, pairs, width]
    k_rope: Tensor  # complex [pairs, width]
    q_nope: Tensor  # [heads, nope, width]
    latent: Tensor  # [rank, width]
    k_up: Tensor  # [heads, nope, rank]
    v_up: Tensor  # [heads, head_dim, rank]
    index_query: Tensor  # [heads, index, width] and [index, width]: the no-position logits again, at a lower rank
    index_key: Tensor


def lossless(llama: Llama, layer: Tensors) -> Factors:
    """All KV heads' keys side by side, and their values likewise. Each query is zero outside its own group."""
    q, k = (llama.pairs(layer[f"self_attn.{p}_proj.weight"]) for p in "qk")
    values = layer["self_attn.v_proj.weight"].float()
    heads, groups = len(q), len(k)
    own = torch.eye(groups).repeat_interleave(heads // groups, 0).bool()
    q_rope = torch.where(own[:, :, None, None], q[:, None], 0).flatten(1, 2)
    v_up = torch.eye(len(values)).unflatten(0, (groups, -1)).repeat_interleave(heads // groups, 0)
    return Factors(q_rope, k.flatten(0, 1), q.real[:, :0], values, v_up[:, :0], v_up, q.real[:, :0], values[:0])


def _interleaved(pairs: Tensor) -> Tensor:
    return torch.stack([pairs.real, pairs.imag], -2).flatten(-3, -2)


def halves(pairs: Tensor) -> Tensor:
    return torch.cat([pairs.real, pairs.imag], -2)


def _linear_norm(name: str, norm: str, weight: Tensor, gain: float, rest: Tensor) -> Tensors:
    """A projection with one constant channel more, and a norm that then multiplies the others by `gain`."""
    rank = len(weight)
    bias = torch.zeros(rank + 1 + len(rest))
    bias[rank] = _CONSTANT
    scales = torch.full((rank + 1,), gain * _CONSTANT / (rank + 1) ** 0.5)
    scales[rank] = 0
    weight = torch.cat([weight, torch.zeros_like(weight[:1]), rest])
    return {f"{name}.weight": weight, f"{name}.bias": bias, f"{norm}.weight": scales}


def _zero_column(weight: Tensor) -> Tensor:
    return torch.nn.functional.pad(weight, (0, 1))


def _indexer(f: Factors, regression: Tensor, head_dim: int) -> Tensors:
    """The layer's own logits, less their log-sum-exp, plus a faint head that stays positive to break ReLU ties."""
    totals, one = regression[:-1].double(), regression[-1:].double()
    queries = torch.cat([halves(f.q_rope), f.index_query], 1).double()
    offsets = (_MARGIN * one - totals) * head_dim**0.5
    queries = torch.cat([queries, _TIE_WEIGHT * queries.mean(0, keepdim=True)])
    offsets = torch.cat([offsets, _TIE_OFFSET * one])
    keys = torch.cat([halves(f.k_rope), f.index_key]).double()
    # The last row cancels the mean that the layer norm would subtract; its weight and bias then make it 1.
    scales, bias = torch.full((len(keys) + 1,), 1e-3 / _SHRINK), torch.zeros(len(keys) + 1)
    scales[-1], bias[-1] = 0, 1
    return {
        "indexer.wq_b.weight": _zero_column(torch.cat([queries, offsets[:, None]], 1).flatten(0, 1)),
        "indexer.wk.weight": torch.cat([keys, -keys.sum(0, keepdim=True)]) * _SHRINK,
        "indexer.k_norm.weight": scales,
        "indexer.k_norm.bias": bias,
        "indexer.weights_proj.weight": one.repeat(len(queries), 1),
    }


def attention_tensors(f: Factors, regression: Tensor | None, dtype: torch.dtype) -> Tensors:
    """Vectors stay float32, which holds the irrational scales; a lossless layer's matrices are exact in `dtype`.

    Without a `regression` there is no indexer.
    """
    queries = torch.cat([f.q_nope, _interleaved(f.q_rope)], 1)
    width, head_dim = queries.shape[2], f.v_up.shape[1]
    gain = (queries.shape[1] / head_dim) ** 0.5  # MLA divides logits by the root of its own, larger, width
    tensors = {
        **_linear_norm("q_a_proj", "q_a_layernorm", torch.eye(width), gain, torch.zeros(0, width)),
        **_linear_norm("kv_a_proj_with_mqa", "kv_a_layernorm", f.latent, 1.0, _interleaved(f.k_rope)),
        "q_b_proj.weight": _zero_column(queries.flatten(0, 1)),
        "kv_b_proj.weight": _zero_column(torch.cat([f.k_up, f.v_up], 1).flatten(0, 1)),
        "o_proj.bias": torch.zeros(width),
    }
    if regression is not None:
        tensors |= _indexer(f, regression, head_dim)
    return {f"self_attn.{name}": tensor.to(dtype) if tensor.ndim > 1 else tensor for name, tensor in tensors.items()}
