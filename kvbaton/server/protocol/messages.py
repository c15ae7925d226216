"""Defines every message between routers, workers and the bootstrap service.

Any message may be lost. So whoever waits for something keeps polling for it, and each poll lists
all that it still wants. If the message that started the work never came, the answer to the poll
says that there is no such work.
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

# Workers compare this with their fingerprints, so builds that cannot talk do not join each other.
PROTOCOL = "6"
# A suspect is cleared after this many steps. One is too few, because a worker's last outputs may
# die with the worker.
TRIAL_STEPS = 3

Role = Literal["prefill", "decode"]


class Peer(NamedTuple):
    id: str  # new at every process start
    # This is HOST:PORT. It is empty for a peer that called us, which is answered on its own
    # connection.
    address: str = ""
    # Each of the peer's other ranks keeps a port open, to show that it is alive.
    rank_addresses: tuple[str, ...] = ()


class Holder(NamedTuple):
    """Names a worker that is believed to have a sequence's first pages, in its pool or host tier."""

    peer: Peer
    num_tokens: int  # in those pages, the last of which may be an end


class WorkerInfo(Struct, frozen=True):
    id: str
    role: Role
    address: str
    pid: int
    started_with: WeightGeneration
    context_length: int  # the longest sequence that fits on this worker
    pool_tokens: int
    max_running: int
    speculation: str  # the drafter and its depth
    rank_addresses: tuple[str, ...] = ()
    num_switches: int = 0  # how often its role has changed
    # This is set in each of a worker's data-parallel groups, which live and die together.
    first_group_id: str = ""
    page_size: int = 16

    @property
    def peer(self) -> Peer:
        return Peer(self.id, self.address, self.rank_addresses)

    @property
    def whole_id(self) -> str:
        """Returns an id that all the data-parallel groups of a worker share."""
        return self.first_group_id or self.id

    @property
    def is_switched(self) -> bool:
        """Says whether the worker started in the other role."""
        return self.num_switches % 2 == 1

    def switched(self) -> Self:
        role = "prefill" if self.role == "decode" else "decode"
        return replace(self, role=role, num_switches=self.num_switches + 1)


class _Message(Struct, tag=True):
    pass


class Gone(_Message):
    """Says that every rank of a peer refuses connections.

    Our own channel delivers this message, as if from that peer.

    The peer has ended, unless a firewall is what refuses. So its work moves on, but this alone
    frees no page.
    """


# Anyone and the bootstrap service


class Heartbeat(_Message):
    member: WorkerInfo | None = None  # None from a router
    joined: bool = False  # the service has answered this sender before
    # This is the latest ledger that the sender knows, or the next one, which a router proposes.
    ledger: Ledger | None = None
    pause: Pause = Pause()  # the latest that the sender knows
    aborts: AbortStatus = AbortStatus()  # from a router
    # A worker asks whether the service has lost these senders too.
    doubted_ids: list[str] = field(default_factory=list)


class Leave(_Message):
    pass


class Members(_Message):
    """Answers a heartbeat, and is also sent unasked when there is news.

    A worker is told only of itself.
    """

    members: list[WorkerInfo]
    ledger: Ledger | None = None
    pause: Pause = Pause()
    # Only routers get this, and only once the service knows all of them.
    routers: dict[str, RouterStatus] = field(default_factory=dict)
    lost_ids: list[str] = field(default_factory=list)  # among the worker's `doubted_ids`


class Switch(_Message):
    """Router to bootstrap: switch this worker's role, unless a role has changed since I looked."""

    worker_id: str
    seen: dict[str, int]  # each ready worker's `num_switches`


class Refused(_Message):
    reason: str


# Router and worker


class Describe(_Message):
    pass


class Description(_Message):
    """Tells a router about the model, so that the router needs no files of its own."""

    name: str
    model_type: str
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    files: dict[str, bytes]  # tokenizer and chat format, by their paths in the checkpoint
    # This is [layers, experts chosen in each], if pages keep each token's routed experts.
    experts_shape: tuple[int, int] | None = None


class SubmittedChoice(Struct):
    id: str
    seed: int = 0
    answer: list[int] = field(default_factory=list)  # what an earlier worker generated
    prefills: list[Peer] = field(default_factory=list)  # in order of preference
    recompute_below: int = 0  # a prefill worker was to compute these tokens, and died
    is_suspect: bool = False  # it was on a worker that crashed, and has yet to be cleared
    holders: list[Holder] = field(default_factory=list)  # other workers that pages may be fetched from


class Submit(_Message):
    """Router to decode: run these choices of one prompt.

    A choice moves to another worker by being submitted again.
    """

    prompt: list[int]
    params: SequenceParams  # each choice has a seed of its own, though
    choices: list[SubmittedChoice]
    salt: str = ""
    num_scored: int = 0  # prompt tokens whose logprobs the router already has
    group: str = ""  # names the request, and so is the same for all its choices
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
    """Worker to router: if I die from now on, this suspect of yours is the cause.

    I wait for your answer.
    """

    serial: int = 0  # rises with each `Trial` that a worker sends
    id: str | None = None  # None: the trial is over


class TrialSeen(_Message):
    serial: int


class Returned(Struct):
    """Says why a worker gives a sequence back. If no field is set, the sequence does not fit."""

    dead_prefill_id: str | None = None
    lacks_weights: bool = False


class Output(Struct, array_like=True, gc=False):
    """Carries a step's result for one sequence.

    The first output is empty, and says that the sequence has arrived.
    """

    id: str
    serial: int  # counts from 0, so that a lost output is noticed
    tokens: list[int] = field(default_factory=list)
    logprobs: list[LogprobEntry] = field(default_factory=list)  # one for each of `tokens`
    counts: Counts = field(default_factory=Counts)  # since the last output
    finish_reason: str | None = None
    error: SequenceError | None = None
    prefill_id: str | None = None  # the worker whose pages have arrived since the last output
    # The worker has dropped the sequence, for the router to place again.
    returned: Returned | None = None
    routed_experts: bytes = b""
    prompt_logprobs: list[LogprobEntry] = field(default_factory=list)  # all precede the first token


class Outputs(_Message):
    """Decode to router: here are all of a step's outputs.

    They travel together, since a message costs more than a token does.
    """

    outputs: list[Output]


class Update(Struct, frozen=True):
    """Asks a worker to check these weights, and to load them beside the current ones if they fit.

    Nothing runs on them yet.
    """

    id: str
    serial: int  # of the ledger that would make them current
    source: WeightSource


class Prepared(Struct, frozen=True):
    """Gives a worker's verdict on an update."""

    update_id: str
    generation: WeightGeneration | None = None  # with its fingerprint, weights id and source
    error: str = ""
    is_busy: bool = False  # with another router's update


class LoadFailure(NamedTuple):
    weights_id: bytes
    reason: str


class Poll(_Message):
    """Router to worker: this is all that I want of you.

    Drop any other sequence of mine, and any other update.
    """

    wanted: list[str]
    # I have requests on these weights, or give them to new requests.
    weights_ids: list[bytes] = field(default_factory=list)
    update: Update | None = None
    flush_id: str = ""  # forget the cached pages, once for each id
    pause: Pause = Pause()
    refused_update_id: str = ""  # of my last update that was never proposed, so its copy may go
    wants_snapshot: bool = False  # of your cache, since I am new or have missed a `CacheReport`


class WrittenAnswer(Struct, array_like=True):
    """Gives an answer's tokens, so that any router can tell why the next turn departs from them."""

    parent: bytes  # the short key of the page before `tokens`, or of the chain's start
    tokens: bytes  # as an `array("I")`: the end of the prompt, and then the answer
    answer_start: int  # in `tokens`


class CacheReport(_Message):
    """Worker to router: these pages have entered or left my pool and host tier, taken together."""

    serial: int  # rises with each report
    follows: int  # the serial of my last report to you, so that a gap shows. 0 begins a snapshot
    buckets: dict[int, bytes] = field(default_factory=dict)  # a part of a snapshot, as in `KeySet`
    stored: list[bytes] = field(default_factory=list)  # the pages' short keys
    removed: list[bytes] = field(default_factory=list)
    stored_ends: list[bytes] = field(default_factory=list)  # their whole keys
    removed_ends: list[bytes] = field(default_factory=list)
    answers: list[WrittenAnswer] = field(default_factory=list)  # that have just ended


class OutboundLink(Struct, frozen=True):
    """Describes a worker's writes to one peer."""

    transport: str
    bytes_per_second: float | None = None  # over the latest few writes
    error: str | None = None  # of the latest write, if that failed


class Report(_Message):
    """Worker to router: here is my state, in answer to your poll."""

    draining: bool
    missing: list[str]  # wanted, but not here
    metrics: dict[str, float]
    capacity: int | None = None  # the longest sequence that fits now, in tokens
    num_other_sequences: int = 0  # that other routers have submitted
    num_prefill_tokens: int = 0  # that its grants still need
    weights_ids: list[bytes] = field(default_factory=list)  # the weights that it runs sequences on
    is_loading: bool = False  # it is loading the current weights, or making room for them
    load_failure: LoadFailure | None = None
    prepared: Prepared | None = None
    flush_id: str = ""  # repeats the poll's, to say that the flush is done
    # The router takes this only if `num_switches` is higher than the one that it knows.
    role: Role = "decode"
    num_switches: int = 0
    num_grants: int = 0  # for hand-offs
    # Running sequences fill this share of the worker's batch or its pool, whichever is greater.
    occupancy: float = 0.0
    outbound_links: dict[str, OutboundLink] = field(default_factory=dict)  # by peer
    # The latest hand-off from each of these prefill workers failed.
    dead_links: list[str] = field(default_factory=list)
    # This part of each counter is from the worker's other role.
    other_role_counters: dict[str, int] = field(default_factory=dict)
    pause: Pause = Pause()  # a router must learn of a pause before it gives this worker a request
    cache_serial: int = 0  # of its latest `CacheReport`


class MetricsReport(_Message):
    """Worker to router: my load has changed, or I am idle, so here are my metrics ahead of your next poll."""

    metrics: dict[str, float]
    num_switches: int  # a router that has yet to hear of a switch would count them under the old role


# Two workers: a hand-off or a fetch. The *receiver* grants its pages, and the *sender* writes them.


class Grant(_Message):
    """Receiver to sender: write a sequence's pages into these pages of my pool.

    In a hand-off, which has `tokens`, the sender computes whatever it lacks. In a fetch, which has
    `keys`, it sends only what it has cached, and closes the grant at the first page that it lacks.
    """

    grant_id: int  # rises with each grant of a receiver
    tokens: list[int]
    salt: str
    first_page_index: int  # the receiver has the sequence's pages before this one
    pages: list[int]  # where that page and those after it go
    descriptor: bytes  # how to write to that pool
    weights_id: bytes = b""
    trace_context: str = ""
    suspect: Suspect | None = None
    priority: int = 0  # the request's
    holders: list[Holder] = field(default_factory=list)  # from which a hand-off's sender may fetch
    keys: list[bytes] = field(default_factory=list)  # one for each of `pages`

    @property
    def is_fetch(self) -> bool:
        return bool(self.keys)


class GrantPoll(_Message):
    """Receiver to sender: I wait for the `wanted` grants. Close the `cancelled` ones."""

    wanted: list[int]
    cancelled: list[int]


class GrantsInProgress(_Message):
    grant_ids: list[int]


class PagesWritten(_Message):
    """Sender to receiver: these pages have landed, and will not be written again."""

    grant_id: int
    first_page_index: int
    checksums: list[int]
    counts: Counts
    # Either worker's ranks, or the writes of a large page, divide a page at these byte offsets.
    boundaries: list[int] = field(default_factory=list)


class GrantClosed(_Message):
    """Sender to receiver: no write for this grant is in flight, and none will start.

    Unless `clean` is set, a broken write may still land.
    """

    grant_id: int
    clean: bool
    counts: Counts | None = None  # of the work for a hand-off that no `PagesWritten` has told of


# The data-parallel groups of one worker


class WeightsStatus(Struct):
    serial: int = 0  # rises when `weights_ids` changes
    weights_ids: list[bytes] = field(default_factory=list)
    is_loading: bool = False
    failure: LoadFailure | None = None
    prepared: Prepared | None = None


class Floor(NamedTuple):
    """Says which data-parallel group has the *floor*, which is the sole right to try a suspect.

    Group 0 decides, and `Trials` explains the rest.
    """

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
    num_steps: int = 0  # that the sender has begun
    # Group 0 decides this, and the other groups repeat the latest that they know.
    weights: WeightsStatus = field(default_factory=WeightsStatus)
    weights_ids_in_use: list[bytes] = field(default_factory=list)
    is_draining: bool = False
    has_drained: bool = False
    floor: FloorStatus = FloorStatus()


Message = (
    Gone | Heartbeat | Leave | Members | Switch | Refused | Describe | Description | Submit | Abort | Outputs | Poll
    | Report | Grant | GrantPoll | GrantsInProgress | PagesWritten | GrantClosed | GroupStatus | RankRequest
    | RankReply | Trial | TrialSeen | CacheReport | MetricsReport
)  # fmt: skip


def checksum_labels(weights_id: bytes, grant_id: int, page_indices: range) -> list[bytes]:
    """Returns labels that bind a page's checksum to the weights, the grant and the page's index."""
    return [b"%s %d %d" % (weights_id, grant_id, index) for index in page_indices]
