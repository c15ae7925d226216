"""Says how work is cut into programs on each card. None of this has been tuned on a card."""

from typing import NamedTuple

from kvbaton.kernels.cards import Card
from kvbaton.rounding import cdiv

# One op may take so much. Past that, index scores are computed a few rows at a time.
SCRATCH_BYTES = 512 << 20
_STREAMED_VALUES = 2048  # in a tile of a kernel that only streams
_LEAST_TILE_OUTPUTS = 64
_FEW_PROGRAMS = 64
_ENOUGH_PROGRAMS = 96


class MatmulTile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int  # at most; fewer if shared memory is short


class Tiling(NamedTuple):
    # These may follow the batch, and must change no bit.
    matmul_tiles: tuple[MatmulTile, ...] = (
        MatmulTile(16, 64, 4, 6),
        MatmulTile(64, 64, 4, 4),
        MatmulTile(128, 128, 8, 4),
    )
    most_split_rows: int = 32  # rows times tiles of heads. Above it, no row's attention is split
    index_programs: int = 1024  # the number to aim for
    index_rows: int = 4
    top_k_tile: int = 8192
    index_stages: int = 3
    attention_stages: int = 3
    attention_registers: int | None = 232  # given all 255, ptxas loads keys too early, and then spills

    # These are part of the numerics.
    attention_keys: int = 64
    attention_heads: int = 64
    attention_warps: int = 8  # for 16 heads in a program. More heads always get eight warps
    window_warps: int = 4  # fewer, since each warp repeats the search for a key, which is longer here
    index_keys: int = 64
    index_warps: int = 4
    logits_block: int = 4096
    shortlist: int = 256

    # Of the inputs of a block weight, a thread takes so many pairs in a row. It changes no bit.
    pairs_in_a_run: int = 1

    def matmul_tile(self, rows: int) -> MatmulTile:
        """A wider tile than the batch only wastes work, and a narrower one reads the weights again."""
        small, medium, large = self.matmul_tiles
        if rows <= small.rows:
            return small
        return medium if rows <= 3 * medium.rows else large


def tiling_for(card: Card) -> Tiling:
    match card.capability:
        case 80:  # shared memory has room for only 16 heads' queries
            return Tiling(attention_heads=16, window_warps=8, index_keys=128, index_stages=2, pairs_in_a_run=2)
        case 89:  # as for 80, and shared memory has no room for prefetched keys either
            for_attention = Tiling(attention_heads=16, attention_warps=4, attention_stages=1)
            return for_attention._replace(index_keys=128, index_stages=2, pairs_in_a_run=2)
        case 100:  # the sums of 64 heads would go to tensor memory, which has too few columns
            for_attention = Tiling(attention_heads=32, attention_warps=4, attention_registers=None)
            return for_attention._replace(index_keys=128, index_stages=2, index_warps=8, pairs_in_a_run=16)
    return Tiling()


def power_of_two(width: int, least: int = 16) -> int:
    return max(least, 1 << (width - 1).bit_length())


def num_parts(stack: int, outputs: int, steps: int) -> int:
    """Returns into how many parts a matrix's inputs are cut, so that even one row keeps most SMs
    reading.
    """
    programs = stack * cdiv(outputs, _LEAST_TILE_OUTPUTS)
    if programs >= _FEW_PROGRAMS:
        return 1
    return max(1, min(cdiv(_ENOUGH_PROGRAMS, programs), steps // 2))


def streaming(rows: int, width: int, whole: bool = False) -> tuple[tuple[int, int], dict[str, int]]:
    """Returns a grid, and the arguments that describe its tile. A kernel that sums rows needs them
    `whole`.
    """
    columns = power_of_two(width) if whole else min(power_of_two(width), _STREAMED_VALUES)
    height = max(1, _STREAMED_VALUES // columns)
    warps = max(4, min(16, columns // 1024))
    grid = (cdiv(rows, height), cdiv(width, columns))
    return grid, {"ROWS": height, "COLUMNS": columns, "num_warps": warps}
