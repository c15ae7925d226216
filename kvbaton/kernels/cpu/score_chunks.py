"""Cuts a batch's rows into chunks whose index scores stay in cache, so that long contexts need no more memory."""

from collections.abc import Iterator

from torch import Tensor

from kvbaton.kernels.cpu.launch import Launcher
from kvbaton.rounding import round_up

_SCORES = 1 << 20  # that are kept at once
_FEWEST_ROWS = 32  # among which a kernel shares the reading of a key
_WHOLE_KEYS = 128  # a kernel may write scores up to the next multiple of this


def score_chunks(launcher: Launcher, num_rows: int, num_keys: int) -> Iterator[tuple[slice, Tensor]]:
    """Yields each chunk's rows, and room for their scores, which the next chunk uses again."""
    rows_at_once = min(num_rows, max(_FEWEST_ROWS, _SCORES // num_keys))
    scores = launcher.empty(rows_at_once, round_up(num_keys, _WHOLE_KEYS))
    for start in range(0, num_rows, rows_at_once):
        yield slice(start, start + rows_at_once), scores[: num_rows - start]
