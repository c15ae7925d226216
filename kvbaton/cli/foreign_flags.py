"""vLLM's and SGLang's flags. Each is translated into ours, ignored, or refused with what to do instead.

A flag is ignored only if it asks for what kvbaton does anyway, or tunes machinery that kvbaton does not have.
"""

import re
from typing import Any, NamedTuple

from kvbaton.cli.settings import Setting, field_name, parse_json_object
from kvbaton.refusals import InputError

# For a flag of ours, the other names under which it takes the same values.
_RENAMED = {
    "model_path": "model",
    "tp_size": "tp tensor_parallel_size",
    "dp_size": "dp data_parallel_size",
    "pp_size": "pp pipeline_parallel_size",
    "context_length": "max_model_len",
    "max_running_requests": "max_num_seqs",
    "chunked_prefill_size": "max_num_batched_tokens",
    "page_size": "block_size",
    "mem_fraction_static": "gpu_memory_utilization mem_fraction mem_frac",
    "quantization": "q",
    "input_file": "i",
    "output_file": "o",
    "dist_init_addr": "nccl_init_addr",
    "disable_radix_cache": "no_enable_prefix_caching",
    "speculative_algorithm": "speculative_algo speculative_config.method",
    "speculative_num_steps": "num_speculative_tokens speculative_config.num_speculative_tokens",
    "speculative_draft_model_path": "speculative_draft_model speculative_model speculative_config.model",
}
ALIASES = {theirs: ours for ours, names in _RENAMED.items() for theirs in names.split()}


class TranslatedFlag(NamedTuple):
    our_name: str
    our_values: dict[str, str]  # by the foreign flag's value


_NEGATIONS = {"true": "false", "yes": "false", "on": "false", "false": "true", "no": "true", "off": "true"}
# The foreign flags whose values differ from ours too.
TRANSLATED = {
    "enable_prefix_caching": TranslatedFlag("disable_radix_cache", _NEGATIONS),
    "generation_config": TranslatedFlag("sampling_defaults", {"auto": "model", "vllm": "openai"}),
}

_IGNORED_WITHOUT_VALUES = """
    trust_remote_code enable_metrics enable_cache_report enable_prompt_tokens_details enable_request_id_headers
    enable_auto_tool_choice enable_reasoning enable_chunked_prefill enable_mixed_chunk enable_hierarchical_cache
    enable_deterministic_inference enable_expert_parallel enable_eplb enable_dp_lm_head
    enforce_eager disable_cuda_graph enable_torch_compile async_scheduling disable_overlap_schedule skip_server_warmup
    disable_custom_all_reduce enable_p2p_check enable_flashinfer_allreduce_fusion disable_shared_experts_fusion
    sleep_on_idle log_requests enable_log_requests disable_log_requests disable_log_stats disable_uvicorn_access_log
    abort_on_priority_when_disabled
"""
_IGNORED_WITH_VALUES = """
    reasoning_parser tokenizer_mode chat_template_content_format seed random_seed stream_interval
    ep ep_size expert_parallel_size moe_a2a_backend moe_runner_backend deepep_mode all2all_backend
    attention_backend sampling_backend grammar_backend guided_decoding_backend distributed_executor_backend
    nsa_prefill_backend nsa_decode_backend dsa_prefill_backend dsa_decode_backend
    cuda_graph_max_bs compilation_config cc model_loader_extra_config tokenizer_worker_num api_server_count dist_timeout
    max_prefill_tokens schedule_policy schedule_conservativeness retraction_policy swap_space
    hicache_write_policy hicache_io_backend hicache_mem_layout
    speculative_eagle_topk speculative_num_draft_tokens
    speculative_config.prompt_lookup_min speculative_config.prompt_lookup_max
    decode_log_interval log_requests_level log_level_http uvicorn_log_level max_log_len
"""
IGNORED_SWITCHES = {f"{negation}{name}" for name in _IGNORED_WITHOUT_VALUES.split() for negation in ("", "no_")}
IGNORED = IGNORED_SWITCHES | set(_IGNORED_WITH_VALUES.split())

_ALTERNATIVES = {
    "tokenizer tokenizer_path": "put the tokenizer's files in the model's folder",
    "skip_tokenizer_init": "leave it out: a prompt may always be token ids",
    "speculative_draft_model_revision": "write the draft model as owner/name@revision",
    "tokenizer_revision": "every file comes from one commit, which --revision names",
    "download_dir": "set HF_HUB_CACHE",
    "hf_overrides json_model_override_args rope_scaling rope_theta": "edit config.json in a copy of the model's folder",
    "override_generation_config preferred_sampling_params": "edit generation_config.json in the model's folder",
    "enable_lora lora_modules lora_paths max_loras max_lora_rank": "merge the adapter into the checkpoint",
    "cpu_offload_gb": "weights stay on their device; divide them with --tp-size",
    "num_gpu_blocks_override kv_cache_memory_bytes": "size the pool in tokens, with --max-total-tokens",
    "hicache_ratio kv_offloading_size": "size the host tier in GB, with --hicache-size",
    "hicache_storage_backend": "give --hicache-storage a folder or a redis:// URL",
    "kv_transfer_config": "`kvbaton serve` is disaggregated already; `kvbaton worker` takes --disaggregation-mode",
    "disaggregation_bootstrap_port": "run `kvbaton bootstrap --port`, and give workers and routers --bootstrap",
    "disaggregation_ib_device": "set UCX_NET_DEVICES",
    "master_addr master_port": "use --dist-init-addr HOST:PORT",
    "base_gpu_id gpu_id_step": "set CUDA_VISIBLE_DEVICES",
    "url": "--host is where metrics are served, and --base-url names a running server",
    "output_tmp_dir": "the output is a file on disk, which is written in place",
    "response_role": "an answer's role is always assistant",
    "ssl_keyfile ssl_certfile root_path": "put a reverse proxy in front",
}
REFUSED = {name: advice for names, advice in _ALTERNATIVES.items() for name in names.split()}
_REFUSED_VALUES = {
    ("quantization", "fp8"): "leave it out: an FP8 checkpoint is served as FP8",
    ("chunked_prefill_size", "-1"): "prompts are always chunked, which changes no answer; give a size",
}
_FLAGS_WITH_SUFFIXES = ("max_model_len", "max_num_batched_tokens")
_SUFFIXES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def our_name(name: str) -> str:
    """Returns the name of the flag of ours that a flag sets. A name that is not foreign is returned as it is."""
    if name in TRANSLATED:
        return TRANSLATED[name].our_name
    return ALIASES.get(name, name)


def _without_key(name: str) -> str:
    """vLLM sets one key of a JSON flag with a dot, as in `--compilation-config.mode`."""
    return name.partition(".")[0]


def is_always_ignored(name: str) -> bool:
    return name in IGNORED or _without_key(name) in IGNORED


def is_ignored(setting: Setting) -> bool:
    if setting.name == "max_model_len":
        return setting.values in ([-1], ["-1"], ["auto"])  # these ask for as much as fits
    return is_always_ignored(setting.name)


def expand(setting: Setting) -> list[Setting]:
    """Turns vLLM's `--speculative-config JSON` into a setting for each key. Any other setting stays whole."""
    if setting.name != "speculative_config":
        return [setting]
    given = setting.values[0] if len(setting.values) == 1 else setting.values
    return [
        Setting(f"{setting.name}.{field_name(key)}", [value], f"{setting.where}.{key}")
        for key, value in parse_json_object(given).items()
    ]


def translate(setting: Setting) -> Setting:
    """Returns the setting with our name and our value for it. One of our own flags passes unchanged."""
    if advice := REFUSED.get(_without_key(setting.name)):
        raise InputError(f"is not supported; {advice}")
    name = our_name(setting.name)
    if len(setting.values) != 1:
        return setting._replace(name=name)
    value = _our_value(setting.name, setting.values[0])
    if advice := _REFUSED_VALUES.get((name, str(value).lower())):
        raise InputError(f"{value} is not supported; {advice}")
    return Setting(name, [value], setting.where)


def _our_value(name: str, value: Any) -> Any:
    if name in TRANSLATED:
        our_values = TRANSLATED[name].our_values
        word = str(value).lower()
        if word not in our_values:
            raise InputError(f"takes one of {', '.join(our_values)}, not {value!r}")
        return our_values[word]
    if name in _FLAGS_WITH_SUFFIXES:
        size = re.fullmatch(r"(?P<count>\d{1,9})(?P<suffix>[kKmM])", str(value))
        if size:
            return int(size["count"]) * _SUFFIXES[size["suffix"]]
    return value
