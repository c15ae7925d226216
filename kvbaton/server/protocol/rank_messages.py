"""Defines the tasks that a worker's ranks carry out.

A leader gives itself the same tasks as its followers. Theirs go over a `Channel`, as every other
message does.
"""

from typing import NamedTuple

from msgspec import Struct, field

from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.scheduler.step import StepPlan


class ByteRange(NamedTuple):
    source: int
    target: int
    size: int


class PagePart(NamedTuple):
    """Names the bytes from `start` to `stop` of a whole page."""

    start: int
    stop: int

    @property
    def offsets(self) -> range:
        return range(self.start, self.stop)

    def common_with(self, other: "PagePart") -> "PagePart | None":
        common = PagePart(max(self.start, other.start), min(self.stop, other.stop))
        return common if common.start < common.stop else None


class _Task(Struct, tag=True):
    pass


# From a data-parallel group's leader to the ranks of that group


class RunStep(_Task):
    """Runs one step. The plan may be empty, to move a pipeline on or to serve other groups.

    Followers send no reply, since the step's own collectives show that it has ended.
    """

    plan: StepPlan


class WriteRanges(_Task):
    """Writes these bytes of the rank's pool into another rank's pool."""

    descriptor: bytes  # of the other rank's transport
    ranges: list[ByteRange]


class ExpectWrites(_Task):
    expected: bool


class ChecksumShare(_Task):
    """Returns a checksum of that part of each page, which the rank holds."""

    pages: list[int]
    labels: list[bytes]
    boundaries: list[int]  # the offsets in a page at which a new piece begins
    part: PagePart


class TakePage(_Task):
    """Receives that part of a page from the leader, by gloo."""

    page: int
    part: PagePart


class GivePage(_Task):
    """Sends that part of a page to the leader, by gloo."""

    page: int
    part: PagePart


class TrimPage(_Task):
    """Clears the rank's bytes of a partial page that its first `num_tokens` do not need."""

    page: int
    num_tokens: int


class PingTransport(_Task):
    pass


# From rank 0 to every rank


class LoadShare(_Task):
    """Loads the rank's share of new weights, and returns the digests of what it has read."""

    source: WeightSource
    only_read: bool  # it keeps nothing


class KeepShare(_Task):
    """Makes the share that was last loaded usable, or without a digest throws it away."""

    digest: str | None  # of all the ranks' shares


class DropWeights(_Task):
    weights_id: bytes


# Between any two ranks that watch each other


class Ping(_Task):
    is_stalled: bool  # rank 0 says whether any rank is silent


RankTask = (
    RunStep
    | WriteRanges
    | ExpectWrites
    | ChecksumShare
    | TakePage
    | GivePage
    | TrimPage
    | PingTransport
    | LoadShare
    | KeepShare
    | DropWeights
    | Ping
)


class RankRequest(Struct, tag=True):
    """Carries a task. Requests and replies each count from 0 between two ranks.

    Ranks cannot do without a message, so a gap in the serials ends the worker.
    """

    serial: int
    task: RankTask
    wants_reply: bool = True


class RankReply(Struct, tag=True):
    serial: int
    request: int  # the serial of the request that this answers
    numbers: list[int] = field(default_factory=list)
    error: str | None = None
