"""An update in one process: what it refuses, what it reports, and how the old weights leave memory."""

import gc
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.checkpoint.updates import open_update
from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.engine.models.deepseek_v4.test_checkpoints import WIDE, quantized
from tests.support import tiny, tiny_v4

REQUEST = [(tiny.prompt(20), SequenceParams(8, logprobs=0))]


def update(engine, path, in_place=False):
    checkpoint, _ = open_update(engine.runner.config.checkpoints["target"], WeightSource(str(path)))
    return engine.update_weights(checkpoint, in_place)


def answer_of(engine):
    (answer,) = engine.generate(REQUEST)
    return answer.tokens, answer.logprobs


def edited(source, folder, name, edit):
    shutil.copytree(source, folder)
    tensors = load_file(Path(source, "model.safetensors"))
    save_file(tensors | {name: edit(tensors[name].clone())}, folder / "model.safetensors")
    return folder


def with_last(tensor, value):
    tensor.view(-1)[-1] = value
    return tensor


@pytest.mark.parametrize("in_place", [False, True])
def test_an_update_with_nan_or_infinity_is_refused_and_changes_nothing(checkpoints, tmp_path, in_place):
    engine = tiny.engine(checkpoints["deepseek"])
    before = answer_of(engine)
    for name, value, dtype in (
        ("model.norm.weight", torch.nan, torch.float32),
        ("model.embed_tokens.weight", torch.nan, torch.bfloat16),
        ("model.layers.2.mlp.experts.11.down_proj.weight", torch.inf, torch.float16),
        ("model.layers.3.eh_proj.weight", -torch.inf, torch.bfloat16),
    ):
        bad = edited(checkpoints["deepseek"], tmp_path / name, name, lambda t: with_last(t.to(dtype), value))  # noqa: B023
        with pytest.raises(ValueError, match=f"{name} has NaN or infinity"):
            update(engine, bad, in_place)
    assert answer_of(engine) == before


def test_nan_is_found_in_fp8_weights_and_in_power_of_two_scales(tmp_path):
    good = tiny_v4.write_checkpoint(tmp_path / "good", lambda tensors: quantized(tensors)[0], **WIDE)
    engine = tiny.engine(good, page_size=16)
    assert update(engine, good) is False
    for name, byte in (
        ("layers.0.attn.wq_a.weight", 0x7F),
        ("layers.0.attn.wkv.weight", 0xFF),
        ("layers.0.ffn.experts.2.w2.scale", 0xFF),
    ):
        bad = edited(good, tmp_path / name, name, lambda t: with_last(t.view(torch.uint8), byte).view(t.dtype))  # noqa: B023
        with pytest.raises(ValueError, match=f"{name} has NaN or infinity"):
            update(engine, bad)


@pytest.mark.parametrize("in_place", [False, True])
def test_an_update_says_whether_the_weights_changed(checkpoints, tmp_path, in_place):
    engine = tiny.engine(checkpoints["deepseek"])
    before = answer_of(engine)
    assert update(engine, tiny.save_as_a_trainer(tmp_path, 0), in_place) is False
    assert answer_of(engine) == before
    assert update(engine, tiny.save_as_a_trainer(tmp_path, 1), in_place) is True
    assert answer_of(engine) != before


@pytest.mark.parametrize(
    ("variant", "options"), [("deepseek", {}), ("v3", {"tp_slices": 2}), ("v4 small", {}), ("v4 dspark", {})], ids=str
)
def test_old_weights_are_freed_without_a_garbage_collection(checkpoints, variant, options):
    """A full collection holds the GIL while it walks every object, and a worker sends no heartbeat meanwhile."""
    engine = tiny.engine(checkpoints[variant], page_size=128, **options)
    answer_of(engine)  # which records passes
    collections = []
    gc.collect()
    gc.disable()
    gc.callbacks.append(lambda phase, info: collections.append(info))
    try:
        update(engine, checkpoints[variant])
        assert collections == []
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        tensors_in_cycles = sum(type(each) is torch.Tensor for each in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.callbacks.pop()
        gc.enable()
    assert tensors_in_cycles == 0
