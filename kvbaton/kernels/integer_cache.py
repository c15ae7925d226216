"""Defines the integer KV cache, and what attention rounds so that all its products are of integers.

A key or a query becomes *codes* and one scale. It is first *mixed*: each whole strip of 64 channels
is multiplied by an orthonormal Hadamard matrix. That keeps every dot product, and spreads an outlier
over its strip, so that it does not set the scale alone. Mixing twice gives the vector back.

An index key may have one channel more than its field has codes. That last channel is scaled like the
others, but is left *unrounded*, and does not set the scale.

The softmax's weights take in their keys' scales, and are rounded to bytes a block of keys at a time.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor

from kvbaton.kernels.operands import INTEGER_STRIP, Cache, Scaled

# So many keys' weights share a scale. The first keys have a block to themselves, because a head
# often gives them most of its weight, and the keys beside them would then be rounded to nothing.
FIRST_KEYS = 4
BLOCK_KEYS = 128
LARGEST_WEIGHT = 255
QUERY_OFFSET = 128  # is added to a query's int8 codes, as processors multiply unsigned bytes by signed ones
UNROUNDED_SHARE = 2.0**-16  # of an unrounded channel counts towards the scale, which is thus never far too small
TINY = 1e-30  # is divided by in place of zero


def is_integer(cache: Cache) -> bool:
    return isinstance(cache, Scaled) and not cache.values.is_floating_point()


def largest_code(dtype: torch.dtype, width: int) -> int:
    """Returns the largest code of that type with which a dot product cannot overflow int32."""
    return min(torch.iinfo(dtype).max, math.isqrt((2**31 - 1) // max(width, 1)))


def mix(x: Tensor) -> Tensor:
    """Mixes by butterflies, whose order fixes the bits. Channels after the last whole strip are kept."""
    whole = x.shape[-1] // INTEGER_STRIP * INTEGER_STRIP
    mixed = x[..., :whole]
    for half in (1, 2, 4, 8, 16, 32):
        first, second = mixed.unflatten(-1, (whole // (2 * half), 2, half)).unbind(-2)
        mixed = torch.stack([first + second, first - second], -2).flatten(-3)
    return torch.cat([mixed * INTEGER_STRIP**-0.5, x[..., whole:]], -1)


def quantize(x: Tensor, field: Tensor) -> Scaled:
    """Returns each vector's codes for that field, and the floats that lie beside them.

    Those are the scale, what QUERY_OFFSET adds to a dot product with the codes, and any unrounded
    channel's code. A NaN or an infinity makes the scale NaN.
    """
    width = field.shape[-1]
    mixed, unrounded = mix(x[..., :width].float()), x[..., width:].float()
    largest = torch.tensor(float(largest_code(field.dtype, width)), dtype=torch.float32)
    top = torch.cat([mixed, unrounded * UNROUNDED_SHARE], -1).abs().amax(-1, keepdim=True)
    inverse = largest / top.clamp_min(TINY)
    codes = (mixed * inverse).round().nan_to_num()
    excess = codes.sum(-1, keepdim=True) * QUERY_OFFSET if field.dtype == torch.int8 else torch.zeros_like(top)
    return Scaled(codes.to(field.dtype), torch.cat([top / largest + top * 0, excess, unrounded * inverse], -1))


def dequantize(values: Tensor, scales: Tensor) -> Tensor:
    scale, unrounded = scales[..., :1].double(), scales[..., 2:]
    return torch.cat([mix(values * scale), unrounded * scale], -1)


def rounded_query(query: Tensor, keys: Cache) -> Tensor:
    """Returns in float64 what a query stands for when it is multiplied by those keys."""
    if not (isinstance(keys, Scaled) and is_integer(keys) and query.shape[-1]):
        return query.double()
    return dequantize(*quantize(query, keys.values))


def rounded_weights(weights: Tensor, key_scales: Tensor) -> Tensor:
    """Returns what the softmax's `[heads, keys]` stand for when they are multiplied by int8 values."""
    edges = [0, *range(FIRST_KEYS, len(key_scales), BLOCK_KEYS), len(key_scales)]
    scaled = weights * key_scales
    for start, stop in pairwise(edges if len(key_scales) else []):
        block = scaled[:, start:stop]
        step = block.amax(1, keepdim=True).clamp_min(TINY) / LARGEST_WEIGHT
        block[:] = (block / step).round() * step
    return scaled / key_scales.clamp_min(TINY)
