"""What earlier releases stored and offered. A failure here is a broken promise: never record over it."""

import json
import shutil
import subprocess

import torch
from safetensors.torch import load_file

from tests.release import surface
from tests.support.deploy import KVBATON, Served


def test_its_config_checkpoint_and_store_give_a_full_hit_and_the_same_answer(release, tmp_path):
    shutil.copytree(release / "stored", tmp_path, dirs_exist_ok=True)
    recorded = json.loads((tmp_path / "answer.json").read_text())
    with Served(tmp_path, "--config=config.yaml") as server:
        reply = server.complete(recorded["request"])
        assert server.metric("prefill_tokens_total") == server.metric("store_rejected_total") == 0
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == len(recorded["request"]["prompt"]) - 1
    (choice,), (recorded_choice,) = reply["choices"], recorded["choices"]
    assert reply["model"] == "tiny" and choice.items() >= recorded_choice.items()  # a reply may gain fields
    assert all(reply["stats"][key] == recorded["stats"][key] for key in ("drafted_tokens", "accepted_tokens"))


def test_its_fitted_tensors_convert_to_its_checkpoint(release, tmp_path):
    stored = release / "stored"
    options = [f"--fitted={stored}/fitted.tensors", "--index-topk=12"]
    subprocess.run([*KVBATON, "convert", stored / "llama", tmp_path / "out", *options], check=True)
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path / "out", stored / "converted"))
    assert "model.layers.2.eh_proj.weight" in theirs
    torch.testing.assert_close(ours, theirs)  # conversion is torch's arithmetic, which rounds by the processor


def test_its_commands_flags_routes_fields_and_metrics_are_all_still_there(release, pair):
    promised = set((release / "surface.txt").read_text().splitlines())
    assert promised - surface.command_line(KVBATON) - surface.http(pair) == set()
