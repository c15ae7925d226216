"""Everything about a worker that can be settled, or refused, before it loads a weight. Imports no torch."""

import ctypes
import math
import os
import re
from dataclasses import replace
from pathlib import Path

from kvbaton.engine.cache.layout import FP8_BLOCK, ITEM_BYTES, Layout
from kvbaton.engine.models.checkpoint import Checkpoint, open_checkpoint
from kvbaton.engine.models.hub_config import tensor_shapes
from kvbaton.engine.options import EngineOptions

_DEFAULT_POOL_TOKENS = 32768
_DEFAULT_MEMORY_SHARE = 0.8
_SPLIT = re.compile(r"embed_tokens|lm_head|\.(q_b|kv_b|o|gate|up|down)_proj\.")


def cores() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = _cgroup("cpu.max")
    return count if limit is None else max(1, min(count, limit[0] // limit[1]))


def free_host_memory() -> int:
    import psutil

    return int(min([psutil.virtual_memory().available, *(_cgroup("memory.max") or [])]))


def gpus() -> dict[str, int]:
    """The memory of each GPU that this process may use, by its name in CUDA_VISIBLE_DEVICES. Takes none of it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise ValueError("--device cuda needs an NVIDIA GPU, and this host has no driver (libcuda.so.1)") from None
    count, device, size = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    if (error := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) or not count.value:
        raise ValueError(f"--device cuda needs an NVIDIA GPU, and the driver shows none (CUDA error {error})")
    visible, found = os.environ.get("CUDA_VISIBLE_DEVICES"), {}
    for index in range(count.value):
        error = driver.cuDeviceGet(ctypes.byref(device), index) or driver.cuDeviceTotalMem_v2(
            ctypes.byref(size), device
        )
        if error:
            raise ValueError(f"the driver does not give the memory of GPU {index} (CUDA error {error})")
        found[visible.split(",")[index].strip() if visible else str(index)] = size.value
    return found


def _choose_backend(options: EngineOptions) -> str:
    backend, interpreted = options.kernel_backend, os.environ.get("TRITON_INTERPRET") == "1"
    if options.device == "cpu":
        if backend == "triton" and not interpreted:
            raise ValueError("--kernel-backend triton needs --device cuda, or TRITON_INTERPRET=1 to run on the CPU")
        return "cpu" if backend == "auto" else backend
    if backend not in ("auto", "triton"):
        raise ValueError(f"--kernel-backend {backend} runs only on --device cpu")
    if interpreted:
        raise ValueError("TRITON_INTERPRET=1 runs only on --device cpu")
    gpus()
    return "triton"


def _cgroup(name: str) -> list[int] | None:
    path = Path("/sys/fs/cgroup") / name
    words = path.read_text().split() if path.exists() else ["max"]
    return None if "max" in words else [int(word) for word in words]


class Blueprint:
    def __init__(self, options: EngineOptions) -> None:
        if options.model_path is None:
            raise ValueError("--model-path is missing")
        self.options, self.backend = options, _choose_backend(options)
        self.checkpoints = {"target": open_checkpoint(options.model_path, options.load_format == "dummy")}
        self.config = self.checkpoints["target"].config
        self.algorithm = self._choose_drafter()
        self.dtype = self.config.dtype if options.dtype == "auto" else options.dtype
        self.cache_dtype = self.dtype if options.kv_cache_dtype == "auto" else options.kv_cache_dtype
        self.context = options.context_length or self.config.max_position_embeddings
        if self.context > self.config.max_position_embeddings:
            limit = self.config.max_position_embeddings
            raise ValueError(f"--context-length {self.context} is past the model's limit of {limit}")
        configs = {owner: checkpoint.config for owner, checkpoint in self.checkpoints.items()}
        self.layout = Layout(configs, self.cache_dtype, options.page_size)
        self.slices, self.local_ranks = self._choose_slices(), max(1, options.tp_size // options.nnodes)
        self.weight_bytes = sum(  # on each rank
            self._weight_bytes(checkpoint, options.tp_size if owner == "target" else 1)
            for owner, checkpoint in self.checkpoints.items()
        )

    def _choose_slices(self) -> int:
        c, size, slices = self.config, self.options.tp_size, self.options.tp_slices or self.options.tp_size
        widths = [c.num_attention_heads, c.intermediate_size * (not all(c.has_experts))]
        widths += [c.n_routed_experts, c.moe_intermediate_size * c.n_shared_experts] * any(c.has_experts)
        valid = [degree for degree in range(1, c.num_attention_heads + 1) if math.gcd(*widths) % degree == 0]
        for name, value in (("--tp-size", size), ("--tp-slices", slices)):
            if value not in valid:
                raise ValueError(f"{name} {value} does not divide this model; these do: {', '.join(map(str, valid))}")
        if slices % size:
            raise ValueError(f"--tp-slices {slices} is not a multiple of --tp-size {size}")
        return slices

    def _weight_bytes(self, checkpoint: Checkpoint, ranks: int) -> int:
        total = 0.0
        for name, shape in tensor_shapes(checkpoint.config).items():
            fp8 = name in checkpoint.fp8 and "kv_b_proj" not in name  # which is absorbed, and so widened
            size = 1 if self.options.quantization else 1 + 4 / FP8_BLOCK if fp8 else ITEM_BYTES[self.dtype]
            total += math.prod(shape) * size / (ranks if _SPLIT.search(name) else 1)
        return int(total)

    def _choose_drafter(self) -> str:
        algorithm, path = self.options.speculative_algorithm, self.options.speculative_draft_model_path
        if algorithm == "auto":
            algorithm = "standalone" if path else "mtp" if self.config.mtp else "none"
        if algorithm == "mtp" and not self.config.mtp:
            raise ValueError(f"--speculative-algorithm is mtp, but {self.options.model_path} has no MTP layer")
        if (algorithm == "standalone") != bool(path):
            raise ValueError("--speculative-algorithm standalone and --speculative-draft-model-path go together")
        if path:
            draft = open_checkpoint(path, self.options.load_format == "dummy")
            config, layers = draft.config, draft.config.num_hidden_layers
            if config.vocab_size != self.config.vocab_size:
                raise ValueError(f"the draft model's vocab_size is {config.vocab_size}, not {self.config.vocab_size}")
            config = replace(config, has_indexer=config.has_indexer[:layers], has_experts=config.has_experts[:layers])
            self.checkpoints["draft"] = replace(draft, config=config)
        return algorithm

    def pool_pages(self, free_bytes: int) -> int:
        """How many pages to allocate, out of memory that the weights have yet to be taken from."""
        options, page_bytes = self.options, self.layout.page_bytes
        if options.max_total_tokens:
            share = options.mem_fraction_static or 1.0
            wanted = least = -(-options.max_total_tokens // options.page_size)
        else:
            share = options.mem_fraction_static or _DEFAULT_MEMORY_SHARE
            tokens = max(_DEFAULT_POOL_TOKENS, self.context)
            fill = options.mem_fraction_static or options.device == "cuda"
            wanted, least = free_bytes if fill else -(-tokens // options.page_size), 2
        fitting = int(free_bytes * share - self.weight_bytes) // page_bytes
        if fitting < least:
            raise ValueError(
                f"the pool does not fit: {least * options.page_size} tokens take {least * page_bytes / 1e9:.3g} GB "
                f"and the weights {self.weight_bytes / 1e9:.3g} GB, of {free_bytes * share / 1e9:.3g} GB for a worker "
                "(see --max-total-tokens and --mem-fraction-static)"
            )
        return min(wanted, fitting)
