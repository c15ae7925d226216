"""Spans as a collector on loopback gets them, decoded with OpenTelemetry's own protobuf classes."""

import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from kvbaton.server.tracing import Tracer
from tests.support.deploy import Cluster, body, join, run_kvbaton, until

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACE_STATE = "ot=th:0,vendor=a b"


class Collector(ThreadingHTTPServer):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            self.server.exports.append(self.rfile.read(int(self.headers["content-length"])))
            self.server.is_answering.wait()
            self.send_response(200)
            self.end_headers()

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.exports, self.is_answering = [], threading.Event()
        self.is_answering.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def spans(self, trace):
        """Each with the id of the process that made it."""
        return [
            (attributes(group.resource)["service.instance.id"], span)
            for export in self.exports
            for group in ExportTraceServiceRequest.FromString(export).resource_spans
            for scope in group.scope_spans
            for span in scope.spans
            if span.trace_id.hex() == trace
        ]


def attributes(owner):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, checkpoints):
    with Collector() as collector:
        flag = {"otlp_traces_endpoint": f"http://127.0.0.1:{collector.server_port}"}
        with Cluster(
            tmp_path_factory.mktemp("traces"), checkpoints["deepseek"], decode=({}, {}), router=flag, **flag
        ) as it:
            it.collector = collector
            yield it
        collector.is_answering.set()
        collector.shutdown()


def test_a_request_is_one_trace_under_the_clients_parent_across_a_migration(cluster, reference):
    request = body("a private word " * 8, max_tokens=60)
    for worker in cluster.decodes:
        worker.set(step_delay=0.05)
    cluster.http.headers["traceparent"] = f"00-{'1' * 32}-{PARENT}-00"  # the client does not sample this one
    cluster.complete(body(20, 2))
    cluster.http.headers["traceparent"] = f"00-{TRACE}-{PARENT}-01"
    cluster.http.headers["tracestate"] = TRACE_STATE
    with cluster.stream(request) as events:
        first, (killed,) = next(events), [each["id"] for each in cluster.workers("decode") if each["running"]]
        cluster.busy("decode").kill()
        reply = join([first, *events])
    del cluster.http.headers["traceparent"], cluster.http.headers["tracestate"]
    reference.check(cluster, [request], [reply], drafts=False)

    names = ["decode", "llm_request", "prefill", "prefill", "transfer", "transfer"]
    until(lambda: sorted(span.name for _, span in cluster.collector.spans(TRACE)) == names)
    (_, root), *children = sorted(cluster.collector.spans(TRACE), key=lambda pair: pair[1].name != "llm_request")
    stats = reply["stats"]
    assert root.parent_span_id.hex() == PARENT
    assert [attributes(event)["kvbaton.worker"] for event in root.events] == [killed, stats["decode_worker"]]
    assert (attributes(root)["gen_ai.usage.output_tokens"], attributes(root)["kvbaton.migrations"]) == (60, 1)
    names_of_ours = {name for name in attributes(root) if name.startswith("gen_ai.")}
    assert names_of_ours <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    assert attributes(root)["gen_ai.operation.name"] == "text_completion"
    assert [each.string_value for each in attributes(root)["gen_ai.response.finish_reasons"].values] == ["length"]
    for process, span in children:
        assert span.trace_state == root.trace_state == TRACE_STATE
        assert span.parent_span_id == root.span_id
        assert process == stats["decode_worker" if span.name == "decode" else "prefill_worker"]
        assert root.start_time_unix_nano < span.start_time_unix_nano < span.end_time_unix_nano
    assert not cluster.collector.spans("1" * 32)
    assert not any(b"private" in export for export in cluster.collector.exports)


def test_a_collector_that_hangs_holds_up_neither_requests_nor_an_exit(cluster, reference):
    cluster.collector.is_answering.clear()
    num_exports = len(cluster.collector.exports)
    cluster.complete(body(20, 2))
    until(lambda: len(cluster.collector.exports) > num_exports)
    reference.check(cluster, [body(20, 2) for _ in range(8)])
    for role in cluster.router, cluster.prefill:
        role.signal(signal.SIGTERM)
        role.process.join(30)
        assert role.process.exitcode == 0


@pytest.mark.parametrize(
    ("environment", "service"),
    [
        ({}, "kvbaton-router"),
        ({"OTEL_SERVICE_NAME": "chat-eu"}, "chat-eu"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=chat-us"}, "chat-us"),
    ],
)
def test_the_environment_can_name_the_service(monkeypatch, environment, service):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with Collector() as collector:
        tracer = Tracer(f"http://127.0.0.1:{collector.server_port}", "router", "router-1")
        tracer.start("llm_request", {}, seconds_ago=0).end()
        tracer.close()
        until(lambda: collector.exports)
        collector.shutdown()
    resource = attributes(ExportTraceServiceRequest.FromString(collector.exports[0]).resource_spans[0].resource)
    assert (resource["service.name"], resource["service.instance.id"]) == (service, "router-1")


def test_a_grpc_address_is_refused():
    done = run_kvbaton("router", "--bootstrap=127.0.0.1:1", "--otlp-traces-endpoint=grpc://127.0.0.1:4317")
    assert done.returncode != 0 and "gRPC" in done.stderr
