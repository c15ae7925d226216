"""The chart's values, and its containers' own commands and probes, run as a kubelet would run them."""

import base64
import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvbaton.cli.flags import OptionReader
from tests.install.helm.chart import EVERYTHING, helm, pod_templates, render
from tests.support.deploy import KVBATON, WORKER, Api, body, until
from tests.support.hosts import ip, two_hosts


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"decode": {"replicas": 0}}, "replicas"),
        ({"prefill": {"replica": 2}}, "replica"),
        ({"prefill": {"gpus": "eight"}}, "gpus"),
        ({"workers": {"rollout": {"maxSurge": 0, "maxUnavailable": 0}}}, "rollout"),
        ({"router": {"flags": {"api-key": "in plain sight"}}}, "api-key"),
        ({"workers": {"rdmaDevices": 0}}, "rdmaDevices"),
        ({"workers": {"flags": {"--page-size": 8}}}, "--page-size"),
        ({"otlpTracesEndpoint": "collector:4317"}, "otlpTracesEndpoint"),
        ({"secrets": {"existingSecret": "mine", "apiKey": "lost"}}, "existingSecret"),
        ({"decode": {"autoscaling": {"enabled": True}}}, "prometheusUrl"),
        (EVERYTHING | {"router": {"flags": {"auto-roles": True}}}, "auto-roles"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_bad_values_are_refused_by_name(values, complaint):
    done = helm("template", values=values)
    assert done.returncode != 0 and complaint in done.stderr


def options_of(template):
    (container,) = template["spec"]["containers"]
    command, *words = (word.replace("$(LWS_WORKER_INDEX)", "1") for word in container["args"])
    return OptionReader(command).read(words)


def test_values_reach_the_commands_as_they_were_written(pair):
    objects = render(EVERYTHING)
    prefill, leader, follower, router = (
        options_of(each) for name in ("prefill", "decode", "router") for each in pod_templates(objects, name)
    )
    assert [(each.tp_size, each.tp_slices, each.node_rank) for each in (prefill, leader, follower)] == [
        (6, 48, 0),
        (16, 48, 0),
        (16, 48, 1),
    ]
    assert (leader.max_total_tokens, leader.mem_fraction_static, leader.disable_radix_cache) == (12_000_000, 0.85, True)
    assert (leader.device, leader.weight_version) == ("cuda", prefill.weight_version)
    assert list(router.allowed_origins) == EVERYTHING["router"]["flags"]["allowed-origins"]
    (container,) = pod_templates(objects, "decode")[1]["spec"]["containers"]
    assert container["resources"]["limits"] == {"cpu": 8, "nvidia.com/gpu": 8, "rdma/ib": 1}
    for role in "prefill", "decode":
        query = objects["ScaledObject", role]["spec"]["triggers"][0]["metadata"]["query"]
        assert {pair.metric(name, role) for name in re.findall(r"kvbaton:(\w+)", query)} == {0}


def test_stages_and_groups_take_their_share_of_the_gpus():
    parallel_sizes = {"prefill": {"gpus": 8, "flags": {"pp-size": 4}}, "decode": {"gpus": 8, "flags": {"dp-size": 8}}}
    objects = render(parallel_sizes)
    prefill, decode = (options_of(each) for role in parallel_sizes for each in pod_templates(objects, role))
    assert (prefill.parallel_sizes, decode.parallel_sizes, prefill.tp_slices, decode.tp_slices) == (
        (2, 1, 4),
        (1, 8, 1),
        2,
        2,
    )


def worker_container(values, role="decode"):
    (container,) = pod_templates(render(values), role)[0]["spec"]["containers"]
    return container


@pytest.mark.parametrize(
    ("role", "requests"),
    [
        ({}, {"cpu": 2, "memory": "4Gi"}),
        ({"gpus": 8}, {"cpu": 16, "memory": "32Gi"}),
        ({"pod": {"resources": {"requests": {"memory": "900Gi"}}}}, {"cpu": 2, "memory": "900Gi"}),
        ({"pod": {"resources": {"limits": {"cpu": 1}}}}, {"memory": "4Gi"}),  # a request above a limit is invalid
    ],
    ids=["default", "for each GPU", "own request", "own limit"],
)
def test_workers_request_cores_and_memory(role, requests):
    for name in "prefill", "decode":
        assert worker_container({name: role}, name)["resources"]["requests"] == requests


def test_a_worker_can_have_every_efa_device_and_the_backend_for_them():
    flags = {"disaggregation-transfer-backend": "libfabric"}
    container = worker_container(
        {"workers": {"rdmaResource": "vpc.amazonaws.com/efa", "rdmaDevices": 32, "flags": flags}}
    )
    assert container["resources"]["limits"] == {"vpc.amazonaws.com/efa": 32}
    assert OptionReader("worker").read(container["args"][1:]).disaggregation_transfer_backend == "libfabric"
    assert {"name": "UCX_TLS", "value": "ib,tcp,cuda_copy"} in container["env"]


def test_a_worker_without_a_gpu_can_start_on_a_node_that_has_one():
    """NIXL counts the node's cards, and then refuses a list of transports that has no CUDA in it."""
    assert {"name": "UCX_TLS", "value": "tcp,cuda_copy"} in worker_container({})["env"]


class Kubelet:
    """Gives each pod an address of its own on one host, and the Service's name the bootstrap pod's."""

    def __init__(self, host, secret):
        self.host = host
        self.secrets = {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
        self.addresses = (f"192.0.2.{n}" for n in itertools.count(10))
        self.bootstrap_address = "192.0.2.10"

    def start(self, objects, component):
        """One replica. Returns its first pod's address, container and process."""
        pods = []
        for index, template in enumerate(pod_templates(objects, component)):
            (container,), address = template["spec"]["containers"], next(self.addresses)
            ip("-n", self.host.name, "address", "add", f"{address}/24", "dev", "eth0")
            env = {"LWS_LEADER_ADDRESS": pods[0][0] if pods else address, "LWS_WORKER_INDEX": str(index)}
            env |= {each["name"]: value for each in container["env"] if (value := self.value_of(each, address))}
            words = [re.sub(r"\$\((\w+)\)", lambda found, env=env: env[found[1]], word) for word in container["args"]]
            words = [word.replace("fleet-bootstrap:", f"{self.bootstrap_address}:") for word in words]
            pods.append((address, container, self.host.run([*KVBATON, *words], **env)))
        return pods[0]

    def value_of(self, variable, address):
        match variable:
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return address
            case {"valueFrom": {"secretKeyRef": {"name": "fleet-secrets", "key": key}}}:
                return self.secrets.get(key)
        return variable["value"]

    def wait_ready(self, pod):
        address, container, process = pod
        probes = [probe["httpGet"] for name, probe in container.items() if name.endswith("Probe")]
        apis = [(Api(f"http://{address}:{probe['port']}"), probe["path"]) for probe in probes]
        until(lambda: process.poll() is not None or all(api.http_status(path) == 200 for api, path in apis), 200)
        assert apis and process.poll() is None


def test_the_pods_serve_through_a_rolling_update_to_other_weights(tmp_path, checkpoints, reference):
    flags = {name.replace("_", "-"): value for name, value in WORKER.items()}
    values = {"secrets": {"apiKey": "key"}, "workers": {"flags": flags}}
    old = render(values | {"model": checkpoints["deepseek"]})
    new = render(values | {"model": checkpoints["glm"], "decode": {"hosts": 2}})
    done, replies = threading.Event(), []

    def keep_asking():
        while not done.wait(0.2):
            replies.append(api.complete(body(20, 4)))

    with two_hosts(tmp_path) as (host, _), host.inside(), ThreadPoolExecutor(1) as thread:
        kubelet = Kubelet(host, old["Secret", "secrets"])
        pods = {name: kubelet.start(old, name) for name in ("bootstrap", "router", "prefill", "decode")}
        for pod in pods.values():
            kubelet.wait_ready(pod)
        api = Api(f"http://{pods['router'][0]}:30000")
        assert api.http_status("/v1/models") == 401
        api.http.headers["authorization"] = "Bearer key"
        until(lambda: [worker["state"] for worker in api.workers()] == ["ready"] * 2)
        request = body(40)
        first = api.complete(request)
        asking = thread.submit(keep_asking)
        try:
            for role in "prefill", "decode":  # the worse order: the new prefill worker is ready before it has a use
                kubelet.wait_ready(kubelet.start(new, role))
                pods[role][2].terminate()
                assert pods[role][2].wait(60) == 0
            last = api.complete(body(40))
        finally:
            done.set()
        asking.result()
    assert not reference.differences(api, [request], [first])
    assert first["stats"]["transferred_tokens"] and last["stats"]["transferred_tokens"] and replies
    assert last["stats"]["weight_version"] == new["ConfigMap", "weights"]["data"]["version"]
    assert last["system_fingerprint"] != first["system_fingerprint"]
