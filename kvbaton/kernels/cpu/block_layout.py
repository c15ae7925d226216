"""Says where the parts of a packed block-quantized weight lie, and those of the rounded rows that it multiplies.

A *panel* is BLOCK_PANEL adjacent outputs, and a *block* is ROUNDING_BLOCK adjacent inputs. The layout is the same on
every instruction set.

**Codes.** A panel's blocks follow each other, and each is `bits` *lines*. A line has a 32-bit word for each output.
A dot instruction takes a *quad*, which is four adjacent inputs in the four bytes of a word. So codes are cut into bit
planes, and a plane that is n bits wide takes n lines: quad q is in line `q % n`, from bit `n * (q // n)` of each byte.

**Factors.** A panel has one row of bytes, with its factors one after another, each as `[spans, BLOCK_PANEL]`.

**Rounded rows** are stored as `[blocks, rows, RECORD_WORDS]`, so that the rows of one block are adjacent.
"""

from dataclasses import dataclass
from typing import NamedTuple

from kvbaton.kernels.block_sizes import ROUNDING_BLOCK
from kvbaton.kernels.cpu.arguments import Constant

BLOCK_PANEL = 32
QUADS = ROUNDING_BLOCK // 4  # in a block
LINE_BYTES = 4 * BLOCK_PANEL

# A *record* is one block of one row. It has the quads of int8 values, and then these words: the float32 scale,
# the negated sum of the values, and that of each half of them.
RECORD_SCALE = QUADS
RECORD_SUM = QUADS + 1
RECORD_HALF_SUMS = QUADS + 2
RECORD_WORDS = QUADS + 4

# A panel's *extent* is three int64s: the line at which its codes start, its first block, and the end of its blocks.
# The blocks outside it are all zeros, and are not stored.
EXTENT_LINE, EXTENT_FIRST, EXTENT_END = range(3)

_PLANE_WIDTHS = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}


class Plane(NamedTuple):
    first_bit: int  # of a code. It is also the plane's first line in a block
    width: int


class FactorType(NamedTuple):
    dtype: str  # as torch names it
    itemsize: int
    span: int


@dataclass(frozen=True)
class BlockLayout(Constant):
    """Has all that a product must know of a weight's type. The fields are those of a `BlockWeight`."""

    bits: int
    zero: int
    table: tuple[int, ...]  # unsigned bytes, from which `zero` is subtracted too
    scales: tuple[FactorType, ...]
    offsets: tuple[FactorType, ...]
    zero_points: tuple[FactorType, ...]  # one, or none

    @property
    def planes(self) -> list[Plane]:
        widths = _PLANE_WIDTHS[self.bits]
        return [Plane(sum(widths[:number]), width) for number, width in enumerate(widths)]

    @property
    def factors(self) -> tuple[FactorType, ...]:
        """Lists the factors in the order in which they are stored."""
        return self.scales + self.offsets + self.zero_points

    @property
    def parts(self) -> int:
        """Returns into how many parts the factors' spans cut a block, which is 1 or 2."""
        return 2 if any(factor.span < ROUNDING_BLOCK for factor in self.factors) else 1

    @property
    def largest_code(self) -> int:
        return max(self.table, default=2**self.bits - 1)
