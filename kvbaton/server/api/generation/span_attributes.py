"""The attributes of a request's span. Only names that OpenTelemetry's GenAI conventions define start with `gen_ai`."""

from typing import TYPE_CHECKING, Any

from kvbaton.server.api.generation.request import GenerationRequest
from kvbaton.server.api.generation.timeline import Phases

if TYPE_CHECKING:
    from kvbaton.server.api.generation.generation import Generation


def span_attributes(generation: "Generation", request_id: str, outcome: str, phases: Phases) -> dict[str, Any]:
    request, usage, stats = generation.request, generation.usage(), generation.stats()
    finish_reasons = [generation.choice(index).finish_reason for index in range(len(request.choices))]
    attributes = _request_attributes(request) | {
        "gen_ai.response.id": generation.id,
        "gen_ai.response.model": request.tokenizer.model_name,
        "gen_ai.response.finish_reasons": [reason for reason in finish_reasons if reason],
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "kvbaton.request_id": request_id,
        "kvbaton.outcome": outcome,
        "kvbaton.time_in_queue": phases.queue,
        **{f"kvbaton.{name}": stats[name] for name in ("migrations", "recomputed_tokens", "weight_version")},
    }
    if usage.completion_tokens:
        attributes["gen_ai.response.time_to_first_chunk"] = phases.prepare + phases.queue + phases.prefill
    if outcome == "error":
        attributes["error.type"] = "_OTHER"  # the conventions' word for an error that has no class of its own
    return attributes


def _request_attributes(request: GenerationRequest) -> dict[str, Any]:
    """Stop strings are left out, since they are the user's text."""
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
    }
