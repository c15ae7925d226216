"""The OpenAPI document: its examples are served, and Schemathesis finds no fault by following it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.deploy import body


def test_the_documents_examples_are_served(pair):
    served = set()
    for path, methods in pair.http.get("/openapi.json").json()["paths"].items():
        match methods:
            case {"post": {"requestBody": {"content": {"application/json": {"example": example}}}}}:
                pair.complete(example, path)
                served.add(path)
    assert served == {"/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/generate"}


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(deploy, reference, tmp_path):
    cluster = deploy(context_length=96)
    cluster.decode.set(untraced=True)
    options = (
        "--checks=not_a_server_error --max-examples=30 --seed=1 --phases=examples,fuzzing --suppress-health-check=all"
    )
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{cluster.url}/openapi.json", *options.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    answered = set(re.findall(r"\(([a-z]+)[-_][0-9a-f]+\) ok:", cluster.router.log()))
    assert answered == {"cmpl", "chatcmpl", "resp", "msg", "gen"}  # the document's examples, at least, are served
    cluster.decode.set()
    reference.check(cluster, [body(30)])
    assert len(cluster.workers()) == 2
