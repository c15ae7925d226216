"""Declares the body of SGLang's `/generate`."""

from typing import Literal

from pydantic import Field

from kvbaton.server.api.generation.schema import (
    CheckedBody,
    LogprobsMode,
    NumTopLogprobs,
    Position,
    RequestId,
    Salt,
    TokenId,
)
from kvbaton.server.api.http.body import List
from kvbaton.server.api.http.json_object import Json


class GenerateRequest(CheckedBody):
    text: str | List[str] | None = None
    input_ids: List[TokenId] | List[List[TokenId]] | None = None
    sampling_params: Json = Field({})  # checked after translation, as a completion's fields
    rid: RequestId | List[RequestId] | None = None
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: Position | List[Position] = -1
    top_logprobs_num: NumTopLogprobs = 0
    return_text_in_logprobs: bool = False
    logprobs_mode: LogprobsMode = "raw_logprobs"
    return_routed_experts: bool = False
    routed_experts_start_len: Literal[0] = 0
    cache_salt: Salt = ""
    extra_key: Salt = ""

    @property
    def is_batch(self) -> bool:
        if isinstance(self.text, list):
            return True
        return bool(self.input_ids and isinstance(self.input_ids[0], list))
