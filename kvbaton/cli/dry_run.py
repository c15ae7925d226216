"""`kvbaton worker --dry-run`: what a worker would need and hold, from its model's config alone."""

from dataclasses import replace

from kvbaton.engine.checkpoint.weight_cache.folder import CacheFolder
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.gpu_memory import NCCL_BYTES, peak_bytes
from kvbaton.engine.hardware import find_gpus, free_host_memory
from kvbaton.engine.preflight import host_weight_bytes
from kvbaton.server.options import ServerOptions


def _memory_per_rank(options: ServerOptions, config: EngineConfig) -> int:
    if options.device_memory:
        return int(options.device_memory * 1e9)
    if options.device == "cuda":
        return min(gpu.memory for gpu in find_gpus().values())
    return free_host_memory() // config.num_local_ranks


def _describe_weight_cache(folder: CacheFolder, config: EngineConfig) -> str:
    num_bytes = host_weight_bytes([config])
    if folder.could_hold(num_bytes):
        return f"{num_bytes / 1e9:.2f} GB in {folder.path}, which all such workers on a host share"
    return f"{num_bytes / 1e9:.2f} GB, which {folder.path} cannot take, so each worker has its own copy"


def _describe_peak(config: EngineConfig, num_pages: int, memory: int) -> str:
    peak = max(peak_bytes(config, stage, num_pages) for stage in config.stages)
    text = f"{peak / 1e9:.1f} GB, estimated, with the graphs and the largest step"
    needed = peak + (NCCL_BYTES if config.parallel_sizes.num_ranks > 1 else 0)
    if needed > memory:
        return f"{text}; about {(needed - memory) / 1e9:.1f} GB too much, so lower --mem-fraction-static"
    return f"{text}; {(memory - peak) / 1e9:.1f} GB to spare"


def config_without_weights(options: ServerOptions) -> EngineConfig:
    return EngineConfig(replace(options, load_format="dummy", kernel_backend="auto"), check_gpus=False)


def dry_run(options: ServerOptions) -> str:
    config = config_without_weights(options)
    return describe_worker(options, config, _memory_per_rank(options, config))


def describe_worker(options: ServerOptions, config: EngineConfig, memory: int, planned: int | None = None) -> str:
    """Returns the report. Its *group* is a data-parallel group, each of which has a pool of its own.

    Each rank has `memory` bytes. It sizes its pool as if it had `planned`, which is more if it shares its weights.
    """
    sizes = config.parallel_sizes

    # These are all bytes for each token.
    token_bytes = config.layout.page_bytes / config.page_size
    bytes_by_stage = [len(config.layout.bytes_of(stage)) / config.page_size for stage in config.stages]
    rank_bytes = max(bytes_by_stage)
    handoff_bytes = sizes.tp * sum(bytes_by_stage)  # each rank of one group gets all that it holds

    pool_tokens = config.num_pool_pages(planned or memory) * config.page_size
    pool_gb = pool_tokens * rank_bytes / 1e9
    num_contexts = pool_tokens / config.context_length
    gbits_per_byte = options.prompt_rate * 8 / 1e9
    rank_gbits = gbits_per_byte * rank_bytes / sizes.dp
    total_gbits = gbits_per_byte * handoff_bytes
    flags = f"--tp-size {sizes.tp}, --dp-size {sizes.dp}, --pp-size {sizes.pp}"
    lines = {
        "ranks": f"{sizes.num_ranks} ({flags}), with {memory / 1e9:.1f} GB each",
        "layers per stage": ", ".join(str(len(stage.layers)) for stage in config.stages),
        "weights per rank": f"{config.weight_bytes / 1e9:.2f} GB at most",
        "bytes per token": f"{token_bytes:,.0f}, of which a rank holds at most {rank_bytes:,.0f}",
        "pool capacity": f"{sizes.dp * pool_tokens:,} tokens; a group has {pool_tokens:,} "
        f"({pool_gb:.2f} GB a rank), or {num_contexts:.1f} full contexts",
        "hand-off": f"{handoff_bytes:,.0f} bytes a token into this worker, which is "
        f"{handoff_bytes / token_bytes:.3g} x its state",
        "link speed": f"{rank_gbits:.2f} Gbit/s into each decode rank, at "
        f"{options.prompt_rate:,.0f} prompt tokens a second; {total_gbits:.2f} in all",
    }
    if config.mapped_bytes:
        lines["mapped tables"] = (
            f"{config.mapped_bytes / 1e9:.2f} GB of the checkpoint, which each host should have in memory"
        )
    if options.device == "cuda":
        lines["peak per rank"] = _describe_peak(config, pool_tokens // config.page_size, memory)
    if config.backend == "cpu" and (folder := CacheFolder.of(options)):
        lines["weight cache"] = _describe_weight_cache(folder, config)
    if sizes.pp == 1:
        del lines["layers per stage"]
    return "\n".join(f"{name:18}{value}" for name, value in lines.items())
