"""The newest models know three reasoning efforts: low, high and max. Clients also send the other ones of OpenAI's."""

from dataclasses import replace
from typing import Any

from kvbaton.text.formats.chat_format import Prompt, Template
from kvbaton.text.formats.conversation import Conversation

THREE_EFFORTS = ("low", "high", "max")
_NEAREST = {"none": "low", "minimal": "low", "medium": "high", "xhigh": "max"}


def nearest_effort(effort: Any) -> Any:
    """Returns the nearest of the three to an effort of OpenAI's. Anything else is left for the template to judge."""
    return _NEAREST.get(effort, effort) if isinstance(effort, str) else effort


def is_thinking(variables: dict[str, Any]) -> bool:
    """Says whether a model that thinks by default does so in this request."""
    if "thinking" not in variables and "enable_thinking" not in variables:
        return variables.get("reasoning_effort") != "none"
    return bool(variables.get("thinking") or variables.get("enable_thinking"))


class WithThreeEfforts:
    """Gives a Jinja template the nearest effort that it knows. GLM's would take `minimal` for `max`."""

    def __init__(self, template: Template) -> None:
        self._template = template

    def render(self, conversation: Conversation) -> Prompt:
        variables = dict(conversation.variables)
        if "reasoning_effort" in variables:
            variables["reasoning_effort"] = nearest_effort(variables["reasoning_effort"])
        return self._template.render(replace(conversation, variables=variables))
