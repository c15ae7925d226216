"""Defines what `WorkerCore` asks its process to do. Commands are started in order.

`RunStep`, `TrimPage` and `DropWeights` go to the ranks unchanged, so they are defined with the ranks'
tasks. `RunStep` ends with the event `StepDone`, and `TrimPage` with `PageTrimmed`.
"""

from typing import NamedTuple

from kvbaton.engine.cache.allocator import KeyedPages
from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.server.protocol.generations import Ledger
from kvbaton.server.protocol.messages import Message, Peer, Update
from kvbaton.server.protocol.rank_messages import DropWeights as DropWeights
from kvbaton.server.protocol.rank_messages import PagePart
from kvbaton.server.protocol.rank_messages import RunStep as RunStep
from kvbaton.server.protocol.rank_messages import TrimPage as TrimPage


class Send(NamedTuple):
    to: Peer
    message: Message


class WritePages(NamedTuple):
    """Writes a part of some pages into a peer's pool, and takes its checksums. It ends with `WriteDone`."""

    peer_id: str
    grant_id: int
    descriptor: bytes
    sources: list[int]
    targets: list[int]
    labels: list[bytes]
    part: PagePart  # the whole page, unless a page is too large for one write


class TakeChecksums(NamedTuple):
    """Checks, on every rank, pages that a peer has written. It ends with `ChecksumsDone`."""

    grant_id: int
    pages: list[int]
    labels: list[bytes]
    boundaries: list[int]  # the offsets in a page at which the writer divided it into pieces


class LoadPages(NamedTuple):
    """Loads pages from the tier "host" or "store". Each page ends with `PageLoaded`."""

    load_id: int
    tier: str
    pages: KeyedPages
    priority: int


class EndLoad(NamedTuple):
    """Stops a load. It ends with `LoadEnded`, after which the load writes nothing more."""

    load_id: int


class SavePages(NamedTuple):
    """Saves pages to "host" or "store". It ends with `PagesSaved`, and then reads them no more."""

    save_id: int
    tier: str
    pages: KeyedPages


class CompileGrammar(NamedTuple):
    """Compiles a sequence's grammar. It ends with `GrammarCompiled`."""

    sequence_id: str
    grammar: str


class FlushHostTier(NamedTuple):
    """Empties the host tier, so that later loads find nothing that was saved earlier."""


class RecordSpan(NamedTuple):
    """Records a trace span that has just ended."""

    name: str
    trace_context: str
    seconds: float
    attributes: dict[str, str | int]


# These three and `DropWeights` run one at a time, in order.


class CheckWeights(NamedTuple):
    """Checks a checkpoint from its files' headers. It ends with `WeightsChecked` or `WeightsFailed`."""

    source: WeightSource
    update: Update | None  # for a copy of the files, if the worker keeps those


class LoadWeights(NamedTuple):
    """Loads a checkpoint on every rank. It ends with `WeightsLoaded` or `WeightsFailed`."""

    source: WeightSource
    only_read: bool  # the weights are read for their fingerprint, and not kept


class RemoveOldCopies(NamedTuple):
    ledger: Ledger
    refused_update_id: str = ""  # that update's copy is removed too


Command = (
    Send
    | RunStep
    | TrimPage
    | WritePages
    | TakeChecksums
    | LoadPages
    | EndLoad
    | SavePages
    | CompileGrammar
    | FlushHostTier
    | RecordSpan
    | CheckWeights
    | LoadWeights
    | DropWeights
    | RemoveOldCopies
)
