"""Generations of weights, on real processes."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.deploy import WORKER, Api, Reference, Served, body, flags, free_port, join, until

OPEN = {"open_admin_routes": True}
SEEDS = (0, 1, 2)  # of the weights. The first are the usual checkpoint's


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    """For each of the weights, a server that has never had others."""
    with ExitStack() as stack:
        models = [tiny.save_as_a_trainer(tmp_path_factory.mktemp("model"), seed) for seed in SEEDS]
        yield [stack.enter_context(Reference(tmp_path_factory.mktemp("fresh"), model)) for model in models]


def check(fresh, request, reply, seed=None):
    """A version's name ends in its weights' seed."""
    version = reply["stats"]["weight_version"]
    named = 0 if version == "default" else int(version[-1])
    assert seed in (None, named) and reply["choices"] == fresh[named].complete(request)["choices"]


@contextmanager
def steady_load(*apis):
    """Gives the list of requests with their replies. Any refusal fails the test."""
    done, stop = [], threading.Event()

    def client(api):
        while not stop.is_set():
            request = body(tiny.prompt(40) + tiny.prompt(len(done) % 30), max_tokens=20, n=2)
            done.append((request, api.complete(request)))

    with ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(client, api) for api in (apis * 4)[:4]]
        try:
            yield done
        finally:
            stop.set()
        for each in clients:
            each.result()


def wait_for_reply(done, version):
    until(lambda: any(reply["stats"]["weight_version"] == version for _, reply in done[-8:]))


@pytest.mark.parametrize("num_updates", [8, pytest.param(20, marks=pytest.mark.slow)])
def test_updates_and_a_rolling_replacement_refuse_nothing_and_mix_nothing(deploy, fresh, tmp_path, num_updates):
    cluster = deploy(router=OPEN, decode=({}, {"update_weights_in_place": True}))
    for worker in cluster.decodes:
        worker.set(untraced=True)
    port = free_port()
    cluster.start("router", {"port": port, "bootstrap": cluster.address, "min_workers": 3})
    other_router = Api(f"http://127.0.0.1:{port}")
    until(other_router.healthy)
    with steady_load(cluster, other_router) as done:
        for step in range(1, num_updates + 1):
            version = f"step {step}, seed {step % 3}"
            answer = cluster.update(tiny.save_as_a_trainer(tmp_path / "trainer", step % 3), version)
            reply = cluster.complete(body(9))
            assert (reply["stats"]["weight_version"], reply["system_fingerprint"]) == (
                version,
                answer["system_fingerprint"],
            )
        old = [*cluster.prefills, *cluster.decodes]
        new_flags = {"model_path": tiny.write_checkpoint(tmp_path / "new", "deepseek", 1), "weight_version": "rolled 1"}
        new = [cluster.add(role, **new_flags) for role in ("prefill", "decode")]
        cluster.wait_for(*new)
        for worker in old:
            worker.signal(signal.SIGTERM)
        until(lambda: not any(worker.process.is_alive() for worker in old))
        wait_for_reply(done, "rolled 1")
    assert len({reply["stats"]["weight_version"] for _, reply in done}) > num_updates * 3 // 4
    for request, reply in done[:: len(done) // 150 + 1]:
        check(fresh, request, reply)
    assert not [reply for _, reply in done if {choice["finish_reason"] for choice in reply["choices"]} != {"length"}]
    names = {
        (reply["stats"]["weight_version"].rpartition("seed ")[2].replace("default", "0"), reply["system_fingerprint"])
        for _, reply in done
    }
    assert len(names) == len({fingerprint for _, fingerprint in names}) == 4  # the last has an MTP layer of its own
    assert all(reply["stats"]["drafted_tokens"] for _, reply in done)

    cluster.bootstrap.kill()  # and the next one still knows what was superseded
    cluster.bootstrap.start()
    returning = cluster.add("decode")
    until(lambda: not returning.process.is_alive())
    assert "its weights were superseded by 'rolled 1'" in returning.log()
    request = body(9)
    check(fresh, request, cluster.complete(request), seed=1)


def test_a_bad_checkpoint_changes_nothing_and_the_present_one_says_so(deploy, fresh, tmp_path):
    def edited(name, edit):
        file = Path(tiny.save_as_a_trainer(tmp_path / name, 1), "model.safetensors")
        tensors = load_file(file)
        edit(tensors)
        save_file(tensors, file)
        return file.parent

    cut = Path(tiny.save_as_a_trainer(tmp_path / "cut", 1), "model.safetensors")
    cut.write_bytes(cut.read_bytes()[:-100])
    norm = "model.norm.weight"
    sharded = tiny.write_checkpoint(tmp_path / "sharded", "deepseek", 1, shards=2)
    copies = tmp_path / "copies"
    bad = {
        tmp_path / "nowhere": "is neither a folder nor a hub id",
        tmp_path: "config.json",
        cut.parent: "is damaged",
        edited("short", lambda tensors: tensors.pop(norm)): f"lacks the tensor {norm}",
        edited("wide", lambda tensors: tensors.update({norm: tensors[norm].repeat(2)})): f"{norm} is [104]",
        edited("nan", lambda tensors: tensors[norm][-1:].fill_(torch.nan)): f"{norm} has NaN or infinity",
        tiny.edit_config(sharded, "model.safetensors.index.json", weight_map=[]): "does not map tensors",
        tiny.write_checkpoint(tmp_path / "other", "deepseek", index_topk=16): "has index_topk 16, and the served",
    }
    cluster = deploy(router=OPEN, update_weights_in_place=True, drain_timeout=0, weight_copy_dir=copies)
    cluster.decode.set(step_delay=0.02)
    request = body(30, max_tokens=200)
    with cluster.stream(request) as events:
        first = next(events)
        for path, cause in bad.items():
            fields = {"model_path": str(path), "abort_all_requests": True}
            response = cluster.http.post("/update_weights_from_disk", json=fields)
            assert (response.status_code, response.json()["success"]) == (400, False) and cause in response.text
        cluster.decode.set()
        check(fresh, request, join([first, *events]), seed=0)
    assert cluster.metric("weight_loads_total") == 0 and cluster.metric("num_weight_sets") == 2
    until(lambda: [file.name for file in copies.iterdir()] == [".lock"])

    same, other = (cluster.update(tiny.save_as_a_trainer(tmp_path / "good", seed), f"v{seed}") for seed in (0, 1))
    assert (same["weights_changed"], same["weight_version"], other["weights_changed"]) == (False, "v0", True)
    assert "nothing changed" in same["message"]
    assert same["system_fingerprint"] == first["system_fingerprint"] != other["system_fingerprint"]


def test_a_running_request_keeps_its_weights_even_if_its_worker_dies(deploy, fresh, tmp_path):
    cluster = deploy(router=OPEN, decode=({}, {}))
    for worker in cluster.decodes:
        worker.set(step_delay=0.05)
    old, new = body(30, max_tokens=400), body(30)
    with cluster.stream(old) as events:
        first, its_worker = next(events), cluster.busy("decode")
        cluster.update(tiny.save_as_a_trainer(tmp_path, 1), "v1")
        check(fresh, new, cluster.complete(new), seed=1)
        assert cluster.metric("num_weight_sets") == 6
        its_worker.kill()
        for worker in cluster.decodes:
            worker.set()
        reply = join([first, *events])
    check(fresh, old, reply, seed=0)
    assert reply["stats"]["migrations"] == 1
    until(lambda: cluster.metric("num_weight_sets") == 2)


def test_a_request_that_outlives_its_weights_is_aborted_and_new_ones_queue(deploy, references, tmp_path):
    cluster = deploy(router=OPEN, update_weights_in_place=True, drain_timeout=1, tp_slices=2, decode=({"tp_size": 2},))
    cluster.decode.set(step_delay=0.05)
    old, new = body(30, max_tokens=1000), body(30)
    trained = tiny.write_checkpoint(tmp_path, "deepseek", 1)
    with cluster.stream(old) as events, ThreadPoolExecutor(1) as thread:
        first = next(events)
        updating = thread.submit(cluster.update, trained, "v1")
        until(lambda: cluster.http.get("/workers").json()["weight_version"] == "v1")
        assert cluster.healthy()
        queued, aborted = cluster.complete(new), join([first, *events])
        updating.result()
    (choice,) = aborted["choices"]
    assert (choice["finish_reason"], aborted["stats"]["weight_version"]) == ("abort", "default")
    (expected,) = references(tp_slices=2).complete(old | {"max_tokens": len(choice["token_ids"])})["choices"]
    assert choice == expected | {"finish_reason": "abort"}
    expected = references(tp_slices=2, model_path=trained).complete(new)
    assert (queued["choices"], queued["system_fingerprint"]) == (expected["choices"], expected["system_fingerprint"])


def test_a_worker_that_dies_in_mid_update_is_not_waited_for_and_catches_up_when_it_returns(deploy, fresh, tmp_path):
    cluster = deploy(router=OPEN, decode=({}, {}))
    victim, survivor = cluster.decodes
    victim.set(hold_loads=True)
    with steady_load(cluster) as done, ThreadPoolExecutor(1) as thread:
        updating = thread.submit(cluster.update, tiny.save_as_a_trainer(tmp_path, 1), "v1")
        victim.wait_at("hold_loads")
        victim.kill()
        updating.result()
        victim.set()
        victim.start()
        cluster.wait_for(victim)
        until(lambda: all(worker["has_current_weights"] for worker in cluster.workers()))
        survivor.kill()
        done.clear()
        wait_for_reply(done, "v1")
    for request, reply in done:
        check(fresh, request, reply, seed=1)

    # With no copy kept, a worker cannot catch up once the files are overwritten. It says so, and takes the next update.
    tiny.save_as_a_trainer(tmp_path, 2)
    survivor.start()
    (error,) = until(lambda: [worker["load_error"] for worker in cluster.workers() if worker["load_error"]])
    assert "has changed since the update" in error
    cluster.update(tmp_path, "v2")
    assert [(worker["has_current_weights"], worker["load_error"]) for worker in cluster.workers()] == [(True, None)] * 3


def kill_decode(server):
    (worker,) = server.workers("decode")
    psutil.Process(worker["pid"]).kill()
    until(lambda: worker["id"] not in [each["id"] for each in server.workers()])
    until(lambda: server.healthy() and all(each["has_current_weights"] for each in server.workers()), 200)


def test_serve_restarts_a_worker_on_the_current_weights_though_the_trainer_reuses_its_folder(fresh, tmp_path):
    folder, copies = tiny.write_checkpoint(tmp_path / "model", "deepseek"), tmp_path / "copies"
    with Served(
        tmp_path, folder, "--open-admin-routes", f"--weight-copy-dir={copies}", *flags(WORKER), forked=True
    ) as server:
        for seed in (2, 1):
            server.update(tiny.save_as_a_trainer(tmp_path / "model", seed), f"v{seed}")
        request = body(30, max_tokens=40)
        before = server.complete(request)
        tiny.save_as_a_trainer(tmp_path / "model", 0)
        kill_decode(server)
        after = server.complete(request)
        check(fresh, request, after, seed=1)
        assert (after["model"], after["system_fingerprint"]) == (folder, before["system_fingerprint"])
        assert after["stats"]["drafted_tokens"] == before["stats"]["drafted_tokens"] > 0
        assert len(list(copies.glob("*/*/model.safetensors"))) == 2  # the first, for its MTP layer, and the current
    assert not list(copies.iterdir())


def test_serve_does_not_stay_down_when_its_checkpoint_is_overwritten(fresh, tmp_path):
    with Served(tmp_path, tiny.write_checkpoint(tmp_path / "model", "deepseek"), *flags(WORKER), forked=True) as server:
        tiny.write_checkpoint(tmp_path / "model", "deepseek", 1)
        kill_decode(server)
        request = body(30)
        assert server.complete(request)["choices"] == fresh[1].complete(request)["choices"]
        assert "restarting every worker" in server.log()
