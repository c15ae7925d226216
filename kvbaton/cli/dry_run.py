"""`kvbaton worker --dry-run`: what a worker would need and hold, from its model's config alone."""

from dataclasses import replace

from kvbaton.engine.config import EngineConfig
from kvbaton.engine.hardware import find_gpus, free_host_memory
from kvbaton.server.options import ServerOptions


def dry_run(options: ServerOptions) -> str:
    config = EngineConfig(replace(options, load_format="dummy", kernel_backend="auto"), check_gpus=False)
    if options.device_memory:
        memory = int(options.device_memory * 1e9)
    elif options.device == "cuda":
        memory = min(gpu.memory for gpu in find_gpus().values())
    else:
        memory = free_host_memory() // config.num_local_ranks
    pool_tokens = config.num_pool_pages(memory) * config.page_size
    token_bytes = config.layout.page_bytes / config.page_size
    parallel_sizes, ranks = config.parallel_sizes, config.parallel_sizes.num_ranks
    rank_bytes = max(len(config.layout.bytes_of(stage)) for stage in config.stages) / config.page_size
    handed_bytes = parallel_sizes.tp * token_bytes  # each tensor-parallel rank of one group gets a copy
    gbits_per_byte = options.prompt_rate * 8 / 1e9
    shape = f"{ranks} (--tp-size {parallel_sizes.tp}, --dp-size {parallel_sizes.dp}, --pp-size {parallel_sizes.pp})"
    lines = {
        "ranks": f"{shape}, with {memory / 1e9:.1f} GB each",
        "layers per stage": ", ".join(str(len(stage.layers)) for stage in config.stages),
        "weights per rank": f"{config.weight_bytes / 1e9:.2f} GB at most",
        "bytes per token": f"{token_bytes:,.0f}, of which a rank holds at most {rank_bytes:,.0f}",
        "pool capacity": f"{parallel_sizes.dp * pool_tokens:,} tokens; a group has {pool_tokens:,} "
        f"({pool_tokens * rank_bytes / 1e9:.2f} GB a rank), or {pool_tokens / config.context_length:.1f} full contexts",
        "hand-off": f"{handed_bytes:,.0f} bytes a token into this worker, which is {parallel_sizes.tp} x its state",
        "link speed": f"{gbits_per_byte * rank_bytes / parallel_sizes.dp:.2f} Gbit/s into each decode rank, at "
        f"{options.prompt_rate:,.0f} prompt tokens a second; {gbits_per_byte * handed_bytes:.2f} in all",
    }
    if parallel_sizes.pp == 1:
        del lines["layers per stage"]
    return "\n".join(f"{name:18}{value}" for name, value in lines.items())
