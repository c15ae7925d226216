"""Attention over an integer cache follows its definition, is close to floats, and has the same bits on any path."""

import hashlib

import pytest
import torch
from hypothesis import strategies as st

from kvbaton.engine.cache.layout import token_fields
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.kernels import load_backend
from kvbaton.kernels.integer_cache import FIRST_KEYS
from kvbaton.kernels.operands import Entries, Rows, Scaled, Window
from kvbaton.refusals import InputError
from kvbaton.rounding import cdiv
from tests.kernels.backends import REFERENCE, cases, only_on
from tests.kernels.inputs import ints, paged
from tests.kernels.test_instruction_sets import assert_same_on, runnable_targets
from tests.support import tiny, tiny_v4

on_the_cpu = only_on("cpu-float32")
DRAWN_CACHES = (st.lists(st.integers(2, 1200), min_size=1, max_size=3), st.sampled_from([1, 5, 16]), st.integers(0, 1))
WIDTHS = st.integers(1, 70) | st.sampled_from([128, 193])
NEAREST, *OTHERS = runnable_targets()


def stored(keys, dtype, ops=None, unrounded=False):
    """Returns a cache that has `[pages, slots, width]` keys. A slot of NaN gets a scale of NaN."""
    pages, slots, width = keys.shape
    field, scales = token_fields("keys", dtype, slots, width, unrounded)
    codes = torch.full((pages, slots, field.width + field.padding), 99, dtype=getattr(torch, dtype))
    cache = Scaled(codes[..., : field.width], torch.empty(pages, slots, scales.width))
    (ops or load_backend("cpu", 1)).store(cache, torch.arange(pages * slots).int(), keys.flatten(0, 1), None, None)
    return cache


def assert_follows_the_definition(result, expected):
    """A weight that lies between two codes may go either way, which moves its head's result a little."""
    errors = (result - expected).abs()
    assert errors.max() < 3e-2 and errors.median() < 2e-5


def assert_same_bits_in_any_batch(backend, op, count):
    whole = op(backend.ops, slice(None))
    assert torch.equal(whole, op(backend.twins[0], slice(None)))
    for start, stop in (0, 1), (count // 2, count // 2 + 1), (max(0, count - 3), count):
        assert torch.equal(whole[start:stop], op(backend.ops, slice(start, stop)))
    return whole


@on_the_cpu
@cases(("int8", 512, False), drawn=(st.sampled_from(["int8", "int16"]), WIDTHS, st.booleans()))
def test_a_stored_key_has_the_definitions_bits(backend, dtype, width, unrounded):
    keys = torch.randn(2, 4, width + unrounded) * 10.0 ** torch.randint(-6, 6, (2, 4, 1))
    keys[0, 0] = 0
    keys[0, 1, :-1] = 0
    keys[1, :2, -1] = torch.tensor([torch.nan, torch.inf])
    ours, defined = (stored(keys, dtype, ops, unrounded) for ops in (backend.ops, REFERENCE))
    is_finite = keys.isfinite().all(2)
    assert all(torch.equal(a[is_finite], b[is_finite]) for a, b in zip(ours, defined, strict=True))
    assert ours.scales[1, :2, 0].isnan().all() and defined.scales[1, :2, 0].isnan().all()


@on_the_cpu
@cases(
    ([1100, 4, 5], 16, 0, 20, 512, 64, True, None),
    ([1300], 16, 1, 70, 193, 192, False, 600),
    drawn=(*DRAWN_CACHES, st.integers(1, 40), WIDTHS, st.integers(1, 70), st.booleans(), st.none() | st.just(140)),
)
def test_attention(backend, lengths, page_size, first, heads, latent, rope, absorbed, k):
    (latents, ropes), count, rows = paged(lengths, page_size, [latent, rope], torch.float32, first, last_rows=4)
    cache = stored(latents * torch.rand(*latents.shape[:2], 1), "int8"), stored(ropes, "int16")
    query = torch.randn(count, heads, latent * absorbed), torch.randn(count, heads, rope)
    selected = k and REFERENCE.select(query[1], torch.ones(count, heads), ropes, rows(slice(None)), first, k)

    def attend(ops, r):
        return ops.attend((query[0][r], query[1][r]), cache, rows(r), first, selected[r] if k else None, 0.1)

    assert_follows_the_definition(assert_same_bits_in_any_batch(backend, attend, count), attend(REFERENCE, slice(None)))


@on_the_cpu
@cases(
    ([2100, 30], 16, 0, False, 32, 128, 64),
    ([700], 16, 0, True, 10, 192, 256),
    drawn=(*DRAWN_CACHES, st.booleans(), st.integers(1, 40), WIDTHS, st.integers(1, 200)),
)
def test_selection(backend, lengths, page_size, first, unrounded, heads, width, k):
    width += unrounded
    (keys,), count, rows = paged(lengths, page_size, [width], torch.float32, first, last_rows=4)
    keys = stored(keys + torch.rand(keys.shape), "int8", unrounded=unrounded)
    query, weights = torch.randn(count, heads, width), torch.randn(count, heads)

    def select(ops, r):
        selected = ops.select(query[r], weights[r], keys, rows(r), first, k)
        return selected.masked_fill(torch.arange(k) > rows(r).positions[:, None] - first, -1)

    backend.check(select, count)


@on_the_cpu
@cases(
    (64, 512, "all", 128, 2100),
    drawn=(
        st.integers(1, 40),
        WIDTHS,
        st.sampled_from([None, "all", "selected"]),
        st.sampled_from([1, 7, 128]),
        st.integers(8, 400),
    ),
)
def test_windowed_attention(backend, heads, width, kind, size, length):
    """A span's last row gets the same bits from a later start, when the keys between are in the ring instead."""
    page_size, first = 64, length % 2
    pages = cdiv(length, page_size)
    keys, query, sinks = torch.randn(pages * page_size, width), torch.randn(4, heads, width), torch.randn(heads) * 3
    pooled = stored(torch.randn(pages, page_size // 4, width), "int8"), torch.empty(pages, page_size // 4, 0)

    def attend(ops, count):
        new = torch.arange(length - count, length).int()
        old = keys.masked_fill(torch.arange(len(keys))[:, None] >= new[0], torch.nan)
        ring = stored(old.view(pages, page_size, width), "int8"), torch.empty(pages, page_size, 0)
        fresh = stored(keys[new, None], "int8"), torch.empty(count, 1, 0)
        window = Window(ring, fresh, new[:1].repeat(count), size, first, page_size)
        last = (new + 1) // 4 - 1
        selected = (last[:, None] - ints([4, 2, 0])).clamp(min=0) if kind == "selected" else None
        rows = Rows(new, new * 0, torch.arange(pages).int()[None], length)
        return ops.attend_window(query[-count:], window, kind and Entries(pooled, last, selected), rows, sinks, 0.1)

    whole = attend(backend.ops, 4)
    assert_follows_the_definition(whole, attend(REFERENCE, 4))
    for ops in backend.ops, *backend.twins:
        assert torch.equal(attend(ops, 1), whole[-1:])


def attend_to_all(ops, query, latents, ropes):
    cache = stored(latents[None], "int8"), stored(ropes[None], "int16")
    rows = Rows(ints([len(latents) - 1]), ints([0]), ints([[0]]), len(latents))
    return ops.attend(query[None].split([latents.shape[1], ropes.shape[1]], 2), cache, rows, 0, None, 0.04)[0]


@on_the_cpu
def test_outliers_and_a_sink_cost_little_against_floats(backend):
    """One channel is 30 times the others, and the first key takes most of the weight. Later keys have the signal."""
    latents, ropes, query = torch.randn(120, 512) + 1, torch.randn(120, 64), torch.randn(8, 576) * 0.5
    latents[:, 7] *= 30
    latents[:FIRST_KEYS, 8:] = 0
    query[:, 7] = 0
    ropes[0, 0], query[:, 512] = 200, 1
    keys = torch.cat([latents, ropes], 1)
    expected = torch.nn.functional.scaled_dot_product_attention(query[None], keys[None], latents[None], scale=0.04)[0]
    errors = attend_to_all(backend.ops, query, latents, ropes) - expected
    assert errors[:, 64:].norm() < 0.02 * expected[:, 64:].norm()


@on_the_cpu
@pytest.mark.parametrize("spoiled", ["query", "latents", "ropes"])
def test_a_nan_reaches_the_result(backend, spoiled):
    inputs = {"query": torch.randn(1, 80), "latents": torch.randn(700, 64), "ropes": torch.randn(700, 16)}
    inputs[spoiled][-1, 3] = torch.nan
    assert attend_to_all(backend.ops, **inputs).isnan().all()


def integer_bits():
    torch.manual_seed(0)
    ops = load_backend("cpu", 1)
    (latents, ropes), count, rows = paged([600, 40], 16, [140, 18], torch.float32, 0, last_rows=3)
    cache = stored(latents, "int8"), stored(ropes, "int16")
    query = torch.randint(-99, 99, (count, 27, 158)) / 64  # `randn` itself differs between instruction sets
    selected = ops.select(query[..., :140], query[..., 0].contiguous(), cache[0], rows(slice(None)), 0, 20)
    attended = ops.attend(query.split([140, 18], 2), cache, rows(slice(None)), 0, None, 0.1)
    return [hashlib.sha256(result.contiguous().numpy()).hexdigest()[:16] for result in (selected, attended)]


@pytest.mark.parametrize(
    "target", [NEAREST, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)], ids=lambda target: target.cpu
)
def test_the_bits_are_the_same_on_every_instruction_set(target):
    assert_same_on(target, integer_bits)


@pytest.mark.parametrize("family", ["plain", "v4"])
def test_a_model_is_close_to_the_reference_backend(tmp_path, family):
    """The two differ only where a float's last bit moves a code, which is far less than all the rounding."""
    path = (
        tiny_v4.write_checkpoint(tmp_path, **tiny_v4.SHORT)
        if family == "v4"
        else tiny.write_checkpoint(tmp_path, family)
    )

    def logprobs(**options):
        (answer,) = tiny.engine(path, page_size=16, **options).generate(
            [(tiny.prompt(24), SequenceParams(0, prompt_logprobs=0))]
        )
        return torch.tensor([entry.value for entry in answer.logprobs])

    ours = logprobs(kv_cache_dtype="int8")
    from_definition = ours - logprobs(kv_cache_dtype="int8", kernel_backend="reference")
    from_floats = ours - logprobs()
    assert from_definition.abs().median() < from_floats.abs().median() / 10


def test_integer_products_choose_the_int8_cache_unless_another_is_named(tmp_path, monkeypatch):
    path = tiny.write_checkpoint(tmp_path, "deepseek")

    def cache_dtype(**options):
        return EngineConfig(EngineOptions(path, dtype="float32", **options)).cache_dtype

    assert cache_dtype() == "float32"
    assert cache_dtype(cpu_products="int8") == "int8"
    assert cache_dtype(cpu_products="int8", kv_cache_dtype="bfloat16") == "bfloat16"
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(InputError, match="--kv-cache-dtype int8 needs the cpu backend"):
        cache_dtype(kernel_backend="triton", kv_cache_dtype="int8")
