"""Faults that never heal by themselves, with real processes."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.deploy import body, join, until


@pytest.mark.parametrize(
    ("rule", "stuck", "frame"),
    [("hold_steps", "a step", "in watched"), ("hold_ucx_thread", "a transfer thread", "in _run")],
    ids=["step", "transport"],
)
def test_the_watchdog_ends_a_stuck_worker_and_shows_where(deploy, reference, rule, stuck, frame):
    cluster, request = deploy(prefill=[{"watchdog_timeout": 5}]), body(40)
    cluster.prefill.set(**{rule: True})
    if rule == "hold_ucx_thread":
        cluster.prefill.wait_at(rule)
    reference.check(cluster, [request], recomputed=True)
    cluster.prefill.process.join(30)
    assert cluster.prefill.process.exitcode == 1
    assert f"{stuck} has been stuck" in cluster.prefill.log()
    assert frame in cluster.prefill.log()


def test_a_lasting_quarantine_moves_requests_on_and_ends_in_a_restart(deploy, reference):
    cluster = deploy(max_total_tokens=256, timeouts={"LASTING_QUARANTINE_S": 1, "QUARANTINE_RESTART_S": 4})
    cluster.prefill.set(freeze_at_write=1)
    outgrows, small, later = body(100, 100), body(10), body(tiny.prompt(100, 1), 100)
    with cluster.stream(outgrows) as events:  # 13 of the 32 pages are lost, and it needs 25
        until(lambda: cluster.metric("num_migrations_total"))
        replies = [cluster.complete(small)]
        assert cluster.metric("kv_pages_quarantined") == 13
        cluster.decode.process.join(60)
        assert (cluster.decode.process.exitcode, "in quarantine" in cluster.decode.log()) == (1, True)
        cluster.decode.set(step_delay=0.02)
        cluster.decode.start()
        start = [next(events) for _ in range(70)]  # the last of these are the new process's
        cluster.prefill.signal(signal.SIGCONT)  # its write is for a pool that no longer exists
        replies.append(join(start + list(events)))
    reference.check(cluster, [small, outgrows], replies, recomputed=True)
    until(lambda: cluster.metric("kv_transfer_failures_total", "prefill"))
    reference.check(cluster, [later])


def test_pages_that_a_frozen_decode_worker_pins_hold_up_no_other_and_return_when_it_thaws(deploy, reference):
    """Over TCP, a write to a frozen process neither ends nor fails."""
    cluster = deploy(prefill=[{"max_total_tokens": 160}], decode=[{}, {}])
    cluster.prefill.set(hold_writes=True)
    first, small = body(100), body(30)
    with cluster.stream(first) as events:
        cluster.prefill.wait_at("hold_writes")
        victim = cluster.busy("decode")
        victim.signal(signal.SIGSTOP)
        cluster.prefill.set()
        replies = [join(list(events))]
    assert cluster.metric("kv_pages_quarantined", "prefill") == 13
    large = body(tiny.prompt(100, 1))  # it needs 13 of the prefill worker's 20 pages
    replies += cluster.together([large, small])
    assert [reply["stats"]["transferred_tokens"] for reply in replies[1:]] == [0, 29]
    victim.signal(signal.SIGCONT)
    reference.check(cluster, [first, large, small], replies, recomputed=None)
    (after,) = reference.check(cluster, [body(tiny.prompt(100, 2))])
    assert after["stats"]["transferred_tokens"] == 99


@pytest.mark.parametrize("role", ["decode", "prefill"])
def test_of_fifty_requests_only_the_one_that_kills_workers_fails(deploy, reference, role):
    cluster = deploy(**{role: [{}] * 3})
    workers = cluster.decodes if role == "decode" else cluster.prefills
    for worker in workers:
        worker.set(fatal_token=260, hold_steps=True)
    innocent = [body(tiny.prompt(20, n), 20) for n in range(49)]
    with ThreadPoolExecutor() as threads:
        replies = threads.submit(cluster.together, innocent)
        until(lambda: sum(worker["running"] for worker in cluster.workers("decode")) == 49)
        culprit = threads.submit(cluster.http.post, "/v1/completions", json=body([260, *tiny.prompt(20)]))
        until(lambda: cluster.metric("prefix_cache_queries_total", role) == 49 * 19 + 20)
        for worker in workers:
            worker.set(fatal_token=260, step_delay=0.01)
    assert culprit.result().status_code == 500
    assert "workers keep dying" in culprit.result().json()["error"]["message"]
    assert sum(worker.process.is_alive() for worker in workers) == 1
    reference.check(cluster, innocent, replies.result(), recomputed=None)


def test_a_sequence_that_outgrows_its_worker_moves_to_a_larger_one(deploy, reference):
    cluster = deploy(prefill=(), decode=[{"max_total_tokens": 64}, {"max_total_tokens": 256}])
    for worker in cluster.decodes:
        worker.set(step_delay=0.01)
    replies = reference.check(cluster, [body(tiny.prompt(20, n), 100) for n in range(2)])
    assert sorted(reply["stats"]["migrations"] for reply in replies) == [0, 1]
    assert len({reply["stats"]["decode_worker"] for reply in replies}) == 1


def test_nan_logits_fail_their_own_request_with_a_500(deploy, tmp_path):
    path = tiny.write_checkpoint(tmp_path, "deepseek")
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][260] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    cluster = deploy(model_path=path)
    response = cluster.http.post("/v1/completions", json=body([1, 2, 260]))
    assert (response.status_code, "NaN" in response.json()["error"]["message"]) == (500, True)
    assert len(cluster.complete(body(20, logit_bias={260: -100}))["choices"][0]["token_ids"]) == 12
    assert cluster.metric("nan_logits_total") == 1
    cluster.wait_clean()


def test_a_store_that_raises_anything_is_logged_and_counted(deploy, reference, tmp_path):
    cluster = deploy(prefill=(), hicache_storage=tmp_path)
    cluster.decode.set(broken_store=True)
    reference.check(cluster, [body(60)])
    until(lambda: cluster.metric("store_errors_total") >= 2)
    assert all(f"store: {operation} failed" in cluster.decode.log() for operation in ("get", "put"))
