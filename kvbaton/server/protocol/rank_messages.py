"""What the ranks of one worker ask of each other. These go over a `Channel`, as every other message does."""

from typing import NamedTuple

from msgspec import Struct, field

from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.runner.step_deltas import SequenceDelta


class ByteRange(NamedTuple):
    source: int
    target: int
    size: int


class _Order(Struct, tag=True):
    pass


# From a group's leader to its other ranks


class Step(_Order):
    """All that a rank hears of a step. It has no reply: the step's own collectives show that it has ended."""

    sequences: list[SequenceDelta]


class Write(_Order):
    peer: bytes  # a rank's descriptor
    ranges: list[ByteRange]


class ExpectWrites(_Order):
    expected: bool


class Checksum(_Order):
    """Of the rank's own bytes of these pages, cut at those places."""

    pages: list[int]
    labels: list[bytes]
    cuts: list[int]


class TakePage(_Order):
    """The rank's bytes of it follow, by gloo."""

    page: int


class GivePage(_Order):
    page: int


class PingTransport(_Order):
    pass


# From rank 0 to every rank


class LoadWeights(_Order):
    """The reply has the digests of what the rank has read."""

    source: WeightSource
    only_read: bool


class KeepWeights(_Order):
    digest: str | None  # without one, what was loaded is thrown away


class DropWeights(_Order):
    weights_id: bytes


# Both ways


class Ping(_Order):
    is_stalled: bool  # rank 0 says whether any rank is silent


Order = (
    Step | Write | ExpectWrites | Checksum | TakePage | GivePage | PingTransport | LoadWeights | KeepWeights
    | DropWeights | Ping
)  # fmt: skip


class RankRequest(Struct, tag=True):
    """Requests and replies each count from 0 between two ranks. Ranks cannot do without one, so a gap ends them."""

    serial: int
    order: Order


class RankReply(Struct, tag=True):
    serial: int
    request: int
    numbers: list[int] = field(default_factory=list)
    error: str | None = None
