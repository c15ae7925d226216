"""The flags for chat formats and requests' fields, on top of the engine's. A router and `LLM` both take them."""

from dataclasses import dataclass

from kvbaton.engine.options import EngineOptions, flag
from kvbaton.refusals import InputError

DEFAULT_MAX_LOGPROBS = 20
MAX_PRIORITY = 2**63 - 1  # and its negative is the least, so that either order fits in 64 bits

_TOOL_CALL_PARSERS = (
    *("auto", "deepseekv32", "deepseekv4", "deepseekv41", "deepseekv31", "deepseekv3"),
    *("kimi_k2", "kimi_k3", "glm", "hermes"),
)
_TOOL_CALL_PARSER_ALIASES = {
    "deepseek_v3": "deepseekv3",
    "deepseek_v31": "deepseekv31",
    "deepseek_v32": "deepseekv32",
    "deepseek_v4": "deepseekv4",
    "deepseek_v41": "deepseekv41",
    "glm45": "glm",
    "glm47": "glm",
    "qwen": "hermes",
    "qwen25": "hermes",
}


@dataclass(frozen=True)
class TextOptions(EngineOptions):
    chat_template: str | None = flag(None, "api", "a Jinja file to use instead of the checkpoint's", metavar="FILE")
    default_chat_template_kwargs: str | None = flag(
        None, "api", "chat_template_kwargs for requests that do not set them", metavar="JSON"
    )
    tool_call_parser: str = flag(
        "auto",
        "api",
        "the model's tool-call format; auto goes by its template",
        choices=_TOOL_CALL_PARSERS,
        aliases=_TOOL_CALL_PARSER_ALIASES,
    )
    sampling_defaults: str = flag(
        "model",
        "api",
        "model fills in a request from generation_config.json; openai uses OpenAI's defaults",
        choices=("model", "openai"),
    )
    max_logprobs: int = flag(
        DEFAULT_MAX_LOGPROBS, "api", "the most alternatives for each token; -1 allows the whole vocabulary", low=-1
    )
    scheduling_policy: str = flag(
        "auto",
        "api",
        "fcfs ignores priorities, as auto does with several API keys",
        choices=("auto", "priority", "fcfs"),
    )
    default_priority_value: int = flag(
        0, "api", "the priority of a request that gives none", low=-MAX_PRIORITY, high=MAX_PRIORITY
    )
    schedule_high_priority_values_first: bool = flag(False, "api", "a higher priority is more urgent, as in SGLang")
    enable_priority_scheduling: bool = flag(False, "api", "SGLang's flag, which also puts higher priorities first")
    schedule_low_priority_values_first: bool = flag(False, "api", "keeps lower priorities first, despite SGLang's flag")

    def __post_init__(self) -> None:
        asks_for_high_first = self.schedule_high_priority_values_first
        if asks_for_high_first and self.schedule_low_priority_values_first:
            raise InputError(
                "--schedule-high-priority-values-first and --schedule-low-priority-values-first contradict each other"
            )
        if self.scheduling_policy == "fcfs" and (asks_for_high_first or self.enable_priority_scheduling):
            raise InputError("--scheduling-policy fcfs ignores priorities, but another flag asks for them")
