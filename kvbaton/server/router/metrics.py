"""Exports Prometheus metrics from each worker's last report, and from the router's own timings."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from kvbaton.server.protocol import step_times
from kvbaton.server.protocol.messages import Report
from kvbaton.server.router.dispatcher import Dispatcher
from kvbaton.server.router.exposition import Count, Histogram, format_labels, header, histogram_samples, sample
from kvbaton.server.router.gateway_metrics import gateway_gauges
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
    "kv_fetches_total": "Times that another worker was asked for pages from its cache.",
    "kv_fetched_tokens_total": "Tokens whose pages came from another worker's cache.",
    "kv_fetch_misses_total": "Fetches whose holder had fewer pages than was believed.",
    "kv_fetch_failures_total": "Fetches whose holder died or went silent, or whose write or checksum failed.",
    "kv_fetches_skipped_total": "Fetches not made, because computing the pages was expected to be faster.",
    "kv_ends_kept_total": "Partial pages kept at the end of a prompt or an answer, for the next turn to go on from.",
    "kv_ends_skipped_total": "Prompts' ends that were not kept, because the pool had no page to spare.",
    "kv_pages_unreported_total": "Cached pages that routers were not told of, because their index was full.",
    "recomputed_tokens_total": "Tokens that decode computed because a copy failed or was lost.",
    "num_retractions_total": "Sequences retracted, to make room for an earlier or more urgent one.",
    "nan_logits_total": "Sequences that failed because their logits were NaN or infinite.",
    "weight_loads_total": "Updates loaded.",
    "weight_load_failures_total": "Times that the current weights could not be loaded.",
    "weight_cache_fallbacks_total": "Private copies of the weights, made because the weight cache could not hold them.",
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
    "num_displaced_total": "Waiting requests that got a 429, so that a more urgent one could take their place.",
    "dropped_reasoning_tokens_total": "Tokens of answers that a next turn missed, since it left out the reasoning.",
    "retokenized_tokens_total": "Tokens of answers that a next turn missed, since it split the text otherwise.",
    "edited_tokens_total": "Tokens of answers that a next turn missed, since it changed the text.",
}
OUTCOMES = ("ok", "aborted", "disconnected", "rejected", "unavailable", "error")
_ROUTER = format_labels(worker="router", role="router")  # the labels of the router's own series
# These are vLLM's bounds: 1, 2, 5, 10, 20, 50 and so on.
_TOKEN_BUCKETS = [digit * 10**power for power in range(7) for digit in (1, 2, 5)]
_STEP_TIME = "kvbaton:step_time_seconds"
_WORKER_HEADERS = [
    *(header(f"kvbaton:{name}", "gauge", text) for name, text in WORKER_GAUGES.items()),
    *(header(f"kvbaton:{name}", "counter", text) for name, text in WORKER_COUNTERS.items()),
    header(_STEP_TIME, "histogram", "A worker's steps."),
]


def _counters_by_role(worker: RemoteWorker) -> Iterator[tuple[str, Mapping[str, float]]]:
    """Yields the labels and the counters for each role that the worker has had.

    Work stays under the role in which it was done. If a switch moved a total to other labels,
    Prometheus would take all of it for new work.
    """
    totals = worker.report.metrics
    in_other_role = worker.report.other_role_counters
    in_this_role = {name: totals[name] - in_other_role.get(name, 0) for name in totals}
    yield format_labels(worker=worker.info.id, role=worker.info.role), in_this_role
    if in_other_role:
        yield format_labels(worker=worker.info.id, role=worker.info.switched().role), in_other_role


def _worker_samples(worker: RemoteWorker) -> list[str]:
    """Returns the worker's lines under each of `_WORKER_HEADERS`."""
    labels = format_labels(worker=worker.info.id, role=worker.info.role)
    metrics = worker.report.metrics
    gauges = [sample(f"kvbaton:{name}", labels, metrics.get(name, 0)) for name in WORKER_GAUGES]
    by_role = [_counter_samples(*role) for role in _counters_by_role(worker)]
    return gauges + list(map("".join, zip(*by_role, strict=True)))


def _counter_samples(labels: str, counters: Mapping[str, float]) -> list[str]:
    lines = [sample(f"kvbaton:{name}", labels, counters.get(name, 0)) for name in WORKER_COUNTERS]
    counts = step_times.bucket_counts(counters)
    total_s = step_times.total_seconds(counters)
    return [*lines, histogram_samples(_STEP_TIME, labels, step_times.BUCKETS_S, counts, total_s)]


class _Rendered(NamedTuple):
    report: Report
    samples: list[str]  # made from that report


class Metrics:
    """A scrape sends no message, and writes again only the lines of workers that have reported."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._rendered: dict[RemoteWorker, _Rendered] = {}
        self._histograms: list[Histogram] = []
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
        self.prompt_tokens = self._histogram("request_prompt_tokens", "Each prompt's length.", _TOKEN_BUCKETS)
        self.generation_tokens = self._histogram(
            "request_generation_tokens",
            "Each answer's length.",
            _TOKEN_BUCKETS,
        )
        self.requests = {outcome: Count() for outcome in OUTCOMES}

    def render(self) -> bytes:
        lines = chain(
            [gateway_gauges(self._dispatcher)],
            self._worker_lines(),
            self._router_lines(),
            (histogram.render() for histogram in self._histograms),
        )
        return "".join(lines).encode()

    def _histogram(self, name: str, text: str, bounds: Sequence[float] = step_times.BUCKETS_S) -> Histogram:
        self._histograms.append(Histogram(f"kvbaton:{name}", text, _ROUTER, bounds))
        return self._histograms[-1]

    def _worker_lines(self) -> Iterator[str]:
        earlier = self._rendered
        self._rendered = {}
        for worker in self._dispatcher.workers.values():
            if worker.state == "lost":
                continue
            rendered = earlier.get(worker)
            if rendered is None or rendered.report is not worker.report:
                rendered = _Rendered(worker.report, _worker_samples(worker))
            self._rendered[worker] = rendered
        columns = (rendered.samples for rendered in self._rendered.values())
        return chain.from_iterable(zip(_WORKER_HEADERS, *columns, strict=True))

    def _router_lines(self) -> Iterator[str]:
        dispatcher = self._dispatcher
        name = "kvbaton:num_workers_ready"
        yield header(name, "gauge", "Workers that take new requests.")
        for role in ("prefill", "decode"):
            yield sample(name, format_labels(worker="router", role=role), len(dispatcher.ready_workers(role)))
        name = "kvbaton:kv_pages_indexed"
        yield header(name, "gauge", "Cached pages of all the workers that this router knows of.")
        yield sample(name, _ROUTER, sum(len(worker.cache.keys) for worker in dispatcher.workers.values()))
        for counter, text in ROUTER_COUNTERS.items():
            yield header(f"kvbaton:{counter}", "counter", text)
            yield sample(f"kvbaton:{counter}", _ROUTER, dispatcher.counters[counter])
        name = "kvbaton:requests_total"
        yield header(name, "counter", "Completion requests.")
        for outcome, count in self.requests.items():
            yield sample(name, f'outcome="{outcome}",{_ROUTER}', count.value)
