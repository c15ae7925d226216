"""The fingerprint names everything that decides a page's bytes.

Workers compare it field by field before they work together, and its digest is the root of every page's key. So its
field names and the spelling of its values are a stored format: changing one orphans every page that users have stored.
"""

import json
from typing import NamedTuple

from kvbaton.engine.cache.keys import digest
from kvbaton.engine.config import EngineConfig

Fingerprint = dict[str, str]


class LoadedDigests(NamedTuple):
    """Holds the digests that are known only once a model is loaded."""

    rope: str
    weights: str


def json_digest(value: object) -> str:
    return digest(json.dumps(value, sort_keys=True).encode(), size=8).hex()


def make_fingerprint(config: EngineConfig, numerics: str, loaded: dict[str, LoadedDigests]) -> Fingerprint:
    """Returns a worker's fingerprint.

    `numerics` names the kernels' arithmetic. `loaded` has an entry for each of `config.checkpoints`.
    """
    fingerprint = {
        "page_size": str(config.layout.page_size),
        "kv_cache_dtype": config.cache_dtype,
        "dtype": config.dtype,
        "index_topk": str(config.model.dense_context),
        "quantization": config.options.quantization or "none",
        "kernel_backend": numerics,
        "tp_slices": str(config.num_shards),
        "draft_layers": f"mtp {int(config.model.has_mtp)}, standalone {int('draft' in config.checkpoints)}",
    }
    if config.model.drafter == "dspark":
        fingerprint["draft_layers"] += ", dspark 1"
    if config.options.enable_return_routed_experts:
        fingerprint["routed_experts"] = "kept"
    for owner, checkpoint in config.checkpoints.items():
        prefix = "" if owner == "target" else "draft_"
        fingerprint[f"{prefix}config"] = json_digest(checkpoint.config.fingerprint_values())
        fingerprint[f"{prefix}rope"] = loaded[owner].rope
        fingerprint[f"{prefix}weights"] = loaded[owner].weights
    return fingerprint


def weights_id(fingerprint: Fingerprint) -> bytes:
    """Returns the fingerprint's digest, which identifies a set of loaded weights and is the root of its pages' keys."""
    return digest(json.dumps(fingerprint, sort_keys=True).encode())
