"""`kvbaton worker --dry-run`: what a worker would need and hold, from its model's config alone."""

from dataclasses import replace

from kvbaton.engine.config import EngineConfig
from kvbaton.engine.hardware import free_host_memory, gpu_memory
from kvbaton.server.options import ServerOptions


def dry_run(options: ServerOptions) -> str:
    config = EngineConfig(replace(options, load_format="dummy", device="cpu", kernel_backend="auto"))
    config.options = options  # the device sets the pool's default size, and need not be on this host
    if options.device_memory:
        memory = int(options.device_memory * 1e9)
    elif options.device == "cuda":
        memory = min(gpu_memory().values())
    else:
        memory = free_host_memory() // config.num_local_ranks
    pool_tokens = config.num_pool_pages(memory) * config.page_size
    token_bytes = config.layout.page_bytes / config.page_size
    link_gbits = options.prompt_rate * token_bytes * 8 / 1e9
    lines = {
        "ranks": f"{options.tp_size}, with {memory / 1e9:.1f} GB each",
        "weights per rank": f"{config.weight_bytes / 1e9:.2f} GB",
        "bytes per token": f"{token_bytes:,.0f}, on every rank",
        "pool capacity": f"{pool_tokens:,} tokens ({pool_tokens * token_bytes / 1e9:.2f} GB), "
        f"or {pool_tokens / config.context_length:.1f} full contexts",
        "link speed": f"{link_gbits:.2f} Gbit/s into each decode rank, at {options.prompt_rate:,.0f} "
        f"prompt tokens a second; {options.tp_size * link_gbits:.2f} for {options.tp_size}",
    }
    return "\n".join(f"{name:18}{value}" for name, value in lines.items())
