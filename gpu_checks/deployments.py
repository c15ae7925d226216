"""Lists the GPU workers of the files in `configs/`, with their real models' shapes."""

import re
import shlex
import tempfile
from pathlib import Path
from typing import NamedTuple

from gpu_checks import geometries
from kvbaton.cli.dry_run import config_without_weights
from kvbaton.cli.flags import OptionReader
from kvbaton.engine.config import EngineConfig
from kvbaton.server.options import ServerOptions

CONFIGS = Path(__file__).parent.parent / "configs"
_MODELS = {
    "deepseek-ai/DeepSeek-V3.1": geometries.V31,
    "deepseek-ai/DeepSeek-V3.2": geometries.V32,
    "deepseek-ai/DeepSeek-V4-Flash-0731": geometries.V4_FLASH_0731,
    "deepseek-ai/DeepSeek-V4-Pro": geometries.V4_PRO,
    "deepseek-ai/DeepSeek-V4-Pro-0813": geometries.V4_PRO_0813,
    "deepseek-ai/DeepSeek-V4.1-Flash-1017": geometries.V41_FLASH,
    "moonshotai/Kimi-K2-Instruct": geometries.KIMI_K2,
    "moonshotai/Kimi-K2.5": geometries.KIMI_K25,
    "moonshotai/Kimi-K3": geometries.KIMI_K3,
    "nvidia/GLM-5-NVFP4": geometries.GLM5_NVFP4,
    "zai-org/GLM-4.7-Flash": geometries.GLM47_FLASH,
    "zai-org/GLM-5.3-Flash": geometries.GLM53_FLASH,
    "zai-org/GLM-5-FP8": geometries.GLM5,
    None: geometries.DEFAULT | {"num_hidden_layers": 30, "first_k_dense_replace": 31, "max_position_embeddings": 8192},
}
_SMALLEST_CARD_GB = 24  # for a file that names no card
_WORKER_COMMAND = re.compile(r"kvbaton worker --config FILE (.*)")
_PARALLEL_FLAG = re.compile(r"--(?:tp|dp|pp)-size \d+")


class Worker(NamedTuple):
    name: str  # its file, and the parallel sizes that the file's commands add
    options: ServerOptions
    config: EngineConfig

    @property
    def card_bytes(self) -> int:
        assert self.options.device_memory
        return int(self.options.device_memory * 1e9)


def gpu_files() -> list[str]:
    return sorted(path.stem for path in CONFIGS.glob("*.yaml") if re.search("^device: cuda", path.read_text(), re.M))


def worker_flags(file: str) -> list[str]:
    """Returns the parallel sizes of each kind of worker that a file's comments start. A role changes no memory."""
    commands = _WORKER_COMMAND.findall((CONFIGS / f"{file}.yaml").read_text()) or [""]
    return list(dict.fromkeys(" ".join(_PARALLEL_FLAG.findall(command)) for command in commands))


def shipped_worker(file: str, flags: str) -> Worker:
    words = ["--dry-run", f"--config={CONFIGS / file}.yaml", *shlex.split(flags)]
    shipped = OptionReader("worker").read(words)
    with tempfile.TemporaryDirectory() as folder:
        words.append(f"--model-path={geometries.write_config(_MODELS[shipped.model_path], Path(folder))}")
        if not shipped.device_memory:
            words.append(f"--device-memory={_SMALLEST_CARD_GB}")
        options = OptionReader("worker").read(words)
        return Worker(f"{file} {flags}".strip(), options, config_without_weights(options))
