"""The pins resolve on every supported Python, beside PyPI's own torch and beside a CPU build."""

import json
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import requires

import pytest

from tests.support import ROOT

PYTHONS = ["3.11", "3.12", "3.13"]
PINS = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.M))
CUDA_LIBRARIES = ("nvidia", "cuda")


def resolve(tmp_path, python, torch, constraints=ROOT / "constraints.txt"):
    """Pip's run, as that Python would resolve the project with its test tools. Nothing is installed."""
    options = [f"--python-version={python}", "--only-binary=:all:", f"--constraint={constraints}"]
    options += [f"--target={tmp_path}/unused", f"--report={tmp_path}/report.json"]
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed", *options]
    return subprocess.run([*command, torch, f"{ROOT}[test]"], capture_output=True, text=True)


def resolved_versions(tmp_path, python, torch):
    done = resolve(tmp_path, python, torch)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    chosen = json.loads((tmp_path / "report.json").read_text())["install"]
    return {package["metadata"]["name"]: package["metadata"]["version"] for package in chosen}


def versions_by_uv(tmp_path, python, torch):
    """The same resolution by uv, which takes a second where pip takes half a minute."""
    options = [f"--python-version={python}", "--only-binary=:all:", f"--constraint={ROOT}/constraints.txt"]
    options += [f"--output-file={tmp_path}/pylock.toml", "--extra=test", "--no-python-downloads"]
    command = [sys.executable, "-m", "uv", "pip", "compile", *options, ROOT / "pyproject.toml", "-"]
    done = subprocess.run(command, input=torch, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return {package["name"]: package["version"] for package in tomllib.loads(done.stdout)["packages"]}


def cpu_build(folder):
    """A wheel with the requirements of torch's CPU build and no code, because PyPI has no such build."""
    version = f"{PINS['torch']}+cpu"
    needs = [need for need in requires("torch") if not need.startswith((*CUDA_LIBRARIES, "triton"))]
    metadata = ["Metadata-Version: 2.1", "Name: torch", f"Version: {version}"]
    metadata += [f"Requires-Dist: {need}" for need in needs]
    path = folder / f"torch-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"torch-{version}.dist-info/METADATA", "\n".join(metadata))
        wheel.writestr(f"torch-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any")
    return str(path)


@pytest.mark.slow
@pytest.mark.parametrize("python", PYTHONS)
def test_the_pins_resolve_beside_pypis_torch(tmp_path, python):
    # Three equals signs, or a local build such as 2.13.0+cpu would match too.
    versions = resolved_versions(tmp_path, python, f"torch==={PINS['torch']}")
    assert (versions["torch"], versions["triton"]) == (PINS["torch"], PINS["triton"])
    assert any(name.startswith(CUDA_LIBRARIES) for name in versions)


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("resolver", [versions_by_uv, pytest.param(resolved_versions, marks=pytest.mark.slow)])
def test_the_pins_resolve_beside_a_cpu_build_and_bring_no_cuda(tmp_path, resolver, python):
    versions = resolver(tmp_path, python, cpu_build(tmp_path))
    assert (versions["torch"], versions["triton"]) == (f"{PINS['torch']}+cpu", PINS["triton"])
    assert not [name for name in versions if name.startswith(CUDA_LIBRARIES)]


@pytest.mark.slow
def test_a_triton_that_torch_refuses_is_noticed(tmp_path):
    (tmp_path / "pins.txt").write_text("triton==3.9.0")
    done = resolve(tmp_path, "3.12", "torch===2.13.0", tmp_path / "pins.txt")
    assert done.returncode != 0
    assert "torch 2.13.0 depends on triton==3.7.1" in done.stdout + done.stderr


def test_the_docker_image_installs_those_pins_on_one_of_those_pythons():
    dockerfile = (ROOT / "docker" / "Dockerfile").read_text()
    assert re.search(r"^FROM python:([\d.]+)-", dockerfile, re.M)[1] in PYTHONS
    installs = re.findall(r"pip install .*", dockerfile)
    assert len(installs) == 2
    assert all("--constraint /src/constraints.txt" in line for line in installs)
