"""Lists the tensors of a DeepSeek-V4 checkpoint."""

from collections.abc import Callable, Iterator

from kvbaton.engine.checkpoint.formats import FP8, MXFP4
from kvbaton.engine.checkpoint.tensor_spec import Split, TensorSpec
from kvbaton.engine.models.deepseek_v4.dspark_builder import dspark_tensors
from kvbaton.engine.models.deepseek_v4.settings import DeepseekV4Settings, LayerSpec
from kvbaton.engine.models.family import TensorSpecs
from kvbaton.engine.models.stream_gates import block_gate_tensors, gate_tensors


def list_tensors(
    config: DeepseekV4Settings, history: Callable[[LayerSpec], TensorSpecs]
) -> Iterator[tuple[str, TensorSpec]]:
    """`history` lists what a layer's attention has for its entries and its indexer."""
    vocabulary = TensorSpec((config.vocab_size, config.hidden_size), Split.ROWS)
    yield "embed.weight", vocabulary._replace(is_embedding=True)
    yield "head.weight", vocabulary
    yield from _final_norm(config).items()
    for number, layer in enumerate(config.layers):
        tensors = _decoder_layer(config, layer, history(layer))
        if layer in config.draft_layers[-1:]:
            tensors |= _final_norm(config) | (_mtp_projection(config) if config.has_mtp else {})
        for name, spec in tensors.items():
            yield f"{layer.prefix}.{name}", spec._replace(layer=number)
    if config.dspark:
        yield from dspark_tensors(config).items()


def _final_norm(config: DeepseekV4Settings) -> TensorSpecs:
    gates = gate_tensors(config, "hc_head", config.hc_mult, num_scales=1) if config.HAS_HEAD_GATES else {}
    return {"norm.weight": TensorSpec((config.hidden_size,))} | gates


def _mtp_projection(config: DeepseekV4Settings) -> TensorSpecs:
    norm = TensorSpec((config.hidden_size,))
    matrix = TensorSpec((config.hidden_size, config.hidden_size), Split.REPLICATED, FP8)
    return {
        "enorm.weight": norm,
        "hnorm.weight": norm,
        "e_proj.weight": matrix,
        "h_proj.weight": matrix,
    }


def _decoder_layer(config: DeepseekV4Settings, layer: LayerSpec, history: TensorSpecs) -> TensorSpecs:
    tensors = {f"attn.{name}": spec for name, spec in (_attention(config) | history).items()} | _moe(config, layer)
    for block in ("attn", "ffn"):
        tensors[f"{block}_norm.weight"] = TensorSpec((config.hidden_size,))
    return tensors | block_gate_tensors(config)


def _attention(config: DeepseekV4Settings) -> TensorSpecs:
    hidden = config.hidden_size
    q_rank = config.q_lora_rank
    out_rank = config.o_groups * config.o_lora_rank
    q_width = config.num_attention_heads * config.head_dim
    return {
        "wq_a.weight": TensorSpec((q_rank, hidden), Split.REPLICATED, FP8),
        "q_norm.weight": TensorSpec((q_rank,)),
        "wq_b.weight": TensorSpec((q_width, q_rank), Split.OUTPUTS, FP8),
        "wkv.weight": TensorSpec((config.head_dim, hidden), Split.REPLICATED, FP8),
        "kv_norm.weight": TensorSpec((config.head_dim,)),
        "attn_sink": TensorSpec((config.num_attention_heads,)),
        "wo_a.weight": TensorSpec((out_rank, q_width // config.o_groups), Split.OUTPUTS, FP8),
        "wo_b.weight": TensorSpec((hidden, out_rank), Split.INPUTS, FP8),
    }


def compressed_history(config: DeepseekV4Settings, layer: LayerSpec) -> TensorSpecs:
    tensors = _compressor(config, "compressor", layer, config.head_dim) if layer.ratio else {}
    if layer.has_indexer:
        tensors |= _compressor(config, "indexer.compressor", layer, config.index_head_dim) | index_query(config)
    return tensors


def index_query(config: DeepseekV4Settings) -> TensorSpecs:
    heads = config.index_n_heads
    return {
        "indexer.wq_b.weight": TensorSpec((heads * config.index_head_dim, config.q_lora_rank), Split.REPLICATED, FP8),
        "indexer.weights_proj.weight": TensorSpec((heads, config.hidden_size), Split.REPLICATED),
    }


def _compressor(
    config: DeepseekV4Settings,
    prefix: str,
    layer: LayerSpec,
    width: int,
) -> TensorSpecs:
    projection = TensorSpec((layer.overlap * width, config.hidden_size), Split.REPLICATED)
    return {
        f"{prefix}.wkv.weight": projection,
        f"{prefix}.wgate.weight": projection,
        f"{prefix}.ape": TensorSpec((layer.ratio, layer.overlap * width)),
        f"{prefix}.norm.weight": TensorSpec((width,)),
    }


def _moe(config: DeepseekV4Settings, layer: LayerSpec) -> TensorSpecs:
    hidden = config.hidden_size
    inner = config.moe_intermediate_size
    num_experts, _ = config.experts_of(layer)
    tensors = {"ffn.gate.weight": TensorSpec((num_experts, hidden))}
    if layer.hash_routed:
        table_shape = (config.vocab_size, config.num_experts_per_tok)
        tensors["ffn.gate.tid2eid"] = TensorSpec(table_shape, ids_below=num_experts)
    else:
        tensors["ffn.gate.bias"] = TensorSpec((num_experts,))
    shared_expert = {
        "w1": TensorSpec((inner, hidden), Split.OUTPUTS, FP8),
        "w3": TensorSpec((inner, hidden), Split.OUTPUTS, FP8),
        "w2": TensorSpec((hidden, inner), Split.INPUTS, FP8),
    }
    for module, spec in shared_expert.items():
        tensors[f"ffn.shared_experts.{module}.weight"] = spec
        for expert in range(num_experts):
            routed = TensorSpec(spec.shape, Split.REPLICATED, MXFP4, expert=expert)
            tensors[f"ffn.experts.{expert}.{module}.weight"] = routed
    return tensors
