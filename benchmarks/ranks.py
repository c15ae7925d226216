"""What each rank of a worker weighs."""

import json
import tempfile
from pathlib import Path
from typing import Any

import psutil

from benchmarks.servers import Peers, serve, show
from benchmarks.slice_model import SLICE
from kvbaton.cli.settings import flag_name
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import EngineOptions

_POOL_TOKENS = 1 << 19  # so that the pool is a rank's largest mapping. It takes memory only as it fills


def _weigh(rank: psutil.Process) -> tuple[int, int]:
    memory, pool = rank.memory_info(), max(rank.memory_maps(grouped=False), key=lambda part: part.size)
    return memory.rss - memory.shared - pool.rss, pool.size


def _weigh_ranks(model: Path, parallel_sizes: dict[str, Any]) -> list[tuple[int, int]]:
    """For each rank, from rank 0 on: its anonymous memory outside the pool, and the pool's size."""
    flags = [f"--model-path={model}", "--load-format=dummy", "--prefill-workers=0", "--threads=1", "--hicache-size=0"]
    flags += [f"{flag_name(name)}={size}" for name, size in parallel_sizes.items()]
    with serve(*flags, f"--max-total-tokens={_POOL_TOKENS}") as server:
        return [_weigh(process) for process in server.processes if "worker" in process.cmdline()]


def ranks(peers: Peers) -> None:
    config = json.loads((SLICE / "config.json").read_text())
    with tempfile.TemporaryDirectory() as folder:  # the same code, with next to no weights
        small = {"hidden_size": 16, "vocab_size": 64, "q_lora_rank": 16, "kv_lora_rank": 16}
        Path(folder, "config.json").write_text(json.dumps(config | small))
        base = max(memory for memory, _ in _weigh_ranks(Path(folder), {"tp_size": 2}))
    parallel_sizes: dict[str, Any]
    for parallel_sizes in {"tp_size": 1}, {"tp_size": 2}, {"dp_size": 2}, {"pp_size": 2}:
        counted = EngineConfig(EngineOptions(str(SLICE), load_format="dummy", **parallel_sizes))
        for rank, (memory, pool) in enumerate(_weigh_ranks(SLICE, parallel_sizes)):
            expected = counted.stage_weight_bytes(counted.stages[counted.parallel_sizes.coordinates_of(rank).stage])
            weights = f"{(memory - base) / 1e6:.0f} MB of weights ({expected / 1e6:.0f} by count)"
            show(f"Rank {rank} at {parallel_sizes}", f"{weights}, {pool / _POOL_TOKENS:,.0f} pool bytes a token")
