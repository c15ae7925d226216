"""Runs TRL and SGLang's determinism script, unmodified, against `kvbaton serve`. Its argument is their venv."""

import filecmp
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import IO

import psutil
from safetensors.torch import load_file

from benchmarks.neighbours import metric
from benchmarks.servers import serve, show
from kvbaton.engine.checkpoint.checkpoint import read_text_files, write_text_files
from kvbaton.tools.clients.client import Client
from kvbaton.tools.convert import default_model

PYTHON = Path(sys.argv[1]).resolve() / "bin/python"
# The script prints its verdicts and exits with 0 whatever they are, so this runs its own function and passes them on.
SGLANG = """
import argparse, json
from sglang.test.test_deterministic import BenchArgs, test_deterministic
parser = argparse.ArgumentParser()
BenchArgs.add_cli_args(parser)
print(json.dumps(test_deterministic(parser.parse_args())))
"""
# For each of its modes: the arguments, and how many flushes it then asks for.
SGLANG_MODES = {
    "single": ("--n-trials 6 --temperature 0.8", 0),
    "prefix": ("--n-start 6 --n-trials 4 --return-logprob", 4),
    "p_vs_d": ("--n-trials 4", 8),
    "radix_cache": ("", 2),
}


def _start(log: IO[str], *arguments: object) -> "subprocess.Popen[bytes]":
    """With one thread, since torch's spinning threads would starve the workers."""
    env = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
    return subprocess.Popen([PYTHON, "-P", *map(str, arguments)], env=env, stdout=log, stderr=log)


def _output_of(process: "subprocess.Popen[bytes]", log: IO[str]) -> str:
    status, output = process.wait(), Path(log.name).read_text()
    if status:
        raise SystemExit(f"{process.args!r} failed:\n{output[-3000:]}")
    return output


def _kill_a_busy_decode_worker(client: Client, trainer: "subprocess.Popen[bytes]") -> None:
    """In the middle of a rollout on updated weights."""
    while trainer.poll() is None:
        deployment = client.call("/workers")
        busy = [worker for worker in deployment["workers"] if worker["role"] == "decode" and worker["running"]]
        if busy and deployment["weight_version"] == "step-1":
            time.sleep(0.3)
            return psutil.Process(busy[0]["pid"]).kill()
        time.sleep(0.05)


def _train(folder: Path, kills: bool) -> dict[str, list[float]]:
    with serve("--open-admin-routes", "--decode-workers=2") as server, tempfile.NamedTemporaryFile("w") as log:
        trainer = _start(log, Path(__file__).with_name("grpo.py"), server.client.url, default_model.folder(), folder)
        if kills:
            _kill_a_busy_decode_worker(server.client, trainer)
        _output_of(trainer, log)
    figures: dict[str, list[float]] = json.loads((folder / "figures.json").read_text())
    if bool(sum(figures["migrations"])) != kills or figures["versions"] != ["default", "step-1", "step-2"]:
        raise SystemExit(f"the rollouts had the weights {figures['versions']}, and {figures['migrations']} migrations")
    return figures


def trl() -> None:
    with tempfile.TemporaryDirectory() as calm, tempfile.TemporaryDirectory() as disturbed:
        differences = _train(Path(calm), kills=False)["differences"]
        migrations = sum(_train(Path(disturbed), kills=True)["migrations"])
        files = [Path(folder, "model.safetensors") for folder in (calm, disturbed, default_model.folder())]
        if not filecmp.cmp(files[0], files[1], shallow=False):
            raise SystemExit("TRL: the two runs ended with different weights")
        trained, first = (load_file(file)["model.norm.weight"].float() for file in files[1:])
        if trained.equal(first):
            raise SystemExit("TRL: the weights did not change")
    show("TRL: three steps of GRPO, twice", f"identical weights, though {migrations} rollouts lost their worker")
    show(
        "TRL: its float32 logprobs against ours",
        f"{mean(differences):.2g} apart on average, {max(differences):.2g} at most",
    )


def _run_sglang_mode(client: Client, mode: str) -> None:
    arguments, num_flushes = SGLANG_MODES[mode]
    port, num_workers = client.url.rpartition(":")[2], len(client.call("/workers")["workers"])
    before = metric(client, "cache_flushes_total")
    with tempfile.NamedTemporaryFile("w") as log:
        flags = f"--host 127.0.0.1 --port {port} --test-mode {mode} --max-new-tokens 24 {arguments}"
        output = _output_of(_start(log, "-c", SGLANG, *flags.split()), log)
    verdicts = json.loads(output.splitlines()[-1])
    flushes = (metric(client, "cache_flushes_total") - before) / num_workers
    if set(verdicts) != {1} or "✗" in output or flushes != num_flushes:
        raise SystemExit(f"SGLang's {mode}, with {flushes:g} flushes:\n{output[-3000:]}")
    show(f"SGLang's test_deterministic: {mode}", f"{len(verdicts)} verdicts passed, {flushes:g} flushes")


def sglang() -> None:
    with serve("--open-admin-routes") as server:
        for mode in "single", "prefix", "p_vs_d":
            _run_sglang_mode(server.client, mode)
    # The last mode sends ids up to 50,000, past the default model's. So it gets a wider one, with random weights.
    with tempfile.TemporaryDirectory() as folder:
        write_text_files(Path(folder), read_text_files(default_model.folder()))
        config = json.loads((default_model.folder() / "config.json").read_text()) | {"vocab_size": 50_176}
        Path(folder, "config.json").write_text(json.dumps(config))
        with serve(f"--model-path={folder}", "--load-format=dummy", "--open-admin-routes") as server:
            _run_sglang_mode(server.client, "radix_cache")


if __name__ == "__main__":
    default_model.prepare()
    sglang()
    trl()
