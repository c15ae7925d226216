"""Reads what a GGUF file of DeepSeek-V4.1 has beyond one of V4: its source layers, its candidates and Engram."""

from itertools import accumulate
from typing import Any

import numpy as np

from kvbaton.engine.checkpoint.gguf.metadata import Metadata
from kvbaton.refusals import InputError

_CANDIDATE_SIZES = {
    "candidate_source_layer_id": "attention.indexer.candidate_source_layer",
    "candidate_topk_blocks": "attention.indexer.candidate_top_k_blocks",
    "candidate_block_size": "attention.indexer.candidate_block_size",
}
_ENGRAM_SIZES = {
    "engram_max_ngram_size": "ple.ngram_size",
    "engram_n_heads": "ple.heads_per_ngram",
    "engram_head_dim": "embedding_length_per_layer_input",
    "engram_pad_token_id": "engram.pad_token_id",
}


def read_v41(keys: Metadata) -> dict[str, Any]:
    config: dict[str, Any] = {
        "kv_source_layer_ids": _integers(keys, "attention.kv_source_layers"),
        "index_source_layer_ids": _integers(keys, "attention.indexer.source_layers"),
    }
    config |= {ours: keys.get(theirs, int) for ours, theirs in _CANDIDATE_SIZES.items() if theirs in keys}
    if num_rows := table_rows(keys):
        primes = _integers(keys, "ple.head_vocab_sizes")
        classes = _integers(keys, "engram.token_map")
        config |= {ours: keys.get(theirs, int) for ours, theirs in _ENGRAM_SIZES.items()} | {
            "engram_layer_ids": list(num_rows),
            "engram_num_embeddings": list(num_rows.values()),
            "engram_vocab_size": primes[0],
            "engram_compressed_vocab_size": max(classes) + 1,
            "engram_token_classes": classes,
            "engram_hashes": [_integers(keys, "ple.layer_multipliers"), primes],
        }
    return config


def table_rows(keys: Metadata) -> dict[int, int]:
    """Returns the rows of each Engram layer's table. The file has all the tables in one tensor, in this order."""
    if "ple.layers" not in keys:
        return {}
    layers = _integers(keys, "ple.layers")
    primes = _integers(keys, "ple.head_vocab_sizes")
    if len(primes) % len(layers) or _integers(keys, "ple.head_offsets") != [0, *accumulate(primes[:-1])]:
        raise InputError(f"{keys.prefix}ple.head_offsets must put each layer's heads one after another")
    per_layer = len(primes) // len(layers)
    return {layer: sum(primes[number * per_layer :][:per_layer]) for number, layer in enumerate(layers)}


def _integers(keys: Metadata, key: str) -> list[int]:
    numbers = keys.get(key, np.ndarray)
    if numbers.dtype.kind not in "iu" or not len(numbers):
        raise InputError(f"{keys.prefix}{key} is not a list of whole numbers")
    return [int(number) for number in numbers.tolist()]
