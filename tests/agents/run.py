"""Codex, Claude Code and opencode each read a file through a tool call, set up as docs/guides/agents.md says.

`make agents` installs them, and runs this in a network namespace that has only loopback.
"""

import json
import os
import re
import secrets
import socket
import subprocess
import time

import pytest

from kvbaton.server.api.generation.reply import KEEP_ALIVE_S
from tests.support import ROOT
from tests.support.deploy import Forced, until
from tests.support.forced import call

PROGRAMS = ROOT / os.environ.get("AGENTS", ".venv-agents") / "node_modules" / ".bin"
CONTEXT_LENGTH = 131072
QUESTION = "What does note.txt say?"
IDLE_TIMEOUT_MS = int(1500 * KEEP_ALIVE_S)  # in place of the agents' five minutes


def documented(language, url):
    (settings,) = re.findall(f"```{language}\n(.*?)```", (ROOT / "docs/guides/agents.md").read_text(), re.S)
    return settings.replace("http://127.0.0.1:30000", url)


def codex(url, home, note):
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(documented("toml", url))
    settings = ["analytics.enabled=false", "feedback.enabled=false", "check_for_update_on_startup=false"]
    settings.append(f"model_providers.kvbaton.stream_idle_timeout_ms={IDLE_TIMEOUT_MS}")
    command = ["codex", "exec", "--skip-git-repo-check", *(f"--config={setting}" for setting in settings)]
    return command, {"KVBATON_API_KEY": "none"}, call("exec_command", cmd=f"cat {note}")


def claude_code(url, home, note):
    environment = dict(re.findall(r"export (\w+)=(.*)", documented("sh", url)))
    environment |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_TELEMETRY": "1"}
    return ["claude", "--print"], environment, call("Read", file_path=str(note))


def opencode(url, home, note):
    settings = json.loads(documented("json", url)) | {"autoupdate": False, "share": "disabled"}
    settings["provider"]["kvbaton"]["options"]["chunkTimeout"] = IDLE_TIMEOUT_MS
    (note.parent / "opencode.json").write_text(json.dumps(settings))
    return ["opencode", "run"], {"OPENCODE_DISABLE_MODELS_FETCH": "1"}, call("read", filePath=str(note))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through `make agents`"
    folder = tmp_path_factory.mktemp("agents")
    with Forced(folder, CONTEXT_LENGTH, page_size=64) as cluster:
        yield cluster


@pytest.mark.parametrize("agent", [codex, claude_code, opencode])
def test_it_reads_a_file_after_a_slow_prefill_and_its_second_turn_hits_the_cache(server, tmp_path, agent):
    home, project = tmp_path / "home", tmp_path / "project"
    home.mkdir()
    project.mkdir()
    note, nonce, answer = project / "note.txt", secrets.token_hex(8), f"It says {secrets.token_hex(8)}."
    note.write_text(f"{nonce}\n")
    command, environment, reading = agent(server.url, home, note)
    environment |= {"HOME": str(home), "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"}
    server.script.clear()
    server.script.add("", "A title")
    opening = "" if agent is claude_code else "<think>"  # it asks for thinking, so its prompts open that themselves
    server.script.add("<|start|>tools", f"{opening}The file will say.</think>", reading)
    server.script.add(nonce, f"{opening}There it is.</think>", answer)
    log_start = len(server.router.log())

    server.prefill.set(hold_steps=True)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*command, QUESTION], cwd=project, env=environment, **pipes) as process:
        try:
            until(lambda: process.poll() is not None or (server.prefill.folder / "hold_steps").exists(), 120)
            time.sleep(2 * IDLE_TIMEOUT_MS / 1000)
            server.prefill.set()
            output, _ = process.communicate(timeout=240)
        finally:
            process.kill()
    assert process.returncode == 0 and answer in output, output

    first, second = (prompt for prompt in server.script.prompts() if "<|start|>tools" in prompt)
    assert nonce not in first and nonce in second
    requests = re.findall(r"\) (\w+): (\d+) prompt \((\d+) cached\)", server.router.log()[log_start:])
    first_length, second_length = (server.complete({"prompt": p}, "/tokenize")["count"] for p in (first, second))
    assert [outcome for outcome, length, _ in requests if int(length) == first_length] == ["ok"]  # it never gave up
    (cached,) = (int(cached) for _, length, cached in requests if int(length) == second_length)
    print(
        f"AGENT {agent.__name__}: turn 1 had {first_length} tokens; turn 2 had {second_length}, {cached} of them cached"
    )
    assert cached >= 0.9 * first_length
