"""`kvbaton chat` in a terminal, and the client's way to its server."""

import json
import os
import pty
import select
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from kvbaton.tools.clients.client import Client
from tests.support.deploy import KVBATON, run_kvbaton


class Recorder(BaseHTTPRequestHandler):
    """Answers as a chat server does, and keeps the bodies. Asked as a proxy, with a whole URL, it refuses."""

    def do_GET(self):
        self.server.authorization = self.headers["Authorization"]
        self.reply(200 if self.path.startswith("/") else 403, json.dumps({"data": [{"id": "model"}]}))

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.reply(200, f"data: {json.dumps({'choices': [{'delta': {'content': 'Noted.'}}]})}\n\n")

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def recorder():
    with HTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.bodies = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def piped_chat(text, *arguments):
    done = run_kvbaton("chat", *arguments, input=text)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextmanager
def chat_in_a_terminal(url):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    process = subprocess.Popen([*KVBATON, "chat", url], stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    try:
        yield ours
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def wait_for_prompt(terminal):
    shown = b""
    while not shown.endswith(b"> "):
        assert select.select([terminal], [], [], 60)[0], shown
        shown += os.read(terminal, 4096)
    return shown


@pytest.mark.parametrize("terminal_brackets_pastes", [True, False])
def test_a_paste_of_three_lines_is_one_turn(recorder, terminal_brackets_pastes):
    with chat_in_a_terminal(recorder.url) as terminal:
        asked_for_brackets = b"\x1b[?2004h" in wait_for_prompt(terminal)
        paste = b"one\r\ttwo\rthree"
        if terminal_brackets_pastes and asked_for_brackets:
            paste = b"\x1b[200~" + paste + b"\x1b[201~"
        for keys in (paste + b"\r", b"four\r"):
            os.write(terminal, keys)
            assert b"Noted." in wait_for_prompt(terminal)
    assert [body["messages"][-1]["content"] for body in recorder.bodies] == ["one\n\ttwo\nthree", "four"]


def test_a_temperature_is_sent_only_if_one_is_given(recorder):
    piped_chat("Hello\n", recorder.url)
    piped_chat("Hello\n", recorder.url, "--temperature=0")
    assert [body.get("temperature", "absent") for body in recorder.bodies] == ["absent", 0]


def test_the_first_of_the_environments_keys_is_sent(recorder, monkeypatch):
    monkeypatch.setenv("KVBATON_API_KEY", '["first", "second"]')
    piped_chat("", recorder.url)
    assert recorder.authorization == "Bearer first"


def test_an_answer_that_reaches_max_tokens_is_marked_as_cut(forced):
    forced.script.add("Count", "one two three four five six")
    assert "The answer was cut: it reached --max-tokens 3" in piped_chat("Count\n", forced.url, "--max-tokens=3")
    whole = piped_chat("Count\n", forced.url)
    assert "five six" in whole and "cut" not in whole


@pytest.fixture
def proxied(recorder, monkeypatch):
    """Makes the recorder the environment's proxy, for every host."""
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", recorder.url)
    return recorder


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_loopback_skips_the_proxy(proxied, host):
    assert Client(f"{host}:{proxied.server_port}").model == {"id": "model"}


def test_another_host_is_reached_through_the_proxy_and_an_error_says_so(proxied):
    with pytest.raises(OSError, match=r"through the environment's proxy\) answered 403"):
        Client("server.invalid").call("/v1/models")
