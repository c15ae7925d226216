"""`LLM` returns these classes, which have the shapes of vLLM's."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kvbaton.engine.models.routed_experts import ID_TYPE
from kvbaton.server.api.generation.choice import Choice, Delta
from kvbaton.server.api.generation.logprobs import TokenLogprob, by_token_id, whole_prompt
from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.messages import Output
from kvbaton.text.tokenizer import ModelTokenizer


@dataclass
class Logprob:
    logprob: float
    rank: int | None  # None for a sampled token that is not among the alternatives
    decoded_token: str


Logprobs = list[dict[int, Logprob] | None]  # for each token: itself and its alternatives, by id


@dataclass
class CompletionOutput:
    index: int
    seed: int  # a request with this seed and n=1 repeats this output
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: Logprobs | None
    finish_reason: str | None
    stop_reason: str | None  # the stop string that ended the output
    reasoning: str  # only a chat has reasoning and tool calls
    tool_calls: list[dict[str, str]]  # each has its `name`, and its `arguments` as JSON
    routed_experts: np.ndarray | None  # [all tokens but the last, layers, experts in each]


@dataclass
class RequestOutput:
    prompt: str | None  # if it was given as text
    prompt_token_ids: list[int]
    prompt_logprobs: Logprobs | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    seed: int
    weight_version: str
    system_fingerprint: str
    index: int = 0  # of the prompt, among those of its call
    error: str | None = None  # why the prompt has no answer


@dataclass
class ScoreOutput:
    token_ids: list[int]  # the continuation's
    logprobs: list[float]
    num_cached_tokens: int
    index: int = 0  # of the continuation, among those of its call
    error: str | None = None  # why it has no logprobs

    @property
    def total_logprob(self) -> float:
        return math.nan if self.error else sum(self.logprobs)


class Answer(NamedTuple):
    """Adds up the deltas of one choice."""

    choice: Choice
    total: Delta

    def take(self, output: Output) -> None:
        for delta in self.choice.take(output):
            self.total.extend(delta)


def to_logprobs(entries: list[TokenLogprob], count: int, tokenizer: ModelTokenizer) -> Logprobs:
    def convert(fields: dict[str, Any]) -> Logprob:
        return Logprob(fields["logprob"], fields["rank"] or None, fields["decoded_token"])

    rows = (by_token_id(entry, count, tokenizer) for entry in entries)
    return [None if row is None else {token: convert(fields) for token, fields in row.items()} for row in rows]


def _tool_calls(total: Delta) -> list[dict[str, str]]:
    calls: list[dict[str, str]] = []
    for part in total.parts:
        if part.kind == "call":
            calls.append({"name": part.text, "arguments": ""})
        elif part.kind == "arguments":
            calls[-1]["arguments"] += part.text
    return calls


def to_completion(request: GenerationRequest, index: int, total: Delta) -> CompletionOutput:
    """`total` is all the deltas of the request's `index`th choice, added up."""
    params = request.choices[index].params
    tokenizer = request.tokenizer
    experts = None
    if params.routed_experts and tokenizer.experts_shape:
        expert_ids = np.frombuffer(total.routed_experts, ID_TYPE).astype(np.int32)
        experts = expert_ids.reshape(-1, *tokenizer.experts_shape)
    logprobs = None
    cumulative_logprob = None
    if params.logprobs is not None:
        entries = list(total.logprobs)
        logprobs = to_logprobs(entries, params.logprobs, tokenizer)
        cumulative_logprob = sum(entry.logprob.value for entry in entries if entry.logprob)
    return CompletionOutput(
        index=index,
        seed=params.seed,
        text="".join(part.text for part in total.parts if part.kind == "content"),
        token_ids=total.tokens.tolist(),
        cumulative_logprob=cumulative_logprob,
        logprobs=logprobs,
        finish_reason=total.finish_reason,
        stop_reason=total.stop_string,
        reasoning="".join(part.text for part in total.parts if part.kind == "reasoning"),
        tool_calls=_tool_calls(total),
        routed_experts=experts,
    )


def to_reply(
    index: int,
    text: str | None,
    request: GenerationRequest,
    answers: list[Answer],
    weights: WeightGeneration,
) -> RequestOutput:
    first = request.choices[0]
    prompt_logprobs = None
    if first.params.prompt_logprobs is not None:
        entries = list(whole_prompt(first, answers[0].total.prompt_logprobs))
        prompt_logprobs = to_logprobs(entries, first.params.prompt_logprobs, request.tokenizer)
    return RequestOutput(
        prompt=text,
        prompt_token_ids=first.prompt,
        prompt_logprobs=prompt_logprobs,
        outputs=[to_completion(request, answer.choice.index, answer.total) for answer in answers],
        num_cached_tokens=min(answer.choice.num_cached for answer in answers),
        seed=request.seed,
        weight_version=weights.name,
        system_fingerprint=weights.system_fingerprint,
        index=index,
    )


def failed_reply(index: int, text: str | None, error: str, weights: WeightGeneration) -> RequestOutput:
    """Returns a reply with one empty output, so that a loop over `outputs[0]` gets past it."""
    empty = CompletionOutput(
        index=0,
        seed=0,
        text="",
        token_ids=[],
        cumulative_logprob=None,
        logprobs=None,
        finish_reason="error",
        stop_reason=None,
        reasoning="",
        tool_calls=[],
        routed_experts=None,
    )
    return RequestOutput(
        prompt=text,
        prompt_token_ids=[],
        prompt_logprobs=None,
        outputs=[empty],
        num_cached_tokens=0,
        seed=0,
        weight_version=weights.name,
        system_fingerprint=weights.system_fingerprint,
        index=index,
        error=error,
    )


def to_score(reply: RequestOutput, continuation: list[int]) -> ScoreOutput:
    """`reply` has logprobs for the end of its prompt, which is the continuation."""
    logprobs = []
    if not reply.error:
        rows = filter(None, reply.prompt_logprobs or ())
        logprobs = [row[token].logprob for row, token in zip(rows, continuation, strict=True)]
    return ScoreOutput(continuation, logprobs, reply.num_cached_tokens, reply.index, reply.error)
