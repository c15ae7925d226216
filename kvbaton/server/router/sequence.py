"""A sequence as the router knows it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvbaton.engine.options import MAX_DRAFT_DEPTH
from kvbaton.engine.sequence import SamplingParams
from kvbaton.server.protocol.messages import Output
from kvbaton.server.router.placement import RemoteWorker


@dataclass(eq=False)
class RoutedSequence:
    """Its tokens and parameters are all there is to know, so any worker can take it over."""

    tokens: list[int]  # the prompt, then what has been generated
    params: SamplingParams
    salt: str
    deliver: Callable[[Output], None]  # gets every step's output once, in order
    group: str = ""  # the same for all the choices of a request
    prompt_length: int = field(init=False)
    num_scored: int = 0
    recompute_below: int = 0
    num_migrations: int = 0
    num_worker_deaths: int = 0
    trial_steps_left: int = 0  # above 0, it is a suspect in a worker's death
    last_decode_id: str | None = None
    last_prefill_id: str | None = None  # that has sent it pages
    # Of the present attempt. Each has a new id, so that an earlier worker's late outputs are ignored.
    id: str = ""
    next_serial: int = 0
    decode: RemoteWorker | None = None
    prefill: RemoteWorker | None = None  # until the first token

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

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
        self.last_prefill_id = output.prefill_id or self.last_prefill_id
        if output.tokens:
            self.trial_steps_left = max(0, self.trial_steps_left - 1)
        else:
            self.num_scored += len(output.logprobs)
