import argparse
from collections.abc import Callable

from benchmarks.scale import caches, roles, router
from benchmarks.servers import show_machine


def main() -> None:
    parts: dict[str, Callable[[], None]] = {
        "router": router.cost_of_a_token,
        "caches": caches.cost_with_full_caches,
        "roles": roles.goodput_of_switching,
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    show_machine()
    for name in args.only:
        parts[name]()


main()
