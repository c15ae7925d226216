"""Limits the routed experts in a reply, and encodes them as SGLang does."""

import base64
import math
from collections.abc import Iterator

import numpy as np

from kvbaton.engine.models.routed_experts import ID_TYPE
from kvbaton.server.api.http.errors import ApiError
from kvbaton.server.api.http.lazy_json import LazyString

MAX_EXPERT_IDS = 1 << 26
_IDS_PER_PIECE = 3 << 12  # a multiple of three, so that the pieces' base64 joins up


def check_experts_fit(shape: tuple[int, int] | None, num_tokens: int) -> None:
    if shape is None:
        message = "needs workers with --enable-return-routed-experts"
        raise ApiError(400, message, "return_routed_experts")
    if num_tokens * math.prod(shape) > MAX_EXPERT_IDS:
        limit = MAX_EXPERT_IDS // math.prod(shape)
        message = f"a reply may hold those of at most {limit} tokens, "
        message += "counting each choice's prompt and max_tokens"
        raise ApiError(400, message, "return_routed_experts")


def bytes_per_token(shape: tuple[int, int] | None) -> int:
    return math.prod(shape) * ID_TYPE.itemsize if shape else 0


def encode_experts(experts: bytearray) -> LazyString:
    """Returns the ids as little-endian int32, in base64."""
    return LazyString(_base64_pieces(experts))


def _base64_pieces(experts: bytearray) -> Iterator[bytes]:
    piece_bytes = _IDS_PER_PIECE * ID_TYPE.itemsize
    for start in range(0, len(experts), piece_bytes):
        ids = np.frombuffer(experts[start : start + piece_bytes], ID_TYPE)
        yield base64.b64encode(ids.astype("<i4").tobytes())
