"""The copies that workers keep of an update, so that they can restart after a trainer has overwritten it."""

import errno
import shutil
import stat
from pathlib import Path

import pytest

from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.checkpoint.updates import copy_checkpoint
from kvbaton.engine.models.registry import parse_config
from tests.support import tiny
from tests.support.resources import leave_disk_space


def files_in(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def bytes_under(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_only_its_owner_can_read_a_copy(checkpoints, tmp_path):
    copies = tmp_path / "copies"
    copy_checkpoint(checkpoints["glm"], copies / "update")
    assert files_in(copies / "update") == files_in(checkpoints["glm"])
    assert {stat.S_IMODE(path.stat().st_mode) for path in (copies, *copies.rglob("*"))} == {0o700, 0o600}


def test_a_disk_that_is_full_or_fills_up_keeps_no_part_of_the_copy(checkpoints, tmp_path, monkeypatch):
    def copy_until_full(source, target):
        Path(target).write_bytes(Path(source).read_bytes()[:100])
        if source.suffix == ".safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patches, pytest.raises(OSError, match="No space left"):
        patches.setattr(shutil, "copyfile", copy_until_full)
        copy_checkpoint(checkpoints["glm"], tmp_path / "update 1")
    assert bytes_under(tmp_path) == 0
    with monkeypatch.context() as patches, pytest.raises(ValueError, match=r"a copy of .* needs .*--weight-copy-dir"):
        leave_disk_space(patches, 1000)
        copy_checkpoint(checkpoints["glm"], tmp_path / "update 2")
    assert bytes_under(tmp_path) == 0

    (tmp_path / ".partial").mkdir()
    (tmp_path / ".partial" / "model.safetensors").write_text("from a worker that was killed")
    copy_checkpoint(checkpoints["glm"], tmp_path / "update 3")
    assert bytes_under(tmp_path) == bytes_under(tmp_path / "update 3") == bytes_under(Path(checkpoints["glm"]))


def test_a_checkpoint_for_dummy_weights_can_be_copied(tmp_path):
    tiny.write_checkpoint(tmp_path / "model", "small", shards=2)
    for shard in (tmp_path / "model").glob("*.safetensors"):
        shard.unlink()
    copy_checkpoint(str(tmp_path / "model"), tmp_path / "copies" / "first")
    assert open_checkpoint(str(tmp_path / "copies" / "first"), parse_config, dummy=True).config.num_hidden_layers == 1
