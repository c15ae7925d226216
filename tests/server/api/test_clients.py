"""Programs that we did not write, against the server: a browser and Schemathesis."""

import re
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from tests.support import tiny
from tests.support.deploy import body, need


def test_the_page_marks_drafts_shows_workers_and_keeps_text_as_text(deploy, tmp_path, monkeypatch):
    from tests.support import deploy as module

    monkeypatch.setattr(module.Cluster, "wait_for", lambda self, *workers: module.until(self.healthy))
    monkeypatch.setattr(tiny, "TEMPLATE", "{{ messages[0].content }}")
    name, model = "<img src=x>", tiny.write_checkpoint(tmp_path, "deepseek")
    cluster = deploy(
        model_path=model, served_model_name=name, context_length=100, router={"api_key": "k", "min_workers": 2}
    )
    request = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "return_draft_marks": True}
    reply = cluster.http.post("/v1/chat/completions", json=request, headers={"Authorization": "Bearer k"}).json()
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        page, errors = playwright.chromium.launch(executable_path=need("chromium"), args=quiet).new_page(), []
        page.on("pageerror", errors.append)
        page.goto(cluster.url)
        page.fill("#key", "k")
        expect(page.locator("#model")).to_have_text(name)
        expect(page.locator("#workers tr")).to_have_count(2)
        page.fill("#prompt", "Hi")
        page.click("#send")
        expect(page.locator("#stats")).to_contain_text("drafts were accepted", timeout=30_000)
        assert page.text_content("#answer") == reply["choices"][0]["message"]["content"]
        assert 0 < page.locator("#answer mark").count() <= sum(reply["choices"][0]["draft_marks"])
        page.fill("#prompt", "x" * 200)
        page.press("#prompt", "Enter")
        expect(page.locator("#error")).to_contain_text("maximum context length")
        assert (page.locator("img").count(), errors) == (0, [])


def test_schemathesis_finds_no_server_error(deploy, reference, tmp_path):
    cluster = deploy(context_length=96)
    cluster.decode.set(untraced=True)
    options = "--checks=not_a_server_error --max-examples=30 --seed=1 --phases=fuzzing --suppress-health-check=all"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{cluster.url}/openapi.json", *options.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    answered = set(re.findall(r"\(([a-z]+)[-_][0-9a-f]+\) ok:", cluster.router.log()))
    assert answered == {"cmpl", "chatcmpl", "resp", "msg"}  # it got past each route's checks
    cluster.decode.set()
    reference.check(cluster, [body(30)])
    assert len(cluster.workers()) == 2
