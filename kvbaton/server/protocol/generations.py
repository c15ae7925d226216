"""Which weights a deployment serves.

A *generation* is a fingerprint under a name. The *ledger* says which one is current, and which came before. The
bootstrap service decides it, and every heartbeat carries a copy back, so that a restarted service learns it again.
"""

from typing import NamedTuple, Self

from msgspec import Struct

from kvbaton.engine.checkpoint.source import WeightSource

MAX_VERSION_CHARS = 128
_MAX_REMEMBERED_UPDATES = 256


class WeightGeneration(Struct, frozen=True):
    version: str = ""  # as --weight-version or an update gave it, if either did
    fingerprint: dict[str, str] = {}
    weights_id: bytes = b""  # the digest of those fields that pages depend on
    origin: str = ""  # names the generation that workers were started with, which this is or descends from by updates
    source: WeightSource | None = None  # of an update
    update_id: str = ""

    @property
    def name(self) -> str:
        return self.version or "default"

    @property
    def system_fingerprint(self) -> str:
        return f"fp_{self.weights_id.hex()[:16]}"

    def differs_only_in_weights(self, other: Self) -> bool:
        return self.fingerprint | {"weights": ""} == other.fingerprint | {"weights": ""}

    def reads_the_same_tokens(self, other: Self) -> bool:
        return all(self.fingerprint.get(name) == other.fingerprint.get(name) for name in ("tokenizer", "config"))


class Superseded(NamedTuple):
    version: str
    weights_id: bytes
    was_update: bool


class Ledger(Struct, frozen=True):
    deployment: str  # the id of the worker that founded it
    serial: int  # rises with each generation
    current: WeightGeneration
    superseded: tuple[Superseded, ...] = ()

    def followed_by(self, generation: WeightGeneration) -> "Ledger":
        """Old updates are forgotten. What workers were started with is not, since one may be started so again."""
        last = self.current
        superseded = [*self.superseded, Superseded(last.version, last.weights_id, was_update=last.source is not None)]
        updates = [entry for entry in superseded if entry.was_update]
        if len(updates) > _MAX_REMEMBERED_UPDATES:
            superseded.remove(updates[0])
        return Ledger(self.deployment, self.serial + 1, generation, tuple(superseded))

    def is_news_to(self, known: "Ledger | None") -> bool:
        """For one that comes from the bootstrap service."""
        return known is None or self.deployment != known.deployment or (self.serial >= known.serial and self != known)

    def is_new(self, version: str) -> bool:
        return version not in ("", self.current.version, *(entry.version for entry in self.superseded))

    def has_superseded(self, weights_id: bytes) -> bool:
        return any(entry.weights_id == weights_id for entry in self.superseded)

    def has_use_for(self, started: WeightGeneration) -> bool:
        """Whether a worker that was started with these weights has the current ones, or is to load them."""
        current = self.current
        if self.is_new(started.version) or not started.differs_only_in_weights(current):
            return False
        return started.weights_id == current.weights_id or bool(
            current.source and self.has_superseded(started.weights_id)
        )
