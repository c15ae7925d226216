"""Starts and restarts a child kvbaton process, which exits when its parent does."""

import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO

from kvbaton.cli.command_line import write_command_line
from kvbaton.server.options import ServerOptions

log = logging.getLogger(__name__)

EXIT_REFUSED = 2  # the status of a process that has printed why it cannot run
EXIT_NO_ROOM = 3  # a child's, in place of that, if too little memory is free
REFUSALS = (EXIT_REFUSED, EXIT_NO_ROOM)
_EXIT_WITH_STDIN = "KVBATON_EXIT_WITH_STDIN"
_DEFAULT_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}  # numpy's threads spin when it is imported, and are never used
_MIN_BACK_OFF_S = 0.25
_MAX_BACK_OFF_S = 30.0
_HEALTHY_AFTER_S = 10.0
_EXIT_TIMEOUT_S = 10.0  # past --drain-timeout


def _is_child() -> bool:
    return _EXIT_WITH_STDIN in os.environ


def exit_with_parent() -> None:
    """Makes a child exit with its parent. However the parent dies, the pipe on the child's standard input closes."""

    def wait() -> None:
        os.read(0, 1)
        os._exit(1)

    if _is_child():
        threading.Thread(target=wait, name="parent-watch", daemon=True).start()


def refusal_status(lacks_room: bool) -> int:
    """Only a parent is told the kind of refusal. A user's own command has one status for all."""
    return EXIT_NO_ROOM if lacks_room and _is_child() else EXIT_REFUSED


@dataclass(eq=False)
class ChildProcess:
    name: str
    command: str
    options: ServerOptions
    environment: dict[str, str] = field(default_factory=dict)
    inherited_file: IO[bytes] | None = None
    process: "subprocess.Popen[bytes] | None" = None
    started_at: float = 0.0
    restart_at: float = 0.0
    back_off_s: float = 0.0

    def start(self) -> None:
        arguments, secrets = write_command_line(self.command, self.options)
        environment = _DEFAULT_ENVIRONMENT | dict(os.environ) | secrets | self.environment
        environment[_EXIT_WITH_STDIN] = "1"
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvbaton", *arguments],
            stdin=subprocess.PIPE,
            env=environment,
            pass_fds=[self.inherited_file.fileno()] if self.inherited_file else [],
            process_group=0,  # so that the terminal's Ctrl-C goes to the parent alone
        )
        self.started_at = time.monotonic()

    def exit_status(self) -> int | None:
        return None if self.process is None else self.process.poll()

    def keep_alive(self) -> int | None:
        """Restarts a dead process, after a wait that doubles for as long as it keeps dying. Call this often.

        The call that finds the process dead returns its exit status.
        """
        now = time.monotonic()
        if self.process is None:
            if now >= self.restart_at:
                self.start()
            return None
        status = self.exit_status()
        if status is None:
            return None
        was_healthy = now - self.started_at > _HEALTHY_AFTER_S + self.back_off_s
        doubled = min(max(2 * self.back_off_s, _MIN_BACK_OFF_S), _MAX_BACK_OFF_S)
        self.back_off_s = _MIN_BACK_OFF_S if was_healthy else doubled
        log.warning("the %s exited with status %d; restarting it in %.2g s", self.name, status, self.back_off_s)
        self.stop()
        self.restart_at = now + self.back_off_s
        return status

    def drain(self) -> None:
        """Lets the process finish its requests. One that is frozen or stuck is killed in the end."""
        if self.process:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(self.options.drain_timeout + _EXIT_TIMEOUT_S)
            self.process.kill()

    def stop(self) -> None:
        if self.process:
            with self.process:
                self.process.kill()
        self.process = None
