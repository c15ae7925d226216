"""Which of a folder's files are loaded, when earlier saves or other tools have left some of their own."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.checkpoint.updates import open_update
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.support import tiny
from tests.support.oracle import oracle, token_logprobs

TOKENS = tiny.prompt(30)
INDEX = "model.safetensors.index.json"
NORM = "model.norm.weight"


def scored(engine):
    (answer,) = engine.generate([(TOKENS, SequenceParams(0, prompt_logprobs=0))])
    return [logprob.value for logprob in answer.logprobs]


def as_transformers_scores(folder):
    return pytest.approx(token_logprobs(oracle(str(folder)), TOKENS), abs=1e-4)


def write_six_digit_shards(folder):
    """DeepSeek-V2-Lite is published with such names, which `save_pretrained` does not recognise and so leaves."""
    tiny.write_checkpoint(folder, "v2 lite", shards=2)
    for shard in list(folder.glob("*.safetensors")):
        shard.rename(folder / shard.name.replace("-of-", "-of-0"))
    (folder / INDEX).write_text((folder / INDEX).read_text().replace("-of-", "-of-0"))
    return str(folder)


@pytest.mark.parametrize("shards_are_gone", [False, True])
def test_a_trainers_save_wins_over_the_shards_and_the_index_that_it_leaves(tmp_path, shards_are_gone, caplog):
    folder = tmp_path / "model"
    engine = tiny.engine(write_six_digit_shards(folder))
    before = scored(engine)
    oracle(tiny.write_checkpoint(tmp_path / "trained", "v2 lite", seed=1)).save_pretrained(folder)
    shards = list(folder.glob("model-*.safetensors"))
    assert len(shards) == 2 and (folder / INDEX).exists()
    for shard in shards if shards_are_gone else ():
        shard.unlink()

    checkpoint, _ = open_update(engine.runner.config.checkpoints["target"], WeightSource(str(folder)))
    engine.update_weights(checkpoint, in_place=False)
    assert scored(engine) == as_transformers_scores(folder) != before
    assert (shards[0].name in caplog.text) != shards_are_gone


@pytest.mark.parametrize("named", [None, "model_old.safetensors"])
def test_of_two_whole_copies_transformers_choice_is_loaded_and_the_other_is_logged(tmp_path, named, caplog):
    Path(tiny.write_checkpoint(tmp_path, "v2 lite"), "model.safetensors").rename(tmp_path / "model_old.safetensors")
    tiny.write_checkpoint(tmp_path, "v2 lite", seed=1)
    if named:
        tiny.edit_config(tmp_path, transformers_weights=named)
    assert scored(tiny.engine(str(tmp_path))) == as_transformers_scores(tmp_path)
    assert f"and not from {'model.safetensors' if named else 'model_old.safetensors'}" in caplog.text


def test_a_stale_file_supplies_no_tensor_but_the_mtp_layers(tmp_path):
    tiny.write_checkpoint(tmp_path, "deepseek", shards=2)
    tiny.save_as_a_trainer(tmp_path, seed=1)
    checkpoint = open_checkpoint(str(tmp_path), parse_config)
    from_shards = {name for name, header in checkpoint.headers.items() if header.file.name != "model.safetensors"}
    assert from_shards == {name for name in checkpoint.config.tensors if name.startswith("model.layers.3.")} != set()

    tensors = load_file(tmp_path / "model.safetensors")
    save_file({name: tensors[name] for name in tensors.keys() - {NORM}}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"lacks the tensor {NORM}"):
        open_checkpoint(str(tmp_path), parse_config)


@pytest.mark.parametrize("has_index", [False, True])
def test_two_copies_of_a_tensor_that_nothing_decides_between_are_refused(tmp_path, has_index):
    Path(tiny.write_checkpoint(tmp_path, "small"), "model.safetensors").rename(tmp_path / "a.safetensors")
    open_checkpoint(str(tmp_path), parse_config)
    save_file({NORM: load_file(tmp_path / "a.safetensors")[NORM] * 2}, tmp_path / "b.safetensors")
    if has_index:
        weight_map = {NORM: "a.safetensors", "lm_head.weight": "b.safetensors"}
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ValueError, match=rf"{NORM} is in both .*a\.safetensors and .*b\.safetensors"):
        open_checkpoint(str(tmp_path), parse_config)


def test_a_shard_that_is_gone_is_named(tmp_path):
    tiny.write_checkpoint(tmp_path, "small", shards=2)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ValueError, match=r"index\.json names model-00002-of-00002\.safetensors, which is missing"):
        open_checkpoint(str(tmp_path), parse_config)


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
@pytest.mark.parametrize("beside_weights", [True, False])
def test_a_peft_adapter_is_refused_by_name_at_start_and_as_an_update(checkpoints, tmp_path, file, beside_weights):
    if beside_weights:
        shutil.copytree(checkpoints["small"], tmp_path, dirs_exist_ok=True)
    (tmp_path / file).write_text("{}")
    with pytest.raises(ValueError, match=f"PEFT adapter .{file}"):
        open_checkpoint(str(tmp_path), parse_config)
    with pytest.raises(ValueError, match=f"PEFT adapter .{file}"):
        open_update(open_checkpoint(checkpoints["small"], parse_config), WeightSource(str(tmp_path)))
