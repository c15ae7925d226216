"""The model that is served when none is named: converted once, into the user's cache."""

import hashlib
import logging
from pathlib import Path

from filelock import FileLock

from kvbaton.paths import cache_folder, require_disk_space

log = logging.getLogger(__name__)

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # the fitted tensors are for these weights alone
FITTED = Path(__file__).with_name("smollm2-135m-instruct.safetensors")
_FIRST_START_BYTES = 750_000_000  # the download, the conversion and the kernels, which usually share a disk


def folder() -> Path:
    """Named after the fitted tensors, so a release with new ones converts again and leaves the old folder usable."""
    version = hashlib.sha256(FITTED.read_bytes()).hexdigest()[:8]
    return cache_folder() / "models" / f"{SOURCE.split('/')[1]}-{version}"


def prepare() -> bool:
    """Convert it unless it is there. Returns whether this process did the work."""
    target = folder()
    if (target / "config.json").exists():
        return False
    purpose = "the first start, which converts the default model,"
    require_disk_space(cache_folder(), _FIRST_START_BYTES, purpose, "set XDG_CACHE_HOME to another folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.parent / ".first-start.lock"):
        if (target / "config.json").exists():
            return False
        log.info("first start: downloading %s (270 MB) and converting it into %s", SOURCE, target)
        from kvbaton.tools.convert.conversion import convert
        from kvbaton.tools.convert.fitted import Fitted

        convert(SOURCE, target, fitted=Fitted.load(FITTED))
    return True
