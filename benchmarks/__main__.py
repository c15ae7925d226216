"""Measures the figures of docs/reference/performance.md. A peer is any running OpenAI-compatible server."""

import argparse
from functools import partial
from itertools import chain
from pathlib import Path

from benchmarks import (
    conversations,
    default_model,
    degrees,
    drafting,
    goodput,
    host,
    large_requests,
    limits,
    neighbours,
    penalties,
    perplexity,
    quantized,
    ranks,
    recurrent_pages,
    refusals,
    rollouts,
    slice_model,
    transport,
    urgent,
)
from benchmarks.servers import Peers, show_machine
from benchmarks.slices import GGUF_SLICES, SLICES
from kvbaton.tools.clients.client import Client
from kvbaton.tools.convert.default_model import prepare

PARTS = {
    "limits": limits.limits,
    **{name: partial(slice_model.depths, name) for name in SLICES},
    **quantized.PARTS,
    "throughput": default_model.throughput,
    "perplexity": perplexity.perplexities,
    "int8-perplexity": perplexity.integer_products,
    "host": host.host,
    "int8": default_model.int8,
    "pauses": default_model.pauses,
    "handoff": default_model.handoff,
    "transport": transport.transport,
    "drafts": drafting.drafts,
    "copying": drafting.copying,
    "matching": drafting.matching,
    "loads": drafting.loads,
    "sampled-loads": drafting.sampled_loads,
    "growth": slice_model.growth,
    "degrees": degrees.degrees,
    "ranks": ranks.ranks,
    "penalties": penalties.penalties,
    "goodput": goodput.goodput,
    "conversations": conversations.conversations,
    "urgent": urgent.urgent,
    "short": neighbours.short_behind_long,
    "spread": neighbours.spread,
    "large-pages": neighbours.large_pages,
    "recurrent-pages": recurrent_pages.recurrent_pages,
    "recurrent-store": recurrent_pages.stored_pages,
    "large-requests": large_requests.large_requests,
    "refusals": refusals.refusals,
    "updates": rollouts.updates,
    "scoring": rollouts.scoring,
    "start": default_model.start,
    "transformers": default_model.against_transformers,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run (default: all)")
    peer = {"type": Client, "metavar": "URL"}
    several = peer | {"nargs": "+", "default": []}  # which is fastest differs from row to row
    parser.add_argument("--peer", **several, help="have SmolLM2-135M-Instruct in 16 bits, and take eight streams")
    parser.add_argument("--peer-q8", **several, help="have it in 8 bits")
    parser.add_argument("--peer-ub32", **peer, help="has it in 16 bits, and prefills 32 tokens a step")
    parser.add_argument("--peer-ngram", **several, help="have it in 16 bits, and draft from their context")
    parser.add_argument(
        "--peer-conversations", **several, help="have the plain-MLA slice, and take four streams of 8,192 tokens"
    )
    models = SLICES | GGUF_SLICES
    for name in models:
        parser.add_argument(
            f"--peer-{name}", **several, dest=name, help=f"have the checkpoint that --write-{name} makes"
        )
        parser.add_argument(
            f"--write-{name}", type=Path, dest=f"write {name}", metavar="FOLDER", help="write that checkpoint, and stop"
        )
    for name in GGUF_SLICES:
        parser.add_argument(
            f"--gguf-{name}", type=Path, dest=f"gguf {name}", metavar="FILE", help="is that checkpoint in Q4_K_M"
        )
    for name in quantized.STREAM_PEERS:
        parser.add_argument(f"--peer-{name}", **several, dest=name, help="have that model, and take eight streams")
    args = parser.parse_args()
    for name, model in models.items():
        if folder := getattr(args, f"write {name}"):
            return model.write(folder)
    slices = {name: getattr(args, name) for name in (*models, *quantized.STREAM_PEERS)}
    files = {name: file for name in GGUF_SLICES if (file := getattr(args, f"gguf {name}"))}
    peers = Peers(args.peer, args.peer_q8, args.peer_ub32, slices, args.peer_conversations, args.peer_ngram, files)
    try:
        clients = chain(peers.default_model, peers.q8, [peers.ub32], *slices.values(), peers.conversations, peers.ngram)
        for client in filter(None, clients):
            print(f"{client.url} has {client.model['id']}")
    except OSError as error:
        parser.error(str(error))
    show_machine()
    prepare()
    for name in args.only:
        PARTS[name](peers)


if __name__ == "__main__":
    main()
