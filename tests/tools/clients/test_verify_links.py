"""`kvbaton verify` and `/workers`, on links that work and on links that do not."""

import re

import pytest

from kvbaton.tools.clients.client import Client
from kvbaton.tools.clients.verify import verify
from tests.support.deploy import body, run_kvbaton, until


def id_of(cluster, worker):
    return until(lambda: next((each["id"] for each in cluster.workers() if each["pid"] == worker.pid), None))


def printed_links(output):
    found = re.findall(r"^link +(\S+) -> (\S+): (.*)$", output, re.MULTILINE)
    return {(prefill, decode): text for prefill, decode, text in found}


def listed_links(cluster):
    links = cluster.http.get("/workers?refresh=true").json()["links"]
    return {(link["prefill"], link["decode"]): link for link in links}


def test_every_pair_is_tried_and_one_without_a_common_transport_fails(deploy):
    """The second decode worker would compute any prompt itself, but its links are tried all the same."""
    cluster = deploy(prefill=[{}, {}], decode=[{}, {"local_prefill_threshold": 1000}])
    for worker, transports in ((cluster.prefill, "tcp,cuda_copy"), (cluster.decode, "sm,self,cuda_copy")):
        worker.set(environment={"UCX_TLS": transports})
        worker.kill()
        worker.start()
    cluster.wait_for(cluster.prefill, cluster.decode)
    until(lambda: len(cluster.workers()) == 4)
    tcp_prefill, any_prefill, sm_decode, any_decode = (id_of(cluster, w) for w in cluster.prefills + cluster.decodes)

    done = run_kvbaton("verify", cluster.url)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "FAILED: 1 of 4 links moved nothing")
    printed = printed_links(done.stdout)
    assert printed.pop((tcp_prefill, sm_decode)).startswith("ucx, DEAD: a write failed")
    assert printed[tcp_prefill, any_decode].startswith("ucx tcp/lo, ")
    assert set(printed) == {(tcp_prefill, any_decode), (any_prefill, sm_decode), (any_prefill, any_decode)}
    assert all(re.fullmatch(r"ucx \w+/.*, [1-9]\d* tokens at [\d.]+ [MG]B/s", text) for text in printed.values())

    states = {ids: link["state"] for ids, link in listed_links(cluster).items()}
    assert states == dict.fromkeys(printed, "ok") | {(tcp_prefill, sm_decode): "dead"}
    dead_links = {worker["id"]: worker["dead_links"] for worker in cluster.workers("decode")}
    assert dead_links == {sm_decode: [tcp_prefill], any_decode: []}


def test_a_prefill_worker_that_advertises_a_wrong_address_fails(deploy, capsys):
    cluster = deploy(prefill=())
    prefill = cluster.add("prefill", advertise_host="127.0.0.2")  # it listens only on 127.0.0.1
    ids = id_of(cluster, prefill), id_of(cluster, cluster.decode)
    assert not verify(Client(cluster.url))
    reason = f"the router gets no answer from {ids[0]} at 127.0.0.2:"
    assert printed_links(capsys.readouterr().out)[ids].startswith(f"no transport, DEAD: {reason}")
    assert listed_links(cluster)[ids]["error"].startswith(reason)


def test_a_link_that_brings_damaged_pages_is_dead_until_a_hand_off_succeeds(deploy, capsys):
    cluster = deploy(disaggregation_transfer_backend="tcp")
    ids = id_of(cluster, cluster.prefill), id_of(cluster, cluster.decode)
    assert listed_links(cluster) == {}
    cluster.prefill.set(shift=True)
    cluster.complete(body(30))
    assert listed_links(cluster)[ids]["state"] == "dead"
    cluster.prefill.set()
    cluster.wait_clean()
    assert verify(Client(cluster.url))
    output = capsys.readouterr().out
    assert printed_links(output)[ids].startswith("tcp, ")
    assert listed_links(cluster)[ids]["state"] == "ok"

    backwards = f"fetch    {ids[1]} -> {ids[0]}: "
    assert f"{backwards}8 tokens" in output
    cluster.decode.set(flip_write=1)
    assert not verify(Client(cluster.url))
    assert f"{backwards}DEAD" in capsys.readouterr().out


@pytest.mark.parametrize("names", ["", "{prefill}", "{decode},{prefill}", "{prefill},decode-0", "{prefill},{decode},"])
def test_a_request_that_names_no_real_pair_is_refused(pair, names):
    header = names.format(prefill=id_of(pair, pair.prefill), decode=id_of(pair, pair.decode))
    response = pair.http.post("/v1/completions", json=body(5), headers={"x-kvbaton-workers": header})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "x-kvbaton-workers")
