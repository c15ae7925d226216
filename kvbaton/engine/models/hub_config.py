"""Reads the keys of a `config.json` that every family spells alike. Imports no torch."""

import math
from collections.abc import Collection
from dataclasses import fields
from typing import Any

RopeSettings = dict[str, Any]  # as transformers' `rope_parameters`

_ROPE_TYPES = {"default": (), "yarn": ("factor",), "longrope": ("short_factor", "long_factor")}  # and their keys
_SCALAR_TYPES = {"int": (int,), "float": (int, float), "bool": (bool,)}


def require_values(raw: dict[str, Any], supported: dict[str, Any]) -> None:
    """Refuse a config that gives one of these keys another value."""
    for key, value in supported.items():
        if raw.get(key, value) != value:
            raise ValueError(f"{key} is {raw[key]!r}, and only {value!r} is supported")


def read_scalars(config_class: type, raw: dict[str, Any], may_be_zero: Collection[str]) -> dict[str, Any]:
    """The values for a dataclass's int, float and bool fields, from the keys of the same names."""
    values = {}
    for field in fields(config_class):
        kind = getattr(field.type, "__name__", str(field.type))  # postponed annotations are strings
        if kind not in _SCALAR_TYPES:
            continue
        value = raw.get(field.name)
        if value is None:
            raise ValueError(f"{field.name} is missing")
        valid = type(value) in _SCALAR_TYPES[kind]
        if valid and kind != "bool":
            valid = value >= 0 if field.name in may_be_zero else value > 0
        if not valid:
            raise ValueError(f"{field.name} is {value!r}, which is not valid")
        values[field.name] = value
    return values


def read_dtype(raw: dict[str, Any]) -> str:
    return "bfloat16" if raw.get("dtype", raw.get("torch_dtype")) == "bfloat16" else "float32"


def read_rope(raw: dict[str, Any]) -> RopeSettings:
    """From either the old keys (`rope_theta`, `rope_scaling`) or the new (`rope_parameters`)."""
    given = dict(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    original_length = raw.get("original_max_position_embeddings") or raw.get("max_position_embeddings")
    defaults = {
        "rope_type": given.pop("type", "default"),
        "rope_theta": raw.get("rope_theta", 10000.0),
        "original_max_position_embeddings": original_length,
    }
    rope = defaults | given
    if rope["rope_type"] not in _ROPE_TYPES:
        raise ValueError(f"rope_type is {rope['rope_type']!r}, not one of {', '.join(_ROPE_TYPES)}")
    for key in _ROPE_TYPES[rope["rope_type"]]:
        if key not in rope:
            raise ValueError(f"{rope['rope_type']} RoPE needs {key}")
    return rope


def yarn_mscale(factor: float, weight: float = 1.0) -> float:
    """How much YaRN sharpens attention for a context that is stretched by `factor`."""
    return 0.1 * weight * math.log(factor) + 1.0 if factor > 1 else 1.0
