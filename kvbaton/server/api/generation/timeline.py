"""Measures where a request's time goes."""

from collections import Counter
from typing import NamedTuple

from kvbaton.server.protocol.messages import Output


class Phases(NamedTuple):
    """Holds each phase's seconds. All are on the router's clock, and add up to the request's time."""

    prepare: float  # reading and tokenising the body, and compiling a grammar
    queue: float  # waiting for a worker's attention
    prefill: float  # the rest of the wait for the first token, with any transfer
    decode: float  # from the first token to the last token of any choice
    send: float  # from the last token to the end of the reply


class Timeline:
    """Notes the moments of one request, by `time.monotonic`."""

    def __init__(self, arrived: float) -> None:
        self.arrived = arrived
        self.submitted: float | None = None
        self._first_token: float | None = None
        self._last_token = 0.0
        # Until the first token, this adds up the queue time that workers report for each sequence.
        self._queued_us: Counter[str] = Counter()
        self._queue_s = 0.0  # of the sequence that had the first token

    @property
    def decode_s(self) -> float:
        return 0.0 if self._first_token is None else self._last_token - self._first_token

    def on_output(self, output: Output, now: float) -> None:
        has_result = bool(output.tokens or output.finish_reason)
        if self._first_token is None:
            self._queued_us[output.id] += round(1000 * output.counts.queue_ms)
            if has_result:
                self._first_token = now
                self._queue_s = self._queued_us[output.id] / 1e6
        if has_result:
            self._last_token = now

    def phases(self, now: float) -> Phases:
        """Returns the phases. If a request ends early, the phase that it was in lasts until `now`."""
        submitted = now if self.submitted is None else self.submitted
        first_token = now if self._first_token is None else self._first_token
        queue = min(self._queue_s, first_token - submitted)
        return Phases(
            prepare=submitted - self.arrived,
            queue=queue,
            prefill=first_token - submitted - queue,
            decode=self.decode_s,
            send=now - first_token - self.decode_s,
        )
