"""Lists small models of the families other than DeepSeek-V3.2, whose whole steps `gpu-check` runs."""

from typing import NamedTuple

from gpu_checks.geometries import DEFAULT, INT4_EXPERTS, SLICE, TINY, V4_SLICE, V4_TINY, Config


class Family(NamedTuple):
    for_gpu: Config
    for_interpreter: Config | None = None


def _like_kimi(config: Config) -> Config:
    """Takes the indexer and the MTP layer away, and makes the experts int4."""
    dense = {key: value for key, value in config.items() if "index" not in key}
    return dense | INT4_EXPERTS | {"model_type": "kimi_k2", "num_nextn_predict_layers": 0}


FAMILIES = {
    "the default model's widths": Family(DEFAULT),
    "V4": Family(V4_SLICE, V4_TINY),
    "int4 experts and no indexer": Family(_like_kimi(SLICE), _like_kimi(TINY)),
}
