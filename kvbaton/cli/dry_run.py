"""`kvbaton worker --dry-run`: what a worker would need and hold, from its model's config alone."""

from dataclasses import replace

from kvbaton.engine.config import EngineConfig
from kvbaton.engine.hardware import find_gpus, free_host_memory
from kvbaton.server.options import ServerOptions


def _memory_per_rank(options: ServerOptions, config: EngineConfig) -> int:
    if options.device_memory:
        return int(options.device_memory * 1e9)
    if options.device == "cuda":
        return min(gpu.memory for gpu in find_gpus().values())
    return free_host_memory() // config.num_local_ranks


def dry_run(options: ServerOptions) -> str:
    """Returns the report. Its *group* is a data-parallel group, each of which has a pool of its own."""
    config = EngineConfig(replace(options, load_format="dummy", kernel_backend="auto"), check_gpus=False)
    sizes = config.parallel_sizes
    memory = _memory_per_rank(options, config)

    # These three are bytes for each token.
    token_bytes = config.layout.page_bytes / config.page_size
    rank_bytes = max(len(config.layout.bytes_of(stage)) for stage in config.stages) / config.page_size
    handoff_bytes = sizes.tp * token_bytes  # each tensor-parallel rank of one group gets a copy

    pool_tokens = config.num_pool_pages(memory) * config.page_size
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
        "hand-off": f"{handoff_bytes:,.0f} bytes a token into this worker, which is {sizes.tp} x its state",
        "link speed": f"{rank_gbits:.2f} Gbit/s into each decode rank, at "
        f"{options.prompt_rate:,.0f} prompt tokens a second; {total_gbits:.2f} in all",
    }
    if sizes.pp == 1:
        del lines["layers per stage"]
    return "\n".join(f"{name:18}{value}" for name, value in lines.items())
