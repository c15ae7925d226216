"""Pages of the real models' sizes, on a worker of two ranks: no step waits for a checksum or a copy of one."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny
from tests.support.deploy import body, until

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
