"""A checkpoint that brings new weights for the model that is being served. Imports no torch.

Only its tensors are taken. The config, the tokenizer and the types in memory stay the served model's.
"""

import shutil
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from kvbaton.engine.checkpoint import hub
from kvbaton.engine.checkpoint.checkpoint import (
    TEXT_FILES,
    Checkpoint,
    check_headers,
    draft_weight_names,
    fetch_config,
    find_tensors,
    scale_name,
)
from kvbaton.engine.checkpoint.quantization_config import check_quantization
from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.checkpoint.weight_files import Headers, fetch_weight_files
from kvbaton.engine.models.family import ModelConfig
from kvbaton.engine.models.registry import parse_config
from kvbaton.paths import require_disk_space
from kvbaton.refusals import InputError

_MAY_DIFFER = ("dtype", "draft_vocab_size")  # trainers save float32, and may drop a key that only we read


def _check_same_model(served: ModelConfig, path: str) -> None:
    _, raw = fetch_config(path)
    try:
        check_quantization(raw.get("quantization_config"))
        theirs = parse_config(raw).without_mtp().fingerprint_values()
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: {error}") from None
    ours = served.without_mtp().fingerprint_values()
    for key in ours | theirs:
        if key not in _MAY_DIFFER and ours.get(key) != theirs.get(key):
            raise InputError(f"{path} has {key} {theirs.get(key)!r}, and the served model has {ours.get(key)!r}")


def draft_tensors(config: ModelConfig, headers: Headers) -> Headers:
    """Returns the MTP layer's tensors, with their scales."""
    names = draft_weight_names(config)
    return {name: headers[name] for name in headers.keys() & {*names, *(scale_name(name, headers) for name in names)}}


def _old_draft_tensors(folder: str, config: ModelConfig) -> Headers:
    headers, _ = find_tensors(folder, config)
    if not headers.keys() >= draft_weight_names(config):
        raise InputError(f"the new weights have no MTP layer, and {folder} has lost the old (see --weight-copy-dir)")
    return draft_tensors(config, headers)


def open_update(served: Checkpoint, source: WeightSource) -> tuple[Checkpoint, WeightSource]:
    """Checks an update from its headers alone.

    It also returns the source with a hub id pinned, and with the `draft_path` that later updates should fall back on.
    """
    config = served.config
    source = source._replace(path=hub.pin(source.path))
    _check_same_model(config, source.path)
    headers, notices = find_tensors(source.path, config)
    if draft_tensors(config, headers):
        source = source._replace(draft_path=source.path)
    elif served.headers is None and source.draft_path is None:  # its draft tensors were random, and stay so
        config = config.without_mtp()
    elif config.has_mtp:
        headers |= _old_draft_tensors(source.draft_path or str(served.folder), config)
    fp8_weights, fp4_weights = check_headers(source.path, config, headers)
    checkpoint = replace(
        served,
        headers=headers,
        fp8_weights=fp8_weights,
        fp4_weights=fp4_weights,
        file_notices=notices,
        must_be_finite=True,
    )
    return checkpoint, source


def copy_checkpoint(model: str, target: Path) -> None:
    """Makes a copy that only its owner can read. `target` appears once it is whole, and a failure leaves nothing.

    Several processes may ask for the same copy. One makes it, and the others wait.
    """
    model = hub.pin(model)
    folder, _ = fetch_config(model)
    weights = fetch_weight_files(model)
    candidates = [folder / name for name in ("config.json", *TEXT_FILES)]
    candidates += [weights.index_file, *weights.chosen] if weights.index_file else weights.chosen
    files = [file for file in candidates + weights.others if file.is_file()]
    partial = target.with_name(".partial")
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(target.with_name(".lock"), mode=0o600):
        if target.exists():
            return
        shutil.rmtree(partial, ignore_errors=True)  # a process that was killed may have left it
        num_bytes = sum(file.stat().st_size for file in files)
        require_disk_space(target.parent, num_bytes, f"a copy of {model}", "set --weight-copy-dir to another folder")
        try:
            partial.mkdir(mode=0o700)
            for file in files:
                _copy_privately(file, folder, partial)
            partial.rename(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _copy_privately(file: Path, folder: Path, target: Path) -> None:
    if not file.is_relative_to(folder) or ".." in file.relative_to(folder).parts:
        raise InputError(f"cannot copy {folder}, because its index names {file}, which is outside it")
    copy = target / file.relative_to(folder)
    copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    copy.touch(mode=0o600)
    shutil.copyfile(file, copy)
