"""SGLang's request bodies."""

from typing import Any, Literal

from pydantic import Field

from kvbaton.server.api.generation.schema import Alternatives, CheckedBody, Position, Rid, Salt, Token
from kvbaton.server.api.http.body import List


class GenerateRequest(CheckedBody):
    text: str | List[str] | None = None
    input_ids: List[Token] | List[List[Token]] | None = None
    sampling_params: dict[str, Any] = Field({})  # checked as a completion's fields, once they have those names
    rid: Rid | List[Rid] | None = None
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: Position | List[Position] = -1
    top_logprobs_num: Alternatives = 0
    return_text_in_logprobs: bool = False
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    return_routed_experts: bool = False
    routed_experts_start_len: Literal[0] = 0
    cache_salt: Salt = ""
    extra_key: Salt = ""

    @property
    def is_batch(self) -> bool:
        return isinstance(self.text, list) or bool(self.input_ids and isinstance(self.input_ids[0], list))
