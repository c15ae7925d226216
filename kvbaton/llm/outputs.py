"""What `LLM` returns, in vLLM's shapes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kvbaton.engine.models.routed_experts import ID_TYPE
from kvbaton.server.api.generation.choice import Delta
from kvbaton.server.api.generation.logprobs import TokenLogprob, by_token_id
from kvbaton.server.api.generation.request import GenerationRequest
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
    seed: int  # which repeats this output, as the only one of a request
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: Logprobs | None
    finish_reason: str | None
    stop_reason: str | None  # the stop string that ended it
    reasoning: str  # of a chat, as are the calls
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


@dataclass
class ScoreOutput:
    token_ids: list[int]  # the continuation's
    logprobs: list[float]
    num_cached_tokens: int

    @property
    def total_logprob(self) -> float:
        return sum(self.logprobs)


def to_logprobs(entries: list[TokenLogprob], count: int, tokenizer: ModelTokenizer) -> Logprobs:
    def convert(fields: dict[str, Any]) -> Logprob:
        return Logprob(fields["logprob"], fields["rank"] or None, fields["decoded_token"])

    rows = (by_token_id(entry, count, tokenizer) for entry in entries)
    return [None if row is None else {token: convert(fields) for token, fields in row.items()} for row in rows]


def to_completion(request: GenerationRequest, index: int, total: Delta) -> CompletionOutput:
    params, tokenizer, entries = request.choices[index].params, request.tokenizer, list(total.logprobs)
    calls: list[dict[str, str]] = []
    for kind, text in total.parts:
        if kind == "call":
            calls.append({"name": text, "arguments": ""})
        elif kind == "arguments":
            calls[-1]["arguments"] += text
    experts = None
    if params.routed_experts and tokenizer.experts_shape:
        experts = np.frombuffer(total.routed_experts, ID_TYPE).astype(np.int32).reshape(-1, *tokenizer.experts_shape)
    summed = sum(entry.logprob.value for entry in entries if entry.logprob)
    return CompletionOutput(
        index=index,
        seed=params.seed,
        text="".join(text for kind, text in total.parts if kind == "content"),
        token_ids=total.tokens.tolist(),
        cumulative_logprob=None if params.logprobs is None else summed,
        logprobs=None if params.logprobs is None else to_logprobs(entries, params.logprobs, tokenizer),
        finish_reason=total.finish_reason,
        stop_reason=total.stop_string,
        reasoning="".join(text for kind, text in total.parts if kind == "reasoning"),
        tool_calls=calls,
        routed_experts=experts,
    )
