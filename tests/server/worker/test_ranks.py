"""Workers of several ranks, on gloo and UCX."""

import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.support import tiny
from tests.support.deploy import KVBATON, WORKER, Api, body, ended, flags, free_port, join, until
from tests.support.hosts import two_hosts
from tests.support.oracle import oracle
from tests.support.turns import check_second_turn

TWO, ONE = {"tp_size": 2}, {"tp_slices": 2}


def ranks(worker):
    leader = psutil.Process(worker.pid)
    return [leader, *leader.children()]


@pytest.mark.parametrize("variant", ["deepseek", pytest.param("glm", marks=pytest.mark.slow)])
def test_every_pair_of_degrees_gives_one_answer_and_it_is_transformers(deploy, references, checkpoints, variant):
    small = {"max_total_tokens": 160, "chunked_prefill_size": 16}
    cluster, reference = deploy(variant, prefill=[TWO], decode=[ONE], **small), references(variant, **ONE)
    others = {"prefill": lambda: cluster.add("prefill", **ONE), "decode": cluster.add("decode", **TWO)}

    def check(salt):
        requests = [body(n, cache_salt=salt) for n in (1, 8, 9, 10, 17, 45)]
        replies = reference.check(cluster, requests)
        assert [reply["stats"]["transferred_tokens"] for reply in replies] == [0, 7, 8, 9, 16, 44]
        assert sum(reply["stats"]["accepted_tokens"] for reply in replies) > 0
        check_second_turn(cluster, reference, salt=f"turns from {salt}")
        return requests[-1], replies[-1]["choices"][0]

    def only(prefill, decode):
        cluster.wait_for(prefill, decode)
        until(lambda: len(cluster.workers()) == 2)

    others["decode"].signal(signal.SIGSTOP)
    request, choice = check("2 to 1")
    tokens = torch.tensor(request["prompt"] + choice["token_ids"])
    expected = oracle(checkpoints[variant])(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected[44:, 0].tolist(), abs=1e-4)

    cluster.decode.kill()
    others["decode"].signal(signal.SIGCONT)
    only(cluster.prefill, others["decode"])
    check("2 to 2")
    crowd = [body(tiny.prompt(25 + n), 45) for n in range(4)]
    assert sum(reply["stats"]["retractions"] for reply in reference.check(cluster, crowd)) > 0
    assert cluster.metric("host_hits_total", "decode") > 0
    (warm,) = reference.check(cluster, [body(45, cache_salt="2 to 2")])
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == 40

    group = ranks(cluster.prefill)
    cluster.prefill.kill()
    until(lambda: ended(group), 10)
    only(others["prefill"](), others["decode"])
    check("1 to 2")


def test_slices_agree_with_the_whole_model(checkpoints):
    """The model has biases and a tied head."""
    request = [(tiny.prompt(30), SequenceParams(0, prompt_logprobs=0))]
    whole, sliced = (tiny.engine(checkpoints["plain"], tp_slices=n).generate(request)[0] for n in (1, 2))
    assert [p.value for p in sliced.logprobs] == pytest.approx([p.value for p in whole.logprobs], abs=1e-4)


def test_degrees_that_cannot_work_are_refused(pair, checkpoints):
    with pytest.raises(ValueError, match=r"--tp-size 4 does not divide this model; these do: 1, 2$"):
        EngineConfig(EngineOptions(checkpoints["deepseek"], tp_size=4))
    worker = pair.add("decode", **ONE)
    worker.process.join(100)
    assert "its tp_slices is '2', and the deployment's is '1' (give every worker" in worker.log()


def test_pages_stay_in_quarantine_while_any_rank_of_their_writer_lives(deploy, references):
    cluster, request = deploy(prefill=[TWO], decode=[ONE]), body(40)
    cluster.prefill.set(hold_writes=True)
    with cluster.stream(request) as events:
        cluster.prefill.wait_at("hold_writes")
        _, follower = ranks(cluster.prefill)
        stdin = open(f"/proc/{follower.pid}/fd/0", "w")  # noqa: SIM115  (keeps it from following its parent)
        keeper = subprocess.Popen(["sleep", "60"], process_group=follower.pid)  # or the kernel would wake and end it
        follower.suspend()
        cluster.prefill.kill()
        reply = join(list(events))
    with stdin, keeper:
        with pytest.raises(AssertionError, match="in vain"):
            until(lambda: not cluster.metric("kv_pages_quarantined"), 5)
        follower.kill()
        keeper.kill()
    references(**ONE).check(cluster, [request], [reply], recomputed=True)


@pytest.mark.slow
def test_a_frozen_rank_takes_its_worker_down(deploy, references):
    cluster = deploy(prefill=[TWO], decode=[ONE])
    _, follower = ranks(cluster.prefill)
    follower.suspend()
    try:
        cluster.prefill.process.join(60)
        assert cluster.prefill.process.exitcode == 1
    finally:
        with suppress(psutil.NoSuchProcess):
            follower.kill()
    assert re.search("rank 1 (does not answer|has gone), so this worker goes down", cluster.prefill.log())
    references(**ONE).check(cluster, [body(30)], recomputed=None)


def test_a_worker_outlives_a_rank_that_is_frozen_for_less_than_the_manual_says(deploy, references):
    """The pause is longer than the silence after which the control channel replaces other connections."""
    cluster = deploy(prefill=(), decode=[TWO], peer_timeout=20, router={"peer_timeout": 20})
    (_, follower), request = ranks(cluster.decode), body(30, 60)
    cluster.decode.set(step_delay=0.2)  # so that the answer is still going on when the rank freezes
    with cluster.stream(request) as events:
        first = next(events)
        follower.suspend()
        cluster.decode.set()
        time.sleep(10)
        follower.resume()
        until(lambda: not cluster.decode.process.is_alive() or not cluster.workers()[0]["running"])
        assert cluster.decode.process.is_alive()
        reply = join([first, *events])
    assert reply["stats"]["migrations"] == 0
    references(**ONE).check(cluster, [request, later := body(31)], [reply, cluster.complete(later)])


@pytest.mark.slow
def test_torchrun_starts_the_ranks(deploy, references):
    cluster = deploy(prefill=(), decode=[ONE])
    run = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    options = flags(cluster.options | {"disaggregation_mode": "prefill"})
    with subprocess.Popen([sys.executable, *run, "-m", "kvbaton", "worker", *options]) as agent:
        try:
            until(lambda: [w for w in cluster.workers("prefill") if w["state"] == "ready"], 200)
            (reply,) = references(**ONE).check(cluster, [body(30)])
        finally:
            for process in [*psutil.Process(agent.pid).children(), agent]:
                process.kill()
    assert reply["stats"]["transferred_tokens"] == 29


def test_a_worker_on_two_hosts_loses_a_rank_in_the_middle_of_a_transfer(tmp_path, checkpoints, references):
    env, requests = {"KVBATON_CLUSTER_SECRET": "a secret for this test", "UCX_TLS": "tcp"}, [body(50), body(900)]
    with two_hosts(tmp_path) as (near, far):
        common = WORKER | {
            "model_path": checkpoints["deepseek"],
            "host": "0.0.0.0",
            "bootstrap": f"{near.address}:8998",
        }
        split = TWO | {"disaggregation_mode": "prefill", "nnodes": 2, "dist_init_addr": f"{near.address}:7000"}
        split |= {"chunked_prefill_size": 8}
        group = [
            host.run([*KVBATON, "worker", *flags(common | split | {"node_rank": n})], **env)
            for n, host in enumerate((near, far))
        ]
        near.run([*KVBATON, "worker", *flags(common | ONE | {"disaggregation_mode": "decode"})], **env)
        near.run([*KVBATON, "bootstrap", "--host=0.0.0.0"], **env)
        near.run([*KVBATON, "router", f"--bootstrap={near.address}:8998", "--min-workers=2"], **env)
        with near.inside():
            api = Api("http://127.0.0.1:30000")
            until(api.healthy, 200)
            replies, moved = [api.complete(requests[0])], api.metric("kv_transfer_bytes_total")
            (link,) = api.http.get("/workers?refresh=true").json()["links"]
            assert "tcp/" in link["transport"]
            with api.stream(requests[1]) as events:
                until(lambda: api.metric("kv_transfer_bytes_total") > moved)
                group[1].kill()
                assert group[0].wait(10) == 1
                replies.append(join(list(events)))
            api.wait_clean()
    reference = references(**ONE)
    assert not reference.differences(api, requests, replies)
    assert replies[0]["stats"]["transferred_tokens"] == 49
    assert 0 < replies[1]["stats"]["transferred_tokens"] < 899
