"""Each op at one model's shapes: its inputs, how close it must come to the reference, and the least work it takes."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpu_checks.block_kinds import random_blocks
from kvbaton.engine.models.deepseek_v32 import DeepseekV32Config
from kvbaton.kernels import reference
from kvbaton.kernels.block_weights import BlockWeight
from kvbaton.kernels.operands import (
    Matrix,
    NormParams,
    Quantization,
    QuantizedWeight,
    Rotation,
    Routing,
    Rows,
    SamplingInputs,
    Scaled,
)
from kvbaton.kernels.ops import Ops
from kvbaton.kernels.quantization import quantize_fp8
from kvbaton.rounding import cdiv

PAGE = 64
_EXPERTS = 32  # as many as one of eight ranks holds
_TOLERANCES = {"float32": 2**-14, "bfloat16": 0.01, "fp8": 0.05}  # matmuls keep 16, 8 and 4 bits; the reference, 24
_BLOCK_KINDS = ("int4", "NVFP4", "MXFP4", "Q4_K", "Q6_K")
_BLOCK_TOLERANCE = 0.02  # the reference rounds its rows to int8


class Weight(NamedTuple):
    values: Tensor
    scales: Tensor | None  # for FP8

    def packed_by(self, ops: Ops) -> Matrix:
        values = self.values.to(ops.device)
        if self.scales is None:
            return ops.pack(values)
        return ops.pack(QuantizedWeight(Quantization.FP8, values, self.scales.to(ops.device)))


class Case(NamedTuple):
    """`run(ops, *batch, *shared)`, where each of `batch` has an entry for each row, and each Weight comes packed."""

    name: str
    run: Callable[..., Tensor]
    batch: tuple[Tensor, ...]
    shared: tuple[Any, ...]
    tolerance: float  # on the relative error
    bytes: float
    flops: float = 0
    unit: str = "bfloat16"  # the ceiling for those


def random_weight(kind: str, *shape: int) -> Weight:
    values = torch.randn(shape) / shape[-1] ** 0.5
    return Weight(*quantize_fp8(values)) if kind == "fp8" else Weight(values.to(getattr(torch, kind)), None)


def _experts(ops: Any, x: Tensor, chosen: Tensor, shares: Tensor, *matrices: Any) -> Tensor:
    return ops.experts(x, *matrices, chosen, shares, torch.zeros_like(x))


def _block_matmuls(c: DeepseekV32Config, ranks: int, rows: int, chunk: int) -> Iterator[Case]:
    """Only as many experts are held as a row chooses, since the reference keeps them in float32."""

    def blocks(kind: str, *shape: int) -> tuple[BlockWeight, float]:
        with torch.device("cpu"):
            weight = random_blocks(kind, *shape)
        factor_bytes = sum(factor.values.nbytes for factor in (*weight.scales, *weight.offsets))
        return weight, weight.codes.numel() * weight.bits / 8 + factor_bytes

    width, inner, k = c.hidden_size, c.moe_intermediate_size, c.num_experts_per_tok
    for kind in _BLOCK_KINDS:
        weight, size = blocks(kind, width, c.num_attention_heads // ranks * c.v_head_dim)
        for count in 1, chunk:
            x = torch.randn(count, weight.shape[1])
            work = (size + x.nbytes * (1 + width / weight.shape[1]), 2 * count * weight.codes.numel())
            title = f"output projection, {kind}, {count} rows"
            yield Case(title, lambda ops, *args: ops.linear(*args), (x,), (weight,), _BLOCK_TOLERANCE, *work)
        pair, sizes = zip(blocks(kind, k, 2 * inner, width), blocks(kind, k, width, inner), strict=True)
        batch = (torch.randn(rows, width), torch.arange(k).int().repeat(rows, 1), torch.rand(rows, k))
        flops = 6 * rows * k * inner * width
        yield Case(f"{k} experts, {kind}", _experts, batch, pair, 2 * _BLOCK_TOLERANCE, sum(sizes), flops)


def _matmuls(c: DeepseekV32Config, ranks: int, rows: int, chunk: int, kinds: tuple[str, ...]) -> Iterator[Case]:
    def linear(name: str, kind: str, count: int, *shape: int) -> Case:
        x, weight = torch.randn(count, *shape[:-2], shape[-1]), random_weight(kind, *shape)
        work = (weight.values.nbytes + x.nbytes * (1 + shape[-2] / shape[-1]), 2 * count * weight.values.numel())
        title, unit = f"{name}, {kind}, {count} rows", "fp8" if kind == "fp8" else "bfloat16"
        return Case(title, lambda ops, *args: ops.linear(*args), (x,), (weight,), _TOLERANCES[kind], *work, unit)

    def mlp(ops: Any, *args: Any) -> Tensor:
        return ops.mlp(*args, None)

    width, inner = c.hidden_size, c.moe_intermediate_size
    heads, k = c.num_attention_heads // ranks, c.num_experts_per_tok
    for kind in kinds:
        for count in 1, rows, chunk:
            yield linear("down projection", kind, count, c.q_lora_rank + c.kv_lora_rank + c.qk_rope_head_dim, width)
            yield linear("output projection", kind, count, width, heads * c.v_head_dim)
        pair = random_weight(kind, 2 * inner // ranks, width), random_weight(kind, width, inner // ranks)
        work = (sum(weight.values.nbytes for weight in pair), 6 * rows * inner // ranks * width)
        tolerance = 2 * _TOLERANCES[kind]  # of two matmuls
        yield Case(f"shared expert, {kind}", mlp, (torch.randn(rows, width),), pair, tolerance, *work, kind)
        held = min(_EXPERTS, c.n_routed_experts)
        pair = random_weight(kind, held, 2 * inner, width), random_weight(kind, held, width, inner)
        chosen = torch.rand(rows, held).topk(k).indices.sort().values.int()
        size = sum(weight.values.nbytes for weight in pair)
        batch = (torch.randn(rows, width), chosen, torch.rand(rows, k))
        work = (size * len(chosen.unique()) / held, 6 * rows * k * inner * width)
        yield Case(f"{held} experts, {kind}", _experts, batch, pair, tolerance, *work, kind)
    yield linear("absorbed keys", "bfloat16", rows, heads, c.kv_lora_rank, c.qk_nope_head_dim)
    for count in 1, chunk:
        yield linear("router", "float32", count, c.n_routed_experts, width)


def slots_of(positions: Tensor, tables: Tensor) -> Tensor:
    return tables.gather(1, positions.long() // PAGE) * PAGE + positions % PAGE


def _paged(c: DeepseekV32Config, ranks: int, rows: int, context: int, kind: str, prefill: bool) -> Iterator[Case]:
    """Index keys and queries are small whole numbers, so that scores are exact, and tie."""
    num_pages = (1 if prefill else rows) * cdiv(context, PAGE)
    tables = torch.randperm(num_pages).int().view(-1, cdiv(context, PAGE)).expand(rows, -1).contiguous()
    place = (context - 1 - torch.arange(rows).int() % 3, tables)
    heads, latent, rope, k = c.num_attention_heads // ranks, c.kv_lora_rank, c.qk_rope_head_dim, c.index_topk
    shape = f"{kind}, {rows} rows at {context}"

    def field(values: Tensor) -> tuple[Any, float]:
        parts = quantize_fp8(values) if kind == "fp8" else (values.bfloat16(),)
        return Scaled(*parts) if kind == "fp8" else parts[0], sum(part[0, 0].nbytes for part in parts)

    def placed(positions: Tensor, tables: Tensor) -> Rows:
        return Rows(positions, torch.arange(len(tables), dtype=torch.int32, device=tables.device), tables, context)

    def select(ops: Any, query: Tensor, shares: Tensor, at: Tensor, tables: Tensor, keys: Any) -> Tensor:
        selected = ops.select(query, shares, keys, placed(at, tables), 0, k)
        return slots_of(selected, tables) if ops.pool_is_on_host else selected

    def attend(
        ops: Any, q: Tensor, picked: Tensor, as_slots: Tensor, at: Tensor, tables: Tensor, *cache: Any
    ) -> Tensor:
        selected = picked if ops.pool_is_on_host else as_slots
        return ops.attend(q.split([latent, rope], 2), cache, placed(at, tables), 0, selected, 0.1)

    def attend_to_all(ops: Any, q: Tensor, at: Tensor, tables: Tensor, *cache: Any) -> Tensor:
        """In prefill all the rows are of one sequence, so adjacent ones share a tile."""
        where = placed(at, tables)
        if prefill:
            where = where._replace(sequences=torch.zeros_like(where.sequences))
        return ops.attend_to_all(q.split([latent, rope], 2), cache, where, 0, 0.1)

    if not prefill:
        keys, size = field(torch.randint(-3, 4, (num_pages, PAGE, c.index_head_dim)).float())
        query = torch.randint(-2, 3, (rows, c.index_n_heads, c.index_head_dim)).float()
        work = (rows * context * (size + 4), 2 * context * query.numel(), kind)
        yield Case(
            f"index scoring and top-k, {shape}", select, (query, query[..., 0].contiguous(), *place), (keys,), 0, *work
        )
    latents, size = field(torch.randn(num_pages, PAGE, latent))
    query, cache = torch.randn(rows, heads, latent + rope), (latents, torch.randn(num_pages, PAGE, rope).bfloat16())
    picked = torch.rand(rows, context - 2).topk(k).indices.sort().values.int()
    num_read = context if prefill else rows * k
    work = (num_read * (size + 2 * rope) + 2 * query.nbytes, 2 * rows * heads * k * (2 * latent + rope))
    yield Case(
        f"sparse attention, {shape}", attend, (query, picked, slots_of(picked, tables), *place), cache, 0.02, *work
    )
    num_read = context if prefill else rows * context
    work = (num_read * (size + 2 * rope) + 2 * query.nbytes, 2 * rows * heads * context * (2 * latent + rope))
    yield Case(f"attention to all keys, {shape}", attend_to_all, (query, *place), cache, 0.02, *work)


def _rowwise(c: DeepseekV32Config, rows: int, has_fp8: bool) -> Iterator[Case]:
    routing = Routing(c.num_experts_per_tok, c.n_group, c.topk_group, c.norm_topk_prob, c.routed_scaling_factor)
    x, table, slots = torch.randn(rows, c.hidden_size), torch.randn(rows, c.qk_rope_head_dim), torch.arange(rows).int()

    def rope(ops: Any, x: Tensor, positions: Tensor, table: Tensor) -> Tensor:
        ops.rope(x := x.clone(), positions, table, True)
        return x

    def store(ops: Any, x: Tensor, slots: Tensor, weight: Tensor, table: Tensor, field: Tensor) -> Tensor:
        rotation = Rotation(slots, table, c.model_type == "glm_moe_dsa")
        ops.store(field, slots, x, NormParams(weight, 1e-6, weight), rotation)
        return ops.read(field, slots)

    def store_fp8(ops: Any, x: Tensor, slots: Tensor, cache: Scaled) -> Tensor:
        ops.store(cache, slots, x, None, None)
        return torch.cat([ops.read(part, slots) for part in cache], 1)

    def checksums(ops: Any, pages: Tensor, pool: Tensor) -> Tensor:
        return getattr(ops, "checksums", reference.checksums)(pool, pages)

    yield Case("norm", lambda ops, *args: ops.norm(*args, 1e-6), (x,), (x[0],), 1e-5, 2 * x.nbytes)
    x = torch.randn(rows, c.num_attention_heads, c.qk_rope_head_dim)
    yield Case("copy and RoPE", rope, (x, slots), (table,), 1e-5, 4 * x.nbytes)
    x = torch.randn(rows, c.index_head_dim)
    shared = (x[0], table, x[:, None].bfloat16())
    yield Case("norm, RoPE, write and read", store, (x, slots), shared, 1e-3, 3 * x.nbytes)
    x = torch.randn(rows, c.kv_lora_rank)
    if has_fp8:
        yield Case(
            "FP8 write and read", store_fp8, (x, slots), (Scaled(*quantize_fp8(x[:, None] * 0)),), 0, 2.5 * x.nbytes
        )
    x = torch.randn(rows, c.n_routed_experts)
    yield Case("routing", lambda ops, *args: torch.cat(ops.route(*args, routing), 1), (x,), (x[0] / 9,), 1e-6, x.nbytes)
    x, counters = torch.randn(rows, c.vocab_size) * 3, torch.randint(2**40, (rows, 2))
    yield Case("log-softmax", lambda ops, x: ops.log_softmax(x), (x,), (), 1e-6, 2 * x.nbytes)
    ways = {
        "greedy": [0.0, 0, 1, 0],
        "filtered": [0.9, 50, 0.9, 0.01],
        "top-p": [0.5, 0, 0.9, 0],
        "flat": [3.0, 0, 0.9, 0],
    }
    for name, filters in ways.items():
        batch = (x, torch.tensor([filters] * rows), counters)
        yield Case(
            f"sampling, {name}", lambda ops, x, *draws: ops.sample(x, SamplingInputs(*draws)), batch, (), 0, x.nbytes
        )
    pool = torch.randint(256, (rows, PAGE * c.num_hidden_layers * c.kv_lora_rank), dtype=torch.uint8)
    yield Case("page checksums", checksums, (slots,), (pool,), 0, pool.nbytes)


class Sizes(NamedTuple):
    rows: int  # in decode
    chunk: int
    contexts: tuple[int, ...]


def cases(c: DeepseekV32Config, ranks: int, sizes: Sizes, has_fp8: bool) -> Iterator[Case]:
    """For one of that many ranks. Inputs are made on torch's default device, one case at a time."""
    kinds = ("fp8", "bfloat16") if has_fp8 else ("bfloat16",)
    for kind in kinds:
        for context in sizes.contexts:
            for rows in 1, sizes.rows:
                yield from _paged(c, ranks, rows, context, kind, prefill=False)
        yield from _paged(c, ranks, sizes.chunk, sizes.contexts[0], kind, prefill=True)
    yield from _matmuls(c, ranks, sizes.rows, sizes.chunk, kinds)
    if ranks > 1:  # an expert is whole on any number of ranks
        yield from _block_matmuls(c, ranks, sizes.rows, sizes.chunk)
    yield from _rowwise(c, sizes.rows, has_fp8)
