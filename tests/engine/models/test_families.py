"""The seam between the engine and the model families."""

import re
from dataclasses import dataclass, fields, replace

import pytest

from kvbaton.engine.batch import SequenceRows
from kvbaton.engine.models import registry
from kvbaton.engine.models.family import Activations
from kvbaton.engine.models.mla_config import MlaConfig
from kvbaton.engine.sequence import SamplingParams
from tests.support import ROOT, tiny
from tests.support.oracle import oracle, token_logprobs


@dataclass(frozen=True)
class DenseConfig(MlaConfig):
    DEFAULTS = MlaConfig.DEFAULTS | {"tie_word_embeddings": True}


def test_a_new_family_needs_only_its_module_and_a_line_in_the_registry(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.FAMILIES, "youtu", DenseConfig)
    changes = tiny.NO_MTP | {"model_type": "youtu", "first_k_dense_replace": 3}
    path, tokens = tiny.write_checkpoint(tmp_path, "v3", **changes), tiny.prompt(40)
    (answer,) = tiny.engine(path).generate([(tokens, SamplingParams(0, prompt_logprobs=0))])
    expected = token_logprobs(oracle(path), tokens)
    assert [logprob.value for logprob in answer.logprobs] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("variant", ["deepseek", "glm"])
def test_ranges_of_layers_give_the_whole_passes_bits_and_write_only_their_own_fields(checkpoints, variant):
    """GLM's layer 1 has no indexer, so the cut before it must carry the selection across."""
    runner = tiny.engine(checkpoints[variant]).runner
    model, rows = runner.newest.model, [SequenceRows(tiny.prompt(32), start=0, pages=[0, 1, 2, 3])]

    def run(*ranges):
        def forward(batch):
            activations = Activations(model.embed(batch))
            for layers in ranges:
                activations = model.forward_layers(activations, batch, layers)
            return activations.hidden

        tiny.poison(runner.pool)
        hidden = runner.newest.batch_runner.run(forward, rows)
        written = {name.split(".")[1] for name, field in runner.pool.fields.items() if not field[:4].isnan().all()}
        return hidden.tolist(), written

    assert run(range(1), range(1, 3)) == run(range(3))
    assert run(range(2))[1] == {"0", "1"}


@pytest.mark.parametrize("variant", ["deepseek", "glm", *tiny.PLAIN_MLA])
def test_every_setting_is_in_the_fingerprint_and_a_new_field_is_not(variant):
    config = registry.parse_config(tiny.BASE | tiny.VARIANTS[variant])
    for field in filter(lambda field: field.name != "notices", fields(config)):
        changed = replace(config)
        object.__setattr__(changed, field.name, "another value")
        assert changed.fingerprint_values() != config.fingerprint_values(), field.name

    @dataclass(frozen=True)
    class Extended(type(config)):
        added_later: int = 1

    assert Extended(**vars(config)).fingerprint_values() == config.fingerprint_values()


def test_only_its_module_its_chat_format_and_the_converter_name_a_family():
    names, source = re.compile("|".join(registry.FAMILIES)), ROOT / "kvbaton"
    files = set(source.rglob("*.py")) - {source / "server/options.py"}  # --tool-call-parser has a format named kimi_k2
    folders = {str(path.parent.relative_to(source)) for path in files if names.search(path.read_text())}
    assert folders == {"engine/models", "engine/models/deepseek_v4", "text/formats", "tools/convert"}
