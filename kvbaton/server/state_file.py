"""`--state-file`: what the bootstrap service must still know after every process of the deployment has died."""

import logging
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from kvbaton.refusals import InputError

log = logging.getLogger(__name__)

State = TypeVar("State")


class StateFile(Generic[State]):
    """Keeps one value in a file, which is replaced whole, so that a process may be killed at any moment."""

    def __init__(self, path: str, kind: type[State]) -> None:
        self._path = Path(path).expanduser()
        self._next_path = self._path.with_name(f"{self._path.name}.next")
        self._next_path.touch()  # so that a folder that cannot be written is refused at the start
        self.state: State | None = None
        if self._path.exists():
            try:
                self.state = msgspec.json.decode(self._path.read_bytes(), type=kind)
            except msgspec.DecodeError as error:
                raise InputError(f"{path} is not a state file of this release: {error}") from None

    def save(self, state: State | None) -> None:
        """Writes only a state that has changed, so it may be called for every message."""
        if state is None or state == self.state:
            return
        self.state = state
        try:
            self._next_path.write_bytes(msgspec.json.encode(state))
            self._next_path.replace(self._path)
        except OSError as error:
            log.error("cannot write %s, so only the running processes know the latest change: %s", self._path, error)
