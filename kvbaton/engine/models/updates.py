"""A checkpoint that brings new weights for the model that is being served. Imports no torch.

Only its tensors are taken. The config, the tokenizer and the types in memory stay the served model's.
"""

import fcntl
import shutil
from dataclasses import replace
from pathlib import Path

from kvbaton.engine.models.checkpoint import (
    TEXT_FILES,
    WEIGHT_FILES,
    Checkpoint,
    TensorHeader,
    check_headers,
    fetch,
    find_tensors,
    read_json,
    scale_name,
)
from kvbaton.engine.models.family import ModelConfig
from kvbaton.engine.models.quantization_config import check_quantization
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.models.source import WeightSource

_MAY_DIFFER = ("dtype", "draft_vocab_size")  # trainers save float32, and may drop a key that only we read


def _check_same_model(served: ModelConfig, path: str) -> None:
    raw = read_json(fetch(path, "config.json") / "config.json")
    try:
        check_quantization(raw.get("quantization_config"))
        theirs = parse_config(raw).without_mtp().fingerprint_values()
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None
    ours = served.without_mtp().fingerprint_values()
    for key in ours | theirs:
        if key not in _MAY_DIFFER and ours.get(key) != theirs.get(key):
            raise ValueError(f"{path} has {key} {theirs.get(key)!r}, and the served model has {ours.get(key)!r}")


def _draft_names(config: ModelConfig) -> set[str]:
    return config.tensors.keys() - config.without_mtp().tensors.keys()


def draft_tensors(config: ModelConfig, headers: dict[str, TensorHeader]) -> dict[str, TensorHeader]:
    """Those of the MTP layer, with their scales."""
    names = _draft_names(config)
    return {name: headers[name] for name in headers.keys() & {*names, *(scale_name(name, headers) for name in names)}}


def _old_draft_tensors(folder: str, config: ModelConfig) -> dict[str, TensorHeader]:
    headers, _ = find_tensors(folder, config)
    if not headers.keys() >= _draft_names(config):
        raise ValueError(f"the new weights have no MTP layer, and {folder} has lost the old (see --weight-copy-dir)")
    return draft_tensors(config, headers)


def open_update(served: Checkpoint, source: WeightSource) -> tuple[Checkpoint, WeightSource]:
    """From the headers alone. Also returns the source with the `draft_path` that later updates should fall back on."""
    config = served.config
    _check_same_model(config, source.path)
    headers, _ = find_tensors(source.path, config)
    if draft_tensors(config, headers):
        source = source._replace(draft_path=source.path)
    elif served.headers is None and source.draft_path is None:  # its draft tensors were random, and stay so
        config = config.without_mtp()
    elif config.has_mtp:
        headers |= _old_draft_tensors(source.draft_path or str(served.folder), config)
    fp8_weights, fp4_weights = check_headers(source.path, config, headers)
    return replace(served, headers=headers, fp8_weights=fp8_weights, fp4_weights=fp4_weights), source


def copy_checkpoint(model: str, target: Path) -> None:
    """Several processes may ask for the same copy. One makes it, and the others wait."""
    patterns = ("config.json", *TEXT_FILES, *WEIGHT_FILES)
    folder = fetch(model, *patterns)
    target.mkdir(parents=True, exist_ok=True)
    with (target / ".copied").open("a") as marker:
        fcntl.flock(marker, fcntl.LOCK_EX)
        if marker.seek(0, 2):
            return
        for file in {file for pattern in patterns for file in folder.glob(pattern)}:
            copy = target / file.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
        marker.write(f"{folder}\n")
