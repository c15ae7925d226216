"""Builds the GPU path without a GPU: compiled for a card, and at full size on the meta device."""

import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kvbaton.engine.models.registry import parse_config
from kvbaton.kernels.cards import CARDS
from tests.kernels.backends import needs_triton
from tests.support import ROOT

pytestmark = needs_triton


def python(*arguments, env):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


@pytest.mark.slow
def test_gpu_check_runs_at_toy_shapes_without_the_servers_dependencies(tmp_path):
    absent = ["fastapi", "uvicorn", "zmq", "msgspec", "nixl", "xxhash", "numba", "llguidance"]
    start = f"import sys; sys.modules |= dict.fromkeys({absent})"
    (tmp_path / "sitecustomize.py").write_text(start)  # each part has a process of its own
    env = {"TRITON_INTERPRET": "1", "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    python("-m", "gpu_checks.check", "--output", tmp_path / "out.json", env=env)
    parts = json.loads((tmp_path / "out.json").read_text())["parts"]
    assert len(parts) == 11 and all(part["checks"] for part in parts.values())


@pytest.mark.slow
def test_the_kernels_of_one_rank_of_eight_compile_within_their_limits():
    """`make gpu-compile` does the same for every card and model."""
    arguments = ("-m", "gpu_checks.compile", "--cards", "90", "--models", "V3.2/8")
    (row,) = (line for line in python(*arguments, env={"TRITON_INTERPRET": "0"}).splitlines() if "| sm_90" in line)
    assert all(cell.strip() for cell in row.split("|")[1:-1])


def transformers_shapes(config):
    """Returns them by the checkpoint's names. In memory, experts are stacked, with gate and up joined."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shapes = {}
    for name, tensor in model.state_dict().items():
        prefix, _, joined = name.partition(".experts.")
        parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(joined)
        if parts is None:
            shapes[name] = tuple(tensor.shape)
        else:
            shape = (tensor.shape[1] // len(parts), tensor.shape[2])
            shapes |= {f"{prefix}.experts.{n}.{part}.weight": shape for n in range(len(tensor)) for part in parts}
    return shapes


@pytest.mark.parametrize(("name", "billions"), [("V3.2", 672), ("GLM-5", 744)])
def test_the_full_size_models_build_on_the_meta_device(name, billions):
    from gpu_checks.geometries import REAL
    from gpu_checks.rank import Rank
    from gpu_checks.tracing import TracingLauncher
    from kvbaton.kernels.triton.backend import TritonOps

    config = parse_config(REAL[name])
    ours, mtp = config.tensor_shapes, f"model.layers.{config.num_hidden_layers}."
    theirs = transformers_shapes(AutoConfig.for_model(config.model_type))  # its defaults are the real model's sizes
    assert {key: shape for key, shape in ours.items() if not key.startswith(mtp)} == theirs
    assert round(sum(torch.Size(shape).numel() for shape in theirs.values()) / 1e9) == billions
    last = f"model.layers.{config.num_hidden_layers - 1}."
    own = {
        key.removeprefix(mtp) for key in ours if key.startswith(mtp) and theirs.get(key.replace(mtp, last)) != ours[key]
    }
    assert own == {f"{module}.weight" for module in ("enorm", "hnorm", "eh_proj", "shared_head.norm")}
    rank = Rank(REAL[name], TritonOps(TracingLauncher(CARDS[90]), "bfloat16"), 1, 64, device="cuda", context_length=64)
    assert not rank.weights.unread
    assert rank.model.mtp.layer.mlp.shards.shards[0].stack.gate_up.weight.dtype == torch.float8_e4m3fn
    size = {field.name: field.num_bytes for field in config.page_fields("fp8_e4m3", 1)}
    assert size["0.latent"] + size["0.latent_scale"] + size["0.rope"] == 656
    assert size["0.index"] + size["0.index_scale"] == 132
