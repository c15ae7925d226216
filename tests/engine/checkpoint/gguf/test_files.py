"""Which files a model's name stands for, on the disk and on the hub."""

import re
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from huggingface_hub import constants

from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.checkpoint.updates import copy_checkpoint
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.preflight import check_before_download, pin_revisions
from kvbaton.refusals import InputError
from tests.engine.checkpoint.gguf.test_families import assert_same_model
from tests.support import tiny
from tests.support.hub import mock_hub
from tests.support.resources import leave_disk_space, leave_memory
from tests.support.tiny_gguf import Stored

REPOSITORY = "someone/Tiny-GGUF"
PARTS = [f"UD-Q5_K_XL/Tiny-UD-Q5_K_XL-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        yield hub


@pytest.fixture
def repository(editable, tmp_path):
    """A folder as quantizers lay theirs out."""
    folder = tmp_path / "repository"
    model = editable()
    for name in "Tiny-BF16", "Tiny-F16", "Tiny-Q8_0", "Tiny.q4_k_m":
        model.write(folder / f"{name}.gguf")
    model.write(folder / "UD-Q5_K_XL" / "Tiny-UD-Q5_K_XL.gguf", parts=3)
    for name in "A-imatrix-Q4_K_M.gguf", "._Tiny-Q4_K_M.gguf", "Tiny-F16-mmproj.gguf", "README.md":
        (folder / name).write_text("no model")
    return folder


def files_of(model):
    checkpoint = open_checkpoint(str(model), parse_config)
    return sorted({header.file.name for header in checkpoint.headers.values()})


def test_any_part_or_their_folder_opens_them_all(repository, editable):
    for name in PARTS[0], PARTS[2], "UD-Q5_K_XL":
        assert files_of(repository / name) == [Path(part).name for part in PARTS]
    assert_same_model(str(repository / PARTS[0]), editable().dequantized)


def test_a_part_that_is_missing_misplaced_or_cut_is_named(repository):
    first, second, third = (repository / part for part in PARTS)
    third.write_bytes(third.read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{third}: it is cut short"):
        files_of(first)
    second.replace(third)
    with pytest.raises(InputError, match=f"{second} is missing, and the model needs all its 3 parts"):
        files_of(first)
    second.write_bytes(third.read_bytes())
    with pytest.raises(InputError, match=f"{third}: it is part 2 of 3, but its name makes it part 3 of 3"):
        files_of(first)


def test_a_folder_has_the_usual_type_chosen_unless_it_has_safetensors(repository):
    assert files_of(repository) == ["Tiny.q4_k_m.gguf"]
    assert (
        "has 5 GGUF models, and Tiny.q4_k_m.gguf is" in open_checkpoint(str(repository), parse_config).file_notices[0]
    )
    for gone, chosen in ("Tiny.q4_k_m.gguf", "Tiny-Q8_0.gguf"), ("Tiny-Q8_0.gguf", "Tiny-BF16.gguf"):
        (repository / gone).unlink()
        assert files_of(repository) == [chosen]
    assert files_of(tiny.write_checkpoint(repository, "small")) == ["model.safetensors"]


def test_a_file_of_any_name_opens_and_so_does_its_copy(editable, tmp_path, monkeypatch):
    model = editable("v4")
    Path(model.write(tmp_path / "blobs" / "a.gguf")).rename(tmp_path / "blobs" / "imatrix [1]")
    monkeypatch.chdir(tmp_path)
    assert files_of("blobs/imatrix [1]") == ["imatrix [1]", "mtp-a.gguf"]
    copy_checkpoint("blobs/imatrix [1]", tmp_path / "copy")
    assert_same_model(str(tmp_path / "copy"), model.dequantized)
    with pytest.raises(InputError, match=r"blobs/typo\.gguf is neither .* nor a GGUF file"):
        files_of("blobs/typo.gguf")


@pytest.mark.parametrize(
    ("tag", "names"),
    [("", ["Tiny.q4_k_m.gguf"]), (":f16", ["Tiny-F16.gguf"]), (":Q5_K_XL", PARTS), (f":{PARTS[0]}", PARTS)],
)
def test_a_tag_downloads_only_its_files(hub, repository, tag, names, caplog):
    hub.push(REPOSITORY, repository)
    assert files_of(REPOSITORY + tag) == [Path(name).name for name in names]
    assert sorted(hub.weight_downloads) == names
    assert not caplog.text


def test_an_unknown_tag_is_answered_with_the_files_that_there_are(hub, repository):
    hub.push(REPOSITORY, repository)
    with pytest.raises(InputError, match=r"no GGUF file with the tag Q4_K; it has Tiny-BF16.gguf, Tiny-F16.gguf, "):
        files_of(f"{REPOSITORY}:Q4_K")


def test_a_tag_is_pinned_to_a_commit_and_opens_offline(hub, repository, editable, tmp_path, monkeypatch):
    commit = hub.push(REPOSITORY, repository, branch="old")
    editable("v3").write(tmp_path / "newer" / "Tiny-Q8_0.gguf")
    hub.push(REPOSITORY, tmp_path / "newer")
    options = pin_revisions(EngineOptions(f"{REPOSITORY}:Q8_0", revision="old"))
    assert options.model_path == f"{REPOSITORY}:Q8_0@{commit}"
    models = {options.model_path: "glm4_moe_lite", f"{REPOSITORY}:Q8_0": "deepseek_v3"}
    for is_offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert {path: EngineConfig(EngineOptions(path)).model.model_type for path in models} == models
    assert hub.weight_downloads == ["Tiny-Q8_0.gguf"] * 2


def test_v4s_mtp_file_is_fetched_from_the_folder_above(hub, editable, tmp_path):
    editable("v4").write(tmp_path / "repository" / "MXFP4" / "Tiny.gguf")
    (tmp_path / "repository" / "MXFP4" / "mtp-Tiny.gguf").rename(tmp_path / "repository" / "mtp-Tiny.gguf")
    hub.push(REPOSITORY, tmp_path / "repository")
    assert files_of(f"{REPOSITORY}:MXFP4") == ["Tiny.gguf", "mtp-Tiny.gguf"]


def test_what_cannot_be_served_is_refused_before_any_download(hub, editable, tmp_path):
    folder = tmp_path / "repository"
    odd_type, odd_architecture, odd_shape = editable(), editable(), editable()
    odd_type.tensors["blk.3.nextn.embed_tokens.weight"] = Stored(np.zeros((1, 50), np.uint8), Type.IQ1_S)
    odd_type.write(folder / "type.gguf", parts=2)
    odd_architecture.metadata["general.architecture"] = "qwen3"
    odd_architecture.write(folder / "architecture.gguf")
    odd_shape.metadata["deepseek2.attention.kv_lora_rank"] = 64
    odd_shape.write(folder / "shape.gguf")
    hub.push(REPOSITORY, folder)
    for tag, message in {"type": "00002-of-00002.*IQ1_S", "architecture": "'qwen3'", "shape": "config says"}.items():
        with pytest.raises(InputError, match=message):
            files_of(f"{REPOSITORY}:{tag}")
    assert hub.peeks and hub.weight_downloads == []


def test_a_model_is_sized_by_its_own_types_before_any_download(hub, repository, monkeypatch):
    hub.push(REPOSITORY, repository)
    options = EngineOptions(f"{REPOSITORY}:Q8_0")
    file = repository / "Tiny-Q8_0.gguf"
    size = EngineConfig(EngineOptions(options.model_path, load_format="dummy")).weight_bytes
    assert size == EngineConfig(EngineOptions(str(file))).weight_bytes == pytest.approx(file.stat().st_size, rel=0.1)
    leave_memory(monkeypatch, size - 1)
    with pytest.raises(InputError, match="the weights do not fit"):
        check_before_download([options])
    leave_disk_space(monkeypatch, size // 2)
    with pytest.raises(InputError, match=re.escape(f"downloading {REPOSITORY} needs")):
        files_of(options.model_path)
    assert hub.weight_downloads == []


def test_deepseeks_encoder_is_taken_from_beside_the_file(editable, tmp_path):
    path = editable("v3").write(tmp_path / "tiny.gguf")
    name = "encoding/encoding.py"
    assert name not in open_checkpoint(path, parse_config).text_files()
    (tmp_path / "encoding").mkdir()
    (tmp_path / name).write_bytes(b"TOOLS_TEMPLATE = ''")
    for model in (path, str(tmp_path)):
        checkpoint = open_checkpoint(model, parse_config)
        assert checkpoint.text_files()[name] == checkpoint.container.fetch_files()[name].read_bytes() != b""
