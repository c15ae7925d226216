"""Classifies every request field that vLLM, SGLang, OpenAI, Anthropic, DeepSeek or we define.

A route honours a field by declaring it on its body. Any other field is looked up here by its path:

    in `CHANGES_ANSWER`, with a value that asks for something    a 400 that names the field
    in `CHANGES_ANSWER`, with a neutral value                    listed in `stats.ignored_fields`
    in `NO_EFFECT`, or in neither                                listed in `stats.ignored_fields`

So a field that only some routes honour, such as `stop`, is here too, and the other routes refuse it.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from kvbaton.server.api.http.errors import ApiError


class FieldRule(NamedTuple):
    advice: str  # follows "is not supported" in the error
    is_neutral: Callable[[Any], bool]


def _is_off(value: Any) -> bool:
    if isinstance(value, list):  # SGLang's batches have a null for each prompt
        return all(item is None for item in value)
    return not value


def _one_of(*neutral_values: Any) -> Callable[[Any], bool]:
    return lambda value: value in neutral_values


def _rules(
    advice: str,
    *paths: str,
    neutral: Callable[[Any], bool] = _is_off,
) -> dict[str, FieldRule]:
    return dict.fromkeys(paths, FieldRule(advice, neutral))


def _asks_for_no_logprobs(include: Any) -> bool:
    return not (isinstance(include, list) and "message.output_text.logprobs" in include)


def _clears_thinking(edit: Any) -> bool:
    return isinstance(edit, dict) and str(edit.get("type")).startswith("clear_thinking")


def _only_clears_thinking(management: Any) -> bool:
    """Allows the edit that Claude Code sends unasked. The chat format decides which reasoning stays."""
    edits = management.get("edits") if isinstance(management, dict) else management
    if not isinstance(edits, list):
        return not edits
    return all(_clears_thinking(edit) for edit in edits)


_NEVER_NEUTRAL = _one_of()

# Several fields share each of these pieces of advice.
_HERE = " on this route"
_TEXT_ONLY = ": this server reads and writes only text"
_STATELESS = ": this server is stateless, so send the whole conversation as input"
_NO_HOSTED_TOOLS = ": this server runs no tools of its own"
_NO_PLUGINS = ": this server runs no custom logits processors"
_COMPACT_JSON = ": JSON is always compact, and follows the schema as it is written"
_ALL_EXPERTS = ": the routed experts start at the first token"
_REASONING_APART = ": the reasoning is always given, apart from the content"

# These fields change a prompt's tokens. `/tokenize` refuses these too.
CHANGES_PROMPT = {
    **_rules(_HERE, "add_special_tokens"),
    **_rules("; start the server with --chat-template", "chat_template"),
    **_rules("; give them in chat_template_kwargs", "documents"),
    **_rules("; write that prompt yourself, for /v1/completions", "task", "messages[].task", "messages[].wo_eos"),
}

_HONOURED_ON_SOME_ROUTES = {
    **_rules(_HERE, "prompt", "messages", "input", "text", "input_ids", "system", "instructions", "sampling_params"),
    **_rules(_HERE, "max_tokens", "max_completion_tokens", neutral=_NEVER_NEUTRAL),
    **_rules(_HERE, "max_new_tokens", "max_output_tokens", neutral=_NEVER_NEUTRAL),
    **_rules(_HERE, "min_tokens", "min_new_tokens", "stop", "stop_sequences", "stop_token_ids", "ignore_eos", "stream"),
    **_rules(_HERE, "n", "temperature", "top_p", "repetition_penalty", neutral=_one_of(1)),
    **_rules(_HERE, "top_k", neutral=_one_of(0, -1)),
    **_rules(_HERE, "seed", "sampling_seed", "truncate_prompt_tokens", neutral=_one_of(-1)),
    **_rules(_HERE, "min_p", "presence_penalty", "frequency_penalty", "logit_bias", "allowed_token_ids", "bad_words"),
    **_rules(_HERE, "include_stop_str_in_output", "no_stop_trim", "echo", "suffix", "cache_salt", "extra_key"),
    **_rules(_HERE, "skip_special_tokens", "add_generation_prompt", "parallel_tool_calls", neutral=_one_of(True)),
    **_rules(_HERE, "logprobs", "top_logprobs", "return_logprob", "top_logprobs_num", "return_text_in_logprobs"),
    **_rules(_HERE, "prompt_logprobs", neutral=_NEVER_NEUTRAL),
    **_rules(_HERE, "logprob_start_len", neutral=_one_of(0, -1)),
    **_rules(_HERE, "logprobs_mode", neutral=_one_of("raw_logprobs")),
    **_rules(_HERE, "return_token_ids", "return_tokens_as_token_ids", "return_draft_marks", "return_routed_experts"),
    **_rules(_HERE, "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    **_rules(_HERE, "json_schema", "regex", "grammar", "ebnf", "output_config", "output_format"),
    **_rules(_HERE, "response_format", neutral=_one_of({"type": "text"})),
    **_rules(_HERE, "tools", "functions", "chat_template_kwargs", "continue_final_message"),
    **_rules(_HERE, "tool_choice", "function_call", neutral=_one_of("auto", "none")),
    **_rules(_HERE, "thinking", "enable_thinking", "reasoning", "reasoning_effort", neutral=_one_of({})),
    **_rules(_HERE, "thinking_token_budget", "max_thinking_tokens", neutral=_one_of(-1)),
    **_rules(_HERE, "thinking.budget_tokens", "reasoning.max_tokens", neutral=_one_of(-1)),
}

_HONOURED_NOWHERE = {
    # Other ways to search and to sample.
    **_rules("; sample with n, and choose by the logprobs", "use_beam_search"),
    **_rules("; sample with n, and choose by the logprobs", "best_of", "beam_width", neutral=_one_of(1)),
    **_rules(_NO_PLUGINS, "logits_processors", "custom_logit_processor", "custom_params", "vllm_xargs", "extra_args"),
    **_rules("; stop and stop_token_ids are", "stop_regex", "repetition_detection"),
    **_rules("", "watermarking", "trace_decode_token_ids", "moderation", "require_reasoning"),
    **_rules("", "watermark", neutral=_one_of({}, {"enabled": False})),
    **_rules("; ask for it in the prompt", "verbosity", neutral=_one_of("medium")),
    **_rules("; max_tokens limits an answer", "output_config.task_budget"),
    **_rules("", "reasoning.mode", neutral=_one_of("standard")),
    **_rules("", "reasoning.experimental", "tokenization_kwargs"),
    **_rules("; merge the adapter into the weights", "lora_path", "lora_id", "lora_request"),
    # Constraints.
    **_rules("; a grammar is, and so are strict tools", "structural_tag", "structured_outputs.structural_tag"),
    **_rules("; use structured_outputs", "guided_decoding"),
    **_rules(_COMPACT_JSON, "guided_whitespace_pattern", "structured_outputs.whitespace_pattern"),
    **_rules(_COMPACT_JSON, "structured_outputs.disable_additional_properties"),
    # Inputs and outputs that are not text.
    **_rules(_TEXT_ONLY, "image_data", "video_data", "audio_data", "multi_modal_data", "audio"),
    **_rules(_TEXT_ONLY, "modalities", neutral=_one_of([], ["text"])),
    **_rules(_TEXT_ONLY, "prompt_embeds", "input_embeds", "positional_embed_overrides", "multi_item_delimiter_indices"),
    # More in the reply, or less.
    **_rules("; ask for alternatives, or score each token", "token_ids_logprob", "logprob_token_ids"),
    **_rules("; prompt_logprobs and logprob_start_len are", "prompt_logprob_token_ids", "prompt_logprob_start"),
    **_rules(" with logprobs; chat has them", "include", neutral=_asks_for_no_logprobs),
    **_rules("; return_token_ids is, in completions and chat", "return_prompt_token_ids", "return_prompt_text"),
    **_rules("", "return_input_ids_in_sglext", "return_output_ids_in_sglext", "return_meta_info"),
    **_rules("", "return_hidden_states", "return_entropy", "return_indexer_topk", "return_sampling_mask"),
    **_rules("", "return_flat_raw_top_logprobs", "return_flat_raw_output_top_logprobs"),
    **_rules(_ALL_EXPERTS, "routed_experts_start_len", "routed_experts_prompt_start"),
    **_rules(_REASONING_APART, "include_reasoning", "separate_reasoning", neutral=_one_of(True)),
    **_rules(_REASONING_APART, "reasoning.exclude"),
    # What needs a server that keeps conversations, edits them, or runs tools.
    **_rules(_STATELESS, "previous_response_id", "conversation", "background", "session_params", "thread"),
    **_rules(_STATELESS, "previous_input_messages", "background_options.continuation_id"),
    **_rules(_STATELESS, "resumption", neutral=_one_of({"type": "disabled"})),
    **_rules("; shorten the input, or set truncate_prompt_tokens", "truncation", neutral=_one_of("disabled")),
    **_rules("; shorten the conversation yourself", "context_management", neutral=_only_clears_thinking),
    **_rules("; ask the model for a summary", "compaction"),
    **_rules(_NO_HOSTED_TOOLS, "mcp_servers", "container"),
    **_rules(_NO_HOSTED_TOOLS, "web_search_options", neutral=_NEVER_NEUTRAL),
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

# Some clients send every server's name for a setting. Beside a name that the route honours, the
# other names do no harm.
_SYNONYMS = (
    ("max_tokens", "max_completion_tokens", "max_new_tokens", "max_output_tokens"),
    ("min_tokens", "min_new_tokens"),
    ("stop", "stop_sequences"),
    ("seed", "sampling_seed"),
    ("prompt", "messages"),
)


def is_known(path: str) -> bool:
    return path in CHANGES_ANSWER or path in NO_EFFECT


def refuse_unhonoured(
    undeclared: Iterable[tuple[str, Any]],
    honoured: Collection[str] = (),
    prefix: str = "",
) -> None:
    """Raises a 400 for the first field that would have changed the answer.

    `undeclared` has the path and the value of each field that the route does not honour, and
    `honoured` names the request's other fields. `prefix` goes before a path in the error.
    """
    harmless_synonyms: set[str] = set()
    for names in _SYNONYMS:
        if any(name in honoured for name in names):
            harmless_synonyms.update(names)
    for path, value in undeclared:
        rule = CHANGES_ANSWER.get(path)
        if rule and path not in harmless_synonyms and not rule.is_neutral(value):
            raise ApiError(400, f"is not supported{rule.advice}", prefix + path)
        if path.startswith("structured_outputs.") and not is_known(path):
            # Ignoring a typo there would leave the answer unconstrained.
            message = "is not one of json, json_object, regex, choice and grammar"
            raise ApiError(400, message, prefix + path)
