"""Keeps what the router knows of each sequence."""

from collections.abc import Callable, Iterator
from dataclasses import InitVar, dataclass, field

from kvbaton.engine.options import MAX_DRAFT_DEPTH
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.messages import TRIAL_STEPS, Output
from kvbaton.server.router.answer_log import AnswerLog, Departure
from kvbaton.server.router.cache_index import PrefixKeys, PromptChain
from kvbaton.server.router.placement import Placement, RemoteWorker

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

    num_scored: int  # prompt tokens whose logprobs any of the choices has received
    choices: list["RoutedSequence"] = field(default_factory=list)
    chain: PromptChain | None = None  # None until a choice is placed
    departure: Departure | None = None  # from the answer of the conversation's previous turn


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
    # The attempt is expected to compute the prompt from here. None once its counts have come.
    _computes_from: int | None = None
    # Earlier attempts may have computed these positions, and ended before they could say so.
    _unreported_spans: tuple[tuple[int, int], ...] = ()

    def __post_init__(self, sibling: "RoutedSequence | None") -> None:
        if sibling:
            self.shared = sibling.shared
        else:
            self.shared = SharedPrompt(num_scored=self.params.first_scored - 1)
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

    def prefix_keys(self, weights_id: bytes, page_size: int, answers: AnswerLog) -> PrefixKeys:
        """Returns the keys of its pages. A prompt that is hashed is also compared with `answers`."""
        shared = self.shared
        if shared.chain is None or shared.chain.weights_id != weights_id:
            shared.chain = PromptChain(self.prompt, self.salt, weights_id, page_size)
            shared.departure = answers.find_departure(self.prompt, shared.chain.parents, page_size)
        return PrefixKeys(shared.chain, shared.chain.answer_keys(self.answer), self.length - 1)

    def begin_attempt(self, id: str, weights_id: bytes, placement: Placement) -> None:
        # The next attempt may find the pages that the last one computed, which is no cache hit.
        if self._computes_from is not None and self._computes_from < len(self.prompt) - 1:
            self._unreported_spans += ((self._computes_from, len(self.prompt) - 1),)
        self._computes_from = placement.num_cached_tokens
        worker = placement.worker
        self.id = id
        self.weights_id = weights_id
        self.next_serial = 0
        self.worker = worker
        self.prefill = placement.prefills[0] if placement.prefills else None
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
        if self._computes_from is not None:
            self._record_prefill(output)
        self.last_prefill_id = output.prefill_id or self.last_prefill_id
        if output.tokens:
            self.trial_steps_left = max(0, self.trial_steps_left - 1)
        else:
            self.shared.num_scored += len(output.prompt_logprobs)

    def _record_prefill(self, output: Output) -> None:
        """Takes an output of an attempt that has had no token yet."""
        output.counts.computed_spans += self._unreported_spans
        self._unreported_spans = ()
        prompt_is_done = output.tokens or output.finish_reason
        if prompt_is_done or output.prompt_logprobs:
            self.pin.is_fixed = True
        if prompt_is_done and self.worker:
            self._computes_from = None
            self.worker.loads.note_reported(self.id)
