"""Opens and copies a checkpoint that brings new weights for the served model. Imports no torch.

Only an update's tensors are taken. The config, the tokenizer and the dtypes in memory stay the served model's.
"""

import shutil
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from kvbaton.engine.checkpoint import hub
from kvbaton.engine.checkpoint.checkpoint import (
    TEXT_FILES,
    Checkpoint,
    CheckpointConfig,
    Config,
    draft_weight_names,
    dummy_formats,
    fetch_config,
    find_formats,
    find_tensors,
)
from kvbaton.engine.checkpoint.formats import scale_name
from kvbaton.engine.checkpoint.quantization_config import read_usual_formats
from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.checkpoint.tensor_source import SafetensorsFiles
from kvbaton.engine.checkpoint.weight_files import Headers, fetch_weight_files
from kvbaton.paths import require_disk_space
from kvbaton.refusals import InputError

_MAY_DIFFER = ("dtype", "draft_vocab_size")  # trainers save float32, and may drop a key that only kvbaton reads


def _check_same_model(served: Checkpoint[CheckpointConfig], path: str) -> None:
    _, raw = fetch_config(path)
    try:
        read_usual_formats(raw)  # for its refusals
        theirs = served.parse_config(raw).without_mtp().fingerprint_values()
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: {error}") from None
    ours = served.config.without_mtp().fingerprint_values()
    for key in ours | theirs:
        if key not in _MAY_DIFFER and ours.get(key) != theirs.get(key):
            raise InputError(f"{path} has {key} {theirs.get(key)!r}, and the served model has {ours.get(key)!r}")


def draft_tensors(config: CheckpointConfig, headers: Headers) -> Headers:
    """Returns the MTP layer's tensors, with their scales."""
    weights = draft_weight_names(config)
    scales = {scale_name(weight, headers) for weight in weights}
    return {name: headers[name] for name in headers.keys() & (weights | scales)}


def _old_draft_tensors(folder: str, config: CheckpointConfig) -> Headers:
    headers, _ = find_tensors(folder, config)
    if not headers.keys() >= draft_weight_names(config):
        raise InputError(f"the new weights have no MTP layer, and {folder} has lost the old (see --weight-copy-dir)")
    return draft_tensors(config, headers)


def open_update(served: Checkpoint[Config], source: WeightSource) -> tuple[Checkpoint[Config], WeightSource]:
    """Checks an update from its headers alone.

    It also returns the source with a hub id pinned, and with the `draft_path` that later updates should fall back on.
    """
    config = served.config
    source = source._replace(path=hub.pin(source.path))
    _check_same_model(served, source.path)
    headers, notices = find_tensors(source.path, config)
    if draft_tensors(config, headers):
        source = source._replace(draft_path=source.path)
    elif not served.headers and source.draft_path is None:  # the MTP layer had dummy weights, and keeps dummy ones
        config = config.without_mtp()
    elif draft_weight_names(config):
        headers |= _old_draft_tensors(source.draft_path or str(served.folder), config)
    checkpoint = replace(
        served,
        source=SafetensorsFiles(headers),
        formats=dummy_formats(served.config) | find_formats(source.path, config, headers),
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
    if weights.index_file:
        candidates.append(weights.index_file)
    candidates += weights.chosen + weights.others
    files = [file for file in candidates if file.is_file()]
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
