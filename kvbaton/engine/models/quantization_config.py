"""A config's `quantization_config`. Weights may be FP8 with block scales; activations are never rounded."""

from typing import Any

from kvbaton.engine.models.hub_config import require_values
from kvbaton.kernels.ops import FP8_BLOCK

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
        method = settings.get("quant_method") or settings.get("quant_algo")
        if method == "fp8":
            require_values(settings, {"fmt": "e4m3", "weight_block_size": _BLOCK})
        elif method == "compressed-tensors":
            _check_compressed_tensors(settings)
        else:
            raise ValueError(f"quant_method is {method!r}, not one of fp8, compressed-tensors")
    except AttributeError:
        raise ValueError("quantization_config is malformed: it and its groups must be objects") from None
    except ValueError as error:
        raise ValueError(f"quantization_config: {error}") from None
    return True


def _check_compressed_tensors(settings: dict[str, Any]) -> None:
    if settings.get("format") not in (None, "float-quantized", "naive-quantized", "mixed-precision"):
        raise ValueError(f"format is {settings['format']!r}, and only 'float-quantized' is supported")
    for group in settings.get("config_groups", {}).values():
        require_values(group.get("weights") or {}, _COMPRESSED_WEIGHTS)
    if settings.get("transform_config"):
        raise ValueError("transform_config is set, and rotated weights are not supported")
    require_values(settings.get("sparsity_config") or {}, {"format": "dense"})
