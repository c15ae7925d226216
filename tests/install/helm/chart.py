"""The chart, as helm renders it."""

import json
import subprocess

import yaml

from tests.support import ROOT
from tests.support.deploy import need

CHART = ROOT / "helm" / "kvbaton"
EVERYTHING = {
    "model": "/models/deepseek",
    "otlpTracesEndpoint": "http://collector:4318",
    "secrets": {"apiKey": "user", "adminApiKey": "root", "hfToken": "hub", "hicacheStorage": "redis://store"},
    "router": {"flags": {"allowed-origins": ["https://a.example", "https://b.example"]}},
    "workers": {
        "flags": {"max-total-tokens": 12_000_000, "mem-fraction-static": 0.85, "disable-radix-cache": True},
        "rdmaResource": "rdma/ib",
        "cacheClaim": "cache",
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    },
    "prefill": {"gpus": 6, "autoscaling": {"enabled": True}, "pod": {"nodeSelector": {"pool": "gpu"}}},
    "decode": {"gpus": 8, "hosts": 2, "autoscaling": {"enabled": True}, "pod": {"resources": {"limits": {"cpu": 8}}}},
    "serviceMonitor": {"enabled": True},
    "prometheusUrl": "http://prometheus:9090",
}


def helm(*words, values):
    command = [need("helm"), *words, "fleet", str(CHART), "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, timeout=120)


def render(values):
    """By kind and component."""
    done = helm("template", values=values)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return {(each["kind"], each["metadata"]["name"].removeprefix("fleet-")): each for each in objects}


def pod_templates(objects, component):
    """One for each host of a replica."""
    if deployment := objects.get(("Deployment", component)):
        return [deployment["spec"]["template"]]
    group = objects["LeaderWorkerSet", component]["spec"]["leaderWorkerTemplate"]
    return [group["leaderTemplate"], *[group["workerTemplate"]] * (group["size"] - 1)]
