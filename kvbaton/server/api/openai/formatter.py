"""Deltas as OpenAI's JSON. A whole reply is the sum of its stream."""

import time
import uuid
from typing import Any

from kvbaton.engine.sequence import Counts
from kvbaton.server.api.choice import Choice, Delta, Scored
from kvbaton.server.api.openai.prepare import Order
from kvbaton.text.chat_parser import Part

Json = dict[str, Any]


def usage(choices: list[Choice], n: int) -> Json:
    """A prompt counts once, and as cached only so far as none of its choices had to compute it."""
    prompt, generated = sum(len(choice.prompt) for choice in choices[::n]), sum(choice.generated for choice in choices)
    cached = sum(min(choice.cached for choice in choices[i : i + n]) for i in range(0, len(choices), n))
    counts = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
    return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


def stats(choices: list[Choice], seed: int, migrations: int) -> Json:
    total = Counts()
    for choice in choices:
        total.add(choice.counts)
    figures = {name: round(value, 2) for name, value in vars(total).items() if name != "cached_tokens"}
    return {"seed": seed, **figures, "migrations": migrations}


class Shape:
    def __init__(self, order: Order) -> None:
        self._order, self._model, self._chat = order, order.model, order.expected is not None
        self._id, self._created = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}", int(time.time())
        self._calls: dict[int, int] = {}  # how many each choice that has spoken has made

    def envelope(self, choices: list[Json]) -> Json:
        chat = "chat.completion.chunk" if self._order.request.stream else "chat.completion"
        kind = chat if self._chat else "text_completion"
        return {"id": self._id, "object": kind, "created": self._created, "model": self._model.name, "choices": choices}

    def choice(self, index: int, delta: Delta) -> Json:
        request = self._order.request
        out: Json = {"index": index}
        if self._chat:
            out["delta" if request.stream else "message"] = self._message(index, delta.parts)
        else:
            out["text"] = "".join(part.text for part in delta.parts)
        out["logprobs"] = None
        if self._order.choices[index][1].logprobs is not None:
            out["logprobs"] = (self._chat_logprobs if self._chat else self._text_logprobs)(delta.scored)
        out["finish_reason"] = delta.finish_reason
        if request.return_token_ids:
            out["token_ids"] = delta.tokens
        if request.return_draft_marks:
            out["draft_marks"] = delta.drafted
        return out

    def _message(self, index: int, parts: list[Part]) -> Json:
        stream, first = self._order.request.stream, index not in self._calls
        message: Json = {"role": "assistant", "content": ""} if first else {}
        calls: list[Json] = []
        self._calls.setdefault(index, 0)
        for kind, text in parts:
            if kind == "call":
                self._calls[index] += 1
                calls.append({"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": {"name": text}})
            if kind in ("call", "arguments"):
                calls = calls or [{"function": {}}]
                function = calls[-1]["function"]
                function["arguments"] = function.get("arguments", "") + text * (kind == "arguments")
                calls[-1] |= {"index": self._calls[index] - 1} if stream else {}
            else:
                message[kind] = message.get(kind, "") + text
        if "reasoning" in message:  # vLLM's name for it, and SGLang's
            message["reasoning_content"] = message["reasoning"]
        if calls:
            message["tool_calls"] = calls
        if not stream:
            message |= {"content": message["content"] or (None if calls else ""), "refusal": None}
        return message

    def _chat_logprobs(self, scored: list[Scored]) -> Json:
        def entry(token: int, value: float) -> Json:
            return {"token": self._model.label(token), "logprob": value, "bytes": list(self._model.piece(token))}

        content = [
            entry(token, logprob.value) | {"top_logprobs": [entry(*pair) for pair in logprob.top]}
            for token, logprob, _ in scored
            if logprob
        ]
        return {"content": content, "refusal": None}

    def _text_logprobs(self, scored: list[Scored]) -> Json:
        label = self._model.label
        return {
            "tokens": [label(token) for token, _, _ in scored],
            "token_logprobs": [logprob and logprob.value for _, logprob, _ in scored],
            "top_logprobs": [
                logprob and {label(id): value for id, value in [*logprob.top, (token, logprob.value)]}
                for token, logprob, _ in scored
            ],
            "text_offset": [offset for _, _, offset in scored],
        }
