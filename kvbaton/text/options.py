"""The flags for chat formats and sampling defaults, on top of the engine's. A router and `LLM` both take them."""

from dataclasses import dataclass

from kvbaton.engine.options import EngineOptions, flag

_TOOL_CALL_PARSERS = ("auto", "deepseekv32", "deepseekv4", "deepseekv31", "deepseekv3", "kimi_k2", "glm", "hermes")
_TOOL_CALL_PARSER_ALIASES = {
    "deepseek_v3": "deepseekv3",
    "deepseek_v31": "deepseekv31",
    "deepseek_v32": "deepseekv32",
    "deepseek_v4": "deepseekv4",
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
