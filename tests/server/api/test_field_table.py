"""The table of request fields knows all that the installed SDKs can send, and all that any route declares."""

from typing import get_args, get_origin, get_type_hints

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from typing_extensions import is_typeddict

from kvbaton import SamplingParams
from kvbaton.server.api.anthropic.schema import MessagesRequest
from kvbaton.server.api.generation.field_table import CHANGES_ANSWER, NO_EFFECT, is_known
from kvbaton.server.api.generation.schema import ChatRequest, CompletionRequest
from kvbaton.server.api.http.body import Body
from kvbaton.server.api.responses.schema import ResponsesRequest
from kvbaton.server.api.sglang.schema import GenerateRequest

# The objects that hold settings. Messages, items and tools have tests of their own.
NESTED = ("reasoning", "text", "thinking", "output_config", "stream_options")


def members(annotation):
    """Yields the classes in a union, whatever it is wrapped in."""
    if get_origin(annotation) is None:
        yield annotation
    for argument in get_args(annotation):
        yield from members(argument)


def sdk_paths(params):
    for name, annotation in get_type_hints(params).items():
        yield name
        if name in NESTED:
            for member in filter(is_typeddict, members(annotation)):
                yield from (f"{name}.{inner}" for inner in get_type_hints(member))


def declared_paths(body):
    for name, field in body.model_fields.items():
        yield name
        for member in members(field.annotation):
            if isinstance(member, type) and issubclass(member, Body):
                yield from (f"{name}.{inner}" for inner in member.model_fields)


@pytest.mark.parametrize(
    ("body", "params"),
    [
        (CompletionRequest, completion_create_params.CompletionCreateParamsStreaming),
        (ChatRequest, chat_create_params.CompletionCreateParamsStreaming),
        (ResponsesRequest, response_create_params.ResponseCreateParamsStreaming),
        (MessagesRequest, message_create_params.MessageCreateParamsStreaming),
        (MessagesRequest, beta_message_create_params.MessageCreateParamsStreaming),
    ],
)
def test_every_parameter_of_the_sdks_is_declared_or_classified(body, params):
    paths = set(sdk_paths(params))
    assert {"model", "stream"} < paths and any("." in path for path in paths)
    assert {path for path in paths - set(declared_paths(body)) if not is_known(path)} == set()


def test_a_field_that_one_route_honours_is_classified_for_the_others():
    bodies = (CompletionRequest, ChatRequest, GenerateRequest, ResponsesRequest, MessagesRequest)
    names = {name for body in bodies for name in body.model_fields} | SamplingParams().as_body().keys()
    assert {name for name in names if not is_known(name)} == set()


def test_no_field_is_in_both_classes():
    assert NO_EFFECT.isdisjoint(CHANGES_ANSWER)
