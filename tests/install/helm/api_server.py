"""`make helm-check`: the chart against a real kube-apiserver and etcd, on loopback. No controller or pod runs."""

import json
import subprocess
from contextlib import ExitStack

import pytest

from tests.install.helm.chart import EVERYTHING, helm, pod_templates, render
from tests.support.deploy import free_port, need, until

# The operators' own definitions are not at hand, so these take any fields.
OPERATORS_KINDS = [
    ("leaderworkerset.x-k8s.io", "v1", "LeaderWorkerSet"),
    ("keda.sh", "v1alpha1", "ScaledObject"),
    ("monitoring.coreos.com", "v1", "ServiceMonitor"),
]


def kubectl(*words, content=None):
    return subprocess.run([need("kubectl"), *words], input=json.dumps(content), capture_output=True, text=True)


def create(content, *words):
    done = kubectl("create", "--filename=-", "--validate=strict", *words, content=content)
    assert done.returncode == 0, done.stderr


def get(kind, name):
    return json.loads(kubectl("get", kind, f"fleet-{name}", "--output=json").stdout)


def definition(group, version, kind):
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": versions,
        },
    }


@pytest.fixture(scope="module", autouse=True)
def api_server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("kubernetes"), free_port()
    etcd, key = f"http://127.0.0.1:{free_port()}", folder / "key.pem"
    subprocess.run([need("openssl"), "genrsa", "-out", key], check=True, capture_output=True)
    (folder / "tokens.csv").write_text("token,admin,admin,system:masters\n")
    config = {
        "clusters": [
            {"name": "x", "cluster": {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}}
        ],
        "users": [{"name": "x", "user": {"token": "token"}}],
        "contexts": [{"name": "x", "context": {"cluster": "x", "user": "x"}}],
        "current-context": "x",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    commands = {
        "etcd": [
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
        ],
        "kube-apiserver": [
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=192.0.2.1",  # it refuses a loopback one here, and nothing calls this
            f"--secure-port={port}",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/tokens.csv",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=https://kubernetes.default",
            "--service-cluster-ip-range=10.0.0.0/24",
        ],
    }
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("KUBECONFIG", str(folder / "kubeconfig"))
        patch.setenv("KUBECACHEDIR", str(folder / "cache"))
        for program, flags in commands.items():
            log = stack.enter_context((folder / f"{program}.log").open("w"))
            stack.callback(subprocess.Popen([need(program), *flags], stdout=log, stderr=log).kill)
        until(lambda: kubectl("get", "namespace", "default").returncode == 0, 120)
        for kind in OPERATORS_KINDS:
            create(definition(*kind))
        assert kubectl("wait", "--for=condition=established", "crd", "--all").returncode == 0
        yield


def install(values):
    done = helm("upgrade", "--install", "--reset-values", values=values)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    return get("configmap", "weights")["data"]["version"], get("secret", "secrets")["data"]["KVBATON_CLUSTER_SECRET"]


def test_upgrades_keep_the_cluster_secret_and_never_name_weights_twice():
    first, scaled, other, back = map(install, [{}, {"decode": {"replicas": 3}}, {"model": "other"}, {}])
    assert scaled == first
    versions, secrets = zip(first, other, back, strict=True)
    assert (len(set(versions)), len(set(secrets))) == (3, 1)
    assert (
        f"--weight-version={back[0]}"
        in get("deployment", "decode")["spec"]["template"]["spec"]["containers"][0]["args"]
    )


def test_every_option_installs_and_every_pod_is_valid():
    install(EVERYTHING)
    assert get("leaderworkerset", "decode")["spec"]["leaderWorkerTemplate"]["size"] == 2
    objects = render(EVERYTHING)
    for component in "bootstrap", "router", "prefill", "decode":
        for template in pod_templates(objects, component):
            pod = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "pod"}, "template": template}
            create(pod, "--dry-run=server")
