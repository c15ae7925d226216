"""`kvbaton serve --dry-run`: what each of the workers that `serve` would start needs and holds."""

from collections import Counter
from textwrap import indent

from kvbaton.cli.dry_run import config_without_weights, describe_worker
from kvbaton.cli.worker_plan import count_ranks, memory_per_rank, memory_to_plan_with, with_common_tp_slices
from kvbaton.server.options import ServerOptions


def serve_dry_run(options: ServerOptions) -> str:
    """Returns a report for each role. The host's memory is divided as `serve` divides it."""
    options = with_common_tp_slices(options)
    num_ranks = count_ranks(options)
    memory = int(options.device_memory * 1e9) if options.device_memory else memory_per_rank(options)
    configs = {role: config_without_weights(options.for_role(role)) for role in set(options.worker_roles)}
    planned = memory_to_plan_with([configs[role] for role in options.worker_roles], memory)
    sections = []
    for role, count in sorted(Counter(options.worker_roles).items(), reverse=True):
        heading = f"1 {role} worker:" if count == 1 else f"{count} {role} workers, each:"
        report = describe_worker(options.for_role(role), configs[role], memory, planned)
        sections.append(f"{heading}\n{indent(report, '  ')}")
    ranks = "1 rank" if num_ranks == 1 else f"{num_ranks} ranks"
    sections.append(f"In all: {ranks} and {num_ranks * memory / 1e9:.1f} GB, with --tp-slices {options.tp_slices}")
    return "\n\n".join(sections)
