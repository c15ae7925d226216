"""What earlier releases computed. A failure here orphans users' stored pages: never record over it."""

import json
from pathlib import Path

import pytest

from tests.release import bits
from tests.support.tiny import edit_config

# Results that were wrong in a release: the keys of config.json that give them again, for the models that they touch.
CORRECTED = {"e9b7f7f": {"glm": {"latent_norm_eps": 1e-6}}}


def released_options(release, case, folder):
    options = bits.worker_options(case, folder)
    for key, variant in ("model_path", bits.CASES[case][0]), ("speculative_draft_model_path", "glm"):
        if key in options:
            edit_config(options[key], **CORRECTED.get(release.name, {}).get(variant, {}))
    return options


@pytest.mark.parametrize("case", bits.CASES)
def test_the_fingerprint_pages_and_logprobs_keep_their_bits(release, case, deploy, tmp_path):
    cluster = deploy(**released_options(release, case, tmp_path))
    cluster.decode.set(untraced=True)
    assert bits.observe(cluster, case, tmp_path) == json.loads((release / "bits.json").read_text())[case]


@pytest.mark.parametrize(
    ("case", "edits"),
    [
        (
            "glm",
            [({"latent_norm_eps": None}, False), ({"latent_norm_eps": 1e-6, "indexer_rope_interleave": True}, True)],
        ),
        (
            "deepseek",
            [
                ({"indexer_rope_interleave": True}, False),
                ({"indexer_rope_interleave": False, "rope_interleave": True, "num_nextn_predict_layers": 2}, True),
            ],
        ),
    ],
)
def test_a_correction_orphans_only_the_pages_that_it_changes(case, edits, deploy, tmp_path):
    """The release took no notice of these keys, so it stored the same pages with or without them."""
    release = Path(__file__).with_name("e9b7f7f")
    options, recorded = released_options(release, case, tmp_path), json.loads((release / "bits.json").read_text())[case]
    writer = deploy(prefill=(), **options)
    assert bits.observe(writer, case, tmp_path) == recorded  # so the store is that release's, byte for byte
    for changes, still_right in edits:
        edit_config(options["model_path"], **changes)
        reader = deploy(prefill=(), **options)
        reply = reader.complete(bits.request_of(case))
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == (64 if still_right else 0)
        assert (reply["choices"][0]["logprobs"]["token_logprobs"] == recorded["logprobs"]) == still_right
