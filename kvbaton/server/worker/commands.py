"""What `WorkerCore` asks its process to do. Commands are started in order."""

from typing import NamedTuple

from kvbaton.engine.cache.allocator import KeyedPages
from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.scheduler.step import ScheduledSequence
from kvbaton.server.protocol.generations import Ledger
from kvbaton.server.protocol.messages import Message, Peer, Update


class Send(NamedTuple):
    to: Peer
    message: Message


class RunStep(NamedTuple):
    """Ends with `StepDone`. It may be empty, to move a pipeline on or to serve other groups."""

    sequences: list[ScheduledSequence]


class WritePages(NamedTuple):
    """Write pages into a decode worker's pool, and take their checksums. Ends with `WriteDone`."""

    peer_id: str
    grant_id: int
    descriptor: bytes
    sources: list[int]
    targets: list[int]
    labels: list[bytes]


class TakeChecksums(NamedTuple):
    """Of pages that a prefill worker has written here, on every rank. Ends with `ChecksumsDone`."""

    grant_id: int
    pages: list[int]
    labels: list[bytes]
    cuts: list[int]


class LoadPages(NamedTuple):
    """From "host" or "store". Each page ends with `PageLoaded`."""

    load_id: int
    tier: str
    pages: KeyedPages


class EndLoad(NamedTuple):
    """Ends with `LoadEnded`, after which the load writes nothing more."""

    load_id: int


class SavePages(NamedTuple):
    """To "host" or "store". Ends with `PagesSaved`, after which the pages are not read again."""

    save_id: int
    tier: str
    pages: KeyedPages


class CompileGrammar(NamedTuple):
    """Ends with `GrammarCompiled`."""

    sequence_id: str
    grammar: str


class FlushHostTier(NamedTuple):
    """Later loads find nothing that was saved before it."""


class RecordSpan(NamedTuple):
    """One that has just ended."""

    name: str
    trace_context: str
    seconds: float
    attributes: dict[str, str | int]


# These run one at a time, in order.


class CheckWeights(NamedTuple):
    """From the headers. Ends with `WeightsChecked` or `WeightsFailed`."""

    source: WeightSource
    update: Update | None  # for a copy of the files, if the worker keeps those


class LoadWeights(NamedTuple):
    """Ends with `WeightsLoaded` or `WeightsFailed`."""

    source: WeightSource
    only_read: bool  # for their fingerprint


class DropWeights(NamedTuple):
    weights_id: bytes


class RemoveOldCopies(NamedTuple):
    ledger: Ledger
    refused_update_id: str = ""  # that update's copy is removed too


Command = (
    Send | RunStep | WritePages | TakeChecksums | LoadPages | EndLoad | SavePages | CompileGrammar | FlushHostTier
    | RecordSpan | CheckWeights | LoadWeights | DropWeights | RemoveOldCopies
)  # fmt: skip
