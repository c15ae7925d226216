"""Slices: a few layers of a family at its real attention widths, with random weights, and the work of a token."""

import json
import math
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save_file

from benchmarks import v4_slice
from benchmarks.limits import BFLOAT16_WEIGHT_BYTES, CACHE_ITEM_BYTES, Work
from kvbaton.engine.checkpoint.checkpoint import TEXT_FILES, read_text_files, write_text_files
from kvbaton.engine.checkpoint.format_readers import dummy_tensor
from kvbaton.engine.checkpoint.gguf.ggml_types import GGML_TYPES
from kvbaton.engine.checkpoint.gguf.header import read_header
from kvbaton.engine.checkpoint.hub import fetch
from kvbaton.engine.models.registry import parse_config
from kvbaton.kernels.cpu.index import screens
from kvbaton.tools.convert.default_source import REVISION, SOURCE


def mla_work(config: Any, context: int, sizes: dict[str, int] | None = None) -> Work:
    """Attention is counted in the absorbed form, which the kernels run. `sizes` counts each tensor's weights.

    A recurrent layer counts only for its weights, which can only lower a share of the limit.
    """
    sizes = sizes or {name: math.prod(shape) for name, shape in config.tensor_shapes.items()}
    keys = min(context, config.dense_context or context)
    key_width = config.kv_lora_rank + config.qk_rope_head_dim
    scored_width = key_width if config.qk_nope_head_dim else config.qk_rope_head_dim
    products = keys * config.num_attention_heads * (scored_width + config.kv_lora_rank)
    index_products, cached = 0, keys * key_width
    if keys < context:
        index_keys = context // getattr(config, "index_kpool", 1)
        scoring = index_keys * config.index_n_heads * config.index_head_dim
        index_products = scoring if screens(config.index_n_heads) else 0
        products += scoring - index_products
        cached += index_keys * config.index_head_dim
    layers = config.num_hidden_layers - sum(getattr(config, "is_recurrent", ()))
    weights = _mla_layer_weights(config, sizes, selects=keys < context)
    head = config.vocab_size * config.hidden_size  # only decoding needs it, and that is bound by memory
    return Work(
        flops=2 * (products * layers + weights),
        screening_flops=2 * index_products * layers,
        weight_bytes=BFLOAT16_WEIGHT_BYTES * (weights + head),
        cache_bytes=CACHE_ITEM_BYTES * cached * layers,
    )


def int8_work(config: Any, context: int, streams: int = 1) -> Work:
    """The model has no experts, so the streams of a step share all of its weights."""
    work = mla_work(config, context)
    return work.with_int8_cache(work.weight_bytes / BFLOAT16_WEIGHT_BYTES / streams)


def gguf_work(config: Any, file: Path, context: int, streams: int = 1) -> Work:
    """A step reads the weights as the file has them, but for the embedding, the MTP layer and idle experts.

    Each of its streams is taken to choose its experts at random.
    """
    idle_share = (1 - config.num_experts_per_tok / config.n_routed_experts) ** streams
    with file.open("rb") as stream:
        tensors = read_header(iter(partial(stream.read, 1 << 20), b"")).tensors
    weight_bytes = 0.0
    for name, tensor in tensors.items():
        if not name.startswith(("token_embd.", f"blk.{config.num_hidden_layers}.")):
            share = 1 - idle_share if "_exps." in name else 1
            weight_bytes += share * GGML_TYPES[tensor.type_id].bytes_of(math.prod(tensor.shape))
    return mla_work(config, context).with_int8_cache(weight_bytes / streams)


def _mla_layer_weights(config: Any, sizes: dict[str, int], selects: bool) -> float:
    """How many a token meets. Without drafts, the MTP layer only stores its keys."""
    mtp_prefix = f"model.layers.{config.num_hidden_layers}."
    total = 0.0
    for name, size in sizes.items():
        module = name.split(".")[-2]
        only_drafts = name.startswith(mtp_prefix) and module not in ("eh_proj", "q_a_proj", "kv_a_proj_with_mqa", "wk")
        only_selects = module in ("wq_b", "weights_proj")
        if name.startswith("model.layers.") and not only_drafts and (selects or not only_selects):
            total += size * (config.num_experts_per_tok / config.n_routed_experts if ".experts." in name else 1)
    return total


def _write_weights(config: Any, folder: Path) -> None:
    tensors = {name: dummy_tensor(name, shape) for name, shape in config.tensor_shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


class Slice(NamedTuple):
    folder: Path  # has its config.json
    work: Callable[[Any, int], Work]  # from its config, at a length of context
    write_weights: Callable[[Any, Path], None] = _write_weights
    depths: tuple[int, ...] = (0, 8192)
    renamed_tokens: tuple[tuple[bytes, bytes], ...] = ()

    @property
    def config(self) -> Any:
        return parse_config(json.loads((self.folder / "config.json").read_text()))

    def write(self, folder: Path) -> None:
        """As a checkpoint that other servers can load: seeded random weights, and SmolLM2's tokenizer."""
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.folder / "config.json", folder / "config.json")
        self.write_weights(self.config, folder)
        text_files = read_text_files(fetch(f"{SOURCE}@{REVISION}", *TEXT_FILES))
        for old, new in self.renamed_tokens:
            text_files = {name: content.replace(old, new) for name, content in text_files.items()}
        write_text_files(folder, text_files)


# By the name of the part that measures it. Each has a `--peer-NAME` and a `--write-NAME`.
SLICES = {
    "slice": Slice(Path(__file__).with_name("v32-slice"), mla_work, depths=(0, 8192, 24576)),
    "mla-slice": Slice(Path(__file__).with_name("mla-slice"), mla_work),
    "v4-slice": Slice(Path(__file__).with_name("v4-slice"), v4_slice.work, v4_slice.write_weights),
    "v41-slice": Slice(
        Path(__file__).with_name("v41-slice"), partial(v4_slice.work, widens_fp8=True), v4_slice.write_weights
    ),
}
# llama.cpp's converter wants these of a GLM model. Each takes the place of a token that the slices never use.
_GLM_TOKENS = ((b"<repo_name>", b"[gMASK]"), (b"<reponame>", b"<|user|>"), (b"<file_sep>", b"<|observation|>"))
# These are served from a Q4_K_M file, which the peer reads too. Each has a `--gguf-NAME` besides.
GGUF_SLICES = {
    "q4-moe": Slice(Path(__file__).with_name("moe-slice"), mla_work),
    # This is the sparse slice under GLM-5's name, the only one by which ik_llama.cpp runs it sparsely.
    "q4-sparse": Slice(Path(__file__).with_name("glm-slice"), mla_work, renamed_tokens=_GLM_TOKENS),
    "q4-glm-flash": Slice(Path(__file__).with_name("glm-flash-slice"), mla_work, renamed_tokens=_GLM_TOKENS),
}
