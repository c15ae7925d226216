"""`kvbaton serve --dry-run`."""

import re

from kvbaton.cli import worker_plan
from kvbaton.cli.flags import OptionReader
from kvbaton.cli.serve_dry_run import serve_dry_run


def pools(report):
    return [int(tokens.replace(",", "")) for tokens in re.findall(r"a group has ([\d,]+)", report)]


def test_it_gives_the_pools_that_serve_would_make(checkpoints, monkeypatch):
    monkeypatch.setattr(worker_plan, "free_host_memory", lambda: 4 * 10**8)
    flags = [str(checkpoints["deepseek"]), "--decode-workers=2", "--prefill-pp-size=2", "--mem-fraction-static=0.5"]
    options = OptionReader("serve").read([*flags, "--dry-run"])
    report = serve_dry_run(options)
    decode, _, prefill = (worker.options.max_total_tokens for worker in worker_plan.plan_workers(options))
    assert pools(report) == [prefill, decode] and prefill != decode
    assert "1 prefill worker:" in report and "2 decode workers, each:" in report and "4 ranks and 0.4 GB" in report


def test_it_needs_no_gpu_if_it_is_told_their_memory(checkpoints):
    flags = ["--dry-run", "--device=cuda", "--device-memory=80", "--prefill-workers=0"]
    report = serve_dry_run(OptionReader("serve").read([str(checkpoints["v3"]), *flags]))
    assert "prefill worker" not in report and "1 rank and 80.0 GB" in report
