"""Data-parallel groups hold each other's experts, so all must run the same passes, whatever requests each has."""

from collections.abc import Collection

from kvbaton.engine.distributed.mesh import Axis

_MAX_WEIGHT_SETS = 2
_NO_PASSES = (0, -1)


def _number(weights_id: bytes) -> int:
    return int.from_bytes(weights_id[:7])


def agree_on_passes(groups: Axis, wanted: dict[bytes, int], weights_ids: Collection[bytes]) -> dict[bytes, int]:
    """`wanted` has this group's passes of the MTP layer, for each set of weights that it has rows for.

    Returns the most that any group wants, in the same order on all. `weights_ids` are those of the loaded weights.
    """
    if groups.size == 1:
        return wanted
    pairs = [(_number(key), num_passes) for key, num_passes in wanted.items()]
    pairs += [_NO_PASSES] * (_MAX_WEIGHT_SETS - len(pairs))
    gathered = groups.all_gather_ints([value for pair in pairs for value in pair])
    all_pairs = {pair for values in gathered for pair in zip(values[::2], values[1::2], strict=True)} - {_NO_PASSES}
    keys = {_number(key): key for key in list(weights_ids)}
    return {keys[number]: num_passes for number, num_passes in sorted(all_pairs)}  # a key's highest comes last
