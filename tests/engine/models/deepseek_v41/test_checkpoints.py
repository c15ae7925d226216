"""DeepSeek-V4.1's configs and files: what is refused, what the published sizes come to, and the mapped tables."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models

from gpu_checks.geometries import V41_FLASH
from kvbaton.engine.checkpoint import mapped_table
from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.models.deepseek_v41.engram_settings import classify_tokens
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.scheduler.sequence import SequenceParams
from kvbaton.refusals import InputError
from tests.engine.checkpoint.test_digests import assert_same_digests, by_reading
from tests.engine.test_weight_updates import answer_of, update
from tests.support import tiny, tiny_v41
from tests.support.plain_v41 import token_classes

TABLE = "layers.0.engram.embed.weight"
REQUEST = [(tiny.prompt(9), SequenceParams(max_tokens=2, logprobs=0))]


def small(folder, edit=dict, **changes):
    return tiny_v41.write_checkpoint(folder, edit, **tiny_v41.ONE_SOURCE | changes)


def small_and_quantized(folder, edit=dict):
    raw = tiny_v41.HUB | tiny_v41.ONE_SOURCE | tiny_v41.QUANTIZED
    return small(folder, lambda tensors: edit(tiny_v41.quantized(tensors, raw)[0]), **tiny_v41.QUANTIZED)


def with_last_row(value):
    return lambda tensors: tensors | {TABLE: tensors[TABLE].index_fill(0, torch.tensor([659]), value)}


@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        ({"compress_ratios": [0, 4, 4, 1, 1, 1]}, "compress_ratios has 4, not one of 0, 1, 2"),
        ({"compress_ratios": [0, 2]}, "compress_ratios must cover every layer"),
        ({"compress_ratios": None}, "compress_ratios is missing"),
        ({"compress_ratios": [2, 2, 2, 1, 1, 1]}, "compress_ratios has 2 for layer 0, but not for the last of kv_"),
        ({"kv_source_layer_ids": [1]}, "compress_ratios has 1 for layer 3"),
        ({"kv_source_layer_ids": [1, 3, 5]}, "has layer 5, which index_source_layer_ids lacks"),
        ({"kv_source_layer_ids": [3, 1]}, r"kv_source_layer_ids is \[3, 1\], and must be a list of layers below 6"),
        ({"index_source_layer_ids": [0, 1, 3]}, "has layer 0, for which compress_ratios has 0"),
        ({"candidate_source_layer_id": 2}, "candidate_source_layer_id is 2, which index_source_layer_ids lacks"),
        ({"candidate_source_layer_id": 1}, "must not change after candidate_source_layer_id"),
        ({"candidate_block_size": None}, "candidate_block_size is missing"),
        ({"candidate_topk_blocks": 1}, "may leave only 1 entries, which is less than index_topk"),
        ({"engram_num_embeddings": [660, 863]}, r"but the heads' primes add up to \[660, 864\]"),
        ({"engram_num_embeddings": 660}, "engram_num_embeddings is 660"),
        ({"engram_n_heads": "2"}, "engram_n_heads is '2', and must be an integer from 1 to"),
        ({"engram_hashes": [[1], [2]]}, "multipliers or primes are not those that its sizes give"),
        ({"num_hash_layers": 1}, "num_hash_layers is 1, and only 0 is supported"),
        ({"gate_temp": 2.0}, "gate_temp is 2.0, and only 1 is supported"),
        ({"num_nextn_predict_layers": 1}, "this family has no MTP layer"),
    ],
    ids=str,
)
def test_a_bad_config_is_refused_by_its_key(changes, refusal):
    with pytest.raises(InputError, match=refusal):
        parse_config(tiny_v41.HUB | changes)


@pytest.mark.parametrize(
    "name",
    [
        TABLE,
        "layers.0.engram.embed.scale",
        "layers.0.engram.wkv.scale",
        "layers.0.engram.k_weight",
        "layers.0.attn.compressor.wgate.weight",
        "layers.0.attn.indexer.wk.weight",
        "layers.1.attn.indexer.weights_proj.weight",
    ],
)
def test_a_missing_or_misshapen_tensor_is_refused_by_name(tmp_path, name):
    lacking = small_and_quantized(tmp_path / "lacking", lambda all: {key: all[key] for key in all if key != name})
    with pytest.raises(InputError, match=f"lacks the tensor .*{name.removesuffix('scale')}"):
        open_checkpoint(lacking, parse_config)
    cut = small_and_quantized(tmp_path / "cut", lambda all: all | {name: all[name][1:].clone()})
    with pytest.raises(InputError, match=rf"{name} is \[\d+, \d+\], but (its config says|blocks of (1|32) x 32)"):
        open_checkpoint(cut, parse_config)


def test_the_tokenizer_must_give_the_configs_classes(tmp_path):
    path = small(tmp_path, engram_compressed_vocab_size=100)
    with pytest.raises(InputError, match="engram_compressed_vocab_size is 100, but the tokenizer has 231 classes"):
        open_checkpoint(path, parse_config)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match=r"tokenizer\.json cannot be read"):
        open_checkpoint(path, parse_config)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"lacks tokenizer\.json"):
        open_checkpoint(path, parse_config)


def test_tokens_that_differ_in_case_accents_or_spaces_share_a_class():
    alike = [
        ["cafe", " Café", "CAFE\u0301\n", "\uff43afe"],
        [" ", "\t\n", "\u00a0"],
        ["a b", "a\r\n b"],
        ["\u0301"],
        ["\u0300"],
    ]
    tokens = [token for group in alike for token in group]
    tokenizer = Tokenizer(models.WordLevel({token: id for id, token in enumerate(tokens)}, " "))
    expected = [number for number, group in enumerate(alike) for _ in group]
    assert classify_tokens(tokenizer.to_str().encode()) == token_classes(tokenizer) == expected


def test_the_published_model_has_the_published_hashes_and_sizes(tmp_path):
    """The multipliers come from numpy's generator, so this also notices a numpy whose stream is another."""
    config = EngineConfig(EngineOptions(tiny.edit_config(tmp_path, **V41_FLASH), load_format="dummy"))
    first, second = config.model.engram.hashes.values()
    assert first.multipliers == (76632096046245, 4839876093313, 35959672319349, 73987337458391)
    assert second.multipliers == (67716810739261, 51510806800915, 30921347202721, 82619226485591)
    assert [sum(first.primes), sum(second.primes)] == [384_006_168, 384_016_682]
    assert round(config.mapped_bytes / 2**30) == 189 and 290e9 < config.weight_bytes < 320e9
    by_token = [field for field in config.layout.offsets if not field.is_ring]
    assert sum(field.num_bytes for field in by_token) == 3200 * config.page_size
    assert config.model.stage_starts == [0, 1, 2, 8, 14, 20]


@pytest.mark.parametrize(
    ("changes", "starts"),
    [
        ({}, [0, 1, 3]),
        ({"compress_ratios": [0, 2, 0, 1, 0, 1], "index_source_layer_ids": [1, 3]}, [0, 1, 2, 3]),
        ({"kv_source_layer_ids": [1, 3, 4]}, [0, 1, 3]),
        ({"kv_source_layer_ids": [1, 3, 4], "candidate_source_layer_id": -1}, [0, 1, 3, 4]),
    ],
    ids=str,
)
def test_stages_start_only_where_no_layer_reads_an_earlier_ones_state(tmp_path, changes, starts):
    path = tiny.edit_config(tmp_path, **tiny_v41.HUB | changes)

    def stages(pp_size):
        return EngineConfig(EngineOptions(path, load_format="dummy", pp_size=pp_size)).stages

    assert [stage.layers.start for stage in stages(len(starts))] == starts
    assert [stage.layers for stage in stages(2)] == [range(3), range(3, 6)]
    with pytest.raises(InputError, match=f"can start only at layers {', '.join(map(str, starts))}; 1 to {len(starts)}"):
        stages(len(starts) + 1)


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"page_size": 6}, "--page-size 6 is not a multiple of 4"),
        ({"speculative_algorithm": "ngram", "speculative_num_steps": "7"}, "past this model's limit of 6"),
        ({"speculative_draft_model_path": "v41"}, "cannot be a draft model"),
    ],
    ids=str,
)
def test_flags_that_it_cannot_serve_are_refused(checkpoints, options, refusal):
    options = {key: checkpoints.get(value, value) for key, value in options.items()}
    with pytest.raises(InputError, match=refusal):
        EngineConfig(EngineOptions(checkpoints["v41"], **options))


def test_a_table_is_mapped_from_the_checkpoint_and_is_in_no_packed_file(tmp_path):
    """The table has 26 MB, and the other weights about 1."""
    path = small(tmp_path / "model", engram_num_embeddings=[200_000])
    engine = tiny.engine(path, weight_cache_dir=str(tmp_path / "cache"))
    assert len(engine.generate(REQUEST)[0].tokens) == 2
    assert f"{path}/model.safetensors" in Path("/proc/self/maps").read_text()
    assert 1e5 < sum(file.stat().st_size for file in (tmp_path / "cache").iterdir()) < 5e6


def test_the_digest_covers_every_row_but_a_settled_table_is_read_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("kvbaton.engine.checkpoint.file_stamps._COARSEST_TICK_NS", -(10**9))
    reads = []
    read_whole = mapped_table.MappedTensor._read_whole
    monkeypatch.setattr(mapped_table.MappedTensor, "_read_whole", lambda self: reads.append(1) or read_whole(self))
    monkeypatch.setattr(mapped_table, "_BYTES_AT_ONCE", 4096)

    def digest():
        return by_reading(open_checkpoint(str(tmp_path / "model"), parse_config))

    small(tmp_path / "model")
    first = digest()
    assert digest() == first and len(reads) == 1
    for record in (tmp_path / "cache/kvbaton/tables").iterdir():
        record.write_text("[")
    assert digest() == first and len(reads) == 2
    small(tmp_path / "model", with_last_row(1))
    assert digest() != first


def test_the_fingerprint_covers_the_classes_of_tokens(tmp_path):
    path = small(tmp_path)
    before = open_checkpoint(path, parse_config).config.fingerprint_values()
    tokenizer = tmp_path / "tokenizer.json"
    tokenizer.write_text(
        tokenizer.read_text().replace('"a":', '"\0":').replace('"b":', '"a":').replace('"\0":', '"b":')
    )
    assert open_checkpoint(path, parse_config).config.fingerprint_values() != before


def test_quantized_and_dummy_tables_have_one_digest_however_they_are_read(tmp_path):
    path = small_and_quantized(tmp_path)
    assert_same_digests(path)
    assert_same_digests(path, load_format="dummy")


def test_a_table_may_be_removed_while_it_is_served_but_not_written_to(tmp_path):
    path = small(tmp_path / "model")
    engine = tiny.engine(path, disable_radix_cache=True)
    (expected,) = engine.generate(REQUEST)
    with Path(path, "model.safetensors").open("r+b") as file:
        shutil.rmtree(path)
        assert engine.generate(REQUEST)[0].logprobs == expected.logprobs
        os.ftruncate(file.fileno(), 8)
    with pytest.raises(OSError, match=f"has been written to, and {TABLE} is read from it"):
        engine.generate(REQUEST)


@pytest.mark.parametrize("in_place", [False, True])
def test_an_update_of_a_table_alone_takes_over_and_needs_no_tokenizer(tmp_path, in_place):
    """The prompt's first page is cached under the old weights."""
    engine = tiny.engine(small(tmp_path / "served"))
    before = answer_of(engine)
    with pytest.raises(InputError, match=f"{TABLE} has NaN or infinity"):
        update(engine, small(tmp_path / "bad", with_last_row(torch.nan)), in_place)
    assert answer_of(engine) == before
    new = small(tmp_path / "new", lambda tensors: tensors | {TABLE: -tensors[TABLE]})
    expected = answer_of(tiny.engine(new))
    Path(new, "tokenizer.json").unlink()
    assert update(engine, new, in_place)
    assert answer_of(engine) == expected != before
