"""A `/generate` body as the completion that means the same."""

import re
from dataclasses import replace

from kvbaton.server.api.body import MAX_LISTED_FIELDS, validate_body
from kvbaton.server.api.errors import ApiError
from kvbaton.server.api.openai.prepare import prepare_completion
from kvbaton.server.api.openai.schema import CompletionRequest
from kvbaton.server.api.request import GenerationRequest
from kvbaton.server.api.sglang.schema import GenerateRequest
from kvbaton.text.tokenizer import ModelTokenizer

_DEFAULT_NEW_TOKENS = 128  # SGLang's
_SAME_NAMES = (
    *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("logit_bias", "n", "stop", "stop_token_ids", "no_stop_trim", "ignore_eos", "skip_special_tokens"),
    *("json_schema", "regex"),
)
# A completion's name for each of `sampling_params`.
_OUR_NAMES = {name: name for name in _SAME_NAMES}
_OUR_NAMES |= {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}
_UNSUPPORTED = ("ebnf", "structural_tag", "stop_regex")  # ignoring one would change the answer


def prepare_generate(body: GenerateRequest, tokenizer: ModelTokenizer, context_length: int) -> GenerationRequest:
    if (body.text is None) == (body.input_ids is None):
        raise ApiError(400, "or input_ids is required, and not both", "text")
    given = {name: value for name, value in body.sampling_params.items() if value is not None}
    for name in _UNSUPPORTED:
        if given.get(name):
            raise ApiError(400, "is not supported; json_schema, regex and stop are", f"sampling_params.{name}")
    fields = {_OUR_NAMES[name]: value for name, value in given.items() if name in _OUR_NAMES}
    fields |= body.model_dump(include={"logprobs_mode", "return_routed_experts", "cache_salt"})
    fields["prompt"] = body.input_ids if body.text is None else body.text
    if body.return_logprob:
        fields |= {"logprobs": body.top_logprobs_num, "prompt_logprobs": body.top_logprobs_num}
        fields["logprob_start_len"] = body.logprob_start_len
    try:  # as a whole reply, since a stream's events repeat all that came before
        completion = validate_body(CompletionRequest, fields)
        request = prepare_completion(completion, tokenizer, context_length, _DEFAULT_NEW_TOKENS)
    except ApiError as error:
        error.param = error.param and _own_name(error.param, body)
        raise
    ignored = [f"sampling_params.{name[:64]}" for name in given if name not in _OUR_NAMES]
    return replace(
        request,
        stream=body.stream,
        ignored_fields=[*body.ignored_fields(), *ignored][:MAX_LISTED_FIELDS],
        prompt_ids=_prompt_ids(body, num_prompts=len(request.choices) // request.choices_per_prompt),
        grammar_field=_own_name(request.grammar_field, body),
    )


def _own_name(path: str, body: GenerateRequest) -> str:
    names = {ours: f"sampling_params.{theirs}" for theirs, ours in _OUR_NAMES.items()}
    names |= {"prompt": "input_ids" if body.text is None else "text", "logprobs": "return_logprob"}
    return re.sub(r"^\w+", lambda top: names.get(top[0], top[0]), path)


def _prompt_ids(body: GenerateRequest, num_prompts: int) -> list[str]:
    ids = [body.rid] * num_prompts if isinstance(body.rid, str) else body.rid or []
    if ids and len(ids) != num_prompts:
        raise ApiError(400, f"has {len(ids)} ids for {num_prompts} prompts", "rid")
    return ids
