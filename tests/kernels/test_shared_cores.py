"""A worker's kernels on cores that another worker lends, and takes back."""

import threading
from functools import partial

import psutil
import torch

from kvbaton.kernels.cpu.backend import CpuOps
from kvbaton.server.worker.shared_cores import SharedCores, new_busy_flags


def busy_threads(work):
    """How many of this process's threads did a real share of it."""

    def seconds():
        return {thread.id: thread.user_time for thread in psutil.Process().threads()}

    before, spent = seconds(), [0]
    while sum(spent) < 1:
        work()
        spent = [total - before.get(id, 0) for id, total in seconds().items()]
    return sum(each > 0.1 for each in spent)


def test_a_core_is_used_only_while_its_owner_is_idle_and_no_bit_changes(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # as in a worker; torch's own threads would spin after each copy of a result
    ops, generator = CpuOps(2), torch.Generator().manual_seed(0)
    x, weight = (torch.randn(512, 512, generator=generator) / 20 for _ in range(2))
    matrix = ops.pack(weight)

    def chain():
        y = x
        for _ in range(20):
            y = ops.linear(y, matrix)
        return y

    expected, replay = chain(), ops.capture(chain)
    with new_busy_flags(2) as board:
        ours, theirs = SharedCores(board.fileno(), 0, 1), SharedCores(board.fileno(), 1, 2)
    ops.share_cores(ours.is_busy, ours.own)
    ours.set_busy(True)
    for is_busy, count in (False, 2), (True, 1):
        theirs.set_busy(is_busy)
        assert busy_threads(replay) == count

    for turn in range(40):  # the owner comes back at another point of the pass each time
        theirs.set_busy(False)
        recall = threading.Timer(turn / 1000, theirs.set_busy, [True])
        recall.start()
        assert replay().equal(expected)
        recall.join()
