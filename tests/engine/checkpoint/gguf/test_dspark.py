"""DSpark's layers are in a GGUF file of their own. `tests/llama_cpp/dspark.py` reads one that the converter wrote."""

from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType as Type

from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.checkpoint.updates import copy_checkpoint
from kvbaton.engine.models.registry import parse_config, parse_without_draft_layers
from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.engine.checkpoint.gguf.test_families import assert_same_model
from tests.support import tiny, tiny_dspark, tiny_gguf

KEYS = tiny_dspark.KEYS | {"compress_ratios": [0, 4, 128, 4, 0, 0, 0], "dspark_markov_rank": 256}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_gguf.convert(tmp_path_factory.mktemp("dspark"), "v4", types=[Type.Q8_0], **KEYS)


def test_it_has_the_sources_settings_and_weights_and_so_has_a_copy(model, tmp_path):
    path = model.write(tmp_path / "tiny.gguf")
    copy_checkpoint(path, tmp_path / "copies" / "copy")
    source = open_checkpoint(model.dequantized, parse_config)
    for each in path, str(tmp_path / "copies" / "copy"):
        assert open_checkpoint(each, parse_config).config.dspark == source.config.dspark is not None
    assert_same_model(path, model.dequantized)


def test_its_drafts_are_accepted_and_change_no_answer(model, tmp_path):
    path = model.write(tmp_path / "tiny.gguf")
    request = [(tiny.prompt(130), SequenceParams(max_tokens=30, temperature=1, logprobs=1))]
    (drafted,), (plain,) = (
        tiny.engine(path, page_size=128, no_draft_layers=flag).generate(request) for flag in (False, True)
    )
    assert (drafted.tokens, drafted.logprobs) == (plain.tokens, plain.logprobs)
    assert 0 < drafted.counts.accepted_tokens < drafted.counts.drafted_tokens


def test_it_is_preferred_to_an_mtp_file_and_is_not_fetched_without_draft_layers(model, editable, tmp_path):
    editable("v4").write(tmp_path / "tiny.gguf")
    path = model.write(tmp_path / "tiny.gguf")
    assert open_checkpoint(path, parse_config).file_notices == ("the draft layers come from dspark-tiny.gguf",)
    bare = open_checkpoint(path, parse_without_draft_layers)
    assert {header.file.name for header in bare.headers.values()} == {"tiny.gguf"} and not bare.file_notices


@pytest.mark.parametrize(
    ("changes", "notice"),
    [
        ({"dflash.embedding_length": 512}, "it is for another model"),
        ({"dflash.hyper_connection.single_pass": True}, "it is for another model"),
        ({"dflash.block_count": 2}, "but only 2 blocks"),
        ({"dflash.expert_count": 0}, "it claims 3 layers of 0 experts"),
        ({"dflash.block_size": "5"}, "dflash.block_size is not a whole number"),
    ],
)
def test_a_file_that_does_not_suit_the_model_is_skipped_with_a_notice(model, tmp_path, changes, notice):
    path = replace(model, dspark_metadata=model.dspark_metadata | changes).write(tmp_path / "tiny.gguf")
    checkpoint = open_checkpoint(path, parse_config)
    assert checkpoint.config.drafter is None and notice in checkpoint.file_notices[0]
