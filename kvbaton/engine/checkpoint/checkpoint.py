"""Finds a checkpoint and checks it against its config, from the file headers alone. Imports no torch."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar

from kvbaton.engine.checkpoint import hub
from kvbaton.engine.checkpoint.block_formats import companion_names, find_block_format
from kvbaton.engine.checkpoint.eos import read_eos_token_ids
from kvbaton.engine.checkpoint.formats import (
    FLOAT,
    FP8,
    FP8_32,
    FP8_ROWS,
    IDS,
    HeaderChecker,
    WeightFormat,
    scale_spellings,
)
from kvbaton.engine.checkpoint.gguf.container import GgufModel
from kvbaton.engine.checkpoint.gguf.files import find_gguf
from kvbaton.engine.checkpoint.gguf.formats import find_gguf_format
from kvbaton.engine.checkpoint.quantization_config import MODELOPT_FILE, read_scheme
from kvbaton.engine.checkpoint.scheme import Scheme
from kvbaton.engine.checkpoint.tensor_source import SafetensorsFiles, TensorSource
from kvbaton.engine.checkpoint.tensor_spec import Split, TensorSpec
from kvbaton.engine.checkpoint.text_model import text_config
from kvbaton.engine.checkpoint.weight_files import (
    Headers,
    fetch_weight_files,
    read_headers,
    read_json,
    take_from_others,
)
from kvbaton.refusals import InputError

TIKTOKEN_FILE = "tiktoken.model"
# The files that turn text into tokens. The Python files are parsed as data, and never run.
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
    "encoding/encoding.py",
    "encoding_k3.py",
)
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_FILES = (_ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")


class CheckpointConfig(Protocol):
    """What this package needs to know of a model's config. `ModelConfig` documents each member."""

    @property
    def tensors(self) -> dict[str, TensorSpec]: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def num_hidden_layers(self) -> int: ...

    @property
    def n_routed_experts(self) -> int: ...

    def without_mtp(self) -> Self: ...

    def stored_as(self, tensor_names: Collection[str]) -> Self: ...

    def with_tokenizer(self, text_files: Callable[[], dict[str, bytes]]) -> Self: ...

    def fingerprint_values(self) -> dict[str, Any]: ...


Config_co = TypeVar("Config_co", bound=CheckpointConfig, covariant=True)
Config = TypeVar("Config", bound=CheckpointConfig)


class ParseConfig(Protocol[Config_co]):
    def __call__(self, raw: dict[str, Any], tensor_names: Collection[str] | None = None) -> Config_co:
        """Parses a `config.json`. The tensors' names tell whether the checkpoint has its optional layers."""


class Container(Protocol):
    """The files of a checkpoint, whatever their kind. Only the methods named `fetch_` download weights."""

    @property
    def path(self) -> str:
        """Returns the folder, the file or the pinned hub id that opens this container again."""

    @property
    def raw_config(self) -> dict[str, Any]:
        """Returns the model's `config.json`."""

    @property
    def scheme(self) -> Scheme:
        """Returns what the configs say about quantization. Raises InputError if that cannot be served."""

    @property
    def listed_headers(self) -> Headers | None:
        """Returns the tensors' headers if they are known without the weights, and otherwise None."""

    def eos_token_ids(self, vocab_size: int) -> tuple[int, ...]: ...

    def text_files(self) -> dict[str, bytes]:
        """Returns the content of those of `TEXT_FILES` that the model has."""

    def fetch_tensors(self, config: CheckpointConfig) -> tuple[TensorSource, tuple[str, ...]]:
        """Returns the tensors under their names in the config, and notices about the files."""

    def fetch_files(self) -> dict[str, Path]:
        """Returns every file of the model, by the name that it must have in a copy."""


@dataclass(frozen=True)
class Checkpoint(Generic[Config_co]):
    """A checkpoint whose headers agree with its config. None of its tensors has been read yet."""

    container: Container
    config: Config_co
    parse_config: ParseConfig[Config_co]  # made `config`, and will parse the config of any update
    source: TensorSource  # a tensor that the source lacks is a dummy: random, and seeded by its name
    formats: dict[str, WeightFormat]  # has each of `config.tensors`
    eos_token_ids: tuple[int, ...]
    file_notices: tuple[str, ...] = ()  # about weight files that were left out, or only partly read
    must_be_finite: bool = False  # an update with NaN or infinity is refused, so that it cannot replace good weights
    repeats_dummies: bool = False  # all layers and experts have the same dummy matrices, which is far quicker

    @property
    def path(self) -> str:
        return self.container.path

    @property
    def folder(self) -> Path:
        return hub.fetch(self.path, "config.json")

    @property
    def headers(self) -> Headers:
        return self.source.headers

    def text_files(self) -> dict[str, bytes]:
        return self.container.text_files()

    def tensor_names(self, weight: str) -> list[str]:
        """Returns the names of the tensors that store a weight: its values, and then any scales."""
        return self.formats[weight].tensor_names(weight, self.headers)

    def check_experts_stored_alike(self) -> None:
        """Refuses expert parallelism if a layer's experts differ in format.

        A stack of mixed formats is dequantized, so an expert's bits would depend on which others its rank has.
        """
        first_formats: dict[str, WeightFormat] = {}
        for name, spec in self.config.tensors.items():
            if spec.expert is None:
                continue
            prefix, _, module = name.removesuffix(".weight").rpartition(f".{spec.expert}.")
            every_expert = f"{prefix}.*.{module}"
            first_format = first_formats.setdefault(every_expert, self.formats[name])
            if self.formats[name] != first_format:
                raise InputError(f"--dp-size must be 1, since only some of {every_expert} are quantized")


def read_text_files(folder: Path) -> dict[str, bytes]:
    """Returns the content of each of `TEXT_FILES` that the folder has."""
    return {name: (folder / name).read_bytes() for name in TEXT_FILES if (folder / name).exists()}


def write_text_files(folder: Path, files: dict[str, bytes]) -> None:
    """Writes only names that are in `TEXT_FILES`, since `files` may have come from another process."""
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
    return folder, read_json(folder / "config.json")


def draft_weight_names(config: CheckpointConfig) -> set[str]:
    """Returns the names of the MTP layer's tensors, without those of their scales."""
    return config.tensors.keys() - config.without_mtp().tensors.keys()


class SafetensorsFolder:
    """The `Container` of a folder or a pinned hub id that has `config.json` and safetensors files."""

    listed_headers = None

    def __init__(self, path: str) -> None:
        self.path = path

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        raw = self._saved_config
        if raw.get("dtype", raw.get("torch_dtype")) == "float16" and self.scheme.has_block_formats:
            # AWQ's and GPTQ's tools write this type, which would be widened to float32.
            return raw | {"dtype": "bfloat16"}
        return raw

    @cached_property
    def scheme(self) -> Scheme:
        modelopt_file = self._folder / MODELOPT_FILE
        return read_scheme(self._saved_config, read_json(modelopt_file) if modelopt_file.exists() else None)

    @cached_property
    def _saved_config(self) -> dict[str, Any]:
        return text_config(fetch_config(self.path)[1])

    @cached_property
    def _folder(self) -> Path:
        return hub.fetch(self.path, "config.json", MODELOPT_FILE, *TEXT_FILES)

    def eos_token_ids(self, vocab_size: int) -> tuple[int, ...]:
        @cache
        def read_if_there(name: str) -> dict[str, Any]:
            return read_json(self._folder / name) if (self._folder / name).exists() else {}

        return read_eos_token_ids(read_if_there, vocab_size)

    def text_files(self) -> dict[str, bytes]:
        return read_text_files(self._folder)

    def fetch_tensors(self, config: CheckpointConfig) -> tuple[TensorSource, tuple[str, ...]]:
        """Returns the tensors that transformers would load, and notices about the folder's other weight files.

        Quantizers leave the MTP layer in a file that the index does not list, so that layer may come from any file.
        """
        files = fetch_weight_files(self.path)
        headers = read_headers(files)
        lacking = draft_weight_names(config) - headers.keys()
        scales = {scale for name in lacking for scale in (*scale_spellings(name), *companion_names(name))}
        draft_headers, notices = take_from_others(files, lacking | scales)
        return SafetensorsFiles(self.scheme.annotate(headers | draft_headers)), tuple(notices)

    def fetch_files(self) -> dict[str, Path]:
        folder, _ = fetch_config(self.path)
        weights = fetch_weight_files(self.path)
        candidates = [folder / name for name in ("config.json", MODELOPT_FILE, *TEXT_FILES)]
        if weights.index_file:
            candidates.append(weights.index_file)
        candidates += weights.chosen + weights.others
        files = [file for file in candidates if file.is_file()]
        for file in files:
            if not file.is_relative_to(folder) or ".." in file.relative_to(folder).parts:
                raise InputError(f"cannot copy {folder}, because its index names {file}, which is outside it")
        return {str(file.relative_to(folder)): file for file in files}


def open_container(model: str) -> Container:
    model = hub.pin(model)
    listing = find_gguf(model)
    return GgufModel(model, listing) if listing else SafetensorsFolder(model)


def find_formats(model: str, config: CheckpointConfig, headers: Headers) -> dict[str, WeightFormat]:
    """Returns each tensor's format, and refuses a tensor that is missing or has the wrong shape.

    Only a tensor's own header tells its format, because the skip lists in configs are unreliable.
    """
    checker = HeaderChecker(model, headers)
    formats = {}
    for name, spec in config.tensors.items():
        formats[name] = _recognize_format(name, spec, headers)
        has_other_shape = name in headers and headers[name].shape in spec.other_shapes
        formats[name].check(name, headers[name].shape if has_other_shape else spec.shape, checker)
    return formats


def _recognize_format(name: str, spec: TensorSpec, headers: Headers) -> WeightFormat:
    if spec.ids_below:
        return IDS
    if spec.split is Split.MAPPED:
        usual = FP8_ROWS if FP8_ROWS.recognizes(name, spec.shape, headers) else FLOAT
        return find_gguf_format(name, spec.shape, headers) or usual
    if block_format := find_gguf_format(name, spec.shape, headers) or find_block_format(name, spec.shape, headers):
        return block_format
    for candidate in (FP8_32, spec.quantized_as, FP8):
        if candidate.recognizes(name, spec.shape, headers):
            return candidate
    return FLOAT  # its check refuses any other dtype


def dummy_formats(config: CheckpointConfig) -> dict[str, WeightFormat]:
    """Returns the formats of dummy weights that are not quantized."""
    return Scheme().expected_formats(config.tensors)


def open_checkpoint(model: str, parse_config: ParseConfig[Config], dummy: bool = False) -> Checkpoint[Config]:
    """Opens a folder, a GGUF file or a hub id, whose files it downloads. With `dummy`, it needs no weights."""
    container = open_container(model)
    raw = container.raw_config
    listed = container.listed_headers
    try:  # before any weights are downloaded
        config = parse_config(raw, listed and listed.keys())
        scheme = container.scheme
        eos_token_ids = container.eos_token_ids(config.vocab_size)
    except (ValueError, TypeError) as error:
        raise InputError(f"{container.path}: {error}") from None
    formats = find_formats(container.path, config, listed) if listed else {}
    source: TensorSource = SafetensorsFiles({})
    notices: tuple[str, ...] = ()
    if not dummy:
        source, notices = container.fetch_tensors(config)
    if dummy and not listed:
        formats = scheme.expected_formats(config.tensors)
    elif not listed:
        config = parse_config(raw, source.headers.keys())
        formats = find_formats(container.path, config, source.headers)
    if not dummy:
        config = config.with_tokenizer(container.text_files)
    return Checkpoint(
        container=container,
        config=config,
        parse_config=parse_config,
        source=source,
        formats=formats,
        eos_token_ids=eos_token_ids,
        file_notices=notices,
    )
