"""`kvbaton serve --dry-run`: what each of the workers that `serve` would start needs and holds."""

from collections import Counter
from dataclasses import replace
from textwrap import indent

from kvbaton.cli.dry_run import dry_run
from kvbaton.cli.worker_plan import count_ranks, memory_per_rank, with_common_tp_slices
from kvbaton.server.options import ServerOptions


def serve_dry_run(options: ServerOptions) -> str:
    """Returns a report for each role. The host's memory is divided as `serve` divides it."""
    options = with_common_tp_slices(options)
    num_ranks = count_ranks(options)
    gigabytes = options.device_memory or memory_per_rank(options) / 1e9
    sections = []
    for role, count in sorted(Counter(options.worker_roles).items(), reverse=True):
        heading = f"1 {role} worker:" if count == 1 else f"{count} {role} workers, each:"
        report = dry_run(replace(options.for_role(role), device_memory=gigabytes))
        sections.append(f"{heading}\n{indent(report, '  ')}")
    ranks = "1 rank" if num_ranks == 1 else f"{num_ranks} ranks"
    sections.append(f"In all: {ranks} and {num_ranks * gigabytes:.1f} GB, with --tp-slices {options.tp_slices}")
    return "\n\n".join(sections)
