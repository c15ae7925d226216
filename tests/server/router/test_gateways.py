"""A gateway reads a deployment as it would one vLLM server."""

import asyncio
import json
from unittest.mock import Mock

from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from kvbaton.server.api import status
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.messages import MetricsReport
from kvbaton.server.router import process
from kvbaton.server.router.metrics import Metrics
from tests.server.router.test_dispatcher import PAGE, REPORT, add_workers, dispatcher_with, submit
from tests.support.deploy import body


def series(page):
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def test_each_vllm_gauge_has_one_series_for_the_whole_deployment():
    dispatcher = dispatcher_with([64, 64])
    add_workers(dispatcher, [64], "prefill")
    metrics = Metrics(dispatcher)
    metrics.render()  # what it keeps of this page must not outlast the next reports
    names = ("num_requests_running", "num_requests_waiting", "kv_pages_held", "kv_pages")
    for id, values in {"decode0": (3, 4, 10, 100), "decode1": (2, 1, 90, 300), "prefill0": (1, 2, 50, 50)}.items():
        dispatcher.receive(id, MetricsReport(dict(zip(names, values, strict=True)), num_switches=0))
    submit(dispatcher, [1] * 100)  # no worker has room, so it waits on the router
    samples = series(metrics.render().decode())
    gauges = [sample for sample in samples if sample.name.startswith("vllm:")]
    assert [(sample.name, sample.value) for sample in gauges] == [
        ("vllm:num_requests_running", 3 + 2 + 1),
        ("vllm:num_requests_waiting", 4 + 1 - 1 + 1),
        ("vllm:kv_cache_usage_perc", 0.25),
        ("vllm:cache_config_info", 1),
    ]
    assert (gauges[-1].labels["block_size"], gauges[-1].labels["num_gpu_blocks"]) == (str(PAGE), "400")
    assert [sample.value for sample in samples if sample.name == "kvbaton:kv_pages_held"] == [10, 90, 50]
    assert json.loads(asyncio.run(status.get_load(Mock(dispatcher=dispatcher))).body) == {"load": 6 + 5}


def test_metrics_from_after_a_switch_wait_for_the_report_of_that_switch():
    dispatcher = dispatcher_with([64])
    dispatcher.receive("decode0", replace(REPORT, metrics={"prefill_tokens_total": 5}))
    dispatcher.receive("decode0", MetricsReport({"prefill_tokens_total": 9}, num_switches=1))
    assert dispatcher.workers["decode0"].report.metrics == {"prefill_tokens_total": 5}


def test_a_scrape_asks_no_worker_but_awaits_the_figures_of_a_request_that_the_router_has_ended(monkeypatch):
    channel = Mock(id="router")
    monkeypatch.setattr(process, "Channel", Mock(return_value=channel))
    monkeypatch.setattr(process, "_REFRESH_WAIT_S", 60)

    async def scrape_after_a_stop_string():
        router = process.Router(ServerOptions(bootstrap="127.0.0.1:1"))
        receive = process.Channel.call_args.args[-1]
        add_workers(router.dispatcher, [64], "decode")
        router.dispatcher.abort(submit(router.dispatcher, [1]))
        channel.send.reset_mock()
        scrape = asyncio.create_task(status.metrics(router))
        await asyncio.sleep(0)
        receive("decode0", MetricsReport({"generation_tokens_total": 7}, num_switches=0))
        return series((await scrape).body.decode())

    samples = asyncio.run(scrape_after_a_stop_string())
    assert [sample.value for sample in samples if sample.name == "kvbaton:generation_tokens_total"] == [7]
    channel.send.assert_not_called()


def test_a_plain_scrape_has_every_finished_request(pair):
    def scrape(query=""):
        totals = {}
        for sample in series(pair.http.get(f"/metrics{query}").text):
            name = sample.name.removeprefix("kvbaton:") + sample.labels.get("le", "")
            totals[name] = totals.get(name, 0) + sample.value
        return totals

    pair.wait_clean()
    for turn in range(5):
        before = scrape()
        pair.complete(body(30, 7, cache_salt=f"scrapes {turn}", n=2))
        after = scrape()
        wanted = {"prefill_tokens_total": 29, "generation_tokens_total": 14, "vllm:num_requests_running": 0}
        wanted |= {"request_prompt_tokens_sum": 30, "request_prompt_tokens_count": 1}
        wanted |= {"request_prompt_tokens_bucket20.0": 0, "request_prompt_tokens_bucket50.0": 1}
        wanted |= {"request_generation_tokens_sum": 14, "request_generation_tokens_count": 2}
        assert {name: after[name] - before[name] for name in wanted} == wanted
        assert after == scrape("?refresh=true")


def test_a_gateways_long_request_id_is_kept(pair):
    id = f"chatcmpl-___prefill_addr_{'h' * 253}:8000___decode_addr_{'h' * 253}:8000_{'0' * 32}"
    response = pair.http.post("/v1/completions", json=body(4, 1), headers={"X-Request-ID": id})
    assert response.headers["X-Request-ID"] == id
