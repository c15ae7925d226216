"""Defines the tools' command lines. Each command imports its tool only when it runs."""

import argparse
import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kvbaton.cli.settings import split_list
from kvbaton.refusals import InputError

_URL = "http://127.0.0.1:30000"


def _above_zero(kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError("must be above 0")
        return kind(text)

    return number


_count = _above_zero(int)
_amount = _above_zero(float)


def _count_or_zero(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("takes a whole number of at least 0")
    return int(text)


def _widths(text: str) -> tuple[int, int]:
    rope, _, latent = text.partition("+")
    if not (rope.isdecimal() and latent.isdecimal()):
        raise argparse.ArgumentTypeError("takes two widths, such as 96+160")
    return _count(rope), _count(latent)


def _convert(args: argparse.Namespace) -> int:
    from kvbaton.tools.convert import default_model
    from kvbaton.tools.convert.conversion import convert
    from kvbaton.tools.convert.fitted import Fitted

    path = args.fitted
    if not path and args.source == default_model.SOURCE:
        path = default_model.FITTED
    fitted = Fitted.load(path) if path else None
    text = args.calibration_text.read_text(encoding="utf-8-sig") if args.calibration_text else None
    index_topk = None if args.no_indexer else args.index_topk
    convert(args.source, args.output, index_topk, fitted, text, args.compress)
    print(f"Serve it with: kvbaton serve --model-path {args.output}")
    return 0


def _fit(args: argparse.Namespace) -> int:
    from kvbaton.tools.convert.fit import fit

    fit(args.model, args.tokens, args.epochs, args.draft_vocab_size, args.threads, args.data)
    return 0


def _bench(args: argparse.Namespace) -> int:
    from kvbaton.tools.clients.bench import Workload
    from kvbaton.tools.clients.client import Client
    from kvbaton.tools.clients.sweep import sweep

    if args.plot and not find_spec("matplotlib"):
        raise InputError("--plot needs matplotlib: pip install matplotlib")
    workload = Workload(
        requests=args.num_prompts,
        prompt_chars=args.prompt_chars,
        new_tokens=args.max_tokens,
        ttft_target=args.ttft_target,
        tpot_target=args.tpot_target,
        turns=args.turns,
        shared_prefix_chars=args.shared_prefix_chars,
    )
    loads = args.request_rate or args.max_concurrency
    client = Client(args.url, args.api_key)
    poisson = bool(args.request_rate)
    return 0 if sweep(client, workload, loads, poisson, output=args.output_file, picture=args.plot) else 1


def _verify(args: argparse.Namespace) -> int:
    from kvbaton.tools.clients.client import Client
    from kvbaton.tools.clients.verify import verify

    return 0 if verify(Client(args.url, args.api_key)) else 1


def _chat(args: argparse.Namespace) -> int:
    from kvbaton.tools.clients.chat import chat
    from kvbaton.tools.clients.client import Client

    chat(Client(args.url, args.api_key), args.system, args.temperature, args.max_tokens)
    return 0


def add_commands(subparsers: Any) -> None:
    def command(name: str, run: Callable[[argparse.Namespace], int], text: str) -> argparse.ArgumentParser:
        parser = subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        parser.set_defaults(run=run)
        return parser

    _add_convert_flags(
        command("convert", _convert, "rewrite a Llama-architecture model as a checkpoint that kvbaton serves")
    )
    _add_fit_flags(command("fit", _fit, "train the MTP layer of a converted checkpoint on the model's own answers"))
    _add_bench_flags(
        command("bench", _bench, "measure the latency, throughput and goodput of an OpenAI-compatible server")
    )
    _add_client_flags(
        command("verify", _verify, "try a live deployment's links, and check that every path gives the same bits")
    )
    _add_chat_flags(command("chat", _chat, "talk to a server in the terminal"))


def _add_convert_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help="a folder or hub id")
    add("output", type=Path, help="the folder to write")
    add("--index-topk", type=_count, default=256, metavar="N", help="keys that each token attends to (default: 256)")
    add("--no-indexer", action="store_true", help="write plain MLA, in which each token attends to all keys")
    add("--fitted", type=Path, metavar="FILE", help="an MTP layer that `kvbaton fit` made for this source")
    add("--compress", type=_widths, metavar="ROPE+LATENT", help="cache only these widths (default: lossless)")
    add("--calibration-text", type=Path, metavar="FILE", help="default: Python's language reference")


def _add_fit_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="a folder that `kvbaton convert` wrote; it is updated in place")
    add("--tokens", type=_count, default=100_000, metavar="N", help="answer tokens to generate (default: 100000)")
    add("--epochs", type=_count, default=4, metavar="N", help="passes over them (default: 4)")
    add(
        "--draft-vocab-size", type=_count, default=16384, metavar="N", help="draft only ids below this (default: 16384)"
    )
    add("--threads", type=_count, metavar="N", help="default: every core")
    add("--data", type=Path, metavar="FOLDER", help="keep the generated data here, and reuse what is there")


def _add_client_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", nargs="?", default=_URL, help=f"the server (default: {_URL})")
    first_key = split_list(os.environ.get("KVBATON_API_KEY", ""))[0]  # a server's variable may hold a list
    parser.add_argument("--api-key", default=first_key or None, help="or set KVBATON_API_KEY")


def _add_bench_flags(parser: argparse.ArgumentParser) -> None:
    _add_client_flags(parser)
    add = parser.add_argument
    add("--max-concurrency", type=_count, nargs="+", default=[1], metavar="N", help="one run for each (default: 1)")
    add("--request-rate", type=_amount, nargs="+", metavar="X", help="instead, Poisson arrivals per second")
    add("--num-prompts", type=_count, default=16, metavar="N", help="requests or conversations (default: 16)")
    add("--prompt-chars", type=_count, default=500, metavar="N", help="of a prompt or a question (default: 500)")
    add("--turns", type=_count, metavar="N", help="send conversations of this many turns, through the chat route")
    add("--shared-prefix-chars", type=_count_or_zero, default=0, metavar="N", help="that all begin with (default: 0)")
    add("--max-tokens", type=_count, default=128, metavar="N", help="tokens per answer (default: 128)")
    add("--ttft-target", type=_amount, default=2.0, metavar="S", help="for goodput: the first token (default: 2)")
    add("--tpot-target", type=_amount, default=0.1, metavar="S", help="and each one after, on average (default: 0.1)")
    add("--output-file", type=Path, metavar="FILE", help="write the results as JSON")
    add("--plot", type=Path, metavar="FILE", help="draw them, as .png or .svg")


def _add_chat_flags(parser: argparse.ArgumentParser) -> None:
    _add_client_flags(parser)
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system message")
    add("--temperature", type=float, metavar="X", help="default: the server's, which is the checkpoint's own")
    add("--max-tokens", type=_count, default=512, metavar="N", help="per answer (default: 512)")
