"""Every message between processes.

Any message may be lost. So whoever waits for something keeps asking for it, each ask states all that it still
wants, and an answer to "I want x" is "I have no x" when the first message never came.
"""

from typing import Literal, NamedTuple

from msgspec import Struct, field

from kvbaton.engine.sequence import Counts, Logprob, SamplingParams

PROTOCOL = "1"  # part of the fingerprint, so builds that cannot talk do not join each other
ASK_EVERY = 0.5  # seconds
PATIENCE = 4.0  # silence after which a peer is given up on
SETTLE = 4.0  # bytes of a broken write can still arrive for this long: the transports time out after 3 s
MOST_KILLS = 2  # workers that may die under one request
KILLER = f"{MOST_KILLS} workers died while they had this request, so it is not given to another"

Role = Literal["prefill", "decode"]


class Peer(NamedTuple):
    id: str  # fresh at every process start
    address: str = ""  # HOST:PORT; empty for a peer that called us
    witnesses: tuple[str, ...] = ()  # a port that each of its other ranks holds open for as long as it lives


class Member(Struct, frozen=True):
    id: str
    role: Role
    address: str
    pid: int
    fingerprint: dict[str, str]
    context: int  # the longest sequence that it can hold
    pool_tokens: int
    max_running: int
    speculation: str  # the drafter and its depth
    witnesses: tuple[str, ...] = ()

    @property
    def peer(self) -> Peer:
        return Peer(self.id, self.address, self.witnesses)


class _Message(Struct, tag=True):
    pass


class Gone(_Message):
    """Proof that the sender has ended, on every rank. Its mailbox makes this up; silence is never proof."""


# Anyone and the bootstrap service


class Heartbeat(_Message):
    member: Member | None = None  # None from a router
    joined: bool = False


class Leave(_Message):
    pass


class Members(_Message):
    members: list[Member]


class Refused(_Message):
    reason: str


# Router and worker


class Describe(_Message):
    pass


class Description(_Message):
    """What a router needs to speak for the model, so that it needs no files of its own."""

    name: str
    model_type: str
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    files: dict[str, bytes]


class Submit(_Message):
    id: str
    tokens: list[int]  # the prompt, and what an earlier worker generated
    prompt_length: int
    params: SamplingParams
    salt: str = ""
    prefills: list[Peer] = field(default_factory=list)  # in order of preference
    scored: int = 0
    kills: int = 0


class Abort(_Message):
    id: str


class Output(_Message):
    """A step's result. The first one is empty, and says that the request has arrived."""

    id: str
    serial: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)  # of the tokens; without tokens, of the prompt
    counts: Counts = field(default_factory=Counts)  # since the last output
    kills: int = 0
    finish_reason: str | None = None
    error: str | None = None


class Poll(_Message):
    wanted: list[str]


class Report(_Message):
    draining: bool
    missing: list[str]
    metrics: dict[str, float]


# Decode and prefill


class Grant(_Message):
    number: int  # rises with each grant of a decode worker
    tokens: list[int]
    salt: str
    first: int  # the position, in pages, of the first page that decode lacks
    pages: list[int]  # where that page and those after it go
    descriptor: bytes


class Ask(_Message):
    wanted: list[int]
    cancelled: list[int]


class Working(_Message):
    numbers: list[int]


class Written(_Message):
    """These pages have landed, and will not be written again."""

    number: int
    first: int
    checksums: list[int]
    counts: Counts


class Closed(_Message):
    """No write for this grant is in flight, and none will start. Unless `clean`, a broken one may still land."""

    number: int
    clean: bool


Message = (
    Gone | Heartbeat | Leave | Members | Refused | Describe | Description | Submit | Abort | Output | Poll | Report
    | Grant | Ask | Working | Written | Closed
)  # fmt: skip


def page_label(root: bytes, number: int, index: int) -> bytes:
    """What a checksum is bound to: the fingerprint, the grant, and the page's position."""
    return b"%s %d %d" % (root, number, index)
