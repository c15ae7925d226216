"""Writes deltas as `/generate`'s JSON. As in SGLang, each event has all of its choice so far."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from kvbaton.server.api.generation.choice import Delta
from kvbaton.server.api.generation.generation import Generation
from kvbaton.server.api.generation.logprobs import LogprobTable
from kvbaton.server.api.generation.routed_experts import encode_experts
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.http.json_object import Json
from kvbaton.server.api.http.lazy_json import GrowingJson, LazyString, encode_lazily
from kvbaton.server.api.http.sse import END_OF_STREAM, KEEP_ALIVE_COMMENT, data_event, end_with_error
from kvbaton.server.api.sglang.schema import GenerateRequest

# This limits the JSON that a stream keeps for the next events of its unfinished choices.
MAX_REPEATED_BYTES = 256 << 20


def _text(delta: Delta) -> str:
    return "".join(part.text for part in delta.parts)


class _StreamedChoice:
    """Keeps what each event of a choice repeats as JSON, so that every token is encoded only once."""

    def __init__(self) -> None:
        self.total = Delta()
        self.text = GrowingJson()
        self.arrays: defaultdict[str, GrowingJson] = defaultdict(GrowingJson)  # by field

    @property
    def num_bytes(self) -> int:
        return self.text.num_bytes + sum(array.num_bytes for array in self.arrays.values())


class GenerateFormatter:
    def __init__(self, generation: Generation, body: GenerateRequest) -> None:
        self._generation = generation
        self._body = body
        self._is_list = body.is_batch or len(generation.request.choices) > 1
        # A choice's entry is dropped when the choice finishes.
        self._streamed: defaultdict[int, _StreamedChoice] = defaultdict(_StreamedChoice)
        # A prompt's logprobs wait here for the first token.
        self._unsent: defaultdict[int, Delta] = defaultdict(Delta)
        self._repeated_bytes = 0

    def whole(self, totals: list[Delta]) -> Iterator[bytes]:
        stats = self._generation.stats()
        if self._is_list:
            yield b"["
        for index, total in enumerate(totals):
            if index:
                yield b","
            choice = self._choice(index, total, _text(total), self._arrays(total), stats)
            yield from encode_lazily(choice)
        if self._is_list:
            yield b"]"

    def events(self, index: int, delta: Delta) -> Iterator[bytes]:
        self._unsent[index].extend(delta)
        if delta.tokens or delta.finish_reason:
            yield from self._event(index, self._unsent.pop(index))
        if self._generation.finished:
            yield END_OF_STREAM

    def _event(self, index: int, new: Delta) -> Iterator[bytes]:
        streamed = self._streamed[index]
        # The total leaves out the text and the logprobs, which are kept only as JSON.
        streamed.total.extend(replace(new, parts=[], logprobs=LogprobTable(), prompt_logprobs=None))
        text = streamed.text.with_text(_text(new))
        arrays = self._arrays(new)
        for name, new_items in arrays.items():
            arrays[name] = streamed.arrays[name].with_items(new_items)
        stats = self._generation.stats() if self._generation.finished else None
        # `streamed` grows while the event is written, so its size is counted again afterwards.
        self._repeated_bytes -= streamed.num_bytes
        yield from data_event(self._choice(index, streamed.total, text, arrays, stats))
        if new.finish_reason:
            del self._streamed[index]
            return
        self._repeated_bytes += streamed.num_bytes
        if self._repeated_bytes > MAX_REPEATED_BYTES:
            message = (
                f"may repeat at most {MAX_REPEATED_BYTES} bytes in the events of its choices; "
                "ask for fewer logprobs, or for a whole reply"
            )
            raise ApiError(400, message, "stream")

    def keep_alive(self) -> bytes:
        return KEEP_ALIVE_COMMENT

    def error_events(self, error: ApiError) -> bytes:
        return end_with_error(error)

    def _choice(
        self,
        index: int,
        total: Delta,
        text: str | LazyString,
        arrays: Json,
        stats: Json | None,
    ) -> Json:
        generation = self._generation
        choice = generation.choice(index)
        output_ids = arrays.pop("output_ids")
        meta: Json = {
            "id": generation.prompt_id(index),
            "finish_reason": self._finish_reason(index, total),
            "prompt_tokens": len(choice.prompt),
            "completion_tokens": len(total.tokens),
            "cached_tokens": choice.num_cached,
            "seed": choice.params.seed,
            "weight_version": generation.weights.name,
            "system_fingerprint": generation.weights.system_fingerprint,
            **arrays,
        }
        if self._body.return_routed_experts and total.finish_reason:
            meta["routed_experts"] = encode_experts(total.routed_experts)
        if stats:
            meta["stats"] = stats
        return {"text": text, "output_ids": output_ids, "meta_info": meta, "index": index}

    def _finish_reason(self, index: int, total: Delta) -> Json | None:
        match total.finish_reason:
            case "stop":
                return {"type": "stop", "matched": total.stop_string or total.tokens[-1]}
            case "length":
                return {"type": "length", "length": len(total.tokens)}
            case "abort":
                return {"type": "abort", "message": self._generation.abort_reason(index)}
        return None

    def _arrays(self, delta: Delta) -> Json:
        """Returns an iterator over the delta's items for each field that is an array."""
        arrays: Json = {"output_ids": iter(delta.tokens)}
        if self._body.return_logprob:
            arrays |= self._logprobs("input", delta.prompt_logprobs or LogprobTable())
            arrays |= self._logprobs("output", delta.logprobs)
        return arrays

    def _logprobs(self, side: str, table: LogprobTable) -> Json:
        tokenizer = self._generation.request.tokenizer

        def triple(token: int, value: float | None) -> tuple[float | None, int, str | None]:
            """Returns a logprob as SGLang writes it: the value, the token's id, and its text."""
            text = tokenizer.token_label(token) if self._body.return_text_in_logprobs else None
            return value, token, text

        def own_logprobs() -> Iterator[object]:
            for token, logprob, _ in table:
                yield triple(token, logprob.value if logprob else None)

        def top_logprobs() -> Iterator[object]:
            for _, logprob, _ in table:
                yield [triple(token, value) for token, value in logprob.top] if logprob else None

        arrays = {f"{side}_token_logprobs": own_logprobs()}
        if self._body.top_logprobs_num:
            arrays[f"{side}_top_logprobs"] = top_logprobs()
        return arrays
