"""What needs no second process to show. `tests/server/worker/test_degrees.py` has the rest."""

import itertools

import torch

from kvbaton.engine.distributed.group import TensorParallelGroup
from kvbaton.engine.distributed.mesh import Axis
from kvbaton.engine.distributed.parallel_sizes import ParallelSizes, split_layers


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
