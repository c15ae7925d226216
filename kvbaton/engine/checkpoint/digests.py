"""The weights' digest, which is part of the fingerprint. Loading a model gives it, and so does `digest_share`."""

from collections.abc import Iterator

from kvbaton.engine.cache.keys import digest
from kvbaton.engine.checkpoint.checkpoint import Checkpoint, CheckpointConfig
from kvbaton.engine.checkpoint.reader import WeightReader
from kvbaton.engine.checkpoint.tensor_source import Region
from kvbaton.engine.checkpoint.tensor_spec import Split, TensorSpec
from kvbaton.engine.distributed.group import Shard, TensorParallelGroup
from kvbaton.engine.distributed.mesh import Axis
from kvbaton.engine.distributed.parallel_sizes import Stage


def weights_digest(read_digests: list[int]) -> str:
    """Combines the reads of all the ranks. Order and repeats do not count, so neither does the number of ranks."""
    return digest(repr(sorted(set(read_digests))).encode(), size=8).hex()


def digest_share(
    checkpoint: Checkpoint[CheckpointConfig], group: TensorParallelGroup, stage: Stage, data_parallel: Axis
) -> list[int]:
    """Reads one rank's share of a checkpoint, keeps none of it, and returns the digests of the reads.

    It refuses what loading would refuse, and all the ranks' reads together give the digest that loading would give.
    So an update can be checked where its weights would not fit beside the old ones.
    """
    if data_parallel.size > 1:
        checkpoint.check_experts_stored_alike()
    reader = WeightReader(checkpoint)
    shards = group.shard(lambda shard: shard).shards
    tensors = checkpoint.config.tensors
    # A draft layer may have fewer experts than the others. Each layer lists its experts in ascending order.
    num_experts = {spec.layer: spec.expert + 1 for spec in tensors.values() if spec.expert is not None}
    experts = {layer: _own_experts(count, group.ranks, data_parallel) for layer, count in num_experts.items()}
    for name, spec in tensors.items():
        on_this_stage = stage.is_first if spec.is_embedding else stage.has(spec.layer)
        on_this_rank = spec.expert is None or spec.expert in experts[spec.layer]
        if not (on_this_stage and on_this_rank):
            continue
        if spec.split is Split.MAPPED:
            reader.map_table(name)
        elif reader.is_in_blocks(name):
            for _ in reader.read_blocks(name, slice(0, spec.shape[0])):
                pass  # decoding makes the refusals
        else:
            for region in _regions(spec, shards):
                reader.read_stored(name, region)
    return reader.read_digests


def _own_experts(num_experts: int, tensor_parallel: Axis, data_parallel: Axis) -> range:
    """Divides the experts among a stage's ranks, first by tensor-parallel rank and then by data-parallel group."""
    rank = tensor_parallel.rank * data_parallel.size + data_parallel.rank
    num_ranks = tensor_parallel.size * data_parallel.size
    return range(rank * num_experts // num_ranks, (rank + 1) * num_experts // num_ranks)


def _regions(spec: TensorSpec, shards: list[Shard]) -> Iterator[Region]:
    """Yields the regions of a tensor that `WeightLoader` reads for these shards, spelled as it spells them."""
    if spec.split is Split.WHOLE:
        yield ()
        return
    num_rows, num_columns = spec.shape
    all_rows = slice(0, num_rows)
    all_columns = slice(0, num_columns)
    if spec.split is Split.REPLICATED:
        yield all_rows, all_columns
        return
    for shard in shards:
        match spec.split:
            case Split.OUTPUTS:
                yield shard.part_of(num_rows), all_columns
            case Split.INPUTS:
                yield all_rows, shard.part_of(num_columns)
            case Split.ROWS:
                yield (shard.part_of(num_rows),)
        if spec.draft_rows:
            yield (shard.part_of(spec.draft_rows),)
