"""Lets the tokens of very short steps travel together. It does no I/O.

A router on the worker's own cores takes time from the kernels whenever it wakes, and so does a local client.
"""

from kvbaton.server.protocol.messages import Output, Outputs, Peer
from kvbaton.server.worker.commands import Command, RunStep, Send

MAX_GAP_S = 0.016  # that holding may leave between a stream's messages. It is one frame of a screen


class OutputPacer:
    """Holds a step's outputs if the next step should end within MAX_GAP_S of the last message.

    A sequence's first and last tokens are never held, and no other message overtakes a held one.
    """

    def __init__(self) -> None:
        self._held: dict[Peer, Outputs] = {}
        self._streaming_ids: set[str] = set()  # of the sequences that had tokens in the last outputs that were sent
        self._last_sent = 0.0
        self._step_began = 0.0

    def pace(self, commands: list[Command], now: float) -> list[Command]:
        """Takes an event's commands, and returns those to carry out now."""
        sends = [command for command in commands if isinstance(command, Send)]
        outputs = {send.to: send.message for send in sends if isinstance(send.message, Outputs)}
        step = next((command for command in commands if isinstance(command, RunStep)), None)
        next_step_ends = now + (now - self._step_began)
        if step:
            self._step_began = now
        if not sends and now < self._last_sent + MAX_GAP_S:
            return commands

        only_decodes = step is not None and all(scheduled.samples for scheduled in step.plan.sequences)
        may_wait = only_decodes and next_step_ends < self._last_sent + MAX_GAP_S and len(outputs) == len(sends)
        if may_wait and all(self._is_routine(output) for each in outputs.values() for output in each.outputs):
            for router, message in outputs.items():
                self._held.setdefault(router, Outputs([])).outputs += message.outputs
            return [command for command in commands if not isinstance(command, Send)]

        held: list[Command] = [Send(router, message) for router, message in self._held.items()]
        self._held = {}
        if outputs:
            self._streaming_ids = {output.id for each in outputs.values() for output in each.outputs if output.tokens}
            self._last_sent = now
        return held + commands

    def _is_routine(self, output: Output) -> bool:
        return output.id in self._streaming_ids and not (output.finish_reason or output.returned)
