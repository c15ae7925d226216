"""Digesting a checkpoint without loading it gives the digest, and the refusals, of loading it."""

from dataclasses import replace
from itertools import product

import pytest
from safetensors.torch import load_file

from kvbaton.engine.cache.pool import PagePool
from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.checkpoint.digests import digest_share, weights_digest
from kvbaton.engine.checkpoint.loader import WeightLoader
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.distributed.group import TensorParallelGroup
from kvbaton.engine.distributed.mesh import Axis
from kvbaton.engine.distributed.parallel_sizes import split_layers
from kvbaton.engine.models.registry import FAMILIES, parse_config
from kvbaton.engine.models.rope import RotaryTables
from kvbaton.engine.options import EngineOptions
from kvbaton.kernels.reference import ReferenceOps
from tests.engine.models.deepseek_v4.test_checkpoints import WIDE, quantized
from tests.engine.models.test_fp8 import write_twins
from tests.support import tiny, tiny_v4


def by_loading(config, checkpoint):
    ops = ReferenceOps()
    loader = WeightLoader(checkpoint, ops, config.dtype, None, TensorParallelGroup(Axis(), config.num_shards))
    fields = PagePool(config.layout, 1, ops).fields_of("target")
    checkpoint.config.build(loader, fields, RotaryTables(config.context_length, 8, ops.device))
    return weights_digest(loader.read_digests)


def by_reading(checkpoint, num_shards=1, tp=1, dp=1, pp=1):
    reads = []
    stages = split_layers(checkpoint.config.num_hidden_layers, pp)
    for tp_rank, dp_rank, stage in product(range(tp), range(dp), stages):
        reads += digest_share(checkpoint, TensorParallelGroup(Axis(tp_rank, tp), num_shards), stage, Axis(dp_rank, dp))
    return weights_digest(reads)


def assert_same_digests(path, dp=1, **options):
    for num_shards in (1, 2):
        config = EngineConfig(EngineOptions(path, tp_slices=num_shards, **options))
        checkpoint = config.checkpoints["target"]
        expected = by_loading(config, checkpoint)
        assert by_reading(checkpoint, num_shards) == expected
        pp = min(2, checkpoint.config.num_hidden_layers)
        assert by_reading(checkpoint, num_shards, tp=num_shards, dp=dp, pp=pp) == expected


def test_every_family_has_its_tensors_splits_right(checkpoints):
    for path in checkpoints.values():
        assert_same_digests(path, dp=3)
    assert {open_checkpoint(path, parse_config).config.model_type for path in checkpoints.values()} == FAMILIES.keys()


@pytest.mark.parametrize("tied", [False, True])
def test_a_draft_head_is_read_again(tmp_path, tied):
    assert_same_digests(tiny.write_checkpoint(tmp_path, "deepseek", draft_vocab_size=101, tie_word_embeddings=tied))


def test_quantized_and_dummy_weights_are_read_with_their_scales(tmp_path):
    fp8, _ = write_twins(tmp_path / "fp8", skipped=())
    assert_same_digests(fp8, dp=2)
    fp4 = tiny_v4.write_checkpoint(tmp_path / "fp4", lambda tensors: quantized(tensors)[0], **WIDE)
    assert_same_digests(fp4, dp=2)
    tiny.edit_config(fp4, quantization_config={"quant_method": "fp8"}, expert_dtype="fp4")
    assert_same_digests(fp4, load_format="dummy")


def test_experts_of_mixed_formats_are_refused_only_with_expert_parallelism(tmp_path):
    mixed, _ = write_twins(tmp_path, skipped=("layers.1.mlp.experts.1.up_proj",))
    assert_same_digests(mixed)
    checkpoint = open_checkpoint(mixed, parse_config)
    refusal = r"only some of model\.layers\.1\.mlp\.experts\.\*\.up_proj are quantized"
    with pytest.raises(ValueError, match=refusal):
        by_reading(checkpoint, dp=2)
    with pytest.raises(ValueError, match=refusal):
        WeightLoader(checkpoint, ReferenceOps(), "float32", None, TensorParallelGroup(), data_parallel=Axis(0, 2))


def test_an_id_out_of_range_is_refused_without_loading(tmp_path):
    name = "layers.0.ffn.gate.tid2eid"
    path = tiny_v4.write_checkpoint(tmp_path, lambda tensors: tensors | {name: tensors[name] + 1})
    with pytest.raises(ValueError, match=f"{name} has a value outside 0 to 7"):
        by_reading(open_checkpoint(path, parse_config))


def test_the_tensors_need_not_come_from_safetensors_files(checkpoints):
    config = EngineConfig(EngineOptions(checkpoints["deepseek"]))
    checkpoint = config.checkpoints["target"]
    tensors = load_file(checkpoint.folder / "model.safetensors")

    class InMemory:
        headers = checkpoint.headers

        def open(self):
            return lambda name, region: tensors[name][region].contiguous()

    in_memory = replace(checkpoint, source=InMemory())
    assert by_loading(config, in_memory) == by_loading(config, checkpoint)
    tensors["model.norm.weight"] = tensors["model.norm.weight"] + 1
    assert by_loading(config, in_memory) != by_loading(config, checkpoint)
