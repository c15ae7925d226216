"""A real `CacheReporter` and real dispatchers, with the messages between them in a list."""

import random

import msgspec
import pytest
from msgspec.structs import replace

from kvbaton.engine.cache.keys import chain_start, page_keys
from kvbaton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from kvbaton.server.protocol import messages
from kvbaton.server.protocol.generations import WeightGeneration
from kvbaton.server.protocol.key_set import KeySet, short_key
from kvbaton.server.protocol.timeouts import ORPHAN_PEER_TIMEOUTS, PEER_TIMEOUT_S
from kvbaton.server.router.dispatcher import Dispatcher
from kvbaton.server.worker.cache_reports import MAX_REPORTED_PAGES, CacheReporter
from kvbaton.server.worker.state import WorkerState
from tests.server.router.test_dispatcher import PAGE, REPORT, add_workers, dispatcher_with, submit, tell_cached


class Worker:
    """Reports to two routers, over a wire that loses whatever `loses` says."""

    def __init__(self, max_pages=MAX_REPORTED_PAGES):
        self.state = WorkerState(Scheduler(SchedulerConfig(1, PAGE, 1, 1)), 1, 1, b"")
        self.reporter = CacheReporter(self.state, max_pages)
        self.loses = lambda: False
        self.sizes, self.num_snapshots, self.polls = [], 0, []
        self.routers = {}
        for id in "a", "b":
            self.add_router(id)

    def add_router(self, id):
        self.routers[id] = Dispatcher(id, lambda _, poll: self.polls.append(poll), lambda: 0.0)
        add_workers(self.routers[id], [64], "decode")
        self.poll(id)

    def poll(self, id):
        self.routers[id].poll()
        serial = self.reporter.on_poll(id, self.polls[-1])
        self.state.send(messages.Peer(id), replace(REPORT, cache_serial=serial))
        self.deliver()

    def flush(self):
        self.reporter.flush()
        self.deliver()

    def deliver(self):
        for to, message in self.state.take_commands():
            content = msgspec.msgpack.encode(message)
            self.sizes.append(len(content))
            self.num_snapshots += isinstance(message, messages.CacheReport) and message.follows == 0
            if not self.loses():
                self.routers[to.id].receive("decode0", msgspec.msgpack.decode(content, type=messages.Message))

    def indexed(self, id):
        return set(self.routers[id].workers["decode0"].cache.keys)


def random_keys(count, seed=0):
    rng = random.Random(seed)
    return [rng.randbytes(20) for _ in range(count)]


def test_a_key_set_agrees_with_a_set_even_when_its_keys_share_a_bucket():
    rng = random.Random(0)
    universe = [bytes(2) + rng.randbytes(6) for _ in range(50)] + [rng.randbytes(8) for _ in range(50)]
    ours, theirs = KeySet(), set()
    for key in rng.choices(universe, k=3000):
        assert (key in ours) == (key in theirs)
        if not ours.remove([key]):
            ours.add([key])
        theirs ^= {key}
        assert len(ours) == len(theirs)
    assert set(ours) == theirs and ours == KeySet(theirs) != KeySet(universe)


@pytest.mark.parametrize("loss", [0, 0.3])
def test_every_router_comes_to_know_the_cache_whatever_is_lost(loss):
    for seed in range(20):
        rng, worker, cached = random.Random(seed), Worker(), set()
        worker.loses = lambda rng=rng: rng.random() < loss
        for key in rng.choices(random_keys(30), k=200):
            (worker.reporter.on_removed if key in cached else worker.reporter.on_stored)(key)
            cached ^= {key}
            if rng.random() < 0.2:
                worker.flush()
                assert loss or worker.indexed("a") == worker.indexed("b") == set(map(short_key, cached))
            if rng.random() < 0.05:
                worker.poll(rng.choice("ab"))
        worker.flush()
        worker.loses = lambda: False
        for id in "abab":  # the first poll shows a lost last batch, and the second asks for a snapshot
            worker.poll(id)
        assert worker.indexed("a") == worker.indexed("b") == set(map(short_key, cached))
        assert (worker.num_snapshots == 2) == (loss == 0)


def test_a_router_that_was_silent_for_long_is_told_nothing_and_then_catches_up():
    worker, (key,) = Worker(), random_keys(1)
    worker.state.now = ORPHAN_PEER_TIMEOUTS * PEER_TIMEOUT_S + 1
    worker.poll("a")
    worker.reporter.on_stored(key)
    worker.flush()
    assert (worker.indexed("a"), worker.indexed("b")) == ({short_key(key)}, set())
    worker.poll("b")
    worker.poll("b")
    assert worker.indexed("b") == {short_key(key)}


def test_a_large_cache_reaches_a_new_router_and_is_flushed_in_small_messages():
    worker, keys = Worker(), random_keys(100_000)
    for key in keys:
        worker.reporter.on_stored(key)
    worker.flush()
    worker.add_router("new")
    assert worker.indexed("a") == worker.indexed("new") == set(map(short_key, keys))
    for key in keys:
        worker.reporter.on_removed(key)
    worker.flush()
    assert worker.indexed("a") == worker.indexed("new") == set()
    assert max(worker.sizes) < 300_000  # all the keys take 800,000 bytes


def test_long_answers_that_end_together_travel_in_small_messages():
    worker = Worker()
    for _ in range(20):
        worker.reporter.on_answer_ended(worker.state.scheduler.new_sequence("", [1] * 10_000, 20, None))
    worker.flush()
    assert max(worker.sizes) < 300_000 and sum(worker.sizes) > 2 * 20 * 4 * 9980


def test_the_index_stops_at_its_limit_and_the_rest_is_counted():
    worker, keys = Worker(max_pages=10), random_keys(16)
    for key in keys[:15]:
        worker.reporter.on_stored(key)
    for key in keys[0], keys[14]:
        worker.reporter.on_removed(key)
    worker.reporter.on_stored(keys[15])
    worker.flush()
    assert worker.indexed("a") == set(map(short_key, [*keys[1:10], keys[15]]))
    assert worker.state.counters["kv_pages_unreported_total"] == 5


def test_a_router_places_a_conversation_that_it_has_never_seen_and_forgets_what_was_evicted():
    dispatcher, history = dispatcher_with([4096] * 4), list(range(1000))
    tell_cached(dispatcher, "decode2", history)
    for _ in range(3):
        seq = submit(dispatcher, [*history, 1, 2])
        assert seq.worker.info.id == "decode2"
        dispatcher.abort(seq)
    tell_cached(dispatcher, "decode2", [])
    assert submit(dispatcher, [*history, 1, 2]).worker.info.id != "decode2"


def test_the_two_best_holders_are_named_if_they_are_alive_and_have_more_than_the_chosen_worker():
    sent, history = [], list(range(10 * PAGE))
    dispatcher = Dispatcher("router", lambda _, message: sent.append(message), lambda: 0.0)
    add_workers(dispatcher, [4096] * 3, "decode")
    add_workers(dispatcher, [4096] * 3, "prefill")
    num_pages = {"decode0": 3, "decode1": 8, "decode2": 10, "prefill0": 2, "prefill1": 5, "prefill2": 4}
    for id, count in num_pages.items():
        tell_cached(dispatcher, id, history[: count * PAGE])
    dispatcher.workers["decode1"].state = "draining"
    dispatcher.workers["decode2"].state = "lost"

    def holders(prompt):
        assert submit(dispatcher, prompt).worker.info.id == "decode0"
        return [(peer.id, num_tokens // PAGE) for peer, num_tokens in sent[-1].choices[0].holders]

    assert holders([*history, 1]) == [("decode1", 8), ("prefill1", 5)]
    assert holders(history[: 4 * PAGE]) == []  # its last token is in no page, so three pages are all


def test_pages_of_other_weights_draw_no_request():
    dispatcher, history = dispatcher_with([4096] * 2), list(range(1000))
    tell_cached(dispatcher, "decode0", history)
    new_keys = page_keys(chain_start(b"new", ""), history[: 2 * PAGE], PAGE)
    dispatcher.receive("decode1", messages.CacheReport(1, 0, stored=list(map(short_key, new_keys))))
    dispatcher.ledger = dispatcher.ledger.followed_by(WeightGeneration(weights_id=b"new"))
    for id in dispatcher.workers:
        dispatcher.receive(id, replace(REPORT, weights_ids=[b"", b"new"], cache_serial=1))
    assert submit(dispatcher, history).worker.info.id == "decode1"
