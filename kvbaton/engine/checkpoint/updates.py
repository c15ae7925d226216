"""Opens and copies a checkpoint that brings new weights for the served model. Imports no torch.

Only an update's tensors are taken. The config, the tokenizer and the dtypes in memory stay the served model's.
"""

import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from kvbaton.engine.checkpoint.block_formats import companion_names
from kvbaton.engine.checkpoint.checkpoint import (
    Checkpoint,
    CheckpointConfig,
    Config,
    Container,
    draft_weight_names,
    dummy_formats,
    find_formats,
    open_container,
)
from kvbaton.engine.checkpoint.formats import scale_spellings
from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.checkpoint.tensor_source import ReadStored, TensorSource
from kvbaton.engine.checkpoint.weight_files import Headers
from kvbaton.paths import require_disk_space
from kvbaton.refusals import InputError

# Trainers save float32, may drop a key that only kvbaton reads, and need not save the tokenizer.
_MAY_DIFFER = ("dtype", "draft_vocab_size", "token_classes")


@dataclass(frozen=True)
class _WithOldDraft:
    """A `TensorSource` that has an update's tensors, and the MTP layer of an earlier checkpoint."""

    new: TensorSource
    old: TensorSource
    draft_headers: Headers

    @cached_property
    def headers(self) -> Headers:
        return self.new.headers | self.draft_headers

    def open(self) -> ReadStored:
        read_new = self.new.open()
        read_old = self.old.open()
        return lambda name, region: (read_old if name in self.draft_headers else read_new)(name, region)


def _check_same_model(served: Checkpoint[CheckpointConfig], container: Container) -> None:
    path = container.path
    raw = container.raw_config
    try:
        _ = container.scheme  # for its refusals
        theirs = served.parse_config(raw).without_mtp().fingerprint_values()
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: {error}") from None
    ours = served.config.without_mtp().fingerprint_values()
    for key in ours | theirs:
        if key not in _MAY_DIFFER and ours.get(key) != theirs.get(key):
            raise InputError(f"{path} has {key} {theirs.get(key)!r}, and the served model has {ours.get(key)!r}")


def draft_tensors(config: CheckpointConfig, headers: Headers) -> Headers:
    """Returns the MTP layer's tensors, with their scales."""
    weights = draft_weight_names(config.stored_as(headers))
    scales = {scale for weight in weights for scale in (*scale_spellings(weight), *companion_names(weight))}
    return {name: headers[name] for name in headers.keys() & (weights | scales)}


def _with_old_draft(new: TensorSource, path: str, config: CheckpointConfig) -> TensorSource:
    container = open_container(path)
    old, _ = container.fetch_tensors(config.stored_as(container.listed_headers or ()))
    if not old.headers.keys() >= draft_weight_names(config.stored_as(old.headers)):
        raise InputError(f"the new weights have no MTP layer, and {path} has lost the old (see --weight-copy-dir)")
    return _WithOldDraft(new, old, draft_tensors(config, old.headers))


def open_update(served: Checkpoint[Config], source: WeightSource) -> tuple[Checkpoint[Config], WeightSource]:
    """Checks an update from its headers alone.

    It also returns the source with a hub id pinned, and with the `draft_path` that later updates should fall back on.
    """
    container = open_container(source.path)
    source = source._replace(path=container.path)
    _check_same_model(served, container)
    # An update need not be stored as the served checkpoint is: either one may be a GGUF file.
    expected = served.config.stored_as(container.listed_headers or ())
    tensors, notices = container.fetch_tensors(expected)
    keeps_dummy_draft = False
    if draft_tensors(expected, tensors.headers):
        source = source._replace(draft_path=source.path)
    elif not served.headers and source.draft_path is None:
        keeps_dummy_draft = True
    elif draft_weight_names(expected):
        tensors = _with_old_draft(tensors, source.draft_path or served.path, expected)
    config = expected.stored_as(tensors.headers)
    found = find_formats(source.path, config.without_mtp() if keeps_dummy_draft else config, tensors.headers)
    checkpoint = replace(
        served,
        config=config,
        source=tensors,
        formats=dummy_formats(config) | found,
        file_notices=notices,
        must_be_finite=True,
    )
    return checkpoint, source


def copy_checkpoint(model: str, target: Path) -> None:
    """Makes a copy that only its owner can read. `target` appears once it is whole, and a failure leaves nothing.

    Several processes may ask for the same copy. One makes it, and the others wait.
    """
    files = open_container(model).fetch_files()
    partial = target.with_name(".partial")
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(target.with_name(".lock"), mode=0o600):
        if target.exists():
            return
        shutil.rmtree(partial, ignore_errors=True)  # a process that was killed may have left it
        num_bytes = sum(file.stat().st_size for file in files.values())
        require_disk_space(target.parent, num_bytes, f"a copy of {model}", "set --weight-copy-dir to another folder")
        try:
            partial.mkdir(mode=0o700)
            for name, file in files.items():
                _copy_privately(file, partial / name)
            partial.rename(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _copy_privately(file: Path, copy: Path) -> None:
    copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    copy.touch(mode=0o600)
    shutil.copyfile(file, copy)
