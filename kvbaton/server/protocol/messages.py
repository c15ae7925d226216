"""Every message between processes.

Any message may be lost. So whoever waits for something keeps polling for it, and each poll lists all that it still
wants. If the message that started the work never came, the answer to the poll says that there is no such work.
"""

from typing import Literal, NamedTuple, Self

from msgspec import Struct, field
from msgspec.structs import replace

from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.errors import SequenceError
from kvbaton.engine.scheduler.sequence import Counts, LogprobEntry, SequenceParams
from kvbaton.server.protocol.admin_state import AbortStatus, Pause, RouterStatus
from kvbaton.server.protocol.generations import Ledger, WeightGeneration
from kvbaton.server.protocol.rank_messages import RankReply, RankRequest

PROTOCOL = "4"  # workers compare it with their fingerprints, so builds that cannot talk do not join each other
TRIAL_STEPS = 3  # that clear a suspect. More than one, because a worker's last outputs may die with it

Role = Literal["prefill", "decode"]


class Peer(NamedTuple):
    id: str  # new at every process start
    address: str = ""  # HOST:PORT; empty for a peer that called us, which is answered on its own connection
    rank_addresses: tuple[str, ...] = ()  # each of its other ranks holds a port open, to show that it is alive


class WorkerInfo(Struct, frozen=True):
    id: str
    role: Role
    address: str
    pid: int
    started_with: WeightGeneration
    context_length: int  # the longest sequence that it can hold
    pool_tokens: int
    max_running: int
    speculation: str  # the drafter and its depth
    rank_addresses: tuple[str, ...] = ()
    num_switches: int = 0  # of role
    first_group_id: str = ""  # set if this is one of a worker's data-parallel groups, which live and die together

    @property
    def peer(self) -> Peer:
        return Peer(self.id, self.address, self.rank_addresses)

    @property
    def whole_id(self) -> str:
        """The same for all the groups of a worker."""
        return self.first_group_id or self.id

    @property
    def is_switched(self) -> bool:
        """It started in the other role."""
        return self.num_switches % 2 == 1

    def switched(self) -> Self:
        role = "prefill" if self.role == "decode" else "decode"
        return replace(self, role=role, num_switches=self.num_switches + 1)


class _Message(Struct, tag=True):
    pass


class Gone(_Message):
    """A peer refuses connections, on every rank. Our own channel delivers this, as if from that peer.

    The peer has ended, unless a firewall is what refuses. So its work moves on, but this alone frees no page.
    """


# Anyone and the bootstrap service


class Heartbeat(_Message):
    member: WorkerInfo | None = None  # None from a router
    joined: bool = False  # it has been answered before
    ledger: Ledger | None = None  # the latest that it has heard of; or from a router, the next, which it proposes
    pause: Pause = Pause()  # the latest that it has heard of
    aborts: AbortStatus = AbortStatus()  # from a router
    doubted_ids: list[str] = field(default_factory=list)  # from a worker: have you lost these prefill workers too?


class Leave(_Message):
    pass


class Members(_Message):
    """The answer to a heartbeat, also sent unasked when there is news. A worker is told only of itself."""

    members: list[WorkerInfo]
    ledger: Ledger | None = None
    pause: Pause = Pause()
    routers: dict[str, RouterStatus] = field(default_factory=dict)  # for a router, once the service knows them all
    lost_ids: list[str] = field(default_factory=list)  # among the worker's `doubted_ids`


class Switch(_Message):
    """Router to bootstrap: give this worker the other role, unless any role has changed since I looked."""

    worker_id: str
    seen: dict[str, int]  # each ready worker's `num_switches`


class Refused(_Message):
    reason: str


# Router and worker


class Describe(_Message):
    pass


class Description(_Message):
    """What a router needs to know of the model, so that it needs no files of its own."""

    name: str
    model_type: str
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    files: dict[str, bytes]  # the tokenizer's and the chat format's, by their paths in the checkpoint
    experts_shape: tuple[int, int] | None = None  # layers, and experts in each, if pages keep a token's


class SubmittedChoice(Struct):
    id: str
    seed: int = 0
    answer: list[int] = field(default_factory=list)  # what an earlier worker generated
    prefills: list[Peer] = field(default_factory=list)  # in order of preference
    recompute_below: int = 0  # a prefill worker was to compute these tokens, and died
    is_suspect: bool = False


class Submit(_Message):
    """Router to decode: run these choices of one prompt. Moving one to another worker is submitting it again."""

    prompt: list[int]
    params: SequenceParams  # but for the seed
    choices: list[SubmittedChoice]
    salt: str = ""
    num_scored: int = 0
    group: str = ""  # the same for all the choices of a request
    weights_id: bytes = b""  # of the weights to run them on
    trace_context: str = ""  # if the request is traced
    always_hand_off: bool = False  # even a prompt within --local-prefill-threshold


class Abort(_Message):
    ids: list[str]


class Suspect(NamedTuple):
    """Names a sequence that was on a worker when it died, as the sequence's router knows it."""

    router_id: str
    id: str


class Trial(_Message):
    """Worker to router: if I die from now on, this suspect of yours is the cause. I wait for your answer."""

    serial: int = 0  # rises with each that a worker sends
    id: str | None = None  # None: the trial is over


class TrialSeen(_Message):
    serial: int


class Returned(Struct):
    """Why a worker gives a sequence back: one of these, or else the sequence does not fit."""

    dead_prefill_id: str | None = None
    lacks_weights: bool = False


class Output(Struct, array_like=True, gc=False):
    """A step's result for one sequence. The first one is empty, and says that the sequence has arrived."""

    id: str
    serial: int  # counts from 0, so that a lost output is noticed
    tokens: list[int] = field(default_factory=list)
    logprobs: list[LogprobEntry] = field(default_factory=list)  # one for each of `tokens`
    counts: Counts = field(default_factory=Counts)  # since the last output
    finish_reason: str | None = None
    error: SequenceError | None = None
    prefill_id: str | None = None  # the worker whose pages have arrived since the last output
    returned: Returned | None = None  # the worker has dropped the sequence, for the router to place again
    routed_experts: bytes = b""
    prompt_logprobs: list[LogprobEntry] = field(default_factory=list)  # all precede the first token


class Outputs(_Message):
    """Decode to router: those of all its sequences in a step, since a message costs more than a token does."""

    outputs: list[Output]


class Update(Struct, frozen=True):
    """Check these weights, and load them beside the current ones if they fit. Nothing runs on them yet."""

    id: str
    serial: int  # of the ledger that would make them current
    source: WeightSource


class Prepared(Struct, frozen=True):
    """A worker's verdict on an update."""

    update_id: str
    generation: WeightGeneration | None = None  # with its fingerprint, root key and source
    error: str = ""
    is_busy: bool = False  # with another router's update


class LoadFailure(NamedTuple):
    weights_id: bytes
    reason: str


class Poll(_Message):
    """Router to worker: all that I want of you. Drop any other sequence of mine, and any other update."""

    wanted: list[str]
    weights_ids: list[bytes] = field(default_factory=list)  # the weights that I have requests on, or give new ones
    update: Update | None = None
    flush_id: str = ""  # forget the cached pages, once for each id
    pause: Pause = Pause()
    refused_update_id: str = ""  # of my last update that was never proposed, so its copy may go


class OutboundLink(Struct, frozen=True):
    """What a prefill worker knows of its writes to one decode worker."""

    transport: str
    bytes_per_second: float | None = None  # over the latest few writes
    error: str | None = None  # of the latest write, if that failed


class Report(_Message):
    """The answer to a poll."""

    draining: bool
    missing: list[str]  # wanted, but not here
    metrics: dict[str, float]
    capacity: int | None = None  # the longest sequence that it can hold now, in tokens
    num_other_sequences: int = 0  # that other routers have submitted
    num_prefill_tokens: int = 0  # that its grants still need
    weights_ids: list[bytes] = field(default_factory=list)  # the weights that it runs sequences on
    is_loading: bool = False  # the current weights, or it is making room for them
    load_failure: LoadFailure | None = None
    prepared: Prepared | None = None
    flush_id: str = ""  # that poll's, since it has been done
    role: Role = "decode"  # which is news only with more switches than the router knows of
    num_switches: int = 0
    num_grants: int = 0
    occupancy: float = 0.0  # the share of its batch or its pool, whichever is greater, that running sequences fill
    outbound_links: dict[str, OutboundLink] = field(default_factory=dict)  # by decode worker
    dead_links: list[str] = field(default_factory=list)  # the prefill workers whose latest hand-off to it failed
    other_role_counters: dict[str, int] = field(default_factory=dict)  # each counter's part from its other role
    pause: Pause = Pause()  # so that a router knows of it before it gives this worker a request


# Decode and prefill: the hand-off


class Grant(_Message):
    """Decode to prefill: compute these tokens, and write their pages into these pages of my pool."""

    grant_id: int  # rises with each grant of a decode worker
    tokens: list[int]
    salt: str
    first_page_index: int  # decode has the sequence's pages before this one
    pages: list[int]  # where that page and those after it go
    descriptor: bytes  # how to write to that pool
    weights_id: bytes = b""
    trace_context: str = ""
    suspect: Suspect | None = None


class GrantPoll(_Message):
    """Decode to prefill: the grants that I wait for, and those that I want closed."""

    wanted: list[int]
    cancelled: list[int]


class GrantsInProgress(_Message):
    grant_ids: list[int]


class PagesWritten(_Message):
    """Prefill to decode: these pages have landed, and will not be written again."""

    grant_id: int
    first_page_index: int
    checksums: list[int]
    counts: Counts
    cuts: list[int] = field(default_factory=list)  # where either worker's stages divide a page, in bytes


class GrantClosed(_Message):
    """No write for this grant is in flight, and none will start. Unless `clean`, a broken one may still land."""

    grant_id: int
    clean: bool


# The data-parallel groups of one worker


class WeightsStatus(Struct):
    serial: int = 0  # rises when `weights_ids` changes
    weights_ids: list[bytes] = field(default_factory=list)
    is_loading: bool = False
    failure: LoadFailure | None = None
    prepared: Prepared | None = None


class Floor(NamedTuple):
    """Says which group may try a suspect, if any. Group 0 decides it."""

    serial: int = 0  # rises whenever the floor is given or taken back
    group: int | None = None
    is_quiet: bool = False  # every group has stopped its newcomers


class FloorStatus(NamedTuple):
    group: int = 0
    floor: Floor = Floor()  # the latest that this group knows
    wants_floor: bool = False
    quiet_for: int = 0  # the serial of the latest floor for which it has stopped its newcomers
    done_with: int = 0  # the serial of the latest floor that it has given back


class GroupStatus(_Message):
    serial: int = 0
    num_steps: int = 0  # that it has begun
    weights: WeightsStatus = field(default_factory=WeightsStatus)  # group 0's; from another, the latest that it knows
    weights_ids_in_use: list[bytes] = field(default_factory=list)
    is_draining: bool = False
    has_drained: bool = False
    floor: FloorStatus = FloorStatus()


Message = (
    Gone | Heartbeat | Leave | Members | Switch | Refused | Describe | Description | Submit | Abort | Outputs | Poll
    | Report | Grant | GrantPoll | GrantsInProgress | PagesWritten | GrantClosed | GroupStatus | RankRequest
    | RankReply | Trial | TrialSeen
)  # fmt: skip


def checksum_labels(weights_id: bytes, grant_id: int, page_indices: range) -> list[bytes]:
    """What binds each page's checksum to the fingerprint, the grant, and the page's place in its sequence."""
    return [b"%s %d %d" % (weights_id, grant_id, index) for index in page_indices]
