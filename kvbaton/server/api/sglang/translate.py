"""A `/generate` body as the completion that means the same."""

from dataclasses import replace
from itertools import chain

from kvbaton.server.api.generation.field_names import FieldNames
from kvbaton.server.api.generation.field_table import refuse_unhonoured
from kvbaton.server.api.generation.prepare import prepare_completion
from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.api.generation.schema import CompletionRequest
from kvbaton.server.api.http.body import list_fields, validate_body
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.sglang.schema import GenerateRequest
from kvbaton.text.tokenizer import ModelTokenizer

_DEFAULT_NEW_TOKENS = 128  # SGLang's
_SAME_NAMES = (
    *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("logit_bias", "n", "stop", "stop_token_ids", "no_stop_trim", "ignore_eos", "skip_special_tokens"),
    *("json_schema", "regex", "ebnf"),
)
# A completion's name for each of `sampling_params`.
_OUR_NAMES = {name: name for name in _SAME_NAMES}
_OUR_NAMES |= {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}


def prepare_generate(body: GenerateRequest, tokenizer: ModelTokenizer, context_length: int) -> GenerationRequest:
    if (body.text is None) == (body.input_ids is None):
        raise ApiError(400, "or input_ids is required, and not both", "text")
    given = {name: value for name, value in body.sampling_params.items() if value is not None}
    undeclared = {name: value for name, value in given.items() if name not in _OUR_NAMES}
    refuse_unhonoured(undeclared.items(), honoured=given.keys() & _OUR_NAMES.keys(), prefix="sampling_params.")
    fields = {_OUR_NAMES[name]: value for name, value in given.items() if name in _OUR_NAMES}
    fields |= body.model_dump(include={"logprobs_mode", "return_routed_experts", "cache_salt", "extra_key", "rid"})
    fields["prompt"] = body.input_ids if body.text is None else body.text
    if body.return_logprob:
        fields |= {"logprobs": body.top_logprobs_num, "prompt_logprobs": body.top_logprobs_num}
        fields["logprob_start_len"] = body.logprob_start_len
    default_new_tokens = None if "max_new_tokens" in body.sampling_params else _DEFAULT_NEW_TOKENS  # null is no limit
    field_names = _field_names(body)
    with field_names.in_errors():  # as a whole reply, since a stream's events repeat all that came before
        completion = validate_body(CompletionRequest, fields)
        request = prepare_completion(completion, tokenizer, context_length, default_new_tokens)
    ignored = (f"sampling_params.{name[:64]}" for name in undeclared)
    return replace(
        request,
        stream=body.stream,
        ignored_fields=list_fields(chain(body.ignored_fields(), ignored)),
        grammar_field=field_names.in_dialect(request.grammar_field),
    )


def _field_names(body: GenerateRequest) -> FieldNames:
    names = {ours: f"sampling_params.{theirs}" for theirs, ours in _OUR_NAMES.items()}
    names |= {"prompt": "input_ids" if body.text is None else "text", "logprobs": "return_logprob"}
    return FieldNames(names, values_are_copied=True)
