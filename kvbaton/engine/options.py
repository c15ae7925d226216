"""The engine's flags. Each field of `EngineOptions` is a flag of the command line, and a key of a config file."""

from dataclasses import dataclass, field
from typing import Any

from kvbaton.engine.distributed.parallel_sizes import ParallelSizes
from kvbaton.engine.speculative.registry import DRAFTERS
from kvbaton.refusals import InputError
from kvbaton.rounding import divisors

MAX_DRAFT_DEPTH = 32
DEFAULT_CHUNK_SIZES = {"cpu": 256, "cuda": 4096}


def flag(default: Any, group: str, text: str, **rules: Any) -> Any:
    """Declares a flag, with its section and text in `--help`.

    `rules` may have `choices`, `aliases` (other spellings of the choices), the bounds `low` and `high`, and `metavar`.
    """
    return field(default=default, metadata={"group": group, "help": text, **rules})


_DTYPES = ("auto", "float32", "bfloat16")
_DTYPE_ALIASES = {"float": "float32", "bf16": "bfloat16"}


@dataclass(frozen=True)
class EngineOptions:
    model_path: str | None = flag(None, "model", "a folder or hub id (default: SmolLM2-135M-Instruct, converted)")
    context_length: int | None = flag(None, "model", "longest prompt plus answer (default: the model's)", low=2)
    load_format: str = flag(
        "auto", "model", "dummy makes seeded random weights", choices=("auto", "dummy"), aliases={"safetensors": "auto"}
    )
    dtype: str = flag(
        "auto", "model", "how weights are stored; auto follows the checkpoint", choices=_DTYPES, aliases=_DTYPE_ALIASES
    )
    quantization: str | None = flag(None, "model", "weight-only quantization", choices=("int8",))
    revision: str | None = flag(None, "model", "the hub's branch, tag or commit (default: main)")

    device: str = flag("cpu", "compute", "where the model runs", choices=("cpu", "cuda"))
    kernel_backend: str = flag(
        "auto", "compute", "auto follows the device", choices=("auto", "cpu", "triton", "reference")
    )
    threads: int | None = flag(None, "compute", "threads per worker (default: the cores, shared out)", low=1)
    cpu_products: str = flag(
        "auto",
        "compute",
        "what matmuls multiply in, which changes the bits; auto is int8 for GGUF and 4-bit checkpoints, else float32",
        choices=(*_DTYPES, "int8"),
        aliases=_DTYPE_ALIASES,
    )

    tp_size: int = flag(1, "parallel", "ranks that divide each layer's heads among them", low=1, high=1024)
    dp_size: int = flag(1, "parallel", "groups of --tp-size ranks, each with its own requests", low=1, high=1024)
    pp_size: int = flag(1, "parallel", "pipeline stages, each of --dp-size groups", low=1, high=1024)
    enable_dp_attention: bool = flag(False, "parallel", "--tp-size counts the ranks of all the groups, as in SGLang")
    tp_slices: int | None = flag(
        None, "parallel", "the same on every worker, and a multiple of each --tp-size (default: --tp-size)", low=1
    )
    nnodes: int = flag(1, "hosts", "hosts that this worker's ranks are divided among", low=1)

    kv_cache_dtype: str = flag(
        "auto",
        "memory",
        "how pages are stored; auto is int8 with integer products, or else --dtype",
        choices=(*_DTYPES, "fp8_e4m3", "int8"),
        aliases=_DTYPE_ALIASES | {"fp8": "fp8_e4m3", "fp8_ds_mla": "fp8_e4m3"},
    )
    page_size: int | None = flag(
        None, "memory", "tokens per page (default: 16, 64 on a GPU, or 2048 for DeepSeek-V4)", low=1, high=4096
    )
    max_total_tokens: int | None = flag(None, "memory", "tokens in each worker's pool", low=2)
    mem_fraction_static: float | None = flag(
        None, "memory", "size the pool so that it and the weights take this share of free memory", low=0.001, high=1
    )
    disable_radix_cache: bool = flag(False, "memory", "reuse no pages between requests")
    enable_return_routed_experts: bool = flag(False, "memory", "keep each token's experts in its page, for trainers")
    weight_cache_dir: str | None = flag(
        None,
        "memory",
        "where CPU workers keep and share packed weights (default: KVBATON_WEIGHT_CACHE_DIR, or in the cache folder)",
    )
    weight_cache_size: float | None = flag(
        None,
        "memory",
        "gigabytes of packed weights to keep; 0 gives each worker a private copy "
        "(default: 100, or less on a small disk)",
        low=0,
    )

    chunked_prefill_size: int | None = flag(
        None, "scheduling", "prompt tokens per step (default: 256, or 4096 on a GPU)", low=1, high=65536
    )
    max_running_requests: int = flag(64, "scheduling", "requests that hold pages, per worker", low=1, high=4096)
    priority_scheduling_preemption_threshold: int = flag(
        0, "scheduling", "a request displaces only those whose priority differs by more than this", low=0
    )
    disable_priority_preemption: bool = flag(
        False, "scheduling", "an urgent request waits for room, and displaces none"
    )

    speculative_algorithm: str = flag(
        "auto",
        "speculation",
        "auto drafts from the context, and elsewhere with the checkpoint's own draft layers",
        choices=("auto", *DRAFTERS, "none"),
        aliases={"nextn": "mtp", "eagle": "mtp", "deepseek_mtp": "mtp", "draft_model": "standalone"},
    )
    no_draft_layers: bool = flag(
        False, "speculation", "leave out the checkpoint's MTP or DSpark layers, which changes the pages but no answer"
    )
    speculative_draft_model_path: str | None = flag(None, "speculation", "the smaller model, for standalone")
    speculative_num_steps: str = flag(
        "auto",
        "speculation",
        "drafts per step; auto follows measured acceptance and load",
        choices=("auto", *map(str, range(MAX_DRAFT_DEPTH + 1))),
        metavar="N|auto",
    )

    @property
    def parallel_sizes(self) -> ParallelSizes:
        tp_size = self.tp_size
        if self.enable_dp_attention:  # then --tp-size counts the ranks of all the data-parallel groups
            if tp_size % self.dp_size:
                valid = ", ".join(map(str, divisors(tp_size)))
                raise InputError(f"with --enable-dp-attention, --dp-size must divide --tp-size; these do: {valid}")
            tp_size //= self.dp_size
        return ParallelSizes(tp_size, self.dp_size, self.pp_size)
