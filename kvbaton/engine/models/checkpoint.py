"""Finds a checkpoint and checks it against its config, from the file headers alone. Imports no torch."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from kvbaton.engine.cache.layout import FP8_BLOCK
from kvbaton.engine.models.hub_config import ModelConfig, parse_config, tensor_shapes

TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)
_FLOATS = ("F32", "BF16", "F16")
_USUALLY_FP8 = re.compile(r".*\.((q_a|q_b|kv_b|o|gate|up|down)_proj|kv_a_proj_with_mqa|wq_b|wk)\.weight")


class Stored(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    tensors: dict[str, Stored] | None  # None: seeded random weights
    eos_token_ids: tuple[int, ...]
    fp8: frozenset[str]  # the weights that are e4m3, each with a `weight_scale_inv` beside it


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} is not a JSON object")
    return content


def fetch(model: str, *patterns: str) -> Path:
    """A folder as it is, or those files of a hub id."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
        raise ValueError(f"{model} is neither a folder nor a hub id (owner/name)")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's client has no common base for its errors
        raise ValueError(f"{model} is not a folder, and the hub did not serve it: {error}") from None


def list_tensors(folder: Path) -> dict[str, Stored]:
    index = folder / "model.safetensors.index.json"
    names = set(read_json(index).get("weight_map", {}).values()) if index.exists() else set()
    tensors = {}
    for file in sorted(folder / name for name in names) or sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(file, "numpy") as opened:
                for name in opened.keys():  # noqa: SIM118
                    header = opened.get_slice(name)
                    tensors[name] = Stored(file, tuple(header.get_shape()), header.get_dtype())
        except SafetensorError as error:
            raise ValueError(f"{file} is damaged: {error}") from None
    if not tensors:
        raise ValueError(f"{folder} has no .safetensors files (--load-format dummy runs without)")
    return tensors


def scale_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // FP8_BLOCK) for size in shape)


def _check_tensors(model: str, config: ModelConfig, tensors: dict[str, Stored]) -> frozenset[str]:
    """Returns the FP8 weights. Each tensor's own type says so, because configs' skip lists are unreliable."""
    shapes = tensor_shapes(config)
    fp8 = {
        name for name in shapes.keys() & tensors.keys() if tensors[name].dtype == "F8_E4M3" and len(shapes[name]) == 2
    }
    for name, shape in (shapes | {f"{name}_scale_inv": scale_shape(shapes[name]) for name in sorted(fp8)}).items():
        if name not in tensors:
            raise ValueError(f"{model} lacks the tensor {name}")
        if tensors[name].shape != shape:
            source = "its config says" if name in shapes else f"blocks of {FP8_BLOCK} x {FP8_BLOCK} make it"
            raise ValueError(f"{model}: {name} is {list(tensors[name].shape)}, but {source} {list(shape)}")
        if tensors[name].dtype not in _FLOATS and name not in fp8:
            raise ValueError(f"{model}: {name} is stored as {tensors[name].dtype}, which is not supported")
    return frozenset(fp8)


def open_checkpoint(model: str, dummy: bool = False) -> Checkpoint:
    folder = fetch(model, "config.json", *TEXT_FILES)
    raw = read_json(folder / "config.json")
    try:
        config = parse_config(raw)  # before any weights are downloaded
    except (ValueError, TypeError) as error:
        raise ValueError(f"{model}: {error}") from None
    tensors, fp8 = None, frozenset[str]()
    if not dummy:
        tensors = list_tensors(fetch(model, "*.safetensors", "*.safetensors.index.json"))
        config = parse_config(
            raw, any(name.startswith(f"model.layers.{config.num_hidden_layers}.") for name in tensors)
        )
        fp8 = _check_tensors(model, config, tensors)
    elif isinstance(declared := raw.get("quantization_config"), dict) and declared.get("quant_method") == "fp8":
        fp8 = frozenset(filter(_USUALLY_FP8.fullmatch, tensor_shapes(config)))
    generation = folder / "generation_config.json"
    eos = (read_json(generation) if generation.exists() else {}).get("eos_token_id", raw.get("eos_token_id"))
    return Checkpoint(folder, config, tensors, tuple([eos] if isinstance(eos, int) else eos or ()), fp8)
