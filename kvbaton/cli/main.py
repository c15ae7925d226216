"""The command line. Heavy modules are imported only by the command that needs them, so `--help` is quick."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from typing import NoReturn

from kvbaton.cli import flags
from kvbaton.cli import tool_commands as commands
from kvbaton.cli.flags import Options
from kvbaton.server.protocol.addresses import listen, split_address

HTTP_PORT, BOOTSTRAP_PORT = 30000, 8998


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see `{self.prog} --help`)")


def _with_model(options: Options) -> Options:
    if options.model_path:
        return options
    from kvbaton.tools.convert import default_model

    if default_model.prepare():  # start afresh, without the converter's memory
        os.execv(sys.executable, sys.orig_argv)
    name = options.served_model_name or default_model.SOURCE
    return replace(options, model_path=str(default_model.folder()), served_model_name=name)


def _serve(options: Options) -> int:
    from kvbaton.cli.launcher import serve

    with listen(options.host, HTTP_PORT if options.port is None else options.port) as reserved:
        return serve(_with_model(options), reserved)


def _bootstrap(options: Options) -> int:
    import asyncio

    from kvbaton.server.bootstrap.service import run_bootstrap

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # it has nothing to drain
    asyncio.run(
        run_bootstrap(options.host, BOOTSTRAP_PORT if options.port is None else options.port, options.cluster_secret)
    )
    return 0


def _worker(options: Options) -> int:
    import asyncio

    from kvbaton.cli import ranks as rendezvous
    from kvbaton.cli.dry_run import sizing
    from kvbaton.server.worker.process import Rank, Worker

    options = rendezvous.under_torchrun(_with_model(options))
    if options.dry_run:
        print(sizing(options, options.device_memory, options.prompt_rate))
        return 0
    rank, options = rendezvous.start_ranks(options)
    if rank:
        Rank(options, rank).follow()

    async def run(options: Options) -> None:
        worker = Worker(options)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.drain)
        await worker.run()

    # Not asyncio.run, which would put Ctrl-C off until the model had loaded.
    asyncio.new_event_loop().run_until_complete(run(options))
    return 0


def _router(options: Options) -> int:
    import asyncio

    with listen(options.host, HTTP_PORT if options.port is None else options.port) as listener:
        from kvbaton.server.api.app import run_router

        asyncio.run(run_router(options, listener))
    return 0


_SERVERS: dict[str, tuple[Callable[[Options], int], str]] = {
    "serve": (_serve, "run a router, a bootstrap service and workers on this host"),
    "bootstrap": (_bootstrap, "run the bootstrap service, through which the other processes find each other"),
    "worker": (_worker, "run one prefill or decode worker"),
    "router": (_router, "run the OpenAI-compatible HTTP server"),
}


def parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="kvbaton", description="A prefill/decode disaggregated inference server.")
    parser.add_argument("--version", action="version", version=version("kvbaton"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, text) in _SERVERS.items():
        flags.add_flags(subparsers.add_parser(name, help=text, description=text, allow_abbrev=False), name)
    commands.add_commands(subparsers)
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        word = unknown[0].partition("=")[0]
        parser.error(f"{args.command} does not take {word}{flags.suggestion(word, map(flags.spelled, vars(args)))}")
    return args


def _run(args: argparse.Namespace) -> int:
    name = getattr(args, "disaggregation_mode", None) or args.command
    logging.basicConfig(format=f"%(asctime)s {name.replace('%', '%%')}: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("kvbaton").setLevel(logging.INFO)
    if args.command not in _SERVERS:
        return int(args.run(args))
    from kvbaton.cli.launcher import follow_launcher

    follow_launcher()
    options = flags.read_options(args.command, args)
    for address in filter(None, (options.bootstrap, options.dist_init_addr)):
        split_address(address)
    return _SERVERS[args.command][0](options)


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # also in the background of a shell script
    try:
        status = _run(parse(sys.argv[1:]))
    except (ValueError, OSError) as error:
        print("kvbaton:", " ".join(str(error).split()), file=sys.stderr)
        status = 2
    except KeyboardInterrupt:
        status = 130
    except Exception:
        logging.exception("crashed")
        status = 1
    sys.stdout.flush()
    os._exit(status)  # a peer may still be writing to the pool, so it must not be freed before the process ends
