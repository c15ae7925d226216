"""The commands, on a model from a hub."""

import pytest

from tests.support import tiny
from tests.support.deploy import WORKER, Served, body, flags, run_kvbaton
from tests.support.hub import mock_hub

MODEL = "someone/model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        yield hub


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
