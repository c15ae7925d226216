"""Who gets a place in a router's queue, and who loses one. The batch has two places."""

from functools import partial

from kvbaton.server.router.queue import QueuedRequest, RequestQueue

MAX_RUNNING = 2


class Queue(RequestQueue):
    def __init__(self, max_queued):
        super().__init__(max_queued)
        self.displaced = []

    def add(self, name, priority=0, n=1, has_results=False):
        request = QueuedRequest(priority, n, lambda: self.displaced.append(name), has_results)
        return self.enter(request, MAX_RUNNING) and request


def test_equals_are_refused_when_it_is_full_but_an_idle_queue_takes_any_request():
    queue = Queue(1)
    large = queue.add("large", n=100)
    assert large and not queue.add("more")
    queue.leave(large)
    assert queue.priority_to_beat(MAX_RUNNING) is None
    assert [bool(queue.add(name)) for name in "abcd"] == [True, True, True, False]
    assert (queue.priority_to_beat(MAX_RUNNING), queue.displaced) == (0, [])


def test_the_least_urgent_and_newest_waiter_gives_up_its_place():
    queue = Queue(3)
    requests = [queue.add(name, priority) for name, priority in zip("abcde", (0, 0, 5, 5, 1), strict=True)]
    assert not queue.add("equal", 5)
    assert all(queue.add("urgent", -1) for _ in range(3))
    assert queue.displaced == ["d", "c", "e"]
    queue.leave(requests[3])  # as its reply ends
    assert (queue.num_sequences, queue.priority_to_beat(MAX_RUNNING)) == (5, 0)


def test_a_request_that_is_refused_displaces_nobody():
    queue = Queue(2)
    for name, priority in zip("abcd", (0, 0, 0, 5), strict=True):
        queue.add(name, priority)
    assert not queue.add("pair", 0, n=2)
    assert queue.displaced == []


def test_one_in_the_batch_keeps_its_place_though_it_has_no_results_yet():
    queue = Queue(0)
    assert queue.add("a") and queue.add("b") and queue.add("urgent", -1)
    assert queue.displaced == []


def test_those_with_results_are_never_dropped_and_only_one_batch_of_them_waits_beyond_the_limit():
    queue = Queue(1)
    accepted = [bool(queue.add("ever more urgent", -index, has_results=True)) for index in range(7)]
    assert (accepted, queue.displaced) == ([True] * 5 + [False] * 2, [])


def test_after_a_workers_death_an_urgent_request_still_takes_only_one_place():
    queue = Queue(2)
    for name in "abcdefgh":
        assert queue.enter(QueuedRequest(0, 1, partial(queue.displaced.append, name)), max_running=6)
    assert queue.add("urgent", -1) and not queue.add("equal")
    assert queue.displaced == ["h"]
