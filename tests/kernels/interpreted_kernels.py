"""Each Triton kernel against the reference, on awkward shapes, and against itself across batches.

The interpreter must be chosen before anything imports Triton, so test_triton.py runs this in a process of its own.
"""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kvbaton.engine.distributed import group
from kvbaton.kernels import load_backend, reference
from kvbaton.kernels.ops import SCORINGS, CacheWrite, NormParams, Rotation, Routing, Rows, SamplingInputs
from kvbaton.kernels.quantization import FP8, dequantize_fp8, quantize_fp8, quantize_int8
from kvbaton.kernels.triton import paged as paged_ops
from kvbaton.kernels.triton.tiling import num_parts
from tests.kernels import windowed
from tests.kernels.test_kernels import REFERENCE, every_rounding, fp4_weights, ints, paged, routing_cases, stored_in_fp8

WIDE, NARROW = (load_backend("triton", 1, "cpu", dtype) for dtype in ("float32", "bfloat16"))
cases = pytest.mark.parametrize


def tiled(ops, **changes):
    """The same backend with other tiles, so that small inputs take the ways that large ones do."""
    other = load_backend("triton", 1, "cpu", "float32" if ops is WIDE else "bfloat16")
    other.launch.tiling = ops.launch.tiling._replace(**changes)
    return other


def slots_of(positions, rows, page_size):
    """A selection, as a device has it."""
    pages = rows.tables[rows.sequences[:, None], positions // page_size]
    return pages * page_size + positions % page_size


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
    yield
    assert not WIDE.launch.counters(1).any() and not NARROW.launch.counters(1).any()


def check(op, rows, ops=WIDE, atol=2e-5, expected=None):
    """`op(ops, slice)` must match the reference, and give its last rows the same bits in a batch of their own."""
    whole = op(ops, slice(None))
    torch.testing.assert_close(
        whole, op(REFERENCE, slice(None)) if expected is None else expected, atol=atol, rtol=1e-5
    )
    for start in {rows - 1, max(0, rows - 3)}:
        assert torch.equal(whole[start:], op(ops, slice(start, None)))


def weights(kind, *shape):
    weight = torch.randn(shape) / math.sqrt(shape[-1])
    if kind == "fp4":
        return fp4_weights(*shape)
    if kind == "fp8":
        values, scales = quantize_fp8(weight)
        return values, scales * (0.5 + torch.rand(scales.shape))
    return quantize_int8(weight) if kind == "int8" else (weight.to(getattr(torch, kind)), None)


def as_multiplied(x, kind, ops):
    """Activations as tensor cores get them."""
    if ops is WIDE or kind == "float32":
        return x
    return dequantize_fp8(*quantize_fp8(x)) if kind == "fp8" else x.bfloat16().float()


@cases("ops", [WIDE, NARROW], ids=["float32", "bfloat16"])
@cases("kind", ["float32", "bfloat16", "int8", "fp8"])
@cases("shape", [(1, 1, 1), (67, 35, 300)])
def test_linear(ops, kind, shape):
    rows, outputs, inputs = shape
    (weight, scale), bias = weights(kind, outputs, inputs), torch.randn(outputs)
    x, residual = torch.randn(rows, inputs + 3)[:, 3:], torch.randn(rows, outputs)
    expected = REFERENCE.linear(as_multiplied(x, kind, ops), REFERENCE.pack(weight, bias, scale), residual)
    check(lambda ops, r: ops.linear(x[r], ops.pack(weight, bias, scale), residual[r]), rows, ops, 5e-5, expected)


@cases("kind", ["float32", "bfloat16", "int8", "fp8", "fp4"])
def test_a_row_has_the_same_bits_at_every_place_of_every_tile(kind):
    """The inputs are cut into parts, and the second product's are not."""
    (first, first_scale), (second, second_scale) = weights(kind, 64, 512), weights(kind, 70, 32)
    gate_up, down = NARROW.pack(first, torch.randn(64), first_scale), NARROW.pack(second, None, second_scale)
    assert num_parts(1, 64, gate_up.steps) > 1 == num_parts(1, 70, down.steps)
    row = torch.randn(1, 512)
    alone = NARROW.mlp(row, gate_up, down, None)
    for tile in NARROW.launch.tiling.product_tiles:
        ops = tiled(NARROW, product_tiles=(tile,) * 3)
        for parity in 0, 1:
            x = torch.randn(tile.rows + 2, 512) * 100
            x[parity::2] = row
            assert (ops.mlp(x, gate_up, down, None)[parity::2] == alone).all()


@cases("kind", ["bfloat16", "fp8"])
@cases("value_width", [128, 24])
def test_fused_ops_give_the_bits_of_their_steps(kind, value_width):
    def matrix(kind, *shape):
        weight, scale = weights(kind, *shape)
        return NARROW.pack(weight, None, scale)

    x, residual, by_head = torch.randn(19, 2, 256), torch.randn(19, 9), matrix("bfloat16", 2, value_width, 256)
    joint = matrix(kind, 9, 2 * value_width)
    expected = NARROW.linear(NARROW.linear(x, by_head).flatten(1), joint, residual)
    assert torch.equal(NARROW.join_heads(x, by_head, joint, residual), expected)
    assert torch.equal(
        NARROW.join_heads(x, by_head, joint, NARROW.zero), NARROW.join_heads(x, by_head, joint, None).bfloat16()
    )

    x, norming = torch.randn(19, 2 * value_width), NormParams(torch.randn(2 * value_width), 1e-6)
    field, slots = torch.zeros(19, 1, 7), torch.arange(19).int().flip(0)
    normed = NARROW.norm_for(x, norming, joint, [CacheWrite(field, slots, x[:, :7], None, None)])
    assert torch.equal(normed, NARROW.norm(x, *norming)) and torch.equal(field[:, 0].flip(0), x[:, :7])
    assert torch.equal(NARROW.linear(normed[3:], joint), NARROW.linear(normed.clone(), joint)[3:])


@cases("count", [1, 2, 3, 6, 8])
def test_parts_are_added_as_a_tree(count):
    parts, residual = torch.randn(count, 2100).bfloat16(), torch.randn(2100)
    level = list(parts)
    while len(level) > 1:
        level = [sum(level[start : start + 2]) for start in range(0, len(level), 2)]
    assert torch.equal(NARROW.add_parts(parts, residual), (level[0] + residual).bfloat16())


@cases(("ops", "kind"), [(WIDE, "float32"), (NARROW, "int8"), (NARROW, "fp8"), (WIDE, "fp4"), (NARROW, "fp4")])
def test_linear_by_head(ops, kind):
    inputs = 160 if kind == "fp4" else 131
    (weight, scale), x = weights(kind, 3, 37, inputs), torch.randn(5, 3, 170)[..., :inputs]
    expected = REFERENCE.linear(as_multiplied(x, kind, ops), REFERENCE.pack(weight, None, scale))
    check(lambda ops, r: ops.linear(x[r], ops.pack(weight, None, scale)), 5, ops, expected=expected)


class ThreadAxis:
    def __init__(self, rank, sent, barrier):
        self.rank, self.size, self._sent, self._barrier = rank, len(sent), sent, barrier

    def _exchange(self, x, pick):
        self._sent[self.rank] = x
        self._barrier.wait()
        received = torch.cat([pick(each) for each in self._sent])
        self._barrier.wait()
        return received

    def all_gather(self, x):
        return self._exchange(x, lambda each: each)

    def all_to_all(self, rows, *_):
        return self._exchange(rows, lambda each: each[self.rank][None])


@cases(("num_shards", "parallel_sizes"), [(8, (2, 4, 8)), (12, (2, 3, 6))])
@cases("gathered_bytes", [0, 1 << 20])
def test_a_sum_has_the_same_bits_on_any_number_of_ranks(monkeypatch, num_shards, parallel_sizes, gathered_bytes):
    monkeypatch.setattr(group, "_GATHERED_BYTES", gathered_bytes)
    parts, residual = torch.randn(num_shards, 5, 7).bfloat16(), torch.randn(5, 7)
    expected = NARROW.add_parts(parts.flatten(1), residual.flatten()).view(5, 7)
    for size in 1, *parallel_sizes:
        sent, barrier = [None] * size, threading.Barrier(size, timeout=60)
        groups = [group.TensorParallelGroup(ThreadAxis(rank, sent, barrier), num_shards) for rank in range(size)]
        with ThreadPoolExecutor(size) as threads:
            sums = threads.map(lambda g, own: g.tree_sum(NARROW, list(own), residual), groups, parts.chunk(size))
            assert all(torch.equal(each, expected) for each in sums)


@cases(("rows", "width"), [(1, 1), (19, 70), (3, 2100)])
def test_norm_and_log_softmax(rows, width):
    x, weight, bias = torch.randn(rows, 2 * width) * 30, torch.randn(2 * width), torch.randn(2 * width)
    check(lambda ops, r: ops.norm(x[r], weight, 1e-5), rows)
    check(lambda ops, r: ops.norm(x[r], weight, 1e-5, bias), rows)
    check(lambda ops, r: ops.log_softmax(x[r]), rows)


@cases("interleaved", [False, True])
@cases(("rows", "heads", "pairs"), [(1, 1, 1), (23, 3, 19)])
def test_rope_and_the_fused_store(rows, heads, pairs, interleaved):
    x, table = torch.randn(rows, heads, 2 * pairs + 3), torch.randn(50, 2 * pairs)
    positions, weight, bias = torch.randint(50, (rows,)).int(), *torch.randn(2, x.shape[2])

    def rotate(ops, r):
        out = x[r].clone()
        ops.rope(out[..., 3:], positions[r], table, interleaved)
        return out

    check(rotate, rows)
    for norming in None, NormParams(weight, 1e-6), NormParams(weight, 1e-6, bias):

        def store(ops, r, norming=norming):
            field, slots = torch.zeros(5, 5, x.shape[2]), 24 - torch.arange(rows).int()[r]
            ops.store(field, slots, x[r, 0].clone(), norming, Rotation(positions[r], table, interleaved))
            return ops.read(field, slots)

        check(store, rows)


@cases("dtype", [torch.float32, torch.bfloat16])
def test_write_rounds_as_torch_does_and_skips_negative_slots(dtype):
    x, slots = torch.randn(4, 2077), ints([7, -1, 0, 11])
    x[0, 0], x[2, 0] = 1 + 2**-8, 1 + 3 * 2**-8
    field, expected = torch.zeros(2, 4, 3, 2077, dtype=dtype)
    WIDE.write(field, slots, x)
    REFERENCE.write(expected, slots, x)
    assert torch.equal(field, expected)
    assert torch.equal(WIDE.read(field, slots, torch.ones(4, 2077)), REFERENCE.read(field, slots, torch.ones(4, 2077)))


@cases("width", [19, None])
def test_an_fp8_store_rounds_as_torch_does(width):
    for slots in ints([5, 0, 3, 2]), ints([1, -1, -1, 4]):
        ours, expected = (stored_in_fp8(ops, every_rounding()[:, :width], slots) for ops in (WIDE, REFERENCE))
        assert all(map(torch.equal, ours, expected))


@cases(("experts", "routing"), [(2, (2, 1, 1, False)), (15, (4, 5, 2, True)), (3, (1, 3, 2, True))])
def test_routing(experts, routing):
    logits, bias, routing = torch.randn(70, experts), torch.randn(experts) / 10, Routing(*routing, 2.5)
    check(lambda ops, r: ops.route(logits[r], bias, routing)[0], 70)
    check(lambda ops, r: ops.route(logits[r], bias, routing)[1], 70)
    check(lambda ops, r: ops.route(logits[r] * 0, bias * 0, routing)[0], 70)  # all ties
    assert WIDE.route(logits * torch.nan, bias, routing)[0].max() < experts


@cases("scoring", SCORINGS)
def test_each_way_to_route(scoring):
    for case in routing_cases(scoring):
        check(case, 23)
    for bad in torch.nan, torch.inf, -torch.inf:
        assert WIDE.route(torch.full((2, 5), bad), None, Routing(2, 1, 1, False, 1, scoring))[0].max() < 5


@cases(("ops", "kind", "rows"), [(WIDE, "float32", 21), (WIDE, "fp8", 2), (NARROW, "int8", 3), (NARROW, "fp8", 70)])
def test_experts(ops, kind, rows):
    """Expert 0 gets more than a tile of rows, and expert 2 none."""
    chosen = torch.stack([torch.zeros(rows), torch.tensor([1, 3, 4])[torch.randint(3, (rows,))]], 1).int()
    x, shares, pair = (
        torch.randn(rows, 133),
        torch.rand(rows, 2),
        (weights(kind, 5, 38, 133), weights(kind, 5, 133, 19)),
    )
    gate_up, down = (REFERENCE.pack(weight, None, scale).widened(chosen.long()).float() for weight, scale in pair)
    hidden = REFERENCE.swiglu(torch.einsum("rcoi,ri->rco", gate_up, as_multiplied(x, kind, ops)).flatten(0, 1))
    results = torch.einsum("rcoi,rci->rco", down, as_multiplied(hidden, kind, ops).view(rows, 2, -1))
    expected = x + torch.einsum("rco,rc->ro", results, shares)
    matrices = [ops.pack(weight, None, scale) for weight, scale in pair]
    atol = 2e-5 if ops is WIDE else 2**-8 * results.abs().max().item()  # an expert's output is bfloat16
    check(lambda ops, r: ops.experts(x[r], *matrices, chosen[r], shares[r], x[r]), rows, ops, atol, expected)


def test_other_ranks_experts_are_skipped():
    chosen, x = ints([[-2, 1], [-3, -1], [0, 2], [2, 3], [4, 7]]), torch.randn(5, 21)
    shares, pair = torch.rand(5, 2), (torch.randn(3, 38, 21) / 5, torch.randn(3, 21, 19) / 5)
    check(lambda ops, r: ops.experts(x[r], *map(ops.pack, pair), chosen[r], shares[r], x[r]), 5)
    logits, routing = torch.randn(5, 8), Routing(2, 1, 1, True, 1.0)

    def routed(ops, r):
        return ops.experts(x[r], *map(ops.pack, pair), *ops.route(logits[r], None, routing), x[r], first=4)

    check(routed, 5)


def last_rows(lengths, page_size, widths, dtype, first):
    """Two rows of each sequence."""
    fields, count, rows = paged(lengths, page_size, widths, dtype, first)
    every = rows(slice(None))
    kept = torch.arange(count)[every.positions >= ints(lengths)[every.sequences] - 2]
    return fields, len(kept), lambda r: rows(kept[r])


@cases(
    ("ops", "dtype", "lengths", "page_size", "first", "heads", "width", "k"),
    [
        (WIDE, torch.float32, [2, 9], 1, 1, 1, 1, 1),
        (NARROW, torch.bfloat16, [4200, 37], 16, 0, 5, 37, 36),
        (NARROW, FP8, [13, 140], 5, 1, 17, 150, 12),
    ],
)
def test_selection_breaks_ties_by_position(ops, dtype, lengths, page_size, first, heads, width, k):
    (keys,), count, rows = last_rows(lengths, page_size, [width], dtype, first)
    query, shares = torch.randint(-2, 3, (count, heads, width)).float(), torch.randint(-2, 3, (count, heads)).float()

    def select(ops, r):
        selected = ops.select(query[r], shares[r], keys, rows(r), first, k)
        selected = slots_of(selected, rows(r), page_size) if ops is REFERENCE else selected
        return selected.masked_fill(torch.arange(k) > rows(r).positions[:, None] - first, -1)

    check(select, count, ops)
    in_rounds = tiled(ops, top_k_tile=16, index_rows=1, index_programs=1)
    assert torch.equal(select(in_rounds, slice(None)), select(ops, slice(None)))


@cases("interleaved", [False, True])
def test_selection_in_slabs_of_rows_with_rotated_queries(monkeypatch, interleaved):
    monkeypatch.setattr(paged_ops, "SCRATCH_BYTES", 1)
    (keys,), count, rows = paged([40], 5, [9], torch.float32, 0)
    query, rows = torch.randn(count, 9, 9), rows(slice(None))
    arguments = (torch.rand(count, 9), keys, rows, 0, 7, Rotation(rows.positions, torch.randn(40, 6), interleaved))
    assert torch.equal(WIDE.select(query, *arguments), slots_of(REFERENCE.select(query, *arguments), rows, 5))


def test_index_scores_ignore_the_rows_that_share_their_keys():
    (keys,), count, rows = paged([70, 9, 150], 5, [128], FP8, 0)
    query, shares = torch.randn(count, 16, 128), torch.randn(count, 16)

    def scores(part):
        out = torch.zeros(len(query[part]), 160)
        NARROW.paged.score(out, query[part], shares[part], keys, rows(part), 0, 0)
        return out.masked_fill(torch.arange(160) > rows(part).positions[:, None], 0)

    whole, rounded = scores(slice(14, 34)), dequantize_fp8(*quantize_fp8(query[33]))
    for row in range(16, 32):
        assert torch.equal(scores(slice(row, row + 1))[0], whole[row - 14])
    visible = dequantize_fp8(*keys)[rows(slice(None)).tables[2]].flatten(0, 1)[:137]
    torch.testing.assert_close(whole[-1, :137], shares[33] @ (rounded @ visible.T).relu(), atol=1e-3, rtol=1e-4)


@cases(
    ("ops", "dtype", "first", "heads", "latent", "rope", "absorbed", "atol"),
    [
        (WIDE, torch.float32, 1, 1, 1, 1, True, 2e-5),
        (WIDE, FP8, 0, 17, 270, 6, True, 2e-5),
        (WIDE, torch.bfloat16, 0, 3, 19, 40, False, 2e-5),
        (NARROW, torch.bfloat16, 1, 65, 70, 18, True, 1e-2),
        (NARROW, FP8, 0, 5, 256, 16, True, 1e-2),
    ],
)
def test_attention(ops, dtype, first, heads, latent, rope, absorbed, atol):
    cache, count, rows = last_rows([150, 2, 67], 5, [latent, rope], dtype, first)
    q_latent, q_rope = (torch.randn(count, heads, width).bfloat16().float() for width in (latent * absorbed, rope))
    selected = REFERENCE.select(q_rope, torch.ones(count, heads), cache[1], rows(slice(None)), first, 70)

    table = torch.tensor([[0.0] * (rope // 2) + [1.0] * (rope // 2)] * 150)  # quarter turns, which round nothing

    def attend(ops, r, selected=selected):
        some = None if selected is None else selected[r] if ops is REFERENCE else slots_of(selected[r], rows(r), 5)
        rotation = Rotation(rows(r).positions, table, heads == 3) if rope > 1 else None
        return ops.attend((q_latent[r], q_rope[r].clone()), cache, rows(r), first, some, 0.1, rotation)

    check(attend, count, ops, atol)
    assert torch.equal(attend(ops, slice(2, None), None), attend(ops, slice(2, None)))  # these rows see all their keys
    assert torch.equal(attend(tiled(ops, most_split_rows=0), slice(None)), attend(ops, slice(None)))


def test_attention_with_fewer_programs_than_segments(monkeypatch):
    cache, count, rows = last_rows([300, 70], 5, [19, 4], torch.bfloat16, 0)
    query = torch.randn(count, 3, 19), torch.randn(count, 3, 4)
    arguments = (query, cache, rows(slice(None)), 0, None, 0.1)
    looped = tiled(NARROW, most_split_rows=0).attend(*arguments)
    monkeypatch.setattr(paged_ops, "SCRATCH_BYTES", 2 * 3 * looped.nbytes)
    assert torch.equal(NARROW.attend(*arguments), looped)


def test_a_slots_padding_is_ignored():
    cache, count, rows = last_rows([20], 5, [19, 4], torch.bfloat16, 0)
    padded = [torch.nn.functional.pad(field, (0, -field.shape[2] % 16), value=torch.nan) for field in cache]
    query, rest = (torch.randn(count, 3, 19), torch.randn(count, 3, 4)), (rows(slice(None)), 0, None, 0.1)
    fields = padded[0][..., :19], padded[1][..., :4]
    assert torch.equal(NARROW.attend(query, fields, *rest), NARROW.attend(query, cache, *rest))


def test_the_ops_of_hyper_connections_and_the_variants_of_others():
    for case in windowed.rowwise_cases(rows=5, width=70):
        check(case, 5)


@cases(("ratio", "overlap", "width"), [(4, 2, 19), (16, 1, 130)])
def test_compression(ratio, overlap, width):
    windowed.check_compression([WIDE], ratio, overlap, width, length=37)


@cases(
    ("ops", "dtype", "heads", "latent", "rope", "entries", "atol"),
    [
        (WIDE, torch.float32, 3, 5, 2, None, 2e-5),
        (WIDE, FP8, 17, 140, 40, "selected", 2e-5),
        (NARROW, torch.bfloat16, 5, 70, 18, "all", 2e-2),
    ],
)
def test_windowed_attention(ops, dtype, heads, latent, rope, entries, atol):
    both = [ops, tiled(ops, most_split_rows=0)]
    windowed.check_attention(both, dtype, heads, latent, rope, entries, size=50, length=75, atol=atol, num_rows=4)


@cases(("vocabulary", "block", "shortlist"), [(1, 4096, 256), (2100, 4096, 256), (2100, 512, 16)])
def test_sampling(vocabulary, block, shortlist):
    """Some rows' cut-offs are among the shortlists, and some are not."""
    blocked = tiled(WIDE, logits_block=block, shortlist=shortlist)
    filters = [[0, 0, 1, 0], [1, 0, 1, 0], [2, 7, 1, 0], [0.3, 10**6, 0.9, 0], [2, 0, 1e-6, 0], [2, 40, 0.5, 0.05]]
    filters = torch.tensor([*filters, [1e-30, 1, 0.5, 0], [9, 0, 0.3, 0], [9, 0, 1, 0.8], [1, 0, 1, 1]])
    logits = (torch.randn(10, vocabulary) * 16).round() / 8
    logits[:, 1::5] = -torch.inf
    counters = torch.stack([torch.randint(-(2**63), 2**63 - 1, (10,)), torch.arange(10)], 1)
    check(lambda ops, r: ops.sample(logits[r], SamplingInputs(filters[r], counters[r])), 10, blocked)
    kept = (logits[1:] >= ops.lowest_kept(logits[1:], filters[1:])[:, None] for ops in (blocked, REFERENCE))
    assert torch.equal(*(each & logits[1:].isfinite() for each in kept))
    logits[:5], logits[5:8, 0], logits[8:, 0] = torch.nan, torch.nan, torch.inf
    with np.errstate(invalid="ignore"):
        assert set(blocked.sample(logits, SamplingInputs(filters, counters)).tolist()) <= set(range(vocabulary))


def test_checksums():
    pool, pages = torch.randint(256, (4, 8 * 2056), dtype=torch.uint8), ints([3, 0, 3])
    assert torch.equal(WIDE.checksums(pool, pages), reference.checksums(pool, pages))


def test_offsets_past_32_bits():
    """Only the page that is used is ever touched."""
    field = torch.empty(3, 2**30 + 64, dtype=torch.bfloat16)[:, :32].unflatten(1, (2, 16))
    x, slots = torch.randn(2, 16).bfloat16().float(), ints([4, 5])
    WIDE.write(field, slots, x)
    assert torch.equal(field[2].float(), x) and torch.equal(WIDE.read(field, slots), x)
    rows, query = Rows(ints([1]), ints([0]), ints([[2]]), 2), torch.randn(1, 3, 16)
    check(lambda ops, _: ops.attend((query, query), (field, field), rows, 0, None, 0.1), 1)
    selection = (query, torch.ones(1, 3), field, rows, 0, 1)
    assert torch.equal(WIDE.select(*selection), 4 + REFERENCE.select(*selection))
