"""What earlier releases computed. A failure here orphans users' stored pages: never record over it."""

import json

import pytest

from tests.release import bits


@pytest.mark.parametrize("case", bits.CASES)
def test_the_fingerprint_pages_and_logprobs_keep_their_bits(release, case, deploy, tmp_path):
    cluster = deploy(**bits.worker_options(case, tmp_path))
    cluster.decode.set(untraced=True)
    assert bits.observe(cluster, case, tmp_path) == json.loads((release / "bits.json").read_text())[case]
