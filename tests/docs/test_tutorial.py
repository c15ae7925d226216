"""Types the tutorial's commands into shells on two hosts. Only the model differs: it is a tiny one."""

import json
import os
import re
import shlex
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress

from kvbaton.paths import cache_folder
from tests.support import ROOT, tiny
from tests.support.deploy import KVBATON, need, until
from tests.support.hosts import two_hosts

TUTORIAL = ROOT / "docs/getting-started/tutorial.md"
PROMPT = "The block has ended.\n"


def command_blocks():
    """Returns where each block is typed, which is its first line, and its commands."""
    return re.findall(r"```sh\n# (.*?)\n(.*?)```", TUTORIAL.read_text(), re.DOTALL)


def write_clone(folder, model):
    """Makes a clone whose environment is already installed, and whose servers default to `model`."""
    programs = folder / ".venv/bin"
    programs.mkdir(parents=True)
    for name in ("Makefile", "gpu.mk", "pyproject.toml", "constraints.txt"):
        (folder / name).symlink_to(ROOT / name)
    (folder / ".venv/.installed-torch").touch()
    (folder / ".venv/.installed").touch()
    (programs / "activate").write_text(f"PATH={programs}:$PATH\n")
    (programs / "kvbaton").write_text(
        "#!/bin/sh\n"
        f'case $1 in serve | worker) set -- "$@" --model-path {model};; esac\n'
        f'exec {shlex.join(KVBATON)} "$@"\n'
    )
    (programs / "kvbaton").chmod(0o755)
    return folder


class Terminal:
    def __init__(self, shell, screen):
        self.shell = shell
        self.screen = screen

    def type(self, commands, awaited=PROMPT):
        """Returns what the commands have printed by the time that `awaited` appears."""
        start = len(self.screen.read_text())
        self.shell.stdin.write(f"{commands}\nprintf '{PROMPT}'\n")
        self.shell.stdin.flush()

        def printed():
            assert self.shell.poll() is None, f"a command failed:\n{commands}"
            return self.screen.read_text()[start:]

        until(lambda: awaited in printed(), 200)
        return printed().removesuffix(PROMPT)

    def press_control_c(self):
        os.killpg(self.shell.pid, signal.SIGINT)
        self.shell.stdin.close()
        self.shell.wait(60)


@contextmanager
def open_terminal(host, clone, screen, environment):
    """The shell exits at the first command that fails. Whatever it has started ends with the test."""
    command = ["ip", "netns", "exec", host.name, "bash", "-e", "-o", "pipefail"]
    with screen.open("w") as output:
        shell = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            text=True,
            cwd=clone,
            env=environment,
            start_new_session=True,
        )
    try:
        yield Terminal(shell, screen)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()
        print(f"--- {screen.name}\n{screen.read_text()}")


def test_the_tutorial_goes_from_one_host_to_two_and_survives_a_killed_worker(tmp_path):
    for program in ("make", "curl", "jq", "openssl"):
        need(program)
    # Twelve layers make the long answer last for seconds, so the worker is still busy when it is killed.
    model = tiny.write_checkpoint(tmp_path / "model", "deepseek", num_hidden_layers=12)
    clone = write_clone(tmp_path / "clone", model)
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(ROOT),
        "HOME": str(tmp_path),  # the hosts share it, which stands in for copying the secret
        "XDG_CACHE_HOME": str(cache_folder().parent),
    }
    between_namespaces = environment | {"UCX_TLS": "tcp,cuda_copy"}
    serve, prepare, question, save, start_node0, start_node1, check, kill, *stop = command_blocks()

    with two_hosts(tmp_path) as (node0, node1), ExitStack() as stack:
        terminals = {
            name: stack.enter_context(open_terminal(host, clone, tmp_path / name, variables))
            for name, host, variables in (
                ("node0, first terminal", node0, environment),
                ("node0, second terminal", node0, between_namespaces),
                ("node1", node1, between_namespaces),
            )
        }

        def run(block, awaited=PROMPT):
            place, commands = block
            return terminals[place].type(commands, awaited)

        run(serve, awaited="ready in")
        run(prepare)
        cold, warm = map(json.loads, run(question).split("\n")[:2])
        assert cold["answer"] == warm["answer"]
        assert (cold["cached"], cold["transferred"]) == (0, cold["prompt"] - 1)
        assert warm["cached"] > 0
        assert int(run(save)) == 1000
        terminals["node0, first terminal"].press_control_c()

        run(start_node0)
        run(start_node1)
        report = run(check)
        assert re.search(rf"prefill-\w+\t{node1.address}\tready", report)
        assert len(re.findall(r"link +prefill-\w+ -> decode-\w+: ucx tcp/eth0, ", report)) == 2
        assert "OK: every path gave the same bits" in report

        report = run(kill)
        stats = json.loads(re.search(r'{"migrations".*', report)[0])
        assert stats["migrations"] == 1
        assert len(stats["tokens"]) == 2 and all(stats["tokens"])
        assert "The two answers are identical." in report

        for block in stop:
            run(block)
    assert not [log.name for log in tmp_path.glob("kvbaton-tutorial/*.log") if "Traceback" in log.read_text()]
