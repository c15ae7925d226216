"""The public surface as a set of lines: commands, flags, routes, request and reply fields, and metric names."""

import re
import subprocess

from prometheus_client.parser import text_string_to_metric_families

_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 40, "seed": 1}
_COMPLETION = {"prompt": "Hi", "max_tokens": 3, "seed": 1, "logprobs": 1, "echo": True}
_EXTRAS = {"return_token_ids": True, "return_draft_marks": True}
_TOOL = {"tools": [{"function": {"name": "now"}}], "tool_choice": "required", "parallel_tool_calls": False}
_PROBES = [
    ("/v1/completions", _COMPLETION | _EXTRAS),
    ("/v1/chat/completions", _CHAT | _EXTRAS | {"logprobs": True, "top_logprobs": 1}),
    ("/v1/chat/completions", _CHAT | _TOOL | {"max_tokens": 200}),  # room for the markup, at a token for each byte
    ("/v1/chat/completions", _CHAT | {"chat_template_kwargs": {"enable_thinking": True}}),
]
_KEYED_BY_TOKEN = ".choices[].logprobs.top_logprobs[]"


def command_line(kvbaton):
    def show_help(*command):
        return subprocess.check_output([*kvbaton, *command, "--help"], text=True)

    lines = {f"flag {flag}" for flag in re.findall(r"\[(--[\w-]+)", show_help())}
    for command in re.findall(r"^    ([\w-]+)", show_help(), re.M):
        lines.add(f"command {command}")
        for flag, value in re.findall(r"^  (--[\w-]+)(?: (\S+))?", show_help(command), re.M):
            lines.add(f"flag {command} {flag}")
            lines |= {f"flag {command} {flag} {choice}" for choice in value.split("|") if choice.islower()}
    return lines


def _request_fields(schema, document, path=""):
    """By their paths, so that no line depends on what a schema is called."""
    if "$ref" in schema:
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    for choice in schema.get("anyOf", ()):
        yield from _request_fields(choice, document, path)
    if "items" in schema:
        yield from _request_fields(schema["items"], document, f"{path}[]")
    for value in schema.get("enum", ()):
        yield f"{path}={value}"
    for name, field in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _request_fields(field, document, f"{path}.{name}")


def _reply_fields(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _reply_fields(item, f"{path}[]")
    elif isinstance(value, dict) and path != _KEYED_BY_TOKEN:
        for name, field in value.items():
            yield f"{path}.{name}"
            yield from _reply_fields(field, f"{path}.{name}")


def http(server):
    document, lines = server.http.get("/openapi.json").json(), set()
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            lines.add(f"route {method.upper()} {path}")
            schema = route.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            lines |= {f"request {path} {field}" for field in _request_fields(schema, document)}
    for method, path in ("GET", "/"), ("GET", "/openapi.json"), ("HEAD", "/health"), ("HEAD", "/metrics"):
        if server.http.request(method, path).status_code == 200:
            lines.add(f"route {method} {path}")

    replies = [(path, server.http.get(path).json()) for path in ("/v1/models", "/workers", "/health")]
    replies.append(("/tokenize", server.complete({"prompt": "Hi"}, "/tokenize")))
    replies.append(("/detokenize", server.complete({"tokens": [1]}, "/detokenize")))
    replies.append(("error", server.http.post("/v1/completions", json={}).json()))
    for path, request in _PROBES:
        replies.append((path, server.complete(request, path)))
        with server.stream(request | {"stream_options": {"include_usage": True}}, path) as events:
            replies += [(f"{path} streamed", event) for event in events]
    lines |= {f"reply {path} {field}" for path, reply in replies for field in _reply_fields(reply)}

    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        lines |= {f"metric {family.type} {sample.name} {label}" for sample in family.samples for label in sample.labels}
    return lines
