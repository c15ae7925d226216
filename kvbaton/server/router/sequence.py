"""A sequence as the router knows it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvbaton.engine.options import MAX_DRAFT_DEPTH
from kvbaton.engine.sequence import SamplingParams
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.messages import Output
from kvbaton.server.router.placement import RemoteWorker


@dataclass(eq=False)
class WeightsPin:
    """A request's generation, which its sequences share. Until any of them has a result, it follows the current one."""

    generation: WeightGeneration | None = None
    is_fixed: bool = False

    def follow(self, current: WeightGeneration) -> None:
        if not self.is_fixed and (self.generation is None or self.generation.reads_the_same_tokens(current)):
            self.generation = current


@dataclass(eq=False)
class RoutedSequence:
    """Its tokens and parameters are all there is to know, so any worker can take it over."""

    tokens: list[int]  # the prompt, then what has been generated
    params: SamplingParams
    salt: str
    deliver: Callable[[Output], None]  # gets every step's output once, in order
    group: str = ""  # the same for all the choices of a request
    pin: WeightsPin = field(default_factory=WeightsPin)
    names: tuple[str, ...] = ()  # by which an administrator may abort it
    trace_context: str = ""
    pair: tuple[str, ...] = ()  # the two workers that the client asked for; others stand in if those are lost
    prompt_length: int = field(init=False)
    num_scored: int = field(init=False)
    was_scored_on_prefill: bool = False
    abort_reason: str | None = None
    recompute_below: int = 0
    num_migrations: int = 0
    num_worker_deaths: int = 0
    trial_steps_left: int = 0  # above 0, it is a suspect in a worker's death
    last_decode_id: str | None = None
    last_prefill_id: str | None = None  # that has sent it pages
    # Of the present attempt. Each has a new id, so that an earlier worker's late outputs are ignored.
    id: str = ""
    next_serial: int = 0
    root_key: bytes = b""
    decode: RemoteWorker | None = None  # while it scores the prompt, a prefill worker stands in
    only_scores: bool = False
    prefill: RemoteWorker | None = None  # until the first token

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.num_scored = self.params.first_scored - 1

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.params.prompt_logprobs is not None and self.num_scored < self.prompt_length - 1

    @property
    def workers(self) -> list[RemoteWorker]:
        return [worker for worker in (self.decode, self.prefill) if worker]

    @property
    def is_suspect(self) -> bool:
        return self.trial_steps_left > 0

    @property
    def room_needed(self) -> int:
        """For its next step. Most answers end long before `max_tokens`, and one that outgrows its worker moves."""
        return min(self.prompt_length + self.params.max_tokens, len(self.tokens) + MAX_DRAFT_DEPTH)

    def take(self, output: Output) -> None:
        self.next_serial += 1
        self.tokens += output.tokens
        self.pin.is_fixed |= bool(output.tokens or output.logprobs or output.finish_reason)
        if self.was_scored_on_prefill:
            output.counts.cached_tokens = 0  # finding the pages that scoring made is no cache hit
        self.last_prefill_id = output.prefill_id or self.last_prefill_id
        if output.tokens:
            self.trial_steps_left = max(0, self.trial_steps_left - 1)
        else:
            self.num_scored += len(output.logprobs)
