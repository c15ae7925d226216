"""The tensors and page fields of the MLA families. Imports no torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from kvbaton.engine.cache.layout import PageField, precise_dtype, token_fields
from kvbaton.engine.checkpoint.formats import FP8
from kvbaton.engine.checkpoint.tensor_spec import Split, TensorSpec
from kvbaton.engine.models.causal_lm import CausalLM
from kvbaton.engine.models.family import RowWidths
from kvbaton.engine.models.mla_builder import EMBEDDING, OUTPUT_HEAD, MlaBuilder
from kvbaton.engine.models.mla_settings import MlaSettings
from kvbaton.engine.models.mlp_builder import MLP_MODULES, MlpModules

if TYPE_CHECKING:
    from kvbaton.engine.cache.pool import ModelFields
    from kvbaton.engine.checkpoint.loader import WeightLoader
    from kvbaton.engine.models.family import TensorSpecs
    from kvbaton.engine.models.rope import RotaryTables


@dataclass(frozen=True)
class MlaConfig(MlaSettings):
    """As it stands this is DeepSeek-V3's family, and the other MLA families subclass it."""

    BUILDER: ClassVar[type[MlaBuilder]] = MlaBuilder

    def build(self, weights: WeightLoader, fields: ModelFields, rotary: RotaryTables) -> CausalLM:
        return CausalLM(self, weights, self.BUILDER(self, weights, fields, rotary))

    @property
    def row_widths(self) -> RowWidths:
        query = self.qk_nope_head_dim + self.qk_rope_head_dim
        return RowWidths(
            hidden=self.hidden_size,
            residual=self.hidden_size,
            attention=self.num_attention_heads * (query + 2 * self.kv_lora_rank + self.v_head_dim),
            expert=2 * self.moe_intermediate_size,
            rotation=self.qk_rope_head_dim,
        )

    def page_fields(self, cache_dtype: str, page_size: int) -> Iterator[PageField]:
        for layer in range(len(self.has_experts)):
            for field in self.layer_fields(layer, cache_dtype, page_size):
                yield field._replace(layer=layer)
        if self.has_mtp:
            yield PageField("carry", "float32", slots=1, width=self.hidden_size, is_ring=True)

    def layer_fields(self, layer: int, cache_dtype: str, page_size: int) -> Iterator[PageField]:
        if not self.qk_rope_head_dim:  # an empty field must come before another, to have an offset in the page
            yield PageField(f"{layer}.rope", precise_dtype(cache_dtype), page_size, width=0)
        yield from token_fields(f"{layer}.latent", cache_dtype, page_size, self.kv_lora_rank)
        if self.qk_rope_head_dim:
            yield from token_fields(f"{layer}.rope", precise_dtype(cache_dtype), page_size, self.qk_rope_head_dim)

    def list_tensors(self) -> Iterator[tuple[str, TensorSpec]]:
        vocabulary = TensorSpec((self.vocab_size, self.hidden_size), Split.ROWS)
        draft_rows = self.draft_vocab_size if self.draft_vocab_size < self.vocab_size else 0
        head = vocabulary._replace(draft_rows=draft_rows)
        embedding = head if self.tie_word_embeddings else vocabulary
        # A tied head is packed apart from the embedding. A draft head is some rows again, in int8.
        copies = 1 + self.tie_word_embeddings + draft_rows / self.vocab_size / 2
        yield EMBEDDING, embedding._replace(copies=copies, is_embedding=True)
        yield "model.norm.weight", TensorSpec((self.hidden_size,))
        if not self.tie_word_embeddings:
            yield OUTPUT_HEAD, head
        for layer in range(len(self.has_experts)):
            for name, spec in self.layer_tensors(layer).items():
                yield f"model.layers.{layer}.{name}", spec._replace(layer=layer)

    def layer_tensors(self, layer: int) -> TensorSpecs:
        """Returns a layer's tensors, by their names within the layer."""
        hidden = self.hidden_size
        norm = TensorSpec((hidden,))
        tensors = {"input_layernorm.weight": norm, "post_attention_layernorm.weight": norm}
        tensors |= _under("self_attn", self.attention_tensors(layer))
        if self.has_experts[layer]:
            tensors |= _under(self.mlp_module(layer), self.moe_tensors())
        else:
            tensors |= _under(self.mlp_module(layer), self.mlp_tensors(MLP_MODULES, hidden, self.intermediate_size))
        if layer == self.num_hidden_layers:
            tensors["enorm.weight"] = norm
            tensors["hnorm.weight"] = norm
            tensors["shared_head.norm.weight"] = norm
            tensors["eh_proj.weight"] = TensorSpec((hidden, 2 * hidden), Split.REPLICATED)
        return tensors

    def attention_tensors(self, layer: int) -> TensorSpecs:
        """Returns the tensors of a layer's attention, by their names within `self_attn`."""
        hidden = self.hidden_size
        heads = self.num_attention_heads
        q_width = heads * (self.qk_nope_head_dim + self.qk_rope_head_dim)
        if self.q_lora_rank:
            tensors = {
                "q_a_proj.weight": projection(self.q_lora_rank, hidden),
                "q_a_layernorm.weight": TensorSpec((self.q_lora_rank,)),
                "q_b_proj.weight": projection(q_width, self.q_lora_rank, Split.OUTPUTS),
            }
        else:
            tensors = {"q_proj.weight": projection(q_width, hidden, Split.OUTPUTS)}
        kv_down = projection(self.kv_lora_rank + self.qk_rope_head_dim, hidden)
        tensors |= {
            "kv_a_proj_with_mqa.weight": kv_down,
            "kv_a_layernorm.weight": TensorSpec((self.kv_lora_rank,)),
            **self._kv_up_tensors(layer),
            "o_proj.weight": projection(hidden, heads * self.v_head_dim, Split.INPUTS),
        }
        for module in ("q_a_proj", "kv_a_proj_with_mqa", "o_proj"):
            weight = tensors.get(f"{module}.weight")
            if self.attention_bias and weight:
                tensors[f"{module}.bias"] = TensorSpec((weight.shape[0],))
        return tensors

    def _kv_up_tensors(self, layer: int) -> TensorSpecs:
        heads = self.num_attention_heads
        latent = self.kv_lora_rank
        if layer in self.split_kv_up_layers:
            return {
                "k_b_proj.weight": projection(heads * latent, self.qk_nope_head_dim, Split.OUTPUTS),
                "v_b_proj.weight": projection(heads * self.v_head_dim, latent, Split.OUTPUTS),
            }
        kv_up = projection(heads * (self.qk_nope_head_dim + self.v_head_dim), latent, Split.ROWS)
        return {"kv_b_proj.weight": kv_up._replace(widened=True)}

    @staticmethod
    def mlp_tensors(modules: MlpModules, outer: int, inner: int) -> TensorSpecs:
        return {
            f"{modules.gate}.weight": projection(inner, outer, Split.OUTPUTS),
            f"{modules.up}.weight": projection(inner, outer, Split.OUTPUTS),
            f"{modules.down}.weight": projection(outer, inner, Split.INPUTS),
        }

    def moe_tensors(self) -> TensorSpecs:
        """Returns the tensors of an MoE block, by their names within the block."""
        tensors = {"gate.weight": TensorSpec((self.n_routed_experts, self.hidden_size))}
        if self.ROUTER_HAS_BIAS:
            tensors["gate.e_score_correction_bias"] = TensorSpec((self.n_routed_experts,))
        of_each_expert = self.expert_tensors()
        for expert in range(self.n_routed_experts):
            for name, spec in of_each_expert.items():
                tensors[f"experts.{expert}.{name}"] = spec._replace(expert=expert, split=Split.REPLICATED)
        if self.n_shared_experts:
            inner = self.moe_intermediate_size * self.n_shared_experts
            tensors |= _under("shared_experts", self.mlp_tensors(MLP_MODULES, self.hidden_size, inner))
        return tensors

    def expert_tensors(self) -> TensorSpecs:
        return self.mlp_tensors(self.EXPERT_MODULES, self.hidden_size, self.moe_intermediate_size)


def _under(module: str, tensors: TensorSpecs) -> TensorSpecs:
    return {f"{module}.{name}": spec for name, spec in tensors.items()}


def projection(outputs: int, inputs: int, split: Split = Split.REPLICATED) -> TensorSpec:
    """Describes a matrix that the family's quantized checkpoints store in FP8."""
    return TensorSpec((outputs, inputs), split, quantized_as=FP8)
