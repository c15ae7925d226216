"""Keeps what the router knows of each sequence."""

from collections.abc import Callable, Iterator
from dataclasses import InitVar, dataclass, field
from functools import cached_property

from kvbaton.engine.cache.keys import chain_start
from kvbaton.engine.options import MAX_DRAFT_DEPTH
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.messages import TRIAL_STEPS, Output
from kvbaton.server.router.placement import PrefixKeys, RemoteWorker, answer_keys, block_keys

_MAX_WORKER_DEATHS = 5  # a sequence fails after this many, even if a trial has cleared it of each
_MAX_EXCUSES = 5  # see `survives_death`


@dataclass(eq=False)
class WeightsPin:
    """Pins all of a request's sequences to one generation of weights.

    Until a sequence has a result, the pin follows the current generation.
    """

    generation: WeightGeneration | None = None
    is_fixed: bool = False

    def follow(self, current: WeightGeneration) -> None:
        if self.is_fixed:
            return
        if self.generation is None or self.generation.reads_the_same_tokens(current):
            self.generation = current


@dataclass(eq=False)
class SharedPrompt:
    """The choices of one prompt share this, so that the prompt is hashed and scored only once."""

    tokens: list[int]
    chain_start: bytes
    num_scored: int  # prompt tokens whose logprobs any of the choices has received
    choices: list["RoutedSequence"] = field(default_factory=list)

    @cached_property
    def keys(self) -> list[bytes]:
        return block_keys(self.chain_start, self.tokens)


@dataclass(eq=False)
class RoutedSequence:
    """A sequence is only its tokens and parameters, so any worker can take it over."""

    prompt: list[int]  # never changed
    params: SequenceParams
    salt: str
    deliver: Callable[[Output], None]  # gets every step's output once, in order
    group: str = ""  # names the request, and so is the same for all its choices
    pin: WeightsPin = field(default_factory=WeightsPin)
    # A sibling is another choice of the prompt, which differs only in its seed.
    sibling: InitVar["RoutedSequence | None"] = None
    ids: tuple[str, ...] = ()  # an administrator may abort the sequence by any of these
    rid: str = ""  # the client's own id for the request; any prefix of it aborts the sequence too
    trace_context: str = ""
    # The client asked for these two workers. Others stand in if those are lost.
    pair: tuple[str, ...] = ()
    shared: SharedPrompt = field(init=False)
    answer: list[int] = field(default_factory=list)
    was_scored_on_prefill: bool = False
    abort_reason: str | None = None
    recompute_below: int = 0
    num_migrations: int = 0
    num_worker_deaths: int = 0
    num_excuses: int = 0  # deaths of workers that had not run it
    trial_steps_left: int = 0  # above 0, it is a suspect in a worker's death
    last_decode_id: str | None = None
    last_prefill_id: str | None = None  # the last prefill worker that has sent pages
    # The rest describe the present attempt. Each attempt has a new id, so that an earlier worker's
    # late outputs are ignored.
    id: str = ""
    next_serial: int = 0
    weights_id: bytes = b""
    # This worker runs the sequence. It is a decode worker, or a prefill worker that only scores the
    # prompt.
    worker: RemoteWorker | None = None
    only_scores: bool = False
    # This worker is expected to hand off the pages. It is None after the first token.
    prefill: RemoteWorker | None = None

    def __post_init__(self, sibling: "RoutedSequence | None") -> None:
        if sibling:
            self.shared = sibling.shared
        else:
            start = chain_start(b"", self.salt)
            self.shared = SharedPrompt(self.prompt, start, num_scored=self.params.first_scored - 1)
        self.shared.choices.append(self)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)

    @property
    def needs_prompt_logprobs(self) -> bool:
        if self.params.prompt_logprobs is None:
            return False
        return self.shared.num_scored < len(self.prompt) - 1

    @property
    def siblings(self) -> Iterator["RoutedSequence"]:
        return (choice for choice in self.shared.choices if choice is not self)

    @property
    def workers(self) -> list[RemoteWorker]:
        return [worker for worker in (self.worker, self.prefill) if worker]

    @property
    def is_suspect(self) -> bool:
        return self.trial_steps_left > 0

    @property
    def room_needed(self) -> int:
        """Returns the tokens that the next step needs room for.

        Most answers end long before `max_tokens`, and one that outgrows its worker moves.
        """
        return min(len(self.prompt) + self.params.max_tokens, self.length + MAX_DRAFT_DEPTH)

    def answers_to(self, name: str) -> bool:
        """Generated ids must match whole, or a short name would end other requests by chance."""
        return name in self.ids or self.rid.startswith(name)

    def prefix_keys(self) -> PrefixKeys:
        shared = self.shared
        later_keys = answer_keys(shared.chain_start, self.prompt, shared.keys, self.answer)
        return PrefixKeys(shared.keys, later_keys)

    def note_cached_on(self, worker: RemoteWorker) -> None:
        """Notes that the worker has cached this sequence.

        The prompt is noted only for the first choice that comes to a worker, and the last that
        leaves it.
        """
        keys = self.prefix_keys()
        worker.remember(keys.answer)
        if not any(worker is other.worker or worker is other.prefill for other in self.siblings):
            worker.remember(keys.prompt)

    def begin_attempt(
        self,
        id: str,
        weights_id: bytes,
        worker: RemoteWorker,
        prefills: list[RemoteWorker],
    ) -> None:
        self.id = id
        self.weights_id = weights_id
        self.next_serial = 0
        self.worker = worker
        self.prefill = prefills[0] if prefills else None
        self.only_scores = worker.info.role == "prefill"
        if self.only_scores:
            self.last_prefill_id = worker.info.id
        else:
            self.last_decode_id = worker.info.id

    def survives_death(self, worker_had_it: bool) -> bool:
        """Makes the sequence a suspect in a worker's death, and returns whether it may go on.

        A worker did not die of a sequence that it never got, or of a suspect that was waiting for
        its trial. But word of either may have died with the worker, so a sequence is excused only a
        few times.
        """
        if (self.is_suspect or not worker_had_it) and self.num_excuses < _MAX_EXCUSES:
            self.num_excuses += 1
            return True
        self.num_worker_deaths += 1
        self.trial_steps_left = TRIAL_STEPS
        return self.num_worker_deaths < _MAX_WORKER_DEATHS

    def record(self, output: Output) -> None:
        self.next_serial += 1
        self.answer += output.tokens
        self.pin.is_fixed |= bool(output.tokens or output.prompt_logprobs or output.finish_reason)
        if self.was_scored_on_prefill:
            output.counts.cached_tokens = 0  # finding the pages that scoring made is no cache hit
        self.last_prefill_id = output.prefill_id or self.last_prefill_id
        if output.tokens:
            self.trial_steps_left = max(0, self.trial_steps_left - 1)
        else:
            self.shared.num_scored += len(output.prompt_logprobs)
