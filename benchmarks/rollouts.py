"""What a trainer pays: for an update of the default model's weights, and for scoring continuations."""

import random
import shutil
import tempfile
import time
from pathlib import Path

import psutil
from safetensors.torch import load_file, save_file

from benchmarks.neighbours import metric
from benchmarks.servers import Peers, Server, report, serve, show
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import EngineOptions
from kvbaton.tools.convert import default_model

_NUM_UPDATES = 20
_REQUEST = {"prompt": "Once upon a time", "max_tokens": 16, "seed": 0}


def _save_as_a_trainer(folder: Path, step: int) -> None:
    """Other weights each time, in the same folder, without the MTP layer."""
    source = default_model.folder()
    names = EngineConfig(EngineOptions(str(source))).model.without_mtp().tensors
    tensors = {name: each for file in source.glob("*.safetensors") for name, each in load_file(file).items()}
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * (1 + step / 64)
    save_file({name: tensors[name] for name in names}, folder / "model.safetensors")
    shutil.copyfile(source / "config.json", folder / "config.json")


def _memory(pid: int, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(f"{field}:")).split()[1])


def _settle(server: Server) -> None:
    """Every worker has run the current weights, and dropped the others."""
    server.client.call("/v1/completions", _REQUEST)
    while metric(server.client, "num_weight_sets") > len(server.client.call("/workers")["workers"]):
        time.sleep(0.1)
    time.sleep(1)


def _seconds_to_restart(server: Server) -> float:
    """Until a new pair of workers answers, from the death of the old."""
    began, old = time.perf_counter(), {worker["pid"] for worker in server.client.call("/workers")["workers"]}
    for pid in old:
        psutil.Process(pid).kill()
    while True:
        time.sleep(0.05)
        workers = server.client.call("/workers")["workers"]
        if sum(worker["pid"] not in old and worker["state"] == "ready" for worker in workers) == len(old):
            server.client.call("/v1/completions", _REQUEST | {"max_tokens": 1})
            return time.perf_counter() - began


def updates(peers: Peers) -> None:
    copy_bytes = EngineConfig(EngineOptions(str(default_model.folder()))).weight_bytes
    for title, flags in ("Beside the old", ()), ("In place", ("--update-weights-in-place",)):
        with tempfile.TemporaryDirectory() as folder, serve("--open-admin-routes", *flags) as server:
            restart_s = _seconds_to_restart(server)
            _settle(server)
            workers = {worker["role"]: worker["pid"] for worker in server.client.call("/workers")["workers"]}
            before = {pid: _memory(pid, "VmRSS") for pid in workers.values()}
            for pid in before:
                Path(f"/proc/{pid}/clear_refs").write_text("5")  # which resets its peak
            seconds = []
            for step in range(1, _NUM_UPDATES + 1):
                _save_as_a_trainer(Path(folder), step)
                began = time.perf_counter()
                server.client.call("/update_weights_from_disk", {"model_path": folder})
                server.client.call("/v1/completions", _REQUEST | {"max_tokens": 1})
                seconds.append(time.perf_counter() - began)
                _settle(server)
            report(title, "s", {"update": seconds, "restart": [restart_s] * len(seconds)}, ("update", "restart"))
            for role, pid in workers.items():
                peak, left = (_memory(pid, field) - before[pid] for field in ("VmHWM", "VmRSS"))
                show(f"{title}, {role} worker: peak growth", f"{peak / 1e6:.0f} MB, {peak / copy_bytes:.2f} copies")
                show(f"{title}, {role} worker: left after {_NUM_UPDATES} updates", f"{left / 1e6:+.0f} MB")


def scoring(peers: Peers) -> None:
    def tokens(count: int) -> list[int]:
        return rng.choices(range(1000, 20000), k=count)

    def seconds(prefix: list[int], start: int) -> float:
        body = {"prompt": [prefix + tokens(10) for _ in range(4)], "max_tokens": 0, "prompt_logprobs": 0}
        began = time.perf_counter()
        server.client.call("/v1/completions", body | {"logprob_start_len": start})
        return time.perf_counter() - began

    rng = random.Random(0)
    with serve() as server:
        shared = seconds(tokens(1000), start=999)
        computed = metric(server.client, "prefill_tokens_total")
        show("Four continuations of 10 after 1,000: tokens computed", f"{computed:.0f}")
        figures = {"from the start": [seconds(tokens(1000), start=0)], "from the prefix's end": [shared]}
        report("Scoring them", "s", figures, ("from the start", "from the prefix's end"))
