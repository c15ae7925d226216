"""DeepSeek-V3.2 and GLM-5: MLA, a sparse indexer, dense and MoE layers, and one MTP layer.

An unsliced model uses only ops and views, so that a backend can record it.
"""

from functools import partial

import torch
from torch import Tensor

from kvbaton.engine.batch import Batch
from kvbaton.engine.distributed.group import Slice, Sliced
from kvbaton.engine.models import rope
from kvbaton.engine.models.hub_config import ModelConfig
from kvbaton.engine.models.loader import Weights
from kvbaton.kernels.ops import Cache, Matrix, Norming, Rotation, Routing, Scaled

_INNER_EPS = 1e-6  # of the latent and index norms, whatever the config says


def _cache(fields: dict[str, Tensor], name: str) -> Cache:
    return Scaled(fields[name], fields[f"{name}_scale"]) if f"{name}_scale" in fields else fields[name]


class Indexer:
    """Picks the `index_topk` positions that a row attends to. Constant factors are left out: they change no rank."""

    def __init__(self, c: ModelConfig, w: Weights, prefix: str, keys: Cache, rotations: Tensor) -> None:
        self.c, self.ops, self.keys, self.rotations = c, w.ops, keys, rotations
        self.query, self.head_weights = w.linear(f"{prefix}.wq_b"), w.linear(f"{prefix}.weights_proj")
        self.norm = Norming(w.vector(f"{prefix}.k_norm.weight"), _INNER_EPS, w.vector(f"{prefix}.k_norm.bias"))

    def _rotation(self, batch: Batch) -> Rotation:
        return Rotation(batch.rows.positions, self.rotations, self.c.model_type == "glm_moe_dsa")

    def store(self, key: Tensor, batch: Batch) -> None:
        self.ops.store(self.keys, batch.slots, key, self.norm, self._rotation(batch))

    def select(self, x: Tensor, q_low: Tensor, batch: Batch, first: int) -> Tensor | None:
        c, ops = self.c, self.ops
        if batch.rows.context <= c.index_topk:
            return None
        query = ops.linear(q_low, self.query).unflatten(1, (c.index_n_heads, -1))
        ops.rope(query[..., : c.qk_rope_head_dim], *self._rotation(batch))
        return ops.select(query, ops.linear(x, self.head_weights), self.keys, batch.rows, first, c.index_topk)


class Heads:
    """One slice of a layer's heads."""

    def __init__(self, c: ModelConfig, w: Weights, prefix: str, part: Slice) -> None:
        self.count, width = c.num_attention_heads // part.of, c.qk_nope_head_dim + c.v_head_dim
        self.q_up, self.out = w.linear(f"{prefix}.q_b_proj", outputs=part), w.linear(f"{prefix}.o_proj", inputs=part)
        # Heads cut across FP8 blocks, and the key half is transposed, so this one matrix is widened.
        kv_up = w.read(f"{prefix}.kv_b_proj.weight", (part.cut(c.num_attention_heads * width),)).unflatten(
            0, (-1, width)
        )
        self.k_up = w.pack(kv_up[:, : c.qk_nope_head_dim].mT) if c.qk_nope_head_dim else None
        self.v_up = w.pack(kv_up[:, c.qk_nope_head_dim :])


class Attention:
    """MLA with `kv_b_proj` absorbed: heads attend straight to the cached latent, which every rank has."""

    def __init__(self, c: ModelConfig, w: Weights, layer: int, cache: dict[str, Tensor], rotations: Tensor) -> None:
        prefix = f"model.layers.{layer}.self_attn"
        self.c, self.ops, self.rotations, self.scale = c, w.ops, rotations, rope.softmax_scale(c)
        self.cache = _cache(cache, f"{layer}.latent"), cache[f"{layer}.rope"]
        self.first = int(layer == c.num_hidden_layers)  # slot 0 has no MTP row
        modules = [f"{prefix}.q_a_proj", f"{prefix}.kv_a_proj_with_mqa"]
        self.widths = [c.q_lora_rank, c.kv_lora_rank, c.qk_rope_head_dim, 0]
        self.indexer = None
        if c.has_indexer[layer]:
            self.indexer = Indexer(c, w, f"{prefix}.indexer", _cache(cache, f"{layer}.index"), rotations)
            modules.append(f"{prefix}.indexer.wk")
            self.widths[3] = c.index_head_dim
        self.down = w.linear(*modules)
        self.q_norm = w.vector(f"{prefix}.q_a_layernorm.weight")
        self.kv_norm = Norming(w.vector(f"{prefix}.kv_a_layernorm.weight"), _INNER_EPS)
        self.heads = Sliced(w.group, lambda part: Heads(c, w, prefix, part))

    def store(self, x: Tensor, batch: Batch) -> Tensor:
        """Write the rows' state to their pages. Returns the rest of the projection, which the query needs."""
        ops = self.ops
        q_low, latent, k_rope, index_key = ops.linear(x, self.down).split(self.widths, 1)
        ops.store(self.cache[0], batch.slots, latent, self.kv_norm, None)
        ops.store(self.cache[1], batch.slots, k_rope, None, Rotation(batch.rows.positions, self.rotations, True))
        if self.indexer:
            self.indexer.store(index_key, batch)
        return q_low

    def __call__(
        self, x: Tensor, residual: Tensor, batch: Batch, selected: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """A layer without an indexer keeps the selection that it is given."""
        c, ops = self.c, self.ops
        q_low = ops.norm(self.store(x, batch), self.q_norm, _INNER_EPS)
        if self.indexer:
            selected = self.indexer.select(x, q_low, batch, self.first)

        def attend(heads: Heads, residual: Tensor | None) -> Tensor:
            query = ops.linear(q_low, heads.q_up).unflatten(1, (heads.count, -1))
            q_nope, q_rope = query.split([c.qk_nope_head_dim, c.qk_rope_head_dim], 2)
            ops.rope(q_rope, batch.rows.positions, self.rotations, True)
            q_latent = q_nope if heads.k_up is None else ops.linear(q_nope, heads.k_up)
            mixed = ops.attend((q_latent, q_rope), self.cache, batch.rows, self.first, selected, self.scale)
            return ops.linear(ops.linear(mixed, heads.v_up).flatten(1), heads.out, residual)

        return self.heads.total(attend, residual), selected


class Mlp:
    """One slice of the inner width."""

    def __init__(self, w: Weights, prefix: str, part: Slice) -> None:
        self.ops = w.ops
        self.gate_up = w.linear(f"{prefix}.gate_proj", f"{prefix}.up_proj", outputs=part)
        self.down = w.linear(f"{prefix}.down_proj", inputs=part)

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self.ops.linear(self.ops.swiglu(self.ops.linear(x, self.gate_up)), self.down, residual)


class Moe:
    """One slice of the routed experts, and of the shared expert's width."""

    def __init__(self, c: ModelConfig, w: Weights, prefix: str, part: Slice) -> None:
        self.ops, self.ours = w.ops, part.cut(c.n_routed_experts)
        self.routing = Routing(
            c.num_experts_per_tok, c.n_group, c.topk_group, c.norm_topk_prob, c.routed_scaling_factor
        )
        self.gate = w.ops.pack(w.vector(f"{prefix}.gate.weight"))  # always float32: a rounding here changes experts
        self.bias = w.vector(f"{prefix}.gate.e_score_correction_bias")
        self.gate_up = w.experts(f"{prefix}.experts", self.ours, "gate_proj", "up_proj")
        self.down = w.experts(f"{prefix}.experts", self.ours, "down_proj")
        self.shared = Mlp(w, f"{prefix}.shared_experts", part) if c.n_shared_experts else None

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        chosen, weights = self.ops.route(self.ops.linear(x, self.gate), self.bias, self.routing)
        chosen = chosen - self.ours.start if self.ours.start else chosen
        residual = self.shared(x, residual) if self.shared else torch.zeros_like(x) if residual is None else residual
        return self.ops.experts(x, self.gate_up, self.down, chosen, weights, residual)


class Vocabulary:
    """One slice of the embedding and of the output heads."""

    def __init__(self, c: ModelConfig, w: Weights, part: Slice) -> None:
        def head(size: int) -> Matrix:
            rows = w.read("model.embed_tokens.weight" if c.tie_word_embeddings else "lm_head.weight", (part.cut(size),))
            short = -(-size // part.of) - len(rows)
            rows = torch.nn.functional.pad(rows, (0, 0, 0, short)) if short else rows
            return w.pack(rows, rough=size < c.vocab_size)  # a head of the drafts' own changes no answer

        self.ops, self.ours, self.whole = w.ops, part.cut(c.vocab_size), part.of == 1
        self.embedding = w.read("model.embed_tokens.weight", (self.ours,)).to(w.dtype, copy=True)[:, None]
        self.heads = {size: head(size) for size in sorted({c.vocab_size, c.draft_vocab_size})}

    def embed(self, tokens: Tensor) -> Tensor:
        """Zeros for other slices' tokens."""
        if self.whole:
            return self.ops.read(self.embedding, tokens)
        slots = torch.where(tokens < self.ours.stop, tokens - self.ours.start, -1)
        return self.ops.read(self.embedding, slots, self.ops.empty(len(tokens), self.embedding.shape[2]).zero_())


class Norm:
    def __init__(self, c: ModelConfig, w: Weights, name: str) -> None:
        self.ops, self.weight, self.eps = w.ops, w.vector(f"{name}.weight"), float(c.rms_norm_eps)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self.ops.norm(x, self.weight, self.eps, out=out)


class Layer:
    def __init__(self, c: ModelConfig, w: Weights, layer: int, cache: dict[str, Tensor], rotations: Tensor) -> None:
        prefix = f"model.layers.{layer}"
        self.attention_norm = Norm(c, w, f"{prefix}.input_layernorm")
        self.attention = Attention(c, w, layer, cache, rotations)
        self.mlp_norm = Norm(c, w, f"{prefix}.post_attention_layernorm")
        make = partial(Moe, c, w) if c.has_experts[layer] else partial(Mlp, w)
        self.mlp = Sliced[Moe | Mlp](w.group, lambda part: make(f"{prefix}.mlp", part))

    def __call__(self, x: Tensor, batch: Batch, selected: Tensor | None) -> tuple[Tensor, Tensor | None]:
        x, selected = self.attention(self.attention_norm(x), x, batch, selected)
        normed = self.mlp_norm(x)
        return self.mlp.total(lambda mlp, residual: mlp(normed, residual), x), selected


class Mtp:
    """The row at slot j is f(hidden[j-1], token[j]), so a page never depends on a token after its end."""

    def __init__(self, c: ModelConfig, w: Weights, cache: dict[str, Tensor], rotations: Tensor) -> None:
        prefix = f"model.layers.{c.num_hidden_layers}"
        self.ops, self.carry = w.ops, cache["carry"]
        self.enorm, self.hnorm = Norm(c, w, f"{prefix}.enorm"), Norm(c, w, f"{prefix}.hnorm")
        self.eh_proj = w.linear(f"{prefix}.eh_proj")
        self.layer = Layer(c, w, c.num_hidden_layers, cache, rotations)
        self.norm = Norm(c, w, f"{prefix}.shared_head.norm")

    def _input(self, embedded: Tensor, before: Tensor) -> Tensor:
        rows, width = embedded.shape
        both = self.ops.empty(rows, 2 * width)
        self.enorm(embedded, out=both[:, :width])
        self.hnorm(before, out=both[:, width:])
        return self.ops.linear(both, self.eh_proj)

    def store(self, embedded: Tensor, hidden: Tensor, batch: Batch) -> None:
        """Write the MTP rows from the target's true hidden states. Slot 0 gets filler that nothing reads."""
        before = self.ops.read(self.carry, batch.carries, out=self.ops.read(hidden[:, None], batch.previous))
        self.layer.attention.store(self.layer.attention_norm(self._input(embedded, before)), batch)

    def __call__(self, embedded: Tensor, before: Tensor, batch: Batch) -> Tensor:
        return self.norm(self.layer(self._input(embedded, before), batch, None)[0])


class Model:
    def __init__(self, c: ModelConfig, w: Weights, cache: dict[str, Tensor], rotations: Tensor) -> None:
        self.config, self.ops = c, w.ops
        self.vocabulary = Sliced(w.group, partial(Vocabulary, c, w))
        self.layers = [Layer(c, w, layer, cache, rotations) for layer in range(c.num_hidden_layers)]
        self.norm = Norm(c, w, "model.norm")
        self.mtp = Mtp(c, w, cache, rotations) if c.mtp else None

    def embed(self, batch: Batch) -> Tensor:
        return self.vocabulary.total(lambda part, _: part.embed(batch.tokens), None)

    def logits(self, hidden: Tensor, draft: bool = False) -> Tensor:
        """Whole on every rank, so each samples the same tokens for itself."""
        size = self.config.draft_vocab_size if draft else self.config.vocab_size
        return self.vocabulary.joined(lambda part: self.ops.linear(hidden, part.heads[size]), size)

    def forward(self, batch: Batch) -> Tensor:
        """Final hidden states. Writes every per-token field of the rows' slots, speculating or not."""
        x = embedded = self.embed(batch)
        selected = None
        for layer in self.layers:
            x, selected = layer(x, batch, selected)
        hidden = self.norm(x)
        if self.mtp:
            self.mtp.store(embedded, hidden, batch)
        return hidden
