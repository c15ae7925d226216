"""Finds a checkpoint and checks it against its config, from the file headers alone. Imports no torch."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from kvbaton.engine.checkpoint import hub
from kvbaton.engine.checkpoint.eos import read_eos_token_ids
from kvbaton.engine.checkpoint.quantization_config import MODELOPT_FILE, check_modelopt_file, check_quantization
from kvbaton.engine.checkpoint.weight_files import (
    Headers,
    fetch_weight_files,
    read_headers,
    read_json,
    take_from_others,
)
from kvbaton.engine.models.family import ModelConfig
from kvbaton.engine.models.registry import parse_config
from kvbaton.kernels.ops import FP4_BLOCK, FP8_BLOCK
from kvbaton.refusals import InputError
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
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_FILES = (_ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")
_FLOATS = ("F32", "BF16", "F16")
_FP8 = "F8_E4M3"
_FP4_PAIRS = ("I8", "U8")
_E8M0 = "F8_E8M0"  # a power of two
SCALE_SUFFIX = "_scale_inv"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    headers: Headers | None  # a tensor that has none is seeded and random
    eos_token_ids: tuple[int, ...]
    fp8_weights: frozenset[str]  # those that are e4m3, each with its scales beside it
    fp4_weights: frozenset[str]  # those that are MXFP4, likewise
    file_notices: tuple[str, ...] = ()  # about weight files that were left out, or only partly read
    must_be_finite: bool = False  # an update with NaN or infinity is refused, so that it cannot replace good weights


def read_text_files(folder: Path) -> dict[str, bytes]:
    """Those of `TEXT_FILES` that it has."""
    return {name: (folder / name).read_bytes() for name in TEXT_FILES if (folder / name).exists()}


def write_text_files(folder: Path, files: dict[str, bytes]) -> None:
    """Other names are left out, since `files` may have come from another process."""
    for name in files.keys() & TEXT_FILES:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(files[name])


def fetch_config(model: str) -> tuple[Path, dict[str, Any]]:
    """Fetches every file but the weights, and returns the folder and the content of its `config.json`."""
    folder = hub.fetch(model, "config.json", MODELOPT_FILE, _ADAPTER_CONFIG, *TEXT_FILES)
    for name in _ADAPTER_FILES:
        if (folder / name).exists():
            raise InputError(
                f"{model} has a PEFT adapter ({name}), which is not supported; "
                "merge it into the weights with merge_and_unload, and save them in a folder of their own"
            )
    if (folder / MODELOPT_FILE).exists():
        check_modelopt_file(model, read_json(folder / MODELOPT_FILE))
    return folder, read_json(folder / "config.json")


def draft_weight_names(config: ModelConfig) -> set[str]:
    """Returns the names of the MTP layer's tensors, without those of their scales."""
    return config.tensors.keys() - config.without_mtp().tensors.keys()


def find_tensors(model: str, config: ModelConfig) -> tuple[Headers, tuple[str, ...]]:
    """Returns the tensors that transformers would load, and notices about the folder's other weight files.

    Quantizers leave the MTP layer in a file that the index does not list, so that layer alone may come from any file.
    """
    files = fetch_weight_files(model)
    headers = read_headers(files)
    lacking = draft_weight_names(config) - headers.keys()
    scales = {scale for name in lacking for scale in _scale_spellings(name)}
    draft_headers, notices = take_from_others(files, lacking | scales)
    return headers | draft_headers, tuple(notices)


def _scale_spellings(weight: str) -> list[str]:
    """Returns the names that DeepSeek-V3, compressed-tensors and DeepSeek-V4 give a weight's block scales."""
    return [weight + SCALE_SUFFIX, f"{weight}_scale", f"{weight.removesuffix('weight')}scale"]


def scale_name(weight: str, headers: Headers | None) -> str:
    """Returns the name of the tensor that has a quantized weight's block scales."""
    names = _scale_spellings(weight)
    return next((name for name in names if headers and name in headers), names[0])


def scale_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(cdiv(size, FP8_BLOCK) for size in shape)


def check_headers(model: str, config: ModelConfig, headers: Headers) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the FP8 and the FP4 weights. Each tensor's own type says so: configs' skip lists are unreliable."""

    def check(name: str, shape: tuple[int, ...], source: str, dtypes: tuple[str, ...]) -> None:
        if name not in headers:
            raise InputError(f"{model} lacks the tensor {name}")
        if headers[name].shape != shape:
            raise InputError(f"{model}: {name} is {list(headers[name].shape)}, but {source} {list(shape)}")
        if headers[name].dtype not in dtypes:
            raise InputError(f"{model}: {name} is stored as {headers[name].dtype}, which is not supported")

    def check_scales(name: str, shape: tuple[int, ...], blocks: str, dtypes: tuple[str, ...]) -> None:
        if scale_name(name, headers) not in headers:
            raise InputError(f"{model} lacks the tensor with the scales of {name}, such as {name}{SCALE_SUFFIX}")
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
    model = hub.pin(model)
    folder, raw = fetch_config(model)
    try:  # before any weights are downloaded
        config = parse_config(raw)
        is_fp8 = check_quantization(raw.get("quantization_config"))
        read_if_there = cache(lambda name: read_json(folder / name) if (folder / name).exists() else {})
        eos_token_ids = read_eos_token_ids(read_if_there, config.vocab_size)
    except (ValueError, TypeError) as error:
        raise InputError(f"{model}: {error}") from None
    if dummy:
        fp8_weights = frozenset(name for name, tensor in config.tensors.items() if is_fp8 and tensor.usually_fp8)
        is_fp4 = is_fp8 and (raw | raw["quantization_config"]).get("expert_dtype") == "fp4"
        fp4_weights = frozenset(name for name, tensor in config.tensors.items() if is_fp4 and tensor.may_be_fp4)
        return Checkpoint(folder, config, None, eos_token_ids, fp8_weights - fp4_weights, fp4_weights)
    headers, notices = find_tensors(model, config)
    config = parse_config(raw, headers.keys())
    return Checkpoint(folder, config, headers, eos_token_ids, *check_headers(model, config, headers), notices)
