"""Decides which of a folder's files hold the weights, as transformers does, and reads their headers.

`save_pretrained` can leave an earlier save's files beside its own, so a folder may have two copies of a tensor.
"""

import glob
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from kvbaton.engine.checkpoint import hub
from kvbaton.engine.checkpoint.text_model import text_name
from kvbaton.refusals import InputError

_SINGLE_FILE = "model.safetensors"
_INDEX_SUFFIX = ".safetensors.index.json"
_INDEX_FILE = f"model{_INDEX_SUFFIX}"
_PACKED_CODES = re.compile(r"\.(weight_packed|qweight)$")


class TensorHeader(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it, such as "BF16"
    name_in_file: str = ""  # a safetensors file may name a tensor otherwise than the model does
    offset: int = 0  # of its bytes, if reading goes by this header and not by the file's own
    # These two come from the config beside the file. Packed integers need both, and FP8 in small blocks the second.
    quant_method: str = ""
    group_sizes: tuple[int, ...] = ()


Headers = dict[str, TensorHeader]


class WeightFiles(NamedTuple):
    folder: Path
    index_file: Path | None  # the index that named the chosen files, if there is one
    chosen: list[Path]  # the files that hold the weights
    others: list[Path]  # the folder's other safetensors files


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a JSON object")
    return content


def fetch_weight_files(model: str) -> WeightFiles:
    """Returns the files of a folder or a pinned hub id, whose config has been fetched already."""
    folder = hub.fetch(model, "*.safetensors", f"*{_INDEX_SUFFIX}", ignore=["*/*"])
    present = sorted(folder.glob("*.safetensors"))
    entry = _entry_file(folder)
    index = None
    if entry is None:  # transformers would give up, but vLLM and SGLang take files of any name
        chosen = present
    elif entry.name.endswith(_INDEX_SUFFIX):
        index = entry
        chosen = _fetch_shards(model, index)
    else:
        chosen = [entry]
    return WeightFiles(folder, index, chosen, [file for file in present if file not in chosen])


def _entry_file(folder: Path) -> Path | None:
    """Returns the weights file or the index that transformers would open."""
    config = folder / "config.json"
    named = read_json(config).get("transformers_weights") if config.exists() else None
    if named is None:
        for name in (_SINGLE_FILE, _INDEX_FILE):
            if (folder / name).exists():
                return folder / name
        return None
    for file in (*folder.glob("*.safetensors"), *folder.glob(f"*{_INDEX_SUFFIX}")):
        if file.name == named:
            return file
    raise InputError(f"transformers_weights is {named!r}, and {folder} has no such safetensors file or index")


def _fetch_shards(model: str, index: Path) -> list[Path]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise InputError(f"{index} does not map tensors to files")
    names = sorted(set(weight_map.values()))
    in_subfolders = [glob.escape(name) for name in names if "/" in name]
    if in_subfolders:
        hub.fetch(model, *in_subfolders)
    return [index.parent / name for name in names]


def read_headers(files: WeightFiles) -> Headers:
    """Returns all the tensors of the chosen files."""
    headers: Headers = {}
    for file in files.chosen:
        if files.index_file and not file.is_file():
            raise InputError(f"{files.index_file} names {file.name}, which is missing")
        _add_once(headers, _read_file_headers(file))
    if not headers:
        raise InputError(f"{files.folder} has no .safetensors files (--load-format dummy runs without)")
    return headers


def take_from_others(files: WeightFiles, wanted: Collection[str]) -> tuple[Headers, list[str]]:
    """Looks for the wanted tensors in the files that were not chosen. Returns them, and notices about those files."""
    headers: Headers = {}
    notices = []
    unused = []
    for file in files.others:
        try:
            found = {name: header for name, header in _read_file_headers(file).items() if name in wanted}
        except (ValueError, OSError) as error:  # it may be no part of the model
            notices.append(f"skipped a file that is not in the index: {error}")
            continue
        _add_once(headers, found)
        if found:
            notices.append(f"{file.name} is not in the index, and only its part of the MTP layer is loaded")
        else:
            unused.append(file.name)
    if unused:
        entry = files.index_file or files.chosen[0]
        notices.append(f"the weights come from {entry}, as in transformers, and not from {', '.join(unused)}")
    return headers, notices


def offset_in_file(header: TensorHeader) -> int:
    """Returns where a tensor's bytes start, which the safetensors library does not tell."""
    if not header.name_in_file:
        return header.offset
    with header.file.open("rb") as file:
        listing = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return file.tell() + int(listing[header.name_in_file]["data_offsets"][0])


def _add_once(headers: Headers, more: Headers) -> None:
    twice = headers.keys() & more.keys()
    if twice:
        name = min(twice)
        raise InputError(f"{name} is in both {headers[name].file} and {more[name].file}; remove the stale one")
    headers.update(more)


def _read_file_headers(file: Path) -> Headers:
    """Names each tensor as the model does. A module's values are its `weight` in every format."""
    headers: Headers = {}
    try:
        with safe_open(file, "numpy") as opened:
            for name_in_file in opened.keys():  # noqa: SIM118
                tensor = opened.get_slice(name_in_file)
                name = _PACKED_CODES.sub(".weight", text_name(name_in_file))
                if name in headers:
                    raise InputError(f"{file} has both {headers[name].name_in_file} and {name_in_file}")
                headers[name] = TensorHeader(file, tuple(tensor.get_shape()), tensor.get_dtype(), name_in_file)
    except SafetensorError as error:
        raise InputError(f"{file} is damaged: {error}") from None
    return headers
