"""Makes attention with a smaller cache: RoPE only where position matters most, and one low-rank latent for the rest.

At each frequency, a PCA across the KV heads turns their keys into as many *components*. Only some keep their RoPE.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.tools.convert.llama import Llama, Tensors, ridge
from kvbaton.tools.convert.mla import Factors, as_halves

_INDEX_RANK = 31  # the indexer sees the keys' part without RoPE at this rank


class LayerStatistics(NamedTuple):
    """What one layer's attention does on the calibration text."""

    x: Tensor  # [tokens, width]: the attention's inputs
    attended: Tensor  # x, weighted by the attention that each token gets. A first token gets hundreds of shares
    mean_rotation: Tensor  # complex [heads, frequencies]: from a query to the keys that it attends to
    key_weight: Tensor  # [frequencies, kv heads]: how much it costs a key to lose its rotation
    energy: Tensor  # [frequencies, components]: the eigenvalues of the weighted keys, largest first
    basis: Tensor  # complex [frequencies, kv heads, components]: their eigenvectors


def measure(llama: Llama, layer: Tensors, passages: Tensor) -> LayerStatistics:
    """Takes a layer's statistics from its attention's inputs, `[passages, tokens, width]`."""
    rotations = llama.rotations(passages.shape[1])
    rotation_by_passage = []
    attention_received = []
    for passage in passages:
        attention = llama.attention_logits(layer, passage).softmax(-1)
        key_rotations = attention @ torch.view_as_real(rotations).flatten(1)
        key_rotations = torch.view_as_complex(key_rotations.unflatten(-1, (-1, 2)))
        rotation_by_passage.append((rotations * key_rotations.conj()).mean(1))
        attention_received.append(attention.sum(1).mean(0))
    mean_rotation = torch.stack(rotation_by_passage).mean(0)

    x = passages.flatten(0, 1)
    q = llama.project(layer, "q_proj", x)
    k = llama.project(layer, "k_proj", x)
    rotation_variance = (1 - mean_rotation.abs().square()).clamp_min(1e-6)
    cost_by_head = q.abs().square().mean(1) * rotation_variance
    key_weight = cost_by_head.unflatten(0, (len(k), -1)).sum(1).sqrt().T
    weighted_keys = k.permute(2, 0, 1) * key_weight[..., None]
    energy, basis = torch.linalg.eigh(weighted_keys @ weighted_keys.mH / len(x))
    token_weight = ((1 + torch.cat(attention_received)) / 2).sqrt()
    return LayerStatistics(
        x=x,
        attended=x * token_weight[:, None],
        mean_rotation=mean_rotation,
        key_weight=key_weight,
        energy=energy.flip(-1),
        basis=basis.flip(-1),
    )


def choose_rotated(statistics: list[LayerStatistics], num_pairs: int) -> Tensor:
    """Returns a mask, `[frequencies, components]`, of the components that keep their RoPE.

    All layers get the same mask, because the config has only one list of frequencies.
    """
    energy = torch.stack([layer.energy for layer in statistics]).sum(0)
    rotated = torch.zeros(energy.numel(), dtype=torch.bool)
    rotated[energy.flatten().topk(num_pairs).indices] = True
    return rotated.view(energy.shape)


def _square_root(gram: Tensor) -> Tensor:
    """Returns R with `R.mT @ R == gram`."""
    values, vectors = torch.linalg.eigh(gram)
    return values.clamp_min(0).sqrt()[..., None] * vectors.mT


def _low_rank(x: Tensor, weights: Tensor, importance: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Returns `down` and `up`, such that `up @ down` acts on x as `weights` does, with errors weighed by `importance`.

    Each output of `down` has unit variance.
    """
    weighted = (importance @ weights).flatten(0, 1)
    outputs = x @ weighted.T
    energy, vectors = torch.linalg.eigh((outputs.T @ outputs).double() / len(x))
    whitening = vectors[:, -rank:] / energy[-rank:].clamp_min(1e-12).sqrt()
    down = whitening.T.float() @ weighted
    up = ridge(x @ down.T, x @ weights.flatten(0, 1).T, 1e-6)
    return down, up.unflatten(0, weights.shape[:2])


def _importance(layer: Tensors, x: Tensor, q_nope: Tensor, values: Tensor) -> Tensor:
    """Returns a matrix for each KV head's key, and then for each one's value, that weighs an error in it.

    An error counts for what it does to the layer's output: a value's directly, and a key's through the softmax.
    """
    num_heads = len(q_nope)
    num_kv_heads, head_dim, _ = values.shape
    heads_per_kv_head = num_heads // num_kv_heads
    out = layer["self_attn.o_proj.weight"].float().T.unflatten(0, (num_heads, -1))
    value_gram = out @ out.mT

    head_values = (x @ values.mT).repeat_interleave(heads_per_kv_head, 0)
    centered = head_values - head_values.mean(1, keepdim=True)
    output_variance = (centered @ value_gram * centered).sum(-1).mean(1)
    queries = x @ q_nope.mT
    key_gram = queries.mT @ queries / len(x) * (output_variance / head_dim)[:, None, None]

    by_head = torch.cat([key_gram, value_gram])
    return _square_root(by_head.unflatten(0, (2 * num_kv_heads, heads_per_kv_head)).sum(1))


def compressed(llama: Llama, layer: Tensors, statistics: LayerStatistics, rotated: Tensor, rank: int) -> Factors:
    """Keeps RoPE on the `rotated` components, and fits the other components and the values into one latent."""
    q = llama.complex_projection(layer, "q_proj")
    k = llama.complex_projection(layer, "k_proj")
    num_kv_heads = len(k)
    heads_per_kv_head = len(q) // num_kv_heads

    key_weight = statistics.key_weight[..., None]
    components = statistics.basis.mH @ (k.transpose(0, 1) * key_weight)  # [frequencies, components, width]
    mixing = statistics.basis / key_weight * rotated[:, None]  # from the rotated components back to each KV head's key
    mixing_by_head = mixing.repeat_interleave(heads_per_kv_head, 1).transpose(0, 1).conj()
    q_rope = (q[:, :, None] * mixing_by_head[..., None])[:, rotated]

    # What is left of a key is rotated by the head's mean angle, whatever the distance.
    q_nope = as_halves(q * statistics.mean_rotation[..., None])
    k_nope = as_halves(k - (mixing @ components).transpose(0, 1))

    values = layer["self_attn.v_proj.weight"].float().unflatten(0, (num_kv_heads, -1))
    importance = _importance(layer, statistics.x, q_nope, values)
    latent, up = _low_rank(statistics.attended, torch.cat([k_nope, values]), importance, rank)
    k_up, v_up = up.repeat_interleave(heads_per_kv_head, 0).chunk(2)

    key_importance = importance[:num_kv_heads]
    index_key, index_up = _low_rank(statistics.attended, k_nope, key_importance, min(_INDEX_RANK, rank))
    return Factors(
        q_rope=q_rope,
        k_rope=components[rotated],
        q_nope=q_nope,
        latent=latent,
        k_up=k_up,
        v_up=v_up,
        index_query=index_up.repeat_interleave(heads_per_kv_head, 0).mT @ q_nope,
        index_key=index_key,
    )
