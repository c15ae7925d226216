"""Conversations through two routers, on real processes, against a colocated server with no cache."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny
from tests.support.deploy import Api, Cluster, body, free_port, until
from tests.support.turns import cached, in_whole_pages, next_turn

PAGE = 8
SMALL_POOL = 160


class Deployment(Cluster):
    """Has two routers. Its last decode worker has a small pool, and its last prefill worker fetches nothing."""

    def __init__(self, folder, model):
        prefill, decode = [{}, {}, {"disable_page_fetch": True}], [{}, {"max_total_tokens": SMALL_POOL}]
        super().__init__(folder, model, prefill, decode, chunked_prefill_size=16)
        port = free_port()
        self.start("router", {"port": port, "bootstrap": self.address})
        self.routers = [self, Api(f"http://127.0.0.1:{port}")]

    def wait_for(self, *workers):
        super().wait_for(*workers)
        other, pids = self.routers[1], {worker.pid for worker in workers}
        until(lambda: other.healthy() and pids <= {w["pid"] for w in other.workers() if w["state"] == "ready"})

    def id_of(self, worker):
        return next(each["id"] for each in self.workers() if each["pid"] == worker.pid)

    def send(self, request, router=0, prefill=0, decode=0):
        pair = f"{self.id_of(self.prefills[prefill])},{self.id_of(self.decodes[decode])}"
        response = self.routers[router].http.post("/v1/completions", json=request, headers={"x-kvbaton-workers": pair})
        assert response.status_code == 200, response.text
        return response.json()

    def computing(self, request, **path):
        """Returns the reply, and how many of the prompt's tokens the workers say that they computed."""
        before = self.metric("prefill_tokens_total")
        reply = self.send(request, **path)
        return reply, self.metric("prefill_tokens_total") - before


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, checkpoints):
    with Deployment(tmp_path_factory.mktemp("fetch"), checkpoints["deepseek"]) as deployment:
        yield deployment


def first_turn(cluster, salt, **path):
    """Leaves two whole pages on its prefill worker, and six on its decode worker."""
    request = body(21, 30, cache_salt=salt)
    return request, cluster.send(request, **path)


def test_a_turn_computes_its_new_tokens_and_at_most_a_page_more_wherever_it_goes(cluster, reference):
    request, reply = first_turn(cluster, "roaming")
    assert (cached(reply), reply["stats"]["fetched_tokens"]) == (0, 0)
    requests, replies = [], []
    for path, num_on_prefill in [
        ({"router": 1}, 16),  # the same two workers
        ({"router": 0, "prefill": 1}, 0),  # a prefill worker that is new to it
        ({"router": 1, "prefill": 1, "decode": 1}, 72),  # another decode worker
        ({"router": 0, "prefill": 0, "decode": 0}, 56),  # both have missed a turn
    ]:
        history, request = in_whole_pages(reply, PAGE), next_turn(request, reply, num_new=6, max_tokens=13)
        reply, num_computed = cluster.computing(request, **path)
        assert num_computed == len(request["prompt"]) - 1 - history < 6 + PAGE
        assert (cached(reply), reply["stats"]["fetched_tokens"]) == (history, history - num_on_prefill)
        requests.append(request)
        replies.append(reply)
    reference.check(cluster, requests, replies)
    assert sum(reply["stats"]["accepted_tokens"] for reply in replies) > 0
    assert cluster.metric("kv_fetch_misses_total") == cluster.metric("kv_fetch_failures_total") == 0


@pytest.mark.parametrize("decode", [0, 1])
def test_a_router_that_never_saw_a_conversation_sends_it_to_its_decode_worker(cluster, decode):
    request, reply = first_turn(cluster, f"placed on {decode}", decode=decode)
    cluster.routers[1].http.get("/workers?refresh=true")  # or that turn might still count as load there
    second = cluster.routers[1].complete(next_turn(request, reply))
    assert (second["stats"]["decode_worker"], cached(second)) == (reply["stats"]["decode_worker"], 48)


@pytest.mark.parametrize(("change", "num_cached"), [("an edited answer", 32), ("no answer", 16), ("another salt", 0)])
def test_the_counts_say_where_a_prompt_leaves_the_old_answer(cluster, reference, change, num_cached):
    second = next_turn(*first_turn(cluster, change))
    if change == "an edited answer":
        second["prompt"][37] ^= 1
    elif change == "no answer":
        second["prompt"][21:] = tiny.prompt(30, seed=1)
    else:
        second["cache_salt"] = "another tenant"
    reply, num_computed = cluster.computing(second, router=1)
    assert cached(reply) == num_cached == len(second["prompt"]) - 1 - num_computed
    assert reply["stats"]["fetched_tokens"] == max(0, num_cached - 16)
    reference.check(cluster, [second], [reply])


def test_without_fetching_the_answer_is_computed_again_and_not_called_cached(cluster, reference):
    second = next_turn(*first_turn(cluster, "disabled", prefill=2))
    reply, num_computed = cluster.computing(second, prefill=2)
    assert (num_computed, cached(reply), reply["stats"]["fetched_tokens"]) == (55 - 16, 16, 0)
    reference.check(cluster, [second], [reply])


@pytest.mark.parametrize(("more", "expected"), [({"n": 3}, (48, 48, 7)), ({"prompt_logprobs": 0}, (0, 0, 55 + 7))])
def test_several_choices_fetch_once_and_a_scored_prompt_not_at_all(cluster, reference, more, expected):
    """No page holds the logits that scoring needs. The hand-off after it computes the partial last page again."""
    second = next_turn(*first_turn(cluster, str(more)), **more)
    reply, num_computed = cluster.computing(second, prefill=1, decode=1)
    assert (cached(reply), reply["stats"]["fetched_tokens"], num_computed) == expected
    assert reply["choices"] == reference.complete(second)["choices"]


def test_a_prefill_worker_is_a_holder_too(cluster, reference):
    """No decode worker sees a prompt that is only scored."""
    scored = body(51, 0, echo=True, cache_salt="scored")
    cluster.send(scored)
    request = body(scored["prompt"] + tiny.prompt(5), cache_salt="scored")
    reply, num_computed = cluster.computing(request, router=1, prefill=1)
    assert (cached(reply), reply["stats"]["fetched_tokens"], num_computed) == (48, 48, 7)
    reference.check(cluster, [request], [reply])


def test_a_holder_reads_its_host_tier(cluster, reference):
    second = next_turn(*first_turn(cluster, "offloaded", decode=1))
    cluster.send(body(SMALL_POOL - 1, 1, cache_salt="flood"), decode=1)
    before = cluster.metric("host_hits_total")
    reply = cluster.send(second, router=1, prefill=1, decode=0)
    assert (cached(reply), reply["stats"]["fetched_tokens"]) == (48, 48)
    assert cluster.metric("host_hits_total") - before == 6
    reference.check(cluster, [second], [reply])


@pytest.mark.parametrize("rules", [{"flip_write": 1}, {"omit": "target.3.index"}], ids=str)
def test_a_damaged_fetch_is_noticed_and_computed(cluster, reference, rules):
    second = next_turn(*first_turn(cluster, str(rules)))
    before = cluster.metric("kv_fetch_failures_total")
    cluster.decode.set(**rules)
    reply, num_computed = cluster.computing(second)
    cluster.decode.set()
    assert cached(reply) == 55 - num_computed < 48
    assert cluster.metric("kv_fetch_failures_total") == before + 1
    reference.check(cluster, [second], [reply])


def test_a_frozen_holder_costs_only_the_computation_and_its_late_write_does_no_harm(cluster, reference):
    second = next_turn(*first_turn(cluster, "frozen", decode=1))
    holder = cluster.decodes[1]
    holder.set(freeze_at_write=1)
    reply = cluster.send(second)
    assert (cached(reply), reply["stats"]["fetched_tokens"], reply["stats"]["transferred_tokens"]) == (16, 0, 55)
    assert cluster.metric("kv_pages_quarantined", "prefill") == 4
    other = body(60, cache_salt="meanwhile")  # it would be given those pages, had they been freed
    cluster.send(other)
    holder.set()
    holder.signal(signal.SIGCONT)
    cluster.wait_clean()
    cluster.wait_for(holder)
    reference.check(cluster, [second, other], [reply, cluster.send(other, decode=1)])


def test_so_does_a_holder_that_dies(cluster, reference):
    second = next_turn(*first_turn(cluster, "killed", decode=1))
    holder, before = cluster.decodes[1], cluster.metric("kv_fetch_failures_total", "prefill")
    holder.set(hold_writes=True)
    with ThreadPoolExecutor() as threads:
        answering = threads.submit(cluster.send, second)
        holder.wait_at("hold_writes")
        holder.kill()
    reply = answering.result()
    assert (cached(reply), reply["stats"]["migrations"], reply["stats"]["transferred_tokens"]) == (16, 0, 55)
    assert cluster.metric("kv_fetch_failures_total", "prefill") == before + 1
    reference.check(cluster, [second], [reply])


@pytest.mark.parametrize(
    "variant", ["v3", *(pytest.param(name, marks=pytest.mark.slow) for name in ("v2", "kimi", "glm flash"))]
)
def test_colocated_workers_fetch_from_each_other(deploy, variant):
    """The second turn does not fit on the worker that ran the first."""
    cluster = deploy(variant, prefill=(), decode=[{"max_total_tokens": 56}])
    first = body(21, 30, cache_salt="outgrown")
    second = next_turn(first, cluster.complete(first))
    cluster.wait_for(cluster.add("decode"))
    warm, cold = cluster.complete(second), cluster.complete(second | {"cache_salt": "cold"})
    assert (cached(warm), warm["stats"]["fetched_tokens"], cached(cold)) == (48, 48, 0)
    assert warm["choices"] == cold["choices"]
    assert warm["stats"]["accepted_tokens"] == cold["stats"]["accepted_tokens"]
