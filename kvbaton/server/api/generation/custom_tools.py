"""Shows a custom tool, which takes one free text, to the model as a function with one string parameter.

Chat formats have nothing but functions. Chat and the Responses API both have custom tools.
"""

from kvbaton.server.api.http.json_object import Json, json_object

_PARAMETER = "input"


def custom_function(name: str, description: str | None, syntax: str, grammar: str) -> Json:
    """Returns the function that stands for a custom tool. Its grammar is described, and not enforced."""
    paragraphs = [description] if description else []
    if grammar:
        paragraphs += [f"`{_PARAMETER}` must follow this {syntax} grammar:", grammar]
    function: Json = {"name": name}
    if paragraphs:
        function["description"] = "\n\n".join(paragraphs)
    function["parameters"] = {
        "type": "object",
        "properties": {_PARAMETER: {"type": "string"}},
        "required": [_PARAMETER],
        "additionalProperties": False,
    }
    return function


def custom_arguments(tool_input: str) -> Json:
    """Returns the function's arguments for a call in the history."""
    return {_PARAMETER: tool_input}


def custom_input(arguments: str) -> str:
    """Returns the tool's input from the arguments that the model wrote.

    Arguments that are cut short, or lack the string, are returned as written for the tool to refuse.
    """
    parsed = json_object(arguments) or {}
    tool_input = parsed.get(_PARAMETER)
    return tool_input if isinstance(tool_input, str) else arguments
