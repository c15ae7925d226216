"""Exports traces through OpenTelemetry's SDK. Spans hold ids, counts and times, and never a user's text.

    llm_request    router     the child of the client's `traceparent`, if it sent one
      decode       worker     one for each choice, and one more for each migration
      prefill      worker     one for each grant
      transfer     worker     from a grant's first write to its last

A worker's span is a child of the request's, and not of another worker's, since a worker that dies exports nothing.
"""

import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from kvbaton.refusals import InputError

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_FLUSH_TIMEOUT_S = 1.0


class Tracer:
    """The SDK exports on a thread, from a bounded queue. With a dead collector it drops spans, and logs that."""

    def __init__(self, endpoint: str, service: str, instance: str) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import OTELResourceDetector, Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
        except ImportError:
            raise InputError("--otlp-traces-endpoint needs OpenTelemetry: pip install 'kvbaton[otel]'") from None
        if not urlsplit(endpoint).path.strip("/"):
            endpoint = endpoint.rstrip("/") + "/v1/traces"
        defaults = Resource.create({"service.name": f"kvbaton-{service}", "service.instance.id": instance})
        # OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES win over the defaults.
        resource = defaults.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("kvbaton")
        self._propagator = TraceContextTextMapPropagator()

    def start(self, name: str, headers: Mapping[str, str], seconds_ago: float, is_server: bool = False) -> "Span":
        """Starts a span under the parent that `headers` name. Without a valid `traceparent`, it begins a trace."""
        from opentelemetry.trace import SpanKind

        kind = SpanKind.SERVER if is_server else SpanKind.INTERNAL
        began = time.time_ns() - int(seconds_ago * 1e9)
        return self._tracer.start_span(name, self._propagator.extract(headers), kind, start_time=began)

    def context_of(self, span: "Span") -> str:
        """Returns the span's `traceparent` and `tracestate` as one string, which messages carry to workers.

        The string is empty for a span that was not sampled, so that workers spend nothing on that request.
        """
        from opentelemetry.trace import set_span_in_context

        headers: dict[str, str] = {}
        self._propagator.inject(headers, set_span_in_context(span))
        return f"{headers['traceparent']} {headers.get('tracestate', '')}" if span.is_recording() else ""

    def record(self, name: str, trace_context: str, seconds: float, attributes: Mapping[str, Any]) -> None:
        """Records a worker's span that has just ended. `trace_context` is what `context_of` gave for its parent."""
        traceparent, _, tracestate = trace_context.partition(" ")
        span = self.start(name, {"traceparent": traceparent, "tracestate": tracestate}, seconds_ago=seconds)
        end_span(span, {f"kvbaton.{key}": value for key, value in attributes.items()})

    def close(self) -> None:
        """Sends what is left, but does not wait out a dead collector's retries."""
        flushing = threading.Thread(target=self._provider.force_flush, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_TIMEOUT_S)


def end_span(span: "Span", attributes: Mapping[str, Any], failed: bool = False) -> None:
    from opentelemetry.trace import StatusCode

    span.set_attributes(attributes)
    if failed:
        span.set_status(StatusCode.ERROR)
    span.end()
