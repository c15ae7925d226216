"""DeepSeek-V3.2: MLA with a sparse indexer, dense and then MoE layers, and one MTP layer. Imports no torch."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from kvbaton.engine.cache.layout import PageField, token_fields
from kvbaton.engine.models import hub_config
from kvbaton.engine.models.family import Activations, ModelConfig, TensorSpec
from kvbaton.engine.models.layers.decoder import DecoderLayer, MtpDecoderLayer
from kvbaton.engine.models.layers.mla import Indexer, MlaAttention, MlaHeads
from kvbaton.engine.models.layers.mlp import Mlp, Moe
from kvbaton.engine.models.layers.norm import RMSNorm
from kvbaton.engine.models.layers.vocabulary import Vocabulary
from kvbaton.kernels.ops import Norming, Routing

if TYPE_CHECKING:
    from torch import Tensor

    from kvbaton.engine.batch import Batch
    from kvbaton.engine.cache.pool import ModelFields
    from kvbaton.engine.distributed.group import Shard
    from kvbaton.engine.models.loader import WeightLoader
    from kvbaton.engine.models.rope import RotaryTables

Tensors = dict[str, TensorSpec]

_INNER_EPS = 1e-6  # of the latent and index norms. transformers fixes it too, whatever the config says
_EMBEDDING = "model.embed_tokens.weight"
_ONLY_SUPPORTED = {
    "hidden_act": "silu",
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "mlp_bias": False,
}


@dataclass(frozen=True)
class DeepseekV32Config(ModelConfig):
    """Fields have the hub's names. The MTP layer counts as layer `num_hidden_layers`."""

    hidden_size: int
    num_attention_heads: int
    q_lora_rank: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    intermediate_size: int
    moe_intermediate_size: int
    n_routed_experts: int
    n_shared_experts: int
    num_experts_per_tok: int
    n_group: int
    topk_group: int
    norm_topk_prob: bool
    routed_scaling_factor: float
    rms_norm_eps: float
    attention_bias: bool
    tie_word_embeddings: bool
    draft_vocab_size: int  # `kvbaton fit` adds this key: the MTP layer drafts only ids below it
    rope: hub_config.RopeSettings
    has_indexer: tuple[bool, ...]  # for each layer, the MTP layer included
    has_experts: tuple[bool, ...]

    INDEXER_ROPE_INTERLEAVED: ClassVar[bool] = False
    # What transformers assumes for the keys that a config leaves out.
    DEFAULTS: ClassVar[dict[str, Any]] = {
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "rms_norm_eps": 1e-6,
        "attention_bias": False,
        "tie_word_embeddings": False,
        "max_position_embeddings": 163840,
        "first_k_dense_replace": 3,
    }

    @classmethod
    def from_hub(cls, raw: dict[str, Any], tensor_names: Collection[str] | None) -> Self:
        implied = {"n_routed_experts": raw.get("num_experts") or 256, "draft_vocab_size": raw.get("vocab_size")}
        raw = cls.DEFAULTS | implied | {key: value for key, value in raw.items() if value is not None}
        hub_config.require_values(raw, _ONLY_SUPPORTED)
        scalars = hub_config.read_scalars(cls, raw, may_be_zero=("qk_nope_head_dim", "n_shared_experts"))
        num_layers = raw["num_hidden_layers"]
        by_depth = ["dense" if layer < raw["first_k_dense_replace"] else "sparse" for layer in range(num_layers + 1)]
        mlp_types = raw.get("mlp_layer_types", by_depth)[:num_layers]
        if len(mlp_types) < num_layers:
            raise ValueError("mlp_layer_types must cover every layer")
        has_indexer = cls.read_indexers(raw)
        if _has_mtp_layer(raw, tensor_names):
            mlp_types.append(raw.get("mtp_mlp_layer_types", by_depth)[-1])
            has_indexer.append(True)
        return cls(
            model_type=raw["model_type"],
            dtype=hub_config.read_dtype(raw),
            rope=hub_config.read_rope(raw),
            has_indexer=tuple(has_indexer),
            has_experts=tuple(kind == "sparse" for kind in mlp_types),
            **scalars,
        )

    @classmethod
    def read_indexers(cls, raw: dict[str, Any]) -> list[bool]:
        """Whether each layer, without the MTP layer, has an indexer of its own."""
        return [True for _ in range(raw["num_hidden_layers"])]

    def __post_init__(self) -> None:
        if self.qk_rope_head_dim % 2 or self.qk_rope_head_dim > self.index_head_dim:
            raise ValueError("qk_rope_head_dim must be even, and at most index_head_dim")
        if self.draft_vocab_size > self.vocab_size:
            raise ValueError("draft_vocab_size is larger than vocab_size")
        group_size, uneven = divmod(self.n_routed_experts, self.n_group)
        too_few = self.topk_group > self.n_group or self.num_experts_per_tok > self.topk_group * group_size
        if any(self.has_experts) and (uneven or too_few):
            raise ValueError(
                "n_group must divide n_routed_experts, and topk_group groups must hold num_experts_per_tok"
            )

    @property
    def has_mtp(self) -> bool:
        return len(self.has_indexer) > self.num_hidden_layers

    def without_mtp(self) -> Self:
        count = self.num_hidden_layers
        return replace(self, has_indexer=self.has_indexer[:count], has_experts=self.has_experts[:count])

    @property
    def dense_context(self) -> int:
        return self.index_topk

    @property
    def softmax_scale(self) -> float:
        scale: float = (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5
        if self.rope["rope_type"] != "default" and self.rope.get("mscale_all_dim"):
            scale *= hub_config.yarn_mscale(self.rope["factor"], self.rope["mscale_all_dim"]) ** 2
        return scale

    def sharded_sizes(self) -> list[int]:
        sizes = [self.num_attention_heads]
        if not all(self.has_experts):
            sizes.append(self.intermediate_size)
        if any(self.has_experts):
            sizes += [self.n_routed_experts, self.moe_intermediate_size * self.n_shared_experts]
        return sizes

    def page_fields(self, cache_dtype: str, page_size: int) -> Iterator[PageField]:
        rope_dtype = "bfloat16" if cache_dtype == "fp8_e4m3" else cache_dtype
        for layer, has_indexer in enumerate(self.has_indexer):
            yield from token_fields(f"{layer}.latent", cache_dtype, page_size, self.kv_lora_rank)
            yield from token_fields(f"{layer}.rope", rope_dtype, page_size, self.qk_rope_head_dim)
            if has_indexer:
                yield from token_fields(f"{layer}.index", cache_dtype, page_size, self.index_head_dim)
        if self.has_mtp:
            yield PageField("carry", "float32", slots=1, width=self.hidden_size)

    def fingerprint_values(self) -> dict[str, Any]:
        """Spelled out, so that renaming or adding a field cannot orphan stored pages."""
        return {
            "model_type": self.model_type,
            "dtype": self.dtype,
            "vocab_size": self.vocab_size,
            "draft_vocab_size": self.draft_vocab_size,
            "tie_word_embeddings": self.tie_word_embeddings,
            "hidden_size": self.hidden_size,
            "num_hidden_layers": self.num_hidden_layers,
            "rms_norm_eps": self.rms_norm_eps,
            "max_position_embeddings": self.max_position_embeddings,
            "rope": self.rope,
            "num_attention_heads": self.num_attention_heads,
            "attention_bias": self.attention_bias,
            "q_lora_rank": self.q_lora_rank,
            "kv_lora_rank": self.kv_lora_rank,
            "qk_nope_head_dim": self.qk_nope_head_dim,
            "qk_rope_head_dim": self.qk_rope_head_dim,
            "v_head_dim": self.v_head_dim,
            "has_indexer": self.has_indexer,
            "index_n_heads": self.index_n_heads,
            "index_head_dim": self.index_head_dim,
            "index_topk": self.index_topk,
            "intermediate_size": self.intermediate_size,
            "has_experts": self.has_experts,
            "moe_intermediate_size": self.moe_intermediate_size,
            "n_routed_experts": self.n_routed_experts,
            "n_shared_experts": self.n_shared_experts,
            "num_experts_per_tok": self.num_experts_per_tok,
            "n_group": self.n_group,
            "topk_group": self.topk_group,
            "norm_topk_prob": self.norm_topk_prob,
            "routed_scaling_factor": self.routed_scaling_factor,
        }

    def list_tensors(self) -> Iterator[tuple[str, TensorSpec]]:
        vector = TensorSpec((self.hidden_size,))
        vocabulary = TensorSpec((self.vocab_size, self.hidden_size), sharded=True)
        yield _EMBEDDING, vocabulary
        yield "model.norm.weight", vector
        if not self.tie_word_embeddings:
            yield "lm_head.weight", vocabulary
        for layer in range(len(self.has_indexer)):
            tensors = {"input_layernorm.weight": vector, "post_attention_layernorm.weight": vector}
            tensors |= self._attention_tensors(self.has_indexer[layer])
            tensors |= (
                self._moe_tensors() if self.has_experts[layer] else self._mlp_tensors("mlp", self.intermediate_size)
            )
            if layer == self.num_hidden_layers:
                tensors |= {f"{norm}.weight": vector for norm in ("enorm", "hnorm", "shared_head.norm")}
                tensors["eh_proj.weight"] = TensorSpec((self.hidden_size, 2 * self.hidden_size))
            yield from ((f"model.layers.{layer}.{name}", spec) for name, spec in tensors.items())

    def _attention_tensors(self, has_indexer: bool) -> Tensors:
        hidden, heads = self.hidden_size, self.num_attention_heads
        q_width = heads * (self.qk_nope_head_dim + self.qk_rope_head_dim)
        kv_width = heads * (self.qk_nope_head_dim + self.v_head_dim)
        tensors = {
            "q_a_proj.weight": _projection(self.q_lora_rank, hidden),
            "q_a_layernorm.weight": TensorSpec((self.q_lora_rank,)),
            "q_b_proj.weight": _projection(q_width, self.q_lora_rank, sharded=True),
            "kv_a_proj_with_mqa.weight": _projection(self.kv_lora_rank + self.qk_rope_head_dim, hidden),
            "kv_a_layernorm.weight": TensorSpec((self.kv_lora_rank,)),
            "kv_b_proj.weight": _projection(kv_width, self.kv_lora_rank, sharded=True)._replace(widened=True),
            "o_proj.weight": _projection(hidden, heads * self.v_head_dim, sharded=True),
        }
        if self.attention_bias:
            for module in ("q_a_proj", "kv_a_proj_with_mqa", "o_proj"):
                tensors[f"{module}.bias"] = TensorSpec(tensors[f"{module}.weight"].shape[:1])
        if has_indexer:
            tensors["indexer.wq_b.weight"] = _projection(self.index_n_heads * self.index_head_dim, self.q_lora_rank)
            tensors["indexer.wk.weight"] = _projection(self.index_head_dim, hidden)
            tensors["indexer.k_norm.weight"] = tensors["indexer.k_norm.bias"] = TensorSpec((self.index_head_dim,))
            tensors["indexer.weights_proj.weight"] = TensorSpec((self.index_n_heads, hidden))
        return {f"self_attn.{name}": spec for name, spec in tensors.items()}

    def _mlp_tensors(self, prefix: str, inner: int) -> Tensors:
        return {
            f"{prefix}.gate_proj.weight": _projection(inner, self.hidden_size, sharded=True),
            f"{prefix}.up_proj.weight": _projection(inner, self.hidden_size, sharded=True),
            f"{prefix}.down_proj.weight": _projection(self.hidden_size, inner, sharded=True),
        }

    def _moe_tensors(self) -> Tensors:
        tensors = {
            "mlp.gate.weight": TensorSpec((self.n_routed_experts, self.hidden_size)),
            "mlp.gate.e_score_correction_bias": TensorSpec((self.n_routed_experts,)),
        }
        for expert in range(self.n_routed_experts):
            tensors |= self._mlp_tensors(f"mlp.experts.{expert}", self.moe_intermediate_size)
        if self.n_shared_experts:
            tensors |= self._mlp_tensors("mlp.shared_experts", self.moe_intermediate_size * self.n_shared_experts)
        return tensors

    def build(self, weights: WeightLoader, fields: ModelFields, rotary: RotaryTables) -> DeepseekV32Model:
        rotations = rotary.table(self.rope, self.qk_rope_head_dim, self.max_position_embeddings)
        return DeepseekV32Model(_Builder(self, weights, fields, rotations))


def _projection(outputs: int, inputs: int, sharded: bool = False) -> TensorSpec:
    return TensorSpec((outputs, inputs), sharded, usually_fp8=True)


def _has_mtp_layer(raw: dict[str, Any], tensor_names: Collection[str] | None) -> bool:
    key = "num_nextn_predict_layers" if "num_nextn_predict_layers" in raw else "num_mtp_layers"
    if raw.get(key, 0) not in (0, 1):
        raise ValueError(f"{key} is {raw[key]!r}, and only one MTP layer is supported")
    # When transformers saves a model, it drops that layer's tensors and keeps the key.
    prefix = f"model.layers.{raw['num_hidden_layers']}."
    return bool(raw.get(key)) and (tensor_names is None or any(name.startswith(prefix) for name in tensor_names))


@dataclass
class _Builder:
    """Makes the shared layers out of this family's tensors and page fields."""

    config: DeepseekV32Config
    weights: WeightLoader
    fields: ModelFields
    rotations: Tensor

    def norm(self, module: str, eps: float | None = None) -> RMSNorm:
        return RMSNorm(
            self.weights.ops, self.weights.float32(f"{module}.weight"), eps or float(self.config.rms_norm_eps)
        )

    def decoder_layer(self, layer: int) -> DecoderLayer:
        prefix = f"model.layers.{layer}"
        make_mlp = self._moe if self.config.has_experts[layer] else self._mlp
        return DecoderLayer(
            attention_norm=self.norm(f"{prefix}.input_layernorm"),
            attention=self._attention(f"{prefix}.self_attn", layer),
            mlp_norm=self.norm(f"{prefix}.post_attention_layernorm"),
            mlp=self.weights.group.shard(lambda shard: make_mlp(f"{prefix}.mlp", shard)),
        )

    def mtp_layer(self) -> MtpDecoderLayer:
        prefix = f"model.layers.{self.config.num_hidden_layers}"
        return MtpDecoderLayer(
            ops=self.weights.ops,
            embedding_norm=self.norm(f"{prefix}.enorm"),
            hidden_norm=self.norm(f"{prefix}.hnorm"),
            projection=self.weights.linear(f"{prefix}.eh_proj"),
            layer=self.decoder_layer(self.config.num_hidden_layers),
            final_norm=self.norm(f"{prefix}.shared_head.norm"),
            carry=self.fields["carry"],
        )

    def _attention(self, prefix: str, layer: int) -> MlaAttention:
        config, weights = self.config, self.weights
        down_modules = [f"{prefix}.q_a_proj", f"{prefix}.kv_a_proj_with_mqa"]
        if config.has_indexer[layer]:
            down_modules.append(f"{prefix}.indexer.wk")
        return MlaAttention(
            ops=weights.ops,
            q_lora_rank=config.q_lora_rank,
            kv_lora_rank=config.kv_lora_rank,
            nope_dim=config.qk_nope_head_dim,
            rope_dim=config.qk_rope_head_dim,
            down=weights.linear(*down_modules),
            q_norm=self.norm(f"{prefix}.q_a_layernorm", _INNER_EPS),
            latent_norm=Norming(weights.float32(f"{prefix}.kv_a_layernorm.weight"), _INNER_EPS),
            heads=weights.group.shard(lambda shard: self._heads(prefix, shard)),
            indexer=self._indexer(f"{prefix}.indexer", layer) if config.has_indexer[layer] else None,
            rotations=self.rotations,
            softmax_scale=config.softmax_scale,
            latent_cache=self.fields.with_scales(f"{layer}.latent"),
            rope_cache=self.fields[f"{layer}.rope"],
            first_position=1 if layer == config.num_hidden_layers else 0,  # the MTP layer has no row for token 0
        )

    def _heads(self, prefix: str, shard: Shard) -> MlaHeads:
        config, weights = self.config, self.weights
        nope_dim = config.qk_nope_head_dim
        head_width = nope_dim + config.v_head_dim
        # Heads cut across FP8 blocks, and the key half is transposed, so this one matrix is widened.
        kv_up = weights.read(f"{prefix}.kv_b_proj.weight", (shard.part_of(config.num_attention_heads * head_width),))
        kv_up = kv_up.unflatten(0, (-1, head_width))  # [heads, nope + value, latent]
        return MlaHeads(
            num_heads=len(kv_up),
            q_up=weights.linear(f"{prefix}.q_b_proj", outputs=shard),
            k_up=weights.pack(kv_up[:, :nope_dim].mT) if nope_dim else None,
            v_up=weights.pack(kv_up[:, nope_dim:]),
            out=weights.linear(f"{prefix}.o_proj", inputs=shard),
        )

    def _indexer(self, prefix: str, layer: int) -> Indexer:
        config, weights = self.config, self.weights
        norm_weight, norm_bias = (weights.float32(f"{prefix}.k_norm.{name}") for name in ("weight", "bias"))
        return Indexer(
            ops=weights.ops,
            num_heads=config.index_n_heads,
            head_dim=config.index_head_dim,
            topk=config.index_topk,
            query=weights.linear(f"{prefix}.wq_b"),
            head_weights=weights.linear(f"{prefix}.weights_proj"),
            key_norm=Norming(norm_weight, _INNER_EPS, norm_bias),
            rotations=self.rotations,
            interleaved=config.INDEXER_ROPE_INTERLEAVED,
            key_cache=self.fields.with_scales(f"{layer}.index"),
        )

    def _mlp(self, prefix: str, shard: Shard) -> Mlp:
        return Mlp(
            ops=self.weights.ops,
            gate_up=self.weights.linear(f"{prefix}.gate_proj", f"{prefix}.up_proj", outputs=shard),
            down=self.weights.linear(f"{prefix}.down_proj", inputs=shard),
        )

    def _moe(self, prefix: str, shard: Shard) -> Moe:
        config, weights = self.config, self.weights
        experts = shard.part_of(config.n_routed_experts)
        return Moe(
            ops=weights.ops,
            routing=Routing(
                experts_per_token=config.num_experts_per_tok,
                groups=config.n_group,
                groups_per_token=config.topk_group,
                normalize=config.norm_topk_prob,
                scale=config.routed_scaling_factor,
            ),
            router=weights.ops.pack(weights.float32(f"{prefix}.gate.weight")),  # rounding it would change the experts
            router_bias=weights.float32(f"{prefix}.gate.e_score_correction_bias"),
            first_expert=experts.start,
            gate_up=weights.experts(f"{prefix}.experts", experts, "gate_proj", "up_proj"),
            down=weights.experts(f"{prefix}.experts", experts, "down_proj"),
            shared=self._mlp(f"{prefix}.shared_experts", shard) if config.n_shared_experts else None,
        )


class DeepseekV32Model:
    def __init__(self, builder: _Builder) -> None:
        config = builder.config
        self.ops = builder.weights.ops
        self.vocabulary = Vocabulary(
            builder.weights,
            embedding=_EMBEDDING,
            head=_EMBEDDING if config.tie_word_embeddings else "lm_head.weight",
            size=config.vocab_size,
            draft_size=config.draft_vocab_size,
        )
        self.layers = [builder.decoder_layer(layer) for layer in range(config.num_hidden_layers)]
        self.norm = builder.norm("model.norm")
        self.mtp = builder.mtp_layer() if config.has_mtp else None

    def embed(self, batch: Batch) -> Tensor:
        return self.vocabulary.embed(batch.tokens)

    def forward_layers(self, activations: Activations, batch: Batch, layers: range) -> Activations:
        for layer in layers:
            activations = self.layers[layer](activations, batch)
        return activations

    def forward(self, batch: Batch) -> Tensor:
        embedded = self.embed(batch)
        activations = self.forward_layers(Activations(embedded), batch, range(len(self.layers)))
        hidden = self.norm(activations.hidden)
        if self.mtp:
            self.mtp.store(embedded, hidden, batch)
        return hidden

    def logits(self, hidden: Tensor, draft: bool = False) -> Tensor:
        return self.vocabulary.logits(hidden, draft)
