"""Keeps data-parallel groups in lockstep.

Each group holds some of the others' experts, so all must run the same passes, whatever requests
each has.
"""

from collections.abc import Iterable
from typing import NamedTuple

from kvbaton.engine.distributed.mesh import Axis

_MAX_WEIGHT_SETS = 2
_NO_BATCH = -1  # in place of a set of weights


class BatchBounds(NamedTuple):
    """Bounds a step's batch on one set of weights. Only groups that pad their passes alike fill in the last three."""

    depth: int  # the most drafts that a sequence asks for
    num_drafting: int = 0  # the sequences that ask for any
    num_rows: int = 0  # with all the drafts
    context: int = 0  # every position is below this


def _as_int64(weights_id: bytes) -> int:
    return int.from_bytes(weights_id[:7])


def agree_on_batches(
    groups: Axis,
    own_bounds: dict[bytes, BatchBounds],
    loaded_ids: Iterable[bytes],
) -> dict[bytes, BatchBounds]:
    """Returns each set of weights that any group has rows for, with bounds that hold in every group.

    `own_bounds` says the same for this group alone. The result has the same order in every group.
    """
    if groups.size == 1:
        return own_bounds
    width = 1 + len(BatchBounds._fields)
    own_values: list[int] = []
    for weights_id, bounds in own_bounds.items():
        own_values += [_as_int64(weights_id), *bounds]
    own_values += [_NO_BATCH] * (_MAX_WEIGHT_SETS * width - len(own_values))

    bounds_by_number: dict[int, list[list[int]]] = {}
    for values in groups.all_gather_ints(own_values):
        for start in range(0, len(values), width):
            if values[start] != _NO_BATCH:
                bounds_by_number.setdefault(values[start], []).append(values[start + 1 : start + width])
    id_by_number = {_as_int64(weights_id): weights_id for weights_id in loaded_ids}
    agreed = {}
    for number in sorted(bounds_by_number):
        by_field = zip(*bounds_by_number[number], strict=True)
        agreed[id_by_number[number]] = BatchBounds(*map(max, by_field))
    return agreed
