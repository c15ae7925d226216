"""What `WorkerCore` asks its process to do. Commands are started in order."""

from typing import NamedTuple

from kvbaton.engine.cache.allocator import KeyedPages
from kvbaton.engine.step import ScheduledSequence
from kvbaton.server.protocol.messages import Message, Peer


class Send(NamedTuple):
    to: Peer
    message: Message


class RunStep(NamedTuple):
    """Ends with `StepDone`."""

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


Command = Send | RunStep | WritePages | TakeChecksums | LoadPages | EndLoad | SavePages | CompileGrammar
