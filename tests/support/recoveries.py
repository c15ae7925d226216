"""Puts a real deployment through a retraction and a worker's death. Each check compares it with a `Reference`."""

import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from tests.support.deploy import join, until


def check_retraction(cluster, reference, requests):
    """The decode worker's pool must admit all the requests, but be too small for their answers."""
    cluster.decode.set(hold_steps=True)  # until all are running
    answers = []
    with ThreadPoolExecutor(len(requests)) as threads:
        for request in requests:
            answers.append(threads.submit(cluster.complete, request))
            until(lambda: cluster.metric("num_requests_running", "decode") == len(answers))
        cluster.decode.set(step_delay=0.02)
    replies = reference.check(cluster, requests, [answer.result() for answer in answers])
    assert sum(reply["stats"]["retractions"] for reply in replies) > 0
    assert cluster.metric("host_hits_total", "decode") > 0


def check_death(cluster, reference, request):
    """The decode worker, whose steps must be slow, dies during an answer. The next finds pages in the store."""
    with cluster.stream(request) as events:
        start = list(islice(events, 3))
        cluster.decode.signal(signal.SIGKILL)
        cluster.decode.start()
        reply = join(start + list(events))
    reference.check(cluster, [request], [reply])
    assert reply["stats"]["migrations"] == 1
    assert cluster.metric("store_hits_total", "decode") >= 1
