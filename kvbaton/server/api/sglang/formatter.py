"""Deltas as `/generate`'s JSON. Each event of a stream has all of its choice so far, as SGLang's do."""

from collections.abc import Iterator
from typing import Any

from kvbaton.server.api.choice import Delta
from kvbaton.server.api.errors import ApiError
from kvbaton.server.api.generation import Generation
from kvbaton.server.api.lazy_json import data_event, encode_lazily
from kvbaton.server.api.logprobs import LogprobTable
from kvbaton.server.api.openai.formatter import END_OF_STREAM, KEEP_ALIVE
from kvbaton.server.api.routed_experts import encode_experts
from kvbaton.server.api.sglang.schema import GenerateRequest

Json = dict[str, Any]


class GenerateFormatter:
    def __init__(self, generation: Generation, body: GenerateRequest) -> None:
        self._generation = generation
        self._body = body
        self._totals = [Delta() for _ in generation.request.choices]
        self._is_list = body.is_batch or len(self._totals) > 1

    def whole(self, totals: list[Delta]) -> Iterator[bytes]:
        stats = self._generation.stats()
        yield b"[" * self._is_list
        for index, total in enumerate(totals):
            yield b"," * bool(index)
            yield from encode_lazily(self._choice(index, total, stats))
        yield b"]" * self._is_list

    def events(self, index: int, delta: Delta) -> Iterator[bytes]:
        self._totals[index].extend(delta)
        if delta.tokens or delta.finish_reason:
            stats = self._generation.stats() if self._generation.finished else None
            yield from data_event(self._choice(index, self._totals[index], stats))
        if self._generation.finished:
            yield END_OF_STREAM

    def keep_alive(self) -> bytes:
        return KEEP_ALIVE

    def error_events(self, error: ApiError) -> bytes:
        return b"".join(data_event(error.openai_body())) + END_OF_STREAM

    def _choice(self, index: int, total: Delta, stats: Json | None) -> Json:
        generation, choice = self._generation, self._generation.choice(index)
        meta: Json = {
            "id": generation.prompt_id(index),
            "finish_reason": self._finish_reason(index, total),
            "prompt_tokens": len(choice.prompt),
            "completion_tokens": len(total.tokens),
            "cached_tokens": choice.num_cached,
            "weight_version": generation.weights.name,
            "system_fingerprint": generation.weights.system_fingerprint,
        }
        if self._body.return_logprob:
            meta |= self._logprobs("input", total.prompt_logprobs or LogprobTable())
            meta |= self._logprobs("output", total.logprobs)
        if self._body.return_routed_experts and total.finish_reason:
            meta["routed_experts"] = encode_experts(total.routed_experts)
        if stats:
            meta["stats"] = stats
        text = "".join(part.text for part in total.parts)
        return {"text": text, "output_ids": total.tokens.tolist(), "meta_info": meta, "index": index}

    def _finish_reason(self, index: int, total: Delta) -> Json | None:
        match total.finish_reason:
            case "stop":
                return {"type": "stop", "matched": total.stop_string or total.tokens[-1]}
            case "length":
                return {"type": "length", "length": len(total.tokens)}
            case "abort":
                return {"type": "abort", "message": self._generation.abort_reason(index)}
        return None

    def _logprobs(self, side: str, table: LogprobTable) -> Json:
        tokenizer = self._generation.request.tokenizer

        def triple(token: int, value: float | None) -> tuple[float | None, int, str | None]:
            return value, token, tokenizer.token_label(token) if self._body.return_text_in_logprobs else None

        own = (triple(token, logprob.value if logprob else None) for token, logprob, _ in table)
        top = ([triple(*pair) for pair in logprob.top] if logprob else None for _, logprob, _ in table)
        return {f"{side}_token_logprobs": own} | ({f"{side}_top_logprobs": top} if self._body.top_logprobs_num else {})
