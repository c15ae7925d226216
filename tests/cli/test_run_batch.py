"""`kvbaton run-batch`, with real deployments."""

import json
import os
import shlex

import psutil
import pytest
from openai.types.chat import ChatCompletion

from kvbaton.cli.flags import OptionReader
from kvbaton.cli.run_batch import run_batch_command
from tests.support.deploy import WORKER, body, ended, flags, until
from tests.support.forks import ForkedCommand

CHAT = {"messages": [{"role": "user", "content": "héllo"}], "max_tokens": 9, "seed": 1}


def write_rows(path, requests):
    rows = ({"custom_id": f"r{n}", "method": "POST", "url": url, "body": it} for n, (url, it) in enumerate(requests))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run(line):
    return run_batch_command(OptionReader("run-batch").read(shlex.split(line)))


def test_rows_get_the_servers_own_replies(pair, tmp_path):
    requests = [
        ("/v1/chat/completions", CHAT | {"stream": True}),
        ("/v1/responses", {"input": "hi", "max_output_tokens": 16}),
        ("/v1/messages", CHAT),
        ("/v1/completions", {"prompt": "x" * 3000}),
    ]
    write_rows(tmp_path / "in", requests)
    assert run(f"-i {tmp_path}/in -o {tmp_path}/out --base-url {pair.url}/v1") == 0
    chat, response, message, long = read_results(tmp_path / "out")
    served = pair.complete(CHAT, "/v1/chat/completions")
    assert chat["response"]["body"]["choices"] == served["choices"] and chat["response"]["request_id"]
    ChatCompletion.model_validate(chat["response"]["body"])
    assert (response["response"]["body"]["object"], message["response"]["body"]["type"]) == ("response", "message")
    assert (long["error"]["code"], long["error"]["line"]) == ("context_length_exceeded", 4)
    write_rows(tmp_path / "in", requests[3:])
    assert run(f"-i {tmp_path}/in -o {tmp_path}/failed --base-url {pair.url}") == 1


def test_a_killed_run_leaves_no_process_and_the_next_outlives_its_worker(pair, checkpoints, tmp_path):
    requests = [body(10, max_tokens=40) for _ in range(24)]
    write_rows(tmp_path / "in", [("/v1/completions", request) for request in requests])
    output = tmp_path / "out"
    arguments = ["run-batch", checkpoints["deepseek"], "-i", tmp_path / "in", "-o", output, "--max-num-seqs=1"]

    def num_finished():
        return output.read_bytes().count(b"\n") if output.exists() else 0

    def start_until_it_adds_a_result():
        before = num_finished()
        command = ForkedCommand([*arguments, *flags(WORKER)], tmp_path / "log", os.environ)
        until(lambda: num_finished() > before or command.poll() is not None, 200)
        assert command.poll() is None, (tmp_path / "log").read_text()
        return command, psutil.Process(command.pid).children()

    first, children = start_until_it_adds_a_result()
    first.kill()
    until(lambda: ended(children))
    kept = output.read_text().split("\n")[:-1]
    second, children = start_until_it_adds_a_result()
    max(children, key=lambda child: (child.create_time(), child.pid)).kill()  # the worker starts last
    assert second.wait(200) == 0 and ended(children)
    log = (tmp_path / "log").read_text()
    assert "decode worker exited" in log and "24/24" in log and "Traceback" not in log
    assert set(kept) < set(output.read_text().splitlines())
    answers = [result["response"]["body"]["choices"] for result in read_results(output)]
    assert answers == [reply["choices"] for reply in pair.together(requests)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-i {0}/in", "--output-file is required"),
        ("-i {0}/missing -o {0}/out", "No such file"),
        ("-i {0} -o {0}/out", "must be a file on disk"),
        ("-i {0}/in -o /dev/null", "must be a file on disk"),
        ("-i https://example.com/in -o {0}/out", "must be a file on disk"),
        ("-i {0}/in -o {0}/missing/out", "there is no folder"),
        ("a/b -i {0}/in -o {0}/out --base-url 127.0.0.1:1", "leave out --model-path"),
    ],
)
def test_mistakes_are_named_before_a_model_is_loaded(tmp_path, line, cause):
    (tmp_path / "in").touch()
    with pytest.raises((ValueError, OSError), match=cause):
        run(line.format(tmp_path))
