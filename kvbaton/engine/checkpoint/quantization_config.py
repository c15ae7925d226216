"""Reads which quantization scheme a checkpoint's configs name, and refuses the schemes that cannot be served.

This happens before any weights are downloaded. Imports no torch.
"""

import fnmatch
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from kvbaton.engine.checkpoint.block_formats import (
    INTEGER_BITS,
    INTEGER_FORMATS,
    NVFP4_GROUP,
    Awq,
    Nvfp4,
    PackQuantized,
    is_valid_group_size,
)
from kvbaton.engine.checkpoint.formats import (
    FP8,
    FP8_32,
    MXFP4,
    SMALL_FP8_BLOCK,
    BlockFormat,
    WeightFormat,
)
from kvbaton.engine.checkpoint.hub_config import require_values
from kvbaton.engine.checkpoint.scheme import Rule, Scheme, for_all_modules, make_rule
from kvbaton.kernels.operands import FP4_BLOCK, FP8_BLOCK
from kvbaton.refusals import InputError

Json = dict[str, Any]

MODELOPT_FILE = "hf_quant_config.json"  # NVIDIA's ModelOpt may name its scheme only there
_MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8_BLOCK_SCALES", "MIXED_PRECISION")
_METHODS = ("fp8", "compressed-tensors", "modelopt", "awq", "gptq")
_BLOCK = [FP8_BLOCK, FP8_BLOCK]
_SMALL_BLOCK = [SMALL_FP8_BLOCK, SMALL_FP8_BLOCK]
_WHOLE_ROW = 1 << 20  # a group size that no row reaches
# What compressed-tensors' settings for weights must be, in its formats of floats.
_COMPRESSED_FP8 = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": _BLOCK, "symmetric": True}
_COMPRESSED_NVFP4 = {"type": "float", "num_bits": 4, "group_size": NVFP4_GROUP, "symmetric": True}
_COMPRESSED_MXFP4 = _COMPRESSED_NVFP4 | {"group_size": FP4_BLOCK}
_COMPRESSED_FORMATS = (
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
)


def read_scheme(raw: Json, modelopt_file: Json | None = None) -> Scheme:
    """Returns the scheme of a `config.json` and any MODELOPT_FILE. Refuses any other, by the key that tells it."""
    scheme = Scheme()
    settings = raw.get("quantization_config")
    if settings:
        with _naming("quantization_config"):
            scheme = _read_settings(settings, raw)
    if modelopt_file:
        with _naming(MODELOPT_FILE):
            rules = _modelopt_rules(modelopt_file.get("quantization", modelopt_file))
        scheme = replace(scheme, rules=rules or scheme.rules)
    return scheme


@contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError):
        raise InputError(f"{source} is malformed: it and its groups must be objects, and its lists lists") from None
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None


def _read_settings(settings: Json, raw: Json) -> Scheme:
    modelopt_rules = _modelopt_rules(settings)  # such a config may have `quant_method: fp8`, or none
    method = settings.get("quant_method")
    if method == "fp8":
        fp8 = _read_fp8(settings)
        has_mxfp4 = settings.get("expert_dtype", raw.get("expert_dtype")) == "fp4"
        return Scheme(usual_formats=(fp8, MXFP4) if has_mxfp4 else (fp8,), rules=modelopt_rules)
    if method in ("modelopt", "modelopt_fp4", None) and modelopt_rules:
        return Scheme(rules=modelopt_rules)
    if method == "modelopt":
        raise InputError(f"quant_algo is {settings.get('quant_algo')!r}, and no layer is in NVFP4")
    if method == "compressed-tensors":
        return _read_compressed_tensors(settings)
    if method == "awq":
        return _read_awq(settings)
    if method == "gptq":
        return _read_gptq(settings)
    raise InputError(f"quant_method is {method!r}, not one of {', '.join(_METHODS)}")


def _require_one_of(key: str, value: Any, supported: tuple[Any, ...]) -> None:
    if value not in supported:
        raise InputError(f"{key} is {value!r}, not one of {', '.join(map(str, supported))}")


def _read_fp8(settings: Json) -> WeightFormat:
    """Refuses FP8 whose scales are not for blocks of 128 x 128 or of 32 x 32.

    In vLLM's format, which always has `activation_scheme`, no block size means one scale for each tensor. Only
    transformers reads a config that has neither key, and it assumes blocks of 128 x 128.
    """
    if "activation_scheme" in settings and settings.get("weight_block_size") is None:
        raise InputError(
            "weight_block_size is missing, which means one scale for each tensor, "
            f"and only {_BLOCK} and {_SMALL_BLOCK} are supported"
        )
    require_values(settings, {"fmt": "e4m3"})
    block = settings.get("weight_block_size", _BLOCK)
    _require_one_of("weight_block_size", block, (_BLOCK, _SMALL_BLOCK))
    return FP8 if block == _BLOCK else FP8_32


def _modelopt_rules(settings: Json) -> tuple[Rule, ...]:
    """Checks the algorithm that ModelOpt names for the whole model, for the experts or for each layer."""
    layers = settings.get("quantized_layers") or {}
    nvfp4_modules = [f"{module}*" for module, layer in layers.items() if _is_nvfp4(layer, "quant_algo")]
    if _is_nvfp4(settings, "moe_quant_algo") and not layers:
        nvfp4_modules.append("*.experts.*")
    if _is_nvfp4(settings, "quant_algo"):
        nvfp4_modules.append("*")
    if not nvfp4_modules:
        return ()
    excluded = settings.get("exclude_modules") or settings.get("ignore") or []
    return (
        make_rule(excluded, fnmatch.translate, None),
        make_rule(nvfp4_modules, fnmatch.translate, Nvfp4(divides=False)),
    )


def _is_nvfp4(settings: Json, key: str) -> bool:
    algorithm = settings.get(key)
    if algorithm is None:
        return False
    _require_one_of(key, algorithm, _MODELOPT_ALGORITHMS)
    if "NVFP4" not in algorithm:
        return False
    require_values(settings, {"group_size": NVFP4_GROUP, "pre_quant_scale": False})
    return True


def _read_compressed_tensors(settings: Json) -> Scheme:
    if settings.get("transform_config"):
        raise InputError("transform_config is set, and rotated weights are not supported")
    require_values(settings.get("sparsity_config") or {}, {"format": "dense"})
    _require_one_of("format", settings.get("format") or "mixed-precision", (*_COMPRESSED_FORMATS, "mixed-precision"))
    named_rules = []
    general_rules = []  # a target that names modules goes before one that names their class
    usual_formats: list[WeightFormat] = []
    for group in settings.get("config_groups", {}).values():
        if not group.get("weights"):  # such a group quantizes only activations
            continue
        own_format = _compressed_format(group.get("format") or settings.get("format"), group["weights"])
        weight_format = own_format if isinstance(own_format, BlockFormat) else None
        if weight_format is None:
            usual_formats.append(own_format)
        targets = group.get("targets") or ["Linear"]
        named_rules.append(make_rule(targets, _compressed_pattern, weight_format))
        if "Linear" in targets and weight_format:
            general_rules.append(for_all_modules(weight_format))
    ignored = make_rule(settings.get("ignore") or [], _compressed_pattern, None)
    scheme = Scheme(rules=(ignored, *named_rules, *general_rules), quant_method="compressed-tensors")
    if not usual_formats and not scheme.has_block_formats:
        usual_formats.append(FP8)
    return replace(scheme, usual_formats=tuple(dict.fromkeys(usual_formats)))


def _compressed_format(stored_as: str | None, weights: Json) -> WeightFormat:
    """Returns the format of one of compressed-tensors' groups of modules."""
    if stored_as in (None, "mixed-precision"):
        stored_as = "pack-quantized" if weights.get("type") == "int" else "float-quantized"
        if weights.get("type") == "float" and weights.get("num_bits") == 4:
            stored_as = "mxfp4-pack-quantized" if weights.get("group_size") == FP4_BLOCK else "nvfp4-pack-quantized"
    _require_one_of("format", stored_as, _COMPRESSED_FORMATS)
    if stored_as == "nvfp4-pack-quantized":
        require_values(weights, _COMPRESSED_NVFP4)
        return Nvfp4(divides=True)
    if stored_as == "mxfp4-pack-quantized":
        require_values(weights, _COMPRESSED_MXFP4)
        return MXFP4
    if stored_as != "pack-quantized":
        require_values(weights, _COMPRESSED_FP8)
        return FP8
    require_values(weights, {"type": "int"})
    _require_one_of("num_bits", weights.get("num_bits"), INTEGER_BITS)
    _require_one_of("strategy", weights.get("strategy") or "group", ("group", "channel"))
    _require_one_of("actorder", weights.get("actorder") or None, (None, "weight", "static"))
    return PackQuantized(
        bits=weights["num_bits"],
        group_size=_group_size(weights.get("group_size")),
        has_zero_points=not weights.get("symmetric", True),
    )


def _compressed_pattern(target: str) -> str:
    return target.removeprefix("re:") if target.startswith("re:") else f"{re.escape(target)}$"


def _group_size(size: Any) -> int:
    if size in (None, -1):
        return _WHOLE_ROW
    if type(size) is not int or not is_valid_group_size(size):
        raise InputError(f"group_size is {size!r}, and must be 16, a multiple of 32, or -1")
    return size


def _read_awq(settings: Json) -> Scheme:
    _require_one_of("bits", settings.get("bits", settings.get("w_bit", 4)), (4,))
    for key in ("version", "format"):
        _require_one_of(key, (settings.get(key) or "gemm").lower(), ("gemm",))
    if settings.get("backend") == "llm-awq":
        raise InputError("backend is 'llm-awq', whose layout is not AutoAWQ's gemm")
    require_values(settings, {"zero_point": True})
    group_size = _group_size(settings.get("group_size", settings.get("q_group_size", 128)))
    skipped = make_rule(settings.get("modules_to_not_convert") or [], lambda part: f".*{re.escape(part)}", None)
    return Scheme(rules=(skipped, for_all_modules(Awq(bits=4, group_size=group_size))), quant_method="awq")


def _read_gptq(settings: Json) -> Scheme:
    """`dynamic` maps patterns of modules to their own settings. A pattern that starts with `-:` is not quantized."""
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    method = settings.get(key) or "gptq"
    _require_one_of(key, method, ("gptq", "gptq_v2"))
    require_values(settings, {"is_marlin_format": False, "pack_dtype": "int32"})
    for key in ("rotation", "adapter"):
        if settings.get(key):
            raise InputError(f"{key} is {settings[key]!r}, which is not supported")
    rules = []
    for pattern, changes in (settings.get("dynamic") or {}).items():
        weight_format = None if pattern.startswith("-:") else _gptq_format(method, settings | changes)
        rules.append(make_rule([pattern], lambda each: re.sub("^[+-]:", "", each), weight_format))
    return Scheme(rules=(*rules, for_all_modules(_gptq_format(method, settings))), quant_method=method)


def _gptq_format(method: str, settings: Json) -> BlockFormat:
    _require_one_of("bits", settings.get("bits"), INTEGER_BITS)
    group_size = _group_size(settings.get("group_size", 128))
    if settings.get("desc_act") and not settings.get("static_groups") and group_size != _WHOLE_ROW:
        raise InputError("desc_act is true, and groups of inputs that are not adjacent are not supported")
    return INTEGER_FORMATS[method](bits=settings["bits"], group_size=group_size)
