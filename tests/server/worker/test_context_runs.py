"""Runs of drafts from the context, in real processes with the default speculation."""

import itertools

from tests.support.deploy import body


def test_long_runs_go_beside_mtp_drafts_across_stages_and_groups(deploy, references):
    cluster = deploy(prefill=(), decode=(), speculative_num_steps="auto")
    cluster.wait_for(*cluster.add_ranks("decode", pp_size=2, dp_size=2).leaders)
    requests = [body([70] * 90, 200, allowed_token_ids=[70]), body(5, 30), body(9, 30), body(20, 30)]
    replies = cluster.together([request | {"return_draft_marks": True} for request in requests])
    references(speculative_algorithm="none").check(cluster, requests, replies, drafts=False, pages=False)
    marks = replies[0]["choices"][0]["draft_marks"]
    longest_run = max(len(list(run)) for is_draft, run in itertools.groupby(marks) if is_draft)
    assert longest_run > 4  # which is as deep as MTP drafts
