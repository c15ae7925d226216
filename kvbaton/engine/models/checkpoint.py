"""Finds a checkpoint and checks it against its config, from the file headers alone. Imports no torch."""

import json
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from kvbaton.engine.models.eos import read_eos_token_ids
from kvbaton.engine.models.family import ModelConfig
from kvbaton.engine.models.quantization_config import check_quantization
from kvbaton.engine.models.registry import parse_config
from kvbaton.kernels.ops import FP4_BLOCK, FP8_BLOCK
from kvbaton.rounding import cdiv

TIKTOKEN_FILE = "tiktoken.model"
# What turns text into tokens, by its path in the checkpoint. The Python files are parsed as data, and never run.
TEXT_FILES = (
    "tokenizer.json",
    TIKTOKEN_FILE,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "encoding/encoding_dsv32.py",
    "encoding/encoding_dsv4.py",
)
WEIGHT_FILES = ("*.safetensors", "*.safetensors.index.json")
_FLOATS = ("F32", "BF16", "F16")
_FP8 = "F8_E4M3"
_FP4_PAIRS = ("I8", "U8")
_E8M0 = "F8_E8M0"  # a power of two
SCALE_SUFFIX = "_scale_inv"


class TensorHeader(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    headers: dict[str, TensorHeader] | None  # a tensor that has none is seeded and random
    eos_token_ids: tuple[int, ...]
    fp8_weights: frozenset[str]  # those that are e4m3, each with its scales beside it
    fp4_weights: frozenset[str]  # those that are MXFP4, likewise


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} is not a JSON object")
    return content


def read_text_files(folder: Path) -> dict[str, bytes]:
    """Those of `TEXT_FILES` that it has."""
    return {name: (folder / name).read_bytes() for name in TEXT_FILES if (folder / name).exists()}


def write_text_files(folder: Path, files: dict[str, bytes]) -> None:
    """Other names are left out, since `files` may have come from another process."""
    for name in files.keys() & TEXT_FILES:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(files[name])


def fetch(model: str, *patterns: str, revision: str | None = None) -> Path:
    """A folder as it is, or those files of a hub id."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
        raise ValueError(f"{model} is neither a folder nor a hub id (owner/name)")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's client has no common base for its errors
        raise ValueError(f"{model} is not a folder, and the hub did not serve it: {error}") from None


def _read_file_headers(file: Path) -> dict[str, TensorHeader]:
    try:
        with safe_open(file, "numpy") as opened:
            slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
            return {name: TensorHeader(file, tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()}
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged: {error}") from None


def read_headers(folder: Path) -> dict[str, TensorHeader]:
    """Of the files in the index, or of all if there is none."""
    index = folder / "model.safetensors.index.json"
    weight_map = read_json(index).get("weight_map", {}) if index.exists() else {}
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ValueError(f"{index} does not map tensors to files")
    files = [folder / name for name in set(weight_map.values())] or folder.glob("*.safetensors")
    tensors: dict[str, TensorHeader] = {}
    for file in sorted(files):
        tensors |= _read_file_headers(file)
    if not tensors:
        raise ValueError(f"{folder} has no .safetensors files (--load-format dummy runs without)")
    return tensors


def _read_unindexed(
    folder: Path, indexed: dict[str, TensorHeader], config: ModelConfig
) -> tuple[dict[str, TensorHeader], list[str]]:
    """Tensors that the index lacks, from files beside it, and notices. Quantizers leave `mtp.safetensors` so."""
    missing = config.tensors.keys() - indexed.keys()
    tensors: dict[str, TensorHeader] = {}
    notices = []
    for file in sorted(set(folder.glob("*.safetensors")) - {header.file for header in indexed.values()}):
        try:
            found = _read_file_headers(file)
        except (ValueError, OSError) as error:  # it may be no part of the model
            notices.append(f"skipped a file that is not in the index: {error}")
            continue
        wanted = missing & found.keys()
        if twice := wanted & tensors.keys():
            raise ValueError(f"{min(twice)} is in both {tensors[min(twice)].file} and {file}, and not in the index")
        if wanted:
            notices.append(f"{file.name} is not in the index, but has tensors that the index lacks, so it is loaded")
            tensors = found | tensors
    return tensors, notices


def find_tensors(model: str, config: ModelConfig) -> tuple[dict[str, TensorHeader], list[str]]:
    """With notices."""
    folder = fetch(model, *WEIGHT_FILES)
    indexed = read_headers(folder)
    unindexed, notices = _read_unindexed(folder, indexed, config)
    return unindexed | indexed, notices


def scale_name(weight: str, headers: dict[str, TensorHeader] | None) -> str:
    """The tensor with a quantized weight's block scales, as DeepSeek-V3, compressed-tensors or DeepSeek-V4 names it."""
    names = [weight + SCALE_SUFFIX, f"{weight}_scale", f"{weight.removesuffix('weight')}scale"]
    return next((name for name in names if headers and name in headers), names[0])


def scale_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(cdiv(size, FP8_BLOCK) for size in shape)


def check_headers(
    model: str, config: ModelConfig, headers: dict[str, TensorHeader]
) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the FP8 and the FP4 weights. Each tensor's own type says so: configs' skip lists are unreliable."""

    def check(name: str, shape: tuple[int, ...], source: str, dtypes: tuple[str, ...]) -> None:
        if name not in headers:
            raise ValueError(f"{model} lacks the tensor {name}")
        if headers[name].shape != shape:
            raise ValueError(f"{model}: {name} is {list(headers[name].shape)}, but {source} {list(shape)}")
        if headers[name].dtype not in dtypes:
            raise ValueError(f"{model}: {name} is stored as {headers[name].dtype}, which is not supported")

    def check_scales(name: str, shape: tuple[int, ...], blocks: str, dtypes: tuple[str, ...]) -> None:
        if scale_name(name, headers) not in headers:
            raise ValueError(f"{model} lacks the tensor with the scales of {name}, such as {name}{SCALE_SUFFIX}")
        check(scale_name(name, headers), shape, f"blocks of {blocks} make it", dtypes)

    fp8_weights, fp4_weights = set(), set()
    for name, tensor in config.tensors.items():
        shape, stored = tensor.shape, headers[name].dtype if name in headers else None
        if tensor.ids_below:
            check(name, shape, "its config says", ("I64", "I32"))
        elif tensor.may_be_fp4 and stored in _FP4_PAIRS and shape[1] % FP4_BLOCK == 0:
            check(name, (shape[0], shape[1] // 2), "its config and MXFP4 make it", _FP4_PAIRS)
            check_scales(name, (shape[0], shape[1] // FP4_BLOCK), f"1 x {FP4_BLOCK}", (_E8M0,))
            fp4_weights.add(name)
        elif len(shape) == 2 and stored == _FP8:
            check(name, shape, "its config says", (_FP8,))
            check_scales(name, scale_shape(shape), f"{FP8_BLOCK} x {FP8_BLOCK}", (*_FLOATS, _E8M0))
            fp8_weights.add(name)
        else:
            check(name, shape, "its config says", _FLOATS)
    return frozenset(fp8_weights), frozenset(fp4_weights)


def open_checkpoint(model: str, dummy: bool = False) -> Checkpoint:
    folder = fetch(model, "config.json", *TEXT_FILES)
    raw = read_json(folder / "config.json")
    try:  # before any weights are downloaded
        config = parse_config(raw)
        is_fp8 = check_quantization(raw.get("quantization_config"))
        read_if_there = cache(lambda name: read_json(folder / name) if (folder / name).exists() else {})
        eos_token_ids = read_eos_token_ids(read_if_there, config.vocab_size)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{model}: {error}") from None
    if dummy:
        fp8_weights = frozenset(name for name, tensor in config.tensors.items() if is_fp8 and tensor.usually_fp8)
        is_fp4 = is_fp8 and (raw | raw["quantization_config"]).get("expert_dtype") == "fp4"
        fp4_weights = frozenset(name for name, tensor in config.tensors.items() if is_fp4 and tensor.may_be_fp4)
        return Checkpoint(folder, config, None, eos_token_ids, fp8_weights - fp4_weights, fp4_weights)
    headers, notices = find_tensors(model, config)
    config = parse_config(raw, headers.keys())
    config = replace(config, notices=(*config.notices, *notices))
    return Checkpoint(folder, config, headers, eos_token_ids, *check_headers(model, config, headers))
