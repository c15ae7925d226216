"""One choice of a reply: a job's outputs, turned into a delta for each token."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kvbaton.engine.sequence import Counts, Logprob
from kvbaton.server.api.openai.prepare import Order
from kvbaton.server.protocol.messages import Output
from kvbaton.text.chat_parser import Part, Splitter
from kvbaton.text.detokenizer import TextStream


class Scored(NamedTuple):
    token: int
    logprob: Logprob | None  # the first token of a prompt has none
    offset: int  # into the choice's text


@dataclass
class Delta:
    parts: list[Part] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    drafted: list[bool] = field(default_factory=list)
    finish_reason: str | None = None

    def extend(self, other: "Delta") -> None:
        self.parts += other.parts
        self.scored += other.scored
        self.tokens += other.tokens
        self.drafted += other.drafted
        self.finish_reason = other.finish_reason


class Choice:
    def __init__(self, order: Order, index: int) -> None:
        self.order, self.index = order, index
        self.prompt, self.params = order.choices[index]
        self.counts, self.generated, self.cached = Counts(), 0, 0
        self.finish_reason: str | None = None
        self._stream = TextStream(order.model, order.stops, not order.expected, order.request.skip_special_tokens)
        self._splitter = Splitter(order.expected) if order.expected else None
        self._prompt_logprobs: list[Logprob | None] = [None]
        self._echoed = 0  # characters

    def take(self, output: Output) -> Iterator[Delta]:
        """Stops at a stop string, so the rest of an accepted run leaves no trace."""
        self.counts.add(output.counts)
        if not output.tokens:
            self._prompt_logprobs += output.logprobs
        if not self.generated and (output.tokens or output.finish_reason):
            self.cached = min(self.counts.cached_tokens, len(self.prompt) - 1)
            if self.order.echo:
                yield self._echo()
        if output.finish_reason and not output.tokens:
            self.finish_reason = output.finish_reason
            yield Delta(finish_reason=output.finish_reason)
        for number, token in enumerate(output.tokens):
            reason = output.finish_reason if number == len(output.tokens) - 1 else None
            logprob = output.logprobs[number] if output.logprobs else None
            yield self._token(token, logprob, number < output.counts.accepted_tokens, reason)
            if self.finish_reason:
                self.counts.accepted_tokens -= max(0, output.counts.accepted_tokens - number - 1)
                return

    def _echo(self) -> Delta:
        stream, text, offsets = TextStream(self.order.model, [], False, skip_special=False), [], []
        for number, token in enumerate(self.prompt, 1):
            offsets.append(stream.length)
            text.append(stream.add(token, last=number == len(self.prompt)))
        self._echoed = stream.length
        scored = map(Scored, self.prompt, self._prompt_logprobs, offsets) if self.params.prompt_logprobs else ()
        return Delta([Part("content", "".join(text))], list(scored))

    def _token(self, token: int, logprob: Logprob | None, drafted: bool, reason: str | None) -> Delta:
        self.generated += 1
        scored = [Scored(token, logprob, self._echoed + self._stream.length)] if logprob else []
        may_stop = self.generated > self.params.min_tokens
        text = self._stream.add(None if reason == "stop" else token, may_stop, last=reason is not None)
        reason = "stop" if self._stream.stopped else reason
        parts = (
            self._splitter.feed(text, reason is not None) if self._splitter else [Part("content", text)] * bool(text)
        )
        self.finish_reason = "tool_calls" if reason == "stop" and self._splitter and self._splitter.calls else reason
        return Delta(parts, scored, [token], [drafted], self.finish_reason)
