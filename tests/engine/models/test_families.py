"""The seam between the engine and the model families."""

import re
from dataclasses import dataclass, fields, replace

import pytest

from kvbaton.engine.config import EngineConfig
from kvbaton.engine.models import registry
from kvbaton.engine.models.mla_config import MlaConfig
from kvbaton.engine.options import EngineOptions
from kvbaton.engine.scheduler.sequence import SequenceParams
from tests.support import ROOT, tiny
from tests.support.oracle import oracle, token_logprobs


@dataclass(frozen=True)
class DenseConfig(MlaConfig):
    DEFAULTS = MlaConfig.DEFAULTS | {"tie_word_embeddings": True}


def test_a_new_family_needs_only_its_module_and_a_line_in_the_registry(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.FAMILIES, "youtu", DenseConfig)
    changes = tiny.NO_MTP | {"model_type": "youtu", "first_k_dense_replace": 3}
    path, tokens = tiny.write_checkpoint(tmp_path, "v3", **changes), tiny.prompt(40)
    (answer,) = tiny.engine(path).generate([(tokens, SequenceParams(0, prompt_logprobs=0))])
    expected = token_logprobs(oracle(path), tokens)
    assert [logprob.value for logprob in answer.logprobs] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("variant", ["deepseek", "glm", "plain", "v4"])
def test_the_stages_bytes_tile_a_page_and_each_field_is_on_its_layers_stage(checkpoints, variant):
    more = {"speculative_draft_model_path": checkpoints["small"], "enable_return_routed_experts": True}
    num_layers = EngineConfig(EngineOptions(checkpoints[variant])).model.num_hidden_layers
    for num_stages in range(1, num_layers + 1):
        config = EngineConfig(EngineOptions(checkpoints[variant], pp_size=num_stages, **more))
        parts = [part for stage in config.stages for part in config.layout.bytes_of(stage).ranges]
        assert [0, *(part.stop for part in parts)] == [*(part.start for part in parts), config.layout.page_bytes]
        for field, offset in config.layout.offsets.items():
            layer = re.match(r"target\.(?:layers\.)?(\d+)\.", field.name)
            owners = [n for n, stage in enumerate(config.stages) if layer and int(layer[1]) in stage.layers]
            assert offset in parts[owners[0] if owners else -1], field.name


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_every_setting_is_in_the_fingerprint_and_a_new_field_is_not(variant):
    config = registry.parse_config(tiny.BASE | tiny.VARIANTS[variant])
    not_settings = ("notices", "split_kv_up_layers")  # the second follows from tensors' names, which the digest has
    for field in filter(lambda field: field.name not in not_settings, fields(config)):
        changed = replace(config)
        object.__setattr__(changed, field.name, "another value")
        assert changed.fingerprint_values() != config.fingerprint_values(), field.name

    @dataclass(frozen=True)
    class Extended(type(config)):
        added_later: int = 1

    assert Extended(**vars(config)).fingerprint_values() == config.fingerprint_values()


def test_only_its_module_its_chat_format_and_the_translators_of_checkpoints_name_a_family():
    names, source = re.compile("|".join(registry.FAMILIES)), ROOT / "kvbaton"
    files = set(source.rglob("*.py")) - {source / "text/options.py"}  # --tool-call-parser has a format named kimi_k2
    folders = {str(path.parent.relative_to(source)) for path in files if names.search(path.read_text())}
    families_own = {f"engine/models/{model_type}" for model_type in registry.FAMILIES}
    assert folders - families_own == {"engine/models", "text/formats", "tools/convert", "engine/checkpoint/gguf"}
