"""The committed project in a new environment, from a wheel and from a git URL. Run by `make install-check`."""

import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.deploy import Served


@pytest.mark.timeout(1800)
def test_an_installed_copy_answers_with_the_default_model(tmp_path):
    def pip(*arguments):
        subprocess.run([tmp_path / "venv/bin/pip", *arguments], cwd=tmp_path, check=True)

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    pinned, url = f"--constraint={ROOT}/constraints.txt", f"git+{ROOT.as_uri()}"
    pip("install", pinned, "torch")
    pip("wheel", "--no-deps", url)
    for source in (*tmp_path.glob("kvbaton-*.whl"), url):
        pip("install", pinned, source)
        with Served(tmp_path, command=[tmp_path / "venv/bin/kvbaton"], env={"PYTHONPATH": ""}) as served:
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            reply = served.sdk.chat.completions.create(model="any", messages=messages, temperature=0)
            assert "Paris" in reply.choices[0].message.content
            assert reply.stats["drafted_tokens"] > 0
            assert "<textarea" in served.http.get("/").text
            assert all(served.http.get(f"/page/{name}").is_success for name in ("main.js", "style.css"))
        pip("uninstall", "--yes", "kvbaton")
