"""What happens to a worker, and what its logic asks for in return. Commands are carried out in order."""

from typing import NamedTuple

from kvbaton.engine.sequence import Result, Work
from kvbaton.server.protocol.messages import Message, Peer
from kvbaton.transport.base import Entries


class Received(NamedTuple):
    sender: str
    message: Message


class Tick(NamedTuple):
    pass


class Send(NamedTuple):
    to: Peer
    message: Message


class Step(NamedTuple):
    works: list[Work]


class Stepped(NamedTuple):
    results: list[Result]
    seconds: float


class Write(NamedTuple):
    grant: tuple[str, int]
    descriptor: bytes
    sources: list[int]
    targets: list[int]
    labels: list[bytes]


class Wrote(NamedTuple):
    grant: tuple[str, int]
    checksums: list[int] | None  # None: it failed


class Load(NamedTuple):
    number: int
    tier: str
    entries: Entries


class Loaded(NamedTuple):
    number: int
    found: bool  # the next page; a miss ends the load


class EndLoad(NamedTuple):
    """Once this is carried out, the load writes nothing more."""

    number: int


class Keep(NamedTuple):
    """Copy evicted pages to the host tier."""

    number: int
    entries: Entries


class Kept(NamedTuple):
    number: int


class Share(NamedTuple):
    """Copy a page now, for the shared store."""

    page: int
    key: bytes


class Compile(NamedTuple):
    id: str
    grammar: str


class Compiled(NamedTuple):
    id: str


Event = Received | Tick | Stepped | Wrote | Loaded | Kept | Compiled
Command = Send | Step | Write | Load | EndLoad | Keep | Share | Compile
