"""`kvbaton worker --dry-run`: what a worker would need and hold, from its model's config alone."""

from dataclasses import replace

from kvbaton.engine.config import Blueprint, free_host_memory, gpus
from kvbaton.engine.options import EngineOptions


def sizing(options: EngineOptions, memory_gb: float | None, prompt_rate: float) -> str:
    blueprint = Blueprint(replace(options, load_format="dummy", device="cpu", kernel_backend="auto"))
    blueprint.options = options  # the device sets the pool's default size, and need not be on this host
    if memory_gb:
        memory = int(memory_gb * 1e9)
    else:
        memory = min(gpus().values()) if options.device == "cuda" else free_host_memory() // blueprint.local_ranks
    pages, per_token = blueprint.pool_pages(memory), blueprint.layout.page_bytes / options.page_size
    tokens, bits = pages * options.page_size, prompt_rate * per_token * 8
    lines = {
        "ranks": f"{options.tp_size}, with {memory / 1e9:.1f} GB each",
        "weights per rank": f"{blueprint.weight_bytes / 1e9:.2f} GB",
        "bytes per token": f"{per_token:,.0f}, on every rank",
        "pool capacity": f"{tokens:,} tokens ({tokens * per_token / 1e9:.2f} GB), "
        f"or {tokens / blueprint.context:.1f} full contexts",
        "link speed": f"{bits / 1e9:.2f} Gbit/s into each decode rank, at {prompt_rate:,.0f} prompt tokens a second; "
        f"{options.tp_size * bits / 1e9:.2f} for {options.tp_size}",
    }
    return "\n".join(f"{name:18}{value}" for name, value in lines.items())
