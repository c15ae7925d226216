"""Makes the attributes of a request's span.

Only the names that OpenTelemetry's GenAI conventions define start with `gen_ai`.
"""

from typing import Any

from kvbaton.server.api.generation.choice import Choice
from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.api.generation.timeline import Phases
from kvbaton.server.api.generation.usage import Usage
from kvbaton.server.api.http.json_object import Json


def request_attributes(request: GenerationRequest, request_id: str) -> dict[str, Any]:
    """Leaves out the stop strings, since they are the user's text."""
    params = request.choices[0].params
    return {
        "gen_ai.operation.name": "chat" if request.chat else "text_completion",
        "gen_ai.provider.name": "kvbaton",
        "gen_ai.request.model": request.tokenizer.model_name,
        "gen_ai.request.stream": request.stream,
        "gen_ai.request.choice.count": request.choices_per_prompt,
        "gen_ai.request.max_tokens": params.max_tokens,
        "gen_ai.request.seed": request.seed,
        "gen_ai.request.temperature": params.temperature,
        "gen_ai.request.top_k": params.top_k,
        "gen_ai.request.top_p": params.top_p,
        "gen_ai.request.presence_penalty": params.presence_penalty,
        "gen_ai.request.frequency_penalty": params.frequency_penalty,
        "gen_ai.response.model": request.tokenizer.model_name,
        "kvbaton.request_id": request_id,
    }


def reply_attributes(
    *, reply_id: str, outcome: str, choices: list[Choice], usage: Usage, phases: Phases, stats: Json
) -> dict[str, Any]:
    finish_reasons = [choice.finish_reason for choice in choices if choice.finish_reason]
    attributes = {
        "gen_ai.response.id": reply_id,
        "gen_ai.response.finish_reasons": finish_reasons,
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "kvbaton.outcome": outcome,
        "kvbaton.time_in_queue": phases.queue,
        "kvbaton.migrations": stats["migrations"],
        "kvbaton.recomputed_tokens": stats["recomputed_tokens"],
        "kvbaton.weight_version": stats["weight_version"],
    }
    if usage.completion_tokens:
        first_token_s = phases.prepare + phases.queue + phases.prefill
        attributes["gen_ai.response.time_to_first_chunk"] = first_token_s
    if outcome == "error":
        # This is the conventions' word for an error that has no class of its own.
        attributes["error.type"] = "_OTHER"
    return attributes
