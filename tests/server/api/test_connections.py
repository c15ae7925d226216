"""The router's front door: API keys, connections that are idle, lost or too many, and the way that it stops."""

import asyncio
import json
import resource
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest
from starlette.datastructures import Headers
from starlette.responses import Response

from kvbaton.server.api.http import connections
from kvbaton.server.api.http.drain import Drain
from kvbaton.server.api.http.middleware import has_key
from kvbaton.server.api.http.server import HttpServer
from kvbaton.server.options import ServerOptions
from tests.server.api.routers import another_router
from tests.support.deploy import KVBATON, Api, Cluster, body, free_port, until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, checkpoints):
    with Cluster(tmp_path_factory.mktemp("connections"), checkpoints["deepseek"], prefill=()) as cluster:
        cluster.decode.set(step_delay=0.02)
        yield cluster


def connect(api):
    return socket.create_connection(("127.0.0.1", api.http.base_url.port), timeout=60)


def raw_post(request):
    content = json.dumps(request).encode()
    return b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(content), content)


def test_each_of_several_keys_has_its_own_cache_and_a_single_key_shares_the_usual_one(cluster):
    def num_cached(api, key):
        response = api.http.post("/v1/completions", json=body(33, 1), headers={"x-api-key": key})
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    with another_router(cluster, api_key='["k1", "k2"]') as api:
        assert [num_cached(api, key) for key in ("k1", "k2", "k1", "k2")] == [0, 0, 32, 32]
        assert api.http.get("/v1/models", headers={"x-api-key": "k3"}).status_code == 401
    assert num_cached(cluster, "") == 0
    with another_router(cluster, api_key="k1") as api:
        assert num_cached(api, "k1") == 32


@pytest.mark.parametrize("key", ["voilà", "Å", "plain"])
def test_a_key_may_end_in_any_character(key):
    headers = Headers(raw=[(b"authorization", f"Bearer  {key} ".encode())])
    assert has_key(headers, key) and not has_key(headers, "another")


@pytest.mark.parametrize("stream", [True, False])
def test_pipelined_requests_on_a_connection_that_closes_end_as_a_disconnect(cluster, stream):
    request, before = raw_post(body(5, 2000, stream=stream)), cluster.router.log().count(") disconnected: ")
    with connect(cluster) as connection:
        connection.sendall(request)
        cluster.busy("decode")
        connection.sendall(request)
    cluster.wait_clean()
    assert cluster.router.log().count(") disconnected: ") == before + 1
    assert "Traceback" not in cluster.router.log()


def test_pipelined_requests_are_answered_in_order(cluster):
    with connect(cluster) as connection:
        last = b"GET /nowhere HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
        connection.sendall(raw_post(body(5, 2)) * 20 + last)
        replies = connection.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    assert [reply[:3] for reply in replies] == [b"200"] * 20 + [b"404"]


def test_the_keep_alive_is_a_flag_whose_default_outlasts_the_90_seconds_of_gos_pools(cluster):
    assert ServerOptions().timeout_keep_alive > 90
    with another_router(cluster, timeout_keep_alive=0.5) as api, connect(api) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 200")  # it reads until the router closes


def test_a_drain_refuses_new_requests_finishes_short_ones_and_ends_long_ones_with_an_error(cluster):
    with another_router(cluster, drain_timeout=4) as api, ThreadPoolExecutor(1) as thread:
        whole = thread.submit(api.http.post, "/v1/completions", json=body(5, 2000))
        until(lambda: api.workers()[0]["running"])
        with api.stream(body(5, 2000)) as long, api.stream(body(5, 20)) as short, connect(api) as uploading:
            uploading.sendall(raw_post(body(5))[:-1])
            for _ in range(3):
                api.router.signal(signal.SIGTERM)
            until(lambda: api.http_status("/health") == 503)
            refusal = api.http.get("/workers").json()
            assert (refusal["error"]["code"], api.http_status("/")) == ("shutting_down", 200)
            assert list(short)[-1]["choices"][0]["finish_reason"] == "length"
            assert list(long)[-1] == whole.result().json() == refusal
            assert uploading.recv(12) == b"HTTP/1.1 503"
            api.router.process.join(60)
        assert api.router.process.exitcode == 0


def test_a_router_that_is_short_of_descriptors_refuses_connections_and_takes_in_a_new_worker(cluster):
    port = free_port()
    api = Api(f"http://127.0.0.1:{port}")
    command = ["prlimit", "--nofile=128:256", *KVBATON, "router", f"--port={port}", f"--bootstrap={cluster.address}"]
    with ExitStack() as stack:
        router = stack.enter_context(subprocess.Popen(command))
        stack.callback(router.kill)
        until(api.healthy)
        assert resource.prlimit(router.pid, resource.RLIMIT_NOFILE) == (256, 256)
        uploads = []
        for _ in range(300):
            uploads.append(stack.enter_context(connect(api)))
            uploads[-1].sendall(raw_post(body(5))[:-1])
        assert b"at most 192 connections" in uploads[-1].recv(1000)
        cluster.decode.kill()
        cluster.decode.start()
        cluster.wait_for(cluster.decode)
        uploads[0].sendall(b"}")  # once it has been answered, this connection is idle and gives way to the next
        until(lambda: api.healthy() and cluster.decode.pid in [worker["pid"] for worker in api.workers()])
        assert api.complete(body(5, 2))["choices"]


@pytest.mark.parametrize(
    ("sent", "keep_alive_s", "headers_timeout_s"),
    [
        ([], 0.2, 600),
        ([b"GET / HTTP/1.1\r\n", b"Host: local"], 600, 0.2),
        ([b"GET / HTTP/1.1\r\n\r\n", b"GET / HT"], 600, 0.2),
        ([b"GET / HTTP/1.1\r\n\r\n", b"\r\n"], 0.2, 600),
    ],
    ids=["silent", "half-sent headers", "half of a second request", "idle"],
)
def test_a_connection_without_a_request_is_closed(monkeypatch, sent, keep_alive_s, headers_timeout_s):
    async def read_until_closed(listener):
        server = HttpServer(Response(), Drain(0), connections.ConnectionLimit(mock.Mock()), keep_alive_s)
        serving = asyncio.create_task(server.serve([listener]))
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        for piece in sent:
            writer.write(piece)
            await asyncio.sleep(0.02)
        received = await asyncio.wait_for(reader.read(), 30)
        writer.close()
        server.should_exit = True
        await serving
        return received

    monkeypatch.setattr(connections, "HEADERS_TIMEOUT_S", headers_timeout_s)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert asyncio.run(read_until_closed(listener)).count(b"200 OK") == b"".join(sent).count(b"\r\n\r\n")
