"""Records which weights a deployment serves.

A *generation* is a fingerprint under a name. The *ledger* says which generation is current, and
which came before. The bootstrap service decides the ledger, and every heartbeat carries a copy
back, so that a restarted service learns the ledger again.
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
    # This names the generation that workers were started with. An update keeps its predecessor's.
    origin: str = ""
    source: WeightSource | None = None  # where an update's files are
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
        names = ("tokenizer", "config")
        return all(self.fingerprint.get(name) == other.fingerprint.get(name) for name in names)


class Superseded(NamedTuple):
    version: str
    weights_id: bytes
    was_update: bool


class Ledger(Struct, frozen=True):
    deployment: str  # the id of the worker that founded the deployment
    serial: int  # rises with each generation
    current: WeightGeneration
    superseded: tuple[Superseded, ...] = ()

    def followed_by(self, generation: WeightGeneration) -> "Ledger":
        """Returns the next ledger, in which `generation` is current.

        The oldest updates are forgotten. Weights that workers were started with are never
        forgotten, since a worker may be started with them again.
        """
        last = self.current
        newest = Superseded(last.version, last.weights_id, was_update=last.source is not None)
        superseded = [*self.superseded, newest]
        updates = [entry for entry in superseded if entry.was_update]
        if len(updates) > _MAX_REMEMBERED_UPDATES:
            superseded.remove(updates[0])
        return Ledger(self.deployment, self.serial + 1, generation, tuple(superseded))

    def is_news_to(self, known: "Ledger | None") -> bool:
        """Says whether this ledger, which came from the bootstrap service, replaces `known`."""
        if known is None or self.deployment != known.deployment:
            return True
        return self.serial >= known.serial and self != known

    def is_new(self, version: str) -> bool:
        earlier = [entry.version for entry in self.superseded]
        return version not in ("", self.current.version, *earlier)

    def has_superseded(self, weights_id: bytes) -> bool:
        return any(entry.weights_id == weights_id for entry in self.superseded)

    def has_use_for(self, started: WeightGeneration) -> bool:
        """Says whether a worker that began with `started` has or can load the current weights."""
        current = self.current
        if self.is_new(started.version) or not started.differs_only_in_weights(current):
            return False
        if started.weights_id == current.weights_id:
            return True
        return current.source is not None and self.has_superseded(started.weights_id)
