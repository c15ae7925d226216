"""`kvbaton verify` and `kvbaton bench`, against real deployments."""

import json

import pytest

from tests.support.deploy import run_kvbaton


def test_verify_reports_recomputation_and_fails_on_a_difference(deploy):
    cluster = deploy(decode=[{}, {}])
    cluster.prefill.set(flip_write=1)
    done = run_kvbaton("verify", cluster.url)
    assert (done.returncode, "WARNING: decode recomputed" in done.stdout) == (0, True)
    cluster.decodes[1].set(damage="target.3.latent")  # only drafts suffer
    done = run_kvbaton("verify", cluster.url)
    assert (done.returncode, "accepted_tokens" in done.stdout, "logprobs" in done.stdout) == (1, True, False)
    cluster.decodes[1].set(damage="target.0.index")
    assert "logprobs" in run_kvbaton("verify", cluster.url).stdout


def test_bench_reports_what_the_server_did(pair, tmp_path):
    files = [f"--output-file={tmp_path}/out.json", f"--plot={tmp_path}/out.png"]
    common, before = ["--num-prompts=4", "--prompt-chars=30", "--max-tokens=9"], pair.metric("generation_tokens_total")
    for load, target, met in (("--max-concurrency", 100, 1), ("--request-rate", 1e-6, 0)):
        done = run_kvbaton(
            "bench", pair.url, *common, *files, load, "3", "50", f"--ttft-target={target}", "--tpot-target=100"
        )
        assert (done.returncode, "ttft_p50_ms" in done.stdout) == (0, True), done.stderr
        for row in json.loads((tmp_path / "out.json").read_text())["results"]:
            assert row["output_tokens_per_s"] == pytest.approx(9 * row["requests_per_s"])
            assert row["goodput_per_s"] == met * row["requests_per_s"]
    assert pair.metric("generation_tokens_total") - before == 2 * (2 + 2 * 4 * 9)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
