"""Each CPU kernel against the reference, on awkward shapes, and against itself across batches and threads."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.kernels import load_backend
from kvbaton.kernels.cpu.panels import SQUEEZES
from kvbaton.kernels.ops import SCORINGS, ExpertTable, NormParams, Rotation, Routing, Rows, SamplingInputs, Scaled
from kvbaton.kernels.quantization import FP8, dequantize_fp4, quantize_fp8, quantize_int8
from kvbaton.rounding import cdiv

seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)
floats = st.sampled_from([torch.float32, torch.bfloat16])
stored = st.sampled_from([torch.float32, torch.bfloat16, FP8])
REFERENCE = load_backend("reference", 1)


@pytest.fixture(scope="module")
def backends():
    return load_backend("cpu", 1), load_backend("cpu", 2)


def check(backends, op, rows, atol=2e-5):
    """`op(ops, slice)` must match the reference, and give a row the same bits alone, batched and threaded."""
    single, threaded = backends
    whole = op(threaded, slice(None))
    torch.testing.assert_close(whole, op(REFERENCE, slice(None)), atol=atol, rtol=1e-5)
    assert torch.equal(whole, op(single, slice(None)))
    for row in {0, rows // 2, rows - 1}:
        assert torch.equal(whole[row : row + 1], op(threaded, slice(row, row + 1)))


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@seeded
@given(st.integers(1, 130), st.integers(1, 100), st.integers(1, 90), st.sampled_from(["float32", "bfloat16", "int8"]))
def test_linear(backends, rows, outputs, inputs, kind):
    torch.manual_seed(rows)
    weight, bias = torch.randn(outputs, inputs) / math.sqrt(inputs), torch.randn(outputs)
    weight[: outputs // 2, : inputs // 3] = 0
    weight[64:] = 0
    weight, scale = quantize_int8(weight) if kind == "int8" else (weight.to(getattr(torch, kind)), None)
    x, residual = torch.randn(rows, inputs + 3)[:, 3:], torch.randn(rows, outputs)
    check(backends, lambda ops, r: ops.linear(x[r], ops.pack(weight, bias, scale), residual[r]), rows)


@seeded
@given(st.integers(1, 60), st.integers(1, 70), st.integers(1, 400))
def test_linear_with_fp8_blocks(backends, rows, outputs, inputs):
    torch.manual_seed(inputs)
    weight, bias, x = torch.randn(outputs, inputs) / math.sqrt(inputs), torch.randn(outputs), torch.randn(rows, inputs)
    weight[:32, : inputs // 2] = 0
    weight[32:64] = 0
    values, scales = quantize_fp8(weight)
    scales *= torch.rand(scales.shape)
    check(backends, lambda ops, r: ops.linear(x[r], ops.pack(values, bias, scales)), rows)


def fp4_weights(*shape):
    """Every code, under scales that differ from block to block."""
    *stack, inputs = shape
    exponents = torch.randint(119, 123, (*stack, inputs // 32), dtype=torch.uint8)
    return torch.randint(256, (*stack, inputs // 2), dtype=torch.uint8), exponents


@seeded
@given(st.integers(1, 110), st.integers(1, 70), st.integers(1, 9))
def test_linear_with_fp4_blocks_gives_the_bits_of_float32_weights(backends, rows, outputs, blocks):
    torch.manual_seed(outputs)
    (pairs, scales), x = fp4_weights(2, outputs, 32 * blocks), torch.randn(rows, 2, 32 * blocks)
    check(backends, lambda ops, r: ops.linear(x[r], ops.pack(pairs, None, scales)), rows)
    ops = backends[1]
    narrow, wide = ops.pack(pairs, None, scales), ops.pack(dequantize_fp4(pairs, scales))
    assert torch.equal(ops.linear(x, narrow), ops.linear(x, wide))
    assert narrow.data.nbytes <= 2 * (outputs + 31) * 17 * blocks


@pytest.mark.parametrize("rows", [1, 20])
def test_every_fp8_weight_is_widened_exactly(backends, rows):
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
    weight, ops = codes.view(FP8)[:, None], backends[1]
    widened = ops.linear(torch.ones(rows, 1), ops.pack(weight, None, torch.full((254, 1), 0.3)))
    assert torch.equal(widened[-1], weight.float()[:, 0] * torch.tensor(0.3))


@seeded
@given(st.integers(1, 20), st.integers(1, 5), st.integers(1, 40), st.integers(1, 40))
def test_linear_by_head(backends, rows, heads, outputs, inputs):
    torch.manual_seed(rows)
    weight, x = torch.randn(heads, outputs, inputs), torch.randn(rows, heads, inputs + 5)[..., :inputs]
    check(backends, lambda ops, r: ops.linear(x[r], ops.pack(weight)), rows)


@pytest.mark.parametrize("rows", [1, 30])
def test_every_bfloat16_weight_is_kept_whether_or_not_its_panel_is_squeezed(backends, rows):
    """The panels span from one size to twenty, with zeros of both signs, so some just fit and some just do not."""
    torch.manual_seed(0)
    ops, spans = backends[1], torch.arange(1, 21).repeat_interleave(32)[:, None]
    sizes = torch.randint(1, 100, (20, 1)).repeat_interleave(32, 0) + torch.randint(1000, (640, 301)) % spans
    bits = (sizes << 8 | torch.randint(256, sizes.shape)) * (torch.rand(sizes.shape) < 0.9)
    weight = (bits - 0x8000 * torch.randint(2, sizes.shape)).short().view(torch.bfloat16)
    packed, inputs = ops.pack(weight), torch.eye(301)
    assert torch.equal(torch.cat([ops.linear(x, packed) for x in inputs.split(rows)]), weight.float().T)
    assert (packed.data.nbytes < 0.9 * weight.nbytes) == SQUEEZES


def test_packing_drops_zero_blocks(backends):
    assert backends[0].pack(torch.eye(512)).data.numel() <= 512 * 32


@seeded
@given(st.integers(1, 20), st.integers(2, 70), st.booleans())
def test_norm_swiglu_and_log_softmax(backends, rows, width, centred):
    torch.manual_seed(width)
    x, weight, bias = torch.randn(rows, 2 * width) * 30, torch.randn(2 * width), torch.randn(2 * width)
    check(backends, lambda ops, r: ops.norm(x[r], weight, 1e-5, bias if centred else None), rows)
    check(backends, lambda ops, r: ops.swiglu(x[r]), rows)
    check(backends, lambda ops, r: ops.log_softmax(x[r]), rows)


@seeded
@given(st.integers(1, 20), st.integers(1, 4), st.integers(1, 40), st.booleans())
def test_rope(backends, rows, heads, pairs, interleaved):
    torch.manual_seed(pairs)
    x, table = torch.randn(rows, heads, 2 * pairs + 3), torch.randn(50, 2 * pairs)
    positions = torch.randint(50, (rows,), dtype=torch.int32)

    def rotate(ops, r):
        out = x[r].clone()
        ops.rope(out[..., 3:], positions[r], table, interleaved)
        return out

    check(backends, rotate, rows, atol=0)


@seeded
@given(st.integers(1, 40), floats)
def test_write_rounds_as_torch_does_and_skips_negative_slots(backends, width, dtype):
    torch.manual_seed(width)
    x, slots = torch.randn(4, width), ints([7, -1, 0, 11])
    x[0, 0], x[2, 0] = 1 + 2**-8, 1 + 3 * 2**-8  # halfway between two bfloat16 values
    field, expected = torch.zeros(2, 4, 3, width, dtype=dtype)
    backends[1].write(field, slots, x)
    REFERENCE.write(expected, slots, x)
    assert torch.equal(field, expected)
    read = backends[1].read(field, slots, torch.ones(4, width))
    assert torch.equal(read, torch.where(slots[:, None] < 0, 1, x.to(dtype).float()))


def every_rounding():
    """Each e4m3 value, the points halfway between them, and those points' neighbours. Each block holds 448."""
    grid = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    middles = (grid[1:] + grid[:-1]) / 2
    rows = torch.stack([grid[:-1], middles, middles.nextafter(grid[1:]), middles.nextafter(grid[:-1])])
    rows = torch.cat([rows, torch.full((4, 2), 448.0)], 1)
    return torch.cat([rows, -rows / 1024, rows * 1.001, rows * 0], 1)[:, :-77].contiguous()


def stored_in_fp8(ops, x, slots, norming=None, rotation=None):
    cache = Scaled(torch.zeros(2, 3, x.shape[1], dtype=FP8), torch.zeros(2, 3, cdiv(x.shape[1], 128)))
    ops.store(cache, slots, x.clone(), norming, rotation)
    return cache.values.view(torch.uint8), cache.scales


def test_an_fp8_store_rounds_as_torch_does(backends):
    x = every_rounding()
    for slots in ints([5, 0, 3, 2]), ints([1, -1, -1, 4]):
        ours, expected = (stored_in_fp8(ops, x, slots) for ops in (backends[1], REFERENCE))
        assert all(map(torch.equal, ours, expected))
    assert expected[1][0, 1].tolist() == [1, 2**-10, 2, 2**-22]


def test_a_store_norms_and_then_rotates_the_leading_columns(backends):
    x, weight, bias, table = torch.randn(3, 14), torch.randn(14), torch.randn(14), torch.randn(9, 6)
    slots, field = ints([2, 0, 1]), torch.zeros(1, 3, 14)
    backends[1].store(field, slots, x.clone(), NormParams(weight, 1e-6, bias), Rotation(slots + 4, table, False))
    expected = REFERENCE.norm(x, weight, 1e-6, bias)
    REFERENCE.rope(expected[:, None, :6], slots + 4, table, False)
    torch.testing.assert_close(field[0, slots], expected)


@seeded
@given(st.integers(1, 40), st.sampled_from([(1, 1), (4, 2), (3, 3)]), st.integers(2, 6), st.booleans(), floats)
def test_routing_and_experts(backends, rows, groups, size, normalize, dtype):
    torch.manual_seed(rows)
    experts, routing = groups[0] * size, Routing(2, *groups, normalize, 2.5)
    logits, bias = torch.randn(rows, experts), torch.randn(experts) / 10
    check(backends, lambda ops, r: ops.route(logits[r], bias, routing)[0], rows)
    check(backends, lambda ops, r: ops.route(logits[r], bias, routing)[1], rows)
    chosen, weights = REFERENCE.route(logits, bias, routing)
    chosen += torch.randint(-1, 2, (rows, 1)) * (experts // 2)  # some belong to other ranks
    x, gate_up, down = torch.randn(rows, 21), torch.randn(experts, 38, 21) / 5, torch.randn(experts, 21, 19) / 5

    def mix(ops, r):
        return ops.experts(x[r], ops.pack(gate_up.to(dtype)), ops.pack(down.to(dtype)), chosen[r], weights[r], x[r])

    check(backends, mix, rows)


def routing_cases(scoring, rows=23):
    """With a bias and without, groups ranked by their best expert, and a table that names an expert twice."""
    logits, bias = torch.randn(rows, 20) * 4, torch.randn(20) / 10
    table, tokens = torch.randint(20, (9, 3)).sort().values.int(), torch.randint(9, (rows,)).int()
    table[0] = 7
    plain, grouped = Routing(3, 1, 1, True, 1.5, scoring), Routing(3, 5, 2, False, 16.0, scoring, 1)
    yield lambda ops, r: torch.cat(ops.route(logits[r], bias, plain), 1)
    yield lambda ops, r: torch.cat(ops.route(logits[r], None, grouped), 1)
    yield lambda ops, r: torch.cat(ops.route(logits[r] - 9, None, plain, ExpertTable(tokens[r], table)), 1)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_each_way_to_route(backends, scoring):
    torch.manual_seed(0)
    for case in routing_cases(scoring):
        check(backends, case, 23)


def paged(lengths, page_size, widths, dtype, first):
    """Sequences on shuffled pages, with NaN in every slot that must not be read, and their last rows."""
    per_sequence = cdiv(max(lengths), page_size)
    tables = torch.randperm(len(lengths) * per_sequence).int().view(len(lengths), -1)
    fields = [torch.full((tables.numel(), page_size, width), torch.nan) for width in widths]
    for table, length in zip(tables, lengths, strict=True):
        positions = torch.arange(first, length)
        for field in fields:
            values = torch.randint(-3, 4, (len(positions), field.shape[2]))  # whole numbers, so that scores tie
            field[table[positions // page_size], positions % page_size] = values.float()
    fields = [
        Scaled(*quantize_fp8(fields[0] * 2.0 ** torch.randint(-2, 1, (*fields[0].shape[:2], 1))))
        if dtype == FP8
        else fields[0].to(dtype),
        *(field.to(torch.bfloat16 if dtype == FP8 else dtype) for field in fields[1:]),
    ]
    rows = [(p, s) for s, length in enumerate(lengths) for p in range(max(first, length - 19), length)]
    positions, sequences = ints([p for p, _ in rows]), ints([s for _, s in rows])
    return fields, len(rows), lambda r: Rows(positions[r], sequences[r], tables, max(lengths))


caches = (st.lists(st.integers(2, 700), min_size=1, max_size=3), st.sampled_from([1, 5, 16]), stored, st.integers(0, 1))


@seeded
@given(*caches, st.integers(1, 32), st.integers(1, 37) | st.just(150), st.integers(1, 60))
def test_selection_breaks_ties_by_position(backends, lengths, page_size, dtype, first, heads, width, k):
    torch.manual_seed(k)
    (keys,), count, rows = paged(lengths, page_size, [width], dtype, first)
    query = torch.randint(-2, 3, (count, heads, width)).float()
    weights = torch.randint(-2, 3, (count, heads)).float()

    def select(ops, r):
        selected = ops.select(query[r], weights[r], keys, rows(r), first, k)
        return selected.masked_fill(torch.arange(k) > rows(r).positions[:, None] - first, -1)

    check(backends, select, count)


@seeded
@given(
    st.integers(16, 64),
    st.sampled_from([3, 128, 193]),
    st.sampled_from([1, 1e-3, 1e-5, 1e-7]),
    st.sampled_from([1, 1e-25, 1e15]),
    st.integers(1, 400),
)
def test_screening_selects_what_float32_scores_would(backends, heads, width, spread, size, k):
    """The keys may be too alike for int16 to tell apart, or too small or large for their lengths to be squared."""
    torch.manual_seed(k)
    ops, count = backends[1], 600
    keys = (torch.randn(width) + spread * torch.randn(count, width)) * size
    keys[k] *= 3
    query, weights = torch.randn(1, heads, width), torch.randn(1, heads)
    dots = ops.linear(query[0], ops.pack(keys))  # the same chains of float32 as an exact score has
    scores = ops.linear(weights, ops.pack(dots.relu().T.contiguous()))[0]
    expected = scores.sort(descending=True, stable=True).indices[:k].sort().values
    rows = Rows(ints([count - 1]), ints([0]), ints([[0]]), count)
    assert ops.select(query, weights, keys[None], rows, 0, k)[0].tolist() == expected.tolist()


def test_selection_in_groups_of_rows(backends):
    (keys,), count, rows = paged([90, 70, 300, 50], 16, [8], torch.bfloat16, 0)
    query, weights = torch.randint(-2, 3, (count, 3, 8)).float(), torch.ones(count, 3)
    check(backends, lambda ops, r: ops.select(query[r], weights[r], keys, rows(r)._replace(context=2**15), 0, 9), count)


@seeded
@given(*caches, st.integers(1, 40), st.integers(1, 70) | st.just(270), st.integers(1, 40), st.booleans(), st.booleans())
def test_attention(backends, lengths, page_size, dtype, first, heads, latent, rope, absorbed, sparse):
    torch.manual_seed(latent)
    cache, count, rows = paged(lengths, page_size, [latent, rope], dtype, first)
    q_latent, q_rope = torch.randn(count, heads, latent * absorbed), torch.randn(count, heads, rope)
    selected = REFERENCE.select(q_rope, torch.ones(count, heads), cache[1], rows(slice(None)), first, 40)

    def attend(ops, r):
        return ops.attend((q_latent[r], q_rope[r]), cache, rows(r), first, selected[r] if sparse else None, 0.1)

    check(backends, attend, count)


@pytest.mark.parametrize("products", ["float32", "bfloat16"])
def test_attention_is_the_same_however_it_is_shared_out_and_whatever_later_keys_hold(products):
    torch.manual_seed(0)
    ops, count, length = load_backend("cpu", 2, "cpu", products), 200, 333
    cache = [torch.randn(1, length, width).bfloat16() for width in (193, 65)]
    query = [torch.randn(count, 9, width) for width in (193, 65)]
    rows = Rows(torch.arange(length - count, length).int(), torch.zeros(count).int(), ints([[0]]), length)
    whole = ops.attend(query, cache, rows, 0, None, 0.1)
    cache[0][0, 301:] = torch.nan
    for threads in 64, 3, 2:
        ops._launcher.threads = threads  # which decides the tasks. Two threads still run them
        for part in slice(0, 200), slice(5, 6), slice(166, 171):
            out = ops.attend([half[part] for half in query], cache, rows.only(part), 0, None, 0.1)
            is_clean = rows.positions[part] < 301
            assert torch.equal(out[is_clean], whole[part][is_clean])
            assert out[~is_clean].isnan().all()


@seeded
@given(
    st.integers(1, 3000),
    st.sampled_from([0, 0.3, 1, 2]),
    st.sampled_from([0, 1, 7, 10**6]),
    st.sampled_from([1, 0.9, 1e-6]),
    st.sampled_from([0, 0.05, 1]),
    st.integers(-(2**63), 2**63 - 1),
)
def test_sampling(backends, vocabulary, temperature, top_k, top_p, min_p, seed):
    torch.manual_seed(vocabulary)
    logits = (torch.randn(30, vocabulary) * 16).round() / 8
    logits[:, 1::5] = -torch.inf
    filters = torch.tensor([[temperature, top_k, top_p, min_p]] * 30, dtype=torch.float32)
    counters = torch.tensor([[seed, position] for position in range(30)])
    check(backends, lambda ops, r: ops.sample(logits[r], SamplingInputs(filters[r], counters[r])), 30)


def test_finite_rows(backends):
    logits = torch.full((5, 37), 3e38)
    logits[1, 36], logits[2, 0], logits[3, 20] = torch.nan, torch.inf, -torch.inf
    assert backends[1].finite_rows(logits).tolist() == REFERENCE.finite_rows(logits).tolist() == [1, 0, 0, 0, 1]


def test_samples_follow_the_softmax(backends):
    draws, logits = 40_000, torch.tensor([2.0, 1.0, 0.0, -1.0, -3.0])
    counters = torch.stack([torch.arange(draws) % 200, torch.arange(draws) // 200], 1)
    filters = torch.tensor([[0.8, 0, 1, 0]]).repeat(draws, 1)
    counts = backends[1].sample(logits.repeat(draws, 1), SamplingInputs(filters, counters)).bincount(minlength=5)
    expected = (logits / 0.8).softmax(0) * draws
    assert ((counts - expected) ** 2 / expected).sum() < 18.5  # chi-squared, 4 degrees of freedom, p = 0.001


def test_a_recording_follows_its_inputs_and_keeps_its_results(backends):
    ops, x, weight = backends[1], torch.randn(3, 40), torch.randn(40)
    matrix = ops.pack(torch.randn(80, 40))

    def block():
        return ops.norm(ops.swiglu(ops.linear(ops.norm(x, weight, 1e-6), matrix)), weight, 1e-6)

    replay, other = ops.capture(block), ops.capture(lambda: ops.swiglu(ops.linear(x, matrix)))
    before, expected = replay(), block()
    x += 1
    other()
    assert torch.equal(before, expected)
    assert torch.equal(replay(), block())
    assert not torch.equal(before, block())
