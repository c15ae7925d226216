"""Prepares the model that is served when none is named. It is converted once, into the user's cache."""

import hashlib
import json
import logging
import uuid
from pathlib import Path

from filelock import FileLock

from kvbaton.engine.checkpoint.weight_files import read_json
from kvbaton.paths import cache_folder, require_disk_space
from kvbaton.tools.convert import default_source

log = logging.getLogger(__name__)

SOURCE = default_source.SOURCE
FITTED = Path(__file__).with_name("smollm2-135m-instruct.safetensors")
_SAMPLING_DEFAULTS = {"temperature": 0.2, "top_p": 0.9}  # from its model card; at 1.0 it writes nonsense
_FIRST_START_BYTES = 750_000_000  # the download, the conversion and the kernels, which usually share a disk


def folder() -> Path:
    """Returns the converted model's folder, whose name depends on the fitted tensors.

    So a release with new fitted tensors converts again, and leaves the old folder usable.
    """
    version = hashlib.sha256(FITTED.read_bytes()).hexdigest()[:8]
    return cache_folder() / "models" / f"{SOURCE.split('/')[1]}-{version}"


def prepare() -> bool:
    """Converts the model unless it is there already. Returns whether this process converted it."""
    target = folder()
    converted = _convert_once(target)
    _add_sampling_defaults(target / "generation_config.json")
    return converted


def _add_sampling_defaults(file: Path) -> None:
    """Adds the sampling values that the source's file lacks. Values that the user has put there are kept."""
    settings = read_json(file) if file.exists() else {}
    if settings.keys() >= _SAMPLING_DEFAULTS.keys():
        return
    partial = file.with_name(f".{file.name}.{uuid.uuid4().hex}")  # other processes may be reading or writing too
    try:
        # transformers refuses to save a temperature without do_sample.
        partial.write_text(json.dumps({"do_sample": True} | _SAMPLING_DEFAULTS | settings, indent=2) + "\n")
        partial.replace(file)
    except OSError as error:  # the model still works from a cache that is read-only
        log.warning("cannot add %s to %s, so requests should give them: %s", _SAMPLING_DEFAULTS, file, error)


def _convert_once(target: Path) -> bool:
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
