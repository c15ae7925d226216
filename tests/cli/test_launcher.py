"""How `serve` assigns GPUs, and when it restarts a process that has died."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from kvbaton.cli import child as module
from kvbaton.cli import launcher, worker_plan
from kvbaton.cli.child import EXIT_NO_ROOM, EXIT_REFUSED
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


@pytest.mark.parametrize(
    ("device", "statuses", "num_restarts"),
    [
        ("cuda", [-9, EXIT_NO_ROOM], 1),
        ("cuda", [0, EXIT_NO_ROOM, EXIT_NO_ROOM, EXIT_NO_ROOM], 1),
        ("cuda", [1, EXIT_NO_ROOM, 1, EXIT_NO_ROOM], 2),
        ("cuda", [1, 1], 0),
        ("cuda", [1, EXIT_REFUSED], 0),
        ("cpu", [-9, EXIT_NO_ROOM], 0),
    ],
)
def test_the_other_workers_restart_once_if_a_dead_ones_gpu_has_no_room(
    monkeypatch, caplog, device, statuses, num_restarts
):
    options = ServerOptions(device=device)
    dying, *others = workers = [module.ChildProcess("decode worker", "worker", options) for _ in range(3)]
    now, events = [0.0], []

    def start(child):
        child.process = process = mock.MagicMock(poll=lambda: None)
        process.terminate = lambda: (events.append("drain"), setattr(process, "poll", lambda: 0))
        if child in others:
            events.append("start")

    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(module.ChildProcess, "start", start)
    monkeypatch.setattr(launcher, "plan_workers", lambda _: workers)
    monkeypatch.setattr(launcher, "_has_other_weights", lambda _: False)
    deployment = launcher.Deployment(options, mock.Mock(getsockname=lambda: ("127.0.0.1", 1)))
    deployment.start()
    events.clear()
    for status in statuses:
        dying.process.poll = lambda status=status: status
        for _ in range(3):
            deployment.keep_alive()
            now[0] += 60
    assert events == ["drain", "drain", "start", "start"] * num_restarts
    assert caplog.text.count("may still map the dead decode worker's GPU memory") == num_restarts


@pytest.mark.parametrize(("environment", "status"), [({}, 2), ({"KVBATON_EXIT_WITH_STDIN": "1"}, EXIT_NO_ROOM)])
def test_only_a_parent_is_told_that_a_refusal_is_for_lack_of_room(checkpoints, environment, status):
    flags = ["--dry-run", f"--model-path={checkpoints['v3']}", "--device-memory=0.01", "--max-total-tokens=9999999"]
    command = [sys.executable, "-m", "kvbaton", "worker", *flags]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | environment, text=True, **pipes) as process:
        assert "not fit" in process.stderr.read() and process.wait() == status
