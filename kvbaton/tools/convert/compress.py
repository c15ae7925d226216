"""Attention with a smaller cache: RoPE only where position matters most, and one low-rank latent for the rest."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.tools.convert.llama import Llama, Tensors, ridge
from kvbaton.tools.convert.mla import Factors, halves

_INDEX_WIDTH = 31  # of the keys' no-position part, for the indexer


class Survey(NamedTuple):
    """One layer's statistics on the calibration text."""

    x: Tensor  # [tokens, width]
    attended: Tensor  # the same, weighted by the attention that each gets; a first token gets hundreds of shares
    turn: Tensor  # complex [heads, frequencies]: the mean rotation from a query to the keys that it attends to
    weight: Tensor  # [frequencies, groups]: how much it costs a key to lose its rotation
    energy: Tensor  # [frequencies, groups]: the eigenvalues of the weighted keys across groups, largest first
    basis: Tensor  # complex [frequencies, groups, components]


def survey(llama: Llama, layer: Tensors, passages: Tensor) -> Survey:
    angles = torch.arange(passages.shape[1])[:, None] * llama.rotary.inv_freq
    rotations = torch.polar(torch.ones_like(angles), angles)
    turns, received = [], []
    for passage in passages:
        attention = llama.logits(layer, passage).softmax(-1)
        mean = attention @ torch.view_as_real(rotations).flatten(1)
        turns.append((rotations * torch.view_as_complex(mean.unflatten(-1, (-1, 2))).conj()).mean(1))
        received.append(attention.sum(1).mean(0))
    turn, x = torch.stack(turns).mean(0), passages.flatten(0, 1)
    q, k = (x.to(torch.complex64) @ llama.pairs(layer[f"self_attn.{p}_proj.weight"]).mT for p in "qk")
    cost = q.abs().square().mean(1) * (1 - turn.abs().square()).clamp_min(1e-6)
    weight = cost.unflatten(0, (len(k), -1)).sum(1).sqrt().T
    weighted = k.permute(2, 0, 1) * weight[..., None]
    energy, basis = torch.linalg.eigh(weighted @ weighted.mH / len(x))
    attended = x * ((1 + torch.cat(received)) / 2).sqrt()[:, None]
    return Survey(x, attended, turn, weight, energy.flip(-1), basis.flip(-1))


def ladder(surveys: list[Survey], pairs: int) -> Tensor:
    """`[frequencies, components]`: which keep their rotation. The config has one list of frequencies for all layers."""
    energy = torch.stack([survey.energy for survey in surveys]).sum(0)
    kept = torch.zeros(energy.numel(), dtype=torch.bool)
    kept[energy.flatten().topk(pairs).indices] = True
    return kept.view(energy.shape)


def _root(gram: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(gram)
    return values.clamp_min(0).sqrt()[..., None] * vectors.mT


def _low_rank(x: Tensor, weights: Tensor, importance: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """`weights` is about `up @ down` on x, where it is important. Each row of `down` has unit variance."""
    weighted = (importance @ weights).flatten(0, 1)
    outputs = x @ weighted.T
    energy, vectors = torch.linalg.eigh((outputs.T @ outputs).double() / len(x))
    down = (vectors[:, -rank:] / energy[-rank:].clamp_min(1e-12).sqrt()).T.float() @ weighted
    return down, ridge(x @ down.T, x @ weights.flatten(0, 1).T, 1e-6).unflatten(0, weights.shape[:2])


def compressed(llama: Llama, layer: Tensors, s: Survey, kept: Tensor, rank: int) -> Factors:
    q, k = (llama.pairs(layer[f"self_attn.{p}_proj.weight"]) for p in "qk")
    groups, share = len(k), len(q) // len(k)
    components = s.basis.mH @ (k.transpose(0, 1) * s.weight[..., None])  # [frequencies, components, width]
    mixing = s.basis / s.weight[..., None] * kept[:, None]  # from the kept components back to each group's key
    own = mixing.repeat_interleave(share, 1).transpose(0, 1).conj()
    q_rope = (q[:, :, None] * own[..., None])[:, kept]
    # What is left of a key is rotated by the head's mean angle, whatever the distance.
    q_nope, k_nope = halves(q * s.turn[..., None]), halves(k - (mixing @ components).transpose(0, 1))

    # Errors are weighed by what they do to the layer's output: a value's directly, a key's through the softmax.
    values = layer["self_attn.v_proj.weight"].float().unflatten(0, (groups, -1))
    out = layer["self_attn.o_proj.weight"].float().T.unflatten(0, (len(q), -1))
    out_gram, queries = out @ out.mT, s.x @ q_nope.mT
    head_values = (s.x @ values.mT).repeat_interleave(share, 0)
    centred = head_values - head_values.mean(1, keepdim=True)
    spread = (centred @ out_gram * centred).sum(-1).mean(1)
    query_gram = queries.mT @ queries / len(s.x) * (spread / llama.config.head_dim)[:, None, None]
    importance = _root(torch.cat([query_gram, out_gram]).unflatten(0, (2 * groups, share)).sum(1))
    latent, up = _low_rank(s.attended, torch.cat([k_nope, values]), importance, rank)
    k_up, v_up = up.repeat_interleave(share, 0).chunk(2)
    index_key, index_up = _low_rank(s.attended, k_nope, importance[:groups], min(_INDEX_WIDTH, rank))
    index_query = index_up.repeat_interleave(share, 0).mT @ q_nope
    return Factors(q_rope, components[kept], q_nope, latent, k_up, v_up, index_query, index_key)
