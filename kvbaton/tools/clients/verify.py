"""`kvbaton verify`: sends the same probes down different paths of a live deployment, and compares every bit."""

import random
import uuid
from concurrent.futures import ThreadPoolExecutor

from kvbaton.engine.options import DEFAULT_CHUNK_SIZES
from kvbaton.tools.clients.client import Client, Json

_NEW_TOKENS = 24
_COUNTS = ("transferred_tokens", "recomputed_tokens", "accepted_tokens", "drafted_tokens")
_TEXT = (
    "A relay team is only as fast as its hand-offs. The first runner carries the baton around the bend, the second "
    "starts before it arrives, and for a few strides both hold it. If it falls, nobody remembers who ran well. "
)


def _prompts(client: Client, deployment: Json) -> list[list[int]]:
    """Lengths around a page's edge, and one past the indexer's top-k, so that every field of a page matters."""
    page, topk = (int(deployment["fingerprint"][name]) for name in ("page_size", "index_topk"))
    topk = topk or DEFAULT_CHUNK_SIZES["cpu"]  # without an indexer, past a chunk will do
    longest = client.model["max_model_len"] - _NEW_TOKENS
    if longest < 1:
        raise ValueError(f"the probes need a context of more than {_NEW_TOKENS} tokens")
    try:
        tokens = client.call("/tokenize", {"prompt": _TEXT})["tokens"]
    except OSError:  # a checkpoint without a tokenizer
        tokens = random.Random(0).choices(range(32), k=50)
    lengths = sorted({min(length, longest) for length in (2, 2 * page, 2 * page + 1, 2 * page + 2, topk + page + 5)})
    return [[tokens[(7 * length + i) % len(tokens)] for i in range(length)] for length in lengths]


def _differences(expected: Json, got: Json, fixed_depth: bool) -> list[str]:
    ours, theirs = expected["choices"][0], got["choices"][0]
    found = [name for name in ("token_ids", "logprobs") if ours[name] != theirs[name]]
    drafts = ("drafted_tokens", "accepted_tokens") if fixed_depth else ()
    return found + [name for name in drafts if expected["stats"][name] != got["stats"][name]]


def verify(client: Client) -> bool:
    deployment = client.call("/workers")
    drafting = {worker["speculation"] for worker in deployment["workers"] if worker["role"] == "decode"}
    fixed_depth = len(drafting) == 1 and not drafting.pop().endswith("auto")
    common = {"max_tokens": _NEW_TOKENS, "logprobs": 3, "seed": 7, "ignore_eos": True, "return_token_ids": True}
    probes: list[Json] = [
        common | {"prompt": p, "temperature": t} for p in _prompts(client, deployment) for t in (0, 0.8)
    ]
    run, sound = uuid.uuid4().hex, True
    alone: list[Json] = []
    # A new salt makes a probe cold, whatever the caches hold; the warm pass repeats the first one's.
    for path, salt, width in (("alone", "a", 1), ("batched", "b", len(probes)), ("warm", "a", 1)):
        bodies = [probe | {"cache_salt": f"{run}{salt}{index}"} for index, probe in enumerate(probes)]
        with ThreadPoolExecutor(width) as threads:
            replies = list(threads.map(lambda body: client.call("/v1/completions", body), bodies))
        alone = alone or replies
        totals = {name: sum(reply["stats"][name] for reply in replies) for name in _COUNTS}
        cached = sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
        print(
            f"{path:8} {len(probes)} probes: {cached} tokens cached, {totals['transferred_tokens']} transferred, "
            f"{totals['recomputed_tokens']} recomputed; "
            f"{totals['accepted_tokens']} of {totals['drafted_tokens']} drafts"
        )
        if totals["recomputed_tokens"]:
            print("  WARNING: decode recomputed tokens, so copies are failing; see kv_transfer_failures_total")
        for probe, expected, got in zip(probes, alone, replies, strict=True):
            if found := _differences(expected, got, fixed_depth):
                sound = False
                print(
                    f"  DIFFERENT {', '.join(found)}: {len(probe['prompt'])} tokens, temperature {probe['temperature']}"
                )
    note = "" if fixed_depth else " (accept counts were not compared: the draft depth is not fixed)"
    print(f"OK: every path gave the same bits{note}" if sound else "FAILED: the path changed an answer")
    return sound
