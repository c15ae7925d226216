"""Keeps data-parallel groups in lockstep.

Each group holds some of the others' experts, so all must run the same passes, whatever requests
each has.
"""

from collections.abc import Iterable

from kvbaton.engine.distributed.mesh import Axis

_MAX_WEIGHT_SETS = 2
_NO_BATCH = -1  # in place of a draft depth


def _as_int64(weights_id: bytes) -> int:
    return int.from_bytes(weights_id[:7])


def agree_on_batches(
    groups: Axis,
    own_depths: dict[bytes, int],
    loaded_ids: Iterable[bytes],
) -> dict[bytes, int]:
    """Returns each set of weights that any group has rows for, with the deepest draft in any group.

    `own_depths` says the same for this group alone. The result has the same order in every group.
    """
    if groups.size == 1:
        return own_depths
    own_values: list[int] = []
    for weights_id, depth in own_depths.items():
        own_values += [_as_int64(weights_id), depth]
    own_values += [0, _NO_BATCH] * (_MAX_WEIGHT_SETS - len(own_depths))

    deepest: dict[int, int] = {}
    for values in groups.all_gather_ints(own_values):
        for number, depth in zip(values[::2], values[1::2], strict=True):
            if depth != _NO_BATCH:
                deepest[number] = max(depth, deepest.get(number, 0))
    id_by_number = {_as_int64(weights_id): weights_id for weights_id in loaded_ids}
    return {id_by_number[number]: deepest[number] for number in sorted(deepest)}
