"""Pages of the real models' sizes, on a worker of two ranks: no step waits for a checksum or a copy of one."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from kvbaton.engine.cache.prefault import Prefaulter
from kvbaton.server.options import ServerOptions
from tests.support import ROOT, tiny
from tests.support.deploy import body, until
from tests.support.redis_server import redis_server

PAGE_SIZE = 128


@pytest.mark.parametrize(("megabytes", "latent_width"), [(3, 1536), pytest.param(24, 11776, marks=pytest.mark.slow)])
def test_steps_go_on_while_any_rank_is_stuck_in_a_checksum_or_a_copy(deploy, tmp_path, megabytes, latent_width):
    model = tiny.write_checkpoint(tmp_path / "model", "deepseek", kv_lora_rank=latent_width)
    common = {"model_path": model, "page_size": PAGE_SIZE, "tp_slices": 2, "speculative_num_steps": 0}
    common |= {"max_total_tokens": 6 * PAGE_SIZE, "hicache_size": 0}
    store = {"hicache_storage": tmp_path / "store"}
    cluster = deploy(prefill=(), **common, **store)  # this first worker fills the store, and is the reference
    cluster.decode.set(untraced=True)
    stored = [body(tiny.prompt(PAGE_SIZE + 1, n), 2) for n in range(3)]
    expected = [cluster.complete(request) for request in stored]
    until(lambda: cluster.metric("store_writes_total") == len(stored))
    cluster.decode.kill()

    ranks = cluster.add_ranks("decode", tp_size=2)
    prefill = cluster.add("prefill")
    for process in (*ranks, prefill):
        process.set(untraced=True)
    cluster.wait_for(ranks[0], prefill)

    def while_held(process, rule, request):
        """A store's page that is held past its timeout is a miss, and the load is cancelled under the copy."""
        process.set(untraced=True, **{rule: True})
        with ThreadPoolExecutor(1) as thread:
            reply = thread.submit(cluster.complete, request)
            process.wait_at(rule)
            time.sleep(1.6 * (rule == "hold_broadcasts"))
            assert len(cluster.complete(body(1, 5))["choices"][0]["token_ids"]) == 5
            assert not reply.done()
            process.set(untraced=True)
            return reply.result()

    hit = cluster.complete(stored[0])
    assert hit["usage"]["prompt_tokens_details"]["cached_tokens"] == PAGE_SIZE
    assert (cluster.metric("store_hits_total", "decode"), hit["stats"]["transferred_tokens"]) == (1, 0)
    replies = [hit, *map(while_held, ranks, ["hold_broadcasts"] * 2, stored[1:])]
    assert [reply["choices"] for reply in replies] == [reply["choices"] for reply in expected]

    before = cluster.metric("kv_transfer_bytes_total")
    for n, rank in enumerate(ranks):
        assert while_held(rank, "hold_checksums", body(9 + n, 2))["stats"]["transferred_tokens"] == 8 + n
    assert (cluster.metric("kv_transfer_bytes_total") - before) // 2e6 == megabytes
    assert cluster.metric("recomputed_tokens_total") == cluster.metric("kv_checksum_failures_total") == 0
    cluster.wait_clean()


def test_the_next_unused_pages_are_mapped_ahead_and_keep_their_bytes():
    page_bytes = 32 << 20
    memory = np.zeros((8, page_bytes + 64), np.uint8)
    prefaulter, process = Prefaulter(memory), psutil.Process()
    memory[2, 5] = 7
    before = process.memory_info().rss
    prefaulter.on_used(0)
    prefaulter._thread.shutdown()
    assert round((process.memory_info().rss - before) / page_bytes) == 4
    assert memory[2, 5] == 7


def test_the_default_host_tier_has_room_for_the_largest_pages():
    assert ServerOptions().host_tier_bytes(page_bytes=24_000_000) == 250_000_000
    assert ServerOptions().host_tier_bytes(page_bytes=735_000_000) == 4 * 735_000_000
    assert ServerOptions(hicache_size=0).host_tier_bytes(page_bytes=735_000_000) == 0


@pytest.mark.slow
def test_a_page_of_kimi_k3s_size_passes_through_every_tier(deploy, tmp_path):
    """It is over Redis's limit for a value, and the pool's last page starts past 2 GiB. This takes 12 GB of memory."""
    heads = {"num_heads": 96, "head_dim": 128, "short_conv_kernel_size": 4}
    layers = {"kda_layers": list(range(1, 70)), "full_attn_layers": [70]}
    config = json.loads((ROOT / "benchmarks/thin-hybrid/config.json").read_text())
    config |= {"num_hidden_layers": 70, "first_k_dense_replace": 70, "linear_attn_config": heads | layers}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"model_path": tmp_path, "load_format": "dummy", "page_size": 32, "speculative_num_steps": 0}
    with redis_server(tmp_path / "redis") as redis:
        options |= {"max_total_tokens": 5 * 32, "hicache_storage": redis.url}
        cluster = deploy(prefill=(), decode=(), router={"open_admin_routes": True}, **options)
        decode = cluster.add("decode", rules={"untraced": True})
        cluster.wait_for(decode, cluster.add("prefill", max_total_tokens=2 * 32, hicache_size=0))
        long, short = body([1] * 33, 2), body([2, 3], 18, cache_salt="")
        expected, first = cluster.complete(long), cluster.complete(short)
        turn = body(short["prompt"] + first["choices"][0]["token_ids"], 2)
        from_pool = cluster.complete(turn)
        for number in range(4):
            cluster.complete(body([4, number], 18))
        from_host = cluster.complete(turn)
        assert from_host["choices"] == from_pool["choices"] and from_host["stats"]["host_tier_tokens"] == 19

        until(lambda: cluster.metric("store_writes_total"))
        assert sum(map(redis.client.strlen, redis.client.scan_iter())) > 512 << 20
        cluster.http.post("/flush_cache").raise_for_status()
        from_store, handed_off = cluster.complete(long), cluster.complete(turn)
        assert from_store["choices"] == expected["choices"] and from_store["stats"]["store_tokens"] == 32
        assert handed_off["choices"] == from_pool["choices"] and handed_off["stats"]["transferred_tokens"] == 19
        assert cluster.metric("kv_transfer_failures_total") == cluster.metric("store_errors_total") == 0
