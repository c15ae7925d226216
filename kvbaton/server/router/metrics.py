"""Exports Prometheus metrics from each worker's last report, and from the router's own timings."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from kvbaton.server.protocol import step_times
from kvbaton.server.router.dispatcher import Dispatcher
from kvbaton.server.router.placement import RemoteWorker

WORKER_GAUGES = {
    "num_requests_running": "Requests that hold pages and are being computed.",
    "num_requests_waiting": "Requests that wait for pages, or for copies of them.",
    "kv_cache_usage_perc": "The share of the pool that is held, from 0 to 1.",
    "kv_pages": "Pages in the pool.",
    "kv_pages_held": "Pages held by a sequence, a step or a copy; not those merely cached.",
    "kv_pages_quarantined": "Held pages that wait on a silent peer.",
    "num_weight_sets": "Sets of weights in memory; two while an update takes over.",
}
WORKER_COUNTERS = {
    "prompt_tokens_total": "Prompt tokens of the requests that a decode worker took, or a prefill worker scored.",
    "generation_tokens_total": "Tokens generated.",
    "prefill_tokens_total": "Prompt tokens computed on this worker.",
    "prefix_cache_queries_total": "Prompt tokens looked for in caches.",
    "prefix_cache_hits_total": "Prompt tokens found in caches. Decode includes its prefill workers' hits.",
    "spec_decode_num_draft_tokens_total": "Tokens drafted.",
    "spec_decode_num_accepted_tokens_total": "Drafts accepted.",
    "kv_transfer_bytes_total": "Bytes received from prefill workers.",
    "kv_sent_bytes_total": "Bytes written to decode workers.",
    "kv_transfer_failures_total": "Grants that failed (decode) and writes that failed (prefill).",
    "kv_checksum_failures_total": "Pages rejected on arrival.",
    "recomputed_tokens_total": "Tokens that decode computed because a copy failed or was lost.",
    "num_retractions_total": "Sequences retracted, to make room for an earlier one.",
    "nan_logits_total": "Sequences that failed because their logits were NaN or infinite.",
    "weight_loads_total": "Updates loaded.",
    "weight_load_failures_total": "Times that the current weights could not be loaded.",
    "role_switches_total": "Changes of role.",
    "cache_flushes_total": "Flushes of the pool's cached pages and the host tier.",
    "host_hits_total": "Pages loaded from the host tier.",
    "host_misses_total": "Loads from the host tier that ended at a missing page.",
    "host_writes_total": "Pages saved to the host tier.",
    "host_errors_total": "Loads from the host tier that failed.",
    "store_hits_total": "Pages loaded from the shared store.",
    "store_misses_total": "Loads from the store that ended at a page that was missing, bad or late.",
    "store_writes_total": "Pages saved to the store.",
    "store_rejected_total": "Objects in the store that were cut, corrupt or foreign.",
    "store_errors_total": "Reads and writes that the store failed, or that were skipped just after a failure.",
    "store_dropped_writes_total": "Pages not saved because the store was too far behind.",
}
ROUTER_COUNTERS = {
    "num_migrations_total": "Requests moved to another worker.",
    "num_aborted_total": "Sequences that an administrator aborted, or that outlived their weights.",
    "num_held_for_reader_total": "Times that a sequence was stopped until its client had read what it had.",
    "prefill_unavailable_total": "Requests that decode had to prefill, since no prefill worker could take them.",
}
_LABELS = ["worker", "role"]
_ROUTER = ["router", "router"]  # the labels' values in the router's own series
OUTCOMES = ("ok", "aborted", "disconnected", "rejected", "unavailable", "error")


class Histogram:
    """Replaces prometheus_client's histogram, which takes two locks for each observation.

    We make an observation for each token.
    """

    def __init__(self, name: str, text: str) -> None:
        self._name = name
        self._text = text
        self._counts = [0] * (len(step_times.BUCKETS_S) + 1)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(step_times.BUCKETS_S, seconds)] += 1
        self._sum += seconds

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(f"kvbaton:{self._name}", self._text, labels=_LABELS)
        family.add_metric(_ROUTER, step_times.cumulative(self._counts), self._sum)
        yield family


def _counters_by_role(worker: RemoteWorker) -> Iterator[tuple[list[str], Mapping[str, float]]]:
    """Yields the labels and the counters for each role that the worker has had.

    Work stays under the role in which it was done. If a switch moved a total to other labels,
    Prometheus would take all of it for new work.
    """
    totals = worker.report.metrics
    in_other_role = worker.report.other_role_counters
    in_this_role = {name: totals[name] - in_other_role.get(name, 0) for name in totals}
    yield [worker.info.id, worker.info.role], in_this_role
    if in_other_role:
        yield [worker.info.id, worker.info.switched().role], in_other_role


class Metrics:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.time_to_first_token = self._histogram(
            "time_to_first_token_seconds",
            "From arrival to the first token.",
        )
        self.inter_token_latency = self._histogram(
            "inter_token_latency_seconds",
            "Between a request's steps.",
        )
        self.request_latency = self._histogram(
            "e2e_request_latency_seconds",
            "From arrival to the end of the reply.",
        )
        self.queue_time = self._histogram(
            "request_queue_time_seconds",
            "Waiting for a worker, before the first token.",
        )
        self.prefill_time = self._histogram(
            "request_prefill_time_seconds",
            "The rest of the wait for the first token.",
        )
        self.transfer_time = self._histogram(
            "request_transfer_time_seconds",
            "Writing a request's pages to decode.",
        )
        self.decode_time = self._histogram(
            "request_decode_time_seconds",
            "From the first token to the last.",
        )
        requests = Counter(
            "kvbaton:requests_total",
            "Completion requests.",
            [*_LABELS, "outcome"],
            registry=self._registry,
        )
        self.requests = {outcome: requests.labels(*_ROUTER, outcome) for outcome in OUTCOMES}

    def _histogram(self, name: str, text: str) -> Histogram:
        histogram = Histogram(name, text)
        self._registry.register(histogram)
        return histogram

    def collect(self) -> Iterator[Metric]:
        workers = [worker for worker in self._dispatcher.workers.values() if worker.state != "lost"]
        for name, text in WORKER_GAUGES.items():
            gauge = GaugeMetricFamily(f"kvbaton:{name}", text, labels=_LABELS)
            for worker in workers:
                gauge.add_metric([worker.info.id, worker.info.role], worker.report.metrics.get(name, 0))
            yield gauge
        series = [each for worker in workers for each in _counters_by_role(worker)]
        for name, text in WORKER_COUNTERS.items():
            family = CounterMetricFamily(f"kvbaton:{name}", text, labels=_LABELS)
            for labels, counters in series:
                family.add_metric(labels, counters.get(name, 0))
            yield family
        steps = HistogramMetricFamily("kvbaton:step_time_seconds", "A worker's steps.", labels=_LABELS)
        for labels, counters in series:
            buckets = step_times.cumulative_buckets(counters)
            steps.add_metric(labels, buckets, step_times.total_seconds(counters))
        yield steps
        ready = GaugeMetricFamily(
            "kvbaton:num_workers_ready",
            "Workers that take new requests.",
            labels=_LABELS,
        )
        for role in ("prefill", "decode"):
            ready.add_metric(["router", role], len(self._dispatcher.ready_workers(role)))
        yield ready
        for name, text in ROUTER_COUNTERS.items():
            family = CounterMetricFamily(f"kvbaton:{name}", text, labels=_LABELS)
            family.add_metric(_ROUTER, self._dispatcher.counters[name])
            yield family

    def render(self) -> bytes:
        return generate_latest(self._registry)
