"""The store on real Redis servers: a cluster, a slow link, and a server that is full."""

import random
import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

from kvbaton.transport.storage import redis_store
from kvbaton.transport.storage.stores import open_store
from tests.support.deploy import free_port, until
from tests.support.redis_server import redis_server

KEYS = [bytes([n]) * 20 for n in range(40)]


def store_at(url, page_bytes=100, ttl_s=1000):
    return open_store(url, 10**9, page_bytes, ttl_s)


def name_of(key):
    return f"kvbaton:v1:{key.hex()}"


def test_a_cluster_holds_every_page(tmp_path):
    with ExitStack() as stack:
        bus_ports = free_port(), free_port()
        first, second = nodes = [
            stack.enter_context(redis_server(tmp_path / str(port), cluster_enabled="yes", cluster_port=port))
            for port in bus_ports
        ]
        first.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 8191)
        second.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 8192, 16383)
        first.client.execute_command("CLUSTER", "MEET", "127.0.0.1", second.port, bus_ports[1])
        until(lambda: all(b"cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO") for node in nodes))
        writer, reader = store_at(first.url), store_at(second.url)
        for key in KEYS:
            writer.put(key, key * 5)
        assert [reader.get(key) for key in KEYS] == [key * 5 for key in KEYS]
        assert reader.get(b"another key") is None
        assert all(node.client.dbsize() for node in nodes)
        for node in nodes:
            node.kill()
            node.wait()
        with pytest.raises(OSError, match="Redis"):
            reader.get(KEYS[0])


@contextmanager
def slow_link_to(port, bytes_per_second):
    """Yields the port of a relay for one connection."""

    def relay(source, target):
        with suppress(OSError):
            while piece := source.recv(1 << 18):
                target.sendall(piece)
                time.sleep(len(piece) / bytes_per_second)

    def serve():
        client = stack.enter_context(listener.accept()[0])
        server = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        threading.Thread(target=relay, args=(server, client), daemon=True).start()
        relay(client, server)

    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 18)
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]


def test_a_large_page_is_written_over_a_slow_link(tmp_path):
    page = bytes(range(240)) * 100_000  # 24 MB, which takes 3 s on this link
    with redis_server(tmp_path) as server, slow_link_to(server.port, 8e6) as port:
        store_at(f"redis://127.0.0.1:{port}", len(page)).put(KEYS[0], page)
        assert server.client.get(name_of(KEYS[0])) == page


def test_a_full_server_that_evicts_nothing_takes_pages_again_once_others_have_expired(tmp_path):
    with redis_server(tmp_path, maxmemory="4mb", maxmemory_policy="noeviction") as server:
        store, page = store_at(server.url, ttl_s=2), bytes(200_000)
        with pytest.raises(OSError, match="maxmemory"):
            for key in KEYS:
                store.put(key, page)
        until(lambda: not server.client.dbsize(), 10)
        store.put(KEYS[-1], page)
        assert server.client.strlen(name_of(KEYS[-1])) == len(page)


def test_a_page_stored_without_an_expiry_is_found_and_each_use_renews_it(tmp_path):
    with redis_server(tmp_path) as server:
        store, name = store_at(server.url, ttl_s=1000), name_of(KEYS[0])
        server.client.set(name, b"page")
        assert store.get(KEYS[0]) == b"page"
        assert server.client.ttl(name) > 500
        server.client.expire(name, 100)
        assert store.get(KEYS[0]) == b"page"
        assert server.client.ttl(name) > 500


@pytest.mark.parametrize("size", [3_500_000, 3 * 1_000_000])
def test_a_page_over_the_servers_limit_for_a_value_is_kept_in_parts(tmp_path, monkeypatch, size):
    """Both limits are scaled down. The second size fills its last part."""
    monkeypatch.setattr(redis_store, "PART_BYTES", 1_000_000)
    page = random.Random(0).randbytes(size)
    with redis_server(tmp_path, proto_max_bulk_len="1mb") as server:
        store, name = store_at(server.url, len(page)), name_of(KEYS[0])
        store.put(KEYS[0], page)
        assert store.get(KEYS[0]) == page
        assert [server.client.ttl(part) > 500 for part in server.client.scan_iter()] == [True] * 4
        server.client.delete(f"{name}:2")
        assert store.get(KEYS[0]) is None

        server.client.config_set("proto-max-bulk-len", "512mb")
        server.client.set(name, page)  # whole, as earlier releases stored it
        assert store.get(KEYS[0]) == page
