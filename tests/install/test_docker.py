"""The files in docker/: valid for compose, and their own commands run on two hosts, through a partition."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from kvbaton.server.router.metrics import WORKER_COUNTERS, WORKER_GAUGES
from tests.support import ROOT, tiny
from tests.support.deploy import KVBATON, WORKER, Api, body, join, need, until
from tests.support.hosts import two_hosts

DOCKER = ROOT / "docker"
SECRET = {"KVBATON_CLUSTER_SECRET": "a secret for this test"}


def compose(*overrides, **env):
    plugin = subprocess.run("docker compose version", shell=True, capture_output=True).returncode == 0
    command = ["docker", "compose"] if plugin else [need("docker-compose")]
    command += [f"--file={DOCKER / name}" for name in ("compose.yaml", *overrides)]
    done = subprocess.run(
        [*command, "--profile=monitoring", "config"], env=os.environ | SECRET | env, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return yaml.safe_load(done.stdout)["services"]


@pytest.mark.parametrize("overrides", [(), ("gpu",), ("two-hosts",), ("gpu", "rdma", "two-hosts")], ids=str)
def test_compose_accepts_the_files_and_what_they_mount_exists(overrides):
    services = compose(*(f"compose.{name}.yaml" for name in overrides), HF_TOKEN="token")
    assert [name for name, service in services.items() if "build" in service] == ["bootstrap"]
    for worker in services["prefill"], services["decode"]:
        transports = worker["environment"]["UCX_TLS"].split(",")
        assert ("devices" in worker) == ("ib" in transports) == ("rdma" in overrides)
        assert "cuda_copy" in transports  # or NIXL refuses to start on a host with an NVIDIA card
        assert ("cuda_ipc" in transports) == ("gpu" in overrides)
        assert worker["environment"]["HF_TOKEN"] == "token"
    assert set(services) == {"bootstrap", "router", "prefill", "decode", "prometheus", "grafana"}
    mounts = [mount for service in services.values() for mount in service["volumes"]]
    sources = [mount.split(":")[0] if isinstance(mount, str) else mount["source"] for mount in mounts]
    assert all(source == "models" or Path(source).is_file() for source in sources)


def test_each_dashboard_query_names_metrics_that_exist(pair):
    panels = json.loads((DOCKER / "monitoring" / "dashboard.json").read_text())["panels"]
    exported = set(re.findall(r"^(kvbaton:\w+)", pair.http.get("/metrics").text, re.M))
    for query in [target["expr"] for panel in panels for target in panel["targets"]]:
        assert set() < set(re.findall(r"kvbaton:\w+", query)) <= exported, query


def test_the_dashboard_counts_a_worker_once_however_many_routers_export_it():
    panels = json.loads((DOCKER / "monitoring" / "dashboard.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    every_use = re.findall(r"kvbaton:(\w+)", queries)
    once_for_each_worker = re.findall(r"max by \([\w, ]*worker[\w, ]*\) \((?:\w+\()?kvbaton:(\w+)", queries)
    from_workers = {*WORKER_COUNTERS, *WORKER_GAUGES, "step_time_seconds_bucket"}
    assert once_for_each_worker == [name for name in every_use if name in from_workers] != []


def test_the_compose_commands_on_two_hosts_survive_a_partition(tmp_path, checkpoints, reference):
    config = tmp_path / "kvbaton.yaml"
    config.write_text(yaml.safe_dump(WORKER | {"model_path": checkpoints["deepseek"], "chunked_prefill_size": 2}))
    requests = [body(tiny.prompt(length, "hosts")) for length in (60, 1500, 61, 62)]
    with two_hosts(tmp_path) as (near, far):
        services = compose(BOOTSTRAP_HOST=near.address, DECODE_HOST=near.address, PREFILL_HOST=far.address)
        placed = {"prefill": far, "decode": near, "router": near, "bootstrap": near}  # any order will do

        def is_healthy(name):
            return placed[name].run([sys.executable, *services[name]["healthcheck"]["test"][2:]]).wait() == 0

        for name, host in placed.items():
            if name == "bootstrap":  # their ports are open, but they have joined nothing
                with near.inside():
                    until(lambda: Api("http://127.0.0.1:8201").http_status("/health") == 503, 200)
                assert not any(map(is_healthy, ("prefill", "decode", "router")))
            arguments = [argument.replace("/etc/kvbaton.yaml", str(config)) for argument in services[name]["command"]]
            host.run([*KVBATON, *arguments], **services[name]["environment"])
        with near.inside():
            api = Api("http://127.0.0.1:30000")
            until(api.healthy, 200)
            assert all(map(is_healthy, placed))
            assert {worker["host"] for worker in api.workers()} == {near.address, far.address}
            replies, moved = [api.complete(requests[0])], api.metric("kv_transfer_bytes_total")
            with api.stream(requests[1]) as events:
                until(lambda: api.metric("kv_transfer_bytes_total") > moved)
                near.unplug(True)
                began = time.monotonic()
                until(lambda: api.metric("kv_pages_quarantined"))
                assert time.monotonic() - began < 10
                replies.append(join(list(events)))
            replies.append(api.complete(requests[2]))
            assert api.metric("kv_pages_quarantined") > 0
            near.unplug(False)
            api.wait_clean()
            until(lambda: [worker["state"] for worker in api.workers()] == ["ready"] * 2)
            replies.append(api.complete(requests[3]))
            api.wait_clean()
    assert not reference.differences(api, requests, replies)
    assert [bool(reply["stats"]["transferred_tokens"]) for reply in replies] == [True, True, False, True]
    assert [reply["stats"]["recomputed_tokens"] > 0 for reply in replies[:2] + replies[3:]] == [False, True, False]


STUB_DRIVER = r"""
#include <string.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 85000000000; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "mounted by GKE", size); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = attribute == 75 ? 9 : 0; return 0; }
"""


def test_the_image_finds_a_driver_where_gke_mounts_it(tmp_path):
    """The test's folder stands for the container's root."""
    mounted = tmp_path / "usr/local/nvidia/lib64"
    mounted.mkdir(parents=True)
    build = [need("cc"), "-shared", "-fPIC", "-o", mounted / "libcuda.so.1", "-x", "c", "-"]
    subprocess.run(build, input=STUB_DRIVER, text=True, check=True)
    (search_path,) = re.findall(r"^ENV LD_LIBRARY_PATH=(\S+)", (DOCKER / "Dockerfile").read_text(), re.M)
    in_image = ":".join(f"{tmp_path}{folder}" for folder in search_path.split(":"))
    env = os.environ | {"LD_LIBRARY_PATH": in_image, "CUDA_VISIBLE_DEVICES": "0"}
    find = "from kvbaton.engine.hardware import find_gpus; print(*find_gpus()['0'])"
    found = subprocess.check_output([sys.executable, "-c", find], env=env, cwd=ROOT, text=True)
    assert found == "mounted by GKE 90 85000000000\n"
