"""How `serve` assigns GPUs, and when it restarts a process that has died."""

from types import SimpleNamespace
from unittest import mock

from kvbaton.cli import child as module
from kvbaton.cli import worker_plan
from kvbaton.engine.hardware import Gpu
from kvbaton.server.options import ServerOptions


def test_the_wait_doubles_to_a_limit_and_a_healthy_spell_ends_it(monkeypatch):
    now, starts = [0.0], []
    lifetimes = iter([1] * 9 + [41, 1, 1])

    def popen(*_, **__):
        starts.append(now[0])
        dies = now[0] + next(lifetimes)
        return mock.MagicMock(poll=lambda: 1 if now[0] >= dies else None)

    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(module, "subprocess", SimpleNamespace(Popen=popen, PIPE=None))
    child = module.ChildProcess("worker", "worker", ServerOptions())
    while len(starts) < 12:
        child.keep_alive()
        now[0] += 0.25
    waits = [
        later - earlier - lived for earlier, later, lived in zip(starts, starts[1:], [1] * 9 + [41, 1], strict=False)
    ]
    assert waits == [0.25, 0.5, 1, 2, 4, 8, 16, 30, 30, 0.25, 0.5]


def test_gpus_are_assigned_in_turn_and_shared_when_too_few(monkeypatch):
    monkeypatch.setattr(worker_plan, "find_gpus", lambda: {"3": Gpu("H100", 90, 80), "5": Gpu("H200", 90, 140)})
    assert worker_plan.share_devices("cuda", 1) == [("3", 80)]
    assert worker_plan.share_devices("cuda", 3) == [("3", 40), ("5", 140), ("3", 40)]
