"""One choice of a reply: its sequence's outputs, turned into a delta for each token."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kvbaton.engine.sequence import Counts, Logprob
from kvbaton.server.api.request import GenerationRequest
from kvbaton.server.protocol.messages import Output
from kvbaton.text.chat_parser import ChatParser, Part
from kvbaton.text.detokenizer import Detokenizer


class TokenLogprob(NamedTuple):
    token: int
    logprob: Logprob | None  # the first token of a prompt has none
    text_offset: int


@dataclass
class Delta:
    """What a choice gains. A whole reply is the sum of its deltas."""

    parts: list[Part] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    draft_marks: list[bool] = field(default_factory=list)  # for each token, whether it was an accepted draft
    finish_reason: str | None = None

    def extend(self, other: "Delta") -> None:
        self.parts += other.parts
        self.logprobs += other.logprobs
        self.tokens += other.tokens
        self.draft_marks += other.draft_marks
        self.finish_reason = other.finish_reason


class Choice:
    def __init__(self, request: GenerationRequest, index: int) -> None:
        self.index = index
        self.prompt, self.params = request.choices[index]
        self.counts = Counts()
        self.num_generated = 0
        self.num_cached = 0  # of the prompt, as of the first token
        self.finish_reason: str | None = None
        self._request = request
        self._detokenizer = Detokenizer(
            request.tokenizer,
            stop_strings=request.stop_strings,
            continues_text=request.chat is None,
            skip_special_tokens=request.skip_special_tokens,
        )
        self._chat_parser = ChatParser(request.chat) if request.chat else None
        self._prompt_logprobs: list[Logprob | None] = [None]
        self._num_echoed_chars = 0

    def take(self, output: Output) -> Iterator[Delta]:
        """Stops at a stop string, so the rest of an accepted run leaves no trace."""
        self.counts.add(output.counts)
        if not output.tokens:
            self._prompt_logprobs += output.logprobs
        prompt_is_done = output.tokens or output.finish_reason
        if prompt_is_done and not self.num_generated:
            self.num_cached = min(self.counts.cached_tokens, len(self.prompt) - 1)
            if self._request.echo:
                yield self._echo()
        if output.finish_reason and not output.tokens:
            self.finish_reason = output.finish_reason
            yield Delta(finish_reason=output.finish_reason)
        num_accepted = output.counts.accepted_tokens
        for index, token in enumerate(output.tokens):
            is_last = index == len(output.tokens) - 1
            yield self._add_token(
                token,
                logprob=output.logprobs[index] if output.logprobs else None,
                was_draft=index < num_accepted,
                finish_reason=output.finish_reason if is_last else None,
            )
            if self.finish_reason:
                self.counts.accepted_tokens -= max(0, num_accepted - index - 1)
                return

    def _echo(self) -> Delta:
        detokenizer = Detokenizer(self._request.tokenizer, continues_text=False, skip_special_tokens=False)
        pieces, offsets = [], []
        for count, token in enumerate(self.prompt, 1):
            offsets.append(detokenizer.num_chars)
            pieces.append(detokenizer.add(token, last=count == len(self.prompt)))
        self._num_echoed_chars = detokenizer.num_chars
        delta = Delta(parts=[Part("content", "".join(pieces))])
        if self.params.prompt_logprobs:
            delta.logprobs = list(map(TokenLogprob, self.prompt, self._prompt_logprobs, offsets))
        return delta

    def _add_token(self, token: int, logprob: Logprob | None, was_draft: bool, finish_reason: str | None) -> Delta:
        self.num_generated += 1
        delta = Delta(tokens=[token], draft_marks=[was_draft])
        if logprob:
            delta.logprobs = [TokenLogprob(token, logprob, self._num_echoed_chars + self._detokenizer.num_chars)]
        text = self._detokenizer.add(
            None if finish_reason == "stop" else token,  # a stop token is left out of the text
            may_stop=self.num_generated > self.params.min_tokens,
            last=finish_reason is not None,
        )
        if self._detokenizer.stopped:
            finish_reason = "stop"
        if self._chat_parser:
            delta.parts = self._chat_parser.feed(text, last=finish_reason is not None)
            if finish_reason == "stop" and self._chat_parser.num_calls:
                finish_reason = "tool_calls"
        elif text:
            delta.parts = [Part("content", text)]
        self.finish_reason = delta.finish_reason = finish_reason
        return delta
