"""Picks a checkpoint's chat format."""

from collections.abc import Collection
from typing import Any

from kvbaton.text.formats.calls import CallFormat
from kvbaton.text.formats.chat_format import ChatFormat, Template
from kvbaton.text.formats.deepseek_prompts import DeepSeekV4Template, DeepSeekV32Template, DeepSeekV41Template
from kvbaton.text.formats.deepseek_v3 import SEPARATOR, DeepSeekV3Calls, DeepSeekV31Calls
from kvbaton.text.formats.dsml import DSML
from kvbaton.text.formats.efforts import WithThreeEfforts
from kvbaton.text.formats.generic import GenericTools
from kvbaton.text.formats.glm import GlmCalls
from kvbaton.text.formats.hermes import HermesCalls
from kvbaton.text.formats.jinja import JinjaTemplate
from kvbaton.text.formats.kimi import KimiCalls
from kvbaton.text.formats.kimi_k3_prompts import KimiK3Requests, KimiK3Template
from kvbaton.text.formats.xtml import OPEN

# By the names of `--tool-call-parser`.
CALL_FORMATS: dict[str, CallFormat] = {
    "deepseekv32": DeepSeekV32Template.calls,
    "deepseekv4": DeepSeekV4Template.calls,
    "deepseekv41": DeepSeekV41Template.calls,
    "deepseekv31": DeepSeekV31Calls(),
    "deepseekv3": DeepSeekV3Calls(),
    "kimi_k2": KimiCalls(),
    "kimi_k3": KimiK3Template.calls,
    "glm": GlmCalls(),
    "hermes": HermesCalls(),
}
# By the config's `model_type`.
_USUAL_CALLS = {
    "deepseek_v32": "deepseekv32",
    "deepseek_v4": "deepseekv4",
    "deepseek_v41": "deepseekv41",
    "glm5_next": "glm",
    "glm_moe_dsa": "glm",
    "glm4_moe_lite": "glm",
    "kimi_k2": "kimi_k2",
    "kimi_k3": "kimi_k3",
    "kimi_linear": "kimi_k2",
}
_OWN_TEMPLATES: dict[str, type[DeepSeekV32Template | DeepSeekV4Template | KimiK3Template]] = {
    "deepseek_v32": DeepSeekV32Template,
    "deepseek_v4": DeepSeekV4Template,
    "deepseek_v41": DeepSeekV41Template,
    "kimi_k3": KimiK3Template,
}
_JINJA_HAS_THREE_EFFORTS = ("deepseek_v41", "glm5_next")


def choose_format(
    tokenizer: Any, files: dict[str, bytes], model_type: str, tool_format: str, default_variables: dict[str, Any]
) -> ChatFormat:
    """`tokenizer` is transformers'. A Jinja template wins over a family's own."""
    jinja = JinjaTemplate(tokenizer)
    added_tokens: Collection[str] = tokenizer.get_added_vocab().keys()
    own_template = None if jinja.source else _own_template(model_type, added_tokens, files)
    if tool_format == "auto":
        tool_format = _USUAL_CALLS[model_type] if own_template else _detect_calls(jinja, added_tokens, model_type)
    calls = CALL_FORMATS[tool_format]
    template = own_template or GenericTools(jinja, calls)
    if model_type == "kimi_k3":
        template = KimiK3Requests(template)
    elif model_type in _JINJA_HAS_THREE_EFFORTS and not own_template:
        template = WithThreeEfforts(template)
    return ChatFormat(template, calls, tokenizer.backend_tokenizer, default_variables)


def _own_template(model_type: str, added_tokens: Collection[str], files: dict[str, bytes]) -> Template | None:
    """Returns the family's own template, if the checkpoint has the tokens or the encoder that go with it."""
    template_class = _OWN_TEMPLATES.get(model_type)
    if template_class and (template_class.known_token in added_tokens or template_class.encoder_file in files):
        return template_class(files)
    return None


def _detect_calls(jinja: JinjaTemplate, added_tokens: Collection[str], model_type: str) -> str:
    """Names a call format by the markup that the template writes, or else by the tokenizer's added tokens."""
    by_template = _format_of_markup(jinja.source, model_type)
    by_tokens = _format_of_markup(" ".join(added_tokens), model_type)
    usual = _USUAL_CALLS.get(model_type, "hermes") if jinja.shows_tools else "hermes"
    return by_template or by_tokens or usual


def _format_of_markup(markup: str, model_type: str) -> str | None:
    if DSML in markup:
        if " calls>" in markup or (model_type == "deepseek_v41" and "_calls>" not in markup):
            return "deepseekv41"
        is_v4 = "function_calls" not in markup and (model_type == "deepseek_v4" or "tool_calls>" in markup)
        return "deepseekv4" if is_v4 else "deepseekv32"
    if SEPARATOR in markup:
        return "deepseekv3" if "```json" in markup else "deepseekv31"
    markers = {OPEN: "kimi_k3", "<|tool_call_begin|>": "kimi_k2", "<arg_key>": "glm", "<tool_call>": "hermes"}
    for marker, name in markers.items():
        if marker in markup:
            return name
    return None
