"""Release 777989a served a DSpark checkpoint without its draft layers. `dspark.json` is what it computed then."""

import json
from pathlib import Path

from tests.release import bits

CASE = "v4 with dspark"
RECORDED = json.loads((Path(__file__).with_name("777989a") / "dspark.json").read_text())


def test_no_draft_layers_gives_that_releases_fingerprint_and_finds_its_pages(deploy, tmp_path):
    options = bits.worker_options(CASE, tmp_path) | {"no_draft_layers": True}
    assert bits.observe(deploy(prefill=(), **options), CASE, tmp_path) == RECORDED  # so the store is that release's
    request = bits.request_of(CASE)
    reply = deploy(prefill=(), **options).complete(request)
    page_size = bits.page_size_of(CASE)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == len(request["prompt"]) // page_size * page_size
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == RECORDED["logprobs"]


def test_with_its_draft_layers_only_the_pages_and_the_drafts_differ(deploy, tmp_path):
    observed = bits.observe(deploy(prefill=(), **bits.worker_options(CASE, tmp_path)), CASE, tmp_path)
    changed = {key for key in RECORDED if observed[key] != RECORDED[key]}
    assert changed == {"fingerprint", "page names", "page bytes", "drafted and accepted"}
