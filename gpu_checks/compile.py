"""Compiles every kernel that the real models launch, for each supported card, and checks the result. Needs no GPU.

python -m gpu_checks.compile [--cards 90 100] [--models V3.2/8 default] [--only attend] [--kernels]
"""

import argparse
import math
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from gpu_checks.block_kinds import KINDS, random_blocks
from gpu_checks.geometries import (
    DEFAULT,
    DENSE,
    GLM53_FLASH,
    KIMI_K3,
    KIMI_LINEAR,
    REAL,
    SLICE,
    V4,
    V41_FLASH,
    Config,
    with_dspark,
)
from gpu_checks.machine_code import MachineCode, read_machine_code, reduction_layouts
from gpu_checks.rank import Rank
from gpu_checks.tracing import Launch, MetaOps, TracingLauncher, build_launcher, compiling_for
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.hardware import num_cores
from kvbaton.engine.runner.batch import Batch
from kvbaton.engine.speculative.dspark import BlockInputs
from kvbaton.kernels.cards import CARDS, Card
from kvbaton.kernels.operands import SamplingInputs
from kvbaton.kernels.triton import block_packing
from kvbaton.kernels.triton.common import triton
from kvbaton.rounding import cdiv

_CONTEXT = 8192
_KNOWN_MISSES_ON_SM_100 = (  # with which Triton, of which limit, in which kernel, and up to what figure
    ("3.7", "spilled", "attend_window", 8),  # one word, outside the main loop
    ("3.6", "spilled", "linear(fp8e4nv, 128, False, 128, 128, 128", 408),
    ("3.6", "spilled", "linear(fp8e4nv, 128, True, 128, 128, 128", 408),
    ("3.6", "index_cycles", "index_scores(bf16", 4.2),
)
_MATMULS = ("linear", "expert_linear")
_ATTENTION = ("attend", "attend_to_all", "attend_window")
_INDEXERS = ("index_scores", "candidate_scores")
# Its last layer picks fewer candidates than the context has, and more blocks than it selects entries.
_V41_LAYERS = {
    "num_hidden_layers": 2,
    "compress_ratios": [2, 1, 0],
    "kv_source_layer_ids": [0, 1],
    "index_source_layer_ids": [0, 1],
    "candidate_source_layer_id": 1,
    "candidate_topk_blocks": 1024,
    "candidate_block_size": 4,
    "engram_layer_ids": [0],
    "engram_num_embeddings": [384006168],
    "dspark_target_layer_ids": [0],
}


class Model(NamedTuple):
    config: Config  # with a layer of each kind, and one with experts last
    num_ranks: int
    flags: dict[str, Any]


def _models() -> dict[str, Model]:
    mla_layers = {"num_hidden_layers": 2, "first_k_dense_replace": 1}
    short = {name: config | mla_layers for name, config in (REAL | DENSE).items()}
    v4_layers = {"num_hidden_layers": 2, "compress_ratios": [128, 4, 0], "num_hash_layers": 1}
    short |= {name: config | v4_layers for name, config in V4.items()}
    fp8 = {"kv_cache_dtype": "fp8_e4m3"}
    parallel_sizes = {"V3.2": (1, 8, 16), "GLM-5": (1, 8), "V4-Flash": (1, 8), "V4-Pro": (8,)}
    parallel_sizes |= {"V3.1": (8,), "Kimi-K2.5": (8,)}
    models = {
        f"{name}/{ranks}": Model(short[name], ranks, fp8) for name in parallel_sizes for ranks in parallel_sizes[name]
    }
    models["V3.2/8-bfloat16"] = Model(short["V3.2"] | {"quantization_config": None}, 8, {})
    models["V4-Flash-0731/8"] = Model(with_dspark(short["V4-Flash"], markov_rank=256), 8, fp8)
    hybrid_layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    models["Kimi-Linear"] = Model(KIMI_LINEAR | hybrid_layers, 1, {})
    models["Kimi-K3/8"] = Model(KIMI_K3 | hybrid_layers, 8, fp8)
    glm_layers = GLM53_FLASH["text_config"] | hybrid_layers | {"first_k_dense_replace": 1}
    models["GLM-5.3-Flash/4"] = Model(GLM53_FLASH | {"text_config": glm_layers}, 4, fp8)
    models["V4.1-Flash/8"] = Model(V41_FLASH | _V41_LAYERS, 8, fp8)
    models["GLM-4.7-Flash"] = Model(short["GLM-4.7-Flash"], 1, {})
    return models | {"slice": Model(SLICE, 1, {}), "default": Model(DEFAULT, 1, {})}


MODELS = _models()
NAMES = [*MODELS, *KINDS]  # a block format can stand in place of a model


class Limit(NamedTuple):
    title: str
    bound: float
    is_upper: bool = True


def limits_for(card: Card) -> dict[str, Limit]:
    return {
        "shared": Limit("Shared KiB", card.shared_bytes >> 10),
        "tensor_memory": Limit("Tensor memory", 512),
        "spilled": Limit("Spilled bytes", 0),
        "overwritten": Limit("Overwritten operands", 0),
        "layer_ops": Limit("Ops a layer", 25),
        "sum_ops": Limit("Ops a sum", 3),
        "blocks": Limit("Live blocks", 64, is_upper=False),
        "attention_blocks": Limit("In attention", 16, is_upper=False),
        "blocking": Limit("Blocking loads", 0),
        "off_tensor_cores": Limit("Off tensor cores", 0),
        "narrow": Limit("Narrow loads", 0),
        "index_cycles": Limit("Index cycles", 4),
        "attention_cycles": Limit("Attention cycles", 20),
        "index_layouts": Limit("Other index layouts", 0),
        "prefill_tile": Limit("Prefill tile", 128, is_upper=False),
        "variants": Limit("Extra variants", 0),
    }


class Figure(NamedTuple):
    limit: str
    value: float
    where: str


def _build(model: Model, card: Card, **changes: Any) -> Rank:
    """A card without FP8 gets what it is told to use instead."""
    flags = model.flags | {"device": "cuda", "context_length": 4 * _CONTEXT} | changes
    if not card.has_fp8:
        flags |= {"kv_cache_dtype": "auto", "quantization": "int8" if model.config.get("quantization_config") else None}
    return Rank(model.config, MetaOps(TracingLauncher(card), "bfloat16"), model.num_ranks, 4 * _CONTEXT, **flags)


def _step(rank: Rank, batch: Batch) -> None:
    model, ops, rows = rank.model, rank.ops, len(batch.tokens)
    hidden = model.forward(batch)
    if model.mtp:
        hidden = model.mtp.forward(model.embed(batch), hidden, batch)
        model.logits(hidden, draft=True)
        ops.write(model.mtp.carry, batch.slots, hidden)
    if model.dspark:
        num_blocks = min(rows, rank.config.options.max_running_requests)
        blocks, windows = BlockInputs(model.dspark, num_blocks, rank.config.page_size, ops.device).lay_out(num_blocks)
        draft_hidden = model.dspark.forward(blocks, windows)[:num_blocks]
        model.dspark.add_markov_bias(model.dspark.logits(draft_hidden), batch.tokens[:num_blocks])
    logits = model.logits(hidden)
    ops.sample(logits, SamplingInputs(ops.empty(rows, 4), ops.empty(rows, 2, dtype=torch.int64)))
    ops.log_softmax(logits)
    ops.checksums(rank.pool.data, batch.slots)


def _compiled(launches: list[Launch], only: str) -> dict[Any, Launch]:
    return {launch.compile(): launch for launch in launches if re.search(only, _describe(launch))}


def _variants(rank: Rank, batches: list[tuple[int, int, int]], only: str) -> dict[Any, Launch]:
    variants = {}
    for shape in batches:
        launches, _ = rank.ops.launch.trace(partial(_step, rank, rank.batch(*shape)))
        variants |= _compiled(launches, only)
    return variants


def _use_blocks(ops: MetaOps, kind: str) -> None:
    """Uses a matrix, an embedding and experts of that format, with every tile."""
    width, inner, experts = 2048, 1536, 32
    with torch.device("meta"):
        matrix = ops.pack(random_blocks(kind, 2 * width, width))
        gate_up = ops.pack(random_blocks(kind, experts, 2 * inner, width))
        down = ops.pack(random_blocks(kind, experts, width, inner))
    for rows in 1, 160, 4096:
        x = ops.empty(rows, width)
        ops.linear(x, matrix)
        ops.look_up(matrix, ops.empty(rows, dtype=torch.int32))
        ops.experts(x, gate_up, down, ops.empty(rows, 4, dtype=torch.int32), ops.empty(rows, 4), x)


def _loop_bytes(launch: Launch) -> int:
    """Of weights, rows or keys, in one turn of the main loop."""
    arguments, plan = launch.arguments, launch.arguments.get("plan")
    if launch.name in _MATMULS:
        weights, x = arguments["weights"], arguments["x"].elements.data
        output_bytes = plan.DEPTH.value * weights.elements.data.itemsize
        if weights.blocks:  # a plane of single bits has only 8 bytes for each thread
            bits = weights.blocks.LOW_BITS.value + weights.blocks.HIGH_BITS.value
            output_bytes = block_packing.STEP * (bits - bits % 2) // 8
        return plan.OUTPUTS.value * output_bytes + plan.ROWS.value * plan.DEPTH.value * x.itemsize
    return arguments["TILE"] * 4 if launch.name == "top_k" else plan.KEYS.value * _key_bytes(launch)


def _key_bytes(launch: Launch) -> int:
    cache = launch.arguments.get("cache") or launch.arguments["ring"]
    fields = [cache.elements] if launch.name == "index_scores" else [cache.latents.elements, cache.ropes]
    return sum(field.data.shape[2] * field.data.itemsize // 16 * 16 for field in fields)  # an odd last column aside


@cache
def _read(compiled: Any) -> MachineCode:
    build_launcher(compiled)
    return read_machine_code(compiled)


def _describe(launch: Launch) -> str:
    plan = launch.arguments.get("plan")
    return f"{launch.name}{tuple(str(value.value) for value in plan)}".replace("'", "") if plan else launch.name


def _code_figures(launch: Launch, code: MachineCode) -> Iterator[tuple[str, float]]:
    yield from (("shared", cdiv(code.shared_bytes, 1024)), ("tensor_memory", code.tensor_memory_columns))
    yield "spilled", code.spilled_bytes
    yield "overwritten", code.overwritten_operands
    if launch.name in (*_MATMULS, *_ATTENTION, *_INDEXERS):
        yield "off_tensor_cores", (not code.tensor_cores) + code.unswizzled_operands + code.serialized
    if launch.name in (*_MATMULS, *_ATTENTION, "index_scores", "top_k"):
        yield "narrow", code.wide_bytes < _loop_bytes(launch)
    if launch.name in _MATMULS:
        yield "blocking", code.blocking_loads


def _cycle_figures(launch: Launch, code: MachineCode) -> Iterator[tuple[str, float]]:
    """For each key: of one row of the indexer, and of 16 heads of attention."""
    plan = launch.arguments.get("plan")
    if launch.name == "index_scores":
        yield "index_cycles", round(code.issue_cycles / plan.KEYS.value / plan.ROWS.value, 1)
    if launch.name in _ATTENTION:
        yield "attention_cycles", round(code.issue_cycles / plan.KEYS.value / (plan.HEADS.value / 16), 1)


def _index_layout_figures(variants: dict[Any, Launch]) -> Iterator[Figure]:
    """The batch decides which kernel scores a row's keys, so all must add up its heads in one order."""
    layouts = set[str]()
    indexers = {compiled: launch for compiled, launch in variants.items() if launch.name in _INDEXERS}
    for compiled, launch in indexers.items():
        plan = launch.arguments["plan"]
        own_layouts = reduction_layouts(compiled, plan.KEYS.value, plan.HEAD_TILE.value // 2)
        assert own_layouts, f"{_describe(launch)} has no sum over pairs of heads"
        layouts |= own_layouts
    if indexers:
        yield Figure("index_layouts", len(layouts) - 1, ", ".join(map(_describe, indexers.values())))


def _live_blocks(launch: Launch, config: EngineConfig) -> Iterator[tuple[str, float]]:
    """At batch 1, if it reads over 1 MB. This rank has its share of the chosen experts, or one."""
    arguments, plan, blocks = launch.arguments, launch.arguments.get("plan"), math.prod(launch.grid)
    if launch.name == "linear" and arguments["weights"].elements.data.nbytes > 1e6:
        yield "blocks", blocks
    if launch.name == "expert_linear" and arguments["weights"].elements.data[0].nbytes > 1e6:
        num_chosen = max(1, arguments["capacity"] // config.num_shards)
        yield "blocks", blocks // min(arguments["capacity"], arguments["experts"]) * num_chosen
    if launch.name == "index_scores":
        num_keys = _CONTEXT * arguments["PAGE"] // config.page_size  # V4 has one for several tokens
        if num_keys * _key_bytes(launch) > 1e6:
            yield "blocks", min(blocks, num_keys // plan.KEYS.value)
    if launch.name in _ATTENTION and getattr(config.model, "index_topk", _CONTEXT) * _key_bytes(launch) > 1e6:
        yield "attention_blocks", blocks


def _layer_figures(rank: Rank) -> Iterator[Figure]:
    trace, last = rank.ops.launch.trace, max(rank.model.layers)
    batch = rank.batch(1, 1, 2 * _CONTEXT)
    launches, num_ops = trace(partial(rank.run_layer, last, rank.layer_input(batch), batch))
    widths = rank.config.model.row_widths
    if widths.residual == widths.hidden:  # a layer with a wider residual does far more, and has no such target
        yield Figure("layer_ops", num_ops, "batch 1")
    for launch in launches:
        yield from (Figure(*pair, _describe(launch)) for pair in _live_blocks(launch, rank.config))
    for rows in (1, 64, 4096) if rank.group.num_shards > 1 else ():
        part = rank.ops.empty(rows, rank.config.model.hidden_size, dtype=torch.bfloat16)
        yield Figure("sum_ops", trace(partial(rank.group.tree_sum, rank.ops, [part], part))[1], f"{rows} rows")
    batch = rank.batch(1, 4096, _CONTEXT)
    for launch in trace(partial(rank.run_layer, last, rank.layer_input(batch), batch))[0]:
        if launch.name in _MATMULS:
            plan = launch.arguments["plan"]
            yield Figure("prefill_tile", min(plan.ROWS.value, plan.OUTPUTS.value), _describe(launch))


def _report(card: Card, name: str, variants: dict[Any, Launch]) -> tuple[list[Figure], list[str]]:
    figures, lines = [], []
    for compiled, launch in variants.items():
        code, where = _read(compiled), f"{name}, {_describe(launch)}"
        figures += [Figure(*pair, where) for pair in (*_code_figures(launch, code), *_cycle_figures(launch, code))]
        lines.append(f"{card.target}, {where}: {code}")
    return figures, lines


def check_blocks(capability: int, kind: str, only: str) -> tuple[list[Figure], list[str]]:
    card = CARDS[capability]
    with compiling_for(card):
        launcher = TracingLauncher(card)
        launches, _ = launcher.trace(partial(_use_blocks, MetaOps(launcher, "bfloat16"), kind))
        return _report(card, kind, _compiled(launches, only))


def check(capability: int, name: str, only: str) -> tuple[list[Figure], list[str]]:
    """Returns a model's figures, and a line for each variant. It compiles those whose descriptions match `only`."""
    if name in KINDS:
        return check_blocks(capability, name, only)
    card, model = CARDS[capability], MODELS[name]
    with compiling_for(card):
        rank = _build(model, card)
        variants = _variants(rank, [(1, 1 << power, _CONTEXT) for power in range(13)], only)  # as in warm-up
        figures, lines = _report(card, name, variants)
        other = _build(model, card, chunked_prefill_size=1001, max_running_requests=7, context_length=_CONTEXT + 77)
        others = _variants(other, [(3, 1, 5), (7, 5, _CONTEXT + 77), (1, 333, 3000), (1, 1001, 2000)], only)
        extra = [_describe(launch) for compiled, launch in others.items() if compiled not in variants]
        of_model = [Figure("variants", len(extra), ", ".join(extra)), *_layer_figures(rank)]
        of_model += _index_layout_figures(variants)
    return figures + [figure._replace(where=f"{name}, {figure.where}") for figure in of_model], lines


def _row(card: Card, figures: list[Figure]) -> str:
    """The worst of each figure."""
    cells = []
    for key, limit in limits_for(card).items():
        values = [figure.value for figure in figures if figure.limit == key]
        cells.append(f"{(max if limit.is_upper else min)(values):g}" if values else "")
    return f"| {card.target} | {' | '.join(cells)} |"


def _misses(card: Card, figures: list[Figure]) -> Iterator[tuple[str, bool]]:
    """Each figure that is past its limit, and whether that is known."""
    for key, value, where in dict.fromkeys(figures):
        limit = limits_for(card)[key]
        if value > limit.bound if limit.is_upper else value < limit.bound:
            is_known = card.capability == 100 and any(
                triton.__version__.startswith(version) and key == name and kernel in where and value <= most
                for version, name, kernel, most in _KNOWN_MISSES_ON_SM_100
            )
            yield f"{card.target}, {where}: {limit.title} {value:g}, against {limit.bound}", is_known


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cards", type=int, nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES, help="after a slash, of so many ranks")
    parser.add_argument("--only", default="", metavar="REGEX", help="compile only the variants that match")
    parser.add_argument("--kernels", action="store_true", help="also print each variant")
    args = parser.parse_args()
    titles, misses = [limit.title for limit in limits_for(CARDS[90]).values()], dict[str, bool]()
    rows = [f"| Triton {triton.__version__} | {' | '.join(titles)} |", "|---" * (1 + len(titles)) + "|"]
    with ProcessPoolExecutor(min(num_cores(), len(args.cards))) as processes:
        by_card = processes.map(partial(_check_models, names=args.models, only=args.only), args.cards)
        for capability, (figures, lines) in zip(args.cards, by_card, strict=True):
            print(*lines * args.kernels, sep="\n", flush=True)
            rows.append(_row(CARDS[capability], figures))
            misses.update(_misses(CARDS[capability], figures))
    lines = [f"{miss} (known)" if is_known else miss for miss, is_known in misses.items()]
    print(*rows, "", *lines, f"{len(misses)} past their limits", sep="\n")
    return int(not all(misses.values()))


def _check_models(capability: int, names: list[str], only: str) -> tuple[list[Figure], list[str]]:
    results = [check(capability, name, only) for name in names]
    return [figure for figures, _ in results for figure in figures], [line for _, lines in results for line in lines]


if __name__ == "__main__":
    sys.exit(main())
