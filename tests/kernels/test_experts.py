"""Every backend routes rows and runs their experts as the reference does."""

import pytest
import torch
from hypothesis import strategies as st

from kvbaton.kernels.operands import SCORINGS, ExpertTable, Routing
from tests.kernels.backends import REFERENCE, cases, in_both_types
from tests.kernels.inputs import ints, random_weight


def routed(ops, *args):
    """Returns the experts and their weights side by side."""
    return torch.cat(ops.route(*args), 1)


@cases(
    (70, (1, 1), 2, 2, False),
    (70, (5, 2), 3, 4, True),
    (70, (3, 2), 1, 1, True),
    drawn=(st.integers(1, 40), st.sampled_from([(1, 1), (4, 2), (3, 3)]), st.integers(2, 6), st.just(2), st.booleans()),
)
def test_routing(backend, rows, grouping, group_size, k, normalize):
    groups, groups_per_token = grouping
    experts = groups * group_size
    routing = Routing(k, groups, groups_per_token, normalize, 2.5)
    logits = torch.randn(rows, experts)
    bias = torch.randn(experts) / 10
    backend.check(lambda ops, r: routed(ops, logits[r], bias, routing), rows)
    backend.check(lambda ops, r: routed(ops, logits[r] * 0, bias * 0, routing), rows)  # all tie
    chosen, _ = backend.ops.route(logits * torch.nan, bias, routing)
    assert chosen.max() < experts


@pytest.mark.parametrize("scoring", SCORINGS)
def test_each_way_to_route(backend, scoring):
    """Routes with a bias and without, by groups' best experts, and by a table that repeats an expert."""
    rows = 23
    logits = torch.randn(rows, 20) * 4
    bias = torch.randn(20) / 10
    table = torch.randint(20, (9, 3)).sort().values.int()
    table[0] = 7
    tokens = torch.randint(9, (rows,)).int()
    plain = Routing(3, 1, 1, True, 1.5, scoring)
    grouped = Routing(3, 5, 2, False, 16.0, scoring, experts_per_group_score=1)
    backend.check(lambda ops, r: routed(ops, logits[r], bias, plain), rows)
    backend.check(lambda ops, r: routed(ops, logits[r], None, grouped), rows)
    backend.check(lambda ops, r: routed(ops, logits[r] - 9, None, plain, ExpertTable(tokens[r], table)), rows)
    bad = torch.tensor([torch.nan, torch.inf, -torch.inf])[:, None].repeat(1, 5)
    chosen, _ = backend.ops.route(bad, None, Routing(2, 1, 1, False, 1, scoring))
    assert chosen.max() < 5


@in_both_types
@cases(("float32", 21), ("fp8", 2), bfloat16=[("int8", 3), ("fp8", 70)])
def test_experts(backend, kind, rows):
    """Expert 0 gets more than a tile of rows, and expert 2 gets none."""
    others = torch.tensor([1, 3, 4])[torch.randint(3, (rows,))]
    chosen = torch.stack([torch.zeros(rows), others], 1).int()
    x = torch.randn(rows, 133)
    shares = torch.rand(rows, 2)
    weights = random_weight(kind, 5, 38, 133), random_weight(kind, 5, 133, 19)
    gate_up, down = (REFERENCE.pack(weight).widened(chosen.long()).float() for weight in weights)
    gates = torch.einsum("rcoi,ri->rco", gate_up, backend.as_multiplied(x, kind))
    hidden = backend.as_multiplied(REFERENCE.swiglu(gates.flatten(0, 1)), kind)
    results = torch.einsum("rcoi,rci->rco", down, hidden.view(rows, 2, -1))
    expected = x + torch.einsum("rco,rc->ro", results, shares)
    atol = 2e-5
    if (backend.name, backend.dtype) == ("triton", "bfloat16"):  # an expert's output is bfloat16
        atol = 2**-8 * results.abs().max().item()

    def experts(ops, r):
        return ops.experts(x[r], *map(ops.pack, weights), chosen[r], shares[r], x[r])

    backend.check(experts, rows, atol, expected)


@cases(
    ("float32", 5, 3),
    drawn=(st.sampled_from(["float32", "bfloat16"]), st.integers(1, 40), st.integers(2, 18)),
)
def test_other_ranks_experts_are_skipped(backend, kind, rows, own):
    x = torch.randn(rows, 21)
    weights = random_weight(kind, own, 38, 21), random_weight(kind, own, 21, 19)
    pairs = ints([[-2, 1], [-3, -1], [0, own - 1], [own - 1, own], [own + 1, own + 4]])
    chosen = pairs.repeat(rows, 1)[:rows]
    shares = torch.rand(rows, 2)
    backend.check(lambda ops, r: ops.experts(x[r], *map(ops.pack, weights), chosen[r], shares[r], x[r]), rows)
    logits = torch.randn(rows, own + 5)

    def route_and_run(ops, r):
        chosen, shares = ops.route(logits[r], None, Routing(2, 1, 1, True, 1.0))
        return ops.experts(x[r], *map(ops.pack, weights), chosen, shares, x[r], first=4)

    backend.check(route_and_run, rows)


def test_a_single_choice_may_be_a_column_of_a_wider_tensor(backend):
    """As it is in the message that data-parallel groups exchange."""
    x, chosen, weights = (
        torch.randn(5, 32),
        ints([[1, 0], [0, 0], [1, 0], [1, 0], [0, 0]])[:, :1],
        torch.rand(5, 2)[:, :1],
    )
    stacks = random_weight("float32", 2, 32, 32), random_weight("float32", 2, 32, 16)
    backend.check(lambda ops, r: ops.experts(x[r], *map(ops.pack, stacks), chosen[r], weights[r], x[r]), 5)
