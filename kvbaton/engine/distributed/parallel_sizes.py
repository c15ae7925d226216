"""How a worker's ranks are arranged, and which layers each pipeline stage has. Imports no torch."""

from itertools import accumulate, pairwise
from typing import NamedTuple


class Place(NamedTuple):
    """Where a rank stands in its worker."""

    stage: int
    group: int
    tp_rank: int


class ParallelSizes(NamedTuple):
    """Ranks are numbered stage by stage, so a host has whole stages where it can. With two of everything:

                       group 0    group 1
        last stage     0  1       2  3        ranks 0 and 2 lead their groups
        first stage    4  5       6  7

    The last stage comes first because it samples, so a step's results arise where the scheduler is.
    """

    tp: int = 1
    dp: int = 1
    pp: int = 1

    @property
    def num_ranks(self) -> int:
        return self.tp * self.dp * self.pp

    def place_of(self, rank: int) -> Place:
        stages_from_last, rank_in_stage = divmod(rank, self.dp * self.tp)
        return Place(self.pp - 1 - stages_from_last, *divmod(rank_in_stage, self.tp))

    def ranks_of(self, group: int) -> list[int]:
        """Its leader comes first."""
        return [rank for rank in range(self.num_ranks) if self.place_of(rank).group == group]

    def leader_of(self, group: int) -> int:
        return group * self.tp

    def is_leader(self, rank: int) -> bool:
        return rank == self.leader_of(self.place_of(rank).group)


class Stage(NamedTuple):
    """The last stage also has all that follows the layers: the head, the MTP layer and any draft model."""

    layers: range
    is_last: bool

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    def has(self, layer: int | None) -> bool:
        """None, or a number past the layers, stands for what follows them."""
        if layer is None or layer >= self.layers.stop:
            return self.is_last
        return layer in self.layers


def split_layers(num_layers: int, num_stages: int) -> list[Stage]:
    """Layers that are left over go to the earlier stages, since the last has other work."""
    each, left_over = divmod(num_layers, num_stages)
    edges = accumulate((each + (number < left_over) for number in range(num_stages)), initial=0)
    return [Stage(range(start, stop), is_last=stop == num_layers) for start, stop in pairwise(edges)]
