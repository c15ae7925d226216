"""`--sampling-defaults`: the sampling settings that a model's publisher recommends in `generation_config.json`."""

import json
import logging

from kvbaton.refusals import InputError

log = logging.getLogger(__name__)

# The keys that vLLM and SGLang take from that file. Each has the name and the range of a request's field.
_RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "top_k": (-1, 2**31),
    "min_p": (0, 1),
    "repetition_penalty": (1e-3, 1e3),
}


def read_sampling_defaults(files: dict[str, bytes], source: str) -> dict[str, float]:
    """Returns values for the fields that a request leaves out. `source` is "model", or "openai" for no values."""
    config = json.loads(files.get("generation_config.json", b"{}"))
    recommended = {key: config[key] for key in _RANGES if config.get(key) is not None}
    if not recommended:
        return {}
    listed = ", ".join(f"{key} {value!r}" for key, value in recommended.items())
    if source != "model":
        log.info("generation_config.json recommends %s, which --sampling-defaults openai ignores", listed)
        return {}
    for key, value in recommended.items():
        low, high = _RANGES[key]
        kinds = (int,) if key == "top_k" else (int, float)
        if type(value) not in kinds or not low <= value <= high:
            raise InputError(
                f"generation_config.json's {key} of {value!r} is not valid; "
                "correct it, or ignore that file with --sampling-defaults openai"
            )
    log.info("requests default to %s, from generation_config.json", listed)
    return recommended
