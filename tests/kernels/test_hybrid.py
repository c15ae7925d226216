"""The ops of the models with recurrent layers. The models' own tests compare the reference with transformers."""

import hashlib
import random

import numpy as np
import pytest
import torch

from kvbaton.engine.models.layers import kda
from kvbaton.engine.runner import columns
from kvbaton.kernels import load_backend
from kvbaton.kernels.operands import NormParams, Rows, SoftLimits
from kvbaton.kernels.recurrence import TAPS, DeltaInputs, DeltaPages, DeltaWeights, Spans
from tests.kernels.backends import BFLOAT16_BACKENDS, FLOAT32_BACKENDS, REFERENCE, cases, only_on
from tests.kernels.inputs import ints, random_weight
from tests.kernels.test_instruction_sets import assert_same_on, runnable_targets

PAGE = 16
PAGES_EACH = 4


class Layer:
    """One KDA layer's pages, full of NaN, for two sequences. A token's inputs follow from its id."""

    def __init__(self, ops, heads, width, dtype, lower_bound):
        torch.manual_seed(0)
        self.ops = ops
        channels = heads * width
        self.by_token = DeltaInputs(torch.randn(50, 3 * channels + heads), 2 * torch.randn(50, channels))
        rates = torch.randn(heads).exp()
        self.weights = DeltaWeights(torch.randn(TAPS, 3 * channels) / 2, torch.randn(channels) - 3, rates, lower_bound)
        count = 2 * PAGES_EACH
        self.tables = torch.randperm(count).int().view(2, -1)
        rings = (torch.full((count, kda.RING_SLOTS, x.shape[1]), torch.nan, dtype=dtype) for x in self.by_token)
        state = torch.full((count, 1, channels * width), torch.nan)
        self.pages = DeltaPages(state, torch.full((count, 1, heads), 99).int(), DeltaInputs(*rings), PAGE)

    def run(self, spans, padding=0):
        """Takes (sequence, start, tokens) for each span, and returns each span's outputs."""
        cells = [
            (token, sequence, position, start, start + len(tokens))
            for sequence, start, tokens in spans
            for position, token in enumerate(tokens, start)
        ]
        tokens, sequences, positions, starts, stops = np.array(
            cells + [cells[-1] if cells else (0, 0, 1, 1, 2)] * padding
        ).T
        slots = self.tables.cpu().numpy()[sequences, positions // PAGE] * PAGE + positions % PAGE
        slots[len(cells) :] = columns.SKIP
        layout = columns.RowLayout(PAGE, positions, slots, starts, stops, previous_slots=None)
        *span_columns, ring_slots = (ints(column.values(layout)) for column in kda.batch_columns())
        inputs = DeltaInputs(*(x[ints(tokens)] for x in self.by_token))
        rows = Rows(ints(positions), ints(sequences), self.tables, PAGES_EACH * PAGE)
        out = self.ops.delta_rule(inputs, self.weights, self.pages, rows, Spans(*span_columns))
        for ring, x in zip(self.pages.rings, inputs, strict=True):
            self.ops.write(ring, ring_slots, x)
        assert not out[len(cells) :].any()
        return out[: len(cells)].split([len(tokens) for *_, tokens in spans])

    def content(self, pages=slice(None)):
        fields = (self.pages.state, self.pages.folded, *self.pages.rings)
        return [field[pages].cpu().view(torch.uint8).numpy().tobytes() for field in fields]


def cpu_bits():
    ops = load_backend("cpu", 1)
    layers = [Layer(ops, 2, 40, torch.bfloat16, lower_bound) for lower_bound in (None, -5.0)]
    results = [layer.run([(0, 0, range(40))])[0] for layer in layers]
    x = torch.randn(3, 4, 40)
    results += [ops.blend(x, x[0, 0], 0.1), ops.gate_heads(x, x.flatten(1), NormParams(x[0, 0], 0.1))]
    results.append(ops.swiglu(3 * x.flatten(1), SoftLimits(4.0, 25.0)))
    return [hashlib.sha256(result.contiguous().numpy()).hexdigest() for result in results]


@pytest.mark.slow
@pytest.mark.parametrize("target", runnable_targets(), ids=lambda target: target.cpu)
def test_the_same_bits_on_every_instruction_set(target):
    assert_same_on(target, cpu_bits)


@cases((2, 20, torch.float32, None), (1, 40, torch.bfloat16, -5.0))
def test_any_path_gives_the_bits_of_one_pass(backend, heads, width, dtype, lower_bound):
    """Two sequences share passes of odd lengths, whose last rows may be rejected drafts, and which may run twice."""
    rng = random.Random(0)
    length = 19 if backend.name == "triton" else 50
    tokens = rng.choices(range(50), k=length)
    straight = Layer(backend.ops, heads, width, dtype, lower_bound)
    (expected,) = straight.run([(0, 0, tokens)])
    (defined,) = Layer(REFERENCE, heads, width, dtype, lower_bound).run([(0, 0, tokens)])
    torch.testing.assert_close(expected, defined, atol=1e-6, rtol=1e-5)

    for ops in (backend.ops, *backend.twins) * (10 if backend.name == "cpu" else 1):
        layer = Layer(ops, heads, width, dtype, lower_bound)
        done = [0, 0] if backend.name != "triton" else [0, length]  # whose interpreter is slow
        while min(done) < length:
            spans = []
            kept = []
            for sequence in (sequence for sequence in range(2) if done[sequence] < length):
                own = tokens[done[sequence] :][: rng.choice([1, 2, 3, 7, 9, 35])]
                num_rejected = rng.randint(0, max(0, kda.LAG - len(own)))
                spans.append((sequence, done[sequence], own + rng.choices(range(50), k=num_rejected)))
                kept.append(len(own))
            if max(kept) <= kda.LAG and rng.random() < 0.2:
                layer.run(spans)
            for (sequence, start, _), count, out in zip(spans, kept, layer.run(spans, rng.randint(0, 2)), strict=True):
                assert torch.equal(out[:count], expected[start : start + count])
                done[sequence] += count
        full = slice(length // PAGE)
        assert layer.content(layer.tables[0, full]) == straight.content(straight.tables[0, full])


def test_padding_and_other_sequences_pages_are_left_alone(backend):
    layer = Layer(backend.ops, 1, 16, torch.float32, None)
    untouched = layer.content()
    layer.run([], padding=3)
    assert layer.content() == untouched
    others = torch.cat([layer.tables[0], layer.tables[1, 1:]])
    untouched = layer.content(others)
    layer.run([(1, 0, [1, 2, 3])], padding=2)
    assert layer.content(others) == untouched


@pytest.mark.parametrize("normed", [False, True])
def test_gate_heads(backend, normed):
    x = torch.randn(5, 3, 21)
    logits = 30 * torch.randn(5, 63)
    norm = NormParams(torch.randn(21), 0.1) if normed else None
    expected = (torch.nn.functional.rms_norm(x, [21], *norm[:2]) if normed else x).flatten(1) * logits.sigmoid()
    backend.check(lambda ops, r: ops.gate_heads(x[r], logits[r], norm), 5, expected=expected)


@pytest.mark.parametrize("count", [1, 5])
def test_blend(backend, count):
    vectors = torch.randn(4, count, 37) * torch.rand(4, count, 1) * 5
    query = torch.randn(37)
    shares = (torch.nn.functional.rms_norm(vectors, [37], eps=0.1) @ query).softmax(1)
    expected = (shares[..., None] * vectors).sum(1)
    backend.check(lambda ops, r: ops.blend(vectors[r], query, 0.1), 4, expected=expected)


@only_on(*FLOAT32_BACKENDS, *BFLOAT16_BACKENDS[1:])  # a CPU's bfloat16 products have the same activation
def test_soft_limits(backend):
    """The rows range from far below the limits to far above them."""
    x = torch.randn(6, 64) * torch.logspace(-2, 1.5, 6)[:, None]
    gate_up, down = (random_weight(backend.dtype, 2, *shape) for shape in ((96, 64), (64, 48)))
    limits = SoftLimits(gate=4.0, up=25.0)
    gate, up = (backend.as_multiplied(x, backend.dtype) @ gate_up[1].float().T).chunk(2, 1)
    hidden = 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()
    expected = backend.as_multiplied(hidden, backend.dtype) @ down[1].float().T
    ops = backend.ops
    dense = ops.mlp(x, ops.pack(gate_up[1]), ops.pack(down[1]), None, limits)
    chosen = torch.ones(6, 1, dtype=torch.int32)
    routed = ops.experts(x, ops.pack(gate_up), ops.pack(down), chosen, torch.ones(6, 1), torch.zeros(6, 64), limits)
    tolerance = 1e-5 if backend.dtype == "float32" else 1e-2
    for result in (dense, routed):
        assert ((result - expected).abs().amax(1) <= tolerance * expected.abs().amax(1)).all()
