"""`v32-slice`, four layers with the real attention geometry: against a peer, and as its context grows."""

import json
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from benchmarks.servers import Peers, in_turn, report, serve, show, show_memory
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.models.checkpoint import TEXT_FILES, fetch, read_text_files, write_text_files
from kvbaton.engine.models.loader import dummy_tensor
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.runner import ModelRunner
from kvbaton.engine.step import ScheduledSequence
from kvbaton.tools.clients.bench import measure
from kvbaton.tools.clients.client import Client
from kvbaton.tools.convert.default_model import SOURCE

SLICE = Path(__file__).with_name("v32-slice")
CHUNK = EngineOptions.chunked_prefill_size
_VOCABULARY = range(100, 40000)


def write(folder: Path) -> None:
    """As a checkpoint that other servers can load: seeded random weights, and SmolLM2's tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    config, source = SLICE / "config.json", fetch(SOURCE, *TEXT_FILES)
    shapes = parse_config(json.loads(config.read_text())).tensor_shapes
    save_file(
        {name: dummy_tensor(name, shapes[name]) for name in shapes}, folder / "model.safetensors", {"format": "pt"}
    )
    shutil.copyfile(config, folder / "config.json")
    write_text_files(folder, read_text_files(source))


def _tokens(count: int) -> list[int]:
    return random.choices(_VOCABULARY, k=count)


def _at_depth(clients: dict[str, Client | None], depth: int, rounds: int) -> None:
    """Each round adds 256 new tokens to a cached prefix, and then decodes 64."""
    prefix, pair = random.Random(0).choices(_VOCABULARY, k=depth), ("colocated", "peer")
    in_turn(lambda client: measure(client, prefix + _tokens(256), 2), clients, 1)
    timings = in_turn(lambda client: measure(client, prefix + _tokens(256), 64), clients, rounds)
    report(f"Slice at {depth}, prefill", "tokens/s", {n: [256 / t.ttft for t in timings[n]] for n in timings}, pair)
    report(f"Slice at {depth}, decode", "tokens/s", {n: [1 / t.tpot for t in timings[n]] for n in timings}, pair)


def depths(peers: Peers) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        with serve(f"--model-path={folder}", "--prefill-workers=0", "--speculative-algorithm=none") as server:
            for depth, rounds in (0, 9), (8192, 5):
                _at_depth({"colocated": server.client, "peer": peers.slice}, depth, rounds)
            show_memory("Slice", server, Path(folder))


def growth(peers: Peers) -> None:
    """One chunk at each depth, on pages of random numbers."""
    options = EngineOptions(str(SLICE), load_format="dummy", speculative_algorithm="none")
    runner, seconds = ModelRunner(EngineConfig(options)), Counter[str]()
    for field in runner.pool.fields.values():
        field.copy_(torch.randn(field.shape[1:]) + torch.randn(len(field), 1, field.shape[2]))
    runner.warm_up()

    def chunk(depth: int) -> None:
        stop = depth + CHUNK
        runner.step([ScheduledSequence("", _tokens(stop), list(range(runner.num_pages)), depth, stop)])

    def timed(name: str, op: Callable[..., Any], *args: Any) -> Any:
        began = time.perf_counter()
        result = op(*args)
        seconds[name] += time.perf_counter() - began
        return result

    contexts, grown = (3000, 10000, 30000), {}
    for depth in contexts:
        chunk(depth)
        grown[depth] = runner.ops.working_bytes()
    runner.batch_runner.recording = False  # so that each op runs when it is called
    for name in ("attend", "select"):
        setattr(runner.ops, name, partial(timed, name, getattr(runner.ops, name)))

    def parts(depth: int) -> Counter[str]:
        seconds.clear()
        timed("rest", chunk, depth)
        seconds["rest"] -= seconds["attend"] + seconds["select"]
        return seconds.copy()

    rounds = in_turn(parts, {str(depth): depth for depth in contexts}, 19)
    for name in ("attend", "select", "rest"):
        figures = {depth: [1000 * taken[name] / CHUNK for taken in rounds[depth]] for depth in rounds}
        report(f"Slice, {name}", "ms a token", figures, ("30000", "3000"))
    for depth in contexts:
        show(f"Slice, working memory: {depth}", f"{grown[depth] / 1e6:.0f} MB")
