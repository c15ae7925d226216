"""One choice of a reply: its sequence's outputs, turned into a delta for each token."""

from array import array
from collections.abc import Iterator

from msgspec import Struct, field

from kvbaton.engine.scheduler.sequence import Counts, LogprobEntry
from kvbaton.server.api.generation.logprobs import LogprobTable
from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.api.generation.routed_experts import bytes_per_token
from kvbaton.server.protocol.messages import Output
from kvbaton.text.chat_parser import ChatParser, Part
from kvbaton.text.detokenizer import Detokenizer
from kvbaton.text.stop_strings import StopStrings

_MERGED_PART_CHARS = 4096  # each merge copies the part, so it must stay short
_NO_LOGPROBS = LogprobTable()  # shared, and never added to: most deltas have none, and a table is six arrays


class Delta(Struct, gc=False):
    """What a choice gains. A whole reply is the sum of its deltas."""

    parts: list[Part] = field(default_factory=list)
    logprobs: LogprobTable = _NO_LOGPROBS
    tokens: "array[int]" = field(default_factory=lambda: array("I"))
    draft_marks: list[bool] = field(default_factory=list)  # for each token, whether it was an accepted draft
    prompt_logprobs: LogprobTable | None = None  # from the token before the first that is scored, which has none
    routed_experts: bytearray = field(default_factory=bytearray)  # of the tokens that led to these
    finish_reason: str | None = None
    stop_string: str | None = None  # the one that ended it

    def extend(self, other: "Delta") -> None:
        for part in other.parts:
            self._add_part(part)
        if other.logprobs:
            self.logprobs = self.logprobs or LogprobTable()
            self.logprobs.extend(other.logprobs)
        self.tokens += other.tokens
        self.draft_marks += other.draft_marks
        self.prompt_logprobs = self.prompt_logprobs or other.prompt_logprobs
        self.routed_experts += other.routed_experts
        self.finish_reason = other.finish_reason
        self.stop_string = other.stop_string

    def _add_part(self, part: Part) -> None:
        """Runs of text are merged, since a part for each token would take many times the room of its characters."""
        last = self.parts[-1] if self.parts else None
        if last and last.kind == part.kind != "call" and len(last.text) < _MERGED_PART_CHARS:
            self.parts[-1] = Part(part.kind, last.text + part.text)
        else:
            self.parts.append(part)


class Choice:
    def __init__(self, request: GenerationRequest, index: int) -> None:
        self.index = index
        self.prompt, self.params, self._echo = request.choices[index]
        self.counts = Counts()
        self.num_generated = 0
        self.num_reasoning = 0  # of those
        self.num_cached = 0  # of the prompt, as of the first token
        self.finish_reason: str | None = None
        self._detokenizer = Detokenizer(
            request.tokenizer,
            continues_text=request.chat is None,
            skip_special_tokens=request.skip_special_tokens,
            markup=request.chat.markup if request.chat else None,
        )
        self._include_stop = request.include_stop
        self._stops = StopStrings(request.stop_strings, request.include_stop) if request.stop_strings else None
        self._chat_parser = ChatParser(request.chat) if request.chat else None
        self._prompt_logprobs = LogprobTable()
        self._num_echoed_chars = len(self._echo.text) if self._echo else 0
        self._expert_bytes = bytes_per_token(request.tokenizer.experts_shape)
        if self.params.prompt_logprobs is not None:
            self._add_prompt_logprob(None)

    def take(self, output: Output) -> Iterator[Delta]:
        """Stops at a stop string, so the rest of an accepted run leaves no trace."""
        self.counts.add(output.counts)
        for logprob in output.prompt_logprobs:
            self._add_prompt_logprob(logprob)
        prompt_is_done = output.tokens or output.finish_reason
        if prompt_is_done and not self.num_generated:
            self.num_cached = min(self.counts.cached_tokens, len(self.prompt) - 1)
            if self._echo or self._prompt_logprobs:
                logprobs, self._prompt_logprobs = self._prompt_logprobs, LogprobTable()
                parts = [Part("content", self._echo.text)] if self._echo else []
                yield Delta(parts=parts, prompt_logprobs=logprobs or None)
        if output.finish_reason and not output.tokens:  # an abort may leave text that was held back
            yield self._with_text(Delta(), None, output.finish_reason)
        num_accepted, experts_start = output.counts.accepted_tokens, 0
        for index, token in enumerate(output.tokens):
            num_later = len(output.tokens) - index - 1
            delta = self._add_token(
                token,
                logprob=output.logprobs[index] if output.logprobs else None,
                was_draft=index < num_accepted,
                finish_reason=None if num_later else output.finish_reason,
            )
            if output.routed_experts:
                experts_end = len(output.routed_experts) - num_later * self._expert_bytes
                delta.routed_experts += output.routed_experts[experts_start:experts_end]
                experts_start = experts_end
            if self.finish_reason:
                self.counts.accepted_tokens -= max(0, num_accepted - index - 1)  # now, since the last event has it
                yield delta
                return
            yield delta

    def _add_prompt_logprob(self, logprob: LogprobEntry | None) -> None:
        position = self.params.first_scored - 1 + len(self._prompt_logprobs)
        self._prompt_logprobs.append(self.prompt[position], logprob, self._echo.offsets[position] if self._echo else 0)

    def _add_token(self, token: int, logprob: LogprobEntry | None, was_draft: bool, finish_reason: str | None) -> Delta:
        self.num_generated += 1
        delta = Delta(tokens=array("I", [token]), draft_marks=[was_draft])
        if logprob:
            delta.logprobs = LogprobTable()
            delta.logprobs.append(token, logprob, self._num_echoed_chars + self._detokenizer.num_chars)
        is_left_out = finish_reason == "stop" and not self._include_stop
        return self._with_text(delta, None if is_left_out else token, finish_reason)

    def _with_text(self, delta: Delta, token: int | None, finish_reason: str | None) -> Delta:
        last = finish_reason is not None
        text = self._detokenizer.add(token, last)
        parts = self._split(text, last)
        for part in self._until_stop(self._stops, parts, last) if self._stops else parts:
            if part.text:
                delta.parts.append(part)
        if self._stops and self._stops.matched is not None:
            finish_reason, delta.stop_string = "stop", self._stops.matched
        elif finish_reason == "stop" and self._chat_parser and self._chat_parser.has_only_whole_calls:
            finish_reason = "tool_calls"
        self.finish_reason = delta.finish_reason = finish_reason
        return delta

    def _split(self, text: str, last: bool) -> list[Part]:
        parser = self._chat_parser
        if parser is None:
            return [Part("content", text)]
        was_reasoning = parser.in_reasoning
        parts = parser.feed(text, last)
        if was_reasoning or parser.in_reasoning:
            self.num_reasoning = min(self.num_reasoning + 1, self.num_generated)  # an abort adds no token
        return parts

    def _until_stop(self, stops: StopStrings, parts: list[Part], last: bool) -> Iterator[Part]:
        """Stop strings apply to the content alone: one must not lose the answer in the reasoning, or cut a call."""
        for part in parts:
            if part.kind != "content":
                yield Part("content", stops.flush())
                yield part
                continue
            yield Part("content", stops.add(part.text, may_stop=self.num_generated > self.params.min_tokens))
            if stops.matched is not None:
                return
        if last:
            yield Part("content", stops.flush())
