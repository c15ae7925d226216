"""Each Triton kernel against the reference, on awkward shapes, and against itself across batches.

The interpreter must be chosen before anything imports Triton, so test_triton.py runs this in a process of its own.
"""

import math

import numpy as np
import pytest
import torch

from kvbaton.kernels import load_backend, reference
from kvbaton.kernels.ops import SCORINGS, Draws, Norming, Rotation, Routing
from kvbaton.kernels.quantization import FP8, dequantize_fp8, quantize_fp8, quantize_int8
from kvbaton.kernels.triton import backend
from tests.kernels import windowed
from tests.kernels.test_kernels import REFERENCE, every_rounding, fp4_weights, ints, paged, routing_cases, stored_in_fp8
from tests.support import triton_interpreter  # noqa: F401

WIDE, NARROW = (load_backend("triton", 1, "cpu", dtype) for dtype in ("float32", "bfloat16"))
cases = pytest.mark.parametrize


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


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
    check(lambda ops, r: ops.linear(x[r], ops.pack(weight, bias, scale), residual[r]), rows, ops, expected=expected)


@cases(("ops", "kind"), [(WIDE, "float32"), (NARROW, "int8"), (NARROW, "fp8"), (WIDE, "fp4"), (NARROW, "fp4")])
def test_linear_by_head(ops, kind):
    inputs = 160 if kind == "fp4" else 131
    (weight, scale), x = weights(kind, 3, 37, inputs), torch.randn(5, 3, 170)[..., :inputs]
    expected = REFERENCE.linear(as_multiplied(x, kind, ops), REFERENCE.pack(weight, None, scale))
    check(lambda ops, r: ops.linear(x[r], ops.pack(weight, None, scale)), 5, ops, expected=expected)


@cases(("rows", "width"), [(1, 1), (19, 70), (3, 2100)])
def test_norm_swiglu_and_log_softmax(rows, width):
    x, weight, bias = torch.randn(rows, 2 * width) * 30, torch.randn(2 * width), torch.randn(2 * width)
    check(lambda ops, r: ops.norm(x[r], weight, 1e-5), rows)
    check(lambda ops, r: ops.norm(x[r], weight, 1e-5, bias), rows)
    check(lambda ops, r: ops.swiglu(x[r]), rows)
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
    for norming in None, Norming(weight, 1e-6), Norming(weight, 1e-6, bias):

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
    expected = x + torch.einsum("rcoi,rci,rc->ro", down, as_multiplied(hidden, kind, ops).view(rows, 2, -1), shares)
    matrices = [ops.pack(weight, None, scale) for weight, scale in pair]
    check(lambda ops, r: ops.experts(x[r], *matrices, chosen[r], shares[r], x[r]), rows, ops, expected=expected)


def test_other_ranks_experts_are_skipped():
    chosen, x = ints([[-2, 1], [-3, -1], [0, 2], [2, 3], [4, 7]]), torch.randn(5, 21)
    shares, pair = torch.rand(5, 2), (torch.randn(3, 38, 21) / 5, torch.randn(3, 21, 19) / 5)
    check(lambda ops, r: ops.experts(x[r], *map(ops.pack, pair), chosen[r], shares[r], x[r]), 5)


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
        return selected.masked_fill(torch.arange(k) > rows(r).positions[:, None] - first, -1)

    check(select, count, ops)


def test_selection_in_slabs_of_rows(monkeypatch):
    monkeypatch.setattr(backend, "_SCORE_BYTES", 1)
    (keys,), count, rows = paged([40], 5, [3], torch.float32, 0)
    arguments = (torch.randn(count, 9, 3), torch.rand(count, 9), keys, rows(slice(None)), 0, 7)
    assert torch.equal(WIDE.select(*arguments), REFERENCE.select(*arguments))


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

    def attend(ops, r, selected=selected):
        some = None if selected is None else selected[r]
        return ops.attend((q_latent[r], q_rope[r]), cache, rows(r), first, some, 0.1)

    check(attend, count, ops, atol)
    assert torch.equal(attend(ops, slice(2, None), None), attend(ops, slice(2, None)))  # these rows see all their keys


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
    windowed.check_attention([ops], dtype, heads, latent, rope, entries, size=40, length=75, atol=atol, num_rows=4)


@cases("vocabulary", [1, 2100])
def test_sampling(vocabulary):
    filters = [[0, 0, 1, 0], [1, 0, 1, 0], [2, 7, 1, 0], [0.3, 10**6, 0.9, 0], [2, 0, 1e-6, 0], [2, 40, 0.5, 0.05]]
    filters = torch.tensor([*filters, [1e-30, 1, 0.5, 0], [9, 0, 0.3, 0], [9, 0, 1, 0.8], [1, 0, 1, 1]])
    logits = (torch.randn(10, vocabulary) * 16).round() / 8
    logits[:, 1::5] = -torch.inf
    counters = torch.stack([torch.randint(-(2**63), 2**63 - 1, (10,)), torch.arange(10)], 1)
    check(lambda ops, r: ops.sample(logits[r], Draws(filters[r], counters[r])), 10)
    logits[:5], logits[5:8, 0], logits[8:, 0] = torch.nan, torch.nan, torch.inf
    with np.errstate(invalid="ignore"):
        assert set(WIDE.sample(logits, Draws(filters, counters)).tolist()) <= set(range(vocabulary))


def test_checksums():
    pool, pages = torch.randint(256, (4, 8 * 2056), dtype=torch.uint8), ints([3, 0, 3])
    assert torch.equal(WIDE.checksums(pool, pages), reference.checksums(pool, pages))


def test_offsets_past_32_bits():
    """Only the page that is used is ever touched."""
    field = torch.empty(3, 2**30 + 64, dtype=torch.bfloat16)[:, :32].unflatten(1, (2, 16))
    x, slots = torch.randn(2, 16).bfloat16().float(), ints([4, 5])
    WIDE.write(field, slots, x)
    assert torch.equal(field[2].float(), x) and torch.equal(WIDE.read(field, slots), x)
    rows, query = backend.Rows(ints([1]), ints([0]), ints([[2]]), 2), torch.randn(1, 3, 16)
    check(lambda ops, _: ops.attend((query, query), (field, field), rows, 0, None, 0.1), 1)
    check(lambda ops, _: ops.select(query, torch.ones(1, 3), field, rows, 0, 1), 1)
