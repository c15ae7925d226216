"""Pipeline stages and data-parallel groups, as real processes, against one rank."""


import pytest

from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import EngineOptions
from tests.support import tiny
from tests.support.deploy import body, until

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
        ("deepseek", {"pp_size": 2}, {"dp_size": 2}),
        ("deepseek", {"dp_size": 2}, {"pp_size": 3}),
        ("glm", {"pp_size": 3}, {"dp_size": 3}),  # its second layer, here a stage, takes the first one's selection
        ("v4 short", {"pp_size": 3}, {"pp_size": 2, "dp_size": 2}),
        pytest.param("glm", {"dp_size": 3}, {"pp_size": 3}, marks=pytest.mark.slow),
        pytest.param("v4 short", {"pp_size": 2}, {"dp_size": 3}, marks=pytest.mark.slow),
        pytest.param("v3", {"pp_size": 2, "dp_size": 2}, {"pp_size": 3}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_any_degrees_give_one_ranks_bits(deploy, references, checkpoints, variant, prefill, decode):
    options = V4 if variant == "v4 short" else {}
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
    """With a draft model and the routed experts, which the last stage holds for all the layers."""
    options = {"enable_return_routed_experts": True}
    request = body(41, return_routed_experts=True)
    replies = {}
    for name, degrees in {"one": {}, "two": {"pp_size": 2}}.items():
        cluster = deploy(prefill=(), decode=(), hicache_storage=tmp_path / name, **options)
        cluster.wait_for(*cluster.add_ranks("decode", **degrees).leaders)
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
