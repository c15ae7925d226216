"""Translates a `/generate` body into the completion that means the same."""

from dataclasses import replace
from itertools import chain

from kvbaton.server.api.generation.field_names import FieldNames
from kvbaton.server.api.generation.field_table import refuse_unhonoured
from kvbaton.server.api.generation.logprobs import num_alternatives
from kvbaton.server.api.generation.prepare import prepare_completion
from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.api.generation.schema import CompletionRequest
from kvbaton.server.api.http.body import MAX_NAME_CHARS, list_fields, validate_body, without_nulls
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.http.json_object import Json
from kvbaton.server.api.sglang.schema import GenerateRequest
from kvbaton.text.tokenizer import ModelTokenizer

_DEFAULT_NEW_TOKENS = 128  # as in SGLang
_PARAMS_PREFIX = "sampling_params."
_COPIED_FIELDS = {"logprobs_mode", "return_routed_experts", "cache_salt", "extra_key", "rid", "priority"}
_COPIED_PARAMS = (
    *("temperature", "top_p", "top_k", "min_p", "n", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("stop", "stop_token_ids", "no_stop_trim", "ignore_eos", "skip_special_tokens"),
    *("json_schema", "regex", "ebnf"),
)
# This maps each of the `sampling_params` that we honour to a completion's field.
_COMPLETION_NAMES = {name: name for name in _COPIED_PARAMS} | {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
}


def prepare_generate(
    body: GenerateRequest,
    tokenizer: ModelTokenizer,
    context_length: int,
) -> GenerationRequest:
    if (body.text is None) == (body.input_ids is None):
        raise ApiError(400, "or input_ids is required, and not both", "text")
    num_alternatives(body.top_logprobs_num, tokenizer, "top_logprobs_num")  # so that a refusal has this name
    params = without_nulls(body.sampling_params)
    honoured = {name: value for name, value in params.items() if name in _COMPLETION_NAMES}
    undeclared = {name: value for name, value in params.items() if name not in _COMPLETION_NAMES}
    refuse_unhonoured(undeclared.items(), honoured, prefix=_PARAMS_PREFIX)
    # A null `max_new_tokens` asks for no limit, and only a missing one gets the default.
    default_new_tokens = None if "max_new_tokens" in body.sampling_params else _DEFAULT_NEW_TOKENS
    field_names = _field_names(body)
    with field_names.in_errors():
        completion = validate_body(CompletionRequest, _completion_fields(body, honoured))
        request = prepare_completion(completion, tokenizer, context_length, default_new_tokens)
    ignored_params = (_PARAMS_PREFIX + name[:MAX_NAME_CHARS] for name in undeclared)
    return replace(
        request,
        stream=body.stream,
        ignored_fields=list_fields(chain(body.ignored_fields(), ignored_params)),
        grammar_field=field_names.in_dialect(request.grammar_field),
    )


def _completion_fields(body: GenerateRequest, params: Json) -> Json:
    """Leaves out `stream`. These events repeat all that came before, so a whole reply's limits apply."""
    fields = {_COMPLETION_NAMES[name]: value for name, value in params.items()}
    fields |= body.model_dump(include=_COPIED_FIELDS)
    fields["prompt"] = body.input_ids if body.text is None else body.text
    if body.return_logprob:
        fields["logprobs"] = body.top_logprobs_num
        fields["prompt_logprobs"] = body.top_logprobs_num
        fields["logprob_start_len"] = body.logprob_start_len
    return fields


def _field_names(body: GenerateRequest) -> FieldNames:
    names = {field: _PARAMS_PREFIX + param for param, field in _COMPLETION_NAMES.items()}
    names["prompt"] = "input_ids" if body.text is None else "text"
    names["logprobs"] = "return_logprob"
    return FieldNames(names, values_are_copied=True)
