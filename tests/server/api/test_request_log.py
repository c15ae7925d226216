"""The line that says why a request was slow."""

import re
import time

from tests.support.deploy import body, until


def test_a_slow_requests_phases_add_up_and_name_its_workers(pair):
    pair.prefill.set(step_delay=0.1)
    pair.decode.set(step_delay=0.1)
    began = time.monotonic()
    reply = pair.complete(body(49, 24, n=3, cache_salt="slow"))  # three chunks, then six steps or more
    elapsed_ms = 1000 * (time.monotonic() - began)
    pair.prefill.set()
    pair.decode.set()
    (line,) = until(lambda: [line for line in pair.router.log().splitlines() if reply["id"] in line])
    phases = {name: int(ms) for name, ms in re.findall(r"(\w+) (\d+)", re.search("ms: (.*) =", line)[1])}
    total = int(re.search(r"= total (\d+)", line)[1])
    assert list(phases) == ["prepare", "queue", "prefill", "decode", "send"]
    assert abs(sum(phases.values()) - total) <= 3 and total <= elapsed_ms + 1000
    assert phases["prefill"] >= 300 and phases["decode"] >= 500
    assert abs(reply["stats"]["decode_ms"] - phases["decode"]) <= 1
    for worker in pair.workers():
        assert worker["id"] == reply["stats"][f"{worker['role']}_worker"] and worker["id"] in line


def test_a_rejection_gives_its_reason_without_the_users_text(pair):
    for request, reason in (body(10, 10**6), "context_length_exceeded in max_tokens"), ([], "must be a JSON object"):
        request_id = pair.http.post("/v1/completions", json=request).headers["x-request-id"]
        assert reason in next(line for line in pair.router.log().splitlines() if request_id in line)
