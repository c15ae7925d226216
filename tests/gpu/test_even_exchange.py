"""The GPUs' exchange between data-parallel groups, with threads for groups and the interpreted kernel of the sum."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from kvbaton.engine.distributed import even_exchange
from kvbaton.engine.distributed.even_exchange import EvenExchange
from kvbaton.engine.distributed.mesh import Axis
from kvbaton.engine.models.layers.moe import ExpertStack
from kvbaton.kernels import load_backend
from kvbaton.kernels.cards import CARDS
from kvbaton.kernels.expert_tree import children
from kvbaton.kernels.operands import Quantization, QuantizedWeight
from tests.engine.test_distributed import threads_as_groups
from tests.kernels.backends import needs_triton

pytestmark = needs_triton
WIDTH = 16


@pytest.fixture(scope="module")
def ops():
    return load_backend("triton", 1, "cpu", "bfloat16")


def choices(num_rows, num_experts, per_token):
    """A row may choose an expert twice, as a table of experts may."""
    chosen = torch.randint(num_experts, (num_rows, per_token)).sort().values.int()
    return chosen, torch.rand(num_rows, per_token)


def outputs_of(x, chosen):
    """Each expert multiplies a row by a factor of its own: `[rows, choices, width]`."""
    return (x[:, None, :WIDTH].float() * (chosen[..., None] + 1.0).sin()).bfloat16()


def tree_sum(x, chosen, weights, experts):
    """Follows the definition, in torch's bfloat16."""
    if len(experts) > 1:
        left, right = children(experts)
        return tree_sum(x, chosen, weights, left) + tree_sum(x, chosen, weights, right)
    weighted = (outputs_of(x, chosen).float() * weights[..., None]).bfloat16()
    return sum(torch.where((chosen == experts.start)[..., None], weighted, 0).unbind(1))


class ScalingExperts:
    def __init__(self, ops, experts):
        self._combine = ops.experts.__self__.combine
        self._experts = range(experts.start, experts.stop)
        self.gate_up = ops.pack(torch.zeros(1, 2, WIDTH))
        self.num_rows = []

    def __call__(self, x, chosen, weights, residual, first_expert):
        assert first_expert == self._experts.start
        self.num_rows.append(len(x))
        return self._combine(outputs_of(x, chosen).flatten(0, 1), chosen, self._experts, weights, residual)


@pytest.mark.parametrize("experts", [range(1), range(16), range(5, 12), range(384), range(112, 224)], ids=str)
def test_the_kernel_adds_up_the_tree(ops, experts):
    torch.manual_seed(0)
    x, residual = torch.randn(2, 100, WIDTH)
    chosen, weights = choices(100, experts.stop + 3, per_token=8)
    result = ScalingExperts(ops, experts)(x, chosen, weights, residual, experts.start)
    assert result.equal(residual + tree_sum(x, chosen, weights, experts))


@pytest.mark.parametrize("is_captured", [True, False], ids=["captured", "eager"])
@pytest.mark.parametrize(
    ("num_groups", "per_host", "shards"),
    [
        (2, None, [range(16)]),
        (4, 2, [range(24, 48)]),
        (3, None, [range(14)]),
        (4, 2, [range(10)]),  # the groups have 2 or 3 experts
        (3, None, [range(6), range(6, 12)]),  # the second group has experts of both shards
    ],
    ids=str,
)
def test_uneven_and_idle_groups_get_one_ranks_bits(ops, monkeypatch, num_groups, per_host, shards, is_captured):
    monkeypatch.setattr(even_exchange, "ROUND_ROWS", 4 * num_groups)
    torch.manual_seed(0)
    counts = [7, 0, 3, 5][:num_groups]
    inputs = [(torch.randn(7, WIDTH), *choices(7, shards[-1].stop + 2, per_token=4)) for _ in counts]
    stacks = []

    def load(experts):
        stacks.append(stack := ScalingExperts(ops, experts))
        return stack

    def run_group(axis, count, padded):
        exchange = EvenExchange(ops, axis, shards, WIDTH, 4, load)
        if is_captured:
            slots = torch.where(torch.arange(7) < count, 0, -1)
            return exchange(*padded, SimpleNamespace(captured_slots=slots))
        if not count:
            return exchange.run_idle_pass()
        return exchange(*(field[:count] for field in padded), SimpleNamespace(captured_slots=None))

    with ThreadPoolExecutor(num_groups) as threads:
        results = list(threads.map(run_group, threads_as_groups(num_groups, per_host), counts, inputs))
    for count, padded, result in zip(counts, inputs, results, strict=True):
        for shard in shards if result else ():
            total = result.add_to(ops.zero, slice(shard.start, shard.stop))
            assert total[:count].equal(tree_sum(*padded, shard)[:count])
            assert not total[count:].any()  # padding reaches no expert
    assert {tuple(stack.num_rows) for stack in stacks} == {(4 * num_groups, 3 * num_groups)}


class CountingAxis(Axis):
    """Notes the bytes that each collective delivers to a rank, its own part included."""

    def all_gather(self, x):
        self.process_group.append(self.size * x.nbytes)
        return x.repeat(self.size, 1)

    def all_to_all(self, rows, num_sent, num_received):
        self.process_group.append(sum(num_received) * rows[0].nbytes)
        return rows.new_empty(sum(num_received), *rows.shape[1:])


def exchange_at_v32s_shapes(groups, num_rows):
    """Launches no kernel. The experts are narrow inside, which changes nothing that travels."""
    from gpu_checks.tracing import TracingLauncher
    from kvbaton.kernels.triton.backend import TritonOps

    ops = TritonOps(TracingLauncher(CARDS[90], "cpu"), "bfloat16")

    def stack(count, outputs, inputs):
        values = ops.empty(count, outputs, inputs, dtype=torch.float8_e4m3fn)
        return ops.pack(QuantizedWeight(Quantization.FP8, values, ops.empty(count, outputs, inputs // 128)))

    def load(experts):
        count = experts.stop - experts.start
        return ExpertStack(ops=ops, gate_up=stack(count, 2, 7168), down=stack(count, 7168, 128), swiglu_limit=9)

    exchange = EvenExchange(ops, groups, [range(256)], 7168, 8, load)
    batch = SimpleNamespace(captured_slots=ops.empty(num_rows, dtype=torch.int32))
    exchange(ops.empty(num_rows, 7168), ops.empty(num_rows, 8, dtype=torch.int32), ops.empty(num_rows, 8), batch)


def test_a_row_of_v32_exchanges_at_most_200_kb_at_degree_8():
    delivered = []
    exchange_at_v32s_shapes(CountingAxis(0, 8, delivered), num_rows=8)
    gathered, returned = (num_bytes / 8 for num_bytes in delivered)
    assert gathered >= 8 * 7168 and returned == 8 * 2 * 7168  # FP8 out, and bfloat16 back
    assert gathered + returned <= 200_000


def test_one_sum_a_host_crosses_the_network():
    within_host, across_hosts = [], []
    by_host = CountingAxis(0, 8, within_host), CountingAxis(0, 4, across_hosts)
    exchange_at_v32s_shapes(CountingAxis(0, 32, [], by_host), num_rows=1)
    assert (within_host, across_hosts) == ([32 * 2 * 7168], [4 * 2 * 7168])
