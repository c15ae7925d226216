"""How a worker's ranks are arranged, and which layers each pipeline stage has. Imports no torch."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

# A rank receives about this many rows for its experts at once, however the data-parallel groups' rows are routed.
ROUND_ROWS = 8192


class RankCoordinates(NamedTuple):
    """Where a rank stands in its worker."""

    stage: int  # the pipeline stage
    group: int  # the data-parallel group
    tp_rank: int


class ParallelSizes(NamedTuple):
    """The sizes of tensor, data and pipeline parallelism. A *group* here is a data-parallel group.

    Ranks are numbered stage by stage, so a host has whole stages where it can. With two of each:

                       group 0    group 1
        last stage     0  1       2  3        ranks 0 and 2 lead their groups
        first stage    4  5       6  7

    The last stage comes first because it samples, so a step's results arise beside the scheduler.
    """

    tp: int = 1
    dp: int = 1
    pp: int = 1

    @property
    def num_ranks(self) -> int:
        return self.tp * self.dp * self.pp

    def coordinates_of(self, rank: int) -> RankCoordinates:
        stages_from_last, rank_in_stage = divmod(rank, self.dp * self.tp)
        group, tp_rank = divmod(rank_in_stage, self.tp)
        return RankCoordinates(stage=self.pp - 1 - stages_from_last, group=group, tp_rank=tp_rank)

    def ranks_of(self, group: int) -> list[int]:
        """Returns a data-parallel group's ranks, with its leader first."""
        return [rank for rank in range(self.num_ranks) if self.coordinates_of(rank).group == group]

    def leader_of(self, group: int) -> int:
        return group * self.tp

    def is_leader(self, rank: int) -> bool:
        return rank == self.leader_of(self.coordinates_of(rank).group)


class Stage(NamedTuple):
    """One pipeline stage's layers.

    The last stage also has what follows the layers: the head, the MTP layer and any draft model.
    """

    layers: range
    is_last: bool

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    def has(self, layer: int | None) -> bool:
        """Tells whether a layer is here. None, or too high a number, means what follows them."""
        if layer is None or layer >= self.layers.stop:
            return self.is_last
        return layer in self.layers


def split_layers(
    num_layers: int, num_stages: int, allowed_starts: Sequence[int] | None = None, num_draft_layers: int = 0
) -> list[Stage]:
    """Splits the layers evenly. Extra ones go to the first stages, as the last has other work.

    That leaves the last stage room for one draft layer. If it has more, it gives up some of its own layers.

    Each stage then moves its start to the nearest allowed layer that leaves one for each later stage.
    """
    num_extra = max(0, num_draft_layers - 1)
    num_in_last = max(1, (num_layers + num_extra) // num_stages - num_extra)
    per_stage, left_over = divmod(num_layers - num_in_last, max(1, num_stages - 1))
    earlier_sizes = [per_stage + (stage < left_over) for stage in range(num_stages - 1)]
    allowed = allowed_starts or range(num_layers)
    starts = [0]
    for even_start in accumulate(earlier_sizes):
        num_later = num_stages - len(starts) - 1
        choices = allowed[allowed.index(starts[-1]) + 1 : len(allowed) - num_later]
        starts.append(min(choices, key=lambda start: abs(start - even_start)))
    ranges = [range(start, stop) for start, stop in pairwise([*starts, num_layers])]
    return [Stage(layers, is_last=layers.stop == num_layers) for layers in ranges]
