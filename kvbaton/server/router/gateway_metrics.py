"""Shows a whole deployment's load as that of one vLLM server, which is how gateways read a backend."""

from typing import NamedTuple

from kvbaton.server.router.dispatcher import Dispatcher
from kvbaton.server.router.exposition import format_labels, header, sample
from kvbaton.server.router.placement import RemoteWorker


class RequestCounts(NamedTuple):
    running: int
    waiting: int


def count_requests(dispatcher: Dispatcher) -> RequestCounts:
    """Counts the sequences of the whole deployment.

    Every request is on a decode worker from its arrival, and waits there while a prefill worker
    computes its prompt. In vLLM such a request is running, so it is counted so here.
    """
    live = [worker for worker in dispatcher.workers.values() if worker.is_live]
    decodes = [worker for worker in live if worker.info.role == "decode"]
    prefills = [worker for worker in live if worker.info.role == "prefill"]
    num_in_prefill = _total(prefills, "num_requests_running")
    num_running = _total(decodes, "num_requests_running") + num_in_prefill
    num_waiting = max(0, _total(decodes, "num_requests_waiting") - num_in_prefill)
    return RequestCounts(num_running, num_waiting + len(dispatcher.unassigned))


def gateway_gauges(dispatcher: Dispatcher) -> str:
    """Writes one series of each gauge, since llm-d reads only the first."""
    requests = count_requests(dispatcher)
    pools = dispatcher.ready_workers("decode")  # a draining worker's pool is no room for a new request
    num_pages = _total(pools, "kv_pages")
    usage = _total(pools, "kv_pages_held") / num_pages if num_pages else 0.0
    page_size = max((worker.info.page_size for worker in pools), default=0)
    gauges = [
        _gauge("num_requests_running", "Requests that are being prefilled or decoded.", requests.running),
        _gauge("num_requests_waiting", "Requests that wait.", requests.waiting),
        _gauge("kv_cache_usage_perc", "The share of the decode workers' pools that is held.", usage),
        _gauge(
            "cache_config_info",
            "The size of a page, and the pages in the decode workers' pools.",
            1,
            block_size=page_size,
            num_gpu_blocks=num_pages,
        ),
    ]
    return "".join(gauges)


def _total(workers: list[RemoteWorker], name: str) -> int:
    return int(sum(worker.report.metrics.get(name, 0) for worker in workers))


def _gauge(name: str, text: str, value: float, **more_labels: int) -> str:
    labels = format_labels(worker="router", role="router", **more_labels)
    return header(f"vllm:{name}", "gauge", text) + sample(f"vllm:{name}", labels, value)
