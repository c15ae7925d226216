"""Defines the events that `WorkerCore.handle` takes. Most are the end of one of its commands."""

from collections.abc import Sequence
from typing import NamedTuple

from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.scheduler.step import StepResult
from kvbaton.server.protocol.messages import Message


class MessageReceived(NamedTuple):
    sender: str
    message: Message


class Tick(NamedTuple):
    """A poll interval has passed."""


class StepDone(NamedTuple):
    results: list[StepResult]  # of the oldest step in flight
    seconds: float
    groups_are_busy: bool = False


class PageTrimmed(NamedTuple):
    page: int


class WriteDone(NamedTuple):
    peer_id: str
    grant_id: int
    checksums: list[int] | None  # None: the write failed
    boundaries: tuple[int, ...] = ()  # the offsets in a page at which its checksum's pieces begin


class ChecksumsDone(NamedTuple):
    grant_id: int
    checksums: list[int | None]  # None: the ranks' copies of that page differ


class PageLoaded(NamedTuple):
    """Reports on a load's next page. A miss ends the load."""

    load_id: int
    found: bool


class LoadEnded(NamedTuple):
    load_id: int


class PagesSaved(NamedTuple):
    save_id: int
    lost_keys: Sequence[bytes] = ()  # the tier has evicted these, or had no room for them


class GrammarCompiled(NamedTuple):
    sequence_id: str
    compiled: object  # while something refers to this, the grammar stays compiled


class WeightsChecked(NamedTuple):
    source: WeightSource  # to load from: the copy, if one was made
    fits_beside: bool  # it fits in memory beside one other set of weights


class WeightsLoaded(NamedTuple):
    digest: str  # the fingerprint's `weights`
    weights_id: bytes
    num_cache_fallbacks: int = 0  # since the worker started


class WeightsFailed(NamedTuple):
    reason: str


WeightEvent = WeightsChecked | WeightsLoaded | WeightsFailed
Event = (
    MessageReceived
    | Tick
    | StepDone
    | PageTrimmed
    | WriteDone
    | ChecksumsDone
    | PageLoaded
    | LoadEnded
    | PagesSaved
    | GrammarCompiled
    | WeightEvent
)
