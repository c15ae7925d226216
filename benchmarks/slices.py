"""Slices: a few layers of a family at its real attention widths, with random weights, and the work of a token."""

import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save_file

from benchmarks import v4_slice
from benchmarks.limits import BFLOAT16_WEIGHT_BYTES, Work
from kvbaton.engine.checkpoint.checkpoint import TEXT_FILES, read_text_files, write_text_files
from kvbaton.engine.checkpoint.format_readers import dummy_tensor
from kvbaton.engine.checkpoint.hub import fetch
from kvbaton.engine.models.registry import parse_config
from kvbaton.kernels.cpu.index import screens
from kvbaton.tools.convert.default_source import REVISION, SOURCE

_CACHE_ITEM_BYTES = 2


def mla_work(config: Any, context: int, sizes: dict[str, int] | None = None) -> Work:
    """Attention is counted in the absorbed form, which the kernels run. `sizes` counts each tensor's weights."""
    sizes = sizes or {name: math.prod(shape) for name, shape in config.tensor_shapes.items()}
    keys = min(context, config.dense_context or context)
    key_width = config.kv_lora_rank + config.qk_rope_head_dim
    scored_width = key_width if config.qk_nope_head_dim else config.qk_rope_head_dim
    products = keys * config.num_attention_heads * (scored_width + config.kv_lora_rank)
    index_products, cached = 0, keys * key_width
    if keys < context:
        scoring = context * config.index_n_heads * config.index_head_dim
        index_products = scoring if screens(config.index_n_heads) else 0
        products += scoring - index_products
        cached += context * config.index_head_dim
    layers, weights = config.num_hidden_layers, _mla_layer_weights(config, sizes, selects=keys < context)
    head = config.vocab_size * config.hidden_size  # only decoding needs it, and that is bound by memory
    num_bytes = _CACHE_ITEM_BYTES * cached * layers + BFLOAT16_WEIGHT_BYTES * (weights + head)
    return Work(2 * (products * layers + weights), 2 * index_products * layers, num_bytes)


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

    @property
    def config(self) -> Any:
        return parse_config(json.loads((self.folder / "config.json").read_text()))

    def write(self, folder: Path) -> None:
        """As a checkpoint that other servers can load: seeded random weights, and SmolLM2's tokenizer."""
        folder.mkdir(parents=True, exist_ok=True)
        self.write_weights(self.config, folder)
        shutil.copyfile(self.folder / "config.json", folder / "config.json")
        write_text_files(folder, read_text_files(fetch(f"{SOURCE}@{REVISION}", *TEXT_FILES)))


# By the name of the part that measures it. Each has a `--peer-NAME` and a `--write-NAME`.
SLICES = {
    "slice": Slice(Path(__file__).with_name("v32-slice"), mla_work, depths=(0, 8192, 24576)),
    "mla-slice": Slice(Path(__file__).with_name("mla-slice"), mla_work),
    "v4-slice": Slice(v4_slice.FOLDER, v4_slice.work, v4_slice.write_weights),
}
