"""Reads which quantization scheme a checkpoint's configs name, and refuses the schemes that cannot be served.

This happens before any weights are downloaded. The format of each real tensor is told by its header, in `formats.py`.
"""

from typing import Any

from kvbaton.engine.checkpoint.formats import FP8, MXFP4, WeightFormat
from kvbaton.engine.checkpoint.hub_config import require_values
from kvbaton.kernels.ops import FP8_BLOCK
from kvbaton.refusals import InputError

MODELOPT_FILE = "hf_quant_config.json"  # NVIDIA's ModelOpt may name its scheme only there
_BLOCK = [FP8_BLOCK, FP8_BLOCK]
_COMPRESSED_WEIGHTS = {
    "type": "float",
    "num_bits": 8,
    "strategy": "block",
    "block_structure": _BLOCK,
    "symmetric": True,
}


def read_usual_formats(raw: dict[str, Any]) -> list[WeightFormat]:
    """Returns the quantized formats that a `config.json` names. Refuses any other scheme, by the key that tells it."""
    settings = raw.get("quantization_config")
    if not settings:
        return []
    _check_quantization(settings)
    expert_dtype = settings.get("expert_dtype", raw.get("expert_dtype"))
    return [FP8, MXFP4] if expert_dtype == "fp4" else [FP8]


def _check_quantization(settings: Any) -> None:
    try:
        _check_modelopt_keys(settings)
        method = settings.get("quant_method")
        if method == "fp8":
            _check_fp8(settings)
        elif method == "compressed-tensors":
            _check_compressed_tensors(settings)
        else:
            raise InputError(f"quant_method is {method!r}, not one of fp8, compressed-tensors")
    except AttributeError:
        raise InputError("quantization_config is malformed: it and its groups must be objects") from None
    except ValueError as error:
        raise InputError(f"quantization_config: {error}") from None


def check_modelopt_file(model: str, content: dict[str, Any]) -> None:
    try:
        _check_modelopt_keys(content.get("quantization", content))
    except AttributeError:
        raise InputError(
            f"{model}: {MODELOPT_FILE} is malformed: quantization and its layers must be objects"
        ) from None
    except ValueError as error:
        raise InputError(f"{model}: {MODELOPT_FILE}: {error}") from None


def _check_modelopt_keys(settings: dict[str, Any]) -> None:
    """Checks the scheme that ModelOpt names for the whole model, for the experts or for each layer.

    Such a config may still have `quant_method: fp8`, whatever its scheme is.
    """
    layers = settings.get("quantized_layers") or {}
    for scope in (settings, *layers.values()):
        for key in ("quant_algo", "moe_quant_algo"):
            if scope.get(key) not in (None, "FP8_BLOCK_SCALES", "MIXED_PRECISION"):
                raise InputError(f"{key} is {scope[key]!r}, which is not supported; use the FP8 or bfloat16 checkpoint")


def _check_fp8(settings: dict[str, Any]) -> None:
    """Refuses FP8 whose scales are not for blocks of 128 x 128.

    In vLLM's format, which always has `activation_scheme`, no block size means one scale for each tensor. Only
    transformers reads a config that has neither key, and it assumes blocks of 128 x 128.
    """
    if "activation_scheme" in settings and settings.get("weight_block_size") is None:
        raise InputError(
            f"weight_block_size is missing, which means one scale for each tensor, and only {_BLOCK} is supported"
        )
    require_values(settings, {"fmt": "e4m3", "weight_block_size": _BLOCK})


def _check_compressed_tensors(settings: dict[str, Any]) -> None:
    if settings.get("format") not in (None, "float-quantized", "naive-quantized", "mixed-precision"):
        raise InputError(f"format is {settings['format']!r}, and only 'float-quantized' is supported")
    for group in settings.get("config_groups", {}).values():
        require_values(group.get("weights") or {}, _COMPRESSED_WEIGHTS)
    if settings.get("transform_config"):
        raise InputError("transform_config is set, and rotated weights are not supported")
    require_values(settings.get("sparsity_config") or {}, {"format": "dense"})
