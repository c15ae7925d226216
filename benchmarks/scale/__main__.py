import argparse
from collections.abc import Callable
from pathlib import Path

from benchmarks.scale import caches, roles, router
from benchmarks.servers import show_machine


def main() -> None:
    parts: dict[str, Callable[[], None]] = {
        "router": router.cost_of_a_token,
        "caches": lambda: caches.cost_with_full_caches(args.baseline),
        "roles": roles.goodput_of_switching,
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--baseline", type=Path, help="another checkout, whose router `caches` compares with this one")
    args = parser.parse_args()
    show_machine()
    for name in args.only:
        parts[name]()


main()
