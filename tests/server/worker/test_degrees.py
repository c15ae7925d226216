"""Pipeline stages and data-parallel groups, as real processes, against one rank."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from kvbaton.cli.ranks import start_ranks
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import EngineOptions
from kvbaton.server.options import ServerOptions
from tests.support import tiny
from tests.support.deploy import KVBATON, WORKER, Api, Served, body, ended, flags, free_port, join, until
from tests.support.hosts import two_hosts
from tests.support.turns import check_second_turn

SMALL = {"max_total_tokens": 192, "chunked_prefill_size": 16}
V4 = {"page_size": 16}
SCHEMA = {"type": "object", "properties": {"a": {"enum": ["one", "two"]}}, "required": ["a"]}


def start(cluster, prefill, decode):
    workers = [cluster.add_ranks("prefill", **prefill), cluster.add_ranks("decode", **decode)]
    cluster.wait_for(*(leader for worker in workers for leader in worker.leaders))
    return workers


def stored(folder):
    return {path.name: path.read_bytes() for path in folder.glob("v1/*/*")}


def bytes_written(worker):
    files = [rank.folder / "bytes_written" for rank in worker]
    return sum(int(line) for file in files if file.exists() for line in file.read_text().split())


@pytest.mark.parametrize(
    ("variant", "prefill", "decode"),
    [
        ("deepseek", {"dp_size": 2}, {"pp_size": 3}),
        ("glm", {"pp_size": 3}, {"dp_size": 3}),  # its second layer, here a stage, takes the first one's selection
        # vLLM #53577 dropped the taps of earlier stages. Here each stage has a tap, or passes some on without one.
        ("v4 dspark", {"pp_size": 2}, {"dp_size": 2}),
        pytest.param("v4 dspark", {"pp_size": 3}, {"pp_size": 2, "dp_size": 2}, marks=pytest.mark.slow),
        pytest.param("v4 dspark", {"pp_size": 4}, {"dp_size": 3}, marks=pytest.mark.slow),
        pytest.param("v41 dspark", {"pp_size": 3}, {"pp_size": 2, "dp_size": 2}, marks=pytest.mark.slow),
        ("v4 short", {"pp_size": 3}, {"pp_size": 2, "dp_size": 2}),
        pytest.param("deepseek", {"pp_size": 2}, {"dp_size": 2}, marks=pytest.mark.slow),
        pytest.param("glm", {"dp_size": 3}, {"pp_size": 3}, marks=pytest.mark.slow),
        pytest.param("v4 short", {"pp_size": 2}, {"dp_size": 3}, marks=pytest.mark.slow),
        pytest.param("v3", {"pp_size": 2, "dp_size": 2}, {"pp_size": 3}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_any_degrees_give_one_ranks_bits(deploy, references, checkpoints, variant, prefill, decode):
    options = V4 if variant.startswith("v4") else {}
    cluster, reference = deploy(variant, prefill=(), decode=(), **SMALL, **options), references(variant, **options)
    sender, _ = start(cluster, prefill, decode)
    fingerprints = [each.http.get("/workers").json()["fingerprint"] for each in (cluster, reference)]
    assert fingerprints[0] == fingerprints[1]

    def check(requests):
        return reference.check(cluster, requests, pages="pp_size" not in decode)

    lengths = (1, 8, 9, 17, 45, 70)
    replies = [check([body(length)])[0] for length in lengths]
    assert [reply["stats"]["transferred_tokens"] for reply in replies] == [length - 1 for length in lengths]
    assert sum(reply["stats"]["accepted_tokens"] for reply in replies) > 0
    layout = EngineConfig(EngineOptions(checkpoints[variant], page_size=cluster.options["page_size"])).layout
    assert bytes_written(sender) == layout.page_bytes * sum(-((1 - n) // layout.page_size) for n in lengths)
    check_second_turn(cluster, reference, pages="pp_size" not in decode)

    crowd = [body(tiny.prompt(25 + n), 60) for n in range(5 * decode.get("dp_size", 1))]
    assert sum(reply["stats"]["retractions"] for reply in check(crowd)) > 0
    assert cluster.metric("host_hits_total", "decode") > 0

    with cluster.stream(body(30, 150)) as events:  # it is aborted among the others
        next(events)
        grammar = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}
        others = [body(20, 14, **grammar), body(21, frequency_penalty=1), body(40, echo=True)]
        replies = cluster.together(others)
    assert not reference.differences(cluster, others, replies, pages=False)
    cluster.wait_clean()


def test_a_store_has_the_same_objects_at_any_degree_and_each_finds_the_others(deploy, references, tmp_path):
    """With the routed experts, which the last stage holds for all the layers."""
    options = {"enable_return_routed_experts": True}
    request = body(41, return_routed_experts=True)
    replies = {}
    for name, parallel_sizes in {"one": {}, "two": {"pp_size": 2}}.items():
        cluster = deploy(prefill=(), decode=(), hicache_storage=tmp_path / name, **options)
        cluster.wait_for(*cluster.add_ranks("decode", **parallel_sizes).leaders)
        replies[name] = cluster.complete(request)
        until(lambda cluster=cluster: cluster.metric("store_writes_total") == 6)
    assert stored(tmp_path / "one") == stored(tmp_path / "two")

    cluster = deploy(prefill=(), decode=(), hicache_storage=tmp_path / "two", **options)
    cluster.wait_for(*cluster.add_ranks("decode", pp_size=3).leaders)
    hit = cluster.complete(request)
    assert hit["usage"]["prompt_tokens_details"]["cached_tokens"] == 40
    assert hit["choices"] == replies["two"]["choices"] == replies["one"]["choices"]
    assert hit["choices"][0]["routed_experts"]
    assert hit["stats"]["accepted_tokens"] == replies["one"]["stats"]["accepted_tokens"] > 0


@pytest.mark.parametrize("algorithm", ["ngram", "standalone"])
def test_the_other_drafters_work_across_stages_and_groups(deploy, references, checkpoints, algorithm):
    options = {"speculative_algorithm": algorithm}
    if algorithm == "standalone":
        options["speculative_draft_model_path"] = checkpoints["small"]
    cluster = deploy(prefill=(), decode=(), **options)
    cluster.wait_for(*cluster.add_ranks("decode", pp_size=2, dp_size=2).leaders)
    requests = [body(tiny.prompt(length) * 2, 30, temperature=0) for length in range(5, 10)]
    replies = references(**options).check(cluster, requests, pages=False)
    assert sum(reply["stats"]["drafted_tokens"] for reply in replies) > 0


@pytest.mark.slow
def test_stages_of_two_ranks_hand_off_to_groups_on_another_host(tmp_path, checkpoints, references):
    env, requests = {"KVBATON_CLUSTER_SECRET": "a secret for this test", "UCX_TLS": "tcp"}, [body(50), body(900)]
    with two_hosts(tmp_path) as (near, far):
        common = WORKER | {"model_path": checkpoints["deepseek"], "tp_slices": 2, "chunked_prefill_size": 32}
        common |= {"host": "0.0.0.0", "bootstrap": f"{near.address}:8998"}
        prefill = {"disaggregation_mode": "prefill", "pp_size": 2, "tp_size": 2}
        far.run([*KVBATON, "worker", *flags(common | prefill)], **env)
        near.run([*KVBATON, "worker", *flags(common | {"disaggregation_mode": "decode", "dp_size": 2})], **env)
        near.run([*KVBATON, "bootstrap", "--host=0.0.0.0"], **env)
        near.run([*KVBATON, "router", f"--bootstrap={near.address}:8998", "--min-workers=3"], **env)
        with near.inside():
            api = Api("http://127.0.0.1:30000")
            until(api.healthy, 200)
            replies = api.together(requests)
            api.wait_clean()
    assert not references(tp_slices=2).differences(api, requests, replies)
    counts = [(reply["stats"]["transferred_tokens"], reply["stats"]["recomputed_tokens"]) for reply in replies]
    assert counts == [(49, 0), (899, 0)]
    assert replies[0]["stats"]["decode_worker"] != replies[1]["stats"]["decode_worker"]


def faults():
    """Each rank is killed, and frozen. The quick suite has a follower and a leader of each role."""
    quick = [("prefill", 1, "SIGKILL"), ("prefill", 0, "SIGSTOP"), ("decode", 1, "SIGKILL"), ("decode", 2, "SIGSTOP")]
    for role, num_ranks in ("prefill", 2), ("decode", 4):
        for case in itertools.product([role], range(num_ranks), ["SIGKILL", "SIGSTOP"]):
            yield pytest.param(*case, marks=[] if case in quick else [pytest.mark.slow])


@pytest.mark.parametrize(("role", "rank", "name"), list(faults()))
def test_a_rank_that_dies_or_freezes_in_mid_transfer_loses_no_request_and_leaks_no_page(
    deploy, reference, role, rank, name
):
    cluster, requests = deploy(prefill=(), decode=(), chunked_prefill_size=16), [body(200), body(201)]
    prefill, decode = start(cluster, {"pp_size": 2}, {"pp_size": 2, "dp_size": 2})
    worker = prefill if role == "prefill" else decode
    prefill.set(write_delay=0.2, step_delay=0.2)
    with ThreadPoolExecutor(1) as thread:
        answering = thread.submit(cluster.together, requests)
        until(lambda: cluster.metric("kv_transfer_bytes_total"))
        worker[rank].signal(getattr(signal, name))
        prefill.set()
        if role == "decode":
            cluster.add("decode")
        replies = answering.result()
    if name == "SIGSTOP":  # it comes back, with whatever it was writing, while its pages are in quarantine
        worker[rank].signal(signal.SIGCONT)
    else:
        until(lambda: not any(each.process.is_alive() for each in worker), 20)
    reference.check(cluster, requests, replies, recomputed=None, pages=False)
    assert sum(reply["stats"]["migrations"] + reply["stats"]["recomputed_tokens"] for reply in replies) > 0
    reference.check(cluster, [body(200)], recomputed=None, pages=False)


@pytest.mark.parametrize("in_place", [False, True])
def test_an_update_reaches_every_group_and_stage(deploy, references, reference, tmp_path, in_place):
    """Beside the old weights, one group runs those while the other runs the new."""
    options = {"update_weights_in_place": True} if in_place else {}
    cluster = deploy(prefill=(), decode=(), router={"open_admin_routes": True}, **options)
    worker = cluster.add_ranks("decode", pp_size=2, dp_size=2)
    cluster.wait_for(*worker.leaders)
    worker.set(step_delay=0.03)
    old, new, trained = body(30, 300), [body(30), body(31)], tiny.write_checkpoint(tmp_path, "deepseek", 1)
    with cluster.stream(old) as events:
        first = next(events)
        cluster.update(trained, "v1")
        replies = cluster.together(new)
        assert cluster.metric("num_weight_sets") == (2 if in_place else 4)
        worker.set()
        reply = join([first, *events])
    assert reply["choices"] == reference.complete(old)["choices"]
    fresh = references(model_path=trained)
    fresh.check(cluster, new, replies, pages=False)
    assert replies[0]["system_fingerprint"] == fresh.complete(new[0])["system_fingerprint"]
    until(lambda: cluster.metric("num_weight_sets") == 2)


def test_groups_keep_their_role_and_drain_together(deploy, reference):
    cluster, requests = deploy(prefill=(), decode=(), router={"open_admin_routes": True}), [body(9, 9), body(9, 200)]
    worker = cluster.add_ranks("decode", dp_size=2)
    cluster.wait_for(*worker.leaders)
    refusal = cluster.http.post(f"/workers/{cluster.workers()[0]['id']}/role", json={"role": "prefill"})
    assert refusal.status_code == 409 and "data-parallel" in refusal.text
    worker.set(step_delay=0.05)
    with cluster.stream(requests[0]) as short, cluster.stream(requests[1]) as long:
        starts = [list(islice(events, 1)) for events in (short, long)]
        worker[0].signal(signal.SIGTERM)
        replies = [join([*first, *rest]) for first, rest in zip(starts, (short, long), strict=True)]
    assert not reference.differences(cluster, requests, replies)
    assert replies[0]["stats"]["decode_worker"] != replies[1]["stats"]["decode_worker"]
    until(lambda: not any(rank.process.is_alive() for rank in worker), 20)
    assert worker[0].process.exitcode == 0


def test_serve_gives_each_role_its_own_sizes_from_sglangs_flags(tmp_path, checkpoints, references):
    """The decode worker has two groups of one rank, and must slice its sums as the prefill worker's two ranks do."""
    parallel_sizes = {"prefill_tp_size": 2, "prefill_pp_size": 2}
    parallel_sizes |= {"decode_tp_size": 2, "decode_dp_size": 2, "enable_dp_attention": True}
    options = WORKER | {"model_path": checkpoints["deepseek"]} | parallel_sizes
    with Served(tmp_path, *flags(options), forked=True) as served:
        assert sorted(worker["role"] for worker in served.workers()) == ["decode", "decode", "prefill"]
        requests = [body(50), body(900)]
        replies = references(tp_slices=2).check(served, requests)
        children = served.children()
    assert [reply["stats"]["transferred_tokens"] for reply in replies] == [49, 899]
    assert len(children) == 8
    until(lambda: ended(children), 10)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"pp_size": 4}, "--pp-size 4 leaves a stage without layers; 1 to 3 work"),
        ({"dp_size": 7, "tp_size": 2}, "--dp-size 7 leaves a rank without experts; at this --tp-size, 1 to 6 work"),
        ({"dp_size": 3, "tp_size": 4, "enable_dp_attention": True}, "must divide --tp-size; these do: 1, 2, 4"),
        ({"dp_size": 2, "kernel_backend": "reference"}, "--dp-size must be 1 with --kernel-backend reference"),
        ({"dp_size": 2, "pp_size": 3, "nnodes": 4}, "--nnodes must divide the 6 ranks .*; these do: 1, 2, 3, 6"),
    ],
)
def test_degrees_that_cannot_work_are_refused(checkpoints, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        (start_ranks if "nnodes" in options else EngineConfig)(ServerOptions(checkpoints["deepseek"], **options))


def test_hosts_that_disagree_on_the_degrees_are_refused(deploy):
    cluster, hosts = deploy(prefill=(), decode=()), {"nnodes": 2, "dist_init_addr": f"127.0.0.1:{free_port()}"}
    ranks = [cluster.add("decode", node_rank=n, **hosts, **{name: 2}) for n, name in enumerate(["pp_size", "dp_size"])]
    until(lambda: all(rank.process.exitcode == 2 for rank in ranks))
    assert "started with different --tp-size, --dp-size or --pp-size" in ranks[0].log()


def test_a_model_without_experts_is_not_dealt_out(tmp_path):
    path = tiny.write_checkpoint(tmp_path, "v3", first_k_dense_replace=3, **tiny.NO_MTP)
    with pytest.raises(ValueError, match="without experts; use --decode-workers"):
        EngineConfig(EngineOptions(path, dp_size=2))
