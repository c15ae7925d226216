"""Models from a hub, through its real client: one commit, and no download that is bound to be refused."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from kvbaton.engine.checkpoint.checkpoint import open_checkpoint
from kvbaton.engine.checkpoint.source import WeightSource
from kvbaton.engine.checkpoint.updates import open_update
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.models.registry import parse_config
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.preflight import check_before_download, pin_revisions
from tests.support import tiny
from tests.support.deploy import WORKER, Served, body, flags, run_kvbaton
from tests.support.hub import mock_hub
from tests.support.resources import leave_disk_space, leave_memory

MODEL, DRAFT = "someone/model", "someone/draft"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        yield hub


@pytest.fixture
def versions(tmp_path):
    return [tiny.write_checkpoint(tmp_path / f"version {seed}", "small", seed) for seed in (0, 1)]


def has_weights_of(checkpoint, folder):
    (file,) = {header.file for header in checkpoint.headers.values()}
    return file.read_bytes() == Path(folder, "model.safetensors").read_bytes()


def test_the_weights_are_of_the_configs_commit_though_main_moves_between_them(hub, versions):
    hub.push(MODEL, versions[0])
    hub.after_download = lambda name: hub.push(MODEL, versions[1])
    assert has_weights_of(open_checkpoint(MODEL, parse_config), versions[0])
    assert has_weights_of(open_checkpoint(MODEL, parse_config), versions[1])


def test_a_revision_may_be_a_branch_or_a_commit_and_needs_a_hub_id(hub, versions):
    commit = hub.push(MODEL, versions[0], branch="v1")
    hub.push(MODEL, versions[1])
    for model, revision in (MODEL, "v1"), (MODEL, commit), (f"{MODEL}@v1", None):
        assert has_weights_of(EngineConfig(EngineOptions(model, revision=revision)).checkpoints["target"], versions[0])
    for model, revision, message in (
        (MODEL, "v2", "(?s)the hub did not serve it.*v2"),
        (f"{MODEL}@v1", "main", "names a revision, and so does --revision"),
        (versions[0], "v1", "--revision is for a hub id"),
    ):
        with pytest.raises(ValueError, match=message):
            EngineConfig(EngineOptions(model, revision=revision))


def test_pinned_options_keep_the_model_and_its_draft_model_where_they_were(hub, versions):
    for repository in MODEL, DRAFT:
        hub.push(repository, versions[0])
    options = pin_revisions(EngineOptions(MODEL, revision="main", speculative_draft_model_path=DRAFT))
    assert hub.weight_downloads == []
    for repository in MODEL, DRAFT:
        hub.push(repository, versions[1])
    target, draft = EngineConfig(options).checkpoints.values()
    assert has_weights_of(target, versions[0]) and has_weights_of(draft, versions[0])


def test_a_worker_that_catches_up_gets_the_commit_that_the_update_found(hub, versions):
    served = open_checkpoint(versions[0], parse_config)
    hub.push(MODEL, versions[1])
    _, source = open_update(served, WeightSource(MODEL))
    hub.push(MODEL, versions[0])
    assert has_weights_of(open_update(served, source)[0], versions[1])


def test_no_subfolders_weights_are_fetched_unless_the_index_names_them(hub, versions):
    folder = Path(versions[0])
    shutil.copytree(versions[1], folder / "checkpoint-500")
    hub.push(MODEL, folder)
    open_checkpoint(MODEL, parse_config)
    assert hub.weight_downloads == ["model.safetensors"]

    (folder / "model.safetensors").unlink()
    index = {"weight_map": {"model.norm.weight": "checkpoint-500/model.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    hub.push(MODEL, folder)
    assert has_weights_of(open_checkpoint(MODEL, parse_config), versions[1])


@pytest.mark.parametrize("keeps_listings", [True, False])
def test_a_cached_model_opens_offline(hub, versions, monkeypatch, tmp_path, keeps_listings):
    """Older clients cached the files without a listing of their commit."""
    hub.push(MODEL, versions[0])
    open_checkpoint(MODEL, parse_config)
    if not keeps_listings:
        (tmp_path / "cache").rename(tmp_path / "old cache")  # the client also remembers listings by their path
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "old cache"))
        for listings in tmp_path.glob("old cache/*/trees"):
            shutil.rmtree(listings)
    hub.push(MODEL, versions[1])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert has_weights_of(open_checkpoint(MODEL, parse_config), versions[0])


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "INT4_AWQ"}}, "quant_algo is 'INT4_AWQ'"),
        ("adapter_config.json", {"peft_type": "LORA"}, "has a PEFT adapter"),
    ],
)
def test_what_a_second_config_shows_is_refused_before_any_weight_is_fetched(hub, versions, file, content, message):
    hub.push(MODEL, tiny.edit_config(versions[0], file, **content))
    with pytest.raises(ValueError, match=message):
        open_checkpoint(MODEL, parse_config)
    assert hub.weight_downloads == []


def test_a_download_that_the_disk_cannot_hold_is_not_begun(hub, versions, monkeypatch):
    hub.push(MODEL, versions[0])
    size = Path(versions[0], "model.safetensors").stat().st_size
    leave_disk_space(monkeypatch, size - 1)
    with pytest.raises(ValueError, match=r"downloading someone/model needs .* MB of disk space.*HF_HUB_CACHE"):
        open_checkpoint(MODEL, parse_config)
    assert hub.weight_downloads == []
    leave_disk_space(monkeypatch, size)
    open_checkpoint(MODEL, parse_config)
    leave_disk_space(monkeypatch, 0)  # what is cached needs no more room
    assert has_weights_of(open_checkpoint(MODEL, parse_config), versions[0])


def test_weights_that_do_not_fit_are_refused_before_the_download(hub, versions, monkeypatch):
    hub.push(MODEL, versions[0])
    size = EngineConfig(EngineOptions(versions[0])).weight_bytes
    refusal = r"the weights do not fit: .*--quantization int8"
    leave_memory(monkeypatch, size - 1)
    for model in MODEL, versions[0]:
        with pytest.raises(ValueError, match=refusal):
            tiny.engine(model)
    leave_memory(monkeypatch, 2 * size)
    check_before_download([EngineOptions(MODEL)] * 2)  # which share one copy
    with pytest.raises(ValueError, match=refusal):
        check_before_download([EngineOptions(MODEL, weight_cache_size=0)] * 2)
    assert hub.weight_downloads == []


def test_serve_gives_every_worker_the_commit_that_it_found_first(hub, checkpoints, reference, tmp_path):
    hub.push(MODEL, checkpoints["deepseek"], branch="stable")
    later = tiny.write_checkpoint(tmp_path / "later", "deepseek", seed=1)
    hub.after_download = lambda name: hub.push(MODEL, later, branch="stable")
    with Served(tmp_path, MODEL, "--revision=stable", *flags(WORKER)) as server:
        request = body(30)
        reply = server.complete(request)
    assert (reply["model"], reply["choices"]) == (MODEL, reference.complete(request)["choices"])
    assert hub.weight_downloads == ["model.safetensors"]


@pytest.mark.parametrize(
    "command", [["serve", "--port=0"], ["worker", "--bootstrap=127.0.0.1:1", "--disaggregation-mode=decode"]], ids=str
)
def test_weights_that_do_not_fit_get_one_line_before_the_download(hub, tmp_path, command):
    hub.push(MODEL, tiny.edit_config(tiny.write_checkpoint(tmp_path / "model", "small"), vocab_size=10**11))
    done = run_kvbaton(*command, MODEL)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and line.startswith("kvbaton: the weights do not fit")
    assert hub.weight_downloads == []
