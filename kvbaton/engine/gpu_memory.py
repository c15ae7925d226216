"""Estimates the most memory that a rank takes on its GPU, from the config alone. Imports no torch.

The multiples here count the tensors that are alive at once. `make gpu-simulate` checks them against a trace of the
engine's allocations.
"""

import math

from kvbaton.engine.checkpoint.tensor_spec import Split
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.distributed.parallel_sizes import ROUND_ROWS, Stage
from kvbaton.kernels.triton.tiling import SCRATCH_BYTES

NCCL_BYTES = 3 * 10**9  # an allowance for NCCL's buffers, which are not torch's

_SLACK_BYTES = 1_550_000_000  # for small tensors, and the unused parts of the allocator's segments
_FLOAT32_BYTES = 4
_BFLOAT16_BYTES = 2
_LOGITS_COPIES = 8  # with penalties and the likeliest tokens' logprobs
_RESIDUAL_COPIES = 4
_HIDDEN_COPIES = 2  # beside the logits: this step's final hidden states, and those of the step before
_EXCHANGED_COPIES = 4  # of a gathered row: itself, and its sum as it is made, laid out by host and received
_INDEX_BYTES = 10  # for each key that a row scores: a score, an index, and the top-k's later rounds


def peak_bytes(config: EngineConfig, stage: Stage, num_pages: int) -> int:
    """Counts the weights, the pool, the rotation tables, the CUDA graphs and the largest step."""
    context = min(config.context_length, num_pages * config.page_size)
    decode_rows = config.max_decode_rows
    rows = min(config.chunk_size, context) + decode_rows
    residual = _FLOAT32_BYTES * rows * config.model.residual_width(stage.layers.stop)
    step = _layer_bytes(config, rows, context) + _RESIDUAL_COPIES * residual
    if stage.is_last:
        logits = _FLOAT32_BYTES * decode_rows * config.model.vocab_size
        step = max(step, _LOGITS_COPIES * logits + _HIDDEN_COPIES * residual)
    graphs = _layer_bytes(config, decode_rows, context)
    tables = _FLOAT32_BYTES * context * config.model.row_widths.rotation
    tables += _FLOAT32_BYTES * rows * config.model.row_widths.looked_up
    pool = num_pages * len(config.layout.bytes_of(stage))
    weights = config.stage_weight_bytes(stage) + _widening_bytes(config, stage)
    return weights + pool + tables + graphs + step + _SLACK_BYTES


def _widening_bytes(config: EngineConfig, stage: Stage) -> int:
    """Returns what routers, norms and gates gain by being in float32 rather than in 16 bits."""
    specs = config.model.tensors.values()
    return sum(2 * math.prod(spec.shape) for spec in specs if spec.split is Split.WHOLE and stage.has(spec.layer))


def _layer_bytes(config: EngineConfig, rows: int, context: int) -> int:
    """Returns the scratch memory of a layer's widest part."""
    model = config.model
    widths = model.row_widths
    attention = _FLOAT32_BYTES * rows * widths.attention // config.num_shards
    choices = rows * model.routed_experts.per_token if model.routed_experts.layers else 0
    experts = _FLOAT32_BYTES * choices * (widths.expert + widths.hidden)
    if config.parallel_sizes.dp > 1:
        experts = _exchange_bytes(config, rows)
    index = 0
    if model.dense_context:  # one slice of scores is freed only when the next exists
        keys = context // model.tokens_per_index_key
        index = min(2 * SCRATCH_BYTES, _INDEX_BYTES * keys * rows // config.parallel_sizes.tp)
    return max(attention, experts, index)


def _exchange_bytes(config: EngineConfig, rows: int) -> int:
    """A round's experts have room for every choice of every gathered row, since all may have chosen them."""
    widths = config.model.row_widths
    gathered = min(rows * config.parallel_sizes.dp, ROUND_ROWS)
    by_choice = _FLOAT32_BYTES * widths.expert + _BFLOAT16_BYTES * widths.hidden
    by_row = _EXCHANGED_COPIES * _BFLOAT16_BYTES * widths.hidden
    return gathered * (config.model.routed_experts.per_token * by_choice + by_row)
