"""Placement and waiting, with the dispatcher's messages in a list."""

from collections import Counter

from msgspec.structs import replace

from kvbaton.engine.cache.keys import chain_start, page_keys
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.server.protocol.generations import Ledger, WeightGeneration
from kvbaton.server.protocol.key_set import short_key
from kvbaton.server.protocol.messages import (
    CacheReport,
    Gone,
    LoadFailure,
    Members,
    Output,
    Outputs,
    Report,
    WorkerInfo,
)
from kvbaton.server.protocol.timeouts import NO_WORKER_TIMEOUT_S, PEER_TIMEOUT_S
from kvbaton.server.router.dispatcher import Dispatcher
from kvbaton.server.router.sequence import RoutedSequence

PAGE = 16
PREFIX = list(range(8192))
WEIGHTS = WeightGeneration()
REPORT = Report(False, [], {}, weights_ids=[WEIGHTS.weights_id])


def dispatcher_with(contexts, role="decode", clock=lambda: 0.0):
    dispatcher = Dispatcher("router", lambda peer, message: None, clock)
    add_workers(dispatcher, contexts, role)
    return dispatcher


def add_workers(dispatcher, contexts, role):
    infos = [
        WorkerInfo(f"{role}{n}", role, "here:1", 0, WEIGHTS, size, size, 64, "", page_size=PAGE)
        for n, size in enumerate(contexts)
    ]
    dispatcher.receive("bootstrap", Members(infos, Ledger("", 0, WEIGHTS)))
    for info in infos:
        dispatcher.receive(info.id, replace(REPORT, role=role))


def tell_cached(dispatcher, id, tokens):
    """Sends that worker's snapshot, which has the whole pages of these tokens."""
    keys = page_keys(chain_start(WEIGHTS.weights_id, ""), tokens[: len(tokens) // PAGE * PAGE], PAGE)
    dispatcher.receive(id, CacheReport(serial=1, follows=0, stored=list(map(short_key, keys))))


def submit(dispatcher, tokens, max_tokens=16, deliver=None, priority=0):
    seq = RoutedSequence(list(tokens), SequenceParams(max_tokens, priority=priority), "", deliver)
    dispatcher.submit(seq)
    return seq


def test_a_shared_prefix_gives_way_to_load():
    dispatcher = dispatcher_with([32768] * 4)
    placed = [submit(dispatcher, [*PREFIX, n]).worker.info.id for n in range(32)]
    assert len(set(placed[:3])) == 1  # while there is little load, the cache wins
    assert len(Counter(placed)) == 4 and min(Counter(placed).values()) >= 4


def test_other_routers_load_counts_for_both_roles():
    dispatcher = dispatcher_with([32768] * 2)
    add_workers(dispatcher, [32768] * 2, "prefill")
    first = submit(dispatcher, PREFIX)
    warm = first.workers
    for worker in warm:
        tell_cached(dispatcher, worker.info.id, PREFIX)
    dispatcher.abort(first)
    again = submit(dispatcher, PREFIX)
    assert again.workers == warm
    dispatcher.abort(again)
    for worker in warm:
        dispatcher.receive(worker.info.id, replace(REPORT, num_other_sequences=8, num_prefill_tokens=20_000))
    assert not set(submit(dispatcher, PREFIX).workers) & set(warm)


def test_waiting_and_migrating_sequences_are_submitted_in_order_of_priority():
    sent = []
    dispatcher = Dispatcher("router", lambda peer, message: sent.append(message), lambda: 0.0)
    for priority in 0, 5, -1, 0:
        submit(dispatcher, [priority + 1, len(dispatcher.sequences)], priority=priority)
    add_workers(dispatcher, [64, 64], "decode")  # the first to report gets them all
    dispatcher.receive("decode0", Gone())
    submits = [(message.params.priority, message.prompt[1]) for message in sent if hasattr(message, "prompt")]
    assert submits == [(-1, 2), (0, 0), (0, 3), (5, 1)] * 2


def test_an_urgent_sequence_goes_where_it_need_not_wait():
    dispatcher = dispatcher_with([4096])
    add_workers(dispatcher, [32768], "prefill")
    submit(dispatcher, range(2000), priority=0)
    add_workers(dispatcher, [32768] * 2, "prefill")
    assert submit(dispatcher, range(1, 4000), priority=9).prefill.info.id == "prefill1"
    assert submit(dispatcher, [7] * 20, priority=9).prefill.info.id == "prefill0"
    assert submit(dispatcher, [8] * 20, priority=0).prefill.info.id == "prefill1"  # behind only the less urgent

    dispatcher = dispatcher_with([64] * 2)
    for n in range(128):
        submit(dispatcher, [n], priority=n % 2)  # so both are full, and decode1 of the less urgent
    assert {submit(dispatcher, [1], priority=0).worker.info.id for _ in range(3)} == {"decode1"}


def test_open_ended_requests_spread_over_workers_whose_contexts_differ():
    dispatcher = dispatcher_with([4112, 4096, 4096, 4096])
    placed = Counter(submit(dispatcher, [n] * 12, max_tokens=4100).worker.info.id for n in range(200))
    assert list(placed.values()) == [50] * 4


def test_a_request_waits_for_a_worker_and_then_fails():
    now, outputs = [0.0], []
    dispatcher = dispatcher_with([], clock=lambda: now[0])
    submit(dispatcher, [1], deliver=outputs.append)
    for now[0], count in (NO_WORKER_TIMEOUT_S - 1, 0), (NO_WORKER_TIMEOUT_S + 1, 1):
        dispatcher.tick()
        assert len(outputs) == count
    assert "no decode worker" in outputs[0].error.message


def test_a_request_outwaits_a_long_load_but_not_the_retries_of_a_failed_one():
    now, outputs = [0.0], []
    dispatcher = dispatcher_with([8], clock=lambda: now[0])
    submit(dispatcher, [1] * 9, deliver=outputs.append)
    for failure, count in (None, 0), (LoadFailure(b"", "missing"), 1):
        now[0] += NO_WORKER_TIMEOUT_S + 1
        dispatcher.receive("decode0", replace(REPORT, is_loading=True, load_failure=failure))
        dispatcher.tick()
        assert len(outputs) == count


def test_a_stream_whose_reader_is_behind_keeps_its_weights_loaded_through_an_update():
    sent = []
    dispatcher = Dispatcher("router", lambda peer, message: sent.append(message), lambda: 0.0)
    add_workers(dispatcher, [64], "decode")
    seq = submit(dispatcher, [1, 2], deliver=lambda output: None)
    dispatcher.receive("decode0", Outputs([Output(seq.id, 0, [5])]))
    dispatcher.suspend(seq)
    dispatcher.ledger = dispatcher.ledger.followed_by(WeightGeneration(weights_id=b"new"))
    dispatcher.poll()
    assert sent[-1].weights_ids == [WEIGHTS.weights_id, b"new"]


def test_a_worker_that_refused_the_router_is_tried_again_while_the_bootstrap_service_lists_it():
    now = [0.0]
    dispatcher = dispatcher_with([64], clock=lambda: now[0])
    listing = Members([dispatcher.workers["decode0"].info])
    for now[0], states in (0, []), (2 * PEER_TIMEOUT_S, ["starting"]), (3 * PEER_TIMEOUT_S, ["lost"]):
        dispatcher.receive("decode0", Gone())
        dispatcher.receive("bootstrap", listing)
        assert [worker.state for worker in dispatcher.workers.values()] == states
    dispatcher.receive("decode0", REPORT)
    assert dispatcher.ready_workers("decode")
