"""The one table of request fields: those that vLLM, SGLang, OpenAI, Anthropic and DeepSeek define, and our own.

A route honours a field by declaring it on its body. Any other field that a request has is looked up here by its path:

    in `CHANGES_ANSWER`, and its value asks for something    the request is refused, and the error names the field
    in `CHANGES_ANSWER`, and its value is neutral            it is listed in the reply's `stats.ignored_fields`
    in `NO_EFFECT`, or in neither                            the same

So a field that only some routes honour, such as `stop`, is in the table too, and the other routes refuse it.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from kvbaton.server.api.http.errors import ApiError


class Row(NamedTuple):
    advice: str  # follows "is not supported" in the error
    is_neutral: Callable[[Any], bool]


def _is_off(value: Any) -> bool:
    """SGLang's batches have a list with a null for each prompt."""
    return not value or (isinstance(value, list) and all(item is None for item in value))


def _one_of(*neutral_values: Any) -> Callable[[Any], bool]:
    return lambda value: value in neutral_values


def _rows(advice: str, *paths: str, neutral: Callable[[Any], bool] = _is_off) -> dict[str, Row]:
    return dict.fromkeys(paths, Row(advice, neutral))


def _asks_for_no_logprobs(include: Any) -> bool:
    return not (isinstance(include, list) and "message.output_text.logprobs" in include)


def _only_clears_thinking(management: Any) -> bool:
    """Claude Code sends that edit unasked. Here the model's chat format decides which reasoning is kept."""
    edits = management.get("edits") if isinstance(management, dict) else management
    if not isinstance(edits, list):
        return not edits
    return all(isinstance(edit, dict) and str(edit.get("type")).startswith("clear_thinking") for edit in edits)


_NEVER = _one_of()
_HERE = " on this route"
_TEXT_ONLY = ": this server reads and writes only text"
_STATELESS = ": this server is stateless, so send the whole conversation as input"
_NO_HOSTED_TOOLS = ": this server runs no tools of its own"
_NO_PLUGINS = ": this server runs no custom logits processors"
_COMPACT_JSON = ": JSON is always compact, and follows the schema as it is written"
_REASONING_APART = ": the reasoning is always given, apart from the content"

# The fields that change a prompt's tokens. `/tokenize` refuses these too.
CHANGES_PROMPT = {
    **_rows(_HERE, "add_special_tokens"),
    **_rows("; start the server with --chat-template", "chat_template"),
    **_rows("; give them in chat_template_kwargs", "documents"),
    **_rows("; write that prompt yourself, for /v1/completions", "task", "messages[].task", "messages[].wo_eos"),
}

_HONOURED_ON_SOME_ROUTES = {
    **_rows(_HERE, "prompt", "messages", "input", "text", "input_ids", "system", "instructions", "sampling_params"),
    **_rows(_HERE, "max_tokens", "max_completion_tokens", "max_new_tokens", "max_output_tokens", neutral=_NEVER),
    **_rows(_HERE, "min_tokens", "min_new_tokens", "stop", "stop_sequences", "stop_token_ids", "ignore_eos", "stream"),
    **_rows(_HERE, "n", "temperature", "top_p", "repetition_penalty", neutral=_one_of(1)),
    **_rows(_HERE, "top_k", neutral=_one_of(0, -1)),
    **_rows(_HERE, "seed", "sampling_seed", "truncate_prompt_tokens", neutral=_one_of(-1)),
    **_rows(_HERE, "min_p", "presence_penalty", "frequency_penalty", "logit_bias", "allowed_token_ids", "bad_words"),
    **_rows(_HERE, "include_stop_str_in_output", "no_stop_trim", "echo", "cache_salt", "extra_key"),
    **_rows(_HERE, "skip_special_tokens", "add_generation_prompt", "parallel_tool_calls", neutral=_one_of(True)),
    **_rows(_HERE, "logprobs", "top_logprobs", "return_logprob", "top_logprobs_num", "return_text_in_logprobs"),
    **_rows(_HERE, "prompt_logprobs", neutral=_NEVER),
    **_rows(_HERE, "logprob_start_len", neutral=_one_of(0, -1)),
    **_rows(_HERE, "logprobs_mode", neutral=_one_of("raw_logprobs")),
    **_rows(_HERE, "return_token_ids", "return_tokens_as_token_ids", "return_draft_marks", "return_routed_experts"),
    **_rows(_HERE, "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    **_rows(_HERE, "json_schema", "regex", "grammar", "ebnf", "output_config", "output_format"),
    **_rows(_HERE, "response_format", neutral=_one_of({"type": "text"})),
    **_rows(_HERE, "tools", "functions", "chat_template_kwargs", "continue_final_message"),
    **_rows(_HERE, "tool_choice", "function_call", neutral=_one_of("auto", "none")),
    **_rows(_HERE, "thinking", "enable_thinking", "reasoning", "reasoning_effort", neutral=_one_of({})),
    **_rows(_HERE, "thinking_token_budget", "max_thinking_tokens", neutral=_one_of(-1)),
    **_rows(_HERE, "thinking.budget_tokens", "reasoning.max_tokens", neutral=_one_of(-1)),
}

_HONOURED_NOWHERE = {
    # Other ways to search and to sample.
    **_rows("; sample with n, and choose by the logprobs", "use_beam_search"),
    **_rows("; sample with n, and choose by the logprobs", "best_of", "beam_width", neutral=_one_of(1)),
    **_rows(_NO_PLUGINS, "logits_processors", "custom_logit_processor", "custom_params", "vllm_xargs", "extra_args"),
    **_rows("; stop and stop_token_ids are", "stop_regex", "repetition_detection"),
    **_rows("", "watermarking", "trace_decode_token_ids", "suffix", "moderation", "require_reasoning"),
    **_rows("", "watermark", neutral=_one_of({}, {"enabled": False})),
    **_rows("; ask for it in the prompt", "verbosity", neutral=_one_of("medium")),
    **_rows("; max_tokens limits an answer", "output_config.task_budget"),
    **_rows("", "reasoning.mode", neutral=_one_of("standard")),
    **_rows("", "reasoning.experimental", "tokenization_kwargs"),
    **_rows("; merge the adapter into the weights", "lora_path", "lora_id", "lora_request"),
    # Constraints.
    **_rows("; a grammar is, and so are strict tools", "structural_tag", "structured_outputs.structural_tag"),
    **_rows("; use structured_outputs", "guided_decoding"),
    **_rows(_COMPACT_JSON, "guided_whitespace_pattern", "structured_outputs.whitespace_pattern"),
    **_rows(_COMPACT_JSON, "structured_outputs.disable_additional_properties"),
    # Inputs and outputs that are not text.
    **_rows(_TEXT_ONLY, "image_data", "video_data", "audio_data", "multi_modal_data", "audio"),
    **_rows(_TEXT_ONLY, "modalities", neutral=_one_of([], ["text"])),
    **_rows(_TEXT_ONLY, "prompt_embeds", "input_embeds", "positional_embed_overrides", "multi_item_delimiter_indices"),
    # More in the reply, or less.
    **_rows("; ask for alternatives, or score each token", "token_ids_logprob", "logprob_token_ids"),
    **_rows("; prompt_logprobs and logprob_start_len are", "prompt_logprob_token_ids", "prompt_logprob_start"),
    **_rows(" with logprobs; chat has them", "include", neutral=_asks_for_no_logprobs),
    **_rows("; return_token_ids is, in completions and chat", "return_prompt_token_ids", "return_prompt_text"),
    **_rows("", "return_input_ids_in_sglext", "return_output_ids_in_sglext", "return_meta_info"),
    **_rows("", "return_hidden_states", "return_entropy", "return_indexer_topk", "return_sampling_mask"),
    **_rows("", "return_flat_raw_top_logprobs", "return_flat_raw_output_top_logprobs"),
    **_rows(": the routed experts start at the first token", "routed_experts_start_len", "routed_experts_prompt_start"),
    **_rows(_REASONING_APART, "include_reasoning", "separate_reasoning", neutral=_one_of(True)),
    **_rows(_REASONING_APART, "reasoning.exclude"),
    # What needs a server that keeps conversations, edits them, or runs tools.
    **_rows(_STATELESS, "previous_response_id", "conversation", "background", "session_params", "thread"),
    **_rows(_STATELESS, "previous_input_messages", "background_options.continuation_id"),
    **_rows(_STATELESS, "resumption", neutral=_one_of({"type": "disabled"})),
    **_rows("; shorten the input, or set truncate_prompt_tokens", "truncation", neutral=_one_of("disabled")),
    **_rows("; shorten the conversation yourself", "context_management", neutral=_only_clears_thinking),
    **_rows("; ask the model for a summary", "compaction"),
    **_rows(_NO_HOSTED_TOOLS, "mcp_servers", "container"),
    **_rows(_NO_HOSTED_TOOLS, "web_search_options", neutral=_NEVER),
}

CHANGES_ANSWER = CHANGES_PROMPT | _HONOURED_ON_SOME_ROUTES | _HONOURED_NOWHERE

NO_EFFECT = {
    # Names, accounts, logs and storage.
    *("model", "user", "metadata", "store", "safety_identifier", "access_programs", "storage_routing", "betas"),
    *("rid", "request_id", "session_id", "conversation_id", "custom_labels", "log_metrics", "no_logs", "diagnostics"),
    *("billing_policy", "user_profile_id", "workspace_id", "inference_geo", "fallbacks", "fallback_credit_token"),
    # Hints on speed, caching and placement. The path never changes the answer.
    *("priority", "service_tier", "speed", "prediction", "server_timeout_minutes", "background_options"),
    *("cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("kv_transfer_params", "bootstrap_host", "bootstrap_port", "bootstrap_room", "routing_key"),
    *("data_parallel_rank", "routed_dp_rank", "disagg_prefill_dp_rank", "skip_reading_prefix_cache"),
    # How the same answer is delivered.
    *("stream_options", "stream_options.include_obfuscation", "stream_interval", "stream_reasoning", "output_kind"),
    *("detokenize", "flat_logprobs", "spaces_between_special_tokens", "chat_template_content_format"),
    *("return_cached_tokens_details", "return_spec_tokens_details"),
    *("reasoning.summary", "reasoning.generate_summary", "thinking.display", "thinking.block_binding"),
    # Settings of something that is refused, or that never happens here.
    *("length_penalty", "truncation_side", "max_tool_calls", "image", "mm_processor_kwargs", "media_io_kwargs"),
    *("guided_decoding_backend", "structured_outputs._backend", "structured_outputs._backend_was_auto"),
    *("structured_outputs.disable_fallback", "structured_outputs.disable_any_whitespace"),
    # Codex sends these unasked. They tune OpenAI's own models.
    *("text.verbosity", "reasoning.context"),
}

# Some clients send every server's name for a setting. The others do no harm beside the one that the route honours.
_SYNONYMS = (
    ("max_tokens", "max_completion_tokens", "max_new_tokens", "max_output_tokens"),
    ("min_tokens", "min_new_tokens"),
    ("stop", "stop_sequences"),
    ("seed", "sampling_seed"),
    ("prompt", "messages"),
)


def is_known(path: str) -> bool:
    return path in CHANGES_ANSWER or path in NO_EFFECT


def refuse_unhonoured(undeclared: Iterable[tuple[str, Any]], honoured: Collection[str] = (), prefix: str = "") -> None:
    """Raises a 400 for the first field that would have changed the answer.

    `undeclared` has the path and the value of each field that the route does not honour. `honoured` names the
    request's other fields. `prefix` is the path of the object that holds them, for the error.
    """
    covered = {name for names in _SYNONYMS if any(name in honoured for name in names) for name in names}
    for path, value in undeclared:
        row = CHANGES_ANSWER.get(path)
        if row and path not in covered and not row.is_neutral(value):
            raise ApiError(400, f"is not supported{row.advice}", prefix + path)
        if path.startswith("structured_outputs.") and not is_known(path):  # a typo there would leave the text free
            raise ApiError(400, "is not one of json, json_object, regex, choice and grammar", prefix + path)
