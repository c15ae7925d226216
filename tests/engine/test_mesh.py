from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from kvbaton.engine.distributed.mesh import Axis, RankUnreachableError, reaching_ranks


@pytest.mark.parametrize(
    ("raised", "reported"), [(RuntimeError, RankUnreachableError), (torch.OutOfMemoryError, torch.OutOfMemoryError)]
)
def test_only_a_failed_collective_is_blamed_on_another_rank(raised, reported):
    with pytest.raises(reported), reaching_ranks():
        raise raised("the cause")


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7])
def test_every_rank_gets_all_the_ranks_integers_in_order(monkeypatch, size):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore()

    def gather(rank):
        axis = Axis(rank, size, dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=60)))
        return axis, axis.all_gather_ints([rank, -rank])  # its sockets must stay open until all have finished

    with ThreadPoolExecutor(size) as threads:
        results = list(threads.map(gather, range(size)))
    assert [values for _, values in results] == [[[rank, -rank] for rank in range(size)]] * size
