"""The sampling parameters that `LLM` takes, under vLLM's names."""

from dataclasses import dataclass, fields
from typing import Any


@dataclass(init=False)
class SamplingParams:
    """Each parameter is the HTTP field of that name, with its limits. One that is left out has HTTP's default.

    Any other keyword of vLLM's is treated as it is over HTTP: it is honoured, or refused if it would change the answer.
    """

    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    thinking_token_budget: int | None = None  # for `chat`
    structured_outputs: dict[str, Any] | None = None
    logprobs: int | None = None  # alternatives for each token, in `chat` too
    logprobs_mode: str | None = None
    prompt_logprobs: int | None = None
    logprob_start_len: int | None = None
    return_routed_experts: bool | None = None
    cache_salt: str | None = None
    priority: int | None = None
    other_fields: dict[str, Any] | None = None  # the keywords that are not named above

    def __init__(self, **given: Any) -> None:
        named = {field.name for field in fields(self)}
        for name in named:
            setattr(self, name, given.get(name))
        others = {name: value for name, value in given.items() if name not in named}
        if self.other_fields:  # `dataclasses.replace` passes on the earlier ones under this name
            others = self.other_fields | others
        self.other_fields = others or None

    def as_body(self) -> dict[str, Any]:
        """Returns the fields of the HTTP body that means the same."""
        body = dict(vars(self))
        others = body.pop("other_fields") or {}
        return others | body
