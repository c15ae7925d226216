"""Keeps a copy of the MTP layer's tensors. A trainer saves no MTP layer, and may overwrite the folder that has one."""

import json
import math
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import safe_open
from safetensors.torch import save_file

from kvbaton.engine.checkpoint.checkpoint import Checkpoint, open_container
from kvbaton.engine.checkpoint.updates import draft_tensors
from kvbaton.engine.models.family import ModelConfig

_MAX_WEIGHTS = 1 << 29  # a larger layer is left where it is


class DraftCopy:
    def __init__(self) -> None:
        self._folder = TemporaryDirectory(prefix="kvbaton-draft-")
        self.path: str | None = None  # where the next update finds the tensors

    def keep(self, checkpoint: Checkpoint[ModelConfig], path: str | None) -> None:
        """Copies the checkpoint's MTP tensors. `path` is the folder that has them, if not the checkpoint's own."""
        headers = draft_tensors(checkpoint.config, checkpoint.headers)
        num_weights = sum(math.prod(header.shape) for header in headers.values())
        is_copied = path == self._folder.name
        # No trainer overwrites a GGUF file.
        is_safetensors = all(header.file.suffix == ".safetensors" for header in headers.values())
        if is_safetensors and not is_copied and 0 < num_weights <= _MAX_WEIGHTS:
            tensors = {}
            for header in headers.values():
                with safe_open(header.file, "pt") as file:
                    tensors[header.name_in_file] = file.get_tensor(header.name_in_file)
            # Only the config tells how packed integers are laid out.
            settings = open_container(path or checkpoint.path).raw_config.get("quantization_config")
            path = self._folder.name
            Path(path, "config.json").write_text(json.dumps({"quantization_config": settings}))
            save_file(tensors, Path(path, "draft.safetensors"))
        self.path = path
