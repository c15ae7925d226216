"""What each rank of a worker weighs."""

import json
import tempfile
from pathlib import Path

from benchmarks.servers import serve, show
from benchmarks.slice_model import SLICE
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import EngineOptions


def resident(model: Path, degree: int) -> float:
    """Anonymous memory of a worker's heaviest rank."""
    flags = ("--load-format=dummy", "--prefill-workers=0", "--max-total-tokens=64", "--threads=1")
    with serve(f"--model-path={model}", f"--tp-size={degree}", *flags) as server:
        memory = [process.memory_info() for process in server.processes if "worker" in process.cmdline()]
        return float(max(info.rss - info.shared for info in memory))


def ranks() -> None:
    config = json.loads((SLICE / "config.json").read_text())
    with tempfile.TemporaryDirectory() as folder:  # the same code, with next to no weights
        small = {"hidden_size": 16, "vocab_size": 64, "q_lora_rank": 16, "kv_lora_rank": 16}
        Path(folder, "config.json").write_text(json.dumps(config | small))
        base = resident(Path(folder), 2)
    for degree in (1, 2, 4):
        expected = EngineConfig(EngineOptions(str(SLICE), load_format="dummy", tp_size=degree)).weight_bytes
        measured = resident(SLICE, degree) - base
        show(
            f"Weights on a rank at --tp-size {degree}",
            f"{measured / 1e6:.0f} MB resident, {expected / 1e6:.0f} MB by count",
        )
