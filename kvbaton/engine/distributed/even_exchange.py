"""Expert parallelism on GPUs: an exchange whose shapes do not follow the routing, so a CUDA graph can hold it.

Every group's rows are padded to one number, and gathered by all the groups in the type that the experts multiply.
Each group runs its own experts on the rows that chose them, and adds up its subtrees of `kernels/expert_tree.py`.
Those sums go back to the rows' owners, which add up the rest of the tree. So the bits are those of a single rank.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.engine.distributed.experts import Experts, divide_experts
from kvbaton.engine.distributed.mesh import Axis
from kvbaton.engine.distributed.parallel_sizes import ROUND_ROWS
from kvbaton.engine.runner.batch import Batch
from kvbaton.kernels.expert_tree import children
from kvbaton.kernels.operands import Cache, Scaled
from kvbaton.kernels.ops import DeviceOps
from kvbaton.rounding import round_up

_NO_EXPERT = -1
_PADDING_BYTE = 0xFF  # as an int32, four of these are `_NO_EXPERT`
_ROW_ALIGNMENT = 64  # in bytes, so that kernels load a gathered row as widely as any other


class _Piece(NamedTuple):
    """A largest subtree whose experts all lie in one group."""

    experts: range
    group: int


def _pieces_of(experts: range, experts_by_group: list[range]) -> Iterator[_Piece]:
    for group, held in enumerate(experts_by_group):
        if held.start <= experts.start and experts.stop <= held.stop:
            yield _Piece(experts, group)
            return
    for child in children(experts):
        yield from _pieces_of(child, experts_by_group)


def _is_perfect(pieces: list[_Piece]) -> bool:
    """Tells whether a subtree is halved again and again, down to these pieces."""
    return len(pieces).bit_count() == 1 and len({len(piece.experts) for piece in pieces}) == 1


@dataclass
class _ShardSums:
    by_first_expert: dict[int, Tensor]

    def add_to(self, residual: Tensor, experts: slice) -> Tensor:
        return residual + self.by_first_expert[experts.start]


class EvenExchange:
    """Implements `ExpertParallel` for a tensor-parallel rank whose shards have these ranges of experts.

    If the number of groups is a power of two that divides the experts, a group has one piece, and returns one sum for
    each row. Otherwise it has a few pieces, and returns a sum for each of them.
    """

    def __init__(
        self,
        ops: DeviceOps,
        groups: Axis,
        shards: list[range],
        hidden_size: int,
        experts_per_token: int,
        load_experts: Callable[[slice], Experts],
    ) -> None:
        self._ops = ops
        self._groups = groups
        self._shards = shards
        self._hidden_size = hidden_size
        self._experts_per_token = experts_per_token
        experts_by_group = divide_experts(range(shards[0].start, shards[-1].stop), groups.size)
        self._pieces = [piece for shard in shards for piece in _pieces_of(shard, experts_by_group)]
        self._num_pieces = [sum(piece.group == group for piece in self._pieces) for group in range(groups.size)]
        own_ranges = [piece.experts for piece in self._pieces if piece.group == groups.rank]
        self._stacks = {own.start: load_experts(slice(own.start, own.stop)) for own in own_ranges}
        self._is_one_perfect_tree = len(shards) == 1 and len(self._pieces) == groups.size and _is_perfect(self._pieces)

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor, batch: Batch) -> _ShardSums:
        slots = batch.captured_slots
        if slots is None:
            return self._exchange(x, chosen, weights, self._most_rows(len(x)))
        # Padding repeats one row, so an idle group would otherwise send all its rows to the same few experts.
        chosen = chosen.view(len(slots), -1).masked_fill(slots[:, None] < 0, _NO_EXPERT).view(chosen.shape)
        return self._exchange(x, chosen, weights, len(x))

    def run_idle_pass(self) -> None:
        x = self._ops.empty(1, self._hidden_size).zero_()
        chosen = self._ops.empty(1, self._experts_per_token, dtype=torch.int32).fill_(_NO_EXPERT)
        weights = self._ops.empty(1, self._experts_per_token)
        self._exchange(x, chosen, weights, self._most_rows(1))

    def _most_rows(self, num_rows: int) -> int:
        """In a pass that is not captured, the groups' hosts tell each other. None waits for its device."""
        return max(count for (count,) in self._groups.all_gather_ints([num_rows]))

    def _exchange(self, x: Tensor, chosen: Tensor, weights: Tensor, num_padded_rows: int) -> _ShardSums:
        """Sends the rows in rounds, in each of which a rank gathers at most `ROUND_ROWS`."""
        any_stack = next(iter(self._stacks.values()))
        rounded = self._ops.round_rows(x, any_stack.gate_up)
        fields = [*rounded, chosen, weights] if isinstance(rounded, Scaled) else [rounded, chosen, weights]
        message = self._pack(fields, num_padded_rows)
        rounds = []
        for own_rows in message.split(max(1, ROUND_ROWS // self._groups.size)):
            piece_sums = self._run_pieces(_unpack(self._groups.all_gather(own_rows), like=fields))
            rounds.append(self._return_sums(piece_sums))
        sums = {}
        for shard, by_round in zip(self._shards, zip(*rounds, strict=True), strict=True):
            joined = torch.cat(by_round) if len(by_round) > 1 else by_round[0]
            sums[shard.start] = joined.view(num_padded_rows, self._hidden_size)[: len(x)]
        return _ShardSums(sums)

    def _pack(self, fields: list[Tensor], num_padded_rows: int) -> Tensor:
        """Puts each row's fields side by side, as bytes. A row of padding chooses no expert."""
        columns = [field.view(torch.uint8) for field in fields]
        num_rows = len(fields[0])
        num_bytes = sum(column.shape[1] for column in columns)
        unused = self._ops.empty(num_rows, round_up(num_bytes, _ROW_ALIGNMENT) - num_bytes, dtype=torch.uint8)
        message = torch.cat([*columns, unused], 1)
        if num_rows == num_padded_rows:
            return message
        return torch.nn.functional.pad(message, (0, 0, 0, num_padded_rows - num_rows), value=_PADDING_BYTE)

    def _run_pieces(self, fields: list[Tensor]) -> Tensor:
        """Returns this group's sums for all the groups' rows, as `[groups, own pieces, rows * hidden]`."""
        *row_fields, chosen, weights = fields
        rounded: Cache = Scaled(*row_fields) if len(row_fields) > 1 else row_fields[0]
        x = self._ops.as_rows(rounded)
        sums = [stack(x, chosen, weights, self._ops.zero, first) for first, stack in self._stacks.items()]
        by_owner = [piece_sum.view(self._groups.size, 1, -1) for piece_sum in sums]
        return torch.cat(by_owner, 1) if len(by_owner) > 1 else by_owner[0]

    def _return_sums(self, piece_sums: Tensor) -> list[Tensor]:
        """Sends each group the sums for its rows. Returns each shard's total for this group's rows, flattened."""
        groups = self._groups
        if groups.by_host and self._is_one_perfect_tree:
            return [self._return_host_by_host(piece_sums, *groups.by_host)]
        num_sent = [len(self._stacks)] * groups.size
        received = groups.all_to_all(piece_sums.flatten(0, 1), num_sent, self._num_pieces)  # [pieces, rows * hidden]
        return list(map(partial(self._add_up, received), self._shards))

    def _return_host_by_host(self, piece_sums: Tensor, within_host: Axis, across_hosts: Axis) -> Tensor:
        """A host's groups make up a subtree. They add it up first, so only one sum a host crosses the network."""
        by_place = piece_sums.view(across_hosts.size, within_host.size, -1).transpose(0, 1)
        from_this_host = within_host.even_all_to_all(by_place)  # [this host's groups, hosts, rows * hidden]
        host_sums = self._ops.add_parts(from_this_host.flatten(1), None).view(across_hosts.size, -1)
        return self._ops.add_parts(across_hosts.even_all_to_all(host_sums), None)

    def _add_up(self, received: Tensor, experts: range) -> Tensor:
        """Returns the sum of a subtree, from the sums of its pieces."""
        numbers = [number for number, piece in enumerate(self._pieces) if piece.experts.start in experts]
        own = slice(numbers[0], numbers[-1] + 1)
        if len(numbers) == 1:
            return received[own.start]
        if _is_perfect(self._pieces[own]):
            return self._ops.add_parts(received[own], None)
        left, right = children(experts)
        return self._add_up(received, left) + self._add_up(received, right)


def _unpack(message: Tensor, like: list[Tensor]) -> list[Tensor]:
    """Returns views of the fields that `_pack` was given."""
    fields = []
    start = 0
    for field in like:
        stop = start + field.shape[1] * field.itemsize
        fields.append(message[:, start:stop].view(field.dtype))
        start = stop
    return fields
