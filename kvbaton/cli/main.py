"""The command line. Heavy modules are imported only by the command that needs them, so `--help` is quick."""

import argparse
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import NoReturn

from kvbaton.cli import tool_commands
from kvbaton.cli.batch_options import BatchOptions
from kvbaton.cli.child import exit_with_parent, refusal_status
from kvbaton.cli.command_line import DESCRIPTIONS, Parser
from kvbaton.cli.flags import OptionReader
from kvbaton.cli.hints import hint
from kvbaton.cli.served_model import with_model
from kvbaton.cli.settings import field_name
from kvbaton.refusals import USER_ERRORS, NoRoomError
from kvbaton.server.options import ServerOptions
from kvbaton.server.protocol.addresses import listen, split_address

log = logging.getLogger("kvbaton")

HTTP_PORT = 30000
BOOTSTRAP_PORT = 8998


def _port(options: ServerOptions, default: int) -> int:
    return default if options.port is None else options.port


def _serve(options: ServerOptions) -> int:
    from kvbaton.cli.launcher import serve
    from kvbaton.cli.serve_dry_run import serve_dry_run
    from kvbaton.engine.preflight import check_before_download

    if options.dry_run:
        print(serve_dry_run(with_model(options)))
        return 0
    with listen(options.host, _port(options, HTTP_PORT)) as reserved:
        options = with_model(options)
        check_before_download([options.for_role(role) for role in options.worker_roles])
        return serve(options, reserved)


def _run_batch(options: ServerOptions) -> int:
    from kvbaton.cli.run_batch import run_batch_command

    assert isinstance(options, BatchOptions)
    return run_batch_command(options)


def _bootstrap(options: ServerOptions) -> int:
    import asyncio

    from kvbaton.server.bootstrap.process import run_bootstrap

    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # the service has no requests to drain
    port = _port(options, BOOTSTRAP_PORT)
    asyncio.run(
        run_bootstrap(
            options.host, port, options.cluster_secret, options.peer_timeout, options.health_port, options.state_file
        )
    )
    return 0


def _worker(options: ServerOptions) -> int:
    import asyncio

    from kvbaton.cli.dry_run import dry_run
    from kvbaton.cli.ranks import adopt_torchrun, start_ranks
    from kvbaton.engine.preflight import check_before_download

    options = adopt_torchrun(with_model(options))
    if options.dry_run:
        print(dry_run(options))
        return 0
    check_before_download([options])
    rank, options = start_ranks(options)
    loop = asyncio.new_event_loop()  # not asyncio.run, which would put Ctrl-C off until the model had loaded
    if not options.parallel_sizes.is_leader(rank):
        from kvbaton.server.worker.ranks.follower import run_follower

        loop.run_until_complete(run_follower(options, rank))
    from kvbaton.server.worker.process import WorkerProcess

    async def run(options: ServerOptions) -> int:
        worker = WorkerProcess(options, rank)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.drain)
        return await worker.run()

    return loop.run_until_complete(run(options))


def _router(options: ServerOptions) -> int:
    import uvloop

    with listen(options.host, _port(options, HTTP_PORT)) as listener:
        from kvbaton.server.api.app import run_router

        return uvloop.run(run_router(options, listener))


_SERVERS: dict[str, Callable[[ServerOptions], int]] = {
    "serve": _serve,
    "bootstrap": _bootstrap,
    "worker": _worker,
    "router": _router,
    "run-batch": _run_batch,
}


def parse(argv: list[str]) -> argparse.Namespace:
    """Parses a tool's command line. The server commands are only listed here, since each has a parser of its own."""
    parser = Parser(prog="kvbaton", description="A prefill/decode disaggregated inference server.")
    parser.add_argument("--version", action="version", version=version("kvbaton"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command, description in DESCRIPTIONS.items():
        subparsers.add_parser(command, help=description)
    tool_commands.add_commands(subparsers)
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        spelling, _, _ = unknown[0].partition("=")
        name = field_name(spelling)
        other_names = vars(args).keys() - {name}  # a positional argument may have this very name
        parser.error(f"{args.command} does not take {spelling}{hint(name, other_names)}")
    return args


def _start_logging(name: str, level: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {name}: %(message)s", datefmt="%H:%M:%S")
    log.setLevel(level.upper())


def _run_server(command: str, words: list[str]) -> int:
    exit_with_parent()
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))  # the usual soft limit is only 1,024
    gc.set_threshold(50_000)  # imports and tokens make many objects, and next to no cycles
    reader = OptionReader(command)
    options = reader.read(words)
    _start_logging(options.disaggregation_mode or command, options.log_level)
    if reader.ignored:
        log.warning("ignoring flags that kvbaton does not need: %s", ", ".join(dict.fromkeys(reader.ignored)))
    for notice in reader.overridden:
        log.warning("%s", notice)
    for address in filter(None, (options.bootstrap, options.dist_init_addr)):
        split_address(address)  # refuses a malformed address before anything starts
    return _SERVERS[command](options)


def _run(argv: list[str]) -> int:
    if argv and argv[0] in _SERVERS:
        command, *words = argv
        asks_for_help = "-h" in words or "--help" in words  # which wins over any mistake in the other words
        return _run_server(command, ["--help"] if asks_for_help else words)
    args = parse(argv)
    _start_logging(args.command, "info")
    return int(args.run(args))


def _report(error: Exception) -> int:
    """Prints a user's mistake in one line, and our own fault with its traceback. Returns the exit status."""
    if not isinstance(error, USER_ERRORS):
        logging.error("crashed", exc_info=error)
        return 1
    log.debug("where it was raised:", exc_info=error)
    print("kvbaton:", " ".join(str(error).split()), file=sys.stderr)
    for note in getattr(error, "__notes__", ()):
        print(" ", " ".join(note.split()), file=sys.stderr)
    return refusal_status(isinstance(error, NoRoomError))


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # also in the background of a shell script
    try:
        status = _run(sys.argv[1:])
    except KeyboardInterrupt:
        status = 130
    except Exception as error:
        status = _report(error)
    sys.stdout.flush()
    os._exit(status)  # a peer may still be writing to the pool, so it must not be freed before the process ends
