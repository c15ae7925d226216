"""The command line, config files and the launcher."""

import json
import signal
import socket
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

from kvbaton.cli import main as cli
from kvbaton.cli.flags import GROUPS, Options, command_line, fields_of, read_options, spelled
from tests.support import ROOT, tiny
from tests.support.deploy import KVBATON, WORKER, Served, body, ended, flags, join, until


def options(*argv):
    args = cli.parse(list(argv))
    return read_options(args.command, args)


def run(*argv, **more):
    return subprocess.run([*KVBATON, *argv], capture_output=True, text=True, timeout=120, **more)


def test_help_is_grouped_and_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "kvbaton", "serve", "--help"], capture_output=True, text=True
    )
    assert all(f"\n{group}:\n" in done.stdout for group in GROUPS["serve"])
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "transformers", "fastapi", "zmq", "asyncio"}


def test_every_flag_is_documented():
    manual = (ROOT / "docs" / "flags.md").read_text()
    assert not [f.name for command in GROUPS for f in fields_of(command) if f"`{spelled(f.name)}" not in manual]


@pytest.mark.parametrize(
    "content",
    [
        b"version: 1\npage-size: 8\napi-key: 007\nspeculative-algorithm: mtp\ndisable-radix-cache: true\nport: 1\n",
        b"\xef\xbb\xbfpage_size: 8\r\napi_key: '007'\r\nspeculative_algorithm: NEXTN\r\n"
        b"disable_radix_cache: Yes\r\nthreads:\r\n",
        "--page-size: 8\n--api-key: 007\nspeculative-algorithm: Eagle\ndisable-radix-cache: on\nbootstrap: a".encode(
            "utf-16"
        ),
    ],
    ids=["plain", "windows", "pasted"],
)
def test_config_files_read_alike_and_the_command_line_wins(tmp_path, content):
    (tmp_path / "a.yaml").write_bytes(content)
    expected = Options(page_size=8, api_key="007", speculative_algorithm="mtp", disable_radix_cache=True, port=2)
    assert options("serve", f"--config={tmp_path}/a.yaml", "--port=2") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port: 1\npage_sise: 8", "line 2: page_sise is not a flag; did you mean page-size"),
        ("page-size: 8\npage_size: 16", "line 2: page_size takes one value"),
        ("page-size: 1.5", "line 1: page-size takes a whole number from 1 to 4096, not '1.5'"),
        ("hicache-size: nan", "takes a number of at least 0"),
        ("dtype: float64", "takes one of auto, float32, bfloat16"),
        ("version: 2", "this release reads version 1"),
        ("- port", "must hold lines of"),
        ("port: [", "is not valid YAML"),
        ("cluster-secret: short", "at least 16 characters"),
    ],
)
def test_a_bad_config_file_names_the_line(tmp_path, content, message):
    (tmp_path / "a.yaml").write_text(content)
    with pytest.raises(ValueError, match=message):
        options("serve", f"--config={tmp_path}/a.yaml")


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_the_shipped_configs_parse(path):
    assert options("serve", f"--config={path}").page_size > 0


def test_children_get_their_options_and_secrets_stay_off_the_command_line(monkeypatch):
    given = Options(bootstrap="a:1", api_key="key", cluster_secret="s" * 16, drain_timeout=0.5, min_workers=3)
    arguments, environment = command_line("router", given)
    assert not {"key", "s" * 16} & {argument.partition("=")[2] for argument in arguments}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert options(*arguments) == given


def changed(folder, **changes):
    path = Path(tiny.write_checkpoint(folder, "deepseek")) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


@pytest.mark.parametrize(
    ("changes", "arguments", "cause"),
    [
        ({"model_type": "llama"}, [], "model_type is 'llama'"),
        ({"num_nextn_predict_layers": 2}, [], "num_nextn_predict_layers is 2"),
        ({"rope_scaling": {"type": "dynamic"}}, [], "rope_type is 'dynamic'"),
        ({"q_lora_rank": None}, [], "q_lora_rank is missing"),
        ({"kv_lora_rank": 20}, [], "kv_a_proj_with_mqa.weight is [25, 52], but its config says [26, 52]"),
        ({"attention_bias": True}, [], "lacks the tensor model.layers.0.self_attn.q_a_proj.bias"),
        ({"num_nextn_predict_layers": 0}, ["--speculative-algorithm=mtp"], "has no MTP layer"),
        ({}, ["--max-total-tokens=100000000000"], "the pool does not fit"),
        ({}, ["--context-length=9999"], "past the model's limit of 2048"),
        ({}, ["--model-path=/no/such/folder"], "neither a folder nor a hub id"),
        ({}, ["--page-sise=4"], "did you mean --page-size?"),
        ({}, ["--port={taken}"], "Address already in use"),
    ],
    ids=range(12),
)
def test_serve_fails_with_one_line_before_it_starts_anything(tmp_path, changes, arguments, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = [argument.format(taken=taken.getsockname()[1]) for argument in arguments]
        done = run("serve", "--port=0", f"--model-path={changed(tmp_path, **changes)}", *arguments)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, cause in line) == (2, True), line


def test_control_channels_need_a_secret_beyond_loopback():
    done = run("bootstrap", "--host=0.0.0.0", "--port=0")
    assert (done.returncode, "needs --cluster-secret" in done.stderr) == (2, True)


def test_serve_restarts_what_dies_and_ctrl_c_leaves_nothing(tmp_path, checkpoints, reference):
    with Served(tmp_path, *flags(WORKER | {"model_path": checkpoints["deepseek"]})) as served:
        assert sorted(worker["role"] for worker in served.workers()) == ["decode", "prefill"]
        children, (decode,), request = served.children(), served.workers("decode"), body(20, 900)
        assert len(children) == 4
        with served.stream(request) as events:
            start = list(islice(events, 3))
            for child in children:
                if child.pid == decode["pid"] or "bootstrap" in child.cmdline():
                    child.kill()
            reply = join(start + list(events))
        reference.check(served, [request], [reply])
        assert reply["stats"]["migrations"] == 1
        assert run("verify", served.url).returncode == 0
        chat = run("chat", served.url, "--max-tokens=5", input="Hello\n/new\nAgain\n")
        assert (chat.returncode, chat.stdout.count("drafts accepted]")) == (0, 2)
        children = served.children()
    assert ended(children)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "drained"])
def test_the_launchers_end_is_its_childrens(tmp_path, checkpoints, blow):
    """On dummy weights, from a folder that has only a config."""
    (tmp_path / "config.json").write_text((Path(checkpoints["glm"]) / "config.json").read_text())
    with Served(
        tmp_path, f"--model-path={tmp_path}", "--load-format=dummy", "--prefill-workers=0", "--threads=1"
    ) as served:
        children = served.children()
        assert "no tokenizer.json" in served.http.post("/v1/completions", json=body("text")).text
        with served.stream(body(20, 300)) as events:
            next(events)
            served.process.send_signal(blow)
            assert blow == signal.SIGKILL or len(list(events)) == 299
        until(lambda: ended(children), 20)


def test_verify_reports_recomputation_and_fails_on_a_difference(deploy):
    cluster = deploy(decode=[{}, {}])
    cluster.prefill.set(flip_write=1)
    done = run("verify", cluster.url)
    assert (done.returncode, "WARNING: decode recomputed" in done.stdout) == (0, True)
    cluster.decodes[1].set(damage="target.3.latent")  # only drafts suffer
    done = run("verify", cluster.url)
    assert (done.returncode, "accepted_tokens" in done.stdout, "logprobs" in done.stdout) == (1, True, False)
    cluster.decodes[1].set(damage="target.0.index")
    assert "logprobs" in run("verify", cluster.url).stdout


def test_bench_reports_what_the_server_did(pair, tmp_path):
    files = [f"--output-file={tmp_path}/out.json", f"--plot={tmp_path}/out.png"]
    common, before = ["--num-prompts=4", "--prompt-chars=30", "--max-tokens=9"], pair.metric("generation_tokens_total")
    for load, target, met in (("--max-concurrency", 100, 1), ("--request-rate", 1e-6, 0)):
        done = run("bench", pair.url, *common, *files, load, "3", "50", f"--ttft-target={target}", "--tpot-target=100")
        assert (done.returncode, "ttft_p50_ms" in done.stdout) == (0, True), done.stderr
        for row in json.loads((tmp_path / "out.json").read_text())["results"]:
            assert row["output_tokens_per_s"] == pytest.approx(9 * row["requests_per_s"])
            assert row["goodput_per_s"] == met * row["requests_per_s"]
    assert pair.metric("generation_tokens_total") - before == 2 * (2 + 2 * 4 * 9)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
