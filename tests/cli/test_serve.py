"""`kvbaton serve` and the processes that it starts."""

import asyncio
import json
import signal
import socket
import sys
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

import psutil
import pytest

from kvbaton.cli.run_folder import run_folder
from kvbaton.server.bootstrap.client import BootstrapClient
from kvbaton.server.protocol.channel import Channel
from kvbaton.server.protocol.messages import Heartbeat
from tests.support import tiny
from tests.support.deploy import WORKER, Served, body, ended, flags, join, run_kvbaton, until


def changed(folder, **changes):
    path = Path(tiny.write_checkpoint(folder, "deepseek")) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


@pytest.mark.parametrize(
    ("changes", "arguments", "cause"),
    [
        ({"model_type": "llama"}, [], "model_type is 'llama'"),
        ({"quantization_config": {"quant_method": "hqq"}}, [], "quant_method is 'hqq'"),
        ({"rope_scaling": {"type": "dynamic"}}, [], "rope_type is 'dynamic'"),
        ({"q_lora_rank": None}, [], "q_lora_rank is missing"),
        ({"kv_lora_rank": 20}, [], "kv_a_proj_with_mqa.weight is [25, 52], but its config says [26, 52]"),
        ({"attention_bias": True}, [], "lacks the tensor model.layers.0.self_attn.q_a_proj.bias"),
        ({"num_nextn_predict_layers": 0}, ["--speculative-algorithm=mtp"], "has no MTP layer"),
        ({}, ["--max-total-tokens=100000000000"], "the pool does not fit"),
        ({}, ["--context-length=9999"], "past the model's limit of 2048"),
        ({}, ["--model-path=/no/such/folder"], "neither a folder nor a hub id"),
        ({}, ["--page-sise=4"], "did you mean --page-size?"),
        ({}, ["--port={taken}"], "Address already in use"),
    ],
    ids=range(12),
)
def test_serve_fails_with_one_line_before_it_starts_anything(tmp_path, changes, arguments, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = [argument.format(taken=taken.getsockname()[1]) for argument in arguments]
        (tmp_path / "usual.yaml").write_text(f"port: 0\nmodel-path: {changed(tmp_path, **changes)}")
        done = run_kvbaton("serve", f"--config={tmp_path}/usual.yaml", *arguments)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, cause in line) == (2, True), line


def test_control_channels_need_a_secret_beyond_loopback():
    done = run_kvbaton("bootstrap", "--host=0.0.0.0", "--port=0")
    assert (done.returncode, "needs --cluster-secret" in done.stderr) == (2, True)


def is_answered(bootstrap, secret, patience_s):
    """Says whether that bootstrap process answers a router which has this secret."""
    (port,) = [word.partition("=")[2] for word in bootstrap.cmdline() if word.startswith("--port=")]

    async def ask():
        answer = asyncio.Event()
        with closing(Channel("router", secret, lambda *_: answer.set())) as channel, suppress(TimeoutError):
            BootstrapClient(channel, f"127.0.0.1:{port}").send(Heartbeat())
            await asyncio.wait_for(answer.wait(), patience_s)
        return answer.is_set()

    return asyncio.run(ask())


def test_serve_restarts_what_dies_and_ctrl_c_leaves_nothing(tmp_path, checkpoints, reference):
    with Served(tmp_path, *flags(WORKER | {"model_path": checkpoints["deepseek"]})) as served:
        assert sorted(worker["role"] for worker in served.workers()) == ["decode", "prefill"]
        children, (decode,), request = served.children(), served.workers("decode"), body(20, 900)
        assert len(children) == 4
        (bootstrap,) = [child for child in children if "bootstrap" in child.cmdline()]
        assert not is_answered(bootstrap, None, patience_s=1)
        assert is_answered(bootstrap, bootstrap.environ()["KVBATON_CLUSTER_SECRET"], patience_s=60)
        with served.stream(request) as events:
            start = list(islice(events, 3))
            for child in children:
                if child.pid == decode["pid"] or "bootstrap" in child.cmdline():
                    child.kill()
            reply = join(start + list(events))
        reference.check(served, [request], [reply])
        assert reply["stats"]["migrations"] == 1
        (router,) = [child for child in served.children() if "router" in child.cmdline()]
        prefill = psutil.Process(served.workers("prefill")[0]["pid"])
        prefill.suspend()  # which must not keep the next router from serving
        router.kill()
        until(lambda: ended([router]))
        until(served.healthy)
        assert served.complete(body(20))["choices"]
        prefill.resume()
        until(lambda: [worker["state"] for worker in served.workers()] == ["ready"] * 2)
        assert run_kvbaton("verify", served.url).returncode == 0
        chat = run_kvbaton("chat", served.url, "--max-tokens=5", input="Hello\n/new\nAgain\n")
        assert (chat.returncode, chat.stdout.count("drafts accepted]")) == (0, 2)
        children = served.children()
    assert ended(children)


def check_the_end(served, blow):
    """Signals the launcher in the middle of a stream. Unless it is killed, it finishes the stream and exits with 0."""
    children = served.children()
    with served.stream(body(20, 300)) as events:
        next(events)
        served.process.send_signal(blow)
        assert blow == signal.SIGKILL or len(list(events)) == 299
    until(lambda: ended(children), 20)
    assert served.process.wait(20) == (-blow if blow == signal.SIGKILL else 0)


def test_serve_comes_back_paused_and_updated_when_all_its_children_die_and_drains_on_a_hang_up(tmp_path, checkpoints):
    copies = tmp_path / "copies"
    arguments = flags(WORKER | {"model_path": checkpoints["deepseek"], "prefill_workers": 0, "weight_copy_dir": copies})
    with Served(tmp_path, "--open-admin-routes", *arguments, forked=True) as served:
        request = body(20)
        first = served.complete(request)
        served.update(tiny.write_checkpoint(tmp_path / "trained", "deepseek", 1), "v1")
        updated = served.complete(request)
        served.complete({}, "/pause_generation")
        children = served.children()
        for blow in signal.SIGSTOP, signal.SIGKILL:  # so that none can tell another's successor anything
            for child in children:
                child.send_signal(blow)
        until(lambda: ended(children))
        until(served.healthy, 200)
        assert served.http.get("/workers").json()["weight_version"] == "v1"
        assert served.http.get("/server_info").json()["paused"]
        served.complete({}, "/continue_generation")
        assert served.complete(request)["choices"] == updated["choices"] != first["choices"]
        check_the_end(served, signal.SIGHUP)
    assert not list(copies.iterdir())


# After SIGUSR1, this `kvbaton` gets a SIGTERM before every line that it runs, and so also wherever it holds a lock.
SIGTERM_AT_EVERY_LINE = """
import signal, sys
from kvbaton.cli.main import main

def trace(*_):
    signal.raise_signal(signal.SIGTERM)
    return trace

signal.signal(signal.SIGUSR1, lambda *_: sys.settrace(trace))
main()
"""


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGUSR1], ids=["kill", "terms"])
def test_the_launchers_end_is_its_childrens(tmp_path, checkpoints, blow):
    """It serves dummy weights, from a folder that has only a config."""
    (tmp_path / "config.json").write_text((Path(checkpoints["glm"]) / "config.json").read_text())
    copies = tmp_path / "copies"
    options = {"model_path": tmp_path, "load_format": "dummy", "prefill_workers": 0, "threads": 1}
    options |= {"open_admin_routes": True, "weight_copy_dir": copies}
    with Served(tmp_path, *flags(options), command=[sys.executable, "-c", SIGTERM_AT_EVERY_LINE]) as served:
        assert "no tokenizer.json" in served.http.post("/v1/completions", json=body("text")).text
        with run_folder(str(copies)):  # another run's start must leave this run's copies alone
            assert len(list(copies.glob("*/first/config.json"))) == 1
        check_the_end(served, blow)
    if blow == signal.SIGKILL:
        with run_folder(str(copies)) as next_runs:
            assert list(copies.iterdir()) == [next_runs]
    assert not list(copies.iterdir())
