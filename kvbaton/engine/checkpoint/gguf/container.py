"""Opens a GGUF model, with all its parts, as a checkpoint's `Container`."""

import glob
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from kvbaton.engine.checkpoint import hub
from kvbaton.engine.checkpoint.eos import read_eos_token_ids
from kvbaton.engine.checkpoint.gguf import dspark, model_config, tensor_names
from kvbaton.engine.checkpoint.gguf.files import CONFIG_FILE, ENCODER_FILE, GgufListing, part_name
from kvbaton.engine.checkpoint.gguf.header import Header, check_tensors
from kvbaton.engine.checkpoint.gguf.metadata import Metadata
from kvbaton.engine.checkpoint.gguf.tensors import GgufTensors, Renamer, Stored
from kvbaton.engine.checkpoint.gguf.vocabulary import Vocabulary, has_vocabulary
from kvbaton.engine.checkpoint.scheme import Scheme
from kvbaton.engine.checkpoint.tensor_source import TensorSource
from kvbaton.engine.checkpoint.tensor_spec import TensorSpec
from kvbaton.engine.checkpoint.weight_files import Headers, read_json
from kvbaton.refusals import InputError

# An MTP file belongs to a model only if it agrees with it on these keys.
_SHARED_WITH_MTP_FILE = ("embedding_length", "attention.head_count", "expert_count", "expert_feed_forward_length")


class _Parts(NamedTuple):
    """The files that together hold one model, or its draft layers."""

    names: list[str]
    metadata: Metadata
    tensors: dict[str, Stored]  # by llama.cpp's names


class _DraftFile(NamedTuple):
    """Draft layers that the model's own file lacks."""

    names: list[str]  # of its parts
    tensors: dict[str, Stored]  # by the hub's names
    config: dict[str, Any]  # the keys that describe DSpark, or none for an MTP layer


class _Config(Protocol):
    @property
    def tensors(self) -> dict[str, TensorSpec]: ...


class GgufModel:
    """Making one reads and checks every header, so whatever cannot be served is refused before any download."""

    scheme = Scheme()  # each tensor's header has its type

    def __init__(self, path: str, listing: GgufListing) -> None:
        self.path = path
        self._listing = listing
        self._notices = list(listing.notices)
        model = _open_parts(listing, listing.chosen)
        self._files = _names_in_a_copy("model", model.names)  # each file's own name, by its name in a copy
        with listing.blaming(listing.chosen):
            renamer = model_config.make_renamer(model.metadata, model.tensors)
            stored = renamer.rename(model.tensors)
            has_mtp = _has_mtp_layer(model, renamer)
        self._draft_file = draft = None if has_mtp else self._find_draft_file(model, renamer)
        self._own_tensors = GgufTensors(stored)
        self._tensors = GgufTensors(stored | draft.tensors) if draft else self._own_tensors

        with listing.blaming(listing.chosen):
            config, assumed = model_config.write_config(model.metadata, model.tensors, has_mtp or bool(draft))
            if draft and draft.config:
                config |= draft.config | {
                    "compress_ratios": config["compress_ratios"] + draft.config["compress_ratios"]
                }
            self._vocabulary = None
            if has_vocabulary(model.metadata):
                self._vocabulary = Vocabulary(model.metadata, config["vocab_size"])
        if encoder := listing.find_beside(ENCODER_FILE):
            self._files[ENCODER_FILE] = encoder
        overrides = self._take_config_beside(config)
        self.raw_config = config | overrides
        if still_assumed := {key: value for key, value in assumed.items() if key not in overrides}:
            self._notices.append(
                f"{listing.chosen} lacks some settings, so the published model's are assumed: {still_assumed}; "
                f"a {CONFIG_FILE} beside it can give others"
            )

    def _find_draft_file(self, model: _Parts, renamer: Renamer) -> _DraftFile | None:
        """Takes the likeliest file that suits the model. Drafts change no answer."""
        for name in self._listing.draft_candidates():
            try:
                parts = _open_parts(self._listing, name, may_be_drafter=True)
                with self._listing.blaming(name):
                    return _read_draft_file(parts, model, renamer)
            except InputError as error:
                self._notices.append(f"skipped a file of draft layers: {error}")
        return None

    def _take_config_beside(self, config: dict[str, Any]) -> dict[str, Any]:
        name = self._listing.find_beside(CONFIG_FILE)
        if name is None:
            return {}
        file = hub.fetch(self._listing.place, glob.escape(name)) / name
        beside = read_json(file)
        try:
            overrides = model_config.read_overrides(beside, config)
        except InputError as error:
            self._notices.append(f"{file} is ignored, because {error}")
            return {}
        self._files[CONFIG_FILE] = name
        changed = sorted(key for key in overrides.keys() & config if overrides[key] != config[key])
        if changed:
            self._notices.append(f"{file} overrides the GGUF file's {', '.join(changed)}")
        return overrides

    @property
    def listed_headers(self) -> Headers:
        return self._tensors.headers

    def eos_token_ids(self, vocab_size: int) -> tuple[int, ...]:
        files = {CONFIG_FILE: self.raw_config}
        if self._vocabulary:
            files["generation_config.json"] = self._vocabulary.generation_config()
        return read_eos_token_ids(lambda name: files.get(name, {}), vocab_size)

    def text_files(self) -> dict[str, bytes]:
        with self._listing.blaming(self._listing.chosen):
            files = self._vocabulary.text_files() if self._vocabulary else {}
        if name := self._files.get(ENCODER_FILE):
            files[ENCODER_FILE] = self._fetch({ENCODER_FILE: name})[ENCODER_FILE].read_bytes()
        return files

    def fetch_tensors(self, config: _Config) -> tuple[TensorSource, tuple[str, ...]]:
        """Leaves out a file of draft layers if the config has none."""
        draft = self._draft_file
        if draft is None or draft.tensors.keys().isdisjoint(config.tensors):
            self._fetch(self._files)
            return self._own_tensors, tuple(self._notices)
        self.fetch_files()
        return self._tensors, (*self._notices, f"the draft layers come from {draft.names[0]}")

    def fetch_files(self) -> dict[str, Path]:
        draft_files = _names_in_a_copy("mtp-model", self._draft_file.names) if self._draft_file else {}
        return self._fetch(self._files | draft_files)

    def _fetch(self, files: dict[str, str]) -> dict[str, Path]:
        folder = hub.fetch(self._listing.place, *map(glob.escape, files.values()))
        return {in_a_copy: folder / name for in_a_copy, name in files.items()}


def _open_parts(listing: GgufListing, any_part: str, may_be_drafter: bool = False) -> _Parts:
    names = listing.parts_of(any_part)
    folder = hub.folder_of(listing.place)
    first = listing.read_header(names[0])
    metadata = Metadata(first.metadata)
    with listing.blaming(names[0]):
        if not (may_be_drafter and dspark.is_block_drafter(metadata)):
            model_config.model_keys(metadata)  # another architecture is refused before any of its types
    tensors: dict[str, Stored] = {}
    for number, name in enumerate(names):
        header = listing.read_header(name) if number else first
        with listing.blaming(name):
            _check_part_number(header, number, len(names))
            check_tensors(header.tensors, listing.sizes[name])
            if twice := tensors.keys() & header.tensors:
                raise InputError(f"it has {min(twice)}, and so has an earlier part")
        tensors |= {tensor: Stored.of(folder / name, info) for tensor, info in header.tensors.items()}
    with listing.blaming(names[0]):
        promised = metadata.get("split.tensors.count", int, len(tensors))
        if promised != len(tensors):
            raise InputError(f"it promises {promised} tensors, and its parts have {len(tensors)}")
    return _Parts(names, metadata, tensors)


def _check_part_number(header: Header, number: int, count: int) -> None:
    split = Metadata(header.metadata).under("split")
    own_number = split.get("no", int, 0)
    own_count = split.get("count", int, 0) or 1  # a file that was merged from parts has 0
    if (own_number, own_count) != (number, count):
        raise InputError(
            f"it is part {own_number + 1} of {own_count}, but its name makes it part {number + 1} of {count}; "
            f"parts must keep names such as {part_name('NAME', 1, own_count)}"
        )


def _names_in_a_copy(stem: str, names: list[str]) -> dict[str, str]:
    """Gives files plain names, so that a folder with only those files opens as the same model."""
    return {part_name(stem, number, len(names)): name for number, name in enumerate(names, 1)}


def _has_mtp_layer(parts: _Parts, renamer: Renamer) -> bool:
    return f"blk.{renamer.num_layers}.{tensor_names.MTP_PROJECTION}" in parts.tensors


def _read_draft_file(parts: _Parts, model: _Parts, renamer: Renamer) -> _DraftFile:
    if dspark.is_block_drafter(parts.metadata):
        model_keys = model_config.model_keys(model.metadata)
        return _DraftFile(parts.names, *dspark.read_dspark_file(parts.metadata, parts.tensors, model_keys))
    return _DraftFile(parts.names, _rename_mtp_layer(parts, model, renamer), config={})


def _rename_mtp_layer(mtp: _Parts, model: _Parts, renamer: Renamer) -> dict[str, Stored]:
    theirs = model_config.model_keys(mtp.metadata)
    ours = model_config.model_keys(model.metadata)
    has_same_sizes = all(theirs.get(key, int, 0) == ours.get(key, int, 0) for key in _SHARED_WITH_MTP_FILE)
    if theirs.prefix != ours.prefix or not has_same_sizes or not _has_mtp_layer(mtp, renamer):
        raise InputError("it is for another model")
    return model_config.make_renamer(mtp.metadata, mtp.tensors).rename_mtp_file(mtp.tensors)
