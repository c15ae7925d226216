"""The data path under `kvbaton serve`."""

import sys

import psutil

from tests.support import without_cma
from tests.support.deploy import KVBATON, WORKER, Served, body, flags


def test_workers_open_no_port_for_pages_and_hand_them_off_even_without_cma(tmp_path, checkpoints, reference):
    command = [sys.executable, "-P", without_cma.__file__, *KVBATON]
    with Served(tmp_path, *flags(WORKER | {"model_path": checkpoints["deepseek"]}), command=command) as served:
        (reply,) = reference.check(served, [body(200)])
        assert reply["stats"]["transferred_tokens"] == 199
        for worker in served.workers():
            sockets = psutil.Process(worker["pid"]).net_connections()
            assert [each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN] == [worker["port"]]
        (link,) = served.http.get("/workers?refresh=true").json()["links"]
        assert link["transport"] == "ucx posix/memory"
        assert "UCX  WARN" not in served.log()
