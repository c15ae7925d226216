"""What earlier releases computed. A failure here orphans users' stored pages: never record over it."""

import json
from pathlib import Path

import pytest

from tests.release import bits
from tests.release.conftest import RELEASES
from tests.support.deploy import Served, flags
from tests.support.tiny import edit_config

# Results that were wrong in a release: the keys of config.json that give them again, for the models that they touch.
CORRECTED = {"e9b7f7f": {"glm": {"latent_norm_eps": 1e-6}}}


def released_options(release, case, folder):
    options = bits.worker_options(case, folder)
    for key, changes in corrections(release, case).items():
        edit_config(options[key], **changes)
    return options


def corrections(release, case):
    """Gives the changes that each of the case's checkpoints needs to compute what that release did."""
    variant, _, own_flags = bits.CASES[case]
    variants = {"model_path": variant}
    if own_flags.get("speculative_algorithm") == "standalone":
        variants["speculative_draft_model_path"] = "glm"
    corrected = CORRECTED.get(release.name, {})
    return {key: corrected[variant] for key, variant in variants.items() if variant in corrected}


def distinct_pins():
    """Releases that recorded the same result for the same checkpoint need only one deployment to check."""
    pins = {}
    for release in RELEASES:
        for case, recorded in json.loads((release / "bits.json").read_text()).items():
            pin = pytest.param(release, case, recorded, id=f"{release.name}-{case}")
            pins.setdefault(json.dumps([case, corrections(release, case), recorded]), pin)
    return list(pins.values())


@pytest.mark.parametrize(("pinned_by", "case", "recorded"), distinct_pins())
def test_the_fingerprint_pages_and_logprobs_keep_their_bits(pinned_by, case, recorded, deploy, tmp_path):
    options = released_options(pinned_by, case, tmp_path)
    if environment := bits.environment(case):  # which Numba reads when it is imported, so no forked worker would
        with Served(tmp_path, *flags(options), env=environment) as server:
            observed = bits.observe(server, case, tmp_path)
    else:
        cluster = deploy(**options)
        cluster.decode.set(untraced=True)
        observed = bits.observe(cluster, case, tmp_path)
    assert observed == recorded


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
