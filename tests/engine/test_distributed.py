"""What needs no second process to show. `tests/server/worker/test_degrees.py` has the rest."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvbaton.engine.distributed import experts
from kvbaton.engine.distributed.group import TensorParallelGroup
from kvbaton.engine.distributed.mesh import Axis
from kvbaton.engine.distributed.parallel_sizes import ParallelSizes, split_layers
from kvbaton.kernels.reference import ReferenceOps


def test_ranks_stand_as_the_device_mesh_has_them():
    parallel_sizes = ParallelSizes(tp=2, dp=3, pp=4)
    mesh = torch.arange(24).view(4, 3, 2)
    for rank in range(24):
        stage, group, tp_rank = parallel_sizes.coordinates_of(rank)
        assert mesh[3 - stage, group, tp_rank] == rank
    assert (
        [parallel_sizes.ranks_of(group)[0] for group in range(3)]
        == list(filter(parallel_sizes.is_leader, range(24)))
        == [0, 2, 4]
    )
    assert [len(stage.layers) for stage in split_layers(61, 8)] == [8] * 5 + [7] * 3
    assert [len(stage.layers) for stage in split_layers(61, 16, num_draft_layers=3)] == [4] * 15 + [1]


def test_each_rank_selects_for_only_its_share_of_the_rows():
    for size, num_rows in itertools.product(range(2, 6), range(2, 12)):
        rows, sent, sizes = torch.arange(num_rows)[:, None], [], []

        class Gathering(Axis):
            def all_gather(self, x, sent=sent):
                sent.append(x)
                return torch.cat(sent)

        def select(part, rows=rows, sizes=sizes):
            sizes.append(len(rows[part]))
            return rows[part]

        results = [
            TensorParallelGroup(Gathering(rank, size), size).split_rows(num_rows, select) for rank in range(size)
        ]
        assert results[-1].equal(rows) and sizes == [-(-num_rows // size)] * size


def threads_as_groups(size, per_host=None):
    """Returns an axis for each of so many threads."""
    barrier, posted = threading.Barrier(size, timeout=60), [None] * size

    class Threads(Axis):
        def share(self, value):
            posted[self.rank] = value
            barrier.wait()
            values = list(posted)
            barrier.wait()
            return values

        def all_gather(self, x):
            return torch.cat(self.share(x))

        def all_gather_ints(self, values):
            return self.share(values)

        def all_to_all(self, rows, num_sent, num_received):
            pieces = [sent[self.rank] for sent in self.share(rows.split(num_sent))]
            assert list(map(len, pieces)) == num_received
            return torch.cat(pieces)

    if not per_host:
        return [Threads(rank, size) for rank in range(size)]
    hosts = [threads_as_groups(per_host) for _ in range(size // per_host)]
    places = [threads_as_groups(len(hosts)) for _ in range(per_host)]
    coordinates = enumerate(itertools.product(range(len(hosts)), range(per_host)))
    return [
        Threads(rank, size, by_host=(hosts[host][place], places[place][host])) for rank, (host, place) in coordinates
    ]


@pytest.mark.parametrize("num_popular", [2, 3, 8])
def test_rows_reach_their_experts_in_bounded_rounds_however_they_are_routed(monkeypatch, num_popular):
    """Three groups have 7 of 8 experts, and one group is idle. An expert multiplies a row by its own number."""
    monkeypatch.setattr(experts, "ROUND_ROWS", 10)
    ops, generator, batch_sizes = ReferenceOps(), torch.Generator().manual_seed(0), []
    rows = [torch.rand(count, 4, generator=generator) for count in (41, 0, 17)]
    choices = [torch.rand(len(x), num_popular, generator=generator).argsort(1)[:, :2].int() for x in rows]

    def load(own):
        def run(x, chosen, weights, residual):
            batch_sizes.append(len(x))
            return x * (own.start + chosen) * weights + residual

        return run

    def run_group(axis, x, chosen):
        layer = experts.RoutedExchange(ops, axis, range(1, 8), 4, load)
        return layer(x, chosen, weights=None, batch=None) if len(x) else layer.run_idle_pass()

    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(run_group, threads_as_groups(3), rows, choices))
    for x, chosen, result in zip(rows[::2], choices[::2], results[::2], strict=True):
        outputs, output_rows = result.outputs, result.output_rows
        is_here = chosen > 0
        assert (output_rows >= 0).equal(is_here)
        assert outputs[output_rows[is_here]].equal((x[:, None] * chosen[..., None])[is_here])
    assert sum(batch_sizes) == sum((chosen > 0).sum() for chosen in choices)
    assert max(batch_sizes) <= 10 + 2 * 3  # each group may round up its rows for each of a rank's experts
