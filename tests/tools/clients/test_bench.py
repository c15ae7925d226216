"""`kvbaton bench` with conversations, refusals, and the streams of other servers."""

import json

import httpx
import pytest

from kvbaton.cli.main import parse
from kvbaton.tools.clients import client as client_module

USAGE = {"prompt_tokens": 10, "completion_tokens": 2}


def bench(tmp_path, url, *flags):
    args = parse(["bench", url, f"--output-file={tmp_path}/out.json", "--prompt-chars=40", *flags])
    status = args.run(args)
    return status, json.loads((tmp_path / "out.json").read_text())["results"]


def stream(*events):
    return httpx.Response(200, text="".join(f"data: {json.dumps(event)}\n\n" for event in events))


def chunk(**delta):
    return {"choices": [{"delta": delta}]}


@pytest.fixture
def other_server(monkeypatch):
    """Lets a function of a request's body and number be the server. The warm-up is number 0."""
    bodies = []

    def install(respond):
        def handle(request):
            if request.url.path == "/v1/models":
                return httpx.Response(200, json={"data": [{"id": "other"}]})
            bodies.append(json.loads(request.content))
            return respond(len(bodies) - 1)

        monkeypatch.setattr(client_module.httpx, "HTTPTransport", lambda **_: httpx.MockTransport(handle))
        return bodies

    return install


def test_conversations_report_the_servers_own_counts(pair, tmp_path):
    names = ("generation_tokens_total", "spec_decode_num_draft_tokens_total", "spec_decode_num_accepted_tokens_total")
    flags = ["--turns=3", "--num-prompts=2", "--max-tokens=6", "--shared-prefix-chars=200"]
    before = [pair.metric(name) for name in names]
    status, (row,) = bench(tmp_path, pair.url, *flags)
    generated, drafted, accepted = (pair.metric(name) - earlier for name, earlier in zip(names, before, strict=True))
    assert (status, row["completed"], row["output_tokens"], generated) == (0, 6, 36, 2 + 36)
    # The warm-up's two tokens leave room for no more than one draft.
    assert drafted - row["drafted_tokens"] in (0, 1)
    assert accepted - round(row["draft_acceptance"] * row["drafted_tokens"]) in (0, 1)
    assert row["cached_tokens"] >= 5 * 200 and 0.85 < row["history_hit_rate"] <= 1


def test_a_history_has_the_answers_as_they_came(other_server, tmp_path):
    def respond(number):
        timings = {"prompt_n": 4, "draft_n": 4, "draft_n_accepted": 1}
        pieces = chunk(role="assistant"), chunk(reasoning_content="hm"), chunk(content=f" a{number}\n")
        return stream(*pieces, {"choices": [], "usage": USAGE, "timings": timings})

    bodies = other_server(respond)
    flags = ["--turns=2", "--num-prompts=2", "--shared-prefix-chars=30"]
    _, (row,) = bench(tmp_path, "http://127.0.0.1:1", *flags)
    first, second, third, _ = (body["messages"] for body in bodies[1:])
    assert second[:3] == [*first, {"role": "assistant", "content": " a1\n", "reasoning_content": "hm"}]
    assert third[0] == first[0] and third[1] != first[1] and len(first[0]["content"]) == 30
    assert (row["cache_hit_rate"], row["history_hit_rate"], row["draft_acceptance"]) == (0.6, 0.5, 0.25)


def test_refusals_and_failures_are_counted_and_the_sweep_goes_on(other_server, tmp_path, capsys):
    answer = stream({"choices": [{"text": "a"}], "usage": USAGE})
    displaced = stream({"error": {"type": "rate_limit_error"}})
    full, down, broken = (httpx.Response(status) for status in (429, 503, 500))
    replies = [full, full, down, displaced, answer, broken, full]
    other_server(replies.__getitem__)
    flags = ["--num-prompts=3", "--max-concurrency", "1", "1", f"--plot={tmp_path}/out.svg"]
    status, rows = bench(tmp_path, "http://127.0.0.1:1", *flags)
    assert [(row["completed"], row["refused"], row["failed"]) for row in rows] == [(0, 3, 0), (1, 1, 1)]
    assert (rows[0]["goodput_per_s"], rows[0]["ttft_p50_ms"], rows[1]["cache_hit_rate"]) == (0, None, None)
    assert status == 1 and "answered 500" in capsys.readouterr().err


def test_a_request_that_cannot_work_ends_the_sweep_at_once(other_server, tmp_path):
    bodies = other_server(lambda _: httpx.Response(400, text="no chat template"))
    with pytest.raises(OSError, match="no chat template"):
        bench(tmp_path, "http://127.0.0.1:1", "--turns=2")
    assert len(bodies) == 1
