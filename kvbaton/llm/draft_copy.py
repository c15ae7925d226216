"""A copy of the MTP layer's tensors. A trainer may save over the folder that has them, and its saves have none."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import safe_open
from safetensors.torch import save_file

from kvbaton.engine.checkpoint.checkpoint import Checkpoint
from kvbaton.engine.checkpoint.updates import draft_tensors

_MAX_WEIGHTS = 1 << 29  # a larger layer is left where it is


class DraftCopy:
    def __init__(self) -> None:
        self._folder = TemporaryDirectory(prefix="kvbaton-draft-")
        self.path: str | None = None  # where the next update finds them

    def keep(self, checkpoint: Checkpoint, path: str | None) -> None:
        """`path` is where that checkpoint's are now."""
        headers = draft_tensors(checkpoint.config, checkpoint.headers or {})
        if path != self._folder.name and 0 < sum(math.prod(each.shape) for each in headers.values()) <= _MAX_WEIGHTS:
            tensors = {}
            for name, header in headers.items():
                with safe_open(header.file, "pt") as file:
                    tensors[name] = file.get_tensor(name)
            path = self._folder.name
            save_file(tensors, Path(path, "draft.safetensors"))
        self.path = path
