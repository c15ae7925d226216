"""The data path under `kvbaton serve`."""

import socket
import struct
import sys

import psutil

from tests.support import without_cma
from tests.support.deploy import KVBATON, WORKER, Served, body, flags


def data_ports(worker):
    """Lists the ports on which it listens, apart from its control channel's."""
    sockets = psutil.Process(worker["pid"]).net_connections()
    return [
        each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN and each.laddr.port != worker["port"]
    ]


def hand_off(served, reference):
    """Returns the transport that the pages took."""
    (reply,) = reference.check(served, [body(200)])
    assert reply["stats"]["transferred_tokens"] == 199
    (link,) = served.http.get("/workers?refresh=true").json()["links"]
    return link["transport"]


def test_workers_open_no_port_for_pages(tmp_path, checkpoints, reference):
    with Served(tmp_path, *flags(WORKER | {"model_path": checkpoints["deepseek"]}), forked=True) as served:
        assert [data_ports(worker) for worker in served.workers()] == [[], []]
        assert hand_off(served, reference) == "ucx cma/memory"
        assert "UCX  WARN" not in served.log()
        assert "NIXL INFO" not in served.log()


def test_without_cma_pages_go_to_a_port_that_asks_for_a_token(tmp_path, checkpoints, reference):
    command = [sys.executable, "-P", without_cma.__file__, *KVBATON]
    with Served(tmp_path, *flags(WORKER | {"model_path": checkpoints["deepseek"]}), command=command) as served:
        assert hand_off(served, reference) == "tcp"
        assert "slower tcp backend" in served.log()
        (port,) = data_ports(served.workers("decode")[0])
        with socket.create_connection(("127.0.0.1", port), timeout=30) as stranger:
            stranger.sendall(struct.pack("<16sQQ", bytes(16), 0, 0))  # with the token, this is acknowledged
            assert stranger.recv(1) == b""
