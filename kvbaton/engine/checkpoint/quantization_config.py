"""Tells from a checkpoint's configs how its weights are quantized, and refuses the schemes that cannot be served."""

from typing import Any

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


def check_quantization(settings: Any) -> bool:
    """Whether the checkpoint is FP8. Refuses any other scheme, by the key that tells it."""
    if not settings:
        return False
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
    return True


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
    """ModelOpt names a scheme for the whole model, for the experts or for each layer, and may leave `fp8` beside it."""
    for group in (settings, *(settings.get("quantized_layers") or {}).values()):
        for key in ("quant_algo", "moe_quant_algo"):
            if group.get(key) not in (None, "FP8_BLOCK_SCALES", "MIXED_PRECISION"):
                raise InputError(f"{key} is {group[key]!r}, which is not supported; use the FP8 or bfloat16 checkpoint")


def _check_fp8(settings: dict[str, Any]) -> None:
    """In vLLM's format, which always has `activation_scheme`, no block size means one scale for each tensor.

    Only transformers reads a config that has neither key, and it assumes our blocks.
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
