"""Finds the GGUF files that a model's name stands for, on the disk or on the hub, and reads their headers."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path, PurePosixPath

from kvbaton.engine.checkpoint import hub
from kvbaton.engine.checkpoint.gguf.header import MAX_HEADER_BYTES, Header, read_header
from kvbaton.refusals import InputError

CONFIG_FILE = "config.json"
ENCODER_FILE = "encoding/encoding.py"  # DeepSeek-V4.1's, for which the converter has no chat template
_DSPARK_MARK = "dspark-"
_DRAFT_MARKS = (_DSPARK_MARK, "mtp-")
# A file with one of these in its name goes with a model, and is not one.
_COMPANION_MARKS = ("imatrix", "mmproj", *_DRAFT_MARKS, "dflash-", "eagle3-")
_USUAL_TAGS = ("Q4_K_M", "Q8_0")  # llama.cpp's order, where no tag is given
_PART_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.DOTALL)


@dataclass(frozen=True)
class GgufListing:
    """The files of a folder or a repository, one of which has been chosen as the model."""

    place: str  # the folder, or the pinned hub id
    sizes: dict[str, int]  # by each file's path in that place
    chosen: str
    notices: tuple[str, ...] = ()

    def describe(self, name: str) -> str:
        return f"{name} in {self.place}" if hub.is_hub_id(self.place) else str(Path(self.place, name))

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Puts a file's name before any refusal."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.describe(name)}: {error}") from None

    def read_header(self, name: str) -> Header:
        """On the hub, this downloads little more than the header."""
        with self.blaming(name), closing(hub.read_start(self.place, name, MAX_HEADER_BYTES)) as chunks:
            return read_header(chunks)

    def parts_of(self, name: str) -> list[str]:
        """Returns all the parts of a model, given any one. A whole file is its own only part."""
        match = _PART_NAME.fullmatch(name)
        if not match or not 1 <= int(match["number"]) <= int(match["count"]):
            return [name]
        count = int(match["count"])
        parts = [part_name(match["stem"], number, count) for number in range(1, count + 1)]
        for part in parts:
            if part not in self.sizes:
                raise InputError(f"{self.describe(part)} is missing, and the model needs all its {count} parts")
        return parts

    def draft_candidates(self) -> list[str]:
        """Returns the files with draft layers in the model's folder or above it.

        DSpark's come before MTP's, and then those first that are named most like the model.
        """
        model = PurePosixPath(self.chosen)
        paths = map(PurePosixPath, _whole_or_first_parts(self.sizes))
        nearby = [path for path in paths if path.parent in model.parents and path != model]
        found = [path for path in nearby if any(mark in path.name for mark in _DRAFT_MARKS)]
        found.sort(key=lambda path: -SequenceMatcher(None, path.name, model.name).ratio())
        found.sort(key=lambda path: _DSPARK_MARK not in path.name)
        return [str(path) for path in found]

    def find_beside(self, file: str) -> str | None:
        name = str(PurePosixPath(self.chosen).parent / file)
        return name if name in self.sizes else None


def part_name(stem: str, number: int, count: int) -> str:
    return f"{stem}-{number:05}-of-{count:05}.gguf"


def find_gguf(model: str) -> GgufListing | None:
    """Returns None for a folder or a repository that has safetensors files, or no GGUF file. `model` is pinned."""
    path = Path(model).expanduser()
    if path.is_file():
        beside = _list_folder(path.parent, "*.gguf", CONFIG_FILE, ENCODER_FILE)
        return GgufListing(str(path.parent), beside | {path.name: path.stat().st_size}, path.name)
    if path.is_dir():
        tag = None
        sizes = _list_folder(path, "*.safetensors*") or _list_folder(
            path, "*.gguf", "*/*.gguf", CONFIG_FILE, ENCODER_FILE
        )
    else:
        tag = hub.HubId.parse(model).tag
        sizes = hub.list_files(model)
    models = [name for name in _whole_or_first_parts(sizes) if not _is_companion(name)]
    if tag:
        return GgufListing(model, sizes, _require_tag(model, models, tag))
    has_safetensors = any(".safetensors" in name and "/" not in name for name in sizes)
    if has_safetensors or not models:
        return None
    usual = [name for tag in _USUAL_TAGS for name in models if _has_tag(name, tag)]
    chosen = (usual or models)[0]
    notices = (f"{model} has {len(models)} GGUF models, and {chosen} is served",) if len(models) > 1 else ()
    return GgufListing(model, sizes, chosen, notices)


def _list_folder(folder: Path, *patterns: str) -> dict[str, int]:
    files = [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]
    return {str(file.relative_to(folder)): file.stat().st_size for file in files}


def _whole_or_first_parts(sizes: dict[str, int]) -> list[str]:
    names = []
    for name in sorted(sizes):
        part = _PART_NAME.fullmatch(name)
        is_hidden = PurePosixPath(name).name.startswith(".")  # macOS leaves `._NAME` beside a file that it copies
        if name.endswith(".gguf") and not is_hidden and (not part or int(part["number"]) == 1):
            names.append(name)
    return names


def _is_companion(name: str) -> bool:
    return any(mark in PurePosixPath(name).name for mark in _COMPANION_MARKS)


def _has_tag(name: str, tag: str) -> bool:
    """Matches a tag only as a whole word, so that F16 does not find BF16."""
    return bool(re.search(rf"(^|[-./]){re.escape(tag)}([-./]|$)", name, re.IGNORECASE))


def _require_tag(model: str, models: list[str], tag: str) -> str:
    for name in models:
        if _has_tag(name, tag):
            return name
    raise InputError(f"{model} has no GGUF file with the tag {tag}; it has {', '.join(models) or 'none at all'}")
