"""Where kvbaton keeps what it can make again: the converted default model and the compiled kernels."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvbaton"
