"""Turns the outputs of one choice's sequence into a delta for each token."""

from array import array
from collections.abc import Iterable, Iterator

from msgspec import Struct, field

from kvbaton.engine.scheduler.sequence import Counts, LogprobEntry
from kvbaton.server.api.generation.logprobs import LogprobTable
from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.api.generation.routed_experts import bytes_per_token
from kvbaton.server.protocol.messages import Output
from kvbaton.text.chat_parser import ChatParser, Part
from kvbaton.text.detokenizer import Detokenizer
from kvbaton.text.stop_strings import StopStrings

_MERGED_PART_CHARS = 4096  # each merge copies the part, so a part must stay short
# Most deltas have no logprobs, and a table is six arrays. So they share one, which never grows.
_NO_LOGPROBS = LogprobTable()


class Delta(Struct, gc=False):
    """Holds what is new in a choice. A whole choice is the sum of its deltas."""

    parts: list[Part] = field(default_factory=list)
    logprobs: LogprobTable = _NO_LOGPROBS
    tokens: "array[int]" = field(default_factory=lambda: array("I"))
    # For each token, this says whether it was an accepted draft.
    draft_marks: list[bool] = field(default_factory=list)
    # The table starts one token before the first scored token. That entry has no logprob.
    prompt_logprobs: LogprobTable | None = None
    # These are the experts of the input tokens from which `tokens` were predicted.
    routed_experts: bytearray = field(default_factory=bytearray)
    finish_reason: str | None = None
    stop_string: str | None = None  # the one that ended the choice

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
        """Merges runs of text, since a part takes many times the memory of a token's characters."""
        if self.parts and part.kind != "call":
            last = self.parts[-1]
            if last.kind == part.kind and len(last.text) < _MERGED_PART_CHARS:
                self.parts[-1] = Part(part.kind, last.text + part.text)
                return
        self.parts.append(part)


def count_not_computed(prompt_length: int, computed_spans: Iterable[tuple[int, int]]) -> int:
    """Counts a prompt's tokens that are in none of the spans, which may overlap, as after a retraction.

    The last token is always computed, since its logits give the first new one.
    """
    num_cacheable = prompt_length - 1
    count = 0
    position = 0  # all before it is accounted for
    for start, stop in sorted(computed_spans):
        count += max(0, min(start, num_cacheable) - position)
        position = max(position, stop)
    return count + max(0, num_cacheable - position)


class Choice:
    """Detokenizes one choice, splits it into reasoning, content and calls, and applies stop strings."""

    def __init__(self, request: GenerationRequest, index: int) -> None:
        self.index = index
        self.prompt = request.choices[index].prompt
        self.params = request.choices[index].params
        self.counts = Counts()
        self.num_generated = 0
        self.num_reasoning = 0  # among the generated tokens
        # A prompt was not cached just because its request ended before anything was computed.
        self.has_run_prompt = False
        self.num_cached = 0  # of the prompt's tokens, which no worker computed for this choice
        self.finish_reason: str | None = None
        self._echo = request.choices[index].echo
        self._detokenizer = Detokenizer(
            request.tokenizer,
            continues_text=request.chat is None,
            skip_special_tokens=request.skip_special_tokens,
            markup=request.chat.markup if request.chat else None,
        )
        self._include_stop = request.include_stop
        self._stops: StopStrings | None = None
        if request.stop_strings:
            self._stops = StopStrings(request.stop_strings, request.include_stop)
        self._chat_parser = ChatParser(request.chat) if request.chat else None
        self._prompt_logprobs = LogprobTable()
        self._num_echoed_chars = len(self._echo.text) if self._echo else 0
        self._expert_bytes_per_token = bytes_per_token(request.tokenizer.experts_shape)
        if self.params.prompt_logprobs is not None:
            self._add_prompt_logprob(None)

    def take(self, output: Output) -> Iterator[Delta]:
        """Yields an output's deltas. Accepted drafts that follow a stop string leave no trace."""
        self.counts.add(output.counts)
        for logprob in output.prompt_logprobs:
            self._add_prompt_logprob(logprob)
        if output.counts.computed_spans or not self.num_generated:
            self._count_cached(output)
        prompt_is_done = output.tokens or output.finish_reason
        if prompt_is_done and not self.num_generated:
            yield from self._finish_prompt()
        if output.finish_reason and not output.tokens:
            # An abort may leave text that was held back.
            yield self._with_text(Delta(), None, output.finish_reason)
        num_accepted = output.counts.accepted_tokens
        experts_start = 0
        for index, token in enumerate(output.tokens):
            num_later = len(output.tokens) - index - 1
            delta = self._add_token(
                token,
                logprob=output.logprobs[index] if output.logprobs else None,
                was_draft=index < num_accepted,
                finish_reason=None if num_later else output.finish_reason,
            )
            if output.routed_experts:
                # They are counted from the end, since the first token also has the prompt's.
                experts_end = len(output.routed_experts) - num_later * self._expert_bytes_per_token
                delta.routed_experts += output.routed_experts[experts_start:experts_end]
                experts_start = experts_end
            if self.finish_reason:
                # The last event reports this count, so it is corrected before the delta goes out.
                self.counts.accepted_tokens -= max(0, num_accepted - index - 1)
                yield delta
                return
            yield delta

    def _count_cached(self, output: Output) -> None:
        was_scored = output.finish_reason == "length" and len(self._prompt_logprobs) > 1
        if output.tokens or was_scored:
            self.has_run_prompt = True
        if self.has_run_prompt:
            self.num_cached = count_not_computed(len(self.prompt), self.counts.computed_spans)

    def _finish_prompt(self) -> Iterator[Delta]:
        """Yields the delta with the prompt's echo and logprobs, if the request asked for either."""
        if self._echo or self._prompt_logprobs:
            logprobs = self._prompt_logprobs
            self._prompt_logprobs = LogprobTable()
            parts = [Part("content", self._echo.text)] if self._echo else []
            yield Delta(parts=parts, prompt_logprobs=logprobs or None)

    def _add_prompt_logprob(self, logprob: LogprobEntry | None) -> None:
        position = self.params.first_scored - 1 + len(self._prompt_logprobs)
        text_offset = self._echo.offsets[position] if self._echo else 0
        self._prompt_logprobs.append(self.prompt[position], logprob, text_offset)

    def _add_token(
        self,
        token: int,
        logprob: LogprobEntry | None,
        was_draft: bool,
        finish_reason: str | None,
    ) -> Delta:
        self.num_generated += 1
        delta = Delta(tokens=array("I", [token]), draft_marks=[was_draft])
        if logprob:
            text_offset = self._num_echoed_chars + self._detokenizer.num_chars
            delta.logprobs = LogprobTable()
            delta.logprobs.append(token, logprob, text_offset)
        is_hidden_stop_token = finish_reason == "stop" and not self._include_stop
        return self._with_text(delta, None if is_hidden_stop_token else token, finish_reason)

    def _with_text(self, delta: Delta, token: int | None, finish_reason: str | None) -> Delta:
        """Gives the delta the text that this token completes, and the reason if the choice ends."""
        is_last = finish_reason is not None
        text = self._detokenizer.add(token, is_last)
        parts: Iterable[Part] = self._split(text, is_last)
        if self._stops:
            parts = self._until_stop(self._stops, parts, is_last)
        for part in parts:
            if part.text:
                delta.parts.append(part)
        if self._stops and self._stops.matched is not None:
            finish_reason = "stop"
            delta.stop_string = self._stops.matched
        elif finish_reason == "stop" and self._chat_parser and self._chat_parser.has_only_whole_calls:
            finish_reason = "tool_calls"
        self.finish_reason = finish_reason
        delta.finish_reason = finish_reason
        return delta

    def _split(self, text: str, is_last: bool) -> list[Part]:
        parser = self._chat_parser
        if parser is None:
            return [Part("content", text)]
        was_reasoning = parser.in_reasoning
        parts = parser.feed(text, is_last)
        if was_reasoning or parser.in_reasoning:
            # The limit is for an abort, which comes here without a token.
            self.num_reasoning = min(self.num_reasoning + 1, self.num_generated)
        return parts

    def _until_stop(
        self,
        stops: StopStrings,
        parts: Iterable[Part],
        is_last: bool,
    ) -> Iterator[Part]:
        """Applies stop strings to the content alone.

        A match in the reasoning would lose the answer, and a match in a call would cut the call.
        """
        may_stop = self.num_generated > self.params.min_tokens
        for part in parts:
            if part.kind != "content":
                yield Part("content", stops.flush())
                yield part
                continue
            yield Part("content", stops.add(part.text, may_stop=may_stop))
            if stops.matched is not None:
                return
        if is_last:
            yield Part("content", stops.flush())
