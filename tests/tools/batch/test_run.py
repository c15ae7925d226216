"""`run-batch`'s files, against a stand-in for a server. `tests/cli/test_run_batch.py` has real ones."""

import json
import resource
import signal
import threading
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest

from kvbaton.tools.batch import rows as rows_module
from kvbaton.tools.batch import run
from kvbaton.tools.batch.output_file import lock_output
from kvbaton.tools.clients.client import RawReply


def row(name, prompt="hi", **changes):
    return json.dumps(
        {"custom_id": name, "method": "POST", "url": "/v1/completions", "body": {"prompt": prompt}} | changes
    )


def reply(status, **body):
    return RawReply(status, "request", json.dumps(body).encode())


class Batch:
    url = "the server"

    def __init__(self, folder):
        self.input = folder / "in.jsonl"
        self.output = folder / "out.jsonl"
        self.sent = []

    def write(self, *lines):
        self.input.write_text("".join(f"{line}\n" for line in lines))

    def answer(self, prompt):
        if prompt == "bad":
            return reply(400, error={"message": "no good", "code": "context_length_exceeded"})
        return reply(200, model="m", text=prompt)

    def post(self, _, content):
        prompt = json.loads(content)["prompt"]
        self.sent.append(prompt)
        return self.answer(prompt)

    def run(self, model="m", concurrency=1):
        self.sent.clear()
        run.run_batch(self.input, self.output, model, lambda: nullcontext(run.Server(self, concurrency)))
        return [json.loads(line) for line in self.output.read_text(encoding="utf-8-sig").splitlines() if line]


@pytest.fixture
def batch(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "RETRY_AFTER_S", 0.001)
    return Batch(tmp_path)


@contextmanager
def disk_of(num_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, limits[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # or an import could leave half a file
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_bad_row_gets_an_error_of_its_own_with_its_line(batch, monkeypatch):
    monkeypatch.setattr(rows_module, "MAX_LINE_CHARS", 5000)
    cases = {
        '{"custom_id": ': "one JSON object",
        "[1]": "one JSON object",
        "[" * 4000: "one JSON object",
        row("a", "again"): "duplicate of that on line 1",
        row(None): "custom_id is required",
        row("b", url="/flush_cache"): "url must be one of",
        row("c", method="GET"): "method must be POST",
        row("d", body="hi"): "body is required",
        row("e", "x" * 12_000): "fewer than 5000 characters",
        row("f", "bad"): "no good",
        row("g", "LATIN"): "not UTF-8",
    }
    batch.write(row("a"), "", *cases, row(7, "last\u2028"))
    batch.input.write_bytes(batch.input.read_bytes().replace(b"LATIN", b"caf\xe9"))
    first, *failed, last = batch.run()
    assert (first["error"], last["custom_id"], last["response"]["body"]["text"]) == (None, 7, "last\u2028")
    for line, (result, cause) in enumerate(zip(failed, cases.values(), strict=True), 3):
        error = result["error"]
        assert error["message"].startswith(f"line {line}: ") and cause in error["message"]
        assert (error["line"], result["response"]["status_code"]) == (line, 400)
    assert batch.run() == [first, *failed, last] and not batch.sent


def test_a_run_resumes_from_a_cut_at_any_place(batch):
    batch.write(*(row(name, name) for name in "abc"))
    expected = batch.run()
    whole = batch.output.read_bytes()
    size = len(whole) // 3
    for cut in 0, 1, 30, size - 2, size - 1, size, size + 5, 3 * size - 1:
        for zeros in b"", bytes(9):
            batch.output.write_bytes(whole[:cut] + zeros)
            assert batch.run() == expected
            num_kept = (cut if zeros else cut + 1) // size
            assert batch.sent == list("abc")[num_kept:]


def test_files_that_an_editor_has_saved_again_are_the_same_batch(batch):
    batch.write(row("a", "é"), row("b"), row("c"))
    expected = batch.run()
    rows = [json.dumps(json.loads(line), ensure_ascii=False) for line in batch.input.read_text().splitlines()]
    results = batch.output.read_text().splitlines()[1:]
    for path, lines in (batch.input, rows), (batch.output, results):
        path.write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    assert batch.run() == expected and batch.sent == ["é"]


def test_corrected_and_added_rows_are_run_and_no_others(batch):
    batch.write(row("a", "a"), "{", row("c", "bad"), row("d", "bad"))
    batch.run()
    batch.write(row("new", "new"), row("a", "a"), row("b", "b"), row("c", "c"), row("d", "bad"))
    results = batch.run()
    assert batch.sent == ["new", "b", "c", "bad"]
    assert [result["error"] and result["error"]["line"] for result in results] == [None] * 4 + [5]


def test_an_output_that_belongs_to_something_else_is_left_alone(batch):
    batch.write(row("a"))
    batch.run()
    ours = batch.output.read_text()
    cases = [
        (ours + ours[:40], row("a", "changed"), "m", "belongs to another input"),
        (ours, row("b"), "m", "belongs to another input"),
        (ours, row("a"), "other", "comes from the model 'm'"),
        (ours.replace("batch_req_v1_", "vllm-"), row("a"), "m", "is no result"),
        (ours[:40] + "\n" + ours, row("a"), "m", "line 1, is no result"),
        (row("a"), row("a"), "m", "is no result"),
    ]
    for content, line, model, cause in cases:
        batch.write(line)
        batch.output.write_text(content)
        with pytest.raises(ValueError, match=cause):
            batch.run(model)
        assert batch.output.read_text() == content and not batch.sent


def test_a_second_run_is_refused_even_through_a_link(batch, tmp_path):
    batch.write(row("a"))
    batch.output.symlink_to(tmp_path / "real.jsonl")
    with lock_output(tmp_path / "real.jsonl"), pytest.raises(ValueError, match="another run is writing"):
        batch.run()
    assert len(batch.run()) == 1


def test_a_full_disk_keeps_what_was_written(batch, capsys):
    batch.write(*(row(name, name * 1000) for name in "abcd"))
    with disk_of(3000), pytest.raises(OSError, match=r"cannot write .*File too large"):
        batch.run()
    assert [result["custom_id"] for result in batch.run()] == list("abcd")
    assert batch.sent == ["c" * 1000, "d" * 1000]
    backwards = "".join(reversed(batch.output.read_text().splitlines(keepends=True)))
    batch.output.write_text(backwards)
    with disk_of(3000), pytest.raises(OSError, match="cannot write"):
        batch.run()
    assert batch.output.read_text() == backwards and not list(batch.output.parent.glob(".*.sorted"))


def test_a_slow_row_holds_up_no_other_and_the_end_restores_the_order(batch):
    names = [str(number) for number in range(20)]
    batch.write(*(row(name, name) for name in names))
    last_was_sent = threading.Event()
    written_by_then = []

    def answer(prompt):
        if prompt == "0":
            assert last_was_sent.wait(30)
        if prompt == "19":
            written_by_then.extend(batch.output.read_text().splitlines())
            last_was_sent.set()
        return reply(200)

    batch.answer = answer
    assert [result["custom_id"] for result in batch.run(concurrency=2)] == names
    assert len(written_by_then) == 18


def test_a_full_queue_or_an_outage_is_no_result(batch, monkeypatch):
    replies = [reply(429), None, reply(503), reply(200), reply(500)]

    def answer(_):
        if not replies or (given := replies.pop(0)) is None:
            raise OSError("refused")
        return given

    monkeypatch.setattr(run, "MAX_OUTAGE_S", 0.01)
    batch.answer = answer
    batch.write(row("a"), row("b"), row("c"))
    with pytest.raises(OSError, match="line 3 found no server"):
        batch.run()
    replies.append(reply(200))
    assert [result["response"]["status_code"] for result in batch.run()] == [200, 500, 200]


def test_an_input_that_changes_during_the_run_is_noticed(batch):
    @contextmanager
    def start_server():
        batch.write(row("a", "changed"))
        yield run.Server(batch, 1)

    batch.write(row("a"))
    with pytest.raises(ValueError, match="has changed during the run"):
        run.run_batch(batch.input, batch.output, "m", start_server)
    assert not batch.sent


def test_results_from_other_weights_are_pointed_out(batch, caplog):
    batch.answer = lambda prompt: reply(200, system_fingerprint=prompt)
    for prompts, is_mixed in ("aa", False), ("aab", True):
        batch.write(*(row(number, prompt) for number, prompt in enumerate(prompts)))
        batch.run()
        assert ("different weights" in caplog.text) == is_mixed


def test_an_input_without_rows_is_refused(batch):
    batch.write("", " ")
    with pytest.raises(ValueError, match="has no rows"):
        batch.run()
    assert not batch.output.exists()
