"""Starts kvbaton's commands by forking a server that has already imported the modules.

A new interpreter spends seconds on importing torch and Numba, and a fork takes a few milliseconds. But a fork
ignores the environment variables that a library reads when it is imported, and `ps` shows the fork server's command
line for it. A test that depends on either must start a real process.
"""

import ctypes
import gc
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
from functools import partial
from multiprocessing import resource_tracker

from kvbaton.cli import main as cli

FORKS = multiprocessing.get_context("forkserver")
KVBATON = [sys.executable, "-P", "-m", "kvbaton"]  # -P, as some tests run in a folder that has a kvbaton/ cache

_CLONE_NEWNS = 0x20000
_MS_REC_SLAVE = 0x84000
_MNT_DETACH = 2


def is_kvbaton(command):
    return list(command[: len(KVBATON)]) == KVBATON


def enter_network(path):
    """Moves the calling thread into that network namespace."""
    with open(path) as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def _enter_host(network):
    """Does what `ip netns exec` does. UCX reads its devices from /sys, so that must be the namespace's own."""
    enter_network(network)
    libc = ctypes.CDLL(None)
    assert libc.unshare(_CLONE_NEWNS) == 0
    assert libc.mount(b"", b"/", b"none", ctypes.c_ulong(_MS_REC_SLAVE), None) == 0  # no other process sees the rest
    libc.umount2(b"/sys", _MNT_DETACH)  # a container may refuse, and then the new mount covers the old one
    assert libc.mount(b"sysfs", b"/sys", b"sysfs", ctypes.c_ulong(0), None) == 0


def set_timeouts(timeouts):
    """Replaces constants of `protocol/timeouts.py` in this process, in every module that has imported them."""
    modules = [module for name, module in sys.modules.items() if name.startswith("kvbaton.")]
    for name, seconds in timeouts.items():
        users = [module for module in modules if name in vars(module)]
        assert users, f"no timeout is named {name}"
        for module in users:
            setattr(module, name, seconds)


def _run_kvbaton(arguments, env):
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["kvbaton", *arguments]
    cli.main()


def _instead_of_exec(arguments, env, pass_fds):
    """Resets what an exec would reset, and runs the command. Closing the descriptors lets `Popen` return."""
    first = 3
    tracker = resource_tracker.getfd()  # multiprocessing goes on writing to this one
    for kept in sorted([*pass_fds, tracker, os.sysconf("SC_OPEN_MAX")]):
        os.closerange(first, kept)
        first = kept + 1
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # as a new interpreter does
    logging.root.handlers.clear()
    gc.enable()  # `Popen` disables it around the fork
    _run_kvbaton(arguments, env)


class _ForkingPopen(subprocess.Popen):
    """Lets the children of `serve`, and a worker's other ranks, keep their parent's imports."""

    def __init__(self, args, **options):
        if is_kvbaton(args):
            arguments = args[len(KVBATON) :]
            options["preexec_fn"] = partial(_instead_of_exec, arguments, options["env"], options["pass_fds"])
        super().__init__(args, **options)


def _main(target, log_path, network, timeouts):
    if network:
        _enter_host(network)
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    set_timeouts(timeouts)
    subprocess.Popen = _ForkingPopen
    target()


def fork(target, log_path, network=None, timeouts=()):
    """Returns a process that calls `target`, on the host that has that network namespace."""
    process = FORKS.Process(target=_main, args=(target, log_path, network, dict(timeouts)))
    process.start()
    return process


def _run_in(folder, arguments, env):
    os.chdir(folder)
    _run_kvbaton(arguments, env)


class ForkedCommand:
    """Runs `kvbaton ARGUMENTS`, and has the methods of `Popen` that tests use."""

    def __init__(self, arguments, log_path, env, cwd=".", network=None):
        self._arguments = [str(argument) for argument in arguments]
        self._process = fork(partial(_run_in, cwd, self._arguments, dict(env)), log_path, network)
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._arguments, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()
