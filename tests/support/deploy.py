"""Real deployments for tests: `Served` is `kvbaton serve`, and `Cluster` starts each role as a process of its own."""

import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from multiprocessing import forkserver
from unittest import mock

import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvbaton.engine.distributed.parallel_sizes import ParallelSizes
from tests.support import ROOT, faults, forced, tiny
from tests.support.forks import FORKS, KVBATON, ForkedCommand, fork

FORKS.set_forkserver_preload(["tests.support.preload"])
# UCX's memory hooks serve only RDMA's registration cache, and take a third of a worker's start.
_FORK_ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1", "UCX_MEM_EVENTS": "n"}
with mock.patch.dict(os.environ, _FORK_ENVIRONMENT):
    forkserver.ensure_running()
WORKER = {"page_size": 8, "max_total_tokens": 4096, "threads": 1, "speculative_num_steps": 3}
seeds = itertools.count(1)  # each test starts it afresh, so its requests do not depend on what ran before


def need(program):
    """Returns the program's path. CI installs every such program, and fails a test that skips."""
    if not (path := shutil.which(program) or shutil.which(program, path=ROOT / ".venv-helm" / "bin")):
        pytest.skip(f"{program} is not installed")
    return path


def own_ports():
    """Below those that the kernel hands out, so nothing takes one before its server has started."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    first = 10_000 + worker % 8 * 2_000
    return itertools.cycle(range(first, first + 2_000))


def free_port(ports=own_ports()):  # noqa: B008  (one sequence for the process, so that no two calls give the same)
    for port in ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(0.03)
    return value


def ended(processes):
    return not any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in processes)


def flags(options):
    return [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]


def run_kvbaton(*argv, **more):
    return subprocess.run([*KVBATON, *argv], capture_output=True, text=True, timeout=120, **more)


def body(prompt, max_tokens=12, **more):
    """A request with a seed of its own, by which the traces know it."""
    prompt = tiny.prompt(prompt) if isinstance(prompt, int) else prompt
    usual = {"temperature": 0.7, "seed": next(seeds), "logprobs": 2, "ignore_eos": True, "return_token_ids": True}
    return {"prompt": prompt, "max_tokens": max_tokens} | usual | more


def join(events):
    """A stream's events as the whole reply."""
    choices = [choice for event in events for choice in event["choices"]]
    whole = choices[0] | choices[-1] | {"text": "".join(choice["text"] for choice in choices)}
    whole["token_ids"] = [token for choice in choices for token in choice["token_ids"]]
    whole["logprobs"] = {key: [x for choice in choices for x in choice["logprobs"][key]] for key in whole["logprobs"]}
    return events[-1] | {"choices": [whole]}


def _sum_of_metric(page, name, role=None):
    """Parses only that metric's lines, since tests poll this and the whole page takes milliseconds."""
    lines = [line for line in page.splitlines() if line.startswith(f"kvbaton:{name}{{")]
    assert lines, f"no metric is named {name}"
    families = text_string_to_metric_families("\n".join(lines))
    samples = [sample for family in families for sample in family.samples]
    return sum(sample.value for sample in samples if role in (None, sample.labels["role"]))


class Api:
    def __init__(self, url):
        self.url = url
        limits = httpx.Limits(max_connections=None)
        # No test speaks TLS through this client, and loading the certificates is slow.
        self.http = httpx.Client(base_url=url, timeout=120, limits=limits, verify=False)

    @cached_property
    def sdk(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def http_status(self, path):
        with suppress(httpx.TransportError):
            return self.http.get(path).status_code

    def healthy(self):
        return self.http_status("/health") == 200

    def workers(self, role=None):
        with suppress(httpx.TransportError):
            return [worker for worker in self.http.get("/workers").json()["workers"] if role in (None, worker["role"])]
        return []

    def complete(self, request, path="/v1/completions"):
        response = self.http.post(path, json=request)
        assert response.status_code == 200, response.text
        return response.json()

    def together(self, requests, width=64):
        with ThreadPoolExecutor(width) as threads:
            return list(threads.map(self.complete, requests))

    @contextmanager
    def stream(self, request, path="/v1/completions"):
        def events(response):
            pending = b""
            for piece in response.iter_bytes():
                *whole, pending = (pending + piece).split(b"\n\n")
                yield from (json.loads(event[6:]) for event in whole if event.startswith(b"data: {"))

        with self.http.stream("POST", path, json=request | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            yield events(response)

    def metric(self, name, role=None):
        """Asks the workers, since many tests watch a request in progress."""
        return _sum_of_metric(self.http.get("/metrics?refresh=true").text, name, role)

    def update(self, path, version=""):
        return self.complete({"model_path": str(path), "weight_version": version}, "/update_weights_from_disk")

    def traces(self, pages=True):
        """Only a `Cluster` watches its workers' steps."""

    def wait_clean(self):
        def is_clean():
            page = self.http.get("/metrics?refresh=true").text
            gauges = ("kv_pages_held", "num_requests_running", "num_requests_waiting")
            is_busy = any(_sum_of_metric(page, gauge) for gauge in gauges)
            return not is_busy and not any(worker["running"] for worker in self.workers())

        until(is_clean, 30)


class Role:
    """One process of a cluster. `timeouts` replaces constants of `protocol/timeouts.py` in it, by name."""

    def __init__(self, folder, command, options, network=None, timeouts=(), rules=()):
        self.folder, self.command, self.options, self.network = folder, command, options, network
        self.timeouts = dict(timeouts)
        folder.mkdir()
        self.set(**dict(rules))
        self.start()

    def start(self):
        arguments = [self.command, *flags(self.options)]
        target = partial(faults.run, self.folder, arguments)
        self.process = fork(target, self.folder / "log", self.network, self.timeouts)
        self.pid = self.process.pid

    def set(self, **rules):
        self.rules = rules
        for name in rules:
            (self.folder / name).unlink(missing_ok=True)
        (self.folder / "rules.new").write_text(json.dumps(rules))
        (self.folder / "rules.new").replace(self.folder / "rules.json")

    def wait_at(self, rule):
        until((self.folder / rule).exists)

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self.process.kill()
        self.process.join()

    def log(self):
        return (self.folder / "log").read_text() if (self.folder / "log").exists() else ""


class Ranks(list):
    """A worker's processes, rank 0 first."""

    def __init__(self, roles, parallel_sizes):
        super().__init__(roles)
        self.leaders = [role for rank, role in enumerate(roles) if parallel_sizes.is_leader(rank)]

    def set(self, **rules):
        for role in self:
            role.set(**rules)

    def kill(self):
        for role in self:
            role.kill()


class Cluster(Api):
    """`prefill` and `decode` list each worker's own flags. Every process gets the `timeouts`, as a `Role` does."""

    def __init__(self, folder, model, prefill=({},), decode=({},), router=(), timeouts=(), **options):
        port, self.folder, self.roles = free_port(), folder, []
        self.timeouts = dict(timeouts)
        super().__init__(f"http://127.0.0.1:{port}")
        self.script = forced.Script(folder)
        self.address = f"127.0.0.1:{free_port()}"
        self.options = WORKER | {"model_path": model, "bootstrap": self.address} | options
        secret = {name: value for name, value in options.items() if name == "cluster_secret"}
        # The first bootstrap service has no earlier workers to wait for. One that a test restarts does wait.
        first_start = self.timeouts | {"BOOTSTRAP_GRACE_S": 0}
        self.bootstrap = self.start("bootstrap", {"port": self.address.split(":")[1], **secret}, timeouts=first_start)
        self.bootstrap.timeouts = self.timeouts
        self.router = self.start("router", {"port": port, "bootstrap": self.address, **secret, **dict(router)})
        self.prefills = [self.add("prefill", **own) for own in prefill]
        self.decodes = [self.add("decode", **own) for own in decode]
        self.prefill, self.decode = next(iter(self.prefills), None), next(iter(self.decodes), None)

    def start(self, command, options, timeouts=None, rules=()):
        folder = self.folder / f"{len(self.roles)}-{command}"
        self.roles.append(Role(folder, command, options, timeouts=timeouts or self.timeouts, rules=rules))
        return self.roles[-1]

    def add(self, role, rules=(), **own):
        return self.start("worker", self.options | {"disaggregation_mode": role} | own, rules=rules)

    def add_ranks(self, role, **own):
        """A worker with each rank started as a host of its own. So all start quickly, and are watched and steered."""
        parallel_sizes = ParallelSizes(*(own.get(name, 1) for name in ("tp_size", "dp_size", "pp_size")))
        own |= {"nnodes": parallel_sizes.num_ranks, "dist_init_addr": f"127.0.0.1:{free_port()}"}
        return Ranks(
            [self.add(role, **own, node_rank=rank) for rank in range(parallel_sizes.num_ranks)], parallel_sizes
        )

    def wait_for(self, *workers):
        def ready():
            assert all(worker.process.is_alive() for worker in workers), [worker.log() for worker in workers]
            return {worker.pid for worker in workers} <= {w["pid"] for w in self.workers() if w["state"] == "ready"}

        until(lambda: ready() and self.healthy(), 200)

    def busy(self, role):
        """The worker that has a request."""
        (pid,) = until(lambda: [worker["pid"] for worker in self.workers(role) if worker["running"]])
        return next(worker for worker in self.roles if worker.pid == pid)

    def traces(self, pages=True):
        """By seed: the drafts and page digests of every step, wherever it ran and however often."""
        steps = {}
        for path in self.folder.glob("*/trace.jsonl"):
            for line in path.read_text().split("\n")[:-1]:
                steps.setdefault(int(line[1 : line.index(",")]), set()).add(line if pages else line.rpartition("[")[0])
        return steps

    def __enter__(self):
        try:
            if self.decodes:
                self.wait_for(*self.prefills, *self.decodes)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for role in self.roles:
            role.kill()
            print(f"--- {role.folder.name}\n{role.log()[-3000:]}")
        assert not [role.folder.name for role in self.roles if "Traceback" in role.log()]


class Reference(Cluster):
    """One colocated worker with a large pool and no prefix cache."""

    def __init__(self, folder, model, **options):
        super().__init__(folder, model, prefill=(), disable_radix_cache=True, **options)

    def differences(self, cluster, requests, replies, drafts=True, pages=True):
        """No one process has a whole page under pipeline parallelism, so such tests leave `pages` out."""
        expected, found = [self.complete(request) for request in requests], set()
        ours, theirs = self.traces(pages), cluster.traces(pages)
        for request, wanted, reply in zip(requests, expected, replies, strict=True):
            found |= {key for key, value in wanted["choices"][0].items() if reply["choices"][0][key] != value}
            if drafts:
                found |= {
                    key for key in ("drafted_tokens", "accepted_tokens") if reply["stats"][key] != wanted["stats"][key]
                }
                if theirs is not None and theirs[request["seed"]] != ours[request["seed"]]:
                    found.add("drafts or pages")
        return found

    def check(self, cluster, requests, replies=None, drafts=True, recomputed=False, pages=True):
        """Same and clean. `recomputed` may be None, for either."""
        replies = replies or cluster.together(requests)
        found = self.differences(cluster, requests, replies, drafts, pages)
        assert not found, found
        assert recomputed in (None, any(reply["stats"]["recomputed_tokens"] for reply in replies))
        cluster.wait_clean()
        return replies


class Forced(Cluster):
    """For answers that come from its `script`: a long context, and a template with tools and reasoning."""

    def __init__(self, folder, context_length=16384, **options):
        model = forced.write_checkpoint(folder / "model", context_length)
        super().__init__(folder, model, **{"page_size": 16, "max_total_tokens": 2 * context_length} | options)
        for worker in self.decodes:
            worker.set(untraced=True)


class Served(Api):
    """Runs `kvbaton serve`. With `forked`, it and its children start far sooner; `forks.py` says what that changes."""

    def __init__(self, folder, *arguments, command=KVBATON, env=None, forked=False):
        self.path = folder / f"serve-{time.monotonic_ns()}.log"
        arguments = ["serve", "--port=0", *arguments]
        env = os.environ | (env or {})
        with self.path.open("w") as log:
            if forked:
                self.process = ForkedCommand(arguments, self.path, env, cwd=folder)
            else:
                self.process = subprocess.Popen([*command, *arguments], stdout=log, stderr=log, cwd=folder, env=env)

    def log(self):
        return self.path.read_text()

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def __enter__(self):
        def ready():
            assert self.process.poll() is None, self.log()
            return re.search(r"ready in .*(http://\S+)", self.log())

        try:
            super().__init__(until(ready, 280)[1])
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(20)
        print(self.log()[-5000:])
        assert "Traceback" not in self.log()
