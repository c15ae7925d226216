"""`--no-draft-layers` serves a checkpoint as if its draft layers were not there."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from kvbaton.engine.checkpoint.checkpoint import draft_weight_names
from kvbaton.engine.config import EngineConfig
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.engine.test_weight_updates import update
from tests.support import tiny


def test_every_family_loses_just_its_draft_layers(checkpoints):
    drafters = set()
    for path in checkpoints.values():
        whole, bare = (EngineConfig(EngineOptions(path, no_draft_layers=flag)) for flag in (False, True))
        drafters.add(whole.model.drafter)
        assert bare.model == whole.model.without_mtp() and bare.speculative_algorithm == "none"
        has_drafter = whole.model.drafter is not None
        assert (bare.weight_bytes < whole.weight_bytes) == has_drafter
        assert (bare.layout.page_bytes < whole.layout.page_bytes) == has_drafter
    assert drafters == {None, "mtp", "dspark"}


@pytest.mark.parametrize("variant", ["deepseek", "v4 short", "v4 dspark"])
def test_it_gives_the_fingerprint_of_a_checkpoint_without_them_and_changes_no_answer(checkpoints, tmp_path, variant):
    path = checkpoints[variant]
    whole, bare = (tiny.engine(path, page_size=16, no_draft_layers=flag) for flag in (False, True))
    shutil.copytree(path, tmp_path, dirs_exist_ok=True)
    tensors, left_out = load_file(Path(path, "model.safetensors")), draft_weight_names(whole.runner.config.model)
    save_file({name: tensors[name] for name in tensors.keys() - left_out}, tmp_path / "model.safetensors")
    stripped = tiny.engine(str(tmp_path), page_size=16)
    assert bare.runner.first_fingerprint == stripped.runner.first_fingerprint != whole.runner.first_fingerprint

    request = [(tiny.prompt(40), SequenceParams(12, temperature=1, logprobs=2, prompt_logprobs=2))]
    (expected,), (answer,) = whole.generate(request), bare.generate(request)
    assert (answer.tokens, answer.logprobs) == (expected.tokens, expected.logprobs)
    assert answer.counts.drafted_tokens == 0 < expected.counts.drafted_tokens
    assert update(bare, path) is False  # an update's draft layers are left out too
